//! When a socket that has really gone silent fails its call, and when it does not.

use std::time::{Duration, Instant};

use sqlx::Executor;
use tokio::time::{sleep, timeout};

use crate::{
    client::{Client, Options, Side, Way, on_pool},
    harness::*,
    runner::tests,
    servers,
    support::{self, abandon, proxy::ConnectFault},
};

tests![
    a_query_fails_without_stall_timeout_once_its_backend_is_gone,
    a_query_whose_backend_waits_for_us_fails_after_stall_timeout,
    an_unseen_query_fails_after_both_stall_timeout_and_statement_timeout,
    an_unseen_query_with_no_statement_timeout_keeps_waiting,
    with_stall_timeout_off_a_query_keeps_waiting,
    begin_on_a_silent_connection_tries_another,
    abandoned_work_that_is_safe_to_cancel_gives_up_its_silent_connection,
    an_abandoned_write_on_a_slow_link_is_left_to_arrive,
    an_abandoned_commit_is_left_to_arrive,
    an_abandoned_notify_is_left_to_arrive,
    an_abandoned_commit_of_a_notify_is_left_to_arrive,
    an_abandoned_copy_is_left_to_arrive,
    a_write_is_left_to_arrive_after_its_runtime_has_shut_down,
    a_write_is_left_to_arrive_after_its_sockets_runtime_has_shut_down,
    a_dropped_transaction_on_a_silent_connection_frees_its_locks,
];

/// Runs a query whose reply is lost, and gives its result and how long it took.
async fn lose_reply(
    run: &Run,
    client: &Client,
    then: impl Future<Output = ()>,
) -> (sqlx::Result<()>, Duration) {
    let (lock, began) = (run.lock_table().await, Instant::now());
    let call = async { (client.try_call("select n from t").await, began.elapsed()) };
    let silence = async {
        run.until_blocked(1).await;
        run.proxy.silence_workloads();
        lock.rollback().await.unwrap();
        then.await;
    };
    tokio::join!(call, silence).0
}

async fn assert_fails_and_recovers(client: &Client, result: sqlx::Result<()>) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains("the connection went silent"), "{error}");
    client.try_call("select 1").await.unwrap();
}

fn blind_the_monitor(run: &Run) {
    run.proxy.fail_control_connects(Some(ConnectFault::Drop));
    run.proxy.cut_control();
}

async fn a_query_fails_without_stall_timeout_once_its_backend_is_gone() {
    let run = Run::single().await;
    let client = run.open(Options::size(1).keys("stall_timeout = '1h'")).await;
    let (result, _) = soon(lose_reply(&run, &client, run.terminate(WORKLOAD))).await;
    assert_fails_and_recovers(&client, result).await;
}

async fn a_query_whose_backend_waits_for_us_fails_after_stall_timeout() {
    let run = Run::single().await;
    let client = run.open(Options::size(1).keys("stall_timeout = '6s'")).await;
    let (result, waited) = soon(lose_reply(&run, &client, async {})).await;
    assert!(waited >= secs(6), "it failed after {waited:?}");
    assert_fails_and_recovers(&client, result).await;
}

async fn an_unseen_query_fails_after_both_stall_timeout_and_statement_timeout() {
    let scenario = async |keys| {
        let run = Run::single().await;
        let client = run.open(Options::size(1).keys(keys)).await;
        blind_the_monitor(&run);
        let (result, waited) = soon(lose_reply(&run, &client, async {})).await;
        assert!(waited >= secs(9), "with {keys}, it failed after {waited:?}");
        assert_fails_and_recovers(&client, result).await;
    };
    tokio::join!(
        scenario("stall_timeout = '1s'; statement_timeout = '9s'"),
        scenario("stall_timeout = '9s'; statement_timeout = '5s'")
    );
}

async fn an_unseen_query_with_no_statement_timeout_keeps_waiting() {
    let run = Run::single().await;
    let client = run.open(Options::size(1).keys("stall_timeout = '1s'")).await;
    run.proxy.fail_control_connects(Some(ConnectFault::Hang));
    run.proxy.cut_control();
    let ended = timeout(secs(12), lose_reply(&run, &client, async {})).await;
    assert!(ended.is_err(), "{ended:?}");
}

async fn with_stall_timeout_off_a_query_keeps_waiting() {
    let run = Run::single().await;
    let client = run.open(Options::size(1).keys("stall_timeout = 'off'")).await;
    let ended = timeout(secs(8), lose_reply(&run, &client, async {})).await;
    assert!(ended.is_err(), "{ended:?}");
}

async fn begin_on_a_silent_connection_tries_another() {
    let run = Run::new(&servers::shared().await, Side::Bulkhead, Way::Transaction).await;
    let client = run.open(Options::size(1).keys("stall_timeout = '2s'; ping_after = '1h'")).await;
    client.warm_up(1).await;
    run.proxy.silence_workloads();
    soon(client.try_call("insert into t values (1)")).await.unwrap();
    assert_eq!(run.rows().await, 1);
}

async fn abandoned_work_that_is_safe_to_cancel_gives_up_its_silent_connection() {
    each_way(async |run| {
        let client = run.open(Options::size(1).keys("stall_timeout = '1h'")).await;
        abandon(client.try_call("select pg_sleep(60)"), run.until_sleeping(1)).await;
        client.until_idle(1).await;
        abandon(client.try_call("select pg_sleep(60)"), async {
            run.until_sleeping(1).await;
            run.proxy.silence_workloads();
        })
        .await;
        client.call("select 1").await;
        assert_eq!(run.backends(WORKLOAD).await.len(), 1);
    })
    .await;
}

/// All the while its backend looks idle, as that of a silent connection does.
async fn an_abandoned_write_on_a_slow_link_is_left_to_arrive() {
    let run = Run::single().await;
    let client = run.open(Options::size(1).keys("ping_after = '1h'")).await;
    let pool = client.bulkhead().pool("w").unwrap();
    client.warm_up(1).await;
    run.proxy.limit_bandwidth(Some(12_500));
    let insert = format!("insert into t select length('{}')", "x".repeat(100_000));
    let before = run.proxy.round_trips();
    abandon(support::run(&pool, &insert), async {
        until("it is being sent", async || run.proxy.round_trips() > before).await;
        sleep(secs(1)).await;
    })
    .await;
    client.try_call("select 1").await.unwrap();
    assert_eq!(run.rows().await, 1);
}

/// Abandons `work` after it is sent, and before it reaches the server.
async fn abandon_in_transit(run: &Run, work: impl Future) {
    run.proxy.silence_workloads();
    abandon(work, sleep(secs(1))).await;
}

/// Lets it arrive, well after the connection of an abandoned read would have been given up.
async fn deliver_late(run: &Run) {
    sleep(secs(6)).await;
    run.proxy.resume();
}

/// Until the COMMIT arrives, its backend looks like that of a transaction that was only dropped.
async fn an_abandoned_commit_is_left_to_arrive() {
    const WRITE: &str = "insert into t values (1)";
    let scenario = async |run: &Run, keys, begin: &'static str| {
        let client = run.open(Options::size(1).keys(keys)).await;
        on_pool!(client, pool => match run.way {
            Way::Query => {
                let mut lease = pool.acquire().await.unwrap();
                lease.execute(begin).await.unwrap();
                lease.execute(WRITE).await.unwrap();
                abandon_in_transit(run, lease.execute("commit")).await;
            }
            Way::Lease => {
                let mut lease = pool.acquire().await.unwrap();
                let mut transaction = sqlx::Connection::begin_with(&mut *lease, begin).await.unwrap();
                transaction.execute(WRITE).await.unwrap();
                abandon_in_transit(run, transaction.commit()).await;
            }
            Way::Transaction => {
                let mut transaction = pool.begin_with(begin).await.unwrap();
                transaction.execute(WRITE).await.unwrap();
                abandon_in_transit(run, transaction.commit()).await;
            }
        });
        deliver_late(run).await;
        client.call("select 1").await;
        assert_eq!(run.rows().await, 1);
    };
    compare(async |run| scenario(run, "", "begin").await).await;
    each_way(async |run| scenario(run, "read_only = true", "begin read write").await).await;
}

async fn an_abandoned_notify_is_left_to_arrive() {
    let run = Run::single().await;
    let client = run.open(Options::size(1).keys("ping_after = '1h'")).await;
    let mut listener = run.listen().await;
    let notify = "select pg_notify(current_user, clock_timestamp()::text)";
    // The first call prepares the statement, so that the second sends all of it at once.
    client.try_call(notify).await.unwrap();
    soon(listener.recv()).await.unwrap();
    abandon_in_transit(&run, client.try_call(notify)).await;
    deliver_late(&run).await;
    soon(listener.recv()).await.unwrap();
}

async fn an_abandoned_commit_of_a_notify_is_left_to_arrive() {
    let scenario = async |notify: &str| {
        let run = Run::single().await;
        let client = run.open(Options::size(1)).await;
        let mut listener = run.listen().await;
        let mut transaction = client.bulkhead().pool("w").unwrap().begin().await.unwrap();
        support::run(&mut *transaction, &notify.replace("$role", &run.role)).await.unwrap();
        abandon_in_transit(&run, transaction.commit()).await;
        deliver_late(&run).await;
        soon(listener.recv()).await.unwrap();
    };
    // The server shows only the first kilobyte of a statement.
    let long = format!("select '{}', pg_notify('$role', '')", "x".repeat(2000));
    tokio::join!(scenario("notify $role"), scenario(&long));
}

/// sqlx does not count the reply to a COPY as outstanding, so it is our probe that waits behind it.
async fn an_abandoned_copy_is_left_to_arrive() {
    compare(async |run| {
        let client = run.open(Options::size(1)).await;
        client.call("select 1").await;
        on_pool!(client, pool => {
            let mut lease = pool.acquire().await.unwrap();
            let mut copy = lease.copy_in_raw("copy t from stdin").await.unwrap();
            copy.send(&b"1\n"[..]).await.unwrap();
            abandon_in_transit(run, copy.finish()).await;
        });
        deliver_late(run).await;
        until("the row is there", async || run.rows().await == 1).await;
        // `PgPool` lends that connection again with its replies out of sync, and fails this.
        let next = client.try_call("select 1").await;
        assert!(next.is_ok() || run.side == Side::PgPool, "{next:?}");
    })
    .await;
}

/// Its connection is closed at once, but the kernel still delivers what was sent.
async fn a_write_is_left_to_arrive_after_its_runtime_has_shut_down() {
    compare(async |run| {
        let client = run.open(Options::size(1)).await;
        on_pool!(client, pool => {
            let mut lease = pool.acquire().await.unwrap();
            run.proxy.silence_workloads();
            on_another_runtime(async move || {
                abandon(lease.execute("insert into t values (1)"), sleep(secs(1))).await;
            })
            .await;
        });
        deliver_late(run).await;
        until("the row is there", async || run.rows().await == 1).await;
        client.call("select 1").await;
    })
    .await;
}

/// The reclaim runs, and finds the socket unusable although the network is sound.
async fn a_write_is_left_to_arrive_after_its_sockets_runtime_has_shut_down() {
    let run = Run::single().await;
    let client = run.open(Options::size(1)).await;
    let pool = client.bulkhead().pool("w").unwrap();
    let other = tokio::runtime::Runtime::new().unwrap();
    let mut lease = other.spawn(pool.acquire()).await.unwrap().unwrap();
    abandon_in_transit(&run, lease.execute("insert into t values (1)")).await;
    tokio::task::spawn_blocking(|| drop(other)).await.unwrap();
    drop(lease);
    deliver_late(&run).await;
    client.try_call("select 1").await.unwrap();
    assert_eq!(run.rows().await, 1);
}

/// One that has written waits for `stall_timeout`, in case its COMMIT is on its way.
async fn a_dropped_transaction_on_a_silent_connection_frees_its_locks() {
    let scenario = async |keys, sql| {
        let run = Run::single().await;
        let client = run.open(Options::size(1).keys(keys)).await;
        let mut transaction = client.bulkhead().pool("w").unwrap().begin().await.unwrap();
        transaction.execute(sql).await.unwrap();
        run.proxy.silence_workloads();
        drop(transaction);
        soon(run.lock_table()).await.rollback().await.unwrap();
        client.try_call("select 1").await.unwrap();
        assert_eq!(run.rows().await, 0);
    };
    tokio::join!(
        scenario("stall_timeout = '1h'", "select n from t"),
        scenario("stall_timeout = '3s'", "insert into t values (1)")
    );
}
