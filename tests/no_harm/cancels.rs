//! A cancel never undoes what an abandoned statement would have done on a `PgPool`.

use crate::{
    client::{Options, Way},
    harness::*,
    runner::tests,
    servers::{self, Database},
    support::abandon,
};

tests![
    an_abandoned_notify_is_delivered,
    an_abandoned_insert_into_a_foreign_table_commits,
    an_abandoned_dblink_batch_runs_to_its_end,
    abandoned_work_is_cancelled_when_the_login_sets_another_role,
];

/// Abandons `sql` once it sleeps, and waits for the server to finish with it.
async fn abandon_asleep(run: &Run, sql: &str) {
    let client = run.open(Options::size(1)).await;
    abandon(client.try_call(sql), run.until_sleeping(1)).await;
    client.call("select 1").await;
}

/// An abandoned transaction rolls back on either side, so only the other ways keep an effect.
fn autocommits(run: &Run) -> bool {
    run.way != Way::Transaction
}

/// How the server reaches this database as a superuser, as libpq's keys and values.
fn loopback(database: &Database) -> [(&'static str, String); 5] {
    let url: url::Url = database.url.parse().unwrap();
    [
        ("host", "127.0.0.1".into()),
        ("port", database.port().to_string()),
        ("dbname", url.path()[1..].into()),
        ("user", url.username().into()),
        ("password", url.password().unwrap().into()),
    ]
}

async fn an_abandoned_notify_is_delivered() {
    compare(async |run| {
        let mut listener = run.listen().await;
        abandon_asleep(run, "select pg_notify(current_user, 'abandoned'), pg_sleep(4)").await;
        run.admin("notify $role, 'later'").await;
        let first = soon(listener.recv()).await.unwrap();
        assert_eq!(first.payload(), if autocommits(run) { "abandoned" } else { "later" });
    })
    .await;
}

/// The statement names no write, and its local transaction has no id.
async fn an_abandoned_insert_into_a_foreign_table_commits() {
    let database = servers::private("create extension postgres_fdw").await;
    let options = loopback(&database).map(|(key, value)| format!("{key} '{value}'"));
    let (server, user) = (options[..3].join(", "), options[3..].join(", "));
    database
        .run(&format!(
            "create server remote foreign data wrapper postgres_fdw options ({server});
             create user mapping for public server remote options ({user})"
        ))
        .await;
    compare_on(&database, async |run| {
        run.admin(
            "create foreign table far (n int) server remote options (table_name 't');
             grant all on far to $role;
             create function save() returns int language sql
                 as 'insert into far values (1); select 1 from pg_sleep(4)'",
        )
        .await;
        abandon_asleep(run, "select save()").await;
        assert_eq!(run.rows().await, usize::from(autocommits(run)));
    });
}

async fn an_abandoned_dblink_batch_runs_to_its_end() {
    let database = servers::private("create extension dblink").await;
    let target = loopback(&database).map(|(key, value)| format!("{key}={value}")).join(" ");
    compare_on(&database, async |run| {
        let batch = format!(
            "select dblink_exec('{target}', 'insert into {}.t values (1)'), pg_sleep(2)
               from generate_series(1, 3)",
            run.role
        );
        abandon_asleep(run, &batch).await;
        if autocommits(run) {
            assert_eq!(run.rows().await, 3);
        }
    });
}

async fn abandoned_work_is_cancelled_when_the_login_sets_another_role() {
    each_way(async |run| {
        run.admin("create role $role_owner role $role; alter role $role set role = $role_owner")
            .await;
        let client = run.open(Options::size(1)).await;
        for _ in 0..2 {
            abandon(client.try_call("select pg_sleep(60)"), run.until_sleeping(1)).await;
            client.call("select 1").await;
            assert_eq!(run.backends("wait_event = 'PgSleep'").await, [0; 0]);
        }
    })
    .await;
}
