//! The thin shell around the ledger: its lock and its clock.

use std::{
    sync::{Arc, MutexGuard, PoisonError},
    time::Instant,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::{
    admission::{self, Standing, WorkloadId},
    jobs,
    postgres::{Cause, Connection, Controls},
    tasks::Tasks,
    workload::Workload,
};

type Ledger = admission::Ledger<Box<Connection>>;
type Step = admission::Step<Box<Connection>>;

pub(crate) struct Core {
    /// std's, since parking_lot's gives up its core when contended, which costs more than the wait.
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
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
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
            jobs::start(self, job);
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

    pub fn workload(&self, id: WorkloadId) -> Arc<Workload> {
        self.workloads.read()[id.0].clone()
    }
}
