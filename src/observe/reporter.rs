//! Turns changes in a workload's state into gauges and log lines, at a bounded rate.

use std::time::{Duration, Instant};

use tracing::{info, warn};

use crate::{
    BreakerState, GuardState, Reason, admission::Standing, core::Core, postgres::Cause,
    workload::Workload,
};

const QUIET_FOR: Duration = Duration::from_secs(10);

/// What was last said of one workload.
#[derive(Default)]
pub(crate) struct Reporter {
    rejections: [u64; Reason::ALL.len()],
    rejections_told: Option<Instant>,
    failing: bool,
    failure_told: Option<Instant>,
    breaker: Option<BreakerState>,
    guard: Option<GuardState>,
}

/// Whether it is time to speak again. If so, this counts as having spoken.
fn may_tell(last: &mut Option<Instant>, now: Instant) -> bool {
    let due = last.is_none_or(|at| now - at >= QUIET_FOR);
    if due {
        *last = Some(now);
    }
    due
}

impl Reporter {
    pub fn report(&mut self, core: &Core, workload: &Workload) {
        let now = Instant::now();
        let mut ledger = core.ledger();
        let (standing, overdue) =
            (ledger.standing(workload.id, now), ledger.newly_overdue(workload.id, now));
        drop(ledger);
        workload.metrics.publish(&standing, now);

        let workload = &*workload.name;
        for holder in overdue {
            warn!(workload, "a slot is held past hold_warning, by {holder}");
        }
        self.tell_rejections(workload, &standing, now);
        match &standing.failure {
            Some((_, error)) if may_tell(&mut self.failure_told, now) => {
                self.failing = true;
                warn!(workload, %error, "cannot connect");
            }
            None if std::mem::take(&mut self.failing) => info!(workload, "connects no longer fail"),
            _ => {}
        }
        match (std::mem::replace(&mut self.breaker, standing.breaker), standing.breaker) {
            (Some(BreakerState::Closed), Some(BreakerState::Open)) => {
                warn!(workload, "the circuit breaker opened")
            }
            (Some(BreakerState::HalfOpen | BreakerState::Open), Some(BreakerState::Closed)) => {
                info!(workload, "the circuit breaker closed")
            }
            _ => {}
        }
        if std::mem::replace(&mut self.guard, standing.guard)
            .is_some_and(|was| Some(was) != standing.guard)
        {
            info!(workload, state = ?standing.guard, "the latency guard changed state");
        }
    }

    fn tell_rejections(&mut self, workload: &str, standing: &Standing<Cause>, now: Instant) {
        let totals = standing.tally.rejections;
        if totals == self.rejections || !may_tell(&mut self.rejections_told, now) {
            return;
        }
        let told = std::mem::replace(&mut self.rejections, totals);
        let new =
            Reason::ALL.map(|reason| (reason, totals[reason as usize] - told[reason as usize]));
        let new: Vec<_> = new
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(reason, count)| format!("{count} {}", reason.as_str()))
            .collect();
        warn!(
            workload,
            in_use = standing.in_use,
            waiting = standing.waiting,
            "refused callers: {}",
            new.join(", ")
        );
    }
}
