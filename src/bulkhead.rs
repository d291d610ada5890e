//! The set of workloads: connect, look up, reconfigure, close.

use std::{
    collections::BTreeSet,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use sqlx::PgPool;

use crate::{
    admission::{backoff::ConnectErrorKind, limits::MAX_SIZE},
    check::connection_limits,
    config::{Config, WorkloadConfig},
    engine::{Engine, KeepAlive},
    error::Error,
    observe::snapshot::Snapshot,
    pool::handle::Pool,
    postgres::{connector::Connector, preflight::preflight},
    runtime::background,
};

/// How long a start waits for the control connection, so that health is complete from the first.
const MONITOR_WAIT: Duration = Duration::from_secs(1);
/// The least time that a start waits for a workload's `min_size` connections.
const WARM_UP_WAIT: Duration = Duration::from_secs(5);

/// All the workloads of one application on one Postgres target.
///
/// Clones share them. Once the last clone and the last [`Pool`] are dropped, running work is left
/// to finish and every connection is closed.
#[derive(Clone)]
pub struct Bulkhead {
    keep_alive: Arc<KeepAlive>,
    /// Locked for the whole of a reconfigure.
    config: Arc<tokio::sync::Mutex<Config>>,
}

impl Bulkhead {
    /// Tries every workload's settings and `after_connect` on the server, and opens its `min_size`
    /// connections.
    ///
    /// It logs a warning if the total cannot fit what the server allows. Install your metrics
    /// recorder first.
    ///
    /// # Errors
    /// At once, if the server denies a workload or refuses a setting. After `acquire_timeout`, or
    /// `fail_fast_after`, if the server cannot be reached. A connection limit that is used up is no error.
    ///
    /// # Cancel safety
    /// Dropping the future closes what it had opened.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        let config = config.with_default_target()?;
        background().map_err(|source| Error::Thread { source })?;
        let bulkhead = Self::new(&config);
        bulkhead.try_and_apply(&config).await?;
        bulkhead.warm_up().await?;
        Ok(bulkhead)
    }

    /// Returns without waiting for the server, and needs no runtime. What
    /// [`connect`](Self::connect) would have found shows in health and in rejections instead.
    ///
    /// Until it is used it takes no thread, task or connection, unless a workload has a `min_size`.
    ///
    /// # Errors
    /// If there is no valid URL.
    pub fn connect_lazy(config: Config) -> Result<Self, Error> {
        let config = config.with_default_target()?;
        let bulkhead = Self::new(&config);
        bulkhead.apply(&config, bulkhead.connectors(&config));
        Ok(bulkhead)
    }

    /// The handle to one workload. It always uses that workload, whatever the scope.
    ///
    /// # Errors
    /// If there is no workload of that name. The message names the near match.
    pub fn pool(&self, name: &str) -> Result<Pool, Error> {
        self.handle(name, false)
    }

    /// One handle for the whole application. Each call uses the workload of the [scope](Pool::scope)
    /// or [layer](Pool::layer) that it is made in, or else the workload `default`.
    ///
    /// **A spawned task has no scope**, and uses the default. Move [`Pool::current`] into it to keep the scope.
    ///
    /// A call takes the scope in which it is first polled, or else the one in which sqlx created it.
    /// Another bulkhead's scope counts too, if this one has a workload of the same name.
    ///
    /// # Errors
    /// As [`pool`](Self::pool).
    pub fn scoped_pool(&self, default: &str) -> Result<Pool, Error> {
        self.handle(default, true)
    }

    /// The names of the workloads, in alphabetical order.
    pub fn workloads(&self) -> Vec<String> {
        let mut names: Vec<_> =
            self.engine().workloads().iter().map(|it| it.name.to_string()).collect();
        names.sort_unstable();
        names
    }

    /// The state of every workload, from memory.
    ///
    /// For a minute afterwards the server is pinged each second, so that the next snapshot is
    /// current. That keeps a database that scales to zero awake.
    pub fn snapshot(&self) -> Snapshot {
        self.engine().snapshot()
    }

    /// Changes limits and settings, and adds workloads, while handles stay valid and work runs on.
    ///
    /// A lower cap holds for every new grant. Connections with old settings are closed as they
    /// come back. Hooks, providers and the top-level target stay unless `config` has its own.
    ///
    /// # Errors
    /// If `config` leaves out a workload, or the server refuses it. Nothing has changed then.
    ///
    /// # Cancel safety
    /// If the future is dropped, nothing has changed.
    pub async fn reconfigure(&self, config: Config) -> Result<(), Error> {
        let mut running = self.config.lock().await;
        if let Some(name) =
            running.workloads.keys().find(|name| !config.workloads.contains_key(*name))
        {
            let problem = "missing, and handles to it may exist; keep it until the next restart";
            return Err(Error::config(format!("workloads.{name}"), problem));
        }
        let config = config.inheriting(&running).with_default_target()?;
        self.try_and_apply(&config).await?;
        *running = config;
        Ok(())
    }

    /// Fails waiting and new callers with `PoolClosed`, lets running work finish, and terminates
    /// whatever is left at `deadline`: a [`Duration`] from now, or an [`Instant`].
    ///
    /// When it returns, no statement of ours is running, if the server could be reached.
    ///
    /// # Cancel safety
    /// Once polled, the close goes on without the future.
    pub async fn close(&self, deadline: impl Into<Deadline>) {
        self.engine().close(deadline.into().0);
        self.engine().finish_closing().await;
    }

    fn new(config: &Config) -> Self {
        let keep_alive = Arc::new(KeepAlive(Engine::new(config.name.clone())));
        Self { keep_alive, config: Arc::new(config.clone().into()) }
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.keep_alive.0
    }

    fn handle(&self, name: &str, follows_scope: bool) -> Result<Pool, Error> {
        match self.engine().find_workload(name) {
            Some(workload) => Ok(Pool::new(self.keep_alive.clone(), workload, follows_scope)),
            None => Err(Error::unknown_workload(name, self.workloads().iter().map(String::as_str))),
        }
    }

    fn running_connector(&self, workload: &str) -> Option<Arc<Connector>> {
        self.engine().find_workload(workload).map(|running| running.connector())
    }

    fn connectors(&self, config: &Config) -> Vec<Arc<Connector>> {
        let running = |workload: &str| self.running_connector(workload);
        Connector::for_each_workload(config, &self.engine().monitors, running)
    }

    async fn try_and_apply(&self, config: &Config) -> Result<(), Error> {
        let connectors = self.connectors(config);
        let mut changed = connectors.clone();
        changed.retain(|new| {
            self.running_connector(new.workload()).is_none_or(|old| !Arc::ptr_eq(&old, new))
        });
        let tried = preflight(config, &changed, MONITOR_WAIT).await;
        if self.engine().closed.is_cancelled() {
            return Err(Error::Closed);
        }
        tried?;
        self.apply(config, connectors);
        // Long enough to log what the monitors have found.
        self.engine().stay_awake(MONITOR_WAIT);
        Ok(())
    }

    fn apply(&self, config: &Config, connectors: Vec<Arc<Connector>>) {
        let bulkhead = self.engine().name();
        for limit in connection_limits(config, &connectors, 1).iter().filter(|limit| !limit.fits())
        {
            tracing::warn!(
                bulkhead,
                "the workloads cannot all fill: {limit}; lower a max_size, or set max_connections"
            );
        }
        let warnings: BTreeSet<_> =
            connectors.iter().flat_map(|it| it.target().warnings()).collect();
        warnings.iter().for_each(|warning| tracing::warn!(bulkhead, "{warning}"));
        self.engine().configure(config, connectors);
    }

    /// Waits for each workload's `min_size` connections. The server has just answered, so if they
    /// are slow or fail for now, the start goes on without them.
    async fn warm_up(&self) -> Result<(), Error> {
        let began = Instant::now();
        for workload in self.engine().workloads() {
            loop {
                let stats = self.engine().scheduler().stats(workload.id, Instant::now());
                match stats.connect_error {
                    _ if stats.idle >= stats.limits.min_size => break,
                    Some((ConnectErrorKind::Limit, _)) => break,
                    Some((ConnectErrorKind::Denied, cause)) if stats.unreachable => {
                        return Err(Error::Connect { workload: workload.name.to_string(), cause });
                    }
                    _ if began.elapsed() >= stats.limits.acquire_timeout.max(WARM_UP_WAIT) => break,
                    _ => tokio::time::sleep(Duration::from_millis(1)).await,
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bulkhead").field("workloads", &self.workloads()).finish_non_exhaustive()
    }
}

/// For tests that are given a `PgPool`, as by `#[sqlx::test]`.
///
/// The result is a scoped handle to a new bulkhead with one workload, `default`, which has that
/// pool's target, size and `acquire_timeout`. It opens connections of its own, without that pool's
/// hooks, and is closed when that pool is.
///
/// ```
/// # struct Repository { pool: sqlx_bulkhead::Pool }
/// async fn it_saves_an_order(pool: sqlx::PgPool) {
///     let repository = Repository { pool: pool.into() };
/// }
/// ```
impl From<PgPool> for Pool {
    fn from(pool: PgPool) -> Self {
        const NAME: &str = "default";
        let size = pool.options().get_max_connections().clamp(1, MAX_SIZE as u32);
        let timeout = pool
            .options()
            .get_acquire_timeout()
            .clamp(Duration::from_millis(1), Duration::from_secs(24 * 60 * 60));
        let config = Config::builder()
            .connect_options(pool.connect_options().as_ref().clone())
            .workload(NAME, WorkloadConfig::new(size).acquire_timeout(timeout));
        let handle =
            |bulkhead: Bulkhead| Ok((bulkhead.engine().clone(), bulkhead.scoped_pool(NAME)?));
        let (engine, handle) = config
            .build()
            .and_then(Bulkhead::connect_lazy)
            .and_then(handle)
            .expect("its settings are in range");
        // `#[sqlx::test]` closes its pool and then drops the database, which needs ours closed too.
        engine.spawner.clone().on_background(async move {
            if engine.closed.run_until_cancelled(pool.close_event()).await.is_some() {
                engine.close(Some(Instant::now()));
            }
        });
        handle
    }
}

/// When [`Bulkhead::close`] stops waiting: a [`Duration`] from now, or an [`Instant`].
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<Instant>);

impl From<Duration> for Deadline {
    fn from(from_now: Duration) -> Self {
        Self(Instant::now().checked_add(from_now))
    }
}

impl From<Instant> for Deadline {
    fn from(at: Instant) -> Self {
        Self(Some(at))
    }
}

impl From<tokio::time::Instant> for Deadline {
    fn from(at: tokio::time::Instant) -> Self {
        at.into_std().into()
    }
}
