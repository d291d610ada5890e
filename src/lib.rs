#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

mod admission;
mod bulkhead;
mod capacity;
mod config;
mod core;
mod error;
#[cfg(feature = "axum")]
pub mod http;
mod jobs;
mod keeper;
mod observe;
mod pool;
mod postgres;
mod tasks;
#[cfg(all(feature = "testing", unix))]
pub mod testing;
mod workload;

pub use admission::{BreakerState, GuardState, Reason};
pub use bulkhead::{Bulkhead, Deadline};
pub use capacity::{ConnectionLimit, Report, WorkloadReport, check};
pub use config::{BreakerConfig, Config, ConfigBuilder, ConnectionMeta, Pooler, WorkloadConfig};
pub use error::Error;
pub use observe::{HolderSnapshot, Snapshot, Status, WorkloadSnapshot, WorkloadStatus};
pub use pool::{Lease, Pool, Rejection};
