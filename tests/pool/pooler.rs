//! Through connection poolers. `cargo test -- --ignored` runs those that need PgBouncer.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{TryStreamExt, future::join_all};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, Row, postgres::PgConnectOptions};
use sqlx_bulkhead::{
    Bulkhead, Config, Pool, Pooler, Reason, Rejection, Status, WorkloadConfig, WorkloadStatus,
    check, testing::Postgres,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
};

use crate::{
    support::{pgbouncer::PgBouncer, *},
    ways,
};

const POOLED: &str = "pooler = 'session'\nworkloads.w = { max_size = 1, statement_timeout = '77s', read_only = true }";

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn settings_and_cancels_work_in_session_mode() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "session", "").await;
    let pool = Bulkhead::connect(config(&bouncer.url, POOLED)).await.unwrap().pool("w").unwrap();
    for way in ways::ALL {
        abandon(way.run(&pool, "select pg_sleep(60)"), db.until_sleeping(1)).await;
        assert_eq!(value(&pool, "current_setting('statement_timeout')").await, "77s");
        assert!(
            way.run(&pool, "insert into t values (1)")
                .await
                .unwrap_err()
                .to_string()
                .contains("read-only")
        );
    }
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn a_backend_that_passed_to_another_client_is_never_signalled() {
    let db = Db::new().await;
    // With room for only the control connection and one more, the stranger must get our backend.
    let bouncer = PgBouncer::in_mode(&db, "session", "default_pool_size = 2").await;
    let proxy = proxy::Proxy::to(bouncer.port);
    let url = format!("postgres://app@127.0.0.1:{}/pooled?sslmode=disable", proxy.port);
    let bulkhead = Bulkhead::connect(config(&url, POOLED)).await.unwrap();
    let mut lease = bulkhead.pool("w").unwrap().acquire().await.unwrap();
    let pid = value(&mut *lease, "pg_backend_pid()").await;
    proxy.cut();
    db.until_count("application_name like 'bulkhead/w%'", 0).await;

    let options = bouncer
        .url
        .parse::<PgConnectOptions>()
        .unwrap()
        .extra_float_digits(None)
        .application_name("bulkhead/w");
    let mut stranger = loop {
        let mut candidate = PgConnection::connect_with(&options).await.unwrap();
        if value(&mut candidate, "pg_backend_pid()").await == pid {
            break candidate;
        }
        // The control connection's old backend. Ending it leaves only the other to be had.
        let _ = run(&mut candidate, "select pg_terminate_backend(pg_backend_pid())").await;
    };
    let give_back = async {
        db.until_sleeping(1).await;
        drop(lease);
        bulkhead.close(ms(300)).await;
    };
    soon(async { tokio::join!(run(&mut stranger, "select pg_sleep(1.5)"), give_back) })
        .await
        .0
        .unwrap();
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn an_undeclared_pooler_stops_the_start_whether_it_refuses_or_drops_our_options() {
    for extra in ["", "ignore_startup_parameters = extra_float_digits,options"] {
        let db = Db::new().await;
        let bouncer = PgBouncer::in_mode(&db, "session", extra).await;
        let config = config(&bouncer.url, "workloads.w.max_size = 1");
        let message = Bulkhead::connect(config.clone()).await.unwrap_err().to_string();
        assert!(message.contains("set pooler = \"session\""), "{message}");
        let lazy = Bulkhead::connect_lazy(config).unwrap().pool("w").unwrap();
        assert!(rejection(lazy.acquire().await).to_string().contains("set pooler = \"session\""));
    }
}

async fn plain_connection(bouncer: &PgBouncer) -> PgConnection {
    let options = bouncer.url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
    PgConnection::connect_with(&options.application_name("neighbor")).await.unwrap()
}

/// Another application on the same pooler. It checks each of its answers, and that its settings
/// stay as they were.
struct Neighbor {
    stop: Arc<AtomicBool>,
    clients: JoinSet<u32>,
}

impl Neighbor {
    async fn start(bouncer: &PgBouncer) -> Self {
        const SETTINGS: &str =
            "concat_ws(' ', current_setting('statement_timeout'), current_setting('search_path'),
            current_setting('default_transaction_read_only'), current_setting('application_name'),
            current_setting('client_connection_check_interval'), current_setting('work_mem'))";
        let (stop, mut clients) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        for _ in 0..3 {
            let (mut connection, stop) = (plain_connection(bouncer).await, stop.clone());
            let expected = value(&mut connection, SETTINGS).await;
            clients.spawn(async move {
                let mut rounds = 0;
                while !stop.load(Relaxed) {
                    // Both kinds of statement. The unnamed one replaces any that we left on its backend.
                    let sql = format!("select {SETTINGS}, -$1");
                    let query =
                        || sqlx::query_as(AssertSqlSafe(sql.as_str())).bind(i64::from(rounds));
                    let named: (String, i64) = query().fetch_one(&mut connection).await.unwrap();
                    let mut transaction = connection.begin().await.unwrap();
                    let unnamed = sqlx::query_scalar::<_, i64>("select -$1").persistent(false);
                    let unnamed =
                        unnamed.bind(i64::from(rounds)).fetch_one(&mut *transaction).await;
                    transaction.commit().await.unwrap();
                    assert_eq!(named, (expected.clone(), -i64::from(rounds)));
                    assert_eq!(unnamed.unwrap(), named.1);
                    rounds += 1;
                }
                rounds
            });
        }
        Self { stop, clients }
    }

    async fn assert_unharmed(self) {
        self.stop.store(true, Relaxed);
        assert!(soon(self.clients.join_all()).await.iter().all(|&rounds| rounds > 0));
    }
}

/// A bulkhead behind a transaction-mode pooler, with the workloads in `toml`.
async fn transaction_mode(bouncer: &PgBouncer, toml: &str) -> (Bulkhead, Pool) {
    let config = config(&bouncer.url, &format!("pooler = 'transaction'\n{toml}"));
    let bulkhead = Bulkhead::connect(config).await.unwrap();
    let pool = bulkhead.pool("w").unwrap();
    (bulkhead, pool)
}

/// Asserts that `connect`, `check` and the first call after `connect_lazy` all fail with these words.
async fn assert_refused(url: &str, toml: &str, words: &str) {
    let config = config(url, toml);
    let lazy = Bulkhead::connect_lazy(config.clone()).unwrap().pool("w").unwrap();
    for message in [
        soon(Bulkhead::connect(config.clone())).await.unwrap_err().to_string(),
        soon(check(&config, 1)).await.unwrap_err().to_string(),
        rejection(soon(run(&lazy, "select 1")).await).to_string(),
    ] {
        assert!(message.contains(words), "{message}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pgbouncer"]
async fn a_busy_transaction_pooler_is_recognized_before_any_setting_is_applied() {
    let db = Db::new().await;
    for settings in ["default_pool_size = 1", "default_pool_size = 2", "server_round_robin = 1"] {
        let bouncer = PgBouncer::in_mode(&db, "transaction", settings).await;
        let neighbor = Neighbor::start(&bouncer).await;
        for _ in 0..10 {
            assert_refused(&bouncer.url, POOLED, "set pooler = \"transaction\"").await;
            transaction_mode(&bouncer, "workloads.w.max_size = 1").await;
        }
        assert_refused(&bouncer.url, "workloads.w.max_size = 1", "pooler = \"transaction\"").await;
        neighbor.assert_unharmed().await;
    }
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn transaction_mode_is_refused_where_backends_are_fixed() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "session", "").await;
    for url in [&bouncer.url, &db.url] {
        let toml = "pooler = 'transaction'\nworkloads.w.max_size = 1";
        assert_refused(url, toml, "set pooler = \"session\"").await;
    }
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn statement_mode_is_refused_however_it_is_declared() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "statement", "").await;
    for toml in [POOLED, "pooler = 'transaction'\nworkloads.w.max_size = 1"] {
        assert_refused(&bouncer.url, toml, "statement mode").await;
    }
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn where_the_mode_cannot_be_tested_the_declaration_is_trusted_with_a_warning() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "session", "default_pool_size = 1").await;
    let bulkhead = Bulkhead::connect(config(&bouncer.url, POOLED)).await.unwrap();
    let pool = bulkhead.pool("w").unwrap();
    assert_eq!(value(&pool, "current_setting('statement_timeout')").await, "77s");
    let warnings = state(&bulkhead, "w").warnings.join("\n");
    assert!(warnings.contains("the `pooler` key is trusted"), "{warnings}");
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn untracked_statements_and_a_cache_of_0_are_refused_and_leave_nothing_behind() {
    let db = Db::new().await;
    let toml = "pooler = 'transaction'\nworkloads.w.max_size = 1";
    let no_cache = |bouncer: &PgBouncer| format!("{}?statement-cache-capacity=0", bouncer.url);
    let tracking = PgBouncer::in_mode(&db, "transaction", "").await;
    assert_refused(&no_cache(&tracking), toml, "remove statement-cache-capacity=0").await;

    let settings = "max_prepared_statements = 0\ndefault_pool_size = 1";
    let bouncer = PgBouncer::in_mode(&db, "transaction", settings).await;
    assert_refused(&bouncer.url, toml, "max_prepared_statements above 0").await;
    assert_refused(&no_cache(&bouncer), toml, "another client's rows").await;
    let mut other = plain_connection(&bouncer).await;
    assert_eq!(run(&mut other, "select from pg_prepared_statements").await.unwrap(), 0);

    // Now the name that sqlx picks first is taken.
    value(&mut other, "1").await;
    assert_refused(&bouncer.url, toml, "max_prepared_statements above 0").await;
    assert_eq!(value(&mut other, "1").await, "1");
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn settings_come_from_the_role_and_the_printed_statements_mend_a_mismatch() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "").await;
    let toml = "[workloads.w]
        max_size = 1
        statement_timeout = '2m'
        read_only = true
        settings = { search_path = 'store, public', work_mem = '8192kB' }";
    let declared = format!("pooler = 'transaction'\n{toml}");
    assert_refused(&bouncer.url, &declared, "ALTER ROLE").await;
    let mut other = plain_connection(&bouncer).await;
    assert_eq!(value(&mut other, "current_setting('statement_timeout')").await, "0");

    let message = check(&config(&bouncer.url, &declared), 1).await.unwrap_err().to_string();
    let (start, end) = (message.find("ALTER ROLE").unwrap(), message.find(" then have").unwrap());
    db.run(&message[start..end]).await;
    let its_backends = format!("usename = '{}'", bouncer.role);
    db.run(&format!("select pg_terminate_backend(pid) from pg_stat_activity where {its_backends}"))
        .await;
    db.until_count(&its_backends, 0).await;

    let (_bulkhead, pool) = transaction_mode(&bouncer, toml).await;
    for way in ways::ALL {
        way.run(&pool, "insert into t values (1)").await.unwrap_err();
    }
    assert_eq!(value(&pool, "current_setting('statement_timeout')").await, "2min");
    assert_eq!(value(&pool, "current_setting('search_path')").await, "store, public");
}

/// Asks for `n` back in each way that is safe behind a transaction-mode pooler.
async fn echo_in_every_way(pool: &Pool, n: i64) {
    // More texts than sqlx caches, so that it also closes statements.
    let sql = format!("select $1 + 0 * {}", n % 130);
    let query = || sqlx::query_scalar::<_, i64>(AssertSqlSafe(sql.as_str())).bind(n);
    let unnamed = || sqlx::query_scalar::<_, i64>("select $1").bind(n).persistent(false);
    assert_eq!(query().fetch_one(pool).await.unwrap(), n);
    assert_eq!(query().fetch_one(&mut *pool.acquire().await.unwrap()).await.unwrap(), n);
    assert_eq!(unnamed().fetch_one(pool).await.unwrap(), n);
    assert_eq!(unnamed().fetch_all(pool).await.unwrap(), [n]);
    assert_eq!(unnamed().fetch(pool).try_next().await.unwrap(), Some(n));
    let mut transaction = pool.begin().await.unwrap();
    assert_eq!(query().fetch_one(&mut *transaction).await.unwrap(), n);
    assert_eq!(unnamed().fetch_one(&mut *transaction).await.unwrap(), n);
    if n % 2 == 0 {
        transaction.commit().await.unwrap();
    } else {
        drop(transaction);
    }
    let insert = |sql| sqlx::query(sql).bind(n).persistent(false).execute(pool);
    assert_eq!(insert("insert into t values ($1)").await.unwrap().rows_affected(), 1);
    insert("insert into t values ($1 / 0)").await.unwrap_err();
    // sqlx looks this type up with queries of its own.
    let row = sqlx::query("select $1, array['calm'::mood]").bind(n).fetch_one(pool).await.unwrap();
    assert_eq!(row.get::<i64, _>(0), n);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pgbouncer"]
async fn both_clients_of_a_transaction_pooler_get_their_own_answers() {
    const CALLERS: i64 = 3;
    const ROUNDS: i64 = 60;
    let db = Db::new().await;
    db.run("create type mood as enum ('calm')").await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "default_pool_size = 3").await;
    let neighbor = Neighbor::start(&bouncer).await;
    let toml = "workloads.w = { max_size = 2, acquire_timeout = '20s', ping_after = '1ms' }";
    let (bulkhead, pool) = transaction_mode(&bouncer, toml).await;
    join_all((0..CALLERS).map(async |caller| {
        for round in 0..ROUNDS {
            echo_in_every_way(&pool, caller * ROUNDS + round).await;
        }
    }))
    .await;
    bulkhead.close(PATIENCE).await;
    neighbor.assert_unharmed().await;
    assert_eq!(db.rows().await as i64, CALLERS * ROUNDS);
    db.until_count("state like 'idle in transaction%'", 0).await;
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn no_reset_session_setting_or_unnamed_statement_reaches_a_shared_backend() {
    let server = Postgres::start().await.unwrap();
    let db = Db::on(&server).await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "").await;
    let alter = format!("alter role {} set", bouncer.role);
    db.run(&format!("{alter} log_statement = 'all'; {alter} default_transaction_read_only = on"))
        .await;
    let toml = "workloads.w = { max_size = 1, read_only = true, tenant_max_size = 1 }";
    let (bulkhead, pool) = transaction_mode(&bouncer, toml).await;
    for pool in [pool.for_tenant("a"), pool.for_tenant("b"), pool] {
        for way in ways::ALL {
            way.run(&pool, "select 'ours'").await.unwrap();
            way.run(&pool, "select 1 / 0").await.unwrap_err();
        }
        pool.prepare(sqlx::SqlStr::from_static("select n from t")).await.unwrap();
    }
    bulkhead.close(PATIENCE).await;
    let log = fs::read_to_string(server.data_dir().with_file_name("log")).unwrap().to_lowercase();
    assert!(log.contains("select 'ours'"), "{log}");
    for words in [
        "<unnamed>",
        "reset all",
        "reset default",
        "discard ",
        ", false)",
        "pg_cancel",
        "pg_terminate",
    ] {
        assert_eq!(log.lines().find(|line| line.contains(words)), None);
    }
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn behind_a_transaction_pooler_the_cap_holds_without_cancels_and_both_reports_say_so() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "").await;
    let toml = "workloads.w = { max_size = 1, max_waiting = 0, cancel_after = '1ms' }\nworkloads.fast.max_size = 1";
    let (bulkhead, pool) = transaction_mode(&bouncer, toml).await;
    let scoped = bulkhead.scoped_pool("fast").unwrap();
    for way in ways::ALL {
        let mut gate = db.admin.begin().await.unwrap();
        run(&mut *gate, "lock t").await.unwrap();
        let waits = db.until_count("wait_event_type = 'Lock'", 1);
        abandon(pool.scope(way.run(&scoped, "select * from t")), waits).await;
        tokio::time::sleep(ms(300)).await;
        assert_eq!(reason(pool.scope(run(&scoped, "select 1")).await), Reason::QueueFull);
        run(&scoped, "select 1").await.unwrap();
        assert_eq!(db.count("wait_event_type = 'Lock'").await, 1);
        assert_eq!(state(&bulkhead, "w").holders[0].pid, None);
        gate.commit().await.unwrap();
        until("the slot is free", async || state(&bulkhead, "w").in_use == 0).await;
    }
    let declared = config(&bouncer.url, &format!("pooler = 'transaction'\n{toml}"));
    let report = check(&declared, 1000).await.unwrap();
    assert!(report.limits.is_empty(), "{report:?}");
    for warnings in
        [state(&bulkhead, "w").warnings, report.workloads["w"].clone().unwrap().warnings]
    {
        assert!(
            matches!(&warnings[..], [one] if one.contains("are not cancelled")),
            "{warnings:?}"
        );
    }

    abandon(run(&pool, "select pg_sleep(60)"), db.until_sleeping(1)).await;
    soon(bulkhead.close(ms(100))).await;
}

/// We run it in a transaction of our own, which must end as the statement would have by itself.
#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn an_abandoned_unnamed_write_commits_behind_a_transaction_pooler() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "").await;
    let (_bulkhead, pool) = transaction_mode(&bouncer, "workloads.w.max_size = 1").await;
    // The second fails after its first row.
    for last in [1, 0] {
        let mut gate = db.admin.begin().await.unwrap();
        run(&mut *gate, "select pg_advisory_xact_lock(1)").await.unwrap();
        let sql =
            "insert into t select 1 / n from pg_advisory_xact_lock(1), unnest(array[1, $1]) n";
        let insert = sqlx::query(sql).bind(last).persistent(false).execute(&pool);
        abandon(insert, db.until_count("wait_event_type = 'Lock'", 1)).await;
        gate.commit().await.unwrap();
        assert_eq!(value(&pool, "select count(*) from t").await, "2");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pgbouncer"]
async fn tenant_caps_and_the_breaker_hold_behind_a_transaction_pooler() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "").await;
    let neighbor = Neighbor::start(&bouncer).await;
    let toml = "workloads.w = { max_size = 2, tenant_max_size = 1, breaker = true }";
    let (_bulkhead, pool) = transaction_mode(&bouncer, toml).await;
    let held = pool.for_tenant("a").begin().await.unwrap();
    rejection(run(&pool.for_tenant("a"), "select 1").await);
    run(&pool.for_tenant("b"), "select 1").await.unwrap();
    drop(held);

    let times_out = "set local statement_timeout = 1; select pg_sleep(60)";
    until("the breaker opens", async || {
        let error = run(&pool, times_out).await.unwrap_err();
        Rejection::find(&error).is_some_and(|it| it.reason() == Reason::BreakerOpen)
    })
    .await;
    neighbor.assert_unharmed().await;
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn the_slow_lane_holds_behind_a_transaction_pooler() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "default_pool_size = 10").await;
    let toml = "workloads.w = { max_size = 4, slow_after = '1s', acquire_timeout = '1h' }";
    let (_bulkhead, pool) = transaction_mode(&bouncer, toml).await;
    // The last slot goes only to a statement that is known to be fast.
    value(&pool, "1").await;
    abandon(join_all((0..20).map(|_| run(&pool, "select pg_sleep(60)"))), async {
        db.until_sleeping(3).await;
        assert_eq!(soon(value(&pool, "1")).await, "1");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn a_wait_for_one_of_the_poolers_backends_is_no_outage() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "transaction", "default_pool_size = 1").await;
    let toml = "workloads.w = { max_size = 3, acquire_timeout = '30s', fail_fast_after = '1s' }";
    let (bulkhead, pool) = transaction_mode(&bouncer, toml).await;
    run(&pool, "select 1").await.unwrap();
    let mut other = plain_connection(&bouncer).await;
    let hog = other.begin().await.unwrap();
    let watch = async {
        // Longer than the control connection waits for a ping, and then for a connect.
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(9) {
            assert_ne!(bulkhead.snapshot().status, Status::Down, "after {:?}", began.elapsed());
            tokio::time::sleep(ms(50)).await;
        }
        hog.commit().await.unwrap();
    };
    let call_after = async |millis| {
        tokio::time::sleep(ms(millis)).await;
        run(&pool, "select 1").await.unwrap();
    };
    tokio::join!(watch, join_all([0, 1000, 8500].map(call_after)));
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn settings_come_back_after_a_reset_all_hook_behind_a_session_pooler() {
    let db = Db::new().await;
    let bouncer = PgBouncer::in_mode(&db, "session", "").await;
    let workload =
        WorkloadConfig::new(1).statement_timeout(Duration::from_secs(77)).read_only(true);
    let builder = || {
        Config::builder().url(&bouncer.url).pooler(Pooler::Session).workload("w", workload.clone())
    };
    for builder in [
        builder()
            .after_release(|it, _| Box::pin(async { it.execute("reset all").await.map(|_| true) })),
        builder().before_acquire(|it, _| {
            Box::pin(async { it.execute("reset all").await.map(|_| true) })
        }),
    ] {
        let pool = Bulkhead::connect(builder.build().unwrap()).await.unwrap().pool("w").unwrap();
        let session = "concat_ws(' ', current_setting('statement_timeout'), current_setting('application_name'), pg_backend_pid())";
        let first = value(&pool, session).await;
        assert!(first.starts_with("77s bulkhead/w#"), "{first}");
        for way in ways::ALL {
            way.run(&pool, "insert into t values (1)").await.unwrap_err();
            assert_eq!(value(&pool, session).await, first);
        }
    }
}

async fn assert_limit_is_reported(bulkhead: &Bulkhead) {
    let pool = bulkhead.pool("w").unwrap();
    let mut leases = Vec::new();
    let rejected = loop {
        match pool.acquire().await {
            Ok(lease) => leases.push(lease),
            failure => break rejection(failure),
        }
    };
    assert_eq!(rejected.reason(), Reason::ConnectionLimit, "{rejected}");
    assert_eq!(state(bulkhead, "w").status, WorkloadStatus::ConnectionLimit);
    assert_eq!(bulkhead.snapshot().status, Status::Degraded);
}

const MORE_THAN_ALLOWED: &str = "workloads.w = { max_size = 9, acquire_timeout = '2s' }";

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn pgbouncers_limits_are_connection_limits() {
    let db = Db::new().await;
    let limits = ["max_client_conn", "max_db_client_connections", "max_user_client_connections"];
    join_all(limits.map(async |limit| {
        let bouncer = PgBouncer::in_mode(&db, "transaction", &format!("{limit} = 3")).await;
        assert_limit_is_reported(&transaction_mode(&bouncer, MORE_THAN_ALLOWED).await.0).await;
    }))
    .await;
}

/// The URL of a server that answers each start-up packet with this error.
async fn refusing_server(code: &str, message: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://app@{}/shop?sslmode=disable", listener.local_addr().unwrap());
    let reply = proxy::fatal_error(code, message);
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let Ok(length) = client.read_u32().await else { continue };
            let _ = client.read_exact(&mut vec![0; length as usize - 4]).await;
            let _ = client.write_all(&reply).await;
        }
    });
    url
}

#[tokio::test]
async fn supavisors_limits_are_connection_limits() {
    let messages = [
        "Max client connections reached",
        "MaxClientsInSessionMode: max clients reached - in Session mode max clients are limited to pool_size",
    ];
    join_all(messages.map(async |message| {
        let url = refusing_server("XX000", message).await;
        let config = config(&url, &format!("pooler = 'session'\n{MORE_THAN_ALLOWED}"));
        assert_limit_is_reported(&Bulkhead::connect(config).await.unwrap()).await;
    }))
    .await;
}

#[tokio::test]
async fn rds_proxys_refusal_of_options_names_the_pooler_key() {
    let message =
        "Feature not supported: RDS Proxy currently doesn’t support command-line options.";
    let url = refusing_server("0A000", message).await;
    assert_refused(&url, "workloads.w.max_size = 1", "set pooler = \"session\"").await;
}
