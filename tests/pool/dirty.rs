//! Whatever one caller leaves on a connection, the next gets a clean one.

use futures_util::StreamExt;
use sqlx::{Connection, PgConnection};
use sqlx_bulkhead::{Bulkhead, Pool};

use crate::{
    support::*,
    ways::{self, Way},
};

/// Through `way`, the next caller gets its own answers, and its write is there for all to see.
async fn assert_clean(db: &Db, pool: &Pool, way: Way, case: &str) {
    way.run(pool, "insert into t values (-1)")
        .await
        .unwrap_or_else(|error| panic!("{case}, then {way:?}: {error}"));
    assert_eq!(
        value(&db.admin, "select array_agg(n) from t where n < 0").await,
        "{-1}",
        "{case}, then {way:?}"
    );
    for n in 1..4 {
        assert_eq!(
            sqlx::query_scalar::<_, i32>("select $1").bind(n).fetch_one(pool).await.unwrap(),
            n,
            "{case}"
        );
    }
    db.run("delete from t where n < 0").await;
}

#[tokio::test]
async fn a_raw_begin_never_swallows_the_next_callers_write() {
    let db = Db::new().await;
    let (_, pool) = single(&db.url, "max_size = 1").await;
    for way in ways::AUTOCOMMIT {
        for sql in [
            "BEGIN",
            "/* a /* nested */ comment */ start transaction",
            "select ';'; begin; insert into t values (-2)",
            "begin; select 1 / 0",
            "begin; savepoint s; insert into t values (-2)",
            "begin; commit and chain",
            r"select e'\''; begin; -- '",
        ] {
            let _ = way.run(&pool, sql).await;
            assert_clean(&db, &pool, Way::OneShot, sql).await;
        }
    }
}

#[tokio::test]
async fn a_dropped_transaction_frees_its_locks_with_no_further_use_of_the_pool() {
    let db = Db::new().await;
    let (_, pool) = single(&db.url, "max_size = 2").await;
    let (mut transaction, mut lease) = (pool.begin().await.unwrap(), pool.acquire().await.unwrap());
    run(&mut *transaction, "lock t in share mode").await.unwrap();
    run(&mut *lease, "begin; lock t in share mode").await.unwrap();
    drop((transaction, lease));
    soon(db.run("begin; lock t; commit")).await;
}

const SPOILERS: [&str; 8] = [
    "copy out that fails, then a script",
    "copy outs that fail in savepoints",
    "copy out",
    "copy out, then a query",
    "copy out that fails",
    "copy out never read",
    "copy in",
    "copy in never begun",
];

async fn spoil(connection: &mut PgConnection, how: &str) {
    const OUT: &str = "copy (select generate_series(1, 5000)) to stdout";
    match how {
        "copy outs that fail in savepoints" => {
            // Each turn leaves sqlx one more reply behind, with no error that ends the loop.
            for table in ["missing", "t", "t"] {
                let Ok(mut savepoint) = connection.begin().await else { break };
                let _ = savepoint.copy_out_raw(&format!("copy {table} to stdout")).await;
                let _ = savepoint.rollback().await;
            }
        }
        "copy out that fails" | "copy out that fails, then a script" => {
            drop(connection.copy_out_raw("copy missing to stdout").await.err().unwrap())
        }
        "copy out never read" => drop(futures_util::poll!(Box::pin(connection.copy_out_raw(OUT)))),
        "copy in never begun" => {
            drop(futures_util::poll!(Box::pin(connection.copy_in_raw("copy t from stdin"))))
        }
        "copy in" => drop(
            connection
                .copy_in_raw("copy t from stdin")
                .await
                .unwrap()
                .send(&b"-2\n"[..])
                .await
                .map(drop),
        ),
        _ => drop(connection.copy_out_raw(OUT).await.unwrap().next().await),
    }
    if how.ends_with("script") {
        let _ = run(&mut *connection, "reset role; reset all").await;
    }
    if how.ends_with("query") {
        let _ = run(&mut *connection, "select 1").await;
        let _ = run(&mut *connection, "select 2").await;
    }
}

#[tokio::test]
async fn a_dropped_copy_never_reaches_the_next_caller() {
    let db = Db::new().await;
    let (_, pool) = single(&db.url, "max_size = 1").await;
    for how in SPOILERS {
        for next in [Way::OneShot, Way::Lease, Way::Transaction] {
            spoil(&mut pool.acquire().await.unwrap(), how).await;
            assert_clean(&db, &pool, next, how).await;
            for ending in ["drop", "rollback", "commit"] {
                let mut transaction = pool.begin().await.unwrap();
                spoil(&mut transaction, how).await;
                // sqlx may read a stale reply, and report success.
                let _ = match ending {
                    "rollback" => transaction.rollback().await,
                    "commit" => transaction.commit().await,
                    _ => {
                        drop(transaction);
                        Ok(())
                    }
                };
                assert_clean(&db, &pool, next, &format!("{how}, {ending}")).await;
            }
        }
    }
}

#[tokio::test]
async fn a_forgotten_savepoint_leaves_no_transaction_open() {
    let db = Db::new().await;
    let (_, pool) = single(&db.url, "max_size = 1").await;
    for next in ways::ALL {
        let mut transaction = pool.begin().await.unwrap();
        std::mem::forget(transaction.begin().await.unwrap());
        transaction.commit().await.unwrap();
        assert_clean(&db, &pool, next, "in a transaction").await;
        std::mem::forget(pool.acquire().await.unwrap().begin().await.unwrap());
        assert_clean(&db, &pool, next, "on a lease").await;
    }
}

#[tokio::test]
async fn a_set_never_reaches_another_workload_even_on_a_shared_budget() {
    let db = Db::new().await;
    let toml = "max_connections = 1\nworkloads.a = { max_size = 1, reserved = 0 }\nworkloads.b = { max_size = 1, reserved = 0 }";
    let bulkhead = Bulkhead::connect(config(&db.url, toml)).await.unwrap();
    let (a, b) = (bulkhead.pool("a").unwrap(), bulkhead.pool("b").unwrap());
    run(&a, "set work_mem = '77MB'").await.unwrap();
    assert_eq!(value(&a, "current_setting('work_mem')").await, "77MB");
    assert_eq!(value(&b, "current_setting('work_mem')").await, "4MB");
    assert_eq!(db.count("application_name like 'bulkhead/%'").await, 1);
}

/// Reclaiming rests on this method, which sqlx leaves out of its docs.
#[tokio::test]
async fn sqlx_shows_a_queued_rollback_through_should_flush() {
    let mut connection = PgConnection::connect(&Db::new().await.url).await.unwrap();
    connection.begin().await.unwrap().commit().await.unwrap();
    assert!(!connection.should_flush());
    drop(connection.begin().await.unwrap());
    assert!(connection.should_flush());
    connection.flush().await.unwrap();
    assert!(!connection.should_flush());
}
