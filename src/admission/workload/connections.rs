//! Which connections to open, ping and close.

use std::time::{Duration, Instant};

use super::{AttemptRecord, WorkloadState};
use crate::admission::{
    backoff::{ConnectBackoff, ConnectErrorKind},
    effects::{Action, Attempt, Closing, Effects, PingResult},
    limits::Limits,
    reason::Reason,
    types::{CloseReason, ConnectionState, Pooled},
};

/// A workload on a read-only server stops looking for a writable one after this long without a call.
const FAILOVER_WATCHED_FOR: Duration = Duration::from_secs(60);

impl<C: Pooled> WorkloadState<C> {
    /// Takes a working connection that is not yet counted as idle or in use, and closes it unless it is still wanted.
    pub(super) fn keep_or_close(
        &mut self,
        mut connection: C,
        effects: &mut Effects<C>,
    ) -> Option<C> {
        let state = connection.state();
        let reason = if self.closed {
            CloseReason::Shutdown
        } else if state.generation < self.settings.generation
            || self.kept() >= self.limits().max_size
        {
            CloseReason::Reconfigured
        } else if state.is_expired(effects.now) {
            CloseReason::Lifetime
        } else if self.failover.is_stale(state) {
            CloseReason::ReadOnly
        } else if self.failover.is_replacement_due(effects.now) {
            self.failover.replaced(effects.now);
            CloseReason::ReadOnly
        } else if self.pending_evictions > 0 {
            self.pending_evictions -= 1;
            CloseReason::Budget
        } else {
            return Some(connection);
        };
        self.start_closing(connection, reason, false, effects);
        None
    }

    /// The most recently used idle connection, unless it needs a ping first.
    pub(super) fn take_idle(&mut self, skip_ping: bool, effects: &mut Effects<C>) -> Option<C> {
        while let Some(mut connection) = self.idle.pop() {
            let state = connection.state();
            if state.is_expired(effects.now) {
                self.start_closing(connection, CloseReason::Lifetime, false, effects);
            } else if skip_ping || !state.needs_ping(self.limits().ping_after, effects.now) {
                return Some(connection);
            } else {
                self.idle.push(connection);
                break;
            }
        }
        None
    }

    /// The waiters that could have a slot now, and for which no connection is on its way.
    pub fn needed(&self) -> usize {
        self.servable().saturating_sub(self.attempts.len() - self.slow_attempts)
    }

    /// How many connects it would start now, if the budget allowed.
    pub fn wanted(&self, now: Instant) -> usize {
        let limits = self.limits();
        let room = limits.max_size.saturating_sub(self.open());
        if room == 0 || self.closed {
            return 0;
        }
        let needed = self.needed();
        let to_keep_warm = limits.min_size.saturating_sub(self.kept());
        let wanted = needed.max(to_keep_warm).max(usize::from(self.wants_replacement));
        let Some(backoff) = &self.backoff else { return wanted.min(room) };
        if now < backoff.retry_at((needed > 0).then_some(limits.acquire_timeout)) {
            0
        } else if needed == 0 {
            // Also with no caller, so that health recovers without traffic.
            let is_connecting = self.attempts.iter().any(|(_, attempt)| !attempt.is_ping);
            usize::from(!is_connecting && (wanted > 0 || self.lacks_connections(now)))
        } else if backoff.kind() == ConnectErrorKind::Transient {
            needed.min(room)
        } else {
            // The server is up, and pays for each connect that it turns away.
            usize::from(self.attempts.len() == self.slow_attempts)
        }
    }

    pub fn start_opening(&mut self, count: usize, effects: &mut Effects<C>) {
        for _ in 0..count {
            self.wants_replacement = false;
            self.connects_since_success = self.connects_since_success.wrapping_add(1);
            // 1, 2, 1, 4, 1, 2, 1, 8 times `acquire_timeout`: a lost connect is replaced as soon as
            // on a `PgPool`, and a server that takes longer than that is still reached.
            let factor = 1 << self.connects_since_success.trailing_zeros().min(8);
            let attempt = self.start_attempt(false, factor, effects.now);
            effects.actions.push(Action::Open(attempt));
        }
    }

    /// Ends a connect. Gives the new connection if it can go to a caller.
    pub fn opened(
        &mut self,
        attempt: Attempt,
        mut connection: C,
        effects: &mut Effects<C>,
    ) -> Option<C> {
        self.end_attempt(attempt);
        let state = connection.state();
        if state.generation == self.settings.generation {
            (self.backoff, self.server_lost, self.connects_since_success) = (None, false, 0);
            self.server = Some(state.server);
            if self.failover.opened(state, effects.now) {
                self.close_idle(usize::MAX, CloseReason::ReadOnly, effects, |_| true);
            }
        }
        self.keep_or_close(connection, effects)
    }

    /// Ends a connect that was made with the settings of `generation`. `random` is in `0.0..1.0`.
    pub fn connect_failed(
        &mut self,
        attempt: Attempt,
        generation: u64,
        error: (ConnectErrorKind, C::ConnectError),
        random: f64,
        effects: &mut Effects<C>,
    ) {
        let started = self.attempts[attempt.key].started;
        self.end_attempt(attempt);
        if generation != self.settings.generation {
            return;
        }
        let kind = error.0;
        self.backoff =
            Some(ConnectBackoff::after(self.backoff.take(), error, started, effects.now, random));
        if kind == ConnectErrorKind::Denied && self.is_unreachable(effects.now) {
            self.reject_all(Some(Reason::Unreachable), effects);
        }
    }

    /// The monitor cannot connect. The workload's own pings and connects will tell more.
    pub fn server_lost(
        &mut self,
        error: (ConnectErrorKind, C::ConnectError),
        effects: &mut Effects<C>,
    ) {
        self.server_lost = error.0 == ConnectErrorKind::Transient;
        // The server may refuse only the monitor's login, so that only makes the workload try for itself.
        let failures = if self.server_lost { 2 } else { 1 };
        self.backoff.get_or_insert_with(|| ConnectBackoff::new(error, failures, effects.now));
        self.ping_all_idle(effects);
    }

    /// The monitor has a new connection: the server is back, or may have restarted.
    pub fn server_found(&mut self, effects: &mut Effects<C>) {
        if std::mem::take(&mut self.server_lost) {
            self.backoff.take_if(|backoff| backoff.kind() == ConnectErrorKind::Transient);
        }
        self.ping_all_idle(effects);
    }

    /// Pings idle connections until one is under way for each waiter that could have a slot.
    pub(super) fn ping_for_waiters(&mut self, effects: &mut Effects<C>) {
        if self.idle.len() == 0 || self.queue.in_line() == 0 {
            return;
        }
        for _ in self.timely_pings()..self.servable() {
            let Some(connection) = self.idle.pop() else { break };
            self.start_ping(connection, effects);
        }
    }

    pub fn ping_all_idle(&mut self, effects: &mut Effects<C>) {
        self.last_clean = None;
        self.ping_idle(effects, |_| true);
    }

    fn ping_idle(&mut self, effects: &mut Effects<C>, matches: impl Fn(&ConnectionState) -> bool) {
        for connection in self.idle.extract(usize::MAX, matches) {
            self.start_ping(connection, effects);
        }
    }

    fn start_ping(&mut self, connection: C, effects: &mut Effects<C>) {
        let attempt = self.start_attempt(true, 1, effects.now);
        effects.actions.push(Action::Ping(attempt, connection));
    }

    pub(super) fn timely_pings(&self) -> usize {
        self.attempts.iter().filter(|(_, attempt)| attempt.is_ping && !attempt.is_slow).count()
    }

    /// Ends a ping. Gives the connection back if it can go to a caller.
    pub fn pinged(
        &mut self,
        attempt: Attempt,
        mut connection: C,
        result: PingResult,
        effects: &mut Effects<C>,
    ) -> Option<C> {
        self.end_attempt(attempt);
        if result != PingResult::Answered {
            self.start_closing(connection, CloseReason::Broken, false, effects);
            return None;
        }
        let state = connection.state();
        (state.answered, state.may_hold_large_buffer) = (effects.now, false);
        self.keep_or_close(connection, effects)
    }

    fn start_attempt(&mut self, is_ping: bool, timeouts: u32, now: Instant) -> Attempt {
        let key = self.attempts.insert(AttemptRecord { is_ping, started: now, is_slow: false });
        let timeout = self.limits().acquire_timeout;
        let time_allowed = (timeout * timeouts).min(timeout.max(Duration::from_secs(30)));
        Attempt { workload: self.id, key, time_allowed }
    }

    /// Stops counting on the connects and pings that are taking long, so that others may be started
    /// beside them. The tick does this, since their own runtime may be blocked.
    pub(super) fn find_slow_attempts(&mut self, effects: &mut Effects<C>) {
        let (Limits { acquire_timeout, ping_after, .. }, now) = (self.settings.limits, effects.now);
        let slow_ping = (acquire_timeout / 4).min(Duration::from_millis(500));
        let mut has_slow_ping = false;
        for (_, attempt) in self.attempts.iter_mut().filter(|(_, attempt)| !attempt.is_slow) {
            attempt.is_slow = now - attempt.started
                >= if attempt.is_ping { slow_ping } else { acquire_timeout / 2 };
            self.slow_attempts += usize::from(attempt.is_slow);
            has_slow_ping |= attempt.is_slow && attempt.is_ping;
        }
        if has_slow_ping {
            // If a firewall has dropped them all, finding out one by one would take too long.
            self.ping_idle(effects, |state| state.needs_ping(ping_after, now));
        }
    }

    /// Whether to give up a slow connect or ping. As on a `PgPool`, one is given up for each caller
    /// that has left without a slot, but only if another caller needs its place.
    pub fn should_give_up_attempt(&mut self) -> bool {
        let has_room = self.budget_ceiling.is_none() && self.open() < self.limits().max_size;
        // A closing connection's place is about to be free.
        let is_needed = !has_room && self.needed() > self.closing - self.closing_in_use;
        let give_up = is_needed && self.failed_waits > 0;
        self.failed_waits -= usize::from(give_up);
        give_up
    }

    pub fn end_attempt(&mut self, attempt: Attempt) {
        self.slow_attempts -= usize::from(self.attempts.remove(attempt.key).is_slow);
        self.failed_waits = self.failed_waits.min(self.attempts.len());
    }

    pub(super) fn start_closing(
        &mut self,
        connection: C,
        reason: CloseReason,
        was_in_use: bool,
        effects: &mut Effects<C>,
    ) {
        let keeps_slot = was_in_use && matches!(reason, CloseReason::Broken | CloseReason::Dirty);
        self.closing += 1;
        self.closing_in_use += usize::from(keeps_slot);
        let closing = Closing { workload: self.id, reason, keeps_slot };
        effects.actions.push(Action::Close(closing, connection));
    }

    /// Closes up to `most` matching idle connections, and says how many.
    pub fn close_idle(
        &mut self,
        most: usize,
        reason: CloseReason,
        effects: &mut Effects<C>,
        matches: impl Fn(&ConnectionState) -> bool,
    ) -> usize {
        let taken = self.idle.extract(most, matches);
        let count = taken.len();
        taken
            .into_iter()
            .for_each(|connection| self.start_closing(connection, reason, false, effects));
        count
    }

    /// Ends a close.
    pub fn closed(&mut self, closing: Closing, now: Instant) {
        self.closing -= 1;
        self.closing_in_use -= usize::from(closing.keeps_slot);
        self.wants_replacement |= closing.reason == CloseReason::ReadOnly
            && self.failover.is_read_only()
            && self.last_clean.is_some_and(|at| now - at < FAILOVER_WATCHED_FOR);
    }

    pub fn pending_evictions(&self) -> usize {
        self.pending_evictions
    }

    /// Closes an idle connection for the budget, or else the next one that comes back.
    pub fn evict(&mut self, effects: &mut Effects<C>) {
        if self.close_idle(1, CloseReason::Budget, effects, |_| true) == 0 {
            self.pending_evictions += 1;
        }
    }

    pub fn cancel_evictions(&mut self) {
        self.pending_evictions = 0;
    }

    /// Closes the idle connections that are too old, and forgets faults that no longer matter.
    pub fn sweep(&mut self, effects: &mut Effects<C>) {
        let now = effects.now;
        self.close_idle(usize::MAX, CloseReason::Lifetime, effects, |state| state.is_expired(now));
        let spare = self.kept().saturating_sub(self.limits().min_size);
        self.close_idle(spare, CloseReason::Idle, effects, |state| {
            state.idle_timeout.is_some_and(|timeout| now - state.idle_since >= timeout)
        });
        self.ping_idle(effects, |state| {
            state.may_hold_large_buffer && now - state.answered >= Duration::from_millis(500)
        });

        if self.failover.is_replacement_due(now)
            && self.close_idle(1, CloseReason::ReadOnly, effects, |_| true) > 0
        {
            self.failover.replaced(now);
        }
        if self.open() == 0 && (self.closed || !self.wants_replacement) {
            self.failover.forget();
        }
        if self.attempts.is_empty() && !self.server_lost && !self.lacks_connections(now) {
            self.backoff.take_if(|backoff| backoff.is_stale(now));
        }
    }
}
