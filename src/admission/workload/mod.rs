//! One workload's slots, connections and waiters.
//!
//! This file has the state and what follows from it. The methods that change it are in the three
//! files below, by what they change.

mod connections;
mod slots;
mod waiters;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use slab::Slab;

use super::{
    backoff::{ConnectBackoff, ConnectErrorKind},
    breaker::{Breaker, BreakerState, Pass},
    effects::Effects,
    failover::Failover,
    guard::{Guard, GuardState},
    idle::IdleConnections,
    limits::Limits,
    queue::Queue,
    slow_lane::SlowLane,
    standing_queue::StandingQueue,
    statements::{StatementId, Statements},
    stats::{Counters, WorkloadStats},
    types::{CloseReason, Holder, Pooled, Tenant, WorkloadId},
    wait::WaitCell,
};

/// What the scheduler is told of a workload's config.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub limits: Limits,
    /// Rises with each change that its open connections cannot follow.
    pub generation: u64,
    /// Equal for workloads that connect as one role, and so share that role's connection limit.
    pub login: u64,
}

/// A slot is granted only together with a ready connection. Connects and pings belong to the
/// workload, not to a caller, so a caller who gives up wastes none, and a waiter takes whichever
/// connection is ready first.
///
/// After every operation, unless the limits were just lowered:
/// - `open() = slots + idle + attempts + closing <= max_size`
/// - `in_use() = slots + closing_in_use <= max_size`, and no grant takes it over `limit()`
/// - no connection lies idle while a waiter that could use it has no ping under way
pub(super) struct WorkloadState<C: Pooled> {
    id: WorkloadId,
    settings: Settings,
    closed: bool,
    counters: Counters,
    statements: Statements,

    queue: Queue<Arc<WaitCell<C>>>,
    slots: Slab<SlotRecord>,
    /// The slots that back a real `PgPool`.
    carved: usize,
    /// Kept briefly, so that a storm of timeouts does not search the slots for each one.
    oldest_holders: Option<(Instant, Arc<[Holder]>)>,

    idle: IdleConnections<C>,
    /// The connects and pings under way.
    attempts: Slab<AttemptRecord>,
    /// The attempts that are taking so long that no waiter counts on them.
    slow_attempts: usize,
    /// The callers who left without a slot while those attempts were under way.
    failed_waits: usize,
    connects_since_success: u32,
    closing: usize,
    /// The closing connections whose backends may still be running a caller's statement.
    closing_in_use: usize,
    /// The server of the newest connection.
    server: Option<i64>,
    backoff: Option<ConnectBackoff<C::ConnectError>>,
    /// The monitor cannot reach the server either.
    server_lost: bool,
    /// When a connection last came back clean.
    last_clean: Option<Instant>,
    failover: Failover,
    /// A connection was closed in order to see whether a new one can write.
    wants_replacement: bool,

    /// The most connections that the budget can ever give it, if there is a budget.
    budget_ceiling: Option<usize>,
    /// Connections to close as they come back, to make room in the budget.
    pending_evictions: usize,
    /// The limit that other workloads' latency guards put on this one.
    throttle: Option<usize>,
    guard: Option<Guard>,
    breaker: Option<Breaker>,
    slow_lane: SlowLane,
    standing_queue: Option<StandingQueue>,
}

/// A slot that is in a caller's hands.
struct SlotRecord {
    tenant: Option<Tenant>,
    statement: StatementId,
    pid: Option<i32>,
    /// Where the call's latency starts, for the guard and the breaker. A wait behind the caller's
    /// own tenant cap, or in the slow lane, is left out.
    latency_from: Instant,
    granted: Instant,
    pass: Pass,
    carved: bool,
    past_slow_after: bool,
    past_hold_warning: bool,
}

struct AttemptRecord {
    is_ping: bool,
    started: Instant,
    is_slow: bool,
}

impl<C: Pooled> WorkloadState<C> {
    pub fn new(id: WorkloadId, settings: Settings, closed: bool) -> Self {
        Self {
            id,
            settings,
            closed,
            counters: Counters::default(),
            statements: Statements::default(),
            queue: Queue::new(),
            slots: Slab::new(),
            carved: 0,
            oldest_holders: None,
            idle: IdleConnections::new(),
            attempts: Slab::new(),
            slow_attempts: 0,
            failed_waits: 0,
            connects_since_success: 0,
            closing: 0,
            closing_in_use: 0,
            server: None,
            backoff: None,
            server_lost: false,
            last_clean: None,
            failover: Failover::default(),
            wants_replacement: false,
            budget_ceiling: None,
            pending_evictions: 0,
            throttle: None,
            guard: None,
            breaker: None,
            slow_lane: SlowLane::default(),
            standing_queue: None,
        }
    }

    /// Applies new settings. A policy whose own settings are unchanged keeps its state.
    pub fn configure(
        &mut self,
        settings: Settings,
        budget_ceiling: Option<usize>,
        effects: &mut Effects<C>,
    ) {
        let (before, Settings { limits, generation, .. }) = (self.settings, settings);
        if generation != before.generation {
            (self.backoff, self.server_lost, self.failover) = (None, false, Failover::default());
        }
        (self.settings, self.budget_ceiling, self.pending_evictions) =
            (settings, budget_ceiling, 0);

        let now = effects.now;
        let guard =
            self.guard.take().filter(|_| limits.latency_target == before.limits.latency_target);
        self.guard = guard.or(limits.latency_target.map(|target| Guard::new(target, now)));
        let breaker = self.breaker.take().filter(|_| limits.breaker == before.limits.breaker);
        self.breaker = breaker.or(limits.breaker.map(|limits| Breaker::new(limits, now)));
        self.standing_queue = limits.queue_target.map(StandingQueue::new);
        self.queue.configure(limits.tenant_max_size, limits.slow_after.is_some());
        let histories = self.statements.iter_mut().map(|record| &mut record.history);
        self.slow_lane.configure(limits.slow_after, limits.slow_slots(), histories);
        if limits.slow_after != before.limits.slow_after {
            self.slots.iter_mut().for_each(|(_, slot)| slot.past_slow_after = false);
        }

        let reason = CloseReason::Reconfigured;
        self.close_idle(usize::MAX, reason, effects, |state| state.generation < generation);
        self.close_idle(self.kept().saturating_sub(limits.max_size), reason, effects, |_| true);
    }

    /// Rejects every caller from now on, and closes each connection as it becomes idle.
    pub fn close(&mut self, effects: &mut Effects<C>) {
        self.closed = true;
        self.reject_all(None, effects);
        self.close_idle(usize::MAX, CloseReason::Shutdown, effects, |_| true);
    }

    /// Lets the policies see that time has passed.
    pub fn tick(&mut self, effects: &mut Effects<C>) {
        let now = effects.now;
        self.find_slow_attempts(effects);
        if let Some(breaker) = &mut self.breaker {
            breaker.tick(now);
        }
        if self.slow_lane.is_on() {
            self.find_slow_calls(now);
        }
    }

    /// Starts a new period of the statistics that cover only the recent past.
    pub fn age_stats(&mut self) {
        self.counters.age();
        self.statements.age();
    }

    pub fn id(&self) -> WorkloadId {
        self.id
    }

    pub fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    pub fn login(&self) -> u64 {
        self.settings.login
    }

    pub fn server(&self) -> Option<i64> {
        self.server
    }

    pub fn waiting(&self) -> usize {
        self.queue.waiting()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn carved(&self) -> usize {
        self.carved
    }

    pub fn last_clean(&self) -> Option<Instant> {
        self.last_clean
    }

    pub fn in_use(&self) -> usize {
        self.slots.len() + self.closing_in_use
    }

    /// Connections that are not being closed.
    pub fn kept(&self) -> usize {
        self.slots.len() + self.idle.len() + self.attempts.len()
    }

    /// Backends that this workload may have on the server.
    pub fn open(&self) -> usize {
        self.kept() + self.closing
    }

    /// The working limit: `max_size`, or less under a latency guard.
    pub fn limit(&self) -> usize {
        let limits = self.limits();
        let lowered = |throttle: usize| (throttle + self.carved).max(limits.reserved());
        self.throttle.map_or(usize::MAX, lowered).min(limits.max_size)
    }

    fn free(&self) -> usize {
        self.limit().saturating_sub(self.in_use())
    }

    pub fn guard_mut(&mut self) -> Option<&mut Guard> {
        self.guard.as_mut()
    }

    pub fn set_throttle(&mut self, throttle: Option<usize>) {
        self.throttle = throttle;
    }

    /// Whether connects are failing, and nothing shows that an open connection still works.
    fn lacks_connections(&self, now: Instant) -> bool {
        let answered_lately =
            || self.last_clean.is_some_and(|at| now - at < Duration::from_secs(1));
        self.backoff.as_ref().is_some_and(|backoff| backoff.kind() != ConnectErrorKind::Limit)
            && self.idle.len() == 0
            && (self.slots.is_empty() || (self.server_lost && !answered_lately()))
            && !self.attempts.iter().any(|(_, attempt)| attempt.is_ping && !attempt.is_slow)
    }

    /// Whether this is an outage: a retry has failed too, and no earlier connect may yet succeed.
    pub fn is_unreachable(&self, now: Instant) -> bool {
        self.backoff.as_ref().is_some_and(|backoff| {
            let is_earlier =
                |attempt: &AttemptRecord| !attempt.is_ping && attempt.started <= backoff.began();
            backoff.is_confirmed()
                && self.lacks_connections(now)
                && !self.attempts.iter().any(|(_, attempt)| is_earlier(attempt))
        })
    }

    /// Whether only a caller can change its state, so that it needs no tick.
    pub fn is_quiet(&self) -> bool {
        self.open() + self.waiting() == 0
            && (self.closed || (self.backoff.is_none() && self.limits().min_size == 0))
            && !self.failover.is_read_only()
            && self.breaker.as_ref().is_none_or(|breaker| breaker.state() != BreakerState::Open)
            && self.guard.as_ref().is_none_or(|guard| guard.state() != GuardState::Throttling)
    }

    /// Whether callers are waiting for a connect or a ping, which a tick may have to start anew.
    pub fn awaits_connection(&self) -> bool {
        (self.backoff.is_some() || !self.attempts.is_empty()) && self.servable() > 0
    }

    /// Whether a retry has met a connection limit too.
    pub fn is_at_connection_limit(&self) -> bool {
        self.backoff
            .as_ref()
            .is_some_and(|run| run.kind() == ConnectErrorKind::Limit && run.is_confirmed())
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The invariants that hold once waiters have been served, whatever the limits were before.
    pub fn is_consistent(&self) -> bool {
        self.closing_in_use <= self.closing
            && self.carved <= self.slots.len()
            && self.slow_attempts <= self.attempts.len()
            && (self.idle.len() == 0 || self.servable() <= self.timely_pings())
    }

    pub fn stats(&self, now: Instant) -> WorkloadStats<C::ConnectError> {
        let first = self.first_waiter(|_| true);
        let pings = self.attempts.iter().filter(|(_, attempt)| attempt.is_ping).count();
        WorkloadStats {
            limits: self.settings.limits,
            limit: self.limit(),
            in_use: self.in_use(),
            idle: self.idle.len() + pings,
            carved: self.carved,
            waiting: self.waiting(),
            longest_wait: first.map_or(Duration::ZERO, |key| now - self.queue.get(key).joined),
            tenants: self.queue.tenants(),
            closed: self.closed,
            unreachable: self.is_unreachable(now),
            read_only: self.failover.is_read_only(),
            wait_reason: first.map(|key| self.wait_reason(self.queue.get(key).statement, now)),
            connect_error: self.backoff.as_ref().map(|run| (run.kind(), run.error().clone())),
            breaker: self.breaker.as_ref().map(Breaker::state),
            guard: self.guard.as_ref().map(Guard::state),
            p99: self.guard.as_ref().and_then(Guard::p99),
            slow_in_use: self.slow_lane.in_use(),
            slow_waiting: self.slow_waiting(),
            shedding: self.standing_queue.as_ref().is_some_and(|queue| queue.is_shedding(now)),
            counters: self.counters,
        }
    }
}
