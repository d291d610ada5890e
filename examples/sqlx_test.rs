//! A bulkhead on the database that `#[sqlx::test]` makes:
//! `DATABASE_URL=postgres://... cargo test --example sqlx_test`

use sqlx_bulkhead::{Bulkhead, Config, ConfigBuilder, Error};

const CONFIG: &str = r#"
    [workloads.checkout]
    max_size = 2
    statement_timeout = "2s"
    lock_timeout = "1s"
    idle_in_transaction_timeout = "10s"
"#;

/// The application's own settings, shared by `main` and the tests.
fn settings() -> Result<ConfigBuilder, Error> {
    Config::from_toml(CONFIG).map(Config::into_builder)
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    println!("{:?}", Bulkhead::connect(settings()?.build()?).await?);
    Ok(())
}

#[cfg(test)]
#[sqlx::test(migrations = false)]
async fn it_uses_the_tests_own_database(
    _: sqlx::postgres::PgPoolOptions,
    options: sqlx::postgres::PgConnectOptions,
) -> sqlx::Result<()> {
    let bulkhead = Bulkhead::connect(settings()?.connect_options(options).build()?).await?;
    let database: String = sqlx::query_scalar("select current_database()::text")
        .fetch_one(&bulkhead.pool("checkout")?)
        .await?;
    assert!(database.starts_with("_sqlx_test"));
    // sqlx drops the database afterwards, which needs every connection closed.
    bulkhead.close(std::time::Duration::from_secs(1)).await;
    Ok(())
}
