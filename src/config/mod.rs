//! Settings: their types, where they come from, and which are valid.

mod breaker;
mod builder;
mod hooks;
mod load;
mod read;
mod target;
mod validate;
mod workload;

use std::collections::BTreeMap;

use sqlx::postgres::PgConnectOptions;

pub use breaker::BreakerConfig;
pub use builder::ConfigBuilder;
pub use hooks::ConnectionMeta;
pub(crate) use hooks::{Hooks, Test};
pub(crate) use target::Target;
pub use workload::WorkloadConfig;

use crate::Error;

/// The validated settings of a bulkhead.
///
/// Make one with [`load`](Self::load), [`from_toml`](Self::from_toml),
/// [`from_env`](Self::from_env) or [`builder`](Self::builder), or deserialize it as one section of
/// your application's own config.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) target: Option<Target>,
    pub(crate) application_name: Option<String>,
    pub(crate) max_connections: Option<u32>,
    pub(crate) pooler: Option<Pooler>,
    pub(crate) hooks: Hooks,
    pub(crate) workloads: BTreeMap<String, WorkloadConfig>,
}

/// A connection pooler that stands between the application and Postgres.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooler {
    /// One that gives each client a backend of its own, as PgBouncer's session mode does.
    Session,
}

impl Config {
    /// Starts a config with no workloads.
    pub fn builder() -> ConfigBuilder {
        Self::empty().into_builder()
    }

    /// Reopens a loaded config, to add what only code can give, such as hooks.
    pub fn into_builder(self) -> ConfigBuilder {
        ConfigBuilder::new(self)
    }

    /// The top-level target, where the config itself fixes one. `DATABASE_URL` does not count.
    pub fn connect_options(&self) -> Option<&PgConnectOptions> {
        self.target.as_ref()?.fixed()
    }

    fn empty() -> Self {
        Self {
            target: None,
            application_name: None,
            max_connections: None,
            pooler: None,
            hooks: Hooks::default(),
            workloads: BTreeMap::new(),
        }
    }

    /// Falls back on `DATABASE_URL` if some workload has no other target.
    pub(crate) fn with_default_target(mut self) -> Result<Self, Error> {
        if self.target.is_none() && self.workloads.values().any(|w| w.target.is_none()) {
            let url = std::env::var("DATABASE_URL").map_err(|_| {
                Error::config("url", "missing; set `url` in the config, or DATABASE_URL")
            })?;
            self.target = Some(Target::parse(&url).map_err(|p| Error::config("DATABASE_URL", p))?);
        }
        Ok(self)
    }

    /// Keeps what a reloaded file leaves unsaid, so that a reload never drops a hook that resets
    /// roles, or a provider of passwords.
    pub(crate) fn inheriting(mut self, running: &Self) -> Self {
        self.hooks = self.hooks.or(&running.hooks);
        self.target = self.target.or_else(|| running.target.clone());
        for (name, workload) in &mut self.workloads {
            let before = running.workloads.get(name).and_then(|w| w.target.clone());
            workload.target = workload.target.take().or(before.filter(|t| t.fixed().is_none()));
        }
        self
    }
}
