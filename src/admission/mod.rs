//! Who gets a slot, and when.
//!
//! Nothing here does I/O or reads a clock. Each operation takes a [`Step`], which brings the time
//! in and carries out the callers to wake and the connections to open, check or close.

mod account;
mod breaker;
mod budget;
mod call;
mod guard;
mod ledger;
mod limits;
mod line;
mod outage;
mod queue;
mod reason;
mod shelf;
mod step;
mod tally;
#[cfg(test)]
mod tests;
mod throttle;
mod ticket;

pub(crate) use account::Standing;
pub use breaker::BreakerState;
pub(crate) use call::{Arrival, Call, Grant, HoldKey, Holder, Outcome, Refusal, Returned, Tenant};
pub use guard::GuardState;
pub(crate) use ledger::{Ledger, WorkloadId};
pub(crate) use limits::{BreakerLimits, Limits, MAX_SIZE};
pub(crate) use outage::Fault;
pub use reason::Reason;
pub(crate) use shelf::{Stock, Vitals};
pub(crate) use step::{Closing, Job, Retirement, Step};
pub(crate) use ticket::{Answer, Ticket};
