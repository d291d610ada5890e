//! The settings of a whole bulkhead.

use std::collections::BTreeMap;

use sqlx::postgres::PgConnectOptions;

use super::{
    env,
    hooks::Hooks,
    target::Target,
    value::{FromValue, quoting},
    workload::WorkloadConfig,
};
use crate::error::Error;

/// The validated settings of a bulkhead.
///
/// Make one with [`load`](Self::load), [`from_toml`](Self::from_toml),
/// [`from_env`](Self::from_env) or [`builder`](Self::builder), or deserialize it as one section of
/// your application's own config and call [`with_env_overrides`](Self::with_env_overrides).
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) name: Option<String>,
    pub(crate) show_sql: bool,
    pub(crate) rejection_error: RejectionError,
    pub(crate) target: Option<Target>,
    pub(crate) application_name: Option<String>,
    pub(crate) max_connections: Option<u32>,
    pub(crate) pooler: Option<Pooler>,
    pub(crate) hooks: Hooks,
    pub(crate) workloads: BTreeMap<String, WorkloadConfig>,
    /// The prefix of the environment variables that changed this config, if any did.
    pub(super) applied_prefix: Option<String>,
    /// Whether this config has another name than the running one that it is to replace.
    pub(super) is_renamed: bool,
}

/// A connection pooler that stands between the application and Postgres.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooler {
    /// One that gives each client a backend of its own, as PgBouncer's session mode does.
    Session,
    /// One that lends a backend for one transaction at a time, as PgBouncer's transaction mode does.
    Transaction,
}

impl FromValue for Pooler {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "session" => Ok(Self::Session),
            "transaction" => Ok(Self::Transaction),
            "statement" => Err(quoting(
                text,
                "is not supported, since that mode forbids transactions; switch the pooler's mode, \
                 and write \"session\", \"transaction\"",
            )),
            _ => Err(quoting(text, "is not a pooler mode; write \"session\", \"transaction\"")),
        }
    }
}

/// Which `sqlx::Error` a rejected call returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RejectionError {
    /// An error that holds a [`Rejection`](crate::Rejection), with the workload and the reason.
    #[default]
    Detailed,
    /// `sqlx::Error::PoolTimedOut`, for code that already matches on it. The reason still reaches
    /// the log and the metrics.
    PoolTimedOut,
}

impl FromValue for RejectionError {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "detailed" => Ok(Self::Detailed),
            "pool_timed_out" | "pooltimedout" => Ok(Self::PoolTimedOut),
            _ => Err(quoting(text, "is not a choice; write \"detailed\" or \"pool_timed_out\"")),
        }
    }
}

impl Config {
    /// The top-level `url` or connect options. `None` where a provider or `DATABASE_URL` gives them.
    pub fn connect_options(&self) -> Option<&PgConnectOptions> {
        self.target.as_ref()?.fixed().map(AsRef::as_ref)
    }

    pub(super) fn empty() -> Self {
        Self {
            name: None,
            show_sql: false,
            rejection_error: RejectionError::default(),
            target: None,
            application_name: None,
            max_connections: None,
            pooler: None,
            hooks: Hooks::default(),
            workloads: BTreeMap::new(),
            applied_prefix: None,
            is_renamed: false,
        }
    }

    /// Refuses a name that came too late to choose the overrides: this config may have taken
    /// another bulkhead's URL, or the running bulkhead's metrics carry another name.
    pub(super) fn check_name_is_unchanged(&self) -> Result<(), Error> {
        let prefix = env::prefix(self.name.as_deref());
        let problem = match &self.applied_prefix {
            _ if self.is_renamed => {
                "differs from the running bulkhead's; keep that one until the next restart".into()
            }
            Some(applied) if *applied != prefix => format!(
                "{applied}__ variables were applied, but this bulkhead's are {prefix}__; set \
                 `name` in the file, or before `with_env_overrides`"
            ),
            _ => return Ok(()),
        };
        Err(Error::config("name", problem))
    }

    /// The last step before a config is used. Falls back on `DATABASE_URL` if some workload has no
    /// other target, and reports a name that [`inheriting`](Self::inheriting) could not keep.
    pub(crate) fn with_default_target(mut self) -> Result<Self, Error> {
        self.check_name_is_unchanged()?;
        if self.target.is_none() && self.workloads.values().any(|w| w.target.is_none()) {
            if let Some(name) = &self.name {
                let problem = format!(
                    "missing; set `url` in the config, or {}__URL. A config with a `name` does \
                     not use DATABASE_URL, which may be meant for another bulkhead",
                    env::prefix(Some(name))
                );
                return Err(Error::config("url", problem));
            }
            let url = std::env::var("DATABASE_URL").map_err(|_| {
                Error::config("url", "missing; set `url` in the config, or DATABASE_URL")
            })?;
            self.target = Some(Target::parse(&url).map_err(|p| Error::config("DATABASE_URL", p))?);
        }
        Ok(self)
    }

    /// Takes the name, hooks, providers and top-level target that this config lacks from the
    /// `running` one. A file cannot hold hooks or providers, so a reload would drop them.
    pub(crate) fn inheriting(mut self, running: &Self) -> Self {
        self.name = self.name.or_else(|| running.name.clone());
        self.is_renamed = self.name != running.name;
        self.hooks = self.hooks.or(&running.hooks);
        self.target = self.target.or_else(|| running.target.clone());
        for (name, workload) in &mut self.workloads {
            let before = running.workloads.get(name).and_then(|w| w.target.clone());
            workload.target = workload.target.take().or(before.filter(|t| t.fixed().is_none()));
        }
        self
    }
}
