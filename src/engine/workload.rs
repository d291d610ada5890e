//! What the engine keeps for one workload, outside the scheduler's lock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;

use crate::{
    admission::types::WorkloadId,
    observe::{log::Log, metrics::Metrics, reading::Failures},
    postgres::connector::Connector,
};

pub(crate) struct Workload {
    pub id: WorkloadId,
    pub name: Arc<str>,
    pub metrics: Metrics,
    connector: Mutex<Arc<Connector>>,
    failures: Mutex<Failures>,
    yields: AtomicU64,
    pub(super) log: Mutex<Log>,
    /// The number of the monitor's last event that the scheduler was told.
    pub(super) last_event: AtomicU64,
}

impl Workload {
    pub(super) fn new(id: WorkloadId, bulkhead: Option<&str>, connector: Arc<Connector>) -> Self {
        Self {
            id,
            name: connector.workload().clone(),
            metrics: Metrics::register(bulkhead, connector.workload()),
            connector: Mutex::new(connector),
            failures: Mutex::default(),
            yields: AtomicU64::new(0),
            log: Mutex::default(),
            last_event: AtomicU64::new(0),
        }
    }

    /// What new connections are opened with.
    pub fn connector(&self) -> Arc<Connector> {
        self.connector.lock().clone()
    }

    pub(super) fn set_connector(&self, connector: Arc<Connector>) {
        *self.connector.lock() = connector;
    }

    /// Counts a failed call. `why` is shown in health, so it must be fixed words.
    pub fn note_failure(&self, why: &'static str) {
        self.metrics.failed();
        let mut failures = self.failures.lock();
        *failures = Failures { count: failures.count + 1, last: Some((Instant::now(), why)) };
    }

    pub(super) fn failures(&self) -> Failures {
        *self.failures.lock()
    }

    pub(super) fn note_yields(&self, calls: u64) {
        self.metrics.yielded(calls);
        self.yields.fetch_add(calls, Relaxed);
    }

    pub(super) fn yields(&self) -> u64 {
        self.yields.load(Relaxed)
    }
}
