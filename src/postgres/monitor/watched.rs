//! What the monitor remembers of one backend, and what it decides from that.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::postgres::{
    backend::{Backend, CallId, Socket},
    cancel::PendingCancel,
    control::{Activity, BackendStatus, Condition, Signal},
    stall::{BackendState, Stall},
    watchdog::{AtStake, Wait},
};

/// A socket that has been silent this long has its backend looked at, and again at this interval.
const SILENCE_CHECKED_EVERY: Duration = Duration::from_secs(1);
/// What was last seen of a backend no longer counts after this long.
const STATUS_VALID_FOR: Duration = Duration::from_secs(5);
/// A backend leaves within this once it hears that its socket is closed.
const LEAVES_WITHIN: Duration = Duration::from_millis(25);
/// How long a closed connection's backend is remembered while the server cannot be asked about it.
const EXIT_REMEMBERED: Duration = Duration::from_secs(300);
/// Locks are read at this interval, while some call has held its slot at least as long.
const LOCKS_CHECKED_EVERY: Duration = Duration::from_millis(500);

pub(super) struct Watched {
    pub backend: Arc<Backend>,
    call: Option<(CallId, Instant)>,
    silence: Option<SilentWait>,
    asked: Option<Instant>,
    /// Since when it has been seen waiting for a socket that we have closed.
    orphaned_since: Option<Instant>,
    /// The [`PendingCancel::since`] of the last abandoned statement that was seen safe to cancel.
    safe_to_cancel: Option<Instant>,
    /// When it was last asked about, the server would not show it.
    pub is_unseen: bool,
}

/// A wait for the socket, and what the backend was seen to do meanwhile.
struct SilentWait {
    wait: Wait,
    began: Instant,
    state: BackendState,
    state_since: Instant,
    state_seen: Instant,
    /// Its transaction may hold locks, so a blocked runtime is no reason to wait.
    is_urgent: bool,
    given_up: bool,
}

/// A backend's state just before the server is asked about it. The answer counts only for that state.
pub(super) struct Question {
    pub backend: Arc<Backend>,
    pub call: Option<CallId>,
    pub pending_cancel: Option<PendingCancel>,
    wait: Option<Wait>,
}

/// A signal that the monitor has decided to send.
pub(super) struct PlannedSignal {
    pub signal: Signal,
    pub condition: Condition,
    /// The connection must be closed if the signal is sent.
    pub must_close: bool,
    pub gives_way_to: Option<i32>,
}

impl Watched {
    pub fn new(backend: Arc<Backend>) -> Self {
        Self {
            backend,
            call: None,
            silence: None,
            asked: None,
            orphaned_since: None,
            safe_to_cancel: None,
            is_unseen: false,
        }
    }

    /// Whether its connection still exists, or its exit is still awaited.
    pub fn matters(&self, now: Instant) -> bool {
        let shared = self.backend.shared();
        match &shared.exit {
            Some(exit) => exit.waiter.is_some() || now - exit.since < EXIT_REMEMBERED,
            None => Arc::strong_count(&self.backend) > 1,
        }
    }

    /// Notes how long the present call and wait have lasted, and acts on the deadlines that need no
    /// answer from the server. `unanswered_since` is set while the server owes the monitor one.
    pub fn observe(&mut self, unanswered_since: Option<Instant>, now: Instant) {
        let call = self.backend.call();
        if call != self.call.map(|(call, _)| call) {
            self.call = call.map(|call| (call, now));
        }
        let wait = self.backend.watchdog.wait();
        if wait != self.silence.as_ref().map(|silence| silence.wait) {
            self.silence = wait.map(|wait| SilentWait {
                wait,
                began: now,
                state: BackendState::Unseen,
                state_since: now,
                state_seen: now,
                is_urgent: false,
                given_up: false,
            });
        }
        if let Some(silence) = &mut self.silence {
            if now - silence.state_seen >= STATUS_VALID_FOR {
                silence.note(BackendState::Unseen, now);
            }
            if silence.state == BackendState::Unseen {
                silence.give_up_if_stalled(&self.backend, now);
            }
        }
        if let Some((exit, since)) = self.backend.shared().exit.as_mut().zip(unanswered_since) {
            exit.waiter.take_if(|_| now - since.max(exit.since) >= exit.answer_within);
        }
    }

    /// When the server should next be asked about it. The longer something lasts, the less often.
    pub fn next_question(&self) -> Option<Instant> {
        let repeat =
            |first: Instant, least: Duration| match self.asked.filter(|&asked| asked >= first) {
                Some(asked) => asked + ((asked - first) / 2).clamp(least, SILENCE_CHECKED_EVERY),
                None => first,
            };
        let shared = self.backend.shared();
        let pending = shared.pending_cancel.as_ref().zip(self.backend.rules.cancel_after);
        let silence = self.silence.as_ref().filter(|silence| !silence.given_up);
        [
            pending
                .map(|(pending, grace)| repeat(pending.since + grace, Duration::from_millis(25))),
            shared.exit.as_ref().map(|exit| repeat(exit.since, Duration::from_millis(2))),
            silence.map(|silence| {
                repeat(silence.began + SILENCE_CHECKED_EVERY, SILENCE_CHECKED_EVERY)
            }),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// How often locks should be read for its sake, if its call is old enough to be in a lock queue.
    pub fn lock_check_interval(&self, now: Instant) -> Option<Duration> {
        let interval = self.backend.rules.yield_after.map_or(LOCKS_CHECKED_EVERY, |after| {
            (after / 4).clamp(Duration::from_millis(50), LOCKS_CHECKED_EVERY)
        });
        self.call.filter(|(_, since)| now - *since >= interval).map(|_| interval)
    }

    pub fn ask(&mut self, now: Instant) -> Question {
        self.asked = Some(now);
        // The call is read first. If it ends meanwhile, no signal is sent on this question's answer.
        let call = self.backend.call();
        let grace = self.backend.rules.cancel_after.unwrap_or(SILENCE_CHECKED_EVERY);
        let pending_cancel = self.backend.shared().pending_cancel.clone();
        Question {
            backend: self.backend.clone(),
            call,
            pending_cancel: pending_cancel.filter(|pending| now - pending.since >= grace),
            wait: self.silence.as_ref().map(|silence| silence.wait),
        }
    }

    /// Takes the server's answer to `question`, which was sent at `asked`.
    pub fn answer(
        &mut self,
        question: &Question,
        status: &BackendStatus,
        asked: Instant,
        now: Instant,
    ) -> Option<PlannedSignal> {
        self.is_unseen = matches!(status, BackendStatus::Unseen);
        if let Some(mut silence) = self.silence.take_if(|it| Some(it.wait) == question.wait) {
            let state = match status {
                BackendStatus::Gone => BackendState::Gone,
                BackendStatus::Unseen => BackendState::Unseen,
                BackendStatus::Present(seen) if seen.awaits_us => {
                    silence.is_urgent = question.pending_cancel.is_some()
                        && (seen.active || seen.idle_in_transaction);
                    // A probe can be waiting behind an abandoned COPY, which sqlx has lost count of.
                    let is_only_ours = silence.wait.at_stake() == AtStake::Nothing && !seen.active;
                    let safe_to_close = is_only_ours || self.is_safe_to_close(question, seen, now);
                    BackendState::AwaitsUs { safe_to_close }
                }
                BackendStatus::Present(_) => BackendState::Working,
            };
            silence.note(state, asked);
            silence.give_up_if_stalled(&self.backend, now);
            self.silence = Some(silence);
        }
        let BackendStatus::Present(seen) = status else {
            self.backend.shared().exit.take_if(|exit| exit.since <= asked);
            return None;
        };
        self.terminate_if_orphaned(question, seen, asked, now)
            .or_else(|| self.cancel_if_safe(question, seen, now))
    }

    /// Whether its caller has left, and closing its connection would lose none of that caller's work.
    fn is_safe_to_close(&self, question: &Question, seen: &Activity, now: Instant) -> bool {
        question.pending_cancel.as_ref().is_some_and(|pending| {
            self.safe_to_cancel == Some(pending.since)
                || pending.is_safe_to_close(seen, self.backend.rules.read_only, now)
        })
    }

    /// Ends a backend that goes on waiting for a socket which we have closed.
    fn terminate_if_orphaned(
        &mut self,
        question: &Question,
        seen: &Activity,
        asked: Instant,
        now: Instant,
    ) -> Option<PlannedSignal> {
        let socket = self.backend.shared().exit.as_ref()?.socket;
        let after = match socket {
            Socket::Open => None,
            Socket::Lingering if !self.is_safe_to_close(question, seen, now) => {
                self.backend.rules.stall_timeout
            }
            Socket::Lingering | Socket::Closed => Some(LEAVES_WITHIN),
        };
        self.orphaned_since =
            (after.is_some() && seen.awaits_us).then(|| self.orphaned_since.unwrap_or(asked));
        (asked - self.orphaned_since? >= after?).then(PlannedSignal::terminate)
    }

    fn cancel_if_safe(
        &mut self,
        question: &Question,
        seen: &Activity,
        now: Instant,
    ) -> Option<PlannedSignal> {
        let rules = &self.backend.rules;
        let pending = question
            .pending_cancel
            .as_ref()
            .filter(|_| seen.active && rules.cancel_after.is_some())?;
        let mut shared = self.backend.shared();
        shared.pending_cancel.as_ref().filter(|present| present.since == pending.since)?;
        shared.overran = true;
        self.safe_to_cancel =
            pending.is_safe_to_cancel(seen, rules.read_only, now).then_some(pending.since);
        self.safe_to_cancel.map(|_| PlannedSignal {
            signal: Signal::Cancel,
            condition: Condition {
                statement_start: Some(seen.statement_start),
                transaction_start: None,
                has_not_written: !seen.has_written(),
            },
            // The signal may come late, and hit the unlock that sqlx has queued.
            must_close: seen.advisory_locks,
            gives_way_to: None,
        })
    }
}

impl PlannedSignal {
    pub fn terminate() -> Self {
        Self {
            signal: Signal::Terminate,
            condition: Condition::default(),
            must_close: true,
            gives_way_to: None,
        }
    }

    /// Makes a call that has not written give up its table locks. A cancel does that for a running
    /// statement, but not for a backend that waits for us.
    pub fn give_way(seen: &Activity, waiter: i32) -> Option<Self> {
        let condition = Condition {
            statement_start: None,
            transaction_start: Some(seen.transaction_start.filter(|_| !seen.has_xid)?),
            has_not_written: true,
        };
        let signal = if seen.awaits_us { Signal::Terminate } else { Signal::Cancel };
        Some(Self { signal, condition, must_close: seen.awaits_us, gives_way_to: Some(waiter) })
    }
}

impl SilentWait {
    fn note(&mut self, state: BackendState, at: Instant) {
        if std::mem::replace(&mut self.state, state) != state {
            self.state_since = at;
        }
        self.state_seen = at;
    }

    fn give_up_if_stalled(&mut self, backend: &Arc<Backend>, now: Instant) {
        let stall = Stall {
            at_stake: self.wait.at_stake(),
            caller_has_left: backend.shared().pending_cancel.is_some(),
            state: self.state,
            held_for: if self.state == BackendState::Unseen { now } else { self.state_seen }
                - self.state_since,
            stall_timeout: backend.rules.stall_timeout,
            statement_timeout: backend.identity.limits.statement_timeout(),
        };
        let Some(why) = stall.verdict().filter(|_| !self.given_up) else { return };
        self.given_up = true;
        let (wait, owner) = (self.wait, backend.clone());
        let give_up = move || owner.watchdog.give_up(wait, why);
        if self.is_urgent && self.state != BackendState::Unseen {
            give_up();
        } else {
            // The reply may be lying in the socket of a runtime that is blocked.
            backend.runtime.after_polling_sockets(give_up);
        }
    }
}
