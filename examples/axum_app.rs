//! A type for each workload's pool, so that a handler's signature says which one it uses:
//! `DATABASE_URL=postgres://... cargo run --example axum_app`

use axum::{
    Router,
    extract::{FromRef, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use sqlx_bulkhead::{Bulkhead, Config, Pool, Rejection, http};

const CONFIG: &str = r#"
    [workloads.checkout]
    max_size = 10
    critical = true
    statement_timeout = "2s"
    lock_timeout = "1s"
    idle_in_transaction_timeout = "10s"

    [workloads.reporting]
    max_size = 2
    acquire_timeout = "1s"
    statement_timeout = "2m"
    lock_timeout = "1s"
    idle_in_transaction_timeout = "10s"
"#;

#[derive(Clone)]
struct Checkout(Pool);

#[derive(Clone)]
struct Reporting(Pool);

#[derive(Clone, FromRef)]
struct App {
    checkout: Checkout,
    reporting: Reporting,
}

async fn checkout(State(Checkout(pool)): State<Checkout>) -> Result<String, Response> {
    sqlx::query_scalar("select 'paid'").fetch_one(&pool).await.map_err(respond)
}

async fn report(State(Reporting(pool)): State<Reporting>) -> Result<String, Response> {
    sqlx::query_scalar("select 'done' from pg_sleep(5)").fetch_one(&pool).await.map_err(respond)
}

/// A rejection becomes 503 with `Retry-After`.
fn respond(error: sqlx::Error) -> Response {
    match Rejection::find(&error) {
        Some(rejection) => rejection.into_response(),
        None => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bulkhead = Bulkhead::connect(Config::from_toml(CONFIG)?).await?;
    let state = App {
        checkout: Checkout(bulkhead.pool("checkout")?),
        reporting: Reporting(bulkhead.pool("reporting")?),
    };
    let app = Router::new()
        .route("/checkout", get(checkout))
        .route("/report", get(report))
        .merge(http::health(&bulkhead))
        .nest("/admin/db", http::status_page(&bulkhead))
        .with_state(state);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    println!("Try http://127.0.0.1:3000/checkout, /report, /health and /admin/db");
    Ok(axum::serve(listener, app).await?)
}
