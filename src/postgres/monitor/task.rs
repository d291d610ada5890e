//! The monitor's task: it keeps the control connection open, and runs a round on it when one is due.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::TryFutureExt;
use tokio::time::{sleep, timeout};

use super::{
    ControlInfo, Monitor, Phase, ServerEvent, State, TICK, round::Rounds, watched::Watched,
};
use crate::{
    admission::backoff::ConnectErrorKind,
    postgres::{
        control::{Condition, Control, Signal},
        errors::{ConnectError, connect_error, is_broken, is_timed_out},
        session::{Identity, limit_connect},
    },
};

/// How often the server is pinged, if there is nothing else to ask.
const PING_EVERY: Duration = Duration::from_secs(1);
/// Shorter than a workload's, since it decides how soon health shows a silent server.
const SHORTEST_CONTROL_CONNECT: Duration = Duration::from_secs(3);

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
    rounds: Rounds<'a>,
}

impl<'a> Task<'a> {
    fn new(monitor: &'a Monitor) -> Self {
        let now = Instant::now();
        Self {
            monitor,
            control: None,
            previous: None,
            failures: 0,
            retry_at: now,
            answered: now,
            rounds: Rounds::new(monitor),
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
                    (state.refused, state.event) = (false, None);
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
        let is_paused = monitor.state.lock().paused_until.is_some_and(|until| now < until);
        if self.control.is_none() && !is_paused && now >= self.retry_at {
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
        let round = self.rounds.plan(&control, now);
        self.monitor.state.lock().unanswered_since = Some(now);
        let result = if !round.is_empty() {
            self.rounds.ask(&mut control, &round).await.map(|()| self.answered = now)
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

    /// Whether a newer backend is invisible to it, as after a failover or a change of role.
    fn is_left_behind(&self, control: &Control, now: Instant) -> bool {
        let ours = &control.identity;
        let is_invisible = |watched: &Watched| {
            let theirs = &watched.backend.identity;
            theirs.connected > ours.connected
                && (theirs.server != ours.server || (watched.is_unseen && theirs.role != ours.role))
        };
        ours.connected.is_some_and(|at| now - at >= PING_EVERY / 4)
            && self.monitor.endpoint().has_fixed_backends()
            && self.monitor.state.lock().backends.iter().any(is_invisible)
    }

    async fn connect(&mut self) {
        let monitor = self.monitor;
        let limit = monitor.state.lock().connect_within.max(SHORTEST_CONTROL_CONNECT);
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
                state.publish(ServerEvent::Found);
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
            ConnectErrorKind::Transient => state.publish(ServerEvent::Lost(error)),
            // The refusal may be the control connection's alone, so it is passed on only once.
            _ if was_refused => {}
            ConnectErrorKind::Denied => state.publish(ServerEvent::Lost(error)),
            // A full server is up.
            ConnectErrorKind::Limit => state.publish(ServerEvent::Found),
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
    fn publish(&mut self, event: ServerEvent) {
        static NUMBER: AtomicU64 = AtomicU64::new(1);
        self.event = Some((NUMBER.fetch_add(1, Relaxed), event));
    }
}
