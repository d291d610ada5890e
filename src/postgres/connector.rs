//! How one workload's connections are opened, under one generation of its settings.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    pin::pin,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use sqlx::{Connection as _, PgConnection, postgres::PgConnectOptions};
use tokio::time::timeout;

use super::{
    backend::{Backend, Rules},
    cancel::LastUse,
    connection::Connection,
    errors::{ConnectError, connect_error, is_broken},
    limitation::Limitation,
    monitor::{Monitor, Monitors},
    pooler::{explain_refused_options, may_be_secret},
    probe::{self, Probe, verify_clean},
    release::{Reuse, Usage},
    session::{self, Endpoint, Identity, Session},
    solo_pool::SoloPool,
};
use crate::{
    admission::{backoff::ConnectErrorKind, types::ConnectionState},
    config::{Config, ConnectionMeta, Hooks, Target, WorkloadConfig},
};

/// A connect gets this long, however short `acquire_timeout` is.
pub(crate) const SHORTEST_CONNECT_LIMIT: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Under a fleet cap an idle connection is one that another process cannot have.
const FLEET_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const POOLER_ANSWERS_WITHIN: Duration = Duration::from_millis(80);

/// Without this setting the server goes on with a killed process's statements.
const DEAD_CLIENT_CHECK: (&str, &str) = ("client_connection_check_interval", "250");
/// It needs Postgres 14 or later, and is left alone where someone has set it.
const SET_DEAD_CLIENT_CHECK: &str = "
    select set_config('client_connection_check_interval', '250', false)
     where current_setting('client_connection_check_interval', true) = '0' and version() !~ 'Visual|msvc|mingw'";

/// Whether the role `$1` may see and cancel this session's backend.
const IS_OVERSEEN_BY: &str = "
    select other.rolsuper or not own.rolsuper and (
               pg_has_role(other.oid, own.oid, 'usage')
               or pg_has_role(other.oid, 'pg_signal_backend', 'usage') and pg_has_role(other.oid, 'pg_read_all_stats', 'usage'))
      from pg_catalog.pg_roles own, pg_catalog.pg_roles other
     where own.rolname = session_user and other.rolname = $1";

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

/// A connection's session, once it has its settings and `after_connect` has run.
pub(super) struct SetUp {
    pub identity: Identity,
    /// The settings to restore after each caller, with the values that `after_connect` left them.
    kept: Vec<(String, String)>,
    /// The settings that `RESET ALL` would lose.
    late: Vec<(String, String)>,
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
        let will_do = |top: &&Arc<Monitor>| {
            self.uses_top_monitor.get().copied().unwrap_or_else(|| has_our_address(top))
        };
        self.top_monitor.as_ref().filter(will_do).unwrap_or(&self.own_monitor)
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
    pub fn take_monitors_place(&self) {
        // Another role's control connection does not count against this role's limit.
        self.own_monitor.step_aside();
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

    /// Opens a connection. It has no deadline of its own. `on_pooler_full` is called now and then
    /// while a session pooler has no backend for it.
    pub async fn open(
        &self,
        mut on_pooler_full: impl FnMut(),
    ) -> Result<Box<Connection>, ConnectError> {
        let began = Instant::now();
        let options = self.options().await.map_err(connect_error)?;
        let connected = SoloPool::connect(options).await;
        let mut pool = connected.map_err(|error| connect_error(explain_refused_options(error)))?;
        let endpoint = &self.session.endpoint;
        if endpoint.may_queue_connects() && endpoint.has_fixed_backends() {
            // The pooler logs a client in by itself, but it takes a backend to answer a ping.
            let (interval, mut ping) =
                (POOLER_ANSWERS_WITHIN.max(2 * began.elapsed()), pin!(pool.get_mut().ping()));
            loop {
                match timeout(interval, &mut ping).await {
                    Ok(answer) => break answer.map_err(connect_error)?,
                    Err(_) => on_pooler_full(),
                }
            }
        }
        let SetUp { identity, kept, late } = self.set_up(pool.get_mut()).await?;

        let (rules, has_fixed_backend) =
            (&self.spec.rules, self.session.endpoint.has_fixed_backends());
        let cannot_write = identity.limits.read_only && !rules.read_only;
        let read_only = cannot_write
            && probe::is_server_read_only(pool.get_mut()).await.map_err(connect_error)?;
        let opened = Instant::now();
        let state = ConnectionState {
            generation: self.generation,
            server: identity.server,
            pid: has_fixed_backend.then_some(identity.pid),
            opened,
            // Jittered, so that connections that were opened together are not closed together.
            expires: self
                .spec
                .max_lifetime
                .map(|age| opened + age.mul_f64(1.0 - fastrand::f64() / 10.0)),
            idle_timeout: self.idle_timeout(Some(&identity)),
            idle_since: opened,
            answered: opened,
            read_only,
            may_hold_large_buffer: false,
        };
        let reuse = Reuse {
            usage: Usage::NotLent,
            close_requested: false,
            server_is_read_only: read_only,
            expects_writes: !rules.read_only && !cannot_write,
            backend: self.watch(identity),
            has_fixed_backend,
            hooks: self.spec.hooks.clone(),
            probe: Probe::new(kept, &late),
            opened,
            secret_settings: late.into_iter().filter(|(name, _)| may_be_secret(name)).collect(),
            reset_session: if has_fixed_backend { self.spec.reset_session } else { Some(false) },
            resets: false,
            has_leftovers: false,
            is_new: true,
        };
        Ok(Box::new(Connection {
            reuse,
            waited: Duration::ZERO,
            closed_tx: None,
            pool,
            state,
            monitor: self.monitor().clone(),
        }))
    }

    /// Has the monitor watch a new connection's backend.
    pub(super) fn watch(&self, identity: Identity) -> Arc<Backend> {
        let backend = Backend::new(identity, self.spec.rules.clone());
        self.monitor().watch(backend.clone());
        backend
    }

    /// Gives a new connection the workload's settings, then runs `after_connect`.
    pub(super) async fn set_up(
        &self,
        connection: &mut PgConnection,
    ) -> Result<SetUp, ConnectError> {
        let mut set_up = self.apply_settings(connection).await.map_err(connect_error)?;
        let hook = self.spec.hooks.after_connect.as_ref();
        if let Some(hook) = hook {
            // sqlx retries after any error of this hook, so it counts as one that may pass.
            let failed = |error| (ConnectErrorKind::Transient, Arc::new(error));
            let mut guard = HookGuard { connector: self, identity: Some(&set_up.identity) };
            let result = hook(connection, self.meta(Duration::ZERO, Duration::ZERO)).await;
            guard.identity = None;
            result.map_err(failed)?;
            let unfit =
                |_| sqlx::Error::Protocol("after_connect left the connection unfit for use".into());
            verify_clean(connection, "").await.map_err(unfit).map_err(failed)?;
        }
        if hook.is_some() || set_up.identity.unique_name.is_some() {
            set_up.identity.limits =
                session::read_back(connection, &mut set_up.kept).await.map_err(connect_error)?;
        }
        Ok(set_up)
    }

    async fn apply_settings(&self, connection: &mut PgConnection) -> sqlx::Result<SetUp> {
        let identity = self.session.initialize(connection).await?;
        let (kept, mut late) =
            (self.session.kept_settings(&identity), self.session.late_settings(&identity));
        if !self.session.endpoint.has_fixed_backends() {
            return Ok(SetUp { identity, kept, late });
        }
        self.activity_untracked.store(!identity.tracks_activity, Relaxed);
        if self.spec.rules.read_only || self.is_fleet_capped(&identity) {
            match sqlx::raw_sql(SET_DEAD_CLIENT_CHECK).execute(&mut *connection).await {
                Ok(done) if done.rows_affected() > 0 => {
                    late.push((DEAD_CLIENT_CHECK.0.into(), DEAD_CLIENT_CHECK.1.into()))
                }
                Err(error) if is_broken(&error) => return Err(error),
                // A platform that cannot do it refuses the setting.
                _ => {}
            }
        }
        if let Some(top) =
            self.top_monitor.as_ref().filter(|_| self.uses_top_monitor.get().is_none())
        {
            let will_do = self.is_overseen_by(&top.endpoint().target, connection).await?;
            self.uses_top_monitor.get_or_init(|| will_do);
        }
        Ok(SetUp { identity, kept, late })
    }

    /// Whether a control connection to `other` could see and cancel this connection's backend.
    async fn is_overseen_by(
        &self,
        other: &Target,
        connection: &mut PgConnection,
    ) -> sqlx::Result<bool> {
        let (Ok(theirs), ours) = (other.options().await, self.target().options().await?) else {
            return Ok(false);
        };
        if address(&theirs) != address(&ours) {
            return Ok(false);
        }
        let ask = sqlx::query_scalar(IS_OVERSEEN_BY).bind(theirs.get_username());
        Ok(ask.fetch_optional(connection).await?.unwrap_or(false))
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

/// Has the monitor stop the statement of an `after_connect` whose connect is given up. Otherwise
/// each new connect would add a backend that waits for the same lock.
struct HookGuard<'a> {
    connector: &'a Connector,
    /// `None` once the hook has ended.
    identity: Option<&'a Identity>,
}

impl Drop for HookGuard<'_> {
    fn drop(&mut self) {
        let Some(identity) = self.identity else { return };
        let backend = self.connector.watch(identity.clone());
        backend.abandon(LastUse::Unknown);
        drop(self.connector.monitor().wait_for_exit(&backend, true, Duration::ZERO));
    }
}

fn address(options: &PgConnectOptions) -> impl std::hash::Hash + PartialEq {
    (options.get_host(), options.get_port(), options.get_socket())
}
