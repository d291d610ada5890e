//! Connects that are slow, dropped or never answered.

use std::thread;

use futures_util::FutureExt;
use sqlx_bulkhead::{Bulkhead, Config, Reason, Status, WorkloadConfig};
use tokio::time::sleep;

use crate::{
    client::Options,
    harness::*,
    runner::tests,
    support::{
        self, abandon,
        proxy::{ConnectFault, Proxy},
        reason, state,
    },
};

tests![
    a_server_takes_six_seconds_to_wake,
    a_lazy_pool_meets_a_server_that_takes_six_seconds_to_wake,
    one_connect_of_ten_is_dropped,
    connects_are_dropped_while_asking_for_tls,
    connects_fail_while_a_connection_works,
    every_second_connect_meets_a_server_that_is_starting_up,
    health_reports_a_provider_that_panics_without_any_call,
    a_connect_that_hangs_is_hedged_where_there_is_room,
    a_connect_that_hangs_makes_way_for_a_later_caller,
    a_timeout_during_a_connect_is_no_outage_and_the_connect_goes_on,
    the_control_connection_never_connects,
    after_connect_fails_at_first,
    start_up_reports_an_after_connect_that_always_fails,
    hooks_are_slow,
    the_runtime_that_made_the_pool_is_blocked,
    a_connect_is_left_on_a_blocked_runtime,
    a_runtime_blocks_in_the_middle_of_a_connect,
    a_connect_that_fails_after_reconfigure_is_not_charged_to_the_new_target,
];

async fn a_server_takes_six_seconds_to_wake() {
    compare(async |run| {
        run.proxy.delay_connects(secs(6));
        let (client, ()) = tokio::join!(run.open(Options::size(2)), async {
            sleep(secs(5)).await;
            run.proxy.delay_connects(secs(0));
        });
        client.calls(2, "select 1").await;
    })
    .await;
}

async fn a_lazy_pool_meets_a_server_that_takes_six_seconds_to_wake() {
    compare(async |run| {
        run.proxy.delay_connects(secs(6));
        let client = run.open(Options::size(2).lazy().keys("fail_fast_after = '1s'")).await;
        always("health is not down", || !client.is_down(), client.calls(4, "select 1")).await;
    })
    .await;
}

async fn one_connect_of_ten_is_dropped() {
    compare(async |run| {
        let client = run.open(Options::size(10).lazy()).await;
        run.proxy.delay_connects(secs(1));
        run.proxy.fail_next_connects(1, ConnectFault::Drop);
        always("health is not down", || !client.is_down(), client.calls(100, "select 1")).await;
    })
    .await;
}

/// As a load balancer does while it has no server.
async fn connects_are_dropped_while_asking_for_tls() {
    compare(async |run| {
        let url = run.url.replace("sslmode=disable", "sslmode=prefer");
        let client = run.open_at(&url, Options::size(1).lazy()).await;
        run.proxy.fail_next_connects(6, ConnectFault::Drop);
        client.calls(20, "select 1").await;
    })
    .await;
}

async fn connects_fail_while_a_connection_works() {
    compare(async |run| {
        let client = run.open(Options::size(4).keys("fail_fast_after = '500ms'")).await;
        client.warm_up(1).await;
        run.proxy.set_refusing(true);
        let calls = async {
            tokio::join!(client.calls(8, "select pg_sleep(0.4)"), async {
                sleep(secs(4)).await;
                run.proxy.set_refusing(false);
            })
        };
        always("health is not down", || !client.is_down(), calls).await;
    })
    .await;
}

/// `PgPool` would fail this call.
async fn a_connect_that_hangs_is_hedged_where_there_is_room() {
    each_way(async |run| {
        let client = run.open(Options::size(2).timeout(secs(20)).lazy()).await;
        run.proxy.fail_next_connects(1, ConnectFault::Hang);
        client.call("select 1").await;
    })
    .await;
}

async fn a_connect_that_hangs_makes_way_for_a_later_caller() {
    compare(async |run| {
        let client = run.open(Options::size(1).timeout(secs(6)).lazy()).await;
        run.proxy.fail_next_connects(1, ConnectFault::Hang);
        client.call("select 1").await;
        client.call("select 1").await;
    })
    .await;
}

async fn a_timeout_during_a_connect_is_no_outage_and_the_connect_goes_on() {
    each_way(async |run| {
        run.proxy.delay_connects(support::ms(1500));
        let client = run.open(Options::size(1).timeout(support::ms(500)).lazy()).await;
        always("health is not down", || !client.is_down(), async {
            assert_eq!(reason(client.try_call("select 1").await), Reason::TimedOut);
            client.until_idle(1).await;
        })
        .await;
        assert_eq!(run.proxy.workload_connects(), 1);
    })
    .await;
}

async fn the_control_connection_never_connects() {
    compare(async |run| {
        run.proxy.fail_control_connects(Some(ConnectFault::Hang));
        let client = run.open(Options::size(2).timeout(secs(8))).await;
        always("health is not down", || !client.is_down(), client.calls(10, "select 1")).await;
    })
    .await;
}

async fn after_connect_fails_at_first() {
    compare(async |run| {
        run.admin("create sequence tries; grant all on tries to $role").await;
        let after_connect = Some("select 1 / (nextval('tries') / 3)");
        for lazy in [false, true] {
            run.admin("alter sequence tries restart").await;
            let client = run.open(Options { after_connect, lazy, ..Options::size(1) }).await;
            client.call("select 1").await;
        }
    })
    .await;
}

async fn start_up_reports_an_after_connect_that_always_fails() {
    let run = Run::single().await;
    let options = Options { after_connect: Some("select 1 / 0"), ..Options::size(1) };
    let started = soon(run.try_open(options.timeout(secs(6)))).await;
    let error = started.err().expect("it started").to_string();
    assert!(error.contains("division by zero"), "{error}");
}

async fn hooks_are_slow() {
    compare(async |run| {
        let (hook, options) = (Some("select pg_sleep(4)"), Options::size(1).lazy());
        let twice = async |options| {
            let client = run.open(options).await;
            client.call("select 1").await;
            client.call("select 1").await;
        };
        tokio::join!(
            twice(Options { after_connect: hook, ..options }),
            twice(Options { before_acquire: hook, ..options }),
            twice(Options { after_release: hook, ..options })
        );
        assert_eq!(run.proxy.workload_connects(), 3, "a slow hook cost a connection");
    })
    .await;
}

async fn the_runtime_that_made_the_pool_is_blocked() {
    compare(async |run| {
        let options = Options::size(2).timeout(secs(7)).keys("min_size = 2");
        let client = run.open(options.lazy()).await;
        let calls = on_another_runtime(async move || client.calls(4, "select 1").await);
        thread::sleep(secs(8));
        calls.await;
    })
    .await;
}

async fn a_connect_is_left_on_a_blocked_runtime() {
    compare(async |run| {
        let client = run.open(Options::size(1).timeout(secs(7)).lazy()).await;
        assert!(client.try_call("select 1").now_or_never().is_none());
        let call = on_another_runtime(async move || client.call("select 1").await);
        thread::sleep(secs(8));
        call.await;
    })
    .await;
}

async fn a_runtime_blocks_in_the_middle_of_a_connect() {
    compare(async |run| {
        run.proxy.delay_connects(secs(1));
        let client = run.open(Options::size(1).timeout(secs(10)).lazy()).await;
        let connecting = until("it connects", async || run.proxy.workload_connects() > 0);
        // On a busy machine the call may finish first.
        tokio::select! {
            _ = client.try_call("select 1") => return client.call("select 1").await,
            () = connecting => run.proxy.delay_connects(secs(0)),
        }
        let call = on_another_runtime(async move || client.call("select 1").await);
        thread::sleep(secs(11));
        call.await;
    })
    .await;
}

async fn a_connect_that_fails_after_reconfigure_is_not_charged_to_the_new_target() {
    let (run, options) = (Run::single().await, Options::size(1));
    let old = Proxy::to(run.database.port());
    old.delay_connects(secs(4));
    let old_url = run.url_via(old.port).replace("hunter2", "wrong");
    let bulkhead = Bulkhead::connect_lazy(options.config(&old_url)).unwrap();
    let pool = bulkhead.pool("w").unwrap();
    abandon(pool.acquire(), until("it connects", async || old.workload_connects() > 0)).await;
    bulkhead.reconfigure(options.config(&run.url)).await.unwrap();
    let is_blameless = || state(&bulkhead, "w").connect_error.is_none();
    let call = async { tokio::join!(support::run(&pool, "select 1"), sleep(secs(6))).0 };
    always("the new target has no connect error", is_blameless, call).await.unwrap();
}

/// As behind a load balancer. Each connect that we make in order to learn the cause succeeds, so
/// only the bound on those tries lets sqlx's own retry through.
async fn every_second_connect_meets_a_server_that_is_starting_up() {
    compare(async |run| {
        let client = run.open(Options::size(1).timeout(secs(8)).lazy()).await;
        run.proxy.plan_connects([Some(ConnectFault::StartingUp), None].repeat(10_000));
        client.call("select 1").await;
    })
    .await;
}

async fn health_reports_a_provider_that_panics_without_any_call() {
    // Unlike `panic!`, this prints nothing.
    let provide = || async { std::panic::resume_unwind(Box::new("the vault is sealed")) };
    let builder = Config::builder().workload("w", WorkloadConfig::new(1));
    let config = builder.connect_options_provider(provide).build().unwrap();
    let bulkhead = Bulkhead::connect_lazy(config).unwrap();
    until("health is down", async || bulkhead.snapshot().status == Status::Down).await;
}
