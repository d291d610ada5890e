//! Real `PgPool`s, for crates that take nothing else.

use sqlx::postgres::PgListener;
use tower_sessions_core::{
    SessionStore,
    session::{Id, Record},
};
use tower_sessions_sqlx_store::PostgresStore;

use crate::support::*;

#[tokio::test]
async fn carved_slots_count_against_the_cap_until_the_last_connection_is_closed() {
    let db = Db::new().await;
    let (bulkhead, pool) =
        single(&db.url, "max_size = 3; max_waiting = 0; statement_timeout = '77s'").await;
    assert!(pool.carve(4).await.unwrap_err().to_string().contains("cannot carve 4 slots out of 3"));
    let real = pool.carve(2).await.unwrap();
    assert_eq!(value(&real, "current_setting('statement_timeout')").await, "77s");
    let (ours, theirs) = (
        pool.acquire().await.unwrap(),
        (real.acquire().await.unwrap(), real.acquire().await.unwrap()),
    );
    assert_eq!(
        (state(&bulkhead, "w").carved, db.count("application_name = 'bulkhead/w'").await),
        (2, 3)
    );

    let (closing, check) = (real.close(), async {
        let uptime = bulkhead.snapshot().uptime_seconds;
        until("a few ticks have passed", async || {
            bulkhead.snapshot().uptime_seconds > uptime + 0.3
        })
        .await;
        assert_eq!(reason(pool.acquire().await), sqlx_bulkhead::Reason::QueueFull);
        drop((ours, theirs));
    });
    tokio::join!(closing, check);
    until("the slots are back", async || state(&bulkhead, "w").available == 3).await;
}

#[tokio::test]
async fn a_listener_and_a_session_store_run_on_carved_pools() {
    let db = Db::new().await;
    let (bulkhead, pool) = single(&db.url, "max_size = 3").await;
    let mut listener = PgListener::connect_with(&pool.carve(1).await.unwrap()).await.unwrap();
    listener.listen("orders").await.unwrap();
    run(&pool, "notify orders, 'placed'").await.unwrap();
    assert_eq!(soon(listener.recv()).await.unwrap().payload(), "placed");

    let store = PostgresStore::new(pool.carve(1).await.unwrap());
    store.migrate().await.unwrap();
    let mut record = Record {
        id: Id::default(),
        data: Default::default(),
        expiry_date: time::OffsetDateTime::now_utc() + PATIENCE,
    };
    store.create(&mut record).await.unwrap();
    assert_eq!(store.load(&record.id).await.unwrap().unwrap().id, record.id);

    assert_eq!(state(&bulkhead, "w").carved, 2);
    drop((listener, store));
    until("dropping them gives the slots back", async || state(&bulkhead, "w").available == 3)
        .await;
}
