//! What the guard measures: one workload's latencies, and the other workloads' progress.

use std::time::{Duration, Instant};

/// The fraction of calls that a p99 allows over the target.
pub const ALLOWED_FRACTION: f64 = 0.01;

/// A workload that the guard may throttle, as it is at one tick.
#[derive(Clone, Copy, Default)]
pub(crate) struct Other {
    pub in_use: usize,
    pub max_size: usize,
    /// The calls that it has ever finished, and the time for which they held their slots.
    pub finished: u64,
    pub held: Duration,
}

pub(super) struct Window {
    pub began: Progress,
    pub sample: Sample,
}

impl Window {
    pub fn new(others: &[Other], now: Instant) -> Self {
        Self { began: Progress::new(others, now), sample: Sample::EMPTY }
    }
}

/// The other workloads at one moment.
#[derive(Clone)]
pub(super) struct Progress {
    pub at: Instant,
    pub others: Vec<Other>,
}

impl Progress {
    pub fn new(others: &[Other], now: Instant) -> Self {
        Self { at: now, others: others.to_vec() }
    }

    /// The mean seconds that the calls finished since by the workload at `index` held a slot.
    pub fn mean_hold_since(&self, index: usize, other: &Other) -> f64 {
        let before = self.others.get(index).unwrap_or(other);
        let calls = other.finished.saturating_sub(before.finished).max(1);
        other.held.saturating_sub(before.held).as_secs_f64() / calls as f64
    }

    /// The calls a second that the workload at `index` has finished since.
    pub fn rate_since(&self, index: usize, other: &Other, now: Instant) -> f64 {
        let before = self.others.get(index).unwrap_or(other);
        other.finished.saturating_sub(before.finished) as f64
            / (now - self.at).as_secs_f64().max(1e-3)
    }
}

/// Four buckets for each doubling, from 1/256 of the target to 256 times the target.
const BUCKETS: usize = 64;
/// The first bucket of calls over the target.
pub const AT_TARGET: usize = BUCKETS / 2;
/// Leaves a float's exponent and the next two bits, which count quarters of a doubling.
const BUCKET_SHIFT: u32 = 50;
const FIRST_BUCKET: u64 = (1f64.to_bits() >> BUCKET_SHIFT) - AT_TARGET as u64;

/// A histogram of the guarded workload's latencies, and how busy the others were meanwhile.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    buckets: [f64; BUCKETS],
    pub calls: f64,
    pub ticks: f64,
    /// The slots in use by the busiest of the others, summed over `ticks`.
    pub slots: f64,
}

impl Sample {
    pub const EMPTY: Self = Self { buckets: [0.0; BUCKETS], calls: 0.0, ticks: 0.0, slots: 0.0 };

    pub fn of<'a>(windows: impl Iterator<Item = &'a Window>) -> Self {
        let mut sum = Self::EMPTY;
        windows.for_each(|window| sum.add(&window.sample));
        sum
    }

    /// Counts a call that took `ratio` times the target. A bucket includes its upper bound.
    pub fn record(&mut self, ratio: f64) {
        let bucket =
            (ratio.to_bits().saturating_sub(1) >> BUCKET_SHIFT).saturating_sub(FIRST_BUCKET);
        self.buckets[(bucket as usize).min(BUCKETS - 1)] += 1.0;
        self.calls += 1.0;
    }

    pub fn add(&mut self, other: &Self) {
        for bucket in 0..BUCKETS {
            self.buckets[bucket] += other.buckets[bucket];
        }
        self.calls += other.calls;
        self.ticks += other.ticks;
        self.slots += other.slots;
    }

    /// Scales every count, so that what is added later weighs more.
    pub fn fade(&mut self, factor: f64) {
        let totals = [&mut self.calls, &mut self.ticks, &mut self.slots];
        self.buckets.iter_mut().chain(totals).for_each(|count| *count *= factor);
    }

    pub fn mean_slots(&self) -> f64 {
        self.slots / self.ticks.max(1.0)
    }

    /// The calls in `bucket` and above.
    pub fn over(&self, bucket: usize) -> f64 {
        self.buckets[bucket..].iter().sum()
    }

    pub fn fraction_over(&self) -> f64 {
        self.over(AT_TARGET) / self.calls.max(1.0)
    }

    /// The middle of the bucket that holds the p99, as a multiple of the target.
    pub fn p99(&self) -> Option<f64> {
        let bucket =
            (0..BUCKETS).rfind(|&bucket| self.over(bucket) > self.calls * ALLOWED_FRACTION)?;
        let start = (FIRST_BUCKET + bucket as u64) << BUCKET_SHIFT;
        Some(f64::from_bits(start + (1 << (BUCKET_SHIFT - 1))))
    }

    /// By how many standard errors this sample has a larger fraction of slow calls than `other`, or
    /// zero. This is a two-proportion z-test, with "slow" meaning over 1, 2, 4 or 8 times the
    /// target, whichever differs most: a target that is out of reach is missed at any limit.
    pub fn excess_over(&self, other: &Self) -> f64 {
        if self.calls < 1.0 || other.calls < 1.0 {
            return 0.0;
        }
        let excess = |doublings: usize| {
            let bucket = AT_TARGET + 4 * doublings;
            let (ours, theirs) = (self.over(bucket), other.over(bucket));
            let pooled = (ours + theirs) / (self.calls + other.calls);
            let variance = pooled * (1.0 - pooled) * (1.0 / self.calls + 1.0 / other.calls);
            (ours / self.calls - theirs / other.calls) / variance.max(1e-12).sqrt()
        };
        (0..4).map(excess).fold(0.0, f64::max)
    }
}
