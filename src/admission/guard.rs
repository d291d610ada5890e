//! The latency guard: finds the largest limit for the other workloads at which one keeps its p99.
//!
//! It cuts fast and climbs slowly, and remembers the limit that failed so as not to oscillate. If
//! the target is missed even at one slot, it settles for the largest limit that did about as well,
//! which is no limit at all when the workload is slow by itself.

use std::time::{Duration, Instant};

use serde::Serialize;

const WINDOW: Duration = Duration::from_millis(200);
/// Each window adds at most 1 to the debt, so one stall of the machine is never a miss.
const MISSED_AT_DEBT: f64 = 2.5;
/// A mean within this factor of another is no worse.
const ALIKE: f64 = 1.3;
/// The wait before a step up that looks safe.
const QUICK_STEP: Duration = Duration::from_secs(1);
/// The wait before one that does not. It doubles each time that the step fails.
const FIRST_PATIENCE: Duration = Duration::from_secs(8);
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);
/// The limit is dropped once the workload, or the pressure on the limit, has been gone this long.
const LET_GO_AFTER: Duration = Duration::from_secs(2);

/// What the latency guard is doing for a workload that has a `latency_target`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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

/// The workloads that a guard may throttle.
#[derive(Clone, Copy, Default)]
pub(super) struct Others {
    /// The most slots that any one of them has in use.
    pub busiest: usize,
    /// The largest `max_size` among them.
    pub largest: usize,
}

pub(super) struct Guard {
    pub target: Duration,
    window: Sample,
    window_began: Instant,
    /// How far the calls over the target have outrun the 1% that a p99 allows.
    debt: f64,
    since_debt_free: Sample,
    throttle: Option<Throttle>,
    last_over: Instant,
    /// A mean that misses the target, and that no lower limit would improve on.
    tolerated: Option<f64>,
}

struct Throttle {
    limit: usize,
    /// When the others came down to `limit`, and the calls since.
    settled: Option<(Instant, Sample)>,
    /// The limit before the last step up, to return to on a miss.
    fallback: Option<usize>,
    /// The lowest limit known to miss.
    ceiling: Option<usize>,
    patience: Duration,
    /// The limits that missed, largest first, each with the mean under it. `None` is no limit.
    missed: Vec<(Option<usize>, f64)>,
    last_called: Instant,
    last_pressed: Instant,
}

#[derive(Clone, Copy, Default)]
struct Sample {
    calls: u64,
    over: u64,
    over_half: u64,
    total: Duration,
    busiest: usize,
}

impl Sample {
    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.over += other.over;
        self.over_half += other.over_half;
        self.total += other.total;
        self.busiest = self.busiest.max(other.busiest);
    }

    fn mean(&self) -> f64 {
        self.total.as_secs_f64() / self.calls as f64
    }
}

impl Guard {
    pub fn new(target: Duration, now: Instant) -> Self {
        Self {
            target,
            window: Sample::default(),
            window_began: now,
            debt: 0.0,
            since_debt_free: Sample::default(),
            last_over: now,
            throttle: None,
            tolerated: None,
        }
    }

    pub fn limit(&self) -> Option<usize> {
        self.throttle.as_ref().map(|throttle| throttle.limit)
    }

    pub fn state(&self) -> GuardState {
        match (&self.throttle, self.tolerated) {
            (Some(_), _) => GuardState::Throttling,
            (None, Some(_)) => GuardState::NotHelping,
            (None, None) => GuardState::Watching,
        }
    }

    pub fn record(&mut self, latency: Duration) {
        self.window.calls += 1;
        self.window.over += u64::from(latency > self.target);
        self.window.over_half += u64::from(latency * 2 > self.target);
        self.window.total += latency;
    }

    /// `busy` says whether the guarded workload has a call under way.
    pub fn tick(&mut self, busy: bool, others: Others, now: Instant) {
        self.window.busiest = self.window.busiest.max(others.busiest);
        if let Some(throttle) = &mut self.throttle {
            if busy || self.window.calls > 0 {
                throttle.last_called = now;
            }
            if others.busiest >= throttle.limit {
                throttle.last_pressed = now;
            }
            if now - throttle.last_called.min(throttle.last_pressed) >= LET_GO_AFTER {
                *self = Self::new(self.target, now);
            }
        }
        if now - self.last_over >= LET_GO_AFTER && self.throttle.is_none() {
            self.tolerated = None;
        }
        if now - self.window_began >= WINDOW {
            self.window_began = now;
            let next = Sample { busiest: others.busiest, ..Sample::default() };
            let window = std::mem::replace(&mut self.window, next);
            // Running work is never killed, so a cut says nothing until that work has ended.
            if window.calls > 0 && self.limit().is_none_or(|limit| window.busiest <= limit) {
                self.judge(&window, others.largest, now);
            }
        }
    }

    fn judge(&mut self, window: &Sample, largest: usize, now: Instant) {
        let allowed = window.calls as f64 / 100.0;
        let excess = (window.over as f64 - allowed) / (2.0 * allowed).max(2.0);
        self.debt = (self.debt + excess.min(1.0)).max(0.0);
        self.since_debt_free.add(window);
        if excess > 0.0 {
            self.last_over = now;
        }
        if self.debt == 0.0 {
            self.since_debt_free = Sample::default();
        } else if self.debt >= MISSED_AT_DEBT {
            self.debt = 0.0;
            let miss = std::mem::take(&mut self.since_debt_free);
            if !self.tolerates(&miss) {
                return self.cut(&miss, now);
            }
        }
        self.climb(window, largest, now);
    }

    /// A much lower mean is a new load too, which throttling may well help.
    fn tolerates(&self, sample: &Sample) -> bool {
        self.tolerated.is_some_and(|mean| (mean / 2.0..=mean * ALIKE).contains(&sample.mean()))
    }

    fn cut(&mut self, miss: &Sample, now: Instant) {
        let limit = self.limit();
        let current = limit.unwrap_or(miss.busiest);
        if limit.is_none() && current <= 1 {
            return;
        }
        let throttle = self.throttle.get_or_insert(Throttle {
            limit: current,
            settled: None,
            fallback: None,
            ceiling: None,
            patience: FIRST_PATIENCE,
            missed: Vec::new(),
            last_called: now,
            last_pressed: now,
        });
        throttle.settled = None;
        throttle.missed.retain(|(tried, _)| tried.is_none_or(|tried| tried > current));
        throttle.missed.push((limit, miss.mean()));
        if let Some(fallback) = throttle.fallback.take() {
            throttle.ceiling = Some(current);
            throttle.limit = fallback;
            throttle.patience = (throttle.patience * 2).min(LONGEST_PATIENCE);
        } else if current > 1 {
            let badly = miss.over * 10 > miss.calls;
            throttle.ceiling = Some(current);
            // One slot can leave the server half idle, so two get their turn first.
            throttle.limit = (current / if badly { 4 } else { 2 }).max(2).min(current - 1);
        } else {
            let enough =
                throttle.missed.iter().copied().find(|(_, mean)| *mean <= miss.mean() * ALIKE);
            self.tolerated = enough.map(|(_, mean)| mean.max(miss.mean()));
            match enough {
                Some((Some(limit), _)) => {
                    throttle.limit = limit;
                    throttle.ceiling = Some(limit + 1);
                }
                _ => self.throttle = None,
            }
        }
    }

    fn climb(&mut self, window: &Sample, largest: usize, now: Instant) {
        let Some(throttle) = &mut self.throttle else { return };
        let (since, sample) = throttle.settled.get_or_insert((now, Sample::default()));
        sample.add(window);
        let (held, sample) = (now - *since, *sample);
        let met = sample.over * 100 <= sample.calls;
        let alike = self.tolerated.is_some_and(|mean| sample.mean() <= mean * ALIKE);
        let has_room = sample.over_half * 100 <= sample.calls;

        let stride = throttle.limit + (throttle.limit / 2).max(1);
        let safe = throttle.ceiling.map_or(stride, |ceiling| stride.min(ceiling - 1));
        let looks_safe = safe > throttle.limit && (has_room || throttle.ceiling.is_none());
        if held < if looks_safe { QUICK_STEP } else { throttle.patience } {
            return;
        }
        throttle.settled = None;
        if met {
            self.tolerated = None;
        } else if !alike {
            return;
        }
        let next = if looks_safe { safe } else { throttle.limit + 1 };
        if throttle.limit >= largest {
            self.throttle = None;
            return;
        }
        // It has just held at the limit that once failed, so the load has changed.
        if throttle.ceiling.take_if(|ceiling| throttle.limit >= *ceiling).is_some() {
            throttle.patience = FIRST_PATIENCE;
        }
        throttle.fallback = Some(std::mem::replace(&mut throttle.limit, next.min(largest)));
    }
}
