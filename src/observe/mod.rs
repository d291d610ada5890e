//! What operators see. Nothing here decides anything.

mod metrics;
mod reporter;
mod snapshot;

pub(crate) use metrics::Metrics;
pub(crate) use reporter::Reporter;
pub use snapshot::{HolderSnapshot, Snapshot, Status, WorkloadSnapshot, WorkloadStatus};
