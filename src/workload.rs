//! One workload's part of the shell around the ledger.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{admission::WorkloadId, observe::Metrics, postgres::Profile};

pub(crate) struct Workload {
    pub id: WorkloadId,
    pub name: Arc<str>,
    pub metrics: Metrics,
    profile: Mutex<Arc<Profile>>,
}

impl Workload {
    pub fn new(id: WorkloadId, profile: Arc<Profile>) -> Self {
        let name = profile.workload.clone();
        Self { id, metrics: Metrics::register(&name), name, profile: Mutex::new(profile) }
    }

    /// What new connections are opened with.
    pub fn profile(&self) -> Arc<Profile> {
        self.profile.lock().clone()
    }

    pub fn set_profile(&self, profile: Arc<Profile>) {
        *self.profile.lock() = profile;
    }
}
