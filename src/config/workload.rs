//! One workload's settings.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use sqlx::postgres::PgConnectOptions;

use super::{BreakerConfig, Target};
use crate::admission::Limits;

/// The config keys of the server's timeouts, each with its name in Postgres.
pub(super) const TIMEOUTS: [(&str, &str); 3] = [
    ("statement_timeout", "statement_timeout"),
    ("lock_timeout", "lock_timeout"),
    ("idle_in_transaction_timeout", "idle_in_transaction_session_timeout"),
];

/// The limits and server settings of one workload. Each method is the config key of that name.
#[derive(Clone)]
#[must_use]
pub struct WorkloadConfig {
    pub(crate) limits: Limits,
    pub(crate) target: Option<Target>,
    pub(crate) read_only: bool,
    pub(crate) settings: BTreeMap<String, String>,
    /// By the name in Postgres. `None` turns the timeout off.
    pub(super) timeouts: BTreeMap<&'static str, Option<Duration>>,
    /// `None` leaves it to the default, which depends on the role.
    pub(crate) idle_timeout: Option<Option<Duration>>,
    pub(crate) max_lifetime: Option<Duration>,
    pub(crate) cancel_after: Option<Duration>,
    pub(super) bad_url: Option<String>,
}

impl WorkloadConfig {
    /// A workload that never has more than `max_size` connections.
    pub fn new(max_size: u32) -> Self {
        Self {
            limits: Limits::new(max_size as usize),
            target: None,
            read_only: false,
            settings: BTreeMap::new(),
            timeouts: BTreeMap::new(),
            idle_timeout: None,
            max_lifetime: Some(Duration::from_secs(30 * 60)),
            cancel_after: Some(Duration::from_millis(100)),
            bad_url: None,
        }
    }

    /// The hard cap.
    pub fn max_size(mut self, size: u32) -> Self {
        self.limits.max_size = size as usize;
        self
    }

    /// Connections kept warm. Defaults to 0.
    pub fn min_size(mut self, size: u32) -> Self {
        self.limits.min_size = size as usize;
        self
    }

    /// One deadline for queueing and connecting. Defaults to 5 s.
    pub fn acquire_timeout(mut self, timeout: Duration) -> Self {
        self.limits.acquire_timeout = timeout;
        self
    }

    /// Callers that may queue while every slot is taken. Defaults to 1024.
    pub fn max_waiting(mut self, callers: u32) -> Self {
        self.limits.max_waiting = callers as usize;
        self
    }

    /// A critical workload decides readiness, and is never throttled.
    pub fn critical(mut self, critical: bool) -> Self {
        self.limits.critical = critical;
        self
    }

    /// The share of `max_connections` that nobody else may take. Defaults to `max_size` if
    /// critical, else 1.
    pub fn reserved(mut self, slots: u32) -> Self {
        self.limits.reserved = Some(slots as usize);
        self
    }

    /// The p99 that the latency guard defends.
    pub fn latency_target(mut self, target: impl Into<Option<Duration>>) -> Self {
        self.limits.latency_target = target.into();
        self
    }

    /// The cap for one tenant.
    pub fn tenant_max_size(mut self, size: u32) -> Self {
        self.limits.tenant_max_size = Some(size as usize);
        self
    }

    /// Turns the circuit breaker on.
    pub fn breaker(mut self, breaker: BreakerConfig) -> Self {
        self.limits.breaker = Some(breaker.0);
        self
    }

    /// When a held slot is reported. Defaults to 60 s.
    pub fn hold_warning(mut self, after: impl Into<Option<Duration>>) -> Self {
        self.limits.hold_warning = after.into();
        self
    }

    /// The grace before abandoned work is cancelled. Defaults to 100 ms.
    pub fn cancel_after(mut self, grace: impl Into<Option<Duration>>) -> Self {
        self.cancel_after = grace.into();
        self
    }

    /// When an idle connection above `min_size` is closed. Defaults to 10 minutes, or to 2 s where
    /// the workload has its own role with a `CONNECTION LIMIT`.
    pub fn idle_timeout(mut self, after: impl Into<Option<Duration>>) -> Self {
        self.idle_timeout = Some(after.into());
        self
    }

    /// The age by which a connection is retired. Defaults to 30 minutes.
    pub fn max_lifetime(mut self, age: impl Into<Option<Duration>>) -> Self {
        self.max_lifetime = age.into();
        self
    }

    /// The server's `statement_timeout`. `None` turns it off; unset, the server or role decides.
    pub fn statement_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout(TIMEOUTS[0].1, timeout.into())
    }

    /// The server's `lock_timeout`, likewise.
    pub fn lock_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout(TIMEOUTS[1].1, timeout.into())
    }

    /// The server's `idle_in_transaction_session_timeout`, likewise.
    pub fn idle_in_transaction_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout(TIMEOUTS[2].1, timeout.into())
    }

    /// Makes transactions read-only by default.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }

    /// Any other server setting, such as `work_mem`.
    pub fn setting(mut self, name: &str, value: impl Into<String>) -> Self {
        self.settings.insert(name.to_lowercase(), value.into());
        self
    }

    /// This workload's own role or replica.
    pub fn url(mut self, url: impl AsRef<str>) -> Self {
        match Target::parse(url.as_ref()) {
            Ok(target) => self.target = Some(target),
            Err(problem) => self.bad_url = Some(problem),
        }
        self
    }

    /// Like [`url`](Self::url), with sqlx's own options.
    pub fn connect_options(mut self, options: PgConnectOptions) -> Self {
        self.target = Some(Target::Options(Arc::new(options)));
        self
    }

    /// Like [`url`](Self::url), but asked anew for each connect.
    pub fn connect_options_provider<F>(
        mut self,
        provide: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = sqlx::Result<PgConnectOptions>> + Send + 'static,
    {
        self.target = Some(Target::provider(provide));
        self
    }

    pub(super) fn timeout(mut self, name: &'static str, timeout: Option<Duration>) -> Self {
        self.timeouts.insert(name, timeout);
        self
    }

    /// Everything that this workload sets on the server, by its name there.
    pub(crate) fn server_settings(&self) -> BTreeMap<String, String> {
        let mut all = self.settings.clone();
        for (&name, timeout) in &self.timeouts {
            // Rounded up, since Postgres reads 0 as "off".
            let millis = timeout.map_or(0, |t| t.as_nanos().div_ceil(1_000_000));
            all.insert(name.to_owned(), millis.to_string());
        }
        if self.read_only {
            all.insert("default_transaction_read_only".to_owned(), "on".to_owned());
        }
        all
    }
}

/// Shows the names of `settings` only: applications keep secrets in custom ones.
impl fmt::Debug for WorkloadConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkloadConfig")
            .field("limits", &self.limits)
            .field("target", &self.target)
            .field("read_only", &self.read_only)
            .field("timeouts", &self.timeouts)
            .field("settings", &self.settings.keys())
            .finish_non_exhaustive()
    }
}
