//! What one caller leaves in a session does not harm the next.
//!
//! Each workload here has one slot, so the next caller gets the same connection.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use sqlx_bulkhead::{Bulkhead, ConfigBuilder, Pool, Pooler, testing::Postgres};

use crate::{
    support::{proxy::Proxy, *},
    ways::{self, Way},
};

const LIMITED: &str = "statement_timeout = '7s', read_only = true, settings = { work_mem = '5MB', timezone = 'Asia/Tokyo' }";
const LIMITS: &str =
    "concat_ws(' ', current_setting('statement_timeout'), current_setting('transaction_read_only'),
                                current_setting('work_mem'), current_setting('timezone'))";
const CONFIGURED: &str = "7s on 5MB Asia/Tokyo";

/// Leaves one of everything that a reset clears.
const LITTER: &str = "select set_config('app.tenant', 'a', false); select pg_advisory_lock(1); listen news;
                      create temp table scratch (); declare kept cursor with hold for select 1; set role pg_monitor";
/// Names whatever is left of [`LITTER`].
const LEFT: &str = "concat_ws(' ',
    case when current_setting('app.tenant', true) = 'a' then 'setting' end,
    (select 'lock' from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
    (select 'listen' from pg_listening_channels()),
    (select 'table' from pg_class where relnamespace = pg_my_temp_schema()),
    (select 'cursor' from pg_cursors where name = 'kept'),
    case when current_user = 'pg_monitor' then 'role' end)";
const ALL_LEFT: &str = "setting lock listen table cursor role";

async fn pool(url: &str, keys: &str) -> Pool {
    pool_with(url, keys, |builder| builder).await
}

async fn pool_with(
    url: &str,
    keys: &str,
    add_hooks: impl FnOnce(ConfigBuilder) -> ConfigBuilder,
) -> Pool {
    let toml = format!("workloads.w = {{ max_size = 1, acquire_timeout = '20s', {keys} }}");
    let config = add_hooks(config(url, &toml.replace(",  }", " }")).into_builder());
    Bulkhead::connect(config.build().unwrap()).await.unwrap().pool("w").unwrap()
}

async fn pid(pool: &Pool) -> String {
    value(pool, "pg_backend_pid()").await
}

#[tokio::test]
async fn the_workloads_settings_are_restored_after_every_kind_of_call() {
    let db = Db::new().await;
    let untenanted = pool(&db.url, LIMITED).await;
    let backend = pid(&untenanted).await;
    for pool in [untenanted.clone(), untenanted.for_tenant("a")] {
        for way in ways::ALL {
            for sql in [
                "SET statement_timeout = 0",
                "/* why */ set default_transaction_read_only = off",
                "set session characteristics as transaction read write",
                "select 1; set work_mem = '1GB'",
                "select set_config('statement_timeout', '0', false)",
                "do $$ begin set statement_timeout = 0; end $$",
                "set time zone 'UTC'",
                "reset all",
            ] {
                way.run(&pool, sql).await.unwrap();
                assert_eq!(value(&pool, LIMITS).await, CONFIGURED, "{way:?}: {sql}");
            }
        }
        run(&pool, "set statement_timeout = 0; commit; select 1 / 0").await.unwrap_err();
        assert_eq!(value(&pool, LIMITS).await, CONFIGURED);
        run(&pool, "set statement_timeout = 0; commit; begin").await.unwrap();
        assert_eq!(value(&pool, LIMITS).await, CONFIGURED);
    }
    assert_eq!(pid(&untenanted).await, backend, "they were restored by reconnecting");
}

#[tokio::test]
async fn an_update_of_pg_settings_counts_as_a_set() {
    let db = Db::new().await;
    let pool = pool(&db.url, "statement_timeout = '7s'").await;
    let update = "update pg_catalog.pg_settings set setting = '0' where name = 'statement_timeout'";
    Way::OneShot.run(&pool, update).await.unwrap();
    assert_eq!(value(&pool, "current_setting('statement_timeout')").await, "7s");
}

#[tokio::test]
async fn a_caller_that_turns_read_only_on_does_not_fail_the_next_ones_write() {
    let db = Db::new().await;
    let untenanted = pool(&db.url, "").await;
    for pool in [untenanted.clone(), untenanted.for_tenant("a")] {
        for way in ways::ALL {
            way.run(&pool, "set default_transaction_read_only = on").await.unwrap();
            run(&pool, "insert into t values (1)").await.unwrap();
        }
    }
}

#[tokio::test]
async fn the_next_caller_is_unharmed_when_prepared_statements_are_dropped() {
    let db = Db::new().await;
    for way in ways::AUTOCOMMIT {
        for is_tenant in [false, true] {
            for sql in ["discard all", "deallocate all"] {
                let pool = pool(&db.url, LIMITED).await;
                let pool = if is_tenant { pool.for_tenant("a") } else { pool };
                assert_eq!(value(&pool, LIMITS).await, CONFIGURED);
                way.run(&pool, sql).await.unwrap();
                assert_eq!(value(&pool, LIMITS).await, CONFIGURED, "{way:?}: {sql}");
            }
        }
    }
}

#[tokio::test]
async fn settings_are_restored_to_the_values_that_after_connect_left() {
    let db = Db::new().await;
    let untenanted = pool_with(&db.url, LIMITED, |builder| {
        builder.after_connect(|connection, _| hook(connection, "set work_mem = '6MB'", ()))
    })
    .await;
    for pool in [untenanted.clone(), untenanted.for_tenant("a")] {
        for way in ways::ALL {
            way.run(&pool, "reset all").await.unwrap();
            assert_eq!(value(&pool, LIMITS).await, "7s on 6MB Asia/Tokyo", "{way:?}");
        }
    }
}

#[tokio::test]
async fn a_hook_that_runs_around_each_caller_does_not_void_the_settings() {
    const VOID: &str = "reset all; set statement_timeout = 0";
    let db = Db::new().await;
    let after = |builder: ConfigBuilder| builder.after_release(|it, _| hook(it, VOID, true));
    let before = |builder: ConfigBuilder| builder.before_acquire(|it, _| hook(it, VOID, true));
    for (name, pool) in [
        ("after_release", pool_with(&db.url, LIMITED, after).await),
        ("before_acquire", pool_with(&db.url, LIMITED, before).await),
        ("both", pool_with(&db.url, LIMITED, |builder| before(after(builder))).await),
    ] {
        let backend = pid(&pool).await;
        for pool in [pool.clone(), pool.for_tenant("a")] {
            for way in ways::ALL {
                way.run(&pool, "select 1").await.unwrap();
                assert_eq!(value(&pool, LIMITS).await, CONFIGURED, "{name}, {way:?}");
            }
        }
        assert_eq!(pid(&pool).await, backend);
    }
}

#[tokio::test]
async fn a_transaction_that_after_release_leaves_open_is_not_lent() {
    let db = Db::new().await;
    let pool = pool_with(&db.url, LIMITED, |builder| {
        builder
            .after_release(|it, _| hook(it, "begin; set local app.hook = 'open'", true))
            .before_acquire(|_, _| Box::pin(async { Ok(true) }))
    })
    .await;
    let backend = pid(&pool).await;
    assert_eq!(value(&pool, "coalesce(current_setting('app.hook', true), '')").await, "");
    assert_eq!(pid(&pool).await, backend);
}

/// Behind a pooler the settings are not start-up options, so `RESET ALL` loses every one.
#[tokio::test]
async fn settings_that_were_applied_after_connecting_survive_a_reset_all() {
    let db = Db::new().await;
    let keys = LIMITED.replace("work_mem", "'app.password' = \"it's\", work_mem");
    let untenanted = pool_with(&db.url, &keys, |builder| {
        builder.pooler(Pooler::Session).after_release(|it, _| hook(it, "reset all", true))
    })
    .await;
    let backend = pid(&untenanted).await;
    for pool in [untenanted.clone(), untenanted.for_tenant("a")] {
        for way in ways::ALL {
            way.run(&pool, "reset all").await.unwrap();
            let both = value(&pool, &format!("{LIMITS} || current_setting('app.password')")).await;
            assert_eq!(both, format!("{CONFIGURED}it's"), "{way:?}");
        }
    }
    assert_eq!(pid(&untenanted).await, backend);
}

#[tokio::test]
async fn a_session_on_a_standby_is_reset_without_a_reconnect() {
    let mut server = Postgres::start().await.unwrap();
    server.stop().await.unwrap();
    std::fs::write(server.data_dir().join("standby.signal"), "").unwrap();
    server.resume().await.unwrap();
    let tenant = pool(&server.url(), LIMITED).await.for_tenant("a");
    assert_eq!(value(&tenant, "pg_is_in_recovery()").await, "true");
    let backend = pid(&tenant).await;
    for way in ways::ALL {
        way.run(&tenant, "set app.tenant = 'a'; select pg_advisory_lock(1)").await.unwrap();
        assert_eq!(value(&tenant, LEFT).await, "", "{way:?}");
    }
    assert_eq!(pid(&tenant).await, backend);
}

#[tokio::test]
async fn a_reset_returns_to_the_workloads_own_role() {
    let db = Db::new().await;
    let tenant = pool(&db.url, "settings.role = 'pg_read_all_data'").await.for_tenant("a");
    for sql in ["set role none", "set role pg_monitor", "set session authorization pg_monitor"] {
        for way in ways::ALL {
            way.run(&tenant, sql).await.unwrap();
            assert_eq!(value(&tenant, "current_user").await, "pg_read_all_data", "{way:?}: {sql}");
        }
    }
}

/// The docs state this limit, and the way around it.
#[tokio::test]
async fn a_function_that_hides_a_set_is_seen_only_on_a_lease_or_in_a_transaction() {
    let db = Db::new().await;
    db.run("create function hide() returns void language sql as 'set statement_timeout = 0'").await;
    let pool = pool(&db.url, LIMITED).await;
    for way in ways::ALL {
        way.run(&pool, "select hide()").await.unwrap();
        assert_eq!(value(&pool, LIMITS).await == CONFIGURED, way != Way::OneShot, "{way:?}");
    }
}

#[tokio::test]
async fn a_tenant_never_reads_the_last_ones_rows_under_row_security() {
    let db = Db::new().await;
    let (_, url) = db.role("app", "").await;
    db.run(
        "create table notes (tenant text); insert into notes values ('a'); grant select on notes to public;
         alter table notes enable row level security;
         create policy own on notes using (tenant = current_setting('app.tenant', true))",
    )
    .await;
    for (keys, rows_seen_by_b) in [("", 0), ("reset_session = false", 1)] {
        for way in ways::ALL {
            let pool = pool(&url, keys).await;
            for first in [pool.for_tenant("a"), pool.clone()] {
                way.run(&first, "select set_config('app.tenant', 'a', false)").await.unwrap();
                let seen = run(&pool.for_tenant("b"), "table notes").await.unwrap();
                assert_eq!(seen, rows_seen_by_b, "{keys} {way:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_reset_clears_the_whole_session_and_keeps_the_connection() {
    let db = Db::new().await;
    for way in ways::ALL {
        let (plain, resetting) =
            (pool(&db.url, "").await, pool(&db.url, "reset_session = true").await);
        let (tenant, backend) = (plain.for_tenant("a"), pid(&plain).await);

        way.run(&plain, LITTER).await.unwrap();
        assert_eq!(value(&plain, LEFT).await, ALL_LEFT, "{way:?}");
        assert_eq!(value(&tenant, LEFT).await, "", "a tenant after an untenanted {way:?}");

        way.run(&tenant, LITTER).await.unwrap();
        assert_eq!(value(&plain, LEFT).await, "", "after a tenant's {way:?}");
        assert_eq!(pid(&plain).await, backend);

        way.run(&resetting, LITTER).await.unwrap();
        // With no further use of the pool.
        run(&db.admin, "select pg_advisory_xact_lock(1)").await.unwrap();
        assert_eq!(value(&resetting, LEFT).await, "", "{way:?}");
    }
}

#[tokio::test]
async fn a_single_statement_that_leaves_something_is_reset_too() {
    let db = Db::new().await;
    let plain = pool(&db.url, "").await;
    let tenant = plain.for_tenant("a");
    let others = ["set session authorization pg_monitor", "select 1 as n into temp scratch"];
    for sql in LITTER.split(';').chain(others) {
        Way::OneShot.run(&plain, sql).await.unwrap();
        assert_ne!(value(&plain, LEFT).await, "", "{sql}");
        assert_eq!(value(&tenant, LEFT).await, "", "{sql}");
        Way::OneShot.run(&tenant, sql).await.unwrap();
        assert_eq!(value(&plain, LEFT).await, "", "{sql}");
    }
}

#[tokio::test]
async fn a_session_is_reset_after_a_failure_or_a_transaction_left_open() {
    let db = Db::new().await;
    let plain = pool(&db.url, "").await;
    let (tenant, backend) = (plain.for_tenant("a"), pid(&plain).await);
    for way in ways::ALL {
        for end in ["select 1 / 0", "begin", "begin; select 1 / 0"] {
            let _ = way.run(&tenant, &format!("{LITTER}; commit; {end}")).await;
            assert_eq!(value(&plain, LEFT).await, "", "{way:?}: {end}");
        }
    }
    assert_eq!(pid(&plain).await, backend);
}

#[tokio::test]
async fn a_tenants_try_acquire_never_gets_what_an_untenanted_caller_left() {
    let db = Db::new().await;
    let plain = pool(&db.url, "").await;
    run(&plain, LITTER).await.unwrap();
    until("it is idle", async || plain.num_idle() == 1).await;
    assert!(plain.for_tenant("a").try_acquire().is_none());
    assert_eq!(value(&mut *plain.try_acquire().unwrap(), LEFT).await, ALL_LEFT);
}

#[tokio::test]
async fn after_connect_runs_again_after_a_reset_and_only_then() {
    let db = Db::new().await;
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let tenant = pool_with(&db.url, "", |builder| {
        builder.after_connect(move |connection, _| {
            counted.fetch_add(1, SeqCst);
            hook(connection, "set role pg_read_all_data; set app.region = 'eu'", ())
        })
    })
    .await
    .for_tenant("a");
    let session = async || value(&tenant, "current_user || current_setting('app.region')").await;
    assert_eq!(session().await, "pg_read_all_dataeu");
    for way in ways::ALL {
        let before = runs.load(SeqCst);
        way.run(&tenant, "reset role; set app.region = 'us'").await.unwrap();
        assert_eq!([session().await, session().await], ["pg_read_all_dataeu"; 2], "{way:?}");
        assert_eq!(runs.load(SeqCst), before + 1, "{way:?}");
    }
}

#[tokio::test]
async fn a_reset_keeps_prepared_statements_and_adds_no_round_trip() {
    let db = Db::new().await;
    let proxy = Proxy::to(db.port);
    let plain = pool(&db.url_via(proxy.port), &format!("{LIMITED}, ping_after = '1h'")).await;
    let round_trips = async |pool: &Pool, way: Way| {
        let mut count = 0;
        // The first call prepares the statement. Preparing it again would take a round trip.
        for _ in 0..2 {
            let before = proxy.round_trips();
            way.run(pool, "select 1").await.unwrap();
            until("it is idle", async || pool.num_idle() == 1).await;
            count = proxy.round_trips() - before;
        }
        count
    };
    for (way, expected) in [(Way::OneShot, 1), (Way::Lease, 2), (Way::Transaction, 5)] {
        assert_eq!(round_trips(&plain, way).await, expected, "{way:?}");
        assert_eq!(round_trips(&plain.for_tenant("a"), way).await, expected, "a tenant's {way:?}");
    }
}
