//! What callers and connections bring to the scheduler, and what they get from it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    reason::Reason,
    statements::{Label, Statement},
};

/// A workload's position in the scheduler. Workloads are only ever added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkloadId(pub usize);

pub(crate) type Tenant = Arc<str>;

/// One caller's request for a slot.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub tenant: Option<&'a Tenant>,
    pub statement: Statement<'a>,
    pub arrived: Instant,
}

/// A granted slot with its connection. Its owner must release it to the scheduler, once.
pub(crate) struct Permit<C> {
    pub key: SlotKey,
    pub connection: C,
    pub granted: Instant,
}

/// Finds a granted slot's record in its workload.
#[derive(Clone, Copy)]
pub(crate) struct SlotKey(pub(super) usize);

/// Why a request got no slot, and the state of its workload at that moment.
#[derive(Clone, Debug)]
pub(crate) struct RejectionDetails<E> {
    /// `None` once the bulkhead is closed.
    pub reason: Option<Reason>,
    pub in_use: usize,
    pub max_size: usize,
    pub waiting: usize,
    /// Whether a connect or a ping was under way.
    pub connecting: bool,
    pub retry_after: Option<Duration>,
    pub connect_error: Option<E>,
    /// Given only after a wait.
    pub holders: Option<Arc<[Holder]>>,
}

/// A call that holds a slot.
#[derive(Clone, Debug)]
pub(crate) struct Holder {
    pub statement: Label,
    pub pid: Option<i32>,
    pub held: Duration,
}

/// The state in which a connection comes back with its slot.
pub(crate) enum Returned<C> {
    /// The server has just answered on it, and it is clean.
    Clean(C),
    /// It was not used, so it is as it was when it was granted.
    Untouched(C),
    /// It must be closed.
    Unfit(C, CloseReason),
}

/// A working connection that is not yet counted as idle or in use.
pub(super) enum Incoming<C> {
    /// A caller gave it back. If it was not used, it may be due for a ping.
    Returned(C),
    /// It comes straight from a connect or a ping.
    Verified(C),
}

/// What a slot's owner reports when it releases the slot.
#[derive(Clone, Copy)]
pub(crate) struct Ended {
    pub outcome: Outcome,
    pub waited: Duration,
    pub held: Duration,
}

impl Ended {
    /// For a slot that never reached a caller.
    pub const NOT_LENT: Self =
        Self { outcome: Outcome::NotLent, waited: Duration::ZERO, held: Duration::ZERO };
}

/// How a call went, for the statistics and the policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Succeeded,
    /// The server timed out or the connection broke. An application's SQL error does not count.
    Failed,
    /// The caller had the slot and sent nothing, which says nothing of the server.
    RanNothing,
    /// The slot never reached a caller.
    NotLent,
}

/// Why a connection is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CloseReason {
    Idle,
    Lifetime,
    Broken,
    /// It could not be shown to be clean.
    Dirty,
    Hook,
    Requested,
    /// It makes room for another workload, in the budget or under a limit of the server.
    Budget,
    Reconfigured,
    Shutdown,
    /// Its server accepts no writes, and the workload needs them.
    ReadOnly,
}

impl CloseReason {
    /// The names in metrics, indexed by `reason as usize`.
    pub const NAMES: [&str; 10] = [
        "idle",
        "lifetime",
        "broken",
        "dirty",
        "hook",
        "requested",
        "budget",
        "reconfigured",
        "shutdown",
        "read_only",
    ];
}

/// A connection, as far as the scheduler knows one.
pub(crate) trait Pooled {
    /// Why a connect failed.
    type ConnectError: Clone;

    fn state(&mut self) -> &mut ConnectionState;
}

/// What the scheduler needs in order to lend, ping or close a connection.
pub(crate) struct ConnectionState {
    /// Counts the changes of settings, up to those that it was opened with.
    pub generation: u64,
    /// Tells servers apart.
    pub server: i64,
    /// Its backend's process id, unless a pooler changes the backend.
    pub pid: Option<i32>,
    pub opened: Instant,
    pub expires: Option<Instant>,
    pub idle_timeout: Option<Duration>,
    pub idle_since: Instant,
    /// When the server last answered on it.
    pub answered: Instant,
    /// Its server accepts no writes, although its workload needs them.
    pub read_only: bool,
    /// sqlx keeps the memory of the last reply until it reads again, so a ping is due.
    pub may_hold_large_buffer: bool,
}

impl ConnectionState {
    pub(super) fn is_expired(&self, now: Instant) -> bool {
        self.expires.is_some_and(|at| now >= at)
    }

    pub(super) fn needs_ping(&self, ping_after: Duration, now: Instant) -> bool {
        // Under load it has only just come back, and comparing costs less than subtracting.
        ping_after.is_zero() || (now != self.answered && now - self.answered >= ping_after)
    }
}
