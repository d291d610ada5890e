//! Tests of what stands between us and Postgres. None of them leaves anything on a backend, which
//! may be shared with other applications.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use sqlx::{AssertSqlSafe, Connection, Error, PgConnection, Row};
use tokio::time::timeout;

use super::errors::from_server;

const ROUNDS: usize = 3;
/// A busy pool of two backends gives the same one every other time, so a few reads prove little.
const READS: usize = 24;
/// A distant server gets fewer reads, so that the start is not held up.
const READS_WITHIN: Duration = Duration::from_secs(1);
/// The second connect gets this long. It may be waiting for the first one's place in a small pool.
const SECOND_CONNECT_WITHIN: Duration = Duration::from_secs(2);

pub(super) fn setup_error(message: impl Into<String>) -> Error {
    Error::Configuration(message.into().into())
}

/// Makes RDS Proxy keep this connection on one backend, as it does from the first `set_config` on.
/// Until then it would look like a transaction-mode pooler. The call changes nothing.
pub(super) async fn pin_backend(connection: &mut PgConnection) -> sqlx::Result<()> {
    const PIN: &str =
        "select set_config('application_name', current_setting('application_name'), true)";
    sqlx::raw_sql(PIN).execute(connection).await.map(drop)
}

async fn pid(connection: &mut PgConnection) -> sqlx::Result<i32> {
    sqlx::raw_sql("select pg_backend_pid()").fetch_one(connection).await?.try_get(0)
}

/// Whether the backend changes from one query to the next, as other clients make it do behind a busy
/// transaction-mode pooler. That is where [`shares_backends`] is least sure.
pub(super) async fn backend_moves(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let ours = pid(connection).await?;
    let began = Instant::now();
    for _ in (0..READS).take_while(|_| began.elapsed() < READS_WITHIN) {
        if pid(connection).await? != ours {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether backends change between transactions, or `None` if the test could not finish.
///
/// While a second connection holds a transaction, a transaction-mode pooler has either given that
/// one our backend, or gives us another. Only unprepared queries are sent.
pub(super) async fn shares_backends(
    first: &mut PgConnection,
    connect: impl Future<Output = sqlx::Result<PgConnection>>,
) -> sqlx::Result<Option<bool>> {
    let began = Instant::now();
    let ours = pid(first).await?;
    let limit = (began.elapsed() * 40).clamp(Duration::from_millis(500), Duration::from_secs(5));
    let Ok(Ok(mut second)) = timeout(SECOND_CONNECT_WITHIN, connect).await else { return Ok(None) };
    let rounds = async {
        for _ in 0..ROUNDS {
            let mut held = second.begin().await?;
            let is_shared = pid(&mut held).await? == ours || pid(first).await? != ours;
            held.rollback().await?;
            if is_shared {
                return Ok(true);
            }
        }
        Ok::<_, sqlx::Error>(false)
    };
    let shared = timeout(limit, rounds).await;
    let _ = second.close().await;
    match shared {
        Ok(Err(error)) if is_statement_mode(&error) => Err(error),
        shared => Ok(shared.ok().and_then(Result::ok)),
    }
}

/// Whether this is PgBouncer's answer to a BEGIN in statement mode.
pub(super) fn is_statement_mode(error: &Error) -> bool {
    from_server(error).is_some_and(|said| said.message().contains("statement pooling mode"))
}

/// Refuses a transaction-mode pooler through which sqlx would return wrong answers.
///
/// A pooler that tracks prepared statements renames them, so a statement that finds itself under
/// sqlx's own name is not tracked. The transaction keeps the backend until it is removed again.
pub(super) async fn require_tracked_statements(connection: &mut PgConnection) -> sqlx::Result<()> {
    const OWN_NAME: &str =
        "select name from pg_catalog.pg_prepared_statements where statement = current_query()";
    let mut transaction = connection.begin().await?;
    let name = sqlx::query_scalar::<_, String>(OWN_NAME).fetch_optional(&mut *transaction).await;
    let has_cache = transaction.cached_statements_size() > 0;
    let is_untracked = match name {
        Ok(name) => name.is_some_and(|name| name.starts_with("sqlx_s_")),
        // Another client's statement has that name already.
        Err(error) if from_server(&error).is_some_and(|said| said.code() == "42P05") => true,
        Err(error) => return Err(error),
    };
    transaction.clear_cached_statements().await?;
    transaction.rollback().await?;
    if is_untracked {
        Err(setup_error(
            "the pooler does not track prepared statements, so queries could return another client's rows; \
             use PgBouncer 1.21 or later with max_prepared_statements above 0, or a session-mode pool",
        ))
    } else if !has_cache {
        Err(setup_error(
            "with a statement cache of 0 sqlx sends unnamed statements, which can return another client's rows \
             through a transaction-mode pooler; remove statement-cache-capacity=0",
        ))
    } else {
        Ok(())
    }
}

/// Refuses a role whose own settings differ from the workload's, and gives the statements that mend it.
pub(super) async fn require_role_settings(
    connection: &mut PgConnection,
    role: &str,
    settings: &BTreeMap<String, String>,
) -> sqlx::Result<()> {
    let mut transaction = connection.begin().await?;
    let mut fixes = Vec::new();
    for (name, value) in settings {
        // Setting it for this transaction alone gives the wanted value in the server's own spelling.
        let (quoted_name, quoted_value) = (quote(name), quote(value));
        let compare = format!(
            "select current_setting({quoted_name}, true) is not distinct from set_config({quoted_name}, $1, true)"
        );
        if !sqlx::query_scalar(AssertSqlSafe(compare))
            .bind(value)
            .fetch_one(&mut *transaction)
            .await?
        {
            let shown = match name.as_str() {
                // A list, which quotes would turn into one name.
                "search_path" => value,
                _ if may_be_secret(name) => "'...'",
                _ if value.contains('\\') => &quoted_value,
                _ => quoted_value.trim_start_matches('E'),
            };
            fixes.push(format!(
                "ALTER ROLE \"{}\" SET {name} = {shown};",
                role.replace('"', "\"\"")
            ));
        }
    }
    transaction.clear_cached_statements().await?;
    transaction.rollback().await?;
    if fixes.is_empty() {
        return Ok(());
    }
    Err(setup_error(format!(
        "behind a transaction-mode pooler a workload's settings come from its role, and this role's differ; \
         run {} then have the pooler reconnect. Workloads with different settings each need a role and a `url` of their own",
        fixes.join(" ")
    )))
}

/// Applications keep secrets in settings of their own, whose names have a dot.
pub(super) fn may_be_secret(setting: &str) -> bool {
    setting.contains('.')
}

/// A string literal that reads the same whatever `standard_conforming_strings` is.
pub(super) fn quote(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// Explains the refusal of our start-up options, which gives a pooler away.
pub(super) fn explain_refused_options(error: Error) -> Error {
    // PgBouncer's words, then those of RDS Proxy.
    const SIGNS: [&str; 2] = ["unsupported startup parameter", "command-line options"];
    match from_server(&error).map(|said| said.message()) {
        Some(said) if SIGNS.iter().any(|sign| said.contains(sign)) => undeclared(said),
        _ => error,
    }
}

pub(super) fn undeclared(sign: &str) -> Error {
    setup_error(format!(
        "{sign}, so a pooler such as PgBouncer is in the way, and timeouts or read_only would be lost; \
         set pooler = \"session\" or pooler = \"transaction\", by its mode, or else connect to Postgres itself"
    ))
}
