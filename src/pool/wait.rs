//! From a call to a slot with a ready connection, under one deadline.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Instant,
};

use tokio::{
    task::coop::consume_budget,
    time::{Sleep, sleep_until, timeout_at},
};

use super::{
    Caller, Pool, Rejection,
    slot::{Slot, State},
};
use crate::{
    admission::{Answer, Arrival, Call, Grant, Refusal, Ticket},
    postgres::{Cause, Connection, Work},
};

/// A place in the queue, given up if the caller leaves.
struct Place<'a> {
    pool: &'a Pool,
    /// `None` once it has been answered.
    ticket: Option<Ticket<Box<Connection>>>,
}

impl Place<'_> {
    fn poll(&mut self, timer: Pin<&mut Sleep>, cx: &mut Context) -> Poll<Answer<Box<Connection>>> {
        let ticket = self.ticket.as_ref().expect("an answered place is not polled");
        let answer = match ticket.claim(cx.waker()) {
            Poll::Ready(answer) => answer,
            Poll::Pending => {
                ready!(timer.poll(cx));
                let id = self.pool.workload().id;
                self.pool.core().step(|ledger, step| ledger.time_out(id, ticket, step))
            }
        };
        self.ticket = None;
        Poll::Ready(answer)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            let id = self.pool.workload().id;
            self.pool.core().step(|ledger, step| ledger.give_up(id, ticket, step));
        }
    }
}

impl Pool {
    pub(super) async fn slot(&self, caller: Option<Caller>) -> sqlx::Result<Slot> {
        // An answer at once never yields, so a caller's retry loop would starve the holders.
        consume_budget().await;
        let call = self.call(caller);
        let mut now = call.arrived;
        loop {
            let grant = self.wait(&call, now).await?;
            let mut slot = Slot::new(self, grant);
            if slot.connection().is_ready() || Box::pin(slot.make_ready(self, &call)).await? {
                slot.lend(call.arrived);
                return Ok(slot);
            }
            now = Instant::now();
        }
    }

    pub(super) fn try_slot(&self, caller: Caller) -> Option<Slot> {
        let (id, call) = (self.workload().id, self.call(Some(caller)));
        let grant =
            self.core().step_at(call.arrived, |ledger, step| ledger.try_grant(id, &call, step))?;
        let mut slot = Slot::new(self, grant);
        slot.connection().is_ready().then(|| {
            slot.lend(call.arrived);
            slot
        })
    }

    /// The grant must go into a [`Slot`] before the next `await`.
    pub(super) async fn wait(
        &self,
        call: &Call,
        now: Instant,
    ) -> sqlx::Result<Grant<Box<Connection>>> {
        let (core, id) = (self.core(), self.workload().id);
        let arrive = |cx: &mut Context| {
            Poll::Ready(core.step_at(now, |ledger, step| {
                (ledger.arrive(id, call.clone(), cx.waker(), step), ledger.acquire_timeout(id))
            }))
        };
        let (ticket, timeout) = match poll_fn(arrive).await {
            (Arrival::Granted(grant), _) => return Ok(grant),
            (Arrival::Refused(refusal), _) => return Err(self.reject(refusal, call, now)),
            (Arrival::Queued(ticket), timeout) => (ticket, timeout),
        };
        let mut place = Place { pool: self, ticket: Some(ticket) };
        let mut timer = pin!(sleep_until((call.arrived + timeout).into()));
        let answer = poll_fn(|cx| place.poll(timer.as_mut(), cx)).await;
        answer.map_err(|refusal| self.reject(*refusal, call, Instant::now()))
    }

    fn reject(&self, refusal: Refusal<Cause>, call: &Call, now: Instant) -> sqlx::Error {
        let Some(reason) = refusal.reason else { return sqlx::Error::PoolClosed };
        self.workload().metrics.rejected(reason);
        Rejection::new(self.workload().name.clone(), reason, now - call.arrived, refusal).into()
    }
}

impl Slot {
    /// Says whether the slot's connection can be lent. If not, the caller needs another.
    async fn make_ready(&mut self, pool: &Pool, call: &Call) -> sqlx::Result<bool> {
        let (core, id) = (pool.core(), pool.workload().id);
        let timeout = core.ledger().acquire_timeout(id);
        self.set(State::Busy(Work::Unknown));
        match timeout_at((call.arrived + timeout).into(), self.connection().make_ready()).await {
            Ok(ready) => {
                self.set(ready.map_or_else(State::Unfit, |()| State::Untouched));
                Ok(ready.is_ok())
            }
            Err(_) => {
                let now = Instant::now();
                let refusal = core.ledger().overran(id, now);
                Err(pool.reject(refusal, call, now))
            }
        }
    }
}
