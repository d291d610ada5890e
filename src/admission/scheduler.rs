//! Every workload's state, and the one path by which any event turns into grants.

use std::{
    task::Waker,
    time::{Duration, Instant},
};

pub(crate) use super::workload::Settings;
use super::{
    backoff::ConnectErrorKind,
    budget::{Budget, UNUSED_AFTER},
    effects::{Attempt, Closing, Effects, PingResult},
    limits::Limits,
    reason::Reason,
    run_guards::run_guards,
    stats::{StatementStats, WorkloadStats},
    types::{
        CloseReason, Ended, Holder, Incoming, Permit, Pooled, RejectionDetails, Request, Returned,
        SlotKey, WorkloadId,
    },
    wait::{Answer, Arrival, WaitHandle},
    workload::WorkloadState,
};

const SWEEP_EVERY: Duration = Duration::from_millis(200);
const AGE_STATS_EVERY: Duration = Duration::from_secs(10);

/// Decides who gets a slot, for all workloads.
///
/// Its owner must:
/// - release each [`Permit`], and poll or give up each [`WaitHandle`];
/// - carry out the [`Effects`] of each operation, and report the end of each action;
/// - call [`tick`](Self::tick) often, unless the scheduler [is quiet](Self::is_quiet).
pub(crate) struct Scheduler<C: Pooled> {
    workloads: Vec<WorkloadState<C>>,
    budget: Option<Budget>,
    jitter: fastrand::Rng,
    swept: Option<Instant>,
    stats_aged: Option<Instant>,
    closed: bool,
}

impl<C: Pooled> Scheduler<C> {
    pub fn new(seed: u64) -> Self {
        Self {
            workloads: Vec::new(),
            budget: None,
            jitter: fastrand::Rng::with_seed(seed),
            swept: None,
            stats_aged: None,
            closed: false,
        }
    }

    /// Sets the budget and every workload's settings, which are in the order of their ids.
    pub fn configure(&mut self, budget: Option<usize>, all: &[Settings], effects: &mut Effects<C>) {
        let shares: usize = all.iter().map(|settings| settings.limits.share()).sum();
        for (index, &settings) in all.iter().enumerate() {
            if index == self.workloads.len() {
                self.workloads.push(WorkloadState::new(WorkloadId(index), settings, self.closed));
            }
            let ceiling =
                budget.map(|total| total.saturating_sub(shares) + settings.limits.share());
            self.workloads[index].configure(settings, ceiling, effects);
        }
        self.budget = budget.map(|total| Budget::new(total, all.len()));
        self.tick(effects);
    }

    /// Grants a slot at once, queues the caller, or rejects it.
    pub fn arrive(
        &mut self,
        id: WorkloadId,
        request: Request,
        waker: &Waker,
        effects: &mut Effects<C>,
    ) -> Arrival<C> {
        let arrival = self.workloads[id.0].arrive(request, waker, effects);
        if matches!(arrival, Arrival::Queued(_)) {
            self.dispatch(id, None, effects);
        }
        arrival
    }

    /// Backs `try_acquire`, so it skips the idle ping.
    pub fn try_grant(
        &mut self,
        id: WorkloadId,
        request: Request,
        effects: &mut Effects<C>,
    ) -> Option<Permit<C>> {
        self.workloads[id.0].try_grant(request, effects)
    }

    /// Rejects a waiter whose time is up, unless its answer has just come.
    pub fn time_out(
        &mut self,
        id: WorkloadId,
        wait: &WaitHandle<C>,
        effects: &mut Effects<C>,
    ) -> Answer<C> {
        wait.cell.take().unwrap_or_else(|| {
            let details = self.workloads[id.0].time_out(wait.key, effects.now);
            self.dispatch(id, None, effects);
            Err(details)
        })
    }

    /// Rejects a caller that is in no queue: its time ran out while its connection was prepared.
    pub fn time_out_unqueued(
        &mut self,
        id: WorkloadId,
        now: Instant,
    ) -> Box<RejectionDetails<C::ConnectError>> {
        self.workloads[id.0].deny(Some(Reason::TimedOut), now)
    }

    /// Takes out a waiter that has left, and passes on the slot that it may just have been granted.
    pub fn give_up(&mut self, id: WorkloadId, wait: WaitHandle<C>, effects: &mut Effects<C>) {
        match wait.cell.take() {
            Some(Ok(Permit { key, connection, .. })) => {
                self.release(id, key, Returned::Untouched(connection), Ended::NOT_LENT, effects)
            }
            Some(Err(_)) => {}
            None => {
                self.workloads[id.0].remove_waiter(wait.key, effects.now);
                self.dispatch(id, None, effects);
            }
        }
    }

    pub fn release(
        &mut self,
        id: WorkloadId,
        key: SlotKey,
        returned: Returned<C>,
        ended: Ended,
        effects: &mut Effects<C>,
    ) {
        if matches!(returned, Returned::Unfit(_, CloseReason::Broken)) {
            self.ping_idle(id, effects);
        }
        self.workloads[id.0].end_call(key, ended, effects.now);
        let incoming = self.workloads[id.0].accept_returned(returned, effects);
        self.dispatch(id, incoming.map(Incoming::Returned), effects);
    }

    /// Turns a slot into one that backs a real `PgPool`. Its owner closes the connection.
    pub fn carve(&mut self, id: WorkloadId, key: SlotKey, effects: &mut Effects<C>) {
        self.workloads[id.0].carve(key, effects.now);
        self.dispatch(id, None, effects);
    }

    pub fn release_carved(&mut self, id: WorkloadId, key: SlotKey, effects: &mut Effects<C>) {
        self.workloads[id.0].end_call(key, Ended::NOT_LENT, effects.now);
        self.dispatch(id, None, effects);
    }

    /// Ends a connect that succeeded.
    pub fn opened(&mut self, attempt: Attempt, connection: C, effects: &mut Effects<C>) {
        let incoming = self.workloads[attempt.workload.0].opened(attempt, connection, effects);
        self.dispatch(attempt.workload, incoming.map(Incoming::Verified), effects);
    }

    /// Ends a connect that failed. It was made with the settings of `generation`.
    pub fn connect_failed(
        &mut self,
        attempt: Attempt,
        generation: u64,
        error: (ConnectErrorKind, C::ConnectError),
        effects: &mut Effects<C>,
    ) {
        let workload = &mut self.workloads[attempt.workload.0];
        workload.connect_failed(attempt, generation, error, self.jitter.f64(), effects);
        self.dispatch(attempt.workload, None, effects);
    }

    /// Ends a connect that was given up, and so says nothing of the server.
    pub fn connect_abandoned(&mut self, attempt: Attempt, effects: &mut Effects<C>) {
        self.workloads[attempt.workload.0].end_attempt(attempt);
        self.dispatch(attempt.workload, None, effects);
    }

    pub fn pinged(
        &mut self,
        attempt: Attempt,
        connection: C,
        result: PingResult,
        effects: &mut Effects<C>,
    ) {
        let incoming =
            self.workloads[attempt.workload.0].pinged(attempt, connection, result, effects);
        if result == PingResult::Failed {
            self.ping_idle(attempt.workload, effects);
        }
        self.dispatch(attempt.workload, incoming.map(Incoming::Verified), effects);
    }

    /// Whether to give up a connect or a ping that has had its time, for the sake of a waiter.
    pub fn should_give_up(&mut self, attempt: Attempt) -> bool {
        self.workloads[attempt.workload.0].should_give_up_attempt()
    }

    /// Whether a workload's connects keep meeting a connection limit.
    pub fn is_at_connection_limit(&self, id: WorkloadId) -> bool {
        self.workloads[id.0].is_at_connection_limit()
    }

    /// Ends a close.
    pub fn closed(&mut self, closing: Closing, effects: &mut Effects<C>) {
        self.workloads[closing.workload.0].closed(closing, effects.now);
        self.dispatch(closing.workload, None, effects);
        if let Some(budget) = &mut self.budget {
            budget.rebalance(&mut self.workloads, effects);
        }
    }

    /// The server or a pooler has no room for this workload's connect. If a caller is waiting for
    /// it, an unused connection of another workload is closed. Says whether that caller is still
    /// in need, because there was none.
    pub fn make_room_on_server(&mut self, id: WorkloadId, effects: &mut Effects<C>) -> bool {
        let (claimant, now) = (&self.workloads[id.0], effects.now);
        if claimant.waiting() == 0 {
            return false;
        }
        let (login, server, critical) =
            (claimant.login(), claimant.server(), claimant.limits().critical);
        // The limit may be the claimant's role's alone, which is no reason to trouble critical work.
        let may_lose = |other: &WorkloadState<C>| {
            other.id() != id
                && other.kept() > other.limits().min_size
                && (other.login() == login
                    || (server.is_none_or(|server| other.server() == Some(server))
                        && (critical || !other.limits().critical)))
        };
        let mut others: Vec<_> =
            self.workloads.iter_mut().filter(|other| may_lose(other)).collect();
        others.sort_by_key(|other| (other.login() != login, other.limits().critical));
        !others.into_iter().any(|other| {
            other.close_idle(1, CloseReason::Budget, effects, |state| {
                now - state.idle_since >= UNUSED_AFTER
            }) > 0
        })
    }

    /// The monitor cannot connect to this workload's server.
    pub fn server_lost(
        &mut self,
        id: WorkloadId,
        error: (ConnectErrorKind, C::ConnectError),
        effects: &mut Effects<C>,
    ) {
        self.workloads[id.0].server_lost(error, effects);
        self.dispatch(id, None, effects);
    }

    /// The monitor has connected anew: this workload's server is back, or may have restarted.
    pub fn server_found(&mut self, id: WorkloadId, effects: &mut Effects<C>) {
        self.workloads[id.0].server_found(effects);
        self.dispatch(id, None, effects);
    }

    /// Connections seldom die alone, so the idle ones on that server are pinged before any use.
    fn ping_idle(&mut self, id: WorkloadId, effects: &mut Effects<C>) {
        let server = self.workloads[id.0].server();
        for workload in self.workloads.iter_mut().filter(|other| other.server() == server) {
            workload.ping_all_idle(effects);
        }
    }

    /// Serves a workload's waiters, and opens the connections that it lacks.
    /// It follows every event that may have freed a slot or changed the queue.
    fn dispatch(
        &mut self,
        id: WorkloadId,
        incoming: Option<Incoming<C>>,
        effects: &mut Effects<C>,
    ) {
        let workload = &mut self.workloads[id.0];
        workload.serve(incoming, effects);
        debug_assert!(workload.is_consistent());
        match (workload.wanted(effects.now), &mut self.budget) {
            (0, _) => {}
            (wanted, None) => workload.start_opening(wanted, effects),
            (_, Some(budget)) if budget.is_due(workload, effects.now) => {
                budget.rebalance(&mut self.workloads, effects)
            }
            _ => {}
        }
    }

    /// Does what the passing of time calls for.
    pub fn tick(&mut self, effects: &mut Effects<C>) {
        let now = effects.now;
        let is_due = |last: &mut Option<Instant>, every| {
            let is_due = last.is_none_or(|at| now - at >= every);
            if is_due {
                *last = Some(now);
            }
            is_due
        };
        if is_due(&mut self.swept, SWEEP_EVERY) {
            self.workloads.iter_mut().for_each(|workload| workload.sweep(effects));
        }
        if is_due(&mut self.stats_aged, AGE_STATS_EVERY) {
            self.workloads.iter_mut().for_each(WorkloadState::age_stats);
        }
        run_guards(&mut self.workloads, now);
        if let Some(budget) = &mut self.budget {
            budget.rebalance(&mut self.workloads, effects);
        }
        for index in 0..self.workloads.len() {
            self.workloads[index].tick(effects);
            self.dispatch(WorkloadId(index), None, effects);
        }
    }

    /// Rejects every caller from now on, and closes each connection as it becomes idle.
    pub fn close(&mut self, effects: &mut Effects<C>) {
        self.closed = true;
        self.workloads.iter_mut().for_each(|workload| workload.close(effects));
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Whether no workload has a connection.
    pub fn is_drained(&self) -> bool {
        self.workloads.iter().all(|workload| workload.open() == 0)
    }

    /// Whether ticks may stop until an operation next asks for an action.
    pub fn is_quiet(&self) -> bool {
        self.workloads.iter().all(WorkloadState::is_quiet)
    }

    /// Whether callers are waiting for a connect or a ping, so that the next tick should come soon.
    pub fn awaits_connection(&self) -> bool {
        self.workloads.iter().any(WorkloadState::awaits_connection)
    }

    pub fn budget(&self) -> Option<usize> {
        self.budget.as_ref().map(Budget::total)
    }

    pub fn limits(&self, id: WorkloadId) -> &Limits {
        self.workloads[id.0].limits()
    }

    pub fn stats(&self, id: WorkloadId, now: Instant) -> WorkloadStats<C::ConnectError> {
        self.workloads[id.0].stats(now)
    }

    pub fn oldest_holders(&self, id: WorkloadId, now: Instant) -> Vec<Holder> {
        self.workloads[id.0].oldest_holders(now)
    }

    pub fn holder_with_pid(&self, id: WorkloadId, pid: i32, now: Instant) -> Option<Holder> {
        self.workloads[id.0].holder_with_pid(pid, now)
    }

    pub fn take_long_holders(&mut self, id: WorkloadId, now: Instant) -> Vec<Holder> {
        self.workloads[id.0].take_long_holders(now)
    }

    pub fn top_statements(&self, id: WorkloadId, now: Instant) -> Vec<StatementStats> {
        self.workloads[id.0].top_statements(now)
    }

    #[cfg(test)]
    pub(super) fn workloads(&self) -> &[WorkloadState<C>] {
        &self.workloads
    }
}
