//! Runs each latency guard, and applies its limit to the workloads that it may throttle.

use std::time::Instant;

use super::{guard::Other, types::Pooled, workload::WorkloadState};

pub(super) fn run_guards<C: Pooled>(workloads: &mut [WorkloadState<C>], now: Instant) {
    let mut throttles = vec![None; workloads.len()];
    for index in 0..workloads.len() {
        let Some(limit) = workloads[index].guard_mut().map(|guard| guard.limit()) else { continue };
        let guarded = &workloads[index];
        let (id, server) = (guarded.id(), guarded.server());
        let is_busy = guarded.in_use() > guarded.carved();
        let may_throttle = |other: &WorkloadState<C>| {
            other.id() != id
                && !other.limits().critical
                && other.server().is_none_or(|it| Some(it) == server)
        };
        let describe = |other: &WorkloadState<C>| {
            if !may_throttle(other) {
                return Other::default();
            }
            // No limit takes a workload below its reserved slots, so the guard must not wait for that.
            let in_use = other.in_use() - other.carved();
            let limit = limit.filter(|_| in_use <= other.limits().reserved());
            Other {
                in_use: limit.map_or(in_use, |limit| in_use.min(limit)),
                max_size: other.limits().max_size,
                finished: other.counters().calls,
                held: other.counters().held,
            }
        };
        let others: Vec<_> = workloads.iter().map(describe).collect();
        let Some(guard) = workloads[index].guard_mut() else { continue };
        guard.tick(is_busy, &others, now);
        let limit = guard.limit();
        for (_, throttle) in
            workloads.iter().zip(&mut throttles).filter(|(other, _)| may_throttle(other))
        {
            *throttle = limit.into_iter().chain(*throttle).min();
        }
    }
    workloads
        .iter_mut()
        .zip(throttles)
        .for_each(|(workload, throttle)| workload.set_throttle(throttle));
}
