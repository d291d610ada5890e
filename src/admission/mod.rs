//! Decides who gets a slot, and when.
//!
//! Nothing here does I/O or reads a clock. Each operation of the [`scheduler`] takes an
//! [`effects::Effects`], which brings the time in, and takes out the callers to wake and the
//! connections to open, ping or close.

pub(crate) mod backoff;
pub(crate) mod breaker;
mod budget;
pub(crate) mod effects;
mod failover;
pub(crate) mod guard;
mod idle;
pub(crate) mod limits;
mod queue;
pub(crate) mod reason;
mod run_guards;
pub(crate) mod scheduler;
mod slow_lane;
mod standing_queue;
pub(crate) mod statements;
pub(crate) mod stats;
#[cfg(test)]
mod tests;
pub(crate) mod types;
pub(crate) mod wait;
mod workload;
