//! A limit that has been shown to help, and the search for a better one.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::sample::{ALLOWED_FRACTION, AT_TARGET, Sample};
use super::trial::{CONFIRMATIONS, FIRST_BACKOFF, SIGNIFICANT, STEP, Trial};

const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// A limit that has passed its trial. Now and then it tries another, and goes back if that is worse.
pub(super) struct Throttle {
    pub limit: usize,
    /// The limit to go back to, and the guarded workload's calls under it.
    kept_limit: usize,
    kept: Sample,
    /// The calls since `limit` left `kept_limit`.
    tried: Sample,
    /// `kept_limit` costs the others little, so a higher one is not worth any latency.
    cheap: bool,
    /// Whether the others were within the limit in the last window.
    was_within: bool,
    next_step: Instant,
    backoff: Duration,
    /// The fraction of calls over the target that the last decrease failed to improve on.
    tolerated_fraction: f64,
}

impl Throttle {
    pub fn new(trial: &Trial, cheap: bool, now: Instant) -> Self {
        let costly = trial.confirmations == CONFIRMATIONS;
        Self {
            limit: trial.limit,
            kept_limit: trial.limit,
            kept: trial.limited,
            tried: Sample::EMPTY,
            cheap,
            was_within: false,
            next_step: now + if costly { STEP } else { FIRST_BACKOFF },
            backoff: FIRST_BACKOFF,
            tolerated_fraction: 0.0,
        }
    }

    /// Whether harm has come despite a limit that is not cheap, as when blips passed the trial.
    pub fn is_refuted_by(&self, window: &Sample) -> bool {
        !self.cheap
            && self.was_within
            && window.mean_slots() <= self.limit as f64
            && self.limit == self.kept_limit
            && window.fraction_over() > 0.25
            && window.excess_over(&self.kept) >= 2.0 * SIGNIFICANT
    }

    /// Takes the window that has just ended, and moves `limit` if it is time to.
    pub fn adjust(&mut self, window: &Sample, now: Instant) {
        // Running calls are never killed, so a decrease shows nothing until they have ended.
        // The window after that still holds calls that they had slowed.
        let is_within = window.mean_slots() <= self.limit as f64;
        let drained = mem::replace(&mut self.was_within, is_within) && is_within;
        if self.limit == self.kept_limit {
            if drained {
                self.kept.fade(0.98);
                self.kept.add(window);
            }
            if self.needs_decrease() {
                self.step_to(self.limit.div_ceil(2), now);
            } else if now >= self.next_step {
                self.step_to(self.limit + 1, now);
            }
            return;
        }
        if drained {
            self.tried.add(window);
        }
        if self.limit > self.kept_limit {
            self.judge_increase(now);
        } else if now >= self.next_step {
            self.judge_decrease(drained, now);
        }
    }

    /// One slot can leave the server half idle, so only a bad miss goes below two.
    fn needs_decrease(&self) -> bool {
        let fraction = if self.limit > 2 { 2.0 * ALLOWED_FRACTION } else { 0.15 };
        self.limit > 1
            && self.kept.ticks >= 30.0
            && self.kept.over(AT_TARGET) >= 10.0
            && self.kept.fraction_over() > fraction.max(2.0 * self.tolerated_fraction)
    }

    /// Goes back if latency is worse than under `kept_limit`, and otherwise increases further.
    fn judge_increase(&mut self, now: Instant) {
        let met = self.tried.fraction_over() <= ALLOWED_FRACTION;
        if !met && self.tried.excess_over(&self.kept) >= SIGNIFICANT {
            (self.limit, self.was_within) = (self.kept_limit, false);
            self.next_step = now + self.backoff;
            self.backoff = LONGEST_BACKOFF.min(2 * self.backoff);
            self.tried = Sample::EMPTY;
        } else if now >= self.next_step {
            if met && !self.cheap {
                self.keep();
            }
            self.step_to(self.limit + (self.limit / 2).max(1), now);
        }
    }

    /// Keeps a lower limit only if latency is clearly better under it.
    fn judge_decrease(&mut self, drained: bool, now: Instant) {
        if !drained && now < self.next_step + FIRST_BACKOFF {
            return;
        }
        if self.kept.excess_over(&self.tried) >= SIGNIFICANT {
            self.keep();
            self.cheap = false;
        } else {
            self.tolerated_fraction = self.kept.fraction_over();
            (self.limit, self.tried) = (self.kept_limit, Sample::EMPTY);
        }
        self.next_step = now + STEP;
    }

    fn keep(&mut self) {
        self.kept_limit = self.limit;
        self.kept = mem::replace(&mut self.tried, Sample::EMPTY);
        (self.backoff, self.tolerated_fraction) = (FIRST_BACKOFF, 0.0);
    }

    fn step_to(&mut self, limit: usize, now: Instant) {
        self.was_within &= limit > self.limit;
        (self.limit, self.next_step) = (limit, now + STEP);
    }
}
