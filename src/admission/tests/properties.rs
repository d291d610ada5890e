//! Random mixes of every policy, fault and live change. [`World::step`] checks the caps.

use fastrand::Rng;

use super::{
    world::{Plan, World, call},
    *,
};

fn random_limits(rng: &mut Rng) -> Limits {
    let max_size = rng.usize(1..8);
    Limits {
        min_size: if rng.u8(..4) == 0 { rng.usize(..=max_size) } else { 0 },
        max_waiting: [0, 3, 1024][rng.usize(..3)],
        acquire_timeout: ms(rng.u64(5..200)),
        critical: rng.u8(..3) == 0,
        reserved: rng.bool().then(|| rng.usize(..=max_size)),
        latency_target: (rng.u8(..3) == 0).then(|| ms(rng.u64(1..30))),
        tenant_max_size: rng.bool().then(|| rng.usize(1..=max_size)),
        breaker: (rng.u8(..3) == 0).then(|| BreakerLimits {
            min_calls: rng.u32(1..10),
            probes: rng.u32(1..3),
            open_for: ms(rng.u64(1..100)),
            failure_rate: 0.3,
            ..BreakerLimits::default()
        }),
        ping_after: ms([0, 20, 500][rng.usize(..3)]),
        fail_fast_after: rng.bool().then(|| ms(rng.u64(..50))),
        slow_after: (max_size >= 4 && rng.bool()).then(|| ms(rng.u64(5..40))),
        queue_target: rng.bool().then(|| ms(rng.u64(1..10))),
        ..Limits::new(max_size)
    }
}

fn random_config(rng: &mut Rng, count: usize) -> (Option<usize>, Vec<Limits>) {
    let workloads: Vec<_> = (0..count).map(|_| random_limits(rng)).collect();
    let shares: usize = workloads.iter().map(Limits::share).sum();
    (rng.bool().then(|| shares + rng.usize(1..4)), workloads)
}

fn random_plan(rng: &mut Rng, workloads: usize) -> Plan {
    Plan {
        tenant: rng.bool().then(|| rng.u32(..3)),
        outcome: if rng.u8(..8) == 0 { Outcome::Failed } else { Outcome::Succeeded },
        statement: rng.u32(..4),
        breaks: rng.u8(..40) == 0,
        gives_up_after: (rng.u8(..5) == 0).then(|| ms(rng.u64(..20))),
        ..call(rng.usize(..workloads), ms(if rng.u8(..20) == 0 { 90 } else { rng.u64(1..40) }))
    }
}

fn run(seed: u64, live_changes: bool) {
    let mut rng = Rng::with_seed(seed);
    let count = rng.usize(1..5);
    let (mut budget, mut workloads) = random_config(&mut rng, count);
    let mut world = World::new(budget, &workloads);
    world.run_with(ms(1500), |world| {
        match rng.u16(..1000) {
            0..2 if live_changes => {
                let count = workloads.len() + rng.usize(..2);
                (budget, workloads) = random_config(&mut rng, count);
                world.generation += rng.u64(..2);
                world.configure(budget, &workloads);
            }
            2..4 => {
                world.connect_fault = Some(
                    [
                        ConnectErrorKind::Transient,
                        ConnectErrorKind::Denied,
                        ConnectErrorKind::Limit,
                    ][rng.usize(..3)],
                )
            }
            4..14 => world.connect_fault = None,
            14..700 => world.arrive(random_plan(&mut rng, workloads.len())),
            _ => {}
        }
        // Whoever could be served has a connection on its way, and a share is always to be had.
        for workload in world.scheduler.workloads() {
            let entitled = workload.stats(world.now).connect_error.is_none()
                && (budget.is_none()
                    || (!live_changes && workload.open() < workload.limits().share()));
            assert!(!entitled || workload.wanted(world.now) == 0, "seed {seed}: a waiter was left");
        }
    });

    // Afterwards no slot is lost: each workload in turn gets all that its limits allow.
    world.connect_fault = None;
    world.run(ms(400));
    let plain: Vec<_> = workloads
        .iter()
        .map(|w| Limits {
            breaker: None,
            latency_target: None,
            slow_after: None,
            queue_target: None,
            fail_fast_after: None,
            acquire_timeout: ms(9000),
            ..*w
        })
        .collect();
    world.generation += 1;
    world.configure(budget, &plain);
    world.run(ms(20));
    for (index, limits) in plain.iter().enumerate() {
        let stats = world.stats(index);
        assert_eq!(
            (stats.in_use, stats.waiting, stats.tenants, stats.slow_in_use),
            (0, 0, 0, 0),
            "seed {seed}"
        );
        let others: usize = plain.iter().map(Limits::share).sum::<usize>() - limits.share();
        let expected =
            budget.map_or(limits.max_size, |budget| limits.max_size.min(budget - others));
        world.keep_busy(call(index, ms(400)), expected);
        world.run(ms(390));
        assert_eq!(world.workload(index).in_use(), expected, "seed {seed}");
        world.run(ms(400));
    }

    world.step(Scheduler::close);
    world.run(ms(10));
    assert!(world.scheduler.is_drained(), "seed {seed}");
}

#[test]
fn caps_budget_and_shares_hold_under_any_mix() {
    (0..80).for_each(|seed| run(seed, false));
}

#[test]
fn they_hold_through_live_changes() {
    (80..160).for_each(|seed| run(seed, true));
}
