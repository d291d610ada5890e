//! The monitor's task. Each round makes at most four queries, however many backends it covers.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::TryFutureExt;
use tokio::time::{sleep, timeout};

use super::{
    ControlInfo, Monitor, Phase, ServerNews, State,
    watched::{PlannedSignal, Question, Watched},
};
use crate::{
    admission::backoff::ConnectErrorKind,
    postgres::{
        control::{BackendStatus, Condition, Control, Signal},
        errors::{ConnectError, connect_error, is_broken, is_timed_out},
        locks::LockQueues,
        session::{Identity, limit_connect},
        sql,
    },
};

const TICK: Duration = Duration::from_millis(50);
/// How often the server is pinged, if there is nothing else to ask.
const PING_EVERY: Duration = Duration::from_secs(1);
/// A wait for a lock is named once two readings have shown it.
const LOCK_WAIT_NAMED_AFTER: Duration = Duration::from_millis(250);
/// Shorter than a workload's, since it decides how soon health shows a silent server.
const SHORTEST_CONNECT_LIMIT: Duration = Duration::from_secs(3);

/// Runs until the monitor is no longer wanted.
pub(super) async fn run(monitor: &Monitor) {
    // Apart from the rounds, since those may wait long for the server.
    let observe = async {
        loop {
            sleep(TICK).await;
            let (now, state) = (Instant::now(), &mut *monitor.state.lock());
            state.backends.retain(|watched| watched.matters(now));
            state
                .backends
                .iter_mut()
                .for_each(|watched| watched.observe(state.unanswered_since, now));
        }
    };
    tokio::select! {
        () = observe => {}
        () = Task::new(monitor).run() => {}
    }
}

struct Task<'a> {
    monitor: &'a Monitor,
    control: Option<Control>,
    /// The last control connection. If its socket went silent, its backend is still there.
    previous: Option<Identity>,
    /// Failed connects in a row, and when to try again.
    failures: u32,
    retry_at: Instant,
    answered: Instant,
    locks: LockQueues,
    locks_read: Instant,
}

/// What a round will ask.
struct Round {
    questions: Vec<Question>,
    reads_locks: bool,
    /// When something is next due.
    next: Instant,
}

impl<'a> Task<'a> {
    fn new(monitor: &'a Monitor) -> Self {
        let now = Instant::now();
        let locks = LockQueues::default();
        Self {
            monitor,
            control: None,
            previous: None,
            failures: 0,
            retry_at: now,
            answered: now,
            locks,
            locks_read: now,
        }
    }

    async fn run(mut self) {
        let monitor = self.monitor;
        loop {
            let is_wanted = |state: &State| {
                !state.backends.is_empty()
                    || state.wanted_until.is_some_and(|until| Instant::now() < until)
            };
            if !is_wanted(&monitor.state.lock()) {
                self.disconnect().await;
                let mut state = monitor.state.lock();
                if !is_wanted(&state) {
                    (state.refused, state.news) = (false, None);
                    monitor.phase.send_replace(Phase::Stopped);
                    return;
                }
            }
            tokio::select! {
                biased;
                () = monitor.interrupt.notified() => self.disconnect().await,
                () = self.step() => {}
            }
        }
    }

    /// Does what is due, or else waits for a tick.
    async fn step(&mut self) {
        let (monitor, now) = (self.monitor, Instant::now());
        let is_aside = monitor.state.lock().aside_until.is_some_and(|until| now < until);
        if self.control.is_none() && !is_aside && now >= self.retry_at {
            monitor.state.lock().unanswered_since = Some(now);
            self.connect().await;
            monitor.state.lock().unanswered_since = None;
        }
        monitor
            .phase
            .send_if_modified(|phase| std::mem::replace(phase, Phase::Running) != Phase::Running);

        let next = match self.control.take() {
            None => {
                monitor
                    .state
                    .lock()
                    .backends
                    .iter()
                    .for_each(|watched| watched.backend.stop_waiting_for_exit());
                now + TICK
            }
            Some(control) => self.run_round(control).await,
        };
        let _ =
            timeout(next.saturating_duration_since(Instant::now()), monitor.wake.notified()).await;
    }

    /// Puts `control` back unless it has failed. Says when the next round is due.
    async fn run_round(&mut self, mut control: Control) -> Instant {
        let now = Instant::now();
        let round = self.plan(&control, now);
        self.monitor.state.lock().unanswered_since = Some(now);
        let result = if !round.questions.is_empty() || round.reads_locks {
            self.ask(&mut control, &round).await.map(|()| self.answered = now)
        } else if now - self.answered >= PING_EVERY {
            control.ping().await.map(|()| self.answered = now)
        } else {
            Ok(())
        };
        self.monitor.state.lock().unanswered_since = None;
        match result {
            Ok(()) if !self.is_left_behind(&control, now) => self.control = Some(control),
            result => {
                if let Err(error) = &result {
                    tracing::debug!(%error, "the control connection failed");
                }
                // A privilege may have been revoked. A new connection reads them again.
                if result.is_err_and(|error| !is_broken(&error)) {
                    self.retry_at = now + PING_EVERY;
                }
                self.previous = Some(control.identity);
                self.disconnect().await;
                return now;
            }
        }
        round.next
    }

    /// Whether a newer backend is out of its sight, as after a failover or a change of role.
    fn is_left_behind(&self, control: &Control, now: Instant) -> bool {
        let ours = &control.identity;
        let is_out_of_sight = |watched: &Watched| {
            let theirs = &watched.backend.identity;
            theirs.connected > ours.connected
                && (theirs.server != ours.server || (watched.is_unseen && theirs.role != ours.role))
        };
        ours.connected.is_some_and(|at| now - at >= PING_EVERY / 4)
            && self.monitor.endpoint().has_fixed_backends()
            && self.monitor.state.lock().backends.iter().any(is_out_of_sight)
    }

    fn plan(&mut self, control: &Control, now: Instant) -> Round {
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

    async fn ask(&mut self, control: &mut Control, round: &Round) -> sqlx::Result<()> {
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
        let targets: Vec<_> = guarded
            .iter()
            .map(|(backend, _, plan, _)| (&backend.identity, plan.condition))
            .collect();
        let sent = control.signal(signal, &targets).await?;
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

    async fn connect(&mut self) {
        let monitor = self.monitor;
        let limit = monitor.state.lock().connect_within.max(SHORTEST_CONNECT_LIMIT);
        let (mut is_logged_in, may_be_queued) = (false, monitor.endpoint().may_queue_connects());
        let connect = async {
            let connection = monitor.session.connect(":control").await?;
            is_logged_in = true;
            Control::initialize(&monitor.session, connection).await
        };
        match limit_connect(limit, connect.map_err(connect_error)).await {
            Ok(control) => self.connected(control).await,
            // A pooler logs a client in by itself, and then has it wait for a backend.
            Err((_, cause)) if is_logged_in && may_be_queued && is_timed_out(&cause) => {
                self.failed((ConnectErrorKind::Limit, cause))
            }
            Err(error) => self.failed(error),
        }
    }

    async fn connected(&mut self, mut control: Control) {
        let Identity { pid, server, role, database, .. } = &control.identity;
        let (role, database, privileges) = (role.clone(), database.clone(), control.privileges);
        {
            let mut state = self.monitor.state.lock();
            state.control =
                Some(ControlInfo { pid: *pid, server: *server, role, database, privileges });
            state.refused = false;
            if std::mem::take(&mut self.failures) > 0 || self.previous.is_some() {
                state.tell(ServerNews::Found);
            }
        }
        if let Some(previous) = self.previous.take().filter(|_| control.may_send(Signal::Terminate))
        {
            let _ = control.signal(Signal::Terminate, &[(&previous, Condition::default())]).await;
        }
        self.control = Some(control);
    }

    fn failed(&mut self, error: ConnectError) {
        let (kind, mut state) = (error.0, self.monitor.state.lock());
        self.failures += 1;
        let was_refused =
            std::mem::replace(&mut state.refused, kind != ConnectErrorKind::Transient);
        match kind {
            // One lost connect is no outage.
            ConnectErrorKind::Transient if self.failures == 1 => return,
            ConnectErrorKind::Transient => state.tell(ServerNews::Lost(error)),
            // The refusal may be the control connection's alone, so it is passed on only once.
            _ if was_refused => {}
            ConnectErrorKind::Denied => state.tell(ServerNews::Lost(error)),
            // A full server is up.
            ConnectErrorKind::Limit => state.tell(ServerNews::Found),
        }
        self.retry_at =
            Instant::now() + if state.refused { 2 * PING_EVERY } else { PING_EVERY / 2 };
    }

    async fn disconnect(&mut self) {
        {
            let mut state = self.monitor.state.lock();
            (state.control, state.unanswered_since) = (None, None);
            state.lock_waits.clear();
        }
        if let Some(control) = self.control.take() {
            control.close().await;
        }
    }
}

impl State {
    fn tell(&mut self, news: ServerNews) {
        static NUMBER: AtomicU64 = AtomicU64::new(1);
        self.news = Some((NUMBER.fetch_add(1, Relaxed), news));
    }
}
