//! Callers who arrive, wait, and are granted a slot or rejected.

use std::{
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use super::WorkloadState;
use crate::admission::{
    backoff::ConnectErrorKind,
    breaker::{BreakerState, Pass},
    effects::Effects,
    queue::Caller,
    reason::Reason,
    slow_lane::{Capacity, SlowLane},
    statements::StatementId,
    types::{Incoming, Outcome, Permit, Pooled, RejectionDetails, Request},
    wait::{Arrival, WaitCell, WaitHandle},
};

impl<C: Pooled> WorkloadState<C> {
    /// Grants a slot at once, queues the caller, or rejects it.
    pub fn arrive(
        &mut self,
        request: Request,
        waker: &Waker,
        effects: &mut Effects<C>,
    ) -> Arrival<C> {
        let now = effects.now;
        self.counters.arrivals += 1;
        let statement = self.statements.find_or_add(request.statement);
        if let Some(permit) = self.grant_at_once(request, statement, false, effects) {
            return Arrival::Answered(Ok(permit));
        }
        let reason = self.reason_not_to_queue(request, statement, now);
        if self.closed || reason.is_some() {
            let reason = reason.filter(|_| !self.closed);
            return Arrival::Answered(Err(self.deny(reason, now)));
        }
        let cell = WaitCell::new(waker);
        let caller = self.caller(request, statement, now);
        self.statements[statement].waiting += 1;
        let key = self.queue.push(caller, cell.clone());
        Arrival::Queued(WaitHandle { key, cell })
    }

    /// Backs `try_acquire`, so it skips the idle ping.
    pub fn try_grant(&mut self, request: Request, effects: &mut Effects<C>) -> Option<Permit<C>> {
        let statement = self.statements.find_or_add(request.statement);
        let permit = self.grant_at_once(request, statement, true, effects)?;
        self.counters.arrivals += 1;
        Some(permit)
    }

    #[inline]
    fn grant_at_once(
        &mut self,
        request: Request,
        statement: StatementId,
        skip_ping: bool,
        effects: &mut Effects<C>,
    ) -> Option<Permit<C>> {
        let now = effects.now;
        if self.idle.len() == 0
            || self.servable() > 0
            || !self.has_slot_for(request, statement)
            || self.breaker.as_mut().is_some_and(|breaker| !breaker.admits(now))
        {
            return None;
        }
        let connection = self.take_idle(skip_ping, effects)?;
        let caller = self.caller(request, statement, now);
        let permit = self.grant(caller, connection, now);
        self.counters.note_use(self.in_use(), self.limit(), now);
        Some(permit)
    }

    /// Whether a slot is left for this request once the waiters ahead of it have theirs.
    fn has_slot_for(&self, request: Request, statement: StatementId) -> bool {
        self.servable() < self.free()
            && (!self.slow_lane.is_on()
                || self.room(statement) > self.statements[statement].waiting)
            && self.tenant_room(request).is_none_or(|(slots, _)| slots > 0)
    }

    fn reason_not_to_queue(
        &mut self,
        request: Request,
        statement: StatementId,
        now: Instant,
    ) -> Option<Reason> {
        if self.breaker.as_mut().is_some_and(|breaker| !breaker.admits(now)) {
            return Some(Reason::BreakerOpen);
        }
        if self.fails_fast(now) {
            return Some(Reason::Unreachable);
        }
        if self.tenant_room(request).is_some_and(|(_, places)| places == 0) {
            return Some(Reason::TenantLimit);
        }
        // Callers who only wait for a free slot's connection take no place in the queue.
        let limits = self.limits();
        let mut places = limits.max_waiting;
        if self.slow_lane.is_on() {
            let record = &self.statements[statement];
            if record.history.is_slow()
                && self.slow_waiting()
                    >= limits.places_for(limits.slow_slots()) + self.room(statement)
            {
                return Some(Reason::SlowLane);
            }
            if !SlowLane::may_fill_queue(&record.history, record.waiting, places) {
                places -= places / 10;
            }
        }
        let is_full = self.waiting() >= places
            && self.waiting() - self.servable() >= places
            && !self.has_slot_for(request, statement);
        is_full.then(|| match self.wait_reason(statement, now) {
            reason @ (Reason::Throttled | Reason::ConnectionLimit | Reason::Unreachable) => reason,
            _ => Reason::QueueFull,
        })
    }

    /// Whether an outage has lasted for `fail_fast_after`.
    fn fails_fast(&self, now: Instant) -> bool {
        let Some(backoff) = &self.backoff else { return false };
        self.limits().fail_fast_after.is_some_and(|after| now - backoff.began() >= after)
            && self.is_unreachable(now)
    }

    /// For a capped tenant: the slots that it has not yet asked for, and the calls it may still make.
    fn tenant_room(&self, request: Request) -> Option<(usize, usize)> {
        let cap = self.limits().tenant_max_size?;
        let (held, waiting) = self.queue.usage(request.tenant?);
        let unheld = cap.saturating_sub(held);
        let places = self.limits().places_for(cap);
        // With no queue to share, a full workload rejects as `QueueFull`, not as `TenantLimit`.
        let grantable = if places == 0 { unheld } else { unheld.min(self.free()) };
        Some((unheld.saturating_sub(waiting), (grantable + places).saturating_sub(waiting)))
    }

    /// How many more slots the slow lane allows this statement.
    fn room(&self, statement: StatementId) -> usize {
        let limit = self.limit().min(self.budget_ceiling.unwrap_or(usize::MAX));
        let capacity = Capacity {
            size: limit.saturating_sub(self.carved),
            free: limit.saturating_sub(self.in_use()),
        };
        self.slow_lane.room(&self.statements[statement].history, capacity)
    }

    /// How many waiters could have a slot now, if there were connections for them. With the slow
    /// lane this may be too high, but it is 0 only if none could.
    #[inline]
    pub(super) fn servable(&self) -> usize {
        let most = self.queue.in_line().min(self.free());
        if most == 0 || !self.slow_lane.is_on() {
            return most;
        }
        let room = |(first, length)| self.room(self.queue.get(first).statement).min(length);
        self.queue.lines().map(room).sum::<usize>().min(most)
    }

    /// The waiter whose turn it is, if it may have a slot now.
    #[inline]
    fn next_waiter(&self) -> Option<usize> {
        if self.free() == 0 {
            None
        } else if self.slow_lane.is_on() {
            self.first_waiter(|statement| self.room(statement) > 0)
        } else {
            self.queue.first()
        }
    }

    pub(super) fn first_waiter(&self, matches: impl Fn(StatementId) -> bool) -> Option<usize> {
        let firsts = self.queue.lines().map(|(first, _)| first);
        firsts
            .filter(|&key| matches(self.queue.get(key).statement))
            .min_by_key(|&key| self.queue.turn(key))
    }

    pub(super) fn slow_waiting(&self) -> usize {
        let is_slow = |first| self.statements[self.queue.get(first).statement].history.is_slow();
        self.queue.lines().filter(|&(first, _)| is_slow(first)).map(|(_, length)| length).sum()
    }

    /// Lets in a request that the breaker admits.
    fn caller(&mut self, request: Request, statement: StatementId, now: Instant) -> Caller {
        let pass = self.breaker.as_mut().map_or(Pass::default(), |breaker| breaker.pass(now));
        Caller { tenant: request.tenant.cloned(), statement, joined: now, pass }
    }

    /// Answers every waiter that can be answered.
    pub fn serve(&mut self, incoming: Option<Incoming<C>>, effects: &mut Effects<C>) {
        let is_verified = matches!(incoming, Some(Incoming::Verified(_)));
        let mut incoming = incoming.map(|(Incoming::Returned(it) | Incoming::Verified(it))| it);
        let now = effects.now;
        if self.waiting() > 0 {
            self.reject_by_policy(incoming.is_some(), effects);
        }
        while incoming.is_some() || self.idle.len() > 0 {
            let Some(key) = self.next_waiter() else { break };
            let ping_after = self.limits().ping_after;
            let ready =
                incoming.take_if(|it| is_verified || !it.state().needs_ping(ping_after, now));
            let Some(connection) = ready.or_else(|| self.take_idle(false, effects)) else { break };
            let (caller, cell) = self.queue.take(key);
            self.statements[caller.statement].waiting -= 1;
            cell.answer(Ok(self.grant(caller, connection, now)), effects);
        }
        if let Some(connection) = incoming {
            self.idle.push(connection);
        }
        self.ping_for_waiters(effects);
        self.counters.note_use(self.in_use(), self.limit(), now);
    }

    /// Rejects the waiters that a policy gives up on. `has_connection` says that a working connection
    /// has just come back, which is not yet counted but shows that this is no outage.
    fn reject_by_policy(&mut self, has_connection: bool, effects: &mut Effects<C>) {
        if self.breaker.as_ref().is_some_and(|breaker| breaker.state() == BreakerState::Open) {
            self.reject_all(Some(Reason::BreakerOpen), effects);
        }
        if !has_connection && self.fails_fast(effects.now) {
            self.reject_all(Some(Reason::Unreachable), effects);
        }
        if self.standing_queue.is_some() {
            self.shed(effects);
        }
    }

    /// Rejects the old waiters of a standing queue. Slow statements are meant to wait, and callers
    /// who wait for a connect do not count as a standing queue.
    fn shed(&mut self, effects: &mut Effects<C>) {
        let now = effects.now;
        let is_connecting =
            self.slots.is_empty() && (self.backoff.is_some() || !self.attempts.is_empty());
        loop {
            let first =
                self.first_waiter(|statement| !self.statements[statement].history.is_slow());
            let first = first.filter(|_| !is_connecting);
            let wait = first.map_or(Duration::ZERO, |key| now - self.queue.get(key).joined);
            let reject = self.standing_queue.as_mut().is_some_and(|it| it.should_reject(wait, now));
            match first {
                Some(key) if reject => self.reject(key, Some(Reason::StandingQueue), effects),
                _ => break,
            }
        }
    }

    /// What keeps this statement's waiters from getting a slot.
    pub(super) fn wait_reason(&self, statement: StatementId, now: Instant) -> Reason {
        let kind = self.backoff.as_ref().map(|backoff| backoff.kind());
        let is_held_back = || {
            let is_slow = self.statements[statement].history.is_in_lane();
            self.slow_lane.is_on() && is_slow && self.room(statement) == 0
        };
        if self.is_unreachable(now) {
            Reason::Unreachable
        } else if is_held_back() {
            Reason::SlowLane
        } else if self.in_use() >= self.limits().max_size {
            Reason::TimedOut
        } else if self.free() == 0 {
            Reason::Throttled
        } else if kind == Some(ConnectErrorKind::Limit) {
            Reason::ConnectionLimit
        } else if kind.is_some() && self.slots.is_empty() {
            Reason::Unreachable
        } else if self.budget_ceiling.is_some() && self.is_waiting_for_budget() {
            Reason::BudgetSpent
        } else {
            Reason::TimedOut
        }
    }

    fn is_waiting_for_budget(&self) -> bool {
        let on_their_way = self.attempts.len() + self.closing;
        let is_at_ceiling = self.budget_ceiling.is_some_and(|most| self.in_use() >= most);
        is_at_ceiling || (self.backoff.is_none() && self.servable() > on_their_way)
    }

    /// Rejects a waiter whose `acquire_timeout` has passed.
    pub fn time_out(&mut self, key: usize, now: Instant) -> Box<RejectionDetails<C::ConnectError>> {
        let reason = match self.queue.is_in_backlog(key) {
            true => Reason::TenantLimit,
            false => self.wait_reason(self.queue.get(key).statement, now),
        };
        self.remove_waiter(key, now);
        self.deny_after_wait(Some(reason), now)
    }

    /// Takes out a waiter that gets no slot, and gives the cell for its answer.
    pub fn remove_waiter(&mut self, key: usize, now: Instant) -> Arc<WaitCell<C>> {
        let was_in_line = !self.queue.is_in_backlog(key);
        let (waiter, cell) = self.queue.remove(key, now);
        let statement = &mut self.statements[waiter.statement];
        statement.waiting -= 1;
        self.failed_waits = (self.failed_waits + 1).min(self.attempts.len());
        let waited = now - waiter.joined;
        // A call that starves never ends, yet it is the one that the guard is there for.
        let is_starved = was_in_line
            && !statement.history.is_in_lane()
            && self.settings.limits.latency_target.is_some_and(|target| waited > target);
        if let Some(guard) = self.guard.as_mut().filter(|_| is_starved) {
            guard.record(waited);
        }
        if let Some(breaker) = &mut self.breaker {
            breaker.record(waiter.pass, Outcome::NotLent, waited, now);
        }
        cell
    }

    fn reject(&mut self, key: usize, reason: Option<Reason>, effects: &mut Effects<C>) {
        let cell = self.remove_waiter(key, effects.now);
        cell.answer(Err(self.deny_after_wait(reason, effects.now)), effects);
    }

    /// Like [`deny`](Self::deny), and also names the holders.
    fn deny_after_wait(
        &mut self,
        reason: Option<Reason>,
        now: Instant,
    ) -> Box<RejectionDetails<C::ConnectError>> {
        let mut details = self.deny(reason, now);
        details.holders = Some(self.cached_holders(now));
        details
    }

    pub(super) fn reject_all(&mut self, reason: Option<Reason>, effects: &mut Effects<C>) {
        for key in self.queue.keys() {
            self.reject(key, reason, effects);
        }
    }

    /// Counts a rejection, and describes it. `None` means that the bulkhead is closed.
    pub fn deny(
        &mut self,
        reason: Option<Reason>,
        now: Instant,
    ) -> Box<RejectionDetails<C::ConnectError>> {
        if let Some(reason) = reason {
            self.counters.rejections[reason as usize] += 1;
            self.counters.last_rejection = Some(now);
        }
        Box::new(RejectionDetails {
            reason,
            in_use: self.in_use(),
            max_size: self.limits().max_size,
            waiting: self.waiting(),
            connecting: !self.attempts.is_empty(),
            retry_after: self.breaker.as_ref().and_then(|breaker| breaker.retry_after(now)),
            connect_error: self.backoff.as_ref().map(|backoff| backoff.error().clone()),
            holders: None,
        })
    }
}
