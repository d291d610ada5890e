//! From a call to a slot with a ready connection, under one deadline.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Instant};

use tokio::{
    task::coop::consume_budget,
    time::{sleep_until, timeout_at},
};

use super::{
    Caller, Pool, Rejection,
    slot::{Slot, State},
};
use crate::{
    admission::{Arrival, Call, Refusal, Ticket, WorkloadId},
    core::Core,
    postgres::{Cause, Work},
};

/// A place in the queue, given up if the caller leaves.
struct Place<'a> {
    core: &'a Arc<Core>,
    id: WorkloadId,
    ticket: Option<Ticket>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.core.step(|ledger, step| ledger.give_up(self.id, ticket, step));
        }
    }
}

impl Pool {
    pub(super) async fn slot(&self, call: &Call) -> sqlx::Result<Slot> {
        // An answer at once never yields, so a caller's retry loop would starve the holders.
        consume_budget().await;
        let mut now = call.arrived;
        loop {
            let mut slot = self.wait(call, now).await?;
            if slot.connection().is_ready() || Box::pin(self.make_ready(&mut slot, call)).await? {
                slot.lend(call.arrived);
                return Ok(slot);
            }
            now = Instant::now();
        }
    }

    pub(super) fn try_slot(&self, caller: Caller) -> Option<Slot> {
        let (core, workload, call) =
            (&self.0.owner.core, &self.0.workload, self.call(Some(caller)));
        let grant =
            core.step_at(call.arrived, |ledger, step| ledger.try_grant(workload.id, &call, step))?;
        let mut slot = Slot::new(core, workload, grant);
        slot.connection().is_ready().then(|| {
            slot.lend(call.arrived);
            slot
        })
    }

    pub(super) async fn wait(&self, call: &Call, now: Instant) -> sqlx::Result<Slot> {
        let (core, id) = (&self.0.owner.core, self.0.workload.id);
        let mut place = Place { core, id, ticket: None };
        let mut deadline = pin!(None);
        let answer = poll_fn(|cx| {
            let ticket = match place.ticket {
                Some(ticket) => {
                    if let Poll::Ready(answer) = core.ledger().claim(id, ticket, cx.waker()) {
                        return Poll::Ready(answer.map_err(|refusal| *refusal));
                    }
                    ticket
                }
                None => match core.step_at(now, |ledger, step| {
                    (ledger.arrive(id, call.clone(), cx.waker(), step), ledger.acquire_timeout(id))
                }) {
                    (Arrival::Granted(grant), _) => return Poll::Ready(Ok(grant)),
                    (Arrival::Refused(refusal), _) => return Poll::Ready(Err(refusal)),
                    (Arrival::Queued(ticket), timeout) => {
                        place.ticket = Some(ticket);
                        deadline.set(Some(sleep_until((call.arrived + timeout).into())));
                        ticket
                    }
                },
            };
            let due =
                deadline.as_mut().as_pin_mut().map_or(Poll::Pending, |deadline| deadline.poll(cx));
            due.map(|()| {
                core.step(|ledger, step| ledger.time_out(id, ticket, step))
                    .map_err(|refusal| *refusal)
            })
        })
        .await;
        let waited_until =
            if place.ticket.take().is_some() && answer.is_err() { Instant::now() } else { now };
        match answer {
            Ok(grant) => Ok(Slot::new(core, &self.0.workload, grant)),
            Err(refusal) => Err(self.reject(refusal, call, waited_until)),
        }
    }

    /// Says whether the slot's connection can be lent. If not, the caller needs another.
    async fn make_ready(&self, slot: &mut Slot, call: &Call) -> sqlx::Result<bool> {
        let (core, id) = (&self.0.owner.core, self.0.workload.id);
        let timeout = core.ledger().acquire_timeout(id);
        slot.set(State::Busy(Work::Unknown));
        match timeout_at((call.arrived + timeout).into(), slot.connection().make_ready()).await {
            Ok(ready) => {
                slot.set(ready.map_or_else(State::Unfit, |()| State::Untouched));
                Ok(ready.is_ok())
            }
            Err(_) => {
                let now = Instant::now();
                let refusal = core.ledger().overran(id, now);
                Err(self.reject(refusal, call, now))
            }
        }
    }

    fn reject(&self, refusal: Refusal<Cause>, call: &Call, now: Instant) -> sqlx::Error {
        let Some(reason) = refusal.reason else { return sqlx::Error::PoolClosed };
        self.0.workload.metrics.rejected(reason);
        Rejection::new(self.0.workload.name.clone(), reason, now - call.arrived, refusal).into()
    }
}
