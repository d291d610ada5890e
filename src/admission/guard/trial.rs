//! A short decrease of the limit, to see whether throttling helps.

use std::{
    collections::BTreeSet,
    mem,
    time::{Duration, Instant},
};

use super::sample::{Other, Progress, Sample};

/// The wait before an increase, after one that failed. It doubles with each failure.
pub const FIRST_BACKOFF: Duration = Duration::from_secs(8);
/// How long a throttle tries a new limit.
pub const STEP: Duration = Duration::from_secs(1);
/// How often the harm must return on lifting a limit that is not cheap, before the limit stays.
pub const CONFIRMATIONS: u8 = 2;
/// A limit is cheap if the others lose less than this fraction of their throughput.
const CHEAP_LOSS: f64 = 0.3;
/// The most that one decrease may cost, so that some allowance is left for a later flood.
const TRIAL_COST: f64 = 1.5;
/// No trial starts with less allowance than this.
pub const LEAST_ALLOWANCE: f64 = 0.6;
/// A difference of this many standard errors is taken to be more than chance.
pub const SIGNIFICANT: f64 = 2.5;
/// Calls are judged in windows of this length.
pub const WINDOW: Duration = Duration::from_millis(200);

/// A decrease that has yet to show that it is worth its cost.
///
/// It can succeed in two ways. If the others finish about as many calls with far fewer slots, they
/// had saturated the server, and the limit is cheap: any gain justifies it. Otherwise latency must
/// fall with the limit and rise without it, `CONFIRMATIONS` times, since a blip also ends just
/// after a decrease.
pub(super) struct Trial {
    pub limit: usize,
    /// The guarded workload's calls just before the decrease, and those under the limit.
    pub unlimited: Sample,
    pub limited: Sample,
    /// The slots that the busiest of the others was using.
    pub slots: usize,
    /// The others at the decrease.
    pub began: Progress,
    /// The others at the start of the miss, and two windows before the decrease.
    earlier: [Progress; 2],
    /// The calls a second that each of the others finished without the limit.
    rates: Vec<f64>,
    /// The positions of those that have reached the limit.
    held_back: BTreeSet<usize>,
    /// The calls that they would have finished since `drained`, which says how exact `loss` is.
    expected_calls: f64,
    /// How many times faster their calls have become, at least.
    speedup: f64,
    /// When enough running calls had ended for the others to be within the limit.
    drained: Option<Progress>,
    /// The largest fraction of its throughput that any of the others has lost since `drained`.
    loss: f64,
    /// The seconds of throughput lost to this decrease, and to the trial's earlier ones.
    pub cost: f64,
    pub earlier_cost: f64,
    /// Set if the target was met until the others grew busier. That is evidence enough to wait
    /// for long calls to end, which the allowance could not pay for.
    long_drain_until: Option<Instant>,
    /// The cost of that wait. It does not end the trial, but is paid if the trial fails.
    pub deferred_cost: f64,
    /// When the limit was lifted to see whether the harm returns.
    pub lifted: Option<Instant>,
    pub confirmations: u8,
}

pub(super) enum Verdict {
    Undecided,
    Failed,
    Succeeded { cheap: bool },
}

impl Trial {
    pub fn new(
        slots: usize,
        unlimited: Sample,
        began: Progress,
        earlier: [Progress; 2],
        long_drain_until: Option<Instant>,
    ) -> Self {
        Self {
            // One slot can leave the server half idle, so two are tried first.
            limit: (slots / 4).max(2).min(slots / 2),
            unlimited,
            limited: Sample::EMPTY,
            slots,
            began,
            earlier,
            rates: Vec::new(),
            held_back: BTreeSet::new(),
            expected_calls: 0.0,
            speedup: 0.0,
            drained: None,
            loss: 1.0,
            cost: 0.0,
            earlier_cost: 0.0,
            long_drain_until,
            deferred_cost: 0.0,
            lifted: None,
            confirmations: 0,
        }
    }

    /// Adds what the limit has cost the others since the last tick.
    pub fn count_cost(&mut self, others: &[Other], elapsed: Duration, now: Instant) {
        if self.lifted.is_some() {
            return;
        }
        let at_limit = |other: &Other| other.in_use >= self.limit && other.max_size > self.limit;
        self.held_back.extend((0..others.len()).filter(|&index| at_limit(&others[index])));
        if let Some(drained) = &self.drained {
            (self.loss, self.expected_calls, self.speedup) = (0.0, 0.0, f64::INFINITY);
            for (index, other) in
                others.iter().enumerate().filter(|(index, _)| self.held_back.contains(index))
            {
                let before = self.rates.get(index).copied().unwrap_or(0.0);
                let after = drained.rate_since(index, other, now);
                self.loss = self.loss.max(if before > 0.0 { 1.0 - after / before } else { 1.0 });
                let hold = drained
                    .others
                    .get(index)
                    .map_or(0.0, |then| self.began.mean_hold_since(index, then));
                self.speedup = self.speedup.min(hold * after / self.limit as f64);
                self.expected_calls += before * (now - drained.at).as_secs_f64();
            }
            if self.speedup < 1.5 {
                // With half the slots or fewer and calls no faster, the rates must be wrong.
                self.loss = self.loss.max(0.6);
            }
            // A large loss is rounded up, since the others' demand may have grown as well.
            let charge = if self.loss > 0.5 { 1.0 } else { self.loss };
            self.cost += charge * elapsed.as_secs_f64();
            return;
        }
        // A workload over the limit starts no calls at all.
        if self.long_drain_until.is_none_or(|until| now > until) {
            self.cost += elapsed.as_secs_f64();
        } else {
            self.deferred_cost += elapsed.as_secs_f64();
        }
        if others.iter().all(|other| other.in_use <= self.limit) {
            if self.rates.is_empty() {
                let rate = |(index, other)| self.unlimited_rate(index, other, now);
                self.rates = others.iter().enumerate().map(rate).collect();
            }
            self.drained = Some(Progress::new(others, now));
        }
    }

    /// Estimates the calls a second that a workload finishes without the limit, once it has drained.
    ///
    /// Counting calls is the plain way, but the load has often just changed. A long count may
    /// include the calls of the earlier load and a short one is rough, so the lower is used. Both
    /// miss the calls of a load that has just begun, so slots over hold time (Little's law) is a
    /// floor. That is discounted, because calls get faster during the drain.
    fn unlimited_rate(&self, index: usize, other: &Other, now: Instant) -> f64 {
        let [long, short] = self.earlier.each_ref().map(|then| then.rate_since(index, other, now));
        let slots = self.began.others.get(index).map_or(0, |then| then.in_use);
        let hold = self.began.mean_hold_since(index, other);
        let from_holds = if hold > 0.0 { slots as f64 / hold } else { 0.0 };
        long.min(short).max(0.8 * from_holds)
    }

    /// Whether the trial has cost all that it may.
    pub fn is_spent(&self, allowance: f64) -> bool {
        // Harm that has returned once earns some credit.
        let credit = if self.confirmations == 0 { 0.0 } else { LEAST_ALLOWANCE };
        self.earlier_cost + self.cost >= allowance + credit
            || (self.drained.is_none() && self.cost >= TRIAL_COST)
    }

    /// Takes the window that has just ended, and weighs the gain so far against the others' loss.
    /// A clear gain at a high loss lifts the limit, for `judge_lifted` to confirm.
    pub fn judge(&mut self, window: &Sample, now: Instant) -> Verdict {
        if let Some(lifted) = self.lifted {
            return self.judge_lifted(window, now - lifted);
        }
        let Some(drained) = &self.drained else {
            // A miss that ends while the others are still about as busy was not their doing.
            let ended = window.mean_slots() > 0.7 * self.slots as f64
                && window.fraction_over() < self.unlimited.fraction_over() / 4.0
                && self.unlimited.excess_over(window) >= 3.0;
            return if ended { Verdict::Failed } else { Verdict::Undecided };
        };
        let measured = now - drained.at;
        if measured < WINDOW {
            return Verdict::Undecided;
        }
        self.limited.add(window);
        if measured < 2 * WINDOW {
            return Verdict::Undecided;
        }

        let (before, after) = (self.unlimited.fraction_over(), self.limited.fraction_over());
        let gain = self.unlimited.excess_over(&self.limited);
        if self.loss <= CHEAP_LOSS {
            let timed_out = measured >= FIRST_BACKOFF;
            let is_sure = timed_out || (measured >= 3 * STEP && self.expected_calls >= 20.0);
            if is_sure && gain >= 1.0 {
                return Verdict::Succeeded { cheap: true };
            }
            return if timed_out { Verdict::Failed } else { Verdict::Undecided };
        }
        // Calls that only sleep get no faster, so the server was saturated.
        if self.loss < 0.5
            && self.speedup >= 2.5
            && measured > STEP
            && self.expected_calls >= 15.0
            && gain >= SIGNIFICANT
        {
            return Verdict::Succeeded { cheap: false };
        }
        // The limit may yet prove cheap.
        if (self.loss < 0.5 || self.expected_calls < 6.0) && self.cost < TRIAL_COST {
            return Verdict::Undecided;
        }
        if gain >= SIGNIFICANT {
            self.lifted = Some(now);
            self.unlimited = Sample::EMPTY;
        } else if after > 0.5 && self.limit > 1 && self.confirmations == 0 {
            // Most calls still miss, and even two of the others' calls may be enough to cause that.
            self.limit = 1;
            self.restart();
        } else if after > before / 2.0 || measured >= STEP || self.cost >= TRIAL_COST {
            return Verdict::Failed;
        }
        Verdict::Undecided
    }

    /// Looks for the harm to return, in a window that ended `lifted_for` after the limit did.
    fn judge_lifted(&mut self, window: &Sample, lifted_for: Duration) -> Verdict {
        self.unlimited.add(window);
        // The others take the first window to fill their slots again.
        if lifted_for < 2 * WINDOW {
            return Verdict::Undecided;
        }
        if window.fraction_over() == 0.0 || self.unlimited.excess_over(&self.limited) < 1.0 {
            return Verdict::Failed;
        }
        let returned = lifted_for >= 3 * WINDOW
            && window.excess_over(&self.limited) >= 1.0
            && self.unlimited.excess_over(&self.limited) >= SIGNIFICANT;
        if !returned {
            return if lifted_for >= STEP { Verdict::Failed } else { Verdict::Undecided };
        }
        self.confirmations += 1;
        if self.confirmations == CONFIRMATIONS {
            return Verdict::Succeeded { cheap: false };
        }
        self.restart();
        Verdict::Undecided
    }

    /// Applies `limit` and measures it afresh.
    fn restart(&mut self) {
        self.earlier_cost += mem::take(&mut self.cost);
        (self.limited, self.drained, self.lifted) = (Sample::EMPTY, None, None);
    }
}
