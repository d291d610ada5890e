//! From a call to a slot with a ready connection, under one deadline.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::pending;
use tokio::{
    task::coop::consume_budget,
    time::{sleep_until, timeout_at},
};

use super::{
    Caller, Pool, Rejection,
    slot::{Slot, State},
};
use crate::{
    admission::{Arrival, Call, Grant, NUDGED_FROM, Refusal, Ticket, WorkloadId},
    core::Core,
    postgres::{Cause, Connection, Work},
};

/// A place in the queue, given up if the caller leaves.
struct Place<'a> {
    core: &'a Arc<Core>,
    id: WorkloadId,
    ticket: Option<Ticket<Box<Connection>>>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.core.step(|ledger, step| ledger.give_up(self.id, ticket, step));
        }
    }
}

impl Pool {
    pub(super) async fn slot(mut self, caller: Option<Caller>) -> sqlx::Result<Slot> {
        // An answer at once never yields, so a caller's retry loop would starve the holders.
        consume_budget().await;
        let call = self.call(caller);
        let mut now = call.arrived;
        loop {
            let grant = self.wait(&call, now).await?;
            let mut slot = Slot::new(self, grant);
            if slot.connection().is_ready() || Box::pin(slot.make_ready(&call)).await? {
                slot.lend(call.arrived);
                return Ok(slot);
            }
            (self, now) = (slot.held().pool.clone(), Instant::now());
        }
    }

    pub(super) fn try_slot(&self, caller: Caller) -> Option<Slot> {
        let (id, call) = (self.0.workload.id, self.call(Some(caller)));
        let grant =
            self.core().step_at(call.arrived, |ledger, step| ledger.try_grant(id, &call, step))?;
        let mut slot = Slot::new(self.clone(), grant);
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
        let (core, id) = (self.core(), self.0.workload.id);
        let arrive = |cx: &mut Context| {
            Poll::Ready(core.step_at(now, |ledger, step| {
                (ledger.arrive(id, call.clone(), cx.waker(), step), ledger.acquire_timeout(id))
            }))
        };
        let (mut place, timeout) = match poll_fn(arrive).await {
            (Arrival::Granted(grant), _) => return Ok(grant),
            (Arrival::Refused(refusal), _) => return Err(self.reject(refusal, call, now)),
            (Arrival::Queued(ticket), timeout) => {
                (Place { core, id, ticket: Some(ticket) }, timeout)
            }
        };
        // A second try has less than the whole timeout left.
        if timeout >= NUDGED_FROM && now == call.arrived {
            pending!();
        }
        let mut timer = None;
        let answer = poll_fn(|cx| {
            let ticket =
                place.ticket.as_ref().expect("a place has its ticket until it is answered");
            if let Poll::Ready(answer) = ticket.claim(cx.waker()) {
                return Poll::Ready(answer);
            }
            let timer =
                timer.get_or_insert_with(|| Box::pin(sleep_until((call.arrived + timeout).into())));
            timer
                .as_mut()
                .poll(cx)
                .map(|()| core.step(|ledger, step| ledger.time_out(id, ticket, step)))
        })
        .await;
        place.ticket = None;
        answer.map_err(|refusal| self.reject(*refusal, call, Instant::now()))
    }

    fn reject(&self, refusal: Refusal<Cause>, call: &Call, now: Instant) -> sqlx::Error {
        let Some(reason) = refusal.reason else { return sqlx::Error::PoolClosed };
        self.0.workload.metrics.rejected(reason);
        Rejection::new(self.0.workload.name.clone(), reason, now - call.arrived, refusal).into()
    }
}

impl Slot {
    /// Says whether the slot's connection can be lent. If not, the caller needs another.
    async fn make_ready(&mut self, call: &Call) -> sqlx::Result<bool> {
        let pool = self.held().pool.clone();
        let (core, id) = (pool.core(), pool.0.workload.id);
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
