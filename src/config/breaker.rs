//! The settings of a circuit breaker.

use std::time::Duration;

use crate::admission::BreakerLimits;

/// When a workload's circuit breaker opens, and how it closes again.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct BreakerConfig(pub(super) BreakerLimits);

impl BreakerConfig {
    /// The share of failed or slow calls that opens it. Defaults to 0.5.
    pub fn failure_rate(mut self, rate: f64) -> Self {
        self.0.failure_rate = rate;
        self
    }

    /// The latency from which a call counts as failed. Off by default.
    pub fn slow_call(mut self, latency: impl Into<Option<Duration>>) -> Self {
        self.0.slow_call = latency.into();
        self
    }

    /// How far back the rate looks. Defaults to 10 s.
    pub fn window(mut self, window: Duration) -> Self {
        self.0.window = window;
        self
    }

    /// It stays closed while the window holds fewer calls. Defaults to 20.
    pub fn min_calls(mut self, calls: u32) -> Self {
        self.0.min_calls = calls;
        self
    }

    /// How long it refuses before it probes. Defaults to 5 s.
    pub fn open_for(mut self, pause: Duration) -> Self {
        self.0.open_for = pause;
        self
    }

    /// The calls let through while half-open. All must succeed. Defaults to 3.
    pub fn probes(mut self, calls: u32) -> Self {
        self.0.probes = calls;
        self
    }
}
