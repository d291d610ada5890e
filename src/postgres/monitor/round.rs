//! A round of the monitor: it asks about the backends that are due, reads the lock queues, and sends
//! signals. That takes at most four queries, however many backends it covers.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Monitor, TICK,
    watched::{PlannedSignal, Question, Watched},
};
use crate::postgres::{
    control::{BackendStatus, Control, Signal},
    locks::LockQueues,
    sql,
};

/// A wait for a lock is named once two readings have shown it.
const LOCK_WAIT_NAMED_AFTER: Duration = Duration::from_millis(250);

/// What a round will ask.
pub(super) struct Round {
    questions: Vec<Question>,
    reads_locks: bool,
    /// When something is next due.
    pub next: Instant,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.questions.is_empty() && !self.reads_locks
    }
}

/// Plans and runs one monitor's rounds, and keeps the lock queues from one to the next.
pub(super) struct Rounds<'a> {
    monitor: &'a Monitor,
    locks: LockQueues,
    locks_read: Instant,
}

impl<'a> Rounds<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, locks: LockQueues::default(), locks_read: Instant::now() }
    }

    /// Picks the backends that are due to be asked about.
    pub fn plan(&mut self, control: &Control, now: Instant) -> Round {
        let state = &mut *self.monitor.state.lock();
        let intervals =
            state.backends.iter().filter_map(|watched| watched.lock_check_interval(now));
        let lock_interval = intervals.min().filter(|_| control.privileges.see);
        if lock_interval.is_none() {
            self.locks = LockQueues::default();
            state.lock_waits.clear();
        }
        let reads_locks = lock_interval.is_some_and(|interval| now - self.locks_read >= interval);
        let mut round = Round { questions: Vec::new(), reads_locks, next: now + TICK };
        for watched in &mut state.backends {
            let may_yield = reads_locks
                && watched.backend.rules.yield_after.is_some()
                && watched.lock_check_interval(now).is_some();
            if may_yield || watched.next_question().is_some_and(|due| due <= now) {
                round.questions.push(watched.ask(now));
            }
            round.next = round.next.min(watched.next_question().unwrap_or(round.next));
        }
        round
    }

    /// Asks the server, and sends the signals that its answers call for.
    pub async fn ask(&mut self, control: &mut Control, round: &Round) -> sqlx::Result<()> {
        let (asked, questions) = (Instant::now(), &round.questions);
        let backends: Vec<_> =
            questions.iter().map(|question| &question.backend.identity).collect();
        let with_locks = questions.iter().any(|question| question.pending_cancel.is_some());
        let statuses = control.status(&backends, with_locks).await?;
        // After the statuses, so that a transaction that is still the same when it is signalled is
        // the one that held the lock.
        if round.reads_locks {
            self.locks_read = asked;
            self.locks.update(control.lock_requests().await?, Instant::now());
        }
        let planned = self.decide(round, &statuses, asked);
        for signal in [Signal::Cancel, Signal::Terminate] {
            let of_this_kind = questions.iter().zip(&statuses).zip(&planned).filter_map(
                |((question, status), plan)| {
                    Some((question, status, plan.as_ref().filter(|plan| plan.signal == signal)?))
                },
            );
            if control.may_send(signal) {
                self.send(control, signal, of_this_kind.collect()).await?;
            } else if signal == Signal::Terminate {
                // Such a backend would stay until the server's keepalive ends it, hours later.
                of_this_kind.for_each(|(question, ..)| question.backend.stop_waiting_for_exit());
            }
        }
        Ok(())
    }

    /// Hands each answer to its backend, and gives the signal to send to each, if any.
    fn decide(
        &self,
        round: &Round,
        statuses: &[BackendStatus],
        asked: Instant,
    ) -> Vec<Option<PlannedSignal>> {
        let (now, state) = (Instant::now(), &mut *self.monitor.state.lock());
        let workload_of = |watched: &Watched| {
            (watched.backend.identity.pid, watched.backend.rules.workload.clone())
        };
        let server = state.control.as_ref().map(|control| control.server);
        let here =
            state.backends.iter().filter(|watched| Some(watched.backend.identity.server) == server);
        let workloads: HashMap<_, _> = here.map(workload_of).collect();
        if round.reads_locks {
            state.lock_waits.clear();
            for (&pid, workload) in &workloads {
                if let Some(wait) =
                    self.locks.wait_of(pid, now).filter(|wait| wait.waited >= LOCK_WAIT_NAMED_AFTER)
                {
                    state.lock_waits.entry(workload.clone()).or_default().push(wait);
                }
            }
        }

        let is_closing = state.closed;
        let mut watched: HashMap<_, _> =
            state.backends.iter_mut().map(|it| (Arc::as_ptr(&it.backend), it)).collect();
        let decide = |(question, status): (&Question, &BackendStatus)| {
            let planned = watched
                .get_mut(&Arc::as_ptr(&question.backend))?
                .answer(question, status, asked, now);
            let BackendStatus::Present(seen) = status else { return None };
            if is_closing {
                return Some(PlannedSignal::terminate());
            }
            let rules = &question.backend.rules;
            planned.or_else(|| {
                let after = rules.yield_after.filter(|_| round.reads_locks)?;
                let is_outsider = |pid| workloads.get(&pid) != Some(&rules.workload);
                let waiter = self.locks.kept_waiting_by(
                    question.backend.identity.pid,
                    after,
                    is_outsider,
                    now,
                )?;
                PlannedSignal::give_way(seen, waiter)
            })
        };
        round.questions.iter().zip(statuses).map(decide).collect()
    }

    /// Signals the backends whose calls have not ended since they were asked about.
    async fn send(
        &self,
        control: &mut Control,
        signal: Signal,
        planned: Vec<(&Question, &BackendStatus, &PlannedSignal)>,
    ) -> sqlx::Result<()> {
        let guarded = planned.into_iter().filter_map(|(question, status, plan)| {
            let backend = &*question.backend;
            // A backend whose exit is awaited has no next caller to protect.
            let guard =
                question.call.and_then(|call| backend.begin_signal(call, plan.gives_way_to));
            (guard.is_some() || backend.shared().exit.is_some())
                .then_some((backend, status, plan, guard))
        });
        let guarded: Vec<_> = guarded.collect();
        if guarded.is_empty() {
            return Ok(());
        }
        let requests: Vec<_> = guarded
            .iter()
            .map(|(backend, _, plan, _)| (&backend.identity, plan.condition))
            .collect();
        let sent = control.signal(signal, &requests).await?;
        let mut signalled = Vec::new();
        for ((backend, status, plan, guard), sent) in guarded.into_iter().zip(sent) {
            guard.into_iter().for_each(|guard| guard.arrived(sent && plan.must_close));
            signalled.extend(sent.then_some((backend, status, plan.gives_way_to)));
        }
        for (backend, status, gave_way_to) in signalled {
            let (workload, pid) = (&backend.rules.workload, backend.identity.pid);
            let Some(waiter) = gave_way_to else {
                tracing::debug!(workload = &**workload, pid, "stopped an abandoned statement");
                continue;
            };
            *self.monitor.state.lock().yields.entry(workload.clone()).or_default() += 1;
            let statement = match status {
                BackendStatus::Present(seen) => seen.text.as_deref().map(sql::without_literals),
                _ => None,
            };
            let how = if signal == Signal::Cancel {
                "its statement was cancelled"
            } else {
                "its connection was ended"
            };
            tracing::warn!(
                workload = &**workload,
                pid,
                statement,
                "a call gave way: its table lock kept process {waiter} waiting past yield_after, so {how}"
            );
        }
        Ok(())
    }
}
