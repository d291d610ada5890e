//! The numbers that admission works to.

use std::time::Duration;

/// The largest `max_size`.
pub(crate) const MAX_SIZE: usize = 10_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub max_size: usize,
    pub min_size: usize,
    pub max_waiting: usize,
    pub acquire_timeout: Duration,
    pub hold_warning: Option<Duration>,
    pub critical: bool,
    pub reserved: Option<usize>,
    pub latency_target: Option<Duration>,
    pub tenant_max_size: Option<usize>,
    pub breaker: Option<BreakerLimits>,
}

impl Limits {
    pub fn new(max_size: usize) -> Self {
        Self {
            max_size,
            min_size: 0,
            max_waiting: 1024,
            acquire_timeout: Duration::from_secs(5),
            hold_warning: Some(Duration::from_secs(60)),
            critical: false,
            reserved: None,
            latency_target: None,
            tenant_max_size: None,
            breaker: None,
        }
    }

    pub fn reserved(&self) -> usize {
        self.reserved.unwrap_or(if self.critical { self.max_size } else { 1 })
    }

    /// The part of the budget that nobody else may take. Warm connections are never given up.
    pub fn share(&self) -> usize {
        self.reserved().max(self.min_size)
    }

    /// A tenant gets the same part of the queue as of the slots.
    pub fn tenant_max_waiting(&self, tenant_max_size: usize) -> usize {
        let part = self.max_waiting as u64 * tenant_max_size as u64 / self.max_size as u64;
        (part as usize).max(usize::from(self.max_waiting > 1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BreakerLimits {
    pub failure_rate: f64,
    pub slow_call: Option<Duration>,
    pub window: Duration,
    pub min_calls: u32,
    pub open_for: Duration,
    pub probes: u32,
}

impl Default for BreakerLimits {
    fn default() -> Self {
        Self {
            failure_rate: 0.5,
            slow_call: None,
            window: Duration::from_secs(10),
            min_calls: 20,
            open_for: Duration::from_secs(5),
            probes: 3,
        }
    }
}
