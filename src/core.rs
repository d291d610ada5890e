//! The thin shell around the ledger: its lock, its clock, and the I/O that it asks for.

use std::{sync::Arc, time::Instant};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::{
    admission::{self, Closing, Job, Retirement, Standing, WorkloadId},
    postgres::{Cause, Connection, Controls, fault},
    tasks::Tasks,
    workload::Workload,
};

type Ledger = admission::Ledger<Box<Connection>>;
type Step = admission::Step<Box<Connection>>;

pub(crate) struct Core {
    ledger: std::sync::Mutex<Ledger>,
    /// Indexed by id, and only ever added to.
    pub workloads: RwLock<Vec<Arc<Workload>>>,
    pub controls: Controls,
    pub tasks: Arc<Tasks>,
    pub started: Instant,
    /// When a close stops waiting for work to finish.
    pub deadline: Mutex<Option<Instant>>,
    pub closing: Notify,
    /// A connection has broken, so its server may be down.
    pub broken: Notify,
}

impl Core {
    pub fn new(tasks: Tasks) -> Arc<Self> {
        let tasks = Arc::new(tasks);
        Arc::new(Self {
            ledger: std::sync::Mutex::new(Ledger::new(fastrand::u64(..))),
            workloads: RwLock::default(),
            controls: Controls::new(tasks.clone()),
            tasks,
            started: Instant::now(),
            deadline: Mutex::default(),
            closing: Notify::new(),
            broken: Notify::new(),
        })
    }

    /// For operations that need no [`Step`].
    pub fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn standing(&self, id: WorkloadId) -> Standing<Cause> {
        let now = Instant::now();
        self.ledger().standing(id, now)
    }

    pub fn workloads(&self) -> Vec<Arc<Workload>> {
        self.workloads.read().clone()
    }

    pub fn step<T>(self: &Arc<Self>, operation: impl FnOnce(&mut Ledger, &mut Step) -> T) -> T {
        self.step_at(Instant::now(), operation)
    }

    /// Runs one operation under the lock. Callers are woken, and I/O started, only afterwards.
    pub fn step_at<T>(
        self: &Arc<Self>,
        now: Instant,
        operation: impl FnOnce(&mut Ledger, &mut Step) -> T,
    ) -> T {
        let mut step = Step::at(now);
        let result = operation(&mut self.ledger(), &mut step);
        step.wake();
        for job in step.jobs {
            self.start(job);
        }
        result
    }

    pub fn close(self: &Arc<Self>, deadline: Option<Instant>) {
        {
            let mut earliest = self.deadline.lock();
            *earliest = earliest.into_iter().chain(deadline).min();
        }
        self.step(Ledger::close);
        self.closing.notify_one();
    }

    #[cold]
    fn start(self: &Arc<Self>, job: Job<Box<Connection>>) {
        let core = self.clone();
        match job {
            Job::Open(id) => self.tasks.on_app(Opening { core, id, reported: false }.run()),
            Job::Check(id, connection) => self
                .tasks
                .here(Checking { core, id, connection: Some(connection), alive: false }.run()),
            Job::Close(closing, connection) => {
                drop(self.tasks.on_keeper(Leaving { core, closing, connection }.run()))
            }
        }
    }

    fn workload(&self, id: WorkloadId) -> Arc<Workload> {
        self.workloads.read()[id.0].clone()
    }
}

// Each job reports when it is dropped, so that neither a panic nor a dying runtime loses a slot.

struct Opening {
    core: Arc<Core>,
    id: WorkloadId,
    reported: bool,
}

impl Opening {
    async fn run(mut self) {
        let workload = self.core.workload(self.id);
        let (began, timeout) = (Instant::now(), self.core.ledger().acquire_timeout(self.id));
        let result = Connection::open(workload.profile(), timeout)
            .await
            .map_err(|cause| (fault(&cause), cause));
        workload
            .metrics
            .connected(result.as_ref().map(|_| began.elapsed()).map_err(|(fault, _)| *fault));
        self.reported = true;
        self.core.step(|ledger, step| ledger.opened(self.id, Some(result), step));
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        if self.reported {
            return;
        }
        let panicked = std::thread::panicking().then(|| {
            let cause = sqlx::Error::Configuration(
                "after_connect or the provider of options panicked".into(),
            );
            Err((fault(&cause), Arc::new(cause)))
        });
        // From the keeper, or the next try would go straight back to the dying runtime.
        let (core, id) = (self.core.clone(), self.id);
        self.core.tasks.on_keeper(async move {
            if panicked.is_none() {
                core.tasks.forget_app();
            }
            core.step(|ledger, step| ledger.opened(id, panicked, step));
        });
    }
}

struct Checking {
    core: Arc<Core>,
    id: WorkloadId,
    connection: Option<Box<Connection>>,
    alive: bool,
}

impl Checking {
    async fn run(mut self) {
        let timeout = self.core.ledger().acquire_timeout(self.id);
        if let Some(connection) = &mut self.connection {
            self.alive = connection.answers_ping(timeout).await;
        }
    }
}

impl Drop for Checking {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.core.step(|ledger, step| ledger.checked(self.id, connection, self.alive, step));
        }
    }
}

struct Leaving {
    core: Arc<Core>,
    closing: Closing,
    connection: Box<Connection>,
}

impl Leaving {
    async fn run(mut self) {
        self.core.workload(self.closing.workload).metrics.closed(self.closing.why);
        if self.closing.why == Retirement::Broken {
            self.core.broken.notify_one();
        }
        self.connection.close(self.closing.why).await;
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        self.core.step(|ledger, step| ledger.closed(self.closing, step));
    }
}
