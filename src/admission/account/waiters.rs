//! Callers who arrive, wait, and are granted a slot or refused one.

use std::{
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use super::{Account, Trust, holds::grant};
use crate::admission::{
    Arrival, BreakerState, Call, Fault, Grant, Outcome, Reason, Refusal, Step, Stock, Ticket,
    breaker::Pass, ticket::Mailbox,
};

pub(in crate::admission) struct Waiter<C: Stock> {
    call: Call,
    pass: Pass,
    mailbox: Arc<Mailbox<C>>,
}

impl<C: Stock> Account<C> {
    /// Grants a slot only if that takes no waiting.
    pub fn try_grant(&mut self, call: &Call, trust: Trust, step: &mut Step<C>) -> Option<Grant<C>> {
        let has_turn = self.queue.in_line() == 0
            && self.free() > 0
            && self.tenant_room(call).is_none_or(|(slots, _)| slots > 0);
        if !has_turn || self.breaker.as_mut().is_some_and(|breaker| !breaker.admits(step.now)) {
            return None;
        }
        let connection = self.take_idle(trust, step)?;
        if let Some(tenant) = &call.tenant {
            self.queue.enter(tenant);
        }
        let pass = self.pass(step.now);
        let grant = grant(&mut self.holds, call.clone(), pass, connection, step.now);
        self.tally.note_use(self.in_use(), self.limit(), step.now);
        Some(grant)
    }

    pub fn arrive(&mut self, call: Call, waker: &Waker, step: &mut Step<C>) -> Arrival<C> {
        if let Some(grant) = self.try_grant(&call, Trust::Recent, step) {
            return Arrival::Granted(grant);
        }
        let now = step.now;
        let reason = if self.closed {
            None
        } else if self.breaker.as_mut().is_some_and(|breaker| !breaker.admits(now)) {
            Some(Reason::BreakerOpen)
        } else if self.is_cut_off(now) {
            Some(Reason::Unreachable)
        } else if self.tenant_room(&call).is_some_and(|(_, places)| places == 0) {
            Some(Reason::TenantLimit)
        } else if self.queue_is_full(&call) {
            Some(match self.obstacle() {
                reason @ (Reason::Throttled | Reason::ConnectionLimit) => reason,
                _ => Reason::QueueFull,
            })
        } else {
            let (tenant, mailbox) = (call.tenant.clone(), Mailbox::new(waker));
            let waiter = Waiter { call, pass: self.pass(now), mailbox: mailbox.clone() };
            return Arrival::Queued(Ticket { key: self.queue.push(tenant, waiter), mailbox });
        };
        Arrival::Refused(self.refusal(reason, now))
    }

    /// Callers who only wait for a free slot's connection take no place in the queue.
    fn queue_is_full(&self, call: &Call) -> bool {
        let free = self.free();
        let has_slot = self.queue.in_line() < free
            && self.tenant_room(call).is_none_or(|(slots, _)| slots > 0);
        !has_slot
            && self.queue.waiting() - self.queue.in_line().min(free) >= self.limits.max_waiting
    }

    /// The slots that a capped tenant has not yet asked for, and the further calls it may make.
    fn tenant_room(&self, call: &Call) -> Option<(usize, usize)> {
        let cap = self.limits.tenant_max_size?;
        let (held, waiting) = self.queue.usage(call.tenant.as_ref()?);
        let unheld = cap.saturating_sub(held);
        // It is the workload's bound that refuses where there is no queue to share.
        let places = self.limits.tenant_max_waiting(cap);
        let coming = if places == 0 { unheld } else { unheld.min(self.free()) };
        Some((unheld.saturating_sub(waiting), (coming + places).saturating_sub(waiting)))
    }

    fn pass(&mut self, now: Instant) -> Pass {
        self.breaker.as_mut().map_or(Pass::default(), |breaker| breaker.pass(now))
    }

    /// Takes out a waiter who has no answer.
    pub fn give_up(&mut self, key: usize, now: Instant) {
        let waiter = self.queue.remove(key);
        let waited = now - waiter.call.arrived;
        // A call that starves never ends, yet it is the one that the guard is there for.
        if let Some(guard) = self.guard.as_mut().filter(|guard| waited > guard.target) {
            guard.record(waited);
        }
        self.tell_breaker(waiter.pass, Outcome::Unused, waited, now);
    }

    pub fn time_out(&mut self, key: usize, budgeted: bool, now: Instant) -> Refusal<C::Cause> {
        let reason = match self.obstacle() {
            _ if self.queue.is_in_backlog(key) => Reason::TenantLimit,
            Reason::TimedOut
                if budgeted && self.free() > self.opening + self.checking + self.closing =>
            {
                Reason::BudgetSpent
            }
            reason => reason,
        };
        self.give_up(key, now);
        Refusal { holders: self.oldest_holders(now), ..self.refusal(Some(reason), now) }
    }

    /// What keeps the first in line waiting.
    fn obstacle(&self) -> Reason {
        let fault = self.outage.as_ref().map(|outage| outage.fault);
        if self.in_use() >= self.limits.max_size {
            Reason::TimedOut
        } else if self.free() == 0 {
            Reason::Throttled
        } else if fault == Some(Fault::Limit) {
            Reason::ConnectionLimit
        } else if self.holds.is_empty()
            && (fault.is_some() || self.opening + self.checking + self.closing > 0)
        {
            Reason::Unreachable
        } else {
            Reason::TimedOut
        }
    }

    pub fn refusal(&mut self, reason: Option<Reason>, now: Instant) -> Refusal<C::Cause> {
        if let Some(reason) = reason {
            self.tally.rejections[reason as usize] += 1;
            self.tally.last_rejection = Some(now);
        }
        Refusal {
            reason,
            in_use: self.in_use(),
            max_size: self.limits.max_size,
            waiting: self.queue.waiting(),
            retry_after: self.breaker.as_ref().and_then(|breaker| breaker.retry_after(now)),
            cause: self.outage.as_ref().map(|outage| outage.cause.clone()),
            holders: Vec::new(),
        }
    }

    /// Answers every waiter who can be answered. `in_hand` is a connection that just came back.
    pub fn serve(&mut self, mut in_hand: Option<C>, step: &mut Step<C>) {
        let now = step.now;
        if self.breaker.as_ref().is_some_and(|breaker| breaker.state() == BreakerState::Open) {
            self.refuse_all(Some(Reason::BreakerOpen), step);
        }
        while self.queue.in_line() > 0 && self.free() > 0 {
            let trusted = in_hand.take_if(|connection| connection.vitals().is_trusted(now));
            let Some(connection) = trusted.or_else(|| self.take_idle(Trust::Recent, step)) else {
                break;
            };
            if let Some(Waiter { call, pass, mailbox }) = self.queue.pop() {
                mailbox.deliver(Ok(grant(&mut self.holds, call, pass, connection, now)), step);
            }
        }
        if let Some(connection) = in_hand {
            self.shelf.push(connection);
        }
        self.check_idle(self.queue.in_line().min(self.free()), step);
        if self.is_cut_off(now) {
            self.refuse_all(Some(Reason::Unreachable), step);
        }
        self.tally.note_use(self.in_use(), self.limit(), now);
    }

    pub fn refuse_all(&mut self, reason: Option<Reason>, step: &mut Step<C>) {
        if self.queue.waiting() == 0 {
            return;
        }
        for waiter in self.queue.clear() {
            waiter.mailbox.deliver(Err(Box::new(self.refusal(reason, step.now))), step);
            self.tell_breaker(waiter.pass, Outcome::Unused, Duration::ZERO, step.now);
        }
    }
}
