//! The set of workloads: connect, look up, reconfigure, close.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Config, Error, Pool, Snapshot,
    admission::{Fault, WorkloadId},
    capacity,
    core::Core,
    keeper,
    postgres::Profile,
    tasks::Tasks,
    workload::Workload,
};

/// All the workloads of one application on one Postgres target.
///
/// Clones share them. Once the last clone and the last [`Pool`] are dropped, running work is left
/// to finish and every connection is closed.
#[derive(Clone)]
pub struct Bulkhead(Arc<Owner>);

/// What the application's handles share. Slots and tasks hold only the core, so that the last
/// handle can close it.
pub(crate) struct Owner {
    pub core: Arc<Core>,
    /// Locked for the whole of a reconfigure.
    config: tokio::sync::Mutex<Config>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.core.close(None);
    }
}

impl Bulkhead {
    /// Tries every workload's settings on the server, and opens its `min_size` connections.
    ///
    /// It logs a warning if the total cannot fit what the server allows. Install your metrics
    /// recorder first.
    ///
    /// # Errors
    /// At once, if the server cannot be reached, denies a workload or refuses a setting. A
    /// connection limit that is used up is no error.
    ///
    /// # Cancel safety
    /// Dropping the future closes what it had opened.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        let config = config.with_default_target()?;
        let bulkhead = Self::start(config.clone())?;
        let profiles = bulkhead.profiles(&config);
        Profile::survey(&profiles).await?;
        bulkhead.apply(&config, profiles);
        bulkhead.warm_up().await?;
        Ok(bulkhead)
    }

    /// Returns without waiting for the server, and needs no runtime. What
    /// [`connect`](Self::connect) would have found shows in health and in rejections instead.
    ///
    /// # Errors
    /// If there is no valid URL.
    pub fn connect_lazy(config: Config) -> Result<Self, Error> {
        let config = config.with_default_target()?;
        let bulkhead = Self::start(config.clone())?;
        bulkhead.apply(&config, bulkhead.profiles(&config));
        Ok(bulkhead)
    }

    /// The handle to one workload.
    ///
    /// # Errors
    /// If there is none of that name. The message names the near match.
    pub fn pool(&self, name: &str) -> Result<Pool, Error> {
        let workloads = self.0.core.workloads.read();
        match workloads.iter().find(|workload| &*workload.name == name) {
            Some(workload) => Ok(Pool::new(self.0.clone(), workload.clone())),
            None => Err(Error::unknown_workload(name, workloads.iter().map(|w| &*w.name))),
        }
    }

    /// The state of every workload. It takes no connection.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.0.core)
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
        let mut running = self.0.config.lock().await;
        if let Some(name) =
            running.workloads.keys().find(|name| !config.workloads.contains_key(*name))
        {
            let problem = "missing, and handles to it may exist; keep it until the next restart";
            return Err(Error::config(format!("workloads.{name}"), problem));
        }
        let config = config.inheriting(&running).with_default_target()?;
        let profiles = self.profiles(&config);
        let old: Vec<_> =
            self.0.core.workloads().iter().map(|workload| workload.profile()).collect();
        let is_new = |profile: &&Arc<Profile>| !old.iter().any(|old| Arc::ptr_eq(old, profile));
        let changed: Vec<_> = profiles.iter().filter(is_new).cloned().collect();
        let surveyed = Profile::survey(&changed).await;
        if self.0.core.ledger().is_closed() {
            return Err(Error::Closed);
        }
        surveyed?;
        self.apply(&config, profiles);
        *running = config;
        Ok(())
    }

    /// Refuses waiting and new callers with `PoolClosed`, lets running work finish, and terminates
    /// whatever is left at `deadline`: a [`Duration`] from now, or an [`Instant`].
    ///
    /// When it returns, no backend and no task of ours is left, if the server could be reached.
    ///
    /// # Cancel safety
    /// Once polled, the close goes on without the future.
    pub async fn close(&self, deadline: impl Into<Deadline>) {
        self.0.core.close(deadline.into().0);
        self.0.core.tasks.ended().await;
    }

    fn start(config: Config) -> Result<Self, Error> {
        let (tasks, thread) = Tasks::new().map_err(Error::Thread)?;
        let core = Core::new(tasks);
        core.tasks.start(thread, keeper::keep(core.clone())).map_err(Error::Thread)?;
        Ok(Self(Arc::new(Owner { core, config: config.into() })))
    }

    fn profiles(&self, config: &Config) -> Vec<Arc<Profile>> {
        let core = &self.0.core;
        let workloads = core.workloads();
        let running = |name: &str| workloads.iter().find(|w| &*w.name == name).map(|w| w.profile());
        Profile::all(config, &core.controls, running)
    }

    fn apply(&self, config: &Config, profiles: Vec<Arc<Profile>>) {
        for limit in capacity::limits(config, &profiles, 1).iter().filter(|limit| !limit.fits()) {
            tracing::warn!(
                "the workloads cannot all fill: {limit}; lower a max_size, or set max_connections"
            );
        }
        let core = &self.0.core;
        // Held until the ledger has their accounts, so that nobody sees a workload without one.
        let mut workloads = core.workloads.write();
        for profile in profiles {
            match workloads.iter().find(|workload| workload.name == profile.workload) {
                Some(workload) => workload.set_profile(profile),
                None => {
                    let id = WorkloadId(workloads.len());
                    workloads.push(Arc::new(Workload::new(id, profile)));
                }
            }
        }
        let limits =
            |w: &Arc<Workload>| (config.workloads[&*w.name].limits, w.profile().generation);
        let all: Vec<_> = workloads.iter().map(limits).collect();
        let budget = config.max_connections.map(|budget| budget as usize);
        core.step(move |ledger, step| {
            ledger.configure(budget, &all, step);
            drop(workloads);
        });
    }

    async fn warm_up(&self) -> Result<(), Error> {
        let core = &self.0.core;
        // Connects have their own deadlines. This is for a lifetime shorter than a connect.
        let give_up = Instant::now() + Duration::from_secs(60);
        for workload in core.workloads() {
            while Instant::now() < give_up {
                let standing = core.standing(workload.id);
                match standing.failure {
                    _ if standing.idle >= standing.limits.min_size => break,
                    Some((Fault::Limit, _)) => break,
                    Some((_, cause)) => {
                        return Err(Error::Connect { workload: workload.name.to_string(), cause });
                    }
                    None => tokio::time::sleep(Duration::from_millis(1)).await,
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.core.workloads().iter().map(|w| w.name.clone()).collect();
        f.debug_struct("Bulkhead").field("workloads", &names).finish_non_exhaustive()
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
