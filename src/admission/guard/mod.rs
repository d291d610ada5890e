//! The latency guard: limits other workloads while that helps one workload to keep its p99.
//!
//! A missed target does not show that the others are to blame, so the first decrease is a short
//! [`Trial`], paid for from a small allowance. Only a trial that succeeds becomes a [`Throttle`],
//! which then looks for the largest limit that does as well.

mod sample;
mod throttle;
mod trial;

use std::{
    collections::VecDeque,
    mem,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

pub(super) use self::sample::Other;
use self::sample::{ALLOWED_FRACTION, AT_TARGET, Progress, Sample, Window};
use self::throttle::Throttle;
use self::trial::{LEAST_ALLOWANCE, Trial, Verdict, WINDOW};

/// How many of the latest windows are kept.
const RECENT_WINDOWS: usize = 24;
/// A window adds at most 1 to `miss_score`, so one stall of the machine is never a miss.
const MISSED_AT_SCORE: f64 = 2.5;

/// The most that failed trials may cost at once, in seconds of the other workloads' throughput.
const FULL_ALLOWANCE: f64 = 2.0;
/// The allowance regained each second, which is what failed trials cost in the long run.
const ALLOWANCE_REFILL: f64 = 0.01;
/// The longest that a trial waits for running calls, where the miss began with a rise in load.
const LONGEST_DRAIN: Duration = Duration::from_secs(30);

/// The limit is lifted once the guarded workload is idle, or nobody is at the limit, for this long.
const LIFT_AFTER: Duration = Duration::from_secs(2);

/// What the latency guard is doing for a workload that has a `latency_target`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GuardState {
    /// Nobody is throttled.
    Watching,
    /// The non-critical workloads on its server are throttled.
    Throttling,
    /// The target is missed, but throttling did not help, so nobody is throttled.
    NotHelping,
}

/// Takes the latencies of one workload, and decides on a limit for each of the others.
pub(super) struct Guard {
    target: Duration,
    phase: Phase,
    /// The window that is being filled.
    window: Window,
    /// The latest finished windows, newest first.
    recent: VecDeque<Window>,
    /// The windows before `recent`, fading over about 20 s.
    usual: Sample,
    /// How far the calls over the target have outrun `ALLOWED_FRACTION`.
    miss_score: f64,
    /// The windows since `miss_score` was last zero.
    miss_windows: usize,
    /// What trials may still cost. Waiting for it to refill is the backoff between trials.
    allowance: f64,
    last_tick: Instant,
    last_call: Instant,
    last_at_limit: Instant,
}

enum Phase {
    Watching,
    Trial(Box<Trial>),
    Throttle(Box<Throttle>),
}

impl Guard {
    pub fn new(target: Duration, now: Instant) -> Self {
        Self {
            target,
            phase: Phase::Watching,
            window: Window::new(&[], now),
            recent: VecDeque::new(),
            usual: Sample::EMPTY,
            miss_score: 0.0,
            miss_windows: 0,
            allowance: FULL_ALLOWANCE,
            last_tick: now,
            last_call: now,
            last_at_limit: now,
        }
    }

    /// The most slots that each of the other workloads may use.
    pub fn limit(&self) -> Option<usize> {
        match &self.phase {
            Phase::Watching => None,
            Phase::Trial(trial) => trial.lifted.is_none().then_some(trial.limit),
            Phase::Throttle(throttle) => Some(throttle.limit),
        }
    }

    pub fn state(&self) -> GuardState {
        if !matches!(self.phase, Phase::Watching) {
            GuardState::Throttling
        } else if self.allowance < FULL_ALLOWANCE
            && self.latest(RECENT_WINDOWS).fraction_over() > ALLOWED_FRACTION
        {
            GuardState::NotHelping
        } else {
            GuardState::Watching
        }
    }

    /// The p99 of the 5 s before the last tick, to within 13%, if any call ended in them.
    pub fn p99(&self) -> Option<Duration> {
        let ratio = self.latest(RECENT_WINDOWS).p99()?;
        Duration::try_from_secs_f64(self.target.as_secs_f64() * ratio).ok()
    }

    pub fn record(&mut self, latency: Duration) {
        self.window.sample.record(latency.as_secs_f64() / self.target.as_secs_f64());
    }

    /// `busy` says whether the guarded workload has a call under way. A workload keeps its
    /// position in `others` from tick to tick.
    pub fn tick(&mut self, busy: bool, others: &[Other], now: Instant) {
        let elapsed = now - mem::replace(&mut self.last_tick, now);
        self.allowance =
            FULL_ALLOWANCE.min(self.allowance + elapsed.as_secs_f64() * ALLOWANCE_REFILL);
        if elapsed >= LIFT_AFTER {
            // Ticks had stopped, so what was measured before says nothing about the load now.
            self.recent.clear();
            self.window = Window::new(others, now);
            self.lift();
        }

        let busiest = others.iter().map(|other| other.in_use).max().unwrap_or(0);
        // `new` has not seen the others, so the first window starts counting their calls here.
        if self.window.began.others.is_empty() {
            self.window.began.others = others.to_vec();
        }
        self.window.sample.ticks += 1.0;
        self.window.sample.slots += busiest as f64;
        if busy || self.window.sample.calls > 0.0 {
            self.last_call = now;
        }
        if self.limit().is_none_or(|limit| busiest >= limit) {
            self.last_at_limit = now;
        }
        if self.limit().is_some() && now - self.last_call.min(self.last_at_limit) >= LIFT_AFTER {
            self.lift();
        }
        if let Phase::Trial(trial) = &mut self.phase {
            trial.count_cost(others, elapsed, now);
            if trial.is_spent(self.allowance) {
                self.lift();
            }
        }
        if now - self.window.began.at >= WINDOW {
            self.end_window(others, now);
        }
    }

    /// Files the window that has just ended, and lets the present phase act on it.
    fn end_window(&mut self, others: &[Other], now: Instant) {
        let window = mem::replace(&mut self.window, Window::new(others, now));
        let sample = window.sample;
        self.recent.push_front(window);
        if let Some(oldest) = self.recent.drain(RECENT_WINDOWS.min(self.recent.len())..).next() {
            self.usual.fade(0.99);
            self.usual.add(&oldest.sample);
        }

        match &mut self.phase {
            Phase::Watching => {
                self.score(&sample);
                if self.miss_score >= MISSED_AT_SCORE && self.may_try() {
                    self.start_trial(others, now);
                }
            }
            Phase::Trial(trial) => match trial.judge(&sample, now) {
                Verdict::Undecided => {}
                Verdict::Failed => self.lift(),
                Verdict::Succeeded { cheap } => {
                    self.phase = Phase::Throttle(Box::new(Throttle::new(trial, cheap, now)));
                }
            },
            Phase::Throttle(throttle) => {
                let refuted = throttle.is_refuted_by(&sample);
                throttle.adjust(&sample, now);
                if refuted || others.iter().all(|other| throttle.limit > other.max_size) {
                    self.lift();
                }
            }
        }
    }

    /// Raises `miss_score` for a window with too many calls over the target, or lowers it.
    fn score(&mut self, window: &Sample) {
        let allowed = window.calls * ALLOWED_FRACTION;
        let excess = (window.over(AT_TARGET) - allowed) / (2.0 * allowed).max(2.0);
        // Even an idle window lowers the score, so that rare slow calls do not add up for ever.
        let change = if excess > 0.0 { excess.min(1.0) } else { excess.min(-0.02) };
        self.miss_score = (self.miss_score + change).clamp(0.0, MISSED_AT_SCORE);
        self.miss_windows = if self.miss_score > 0.0 { self.miss_windows + 1 } else { 0 };
    }

    /// Whether a miss is worth a trial. After a failed trial, it is only once the allowance has
    /// refilled, or if the miss is clearly not the one that throttling did not help.
    fn may_try(&self) -> bool {
        if self.allowance >= FULL_ALLOWANCE {
            return true;
        }
        // A blip is over before it has made three periods in a row worse.
        let stays_worse = |period: usize| {
            let is_worse = |index: usize| {
                let windows = self.recent.iter().skip(index * period).take(period);
                Sample::of(windows).excess_over(&self.usual) >= 1.5
            };
            (0..3).all(is_worse) && self.latest(3 * period).excess_over(&self.usual) >= 4.0
        };
        // A stall hides whatever else is wrong, until it ends.
        let stall_ended =
            || self.usual.fraction_over() > 0.5 && self.usual.excess_over(&self.latest(3)) >= 8.0;
        self.allowance >= LEAST_ALLOWANCE
            && ([2, 4, 8].into_iter().any(stays_worse) || stall_ended())
    }

    /// Decreases the others to a quarter of the slots that they were using.
    fn start_trial(&mut self, others: &[Other], now: Instant) {
        let slots = self.latest(2).mean_slots().round() as usize;
        if slots < 2 {
            return;
        }
        let miss_windows = self.miss_windows.min(self.recent.len()).min(6);
        self.last_at_limit = now;
        let earlier =
            [miss_windows, miss_windows.min(2)].map(|age| self.recent[age - 1].began.clone());
        let began_with_load = self.allowance >= FULL_ALLOWANCE
            && self.usual.calls >= 300.0
            && self.usual.fraction_over() <= ALLOWED_FRACTION
            && self.usual.mean_slots() * 2.0 <= slots as f64;
        let long_drain_until = began_with_load.then(|| now + LONGEST_DRAIN);
        let (unlimited, began) = (self.latest(miss_windows), Progress::new(others, now));
        self.phase =
            Phase::Trial(Box::new(Trial::new(slots, unlimited, began, earlier, long_drain_until)));
    }

    /// Goes back to watching. A trial that ends here has failed, and is paid for.
    fn lift(&mut self) {
        if let Phase::Trial(trial) = mem::replace(&mut self.phase, Phase::Watching) {
            self.allowance =
                (self.allowance - trial.earlier_cost - trial.cost - trial.deferred_cost)
                    .max(-LEAST_ALLOWANCE);
            self.usual = if trial.limited.calls > 0.0 { trial.limited } else { trial.unlimited };
        }
        (self.miss_score, self.miss_windows) = (0.0, 0);
    }

    fn latest(&self, windows: usize) -> Sample {
        Sample::of(self.recent.iter().take(windows))
    }
}
