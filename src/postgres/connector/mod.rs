//! What one workload's connections are opened with: its target, settings, hooks and monitor.

mod open;

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::postgres::PgConnectOptions;

use super::{
    backend::Rules,
    limitation::Limitation,
    monitor::{Monitor, Monitors},
    session::{Endpoint, Identity, Session},
};
use crate::config::{Config, ConnectionMeta, Hooks, Target, WorkloadConfig};

/// A connect gets this long, however short `acquire_timeout` is.
pub(crate) const SHORTEST_CONNECT_LIMIT: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Under a fleet cap an idle connection is one that another process cannot have.
const FLEET_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// Opens one workload's connections. A change of its settings makes a new one, of the next `generation`.
pub(crate) struct Connector {
    pub generation: u64,
    pub(super) session: Session,
    pub(super) spec: Spec,
    own_monitor: Arc<Monitor>,
    /// The top-level target's, where the workload has a target of its own.
    top_monitor: Option<Arc<Monitor>>,
    /// Whether `top_monitor` can watch this workload, which spares its role a control connection.
    uses_top_monitor: OnceLock<bool>,
    activity_untracked: AtomicBool,
    pub server_info: OnceLock<ServerInfo>,
}

/// What a connection keeps for life, beside its session. A change to any of it replaces the open ones.
#[derive(PartialEq)]
pub(super) struct Spec {
    pub rules: Rules,
    pub hooks: Hooks,
    pub has_own_target: bool,
    pub max_lifetime: Option<Duration>,
    idle_timeout: Option<Option<Duration>>,
    reset_session: Option<bool>,
}

/// What the server said to one workload, before its settings were put into force.
#[derive(Clone)]
pub(crate) struct ServerInfo {
    pub server: i64,
    pub address: String,
    pub role: String,
    pub database: String,
    pub server_limit: usize,
    pub database_limit: Option<usize>,
    pub role_limit: Option<usize>,
    pub has_own_target: bool,
    /// Connections to a transaction-mode pooler take no backend each, so those limits do not apply.
    pub shares_backends: bool,
    pub settings: BTreeMap<String, String>,
}

impl Connector {
    /// One for each workload, in the order of `config.workloads`. A workload keeps its `running`
    /// connector if its settings are the same.
    pub fn for_each_workload(
        config: &Config,
        monitors: &Monitors,
        running: impl Fn(&str) -> Option<Arc<Self>>,
    ) -> Vec<Arc<Self>> {
        let workloads = config.workloads.iter();
        workloads.map(|(name, it)| Self::new(name, it, config, monitors, running(name))).collect()
    }

    fn new(
        name: &str,
        workload: &WorkloadConfig,
        config: &Config,
        monitors: &Monitors,
        running: Option<Arc<Self>>,
    ) -> Arc<Self> {
        let monitor = |target: &Target| {
            let endpoint =
                Endpoint::new(target.clone(), config.application_name.clone(), config.pooler);
            monitors.get(endpoint, workload.limits.acquire_timeout)
        };
        let target = workload.target.as_ref().or(config.target.as_ref());
        let own_monitor = monitor(target.expect("`with_default_target` gives every workload one"));
        let has_own_target = workload.target.is_some() && workload.target != config.target;
        let new = Self {
            generation: running.as_ref().map_or(0, |running| running.generation + 1),
            session: Session::new(own_monitor.endpoint().clone(), workload.server_settings()),
            spec: Spec {
                rules: Rules {
                    workload: name.into(),
                    read_only: workload.read_only,
                    cancel_after: workload.cancel_after,
                    stall_timeout: workload.stall_timeout,
                    yield_after: workload.yield_after,
                },
                hooks: config.hooks.clone(),
                has_own_target,
                max_lifetime: workload.max_lifetime,
                idle_timeout: workload.idle_timeout,
                reset_session: workload.reset_session,
            },
            own_monitor,
            top_monitor: config.target.as_ref().filter(|_| has_own_target).map(monitor),
            uses_top_monitor: OnceLock::new(),
            activity_untracked: AtomicBool::new(false),
            server_info: OnceLock::new(),
        };
        let top = |connector: &Self| connector.top_monitor.as_ref().map(Arc::as_ptr);
        let is_same = |running: &Arc<Self>| {
            running.session.is_same(&new.session)
                && running.spec == new.spec
                && top(running) == top(&new)
        };
        running.filter(is_same).unwrap_or_else(|| Arc::new(new))
    }

    pub fn workload(&self) -> &Arc<str> {
        &self.spec.rules.workload
    }

    pub fn yield_after(&self) -> Option<Duration> {
        self.spec.rules.yield_after
    }

    pub fn target(&self) -> &Target {
        &self.session.endpoint.target
    }

    /// Equal for workloads that connect to one address as one role.
    pub fn login(&self) -> u64 {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        match self.target().fixed() {
            Some(options) => HASHER.hash_one((address(options), options.get_username())),
            None => Arc::as_ptr(&self.session.endpoint).addr() as u64,
        }
    }

    /// The monitor of its backends. Until a connect has shown otherwise, that is the top-level one
    /// if both targets have one address.
    pub fn monitor(&self) -> &Arc<Monitor> {
        let has_our_address = |top: &Monitor| {
            let both = top.endpoint().target.fixed().zip(self.target().fixed());
            both.is_some_and(|(theirs, ours)| address(theirs) == address(ours))
        };
        let can_see_us = |top: &&Arc<Monitor>| {
            self.uses_top_monitor.get().copied().unwrap_or_else(|| has_our_address(top))
        };
        self.top_monitor.as_ref().filter(can_see_us).unwrap_or(&self.own_monitor)
    }

    /// Copies what a connect with the same session has shown.
    pub(super) fn learn_from(&self, other: &Self) {
        self.activity_untracked.store(other.activity_untracked.load(Relaxed), Relaxed);
        if let Some(info) = other.server_info.get() {
            self.server_info.get_or_init(|| info.clone());
        }
        if let Some(&uses) = other.uses_top_monitor.get() {
            self.uses_top_monitor.get_or_init(|| uses);
        }
    }

    /// Frees the control connection's place under the limit that this workload has met.
    pub fn pause_monitor(&self) {
        // Another role's control connection does not count against this role's limit.
        self.own_monitor.pause();
    }

    /// The guarantees that are off for this workload.
    pub fn limitations(&self) -> Vec<Limitation> {
        let untracked =
            self.activity_untracked.load(Relaxed).then_some(Limitation::ActivityUntracked);
        let of_monitor = self.monitor().limitation(self.workload());
        self.session.endpoint.limitations().chain(untracked).chain(of_monitor).collect()
    }

    pub(super) async fn options(&self) -> sqlx::Result<PgConnectOptions> {
        self.session.options(&format!("/{}", self.workload())).await
    }

    pub(super) fn meta(&self, age: Duration, idle_for: Duration) -> ConnectionMeta {
        ConnectionMeta { workload: self.workload().clone(), age, idle_for }
    }

    fn is_fleet_capped(&self, identity: &Identity) -> bool {
        self.spec.has_own_target && identity.role_limit.is_some()
    }

    pub(super) fn idle_timeout(&self, identity: Option<&Identity>) -> Option<Duration> {
        let is_capped = identity.is_some_and(|identity| self.is_fleet_capped(identity));
        self.spec.idle_timeout.unwrap_or(Some(if is_capped {
            FLEET_IDLE_TIMEOUT
        } else {
            IDLE_TIMEOUT
        }))
    }
}

fn address(options: &PgConnectOptions) -> impl std::hash::Hash + PartialEq {
    (options.get_host(), options.get_port(), options.get_socket())
}
