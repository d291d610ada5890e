//! Trying each workload's settings on the server before they are used, and reading what it allows.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use sqlx::{Connection, PgConnection};
use tokio::time::{sleep, timeout};

use super::{
    connector::{Connector, SHORTEST_CONNECT_LIMIT, ServerInfo},
    errors::{Cause, ConnectError, connect_error, from_server},
    session::{Identity, limit_connect},
};
use crate::{
    admission::{
        backoff::{ConnectBackoff, ConnectErrorKind},
        limits::Limits,
    },
    config::Config,
    error::Error,
};

/// A limit may be used up only by a connection of ours that is just closing.
const LIMIT_RETRIED_FOR: Duration = Duration::from_millis(100);
const ALWAYS_SHOWN: [&str; 4] = [
    "statement_timeout",
    "lock_timeout",
    "idle_in_transaction_session_timeout",
    "default_transaction_read_only",
];

const CONNECTION_LIMITS: &str = "
    select current_setting('max_connections')::int4 - current_setting('superuser_reserved_connections')::int4
               - coalesce(current_setting('reserved_connections', true)::int4, 0),
           (select datconnlimit from pg_catalog.pg_database
             where datname = current_database() and datconnlimit >= 0 and not current_setting('is_superuser')::bool)";

/// Connects once with each distinct set of settings, and keeps what the server said in each connector.
///
/// A connection limit is no mistake in the config, so it only leaves that workload without a
/// [`ServerInfo`]. The monitors are started, and given `monitor_wait` to try their own connections.
pub(crate) async fn preflight(
    config: &Config,
    connectors: &[Arc<Connector>],
    monitor_wait: Duration,
) -> Result<(), Error> {
    for (index, connector) in connectors.iter().enumerate() {
        let tried = connectors[..index].iter().find(|it| it.session.is_same(&connector.session));
        // The hook is told the workload's name, so it may treat each differently.
        if let Some(tried) = tried.filter(|_| connector.spec.hooks.after_connect.is_none()) {
            connector.learn_from(tried);
            continue;
        }
        let on_target = connectors.iter().filter(|other| other.target() == connector.target());
        let limits = on_target.map(|other| &config.workloads[&**other.workload()].limits);
        if let Some(info) = connector.try_settings(limits.collect()).await? {
            connector.server_info.get_or_init(|| info);
        }
    }
    let contacts = connectors.iter().map(|connector| connector.monitor().first_contact());
    let _ = timeout(monitor_wait, join_all(contacts)).await;
    Ok(())
}

impl Connector {
    /// Waits through an outage for as long as the most patient caller on this target would.
    async fn try_settings(&self, on_target: Vec<&Limits>) -> Result<Option<ServerInfo>, Error> {
        let acquire_timeout =
            on_target.iter().map(|limits| limits.acquire_timeout).max().unwrap_or_default();
        let fail_fast_after = on_target.iter().filter_map(|limits| limits.fail_fast_after).min();
        let outage_wait =
            fail_fast_after.map_or(acquire_timeout, |after| after.min(acquire_timeout));
        let limit = acquire_timeout.max(SHORTEST_CONNECT_LIMIT);
        let (began, mut backoff) = (Instant::now(), None);
        loop {
            let started = Instant::now();
            let (kind, cause) = match limit_connect(limit, self.read_server_info()).await {
                Ok(info) => return Ok(Some(info)),
                Err(error) => error,
            };
            match kind {
                ConnectErrorKind::Limit if began.elapsed() >= LIMIT_RETRIED_FOR => return Ok(None),
                ConnectErrorKind::Transient if began.elapsed() >= outage_wait => {
                    return Err(self.explain(cause));
                }
                ConnectErrorKind::Denied => return Err(self.explain(cause)),
                _ => {}
            }
            let now = Instant::now();
            let run =
                ConnectBackoff::after(backoff.take(), (kind, ()), started, now, fastrand::f64());
            sleep(backoff.insert(run).retry_at(Some(acquire_timeout)) - now).await;
        }
    }

    async fn read_server_info(&self) -> Result<ServerInfo, ConnectError> {
        let mut connection = self.session.connect(":check").await.map_err(connect_error)?;
        self.session.verify_pooler(&mut connection).await.map_err(connect_error)?;
        let identity = self.set_up(&mut connection).await?.identity;
        let info = self.read_limits(&mut connection, identity).await.map_err(connect_error)?;
        let _ = connection.close().await;
        Ok(info)
    }

    async fn read_limits(
        &self,
        connection: &mut PgConnection,
        identity: Identity,
    ) -> sqlx::Result<ServerInfo> {
        let (server_limit, database_limit): (i32, Option<i32>) =
            sqlx::query_as(CONNECTION_LIMITS).fetch_one(&mut *connection).await?;
        let names: Vec<_> =
            self.session.settings.keys().map(String::as_str).chain(ALWAYS_SHOWN).collect();
        let settings: Vec<(String, String)> =
            sqlx::query_as("select name, current_setting(name) from unnest($1::text[]) as name")
                .bind(names)
                .fetch_all(connection)
                .await?;
        Ok(ServerInfo {
            server: identity.server,
            address: identity.address,
            role: identity.role,
            database: identity.database,
            server_limit: server_limit as usize,
            database_limit: database_limit.map(|limit| limit as usize),
            role_limit: identity.role_limit.map(|limit| limit as usize),
            has_own_target: self.spec.has_own_target,
            shares_backends: !self.session.endpoint.has_fixed_backends(),
            settings: settings.into_iter().collect(),
        })
    }

    /// Names the key at fault, where the server refused a setting.
    fn explain(&self, cause: Cause) -> Error {
        let refused = from_server(&cause)
            .filter(|e| ["22", "42", "55P02"].iter().any(|code| e.code().starts_with(code)));
        let explained = refused.and_then(|error| {
            let said = error.message().to_lowercase();
            let quotes = |text: &str| said.contains(&format!("\"{}\"", text.to_lowercase()));
            let settings = || self.session.settings.iter();
            let (name, value) = settings()
                .find(|(name, _)| quotes(name))
                .or_else(|| settings().find(|(_, value)| quotes(value)))?;
            let fix = error.hint().unwrap_or("Correct it or remove it.");
            let problem = format!("the server refuses `{value}`: {}. {fix}", error.message());
            Some(Error::config(format!("workloads.{}.settings.{name}", self.workload()), problem))
        });
        explained.unwrap_or_else(|| Error::Connect { workload: self.workload().to_string(), cause })
    }
}
