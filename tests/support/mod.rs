//! Real servers for tests, and waiting on conditions.
#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod pgbouncer;
pub mod proxy;
pub mod tls;

use std::{
    path::PathBuf,
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgExecutor, PgPool, postgres::PgPoolOptions};
use sqlx_bulkhead::{
    Bulkhead, Config, Pool, Reason, Rejection, WorkloadSnapshot, testing::Postgres,
};
use tokio::sync::OnceCell;

/// How long a test waits before it fails. It is well under the `pg_sleep(60)` that tests use for a
/// statement that only a cancel can end.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Polls `holds` until it is true. Panics after [`PATIENCE`].
pub async fn until(what: &str, holds: impl AsyncFnMut() -> bool) {
    poll_until(PATIENCE, ms(5), what, holds).await
}

pub async fn poll_until(
    limit: Duration,
    pause: Duration,
    what: &str,
    mut holds: impl AsyncFnMut() -> bool,
) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < limit, "gave up waiting until {what}");
        tokio::time::sleep(pause).await;
    }
}

/// Awaits `future`. Panics after [`PATIENCE`].
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it hung")
}

/// Runs `work` until `moment` completes, then drops it. Panics if `work` ends first.
pub async fn abandon(work: impl Future, moment: impl Future) {
    tokio::select! {
        _ = work => panic!("the work ended before it could be abandoned"),
        _ = moment => {}
    }
}

/// Runs `sql` unprepared, and gives the number of rows that it returned or changed.
pub async fn run<'c>(executor: impl PgExecutor<'c>, sql: &str) -> sqlx::Result<u64> {
    Ok(sqlx::raw_sql(AssertSqlSafe(sql)).execute(executor).await?.rows_affected())
}

/// The body of a hook that runs `sql` and gives `result`.
pub fn hook<'c, T: Send + 'c>(
    connection: &'c mut PgConnection,
    sql: &'static str,
    result: T,
) -> BoxFuture<'c, sqlx::Result<T>> {
    Box::pin(async move { run(connection, sql).await.map(|_| result) })
}

/// Evaluates an SQL expression in a prepared query, and gives its value as text.
pub async fn value<'c>(executor: impl PgExecutor<'c>, expression: &str) -> String {
    sqlx::query_scalar(AssertSqlSafe(format!("select ({expression})::text")))
        .fetch_one(executor)
        .await
        .unwrap()
}

pub fn rejection<T>(result: sqlx::Result<T>) -> Rejection {
    let error = result.err().expect("it was not rejected");
    Rejection::find(&error).unwrap_or_else(|| panic!("not a rejection: {error}")).clone()
}

pub fn reason<T>(result: sqlx::Result<T>) -> Reason {
    rejection(result).reason()
}

pub fn state(bulkhead: &Bulkhead, workload: &str) -> WorkloadSnapshot {
    bulkhead.snapshot().workloads[workload].clone()
}

pub fn config(url: &str, toml: &str) -> Config {
    Config::from_toml(&format!("url = '{url}'\n{toml}")).unwrap()
}

/// A bulkhead with the one workload `w`, whose TOML `keys` are separated by `; `.
pub async fn single(url: &str, keys: &str) -> (Bulkhead, Pool) {
    let bulkhead =
        Bulkhead::connect(config(url, &format!("[workloads.w]\n{}", keys.replace("; ", "\n"))))
            .await
            .unwrap();
    let pool = bulkhead.pool("w").unwrap();
    (bulkhead, pool)
}

/// A database of one test's own, with a table `t (n int)`.
pub struct Db {
    pub url: String,
    pub name: String,
    pub port: u16,
    /// A superuser's pool, to watch and change the server from outside the bulkhead.
    pub admin: PgPool,
    data_dir: PathBuf,
}

impl Db {
    /// Creates one on the server that all tests of a binary share.
    pub async fn new() -> Self {
        static SHARED: OnceCell<Postgres> = OnceCell::const_new();
        Self::on(
            SHARED
                .get_or_init(async || Postgres::start_with(&["max_connections=600"]).await.unwrap())
                .await,
        )
        .await
    }

    pub async fn on(server: &Postgres) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("db{}", COUNT.fetch_add(1, Ordering::Relaxed));
        if tls::is_required() {
            tls::require(&server.data_dir());
        }
        let mut first = PgConnection::connect(&server.url()).await.unwrap();
        run(&mut first, &format!("create database {name}")).await.unwrap();
        let url = format!("{}{name}", server.url().strip_suffix("postgres").unwrap());
        let admin = PgPoolOptions::new().connect(&url).await.unwrap();
        run(&admin, "create table t (n int); grant all on t to public").await.unwrap();
        Self { url, name, port: server.port(), admin, data_dir: server.data_dir() }
    }

    pub async fn run(&self, sql: &str) {
        run(&self.admin, sql).await.unwrap();
    }

    /// Creates a role named after this database, and gives its name and URL.
    pub async fn role(&self, suffix: &str, options: &str) -> (String, String) {
        let role = format!("{}_{suffix}", self.name);
        self.run(&format!("create role {role} login password 'hunter2' {options}")).await;
        let url = format!("postgres://{role}:hunter2@127.0.0.1:{}/{}", self.port, self.name);
        (role, url)
    }

    /// This database's URL through the proxy on `port`.
    pub fn url_via(&self, port: u16) -> String {
        if tls::is_required() {
            tls::allow_plain_text(&self.data_dir, &self.name);
        }
        format!(
            "{}?sslmode=disable",
            self.url.replace(&format!(":{}/", self.port), &format!(":{port}/"))
        )
    }

    /// Counts this database's backends that meet a condition on `pg_stat_activity`.
    pub async fn count(&self, condition: &str) -> usize {
        let backends = format!(
            "select count(*) from pg_stat_activity where datname = current_database() and {condition}"
        );
        value(&self.admin, &backends).await.parse().unwrap()
    }

    pub async fn until_count(&self, condition: &str, expected: usize) {
        until(&format!("{expected} backends have {condition}"), async || {
            self.count(condition).await == expected
        })
        .await;
    }

    pub async fn until_sleeping(&self, expected: usize) {
        self.until_count("wait_event = 'PgSleep'", expected).await;
    }

    pub async fn rows(&self) -> usize {
        value(&self.admin, "select count(*) from t").await.parse().unwrap()
    }
}
