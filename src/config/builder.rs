//! Building a config in code.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sqlx::{PgConnection, postgres::PgConnectOptions};

use super::{Config, ConnectionMeta, Pooler, Target, WorkloadConfig};
use crate::Error;

/// Builds a [`Config`] in code. Mistakes are reported by [`build`](Self::build).
///
/// ```
/// use std::time::Duration;
/// use sqlx_bulkhead::{Config, WorkloadConfig};
///
/// let config = Config::builder()
///     .url("postgres://app@localhost/shop")
///     .workload("checkout", WorkloadConfig::new(20).critical(true))
///     .workload("reporting", WorkloadConfig::new(4).statement_timeout(Duration::from_secs(120)))
///     .after_release(|conn, _| Box::pin(async move {
///         sqlx::raw_sql("reset role").execute(conn).await?;
///         Ok(true)
///     }))
///     .build()?;
/// # Ok::<(), sqlx_bulkhead::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct ConfigBuilder {
    config: Config,
    mistake: Option<Error>,
}

impl ConfigBuilder {
    pub(super) fn new(config: Config) -> Self {
        Self { config, mistake: None }
    }

    /// The target of every workload that has none of its own. Defaults to `DATABASE_URL`.
    pub fn url(mut self, url: impl AsRef<str>) -> Self {
        match Target::parse(url.as_ref()) {
            Ok(target) => self.config.target = Some(target),
            Err(problem) => self.mistake = Some(Error::config("url", problem)),
        }
        self
    }

    /// Like [`url`](Self::url), with sqlx's own options.
    pub fn connect_options(mut self, options: PgConnectOptions) -> Self {
        self.config.target = Some(Target::Options(Arc::new(options)));
        self
    }

    /// Like [`url`](Self::url), but asked anew for each connect, for passwords that rotate.
    pub fn connect_options_provider<F>(
        mut self,
        provide: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = sqlx::Result<PgConnectOptions>> + Send + 'static,
    {
        self.config.target = Some(Target::provider(provide));
        self
    }

    /// Connections show in `pg_stat_activity` as `NAME/WORKLOAD`.
    pub fn application_name(mut self, name: impl Into<String>) -> Self {
        self.config.application_name = Some(name.into());
        self
    }

    /// A budget of connections that the workloads share.
    pub fn max_connections(mut self, budget: u32) -> Self {
        self.config.max_connections = Some(budget);
        self
    }

    /// Says that the target is a pooler, not Postgres itself.
    pub fn pooler(mut self, pooler: Pooler) -> Self {
        self.config.pooler = Some(pooler);
        self
    }

    /// Adds a workload, or replaces the one of that name.
    pub fn workload(mut self, name: impl Into<String>, workload: WorkloadConfig) -> Self {
        self.config.workloads.insert(name.into(), workload);
        self
    }

    /// Changes a workload that the config already has.
    pub fn update(
        mut self,
        name: &str,
        change: impl FnOnce(WorkloadConfig) -> WorkloadConfig,
    ) -> Self {
        let workloads = &mut self.config.workloads;
        match workloads.get_mut(name) {
            Some(workload) => *workload = change(workload.clone()),
            None => {
                self.mistake =
                    Some(Error::unknown_workload(name, workloads.keys().map(String::as_str)));
            }
        }
        self
    }

    /// Runs on each new connection. An error fails that connect.
    pub fn after_connect<F>(mut self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut PgConnection, ConnectionMeta) -> BoxFuture<'c, sqlx::Result<()>>
            + Send
            + Sync
            + 'static,
    {
        self.config.hooks.after_connect = Some(Arc::new(hook));
        self
    }

    /// Runs before a connection is lent again, within the caller's `acquire_timeout`. On `false`
    /// or an error the connection is closed and the caller gets another.
    pub fn before_acquire<F>(mut self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut PgConnection, ConnectionMeta) -> BoxFuture<'c, sqlx::Result<bool>>
            + Send
            + Sync
            + 'static,
    {
        self.config.hooks.before_acquire = Some(Arc::new(hook));
        self
    }

    /// Runs after each use, once the connection is outside any transaction. On `false` or an error
    /// the connection is closed.
    pub fn after_release<F>(mut self, hook: F) -> Self
    where
        F: for<'c> Fn(&'c mut PgConnection, ConnectionMeta) -> BoxFuture<'c, sqlx::Result<bool>>
            + Send
            + Sync
            + 'static,
    {
        self.config.hooks.after_release = Some(Arc::new(hook));
        self
    }

    /// Validates the config.
    ///
    /// # Errors
    /// Names the key at fault, its value and the fix.
    pub fn build(self) -> Result<Config, Error> {
        self.mistake.map_or_else(|| self.config.validated(), Err)
    }
}
