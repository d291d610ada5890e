//! A failover in which the old primary stays up, and only stops accepting writes.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::{Connection, PgConnection};
use sqlx_bulkhead::{Bulkhead, Pool, Status, WorkloadStatus, testing::Postgres};

use crate::{
    support::{pgbouncer::PgBouncer, proxy::Proxy, *},
    ways::{self, Way},
};

const WRITE: &str = "insert into t values (1)";
const SIZE: usize = 8;

/// A server with one database, and an address that leads to it.
struct Primary {
    db: Db,
    address: Proxy,
    _server: Postgres,
}

impl Primary {
    async fn start() -> Self {
        let server = Postgres::start().await.unwrap();
        let db = Db::on(&server).await;
        Self { address: Proxy::to(db.port), db, _server: server }
    }

    /// A workload whose connections are all open.
    async fn workload(&self, keys: &str) -> (Bulkhead, Pool) {
        let url = self.db.url_via(self.address.port);
        let (bulkhead, pool) = single(&url, &format!("max_size = {SIZE}; {keys}")).await;
        drop(join_all((0..SIZE).map(|_| pool.acquire())).await);
        until("all are idle", async || pool.num_idle() == SIZE).await;
        (bulkhead, pool)
    }

    async fn set_read_only(&self, on_or_off: &str) {
        self.db.run(&format!("alter system set default_transaction_read_only = {on_or_off}")).await;
        self.db.run("select pg_reload_conf()").await;
        // The server accepts a new connection only once it has signalled every backend to reload.
        until("the server has reloaded", async || {
            let mut new = PgConnection::connect(&self.db.url).await.unwrap();
            value(&mut new, "current_setting('default_transaction_read_only')").await == on_or_off
        })
        .await;
    }

    /// Starts another server with the same database and password.
    async fn successor(&self) -> (Postgres, sqlx::PgPool) {
        let server = Postgres::start().await.unwrap();
        let admin = sqlx::PgPool::connect(&server.url()).await.unwrap();
        let url = url::Url::parse(&self.db.url).unwrap();
        run(&admin, &format!("create database {}", self.db.name)).await.unwrap();
        let password = url.password().unwrap();
        run(&admin, &format!("alter role postgres password '{password}'")).await.unwrap();
        let moved =
            self.db.url.replace(&format!(":{}/", self.db.port), &format!(":{}/", server.port()));
        let admin = sqlx::PgPool::connect(&moved).await.unwrap();
        run(&admin, "create table t (n int)").await.unwrap();
        (server, admin)
    }
}

async fn until_read_only(bulkhead: &Bulkhead, pool: &Pool, way: Way) {
    until("health says read_only", async || {
        let _ = way.run(pool, WRITE).await;
        state(bulkhead, "w").status == WorkloadStatus::ReadOnly
    })
    .await;
}

/// Waits for one write to succeed. After that, every slot must be able to write.
async fn writes_resume(bulkhead: &Bulkhead, pool: &Pool, way: Way) {
    until("a write succeeds", async || way.run(pool, WRITE).await.is_ok()).await;
    for lease in join_all((0..pool.max_size()).map(|_| pool.acquire())).await {
        run(&mut *lease.unwrap(), WRITE).await.unwrap();
    }
    until("health is ok", async || bulkhead.snapshot().status == Status::Ok).await;
}

#[tokio::test]
async fn writes_follow_the_address_to_the_new_primary_in_every_way() {
    let old = Primary::start().await;
    let (new, new_admin) = old.successor().await;
    for way in ways::ALL {
        old.set_read_only("off").await;
        old.address.retarget(old.db.port);
        let (bulkhead, pool) = old.workload("").await;
        old.set_read_only("on").await;
        old.address.retarget(new.port());
        writes_resume(&bulkhead, &pool, way).await;
        assert_eq!(run(&new_admin, "delete from t").await.unwrap(), SIZE as u64 + 1, "{way:?}");
        old.db.until_count("application_name = 'bulkhead/w'", 0).await;
    }
}

#[tokio::test]
async fn until_the_address_moves_reads_go_on_and_reconnects_are_slow() {
    let old = Primary::start().await;
    let (new, _) = old.successor().await;
    let (bulkhead, pool) = old.workload("").await;
    old.set_read_only("on").await;
    let (began, connects) = (Instant::now(), old.address.workload_connects());
    until_read_only(&bulkhead, &pool, Way::OneShot).await;
    while began.elapsed() < Duration::from_secs(3) {
        join_all(ways::ALL.map(async |way| {
            way.run(&pool, "select * from t").await.unwrap();
            let error = way.run(&pool, WRITE).await.unwrap_err().to_string();
            assert!(error.contains("read-only transaction"), "{error}");
        }))
        .await;
        assert_eq!(state(&bulkhead, "w").status, WorkloadStatus::ReadOnly);
        assert_eq!(bulkhead.snapshot().status, Status::Degraded);
    }
    let reconnects = (old.address.workload_connects() - connects) as u64;
    assert!((1..=began.elapsed().as_secs() + 1).contains(&reconnects), "{reconnects} reconnects");

    old.address.retarget(new.port());
    until("health recovers with no traffic", async || bulkhead.snapshot().status == Status::Ok)
        .await;
    writes_resume(&bulkhead, &pool, Way::OneShot).await;
}

#[tokio::test]
async fn a_server_that_is_read_only_at_the_start_is_reported_until_it_accepts_writes() {
    let primary = Primary::start().await;
    primary.set_read_only("on").await;
    let (bulkhead, pool) = single(&primary.db.url, "max_size = 1").await;
    run(&pool, "select * from t").await.unwrap();
    until("health says read_only", async || {
        state(&bulkhead, "w").status == WorkloadStatus::ReadOnly
    })
    .await;
    primary.set_read_only("off").await;
    writes_resume(&bulkhead, &pool, Way::Transaction).await;
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn a_read_only_server_is_noticed_through_a_pooler() {
    let primary = Primary::start().await;
    for mode in ["session", "transaction"] {
        let bouncer = PgBouncer::in_mode(&primary.db, mode, "").await;
        let toml = format!("pooler = '{mode}'\nworkloads.w.max_size = 3");
        let bulkhead = Bulkhead::connect(config(&bouncer.url, &toml)).await.unwrap();
        let pool = bulkhead.pool("w").unwrap();
        run(&pool, WRITE).await.unwrap();
        primary.set_read_only("on").await;
        until_read_only(&bulkhead, &pool, Way::OneShot).await;
        primary.set_read_only("off").await;
        writes_resume(&bulkhead, &pool, Way::OneShot).await;
    }
}

/// Runs `call` for longer than a replacement takes to fall due, on a workload of one connection.
async fn assert_no_churn(url: &str, keys: &str, call: impl AsyncFn(&Pool)) {
    let (bulkhead, pool) = single(url, &format!("max_size = 1; {keys}")).await;
    let (began, pid) = (Instant::now(), value(&pool, "pg_backend_pid()").await);
    while began.elapsed() < ms(1200) {
        call(&pool).await;
        assert_eq!(value(&pool, "pg_backend_pid()").await, pid);
        assert_ne!(state(&bulkhead, "w").status, WorkloadStatus::ReadOnly);
    }
}

async fn writes_fail(pool: &Pool) {
    for way in ways::ALL {
        way.run(pool, WRITE).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_callers_own_set_costs_no_connection_and_fails_no_later_write() {
    let db = Db::new().await;
    assert_no_churn(&db.url, "", async |pool| {
        for way in ways::ALL {
            way.run(pool, "set default_transaction_read_only = on").await.unwrap();
            run(pool, WRITE).await.unwrap();
        }
        let mut transaction = pool.begin_with("begin read only").await.unwrap();
        run(&mut *transaction, WRITE).await.unwrap_err();
    })
    .await;
}

#[tokio::test]
async fn a_role_that_is_read_only_on_purpose_keeps_its_connections() {
    let db = Db::new().await;
    let (role, url) = db.role("reader", "").await;
    db.run(&format!("alter role {role} set default_transaction_read_only = on")).await;
    assert_no_churn(&url, "", writes_fail).await;
}

#[tokio::test]
async fn a_read_only_workload_keeps_its_connections_to_a_read_only_server() {
    let primary = Primary::start().await;
    primary.set_read_only("on").await;
    assert_no_churn(&primary.db.url, "read_only = true", writes_fail).await;
}
