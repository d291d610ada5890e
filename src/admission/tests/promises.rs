//! One promise a test.

use super::{
    world::{Plan, World, call},
    *,
};
use crate::admission::{
    effects::{Action, Effects},
    scheduler::Settings,
};

fn sized(max_size: usize) -> Limits {
    Limits { acquire_timeout: ms(1000), ..Limits::new(max_size) }
}

#[test]
fn a_full_workload_refuses_without_touching_the_others() {
    let mut world = World::new(None, &[Limits { max_waiting: 1, ..sized(2) }, sized(1)]);
    (0..4).for_each(|_| world.arrive(call(0, ms(5000))));
    assert_eq!(world.reasons(), [Reason::QueueFull]);
    world.arrive(call(1, ms(1)));
    world.run(ms(1000));
    assert_eq!(world.reasons(), [Reason::QueueFull, Reason::TimedOut]);
    assert_eq!(world.granted.iter().map(|plan| plan.workload).collect::<Vec<_>>(), [0, 0, 1]);
}

#[test]
fn with_no_queue_callers_still_wait_for_a_free_slots_connect() {
    let mut world = World::new(None, &[Limits { max_waiting: 0, ..sized(2) }]);
    (0..3).for_each(|_| world.arrive(call(0, ms(50))));
    world.run(ms(10));
    assert_eq!((world.granted.len(), world.reasons()), (2, vec![Reason::QueueFull]));
}

#[test]
fn waiters_are_served_in_the_order_they_came() {
    let mut world = World::new(None, &[sized(1)]);
    (1..=20).for_each(|n| world.arrive(call(0, ms(n))));
    world.run(ms(500));
    assert_eq!(
        world.granted.iter().map(|plan| plan.hold).collect::<Vec<_>>(),
        (1..=20).map(ms).collect::<Vec<_>>()
    );
}

#[test]
fn those_who_leave_the_line_change_nobodys_turn() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let mut world = World::new(None, &[sized(1)]);
        world.arrive(call(0, ms(30)));
        let gives_up_after = |rng: &mut fastrand::Rng| rng.bool().then(|| ms(rng.u64(..20)));
        let plans: Vec<_> = (1..=12)
            .map(|n| Plan { gives_up_after: gives_up_after(&mut rng), ..call(0, ms(n)) })
            .collect();
        for &plan in &plans {
            world.arrive(plan);
            world.run(ms(rng.u64(..2)));
        }
        world.run(ms(200));
        let stayed = plans.iter().filter(|plan| plan.gives_up_after.is_none());
        assert!(world.granted[1..].iter().map(|plan| plan.hold).eq(stayed.map(|plan| plan.hold)));
    }
}

#[test]
fn connects_that_outlast_their_callers_still_fill_the_pool() {
    let mut world = World::new(None, &[Limits { acquire_timeout: ms(50), ..sized(3) }]);
    world.connect_takes = ms(200);
    (0..3).for_each(|_| world.arrive(call(0, ms(1))));
    world.run(ms(210));
    assert_eq!((world.reasons(), world.workload(0).idle()), (vec![Reason::TimedOut; 3], 3));
}

#[test]
fn reconnects_back_off_and_go_on_without_callers() {
    let mut world = World::new(None, &[sized(10)]);
    world.connect_fault = Some(ConnectErrorKind::Transient);
    world.arrive(call(0, ms(1)));
    world.run(ms(999));
    assert_eq!(world.reasons(), [], "it waits until acquire_timeout");
    world.run(ms(1));
    assert_eq!(world.reasons(), [Reason::Unreachable]);
    let while_waiting = std::mem::take(&mut world.connects);
    world.run(ms(10_000));
    assert!(
        (10..20).contains(&while_waiting) && (10..20).contains(&world.connects),
        "{while_waiting}, {}",
        world.connects
    );
    world.connect_fault = None;
    world.run(ms(1100));
    assert!(!world.workload(0).is_unreachable(world.now));
}

#[test]
fn an_outage_is_waited_out_unless_it_is_permanent_or_fail_fast_after_is_set() {
    for (kind, fail_fast_after, rejected_within) in [
        (ConnectErrorKind::Transient, None, None),
        (ConnectErrorKind::Transient, Some(ms(200)), Some(ms(260))),
        (ConnectErrorKind::Denied, None, Some(ms(50))),
    ] {
        let mut world = World::new(None, &[Limits { fail_fast_after, ..sized(3) }]);
        world.connect_fault = Some(kind);
        world.keep_busy(call(0, ms(1)), 5);
        world.run(rejected_within.unwrap_or(ms(800)));
        world.connect_fault = None;
        world.run(ms(150));
        assert_eq!(world.granted.len(), if rejected_within.is_some() { 0 } else { 5 }, "{kind:?}");
    }
}

#[test]
fn a_connect_with_old_settings_is_not_charged_to_the_new_ones() {
    let mut world = World::new(None, &[sized(1)]);
    let mut effects = Effects::at(world.now);
    let limits = Limits { min_size: 1, ..sized(1) };
    let settings = |generation| [Settings { limits, generation, login: 0 }];
    world.scheduler.configure(None, &settings(0), &mut effects);
    let Some(Action::Open(attempt)) = effects.actions.pop() else { panic!("no connect") };
    world.scheduler.configure(None, &settings(1), &mut effects);
    world.scheduler.connect_failed(attempt, 0, (ConnectErrorKind::Denied, ()), &mut effects);
    assert!(world.stats(0).connect_error.is_none());
}

#[test]
fn on_a_read_only_server_one_connection_is_replaced_a_second_until_one_can_write() {
    let mut world = World::new(None, &[sized(8)]);
    world.read_only = true;
    let busy = |world: &mut World| world.keep_busy(call(0, ms(5)), 8);
    world.run_with(ms(5500), busy);
    assert_eq!((world.stats(0).read_only, world.connects, world.reasons()), (true, 8 + 5, vec![]));
    world.read_only = false;
    world.run_with(ms(1100), busy);
    assert_eq!((world.stats(0).read_only, world.connects), (false, 8 + 5 + 8));
}

#[test]
fn failing_connects_do_not_stop_the_connections_that_work() {
    for fault in [ConnectErrorKind::Limit, ConnectErrorKind::Denied] {
        let mut world = World::new(None, &[sized(5)]);
        world.arrive(call(0, ms(1)));
        world.run(ms(10));
        world.connect_fault = Some(fault);
        world.run_with(ms(3000), |world| world.keep_busy(call(0, ms(10)), 5));
        assert_eq!(world.reasons(), []);
        assert!(world.granted.len() > 250 && world.connects < 100, "{}", world.connects);
    }
}

#[test]
fn a_lower_cap_holds_for_the_very_next_grant() {
    let mut world = World::new(None, &[sized(10)]);
    world.keep_busy(call(0, ms(5)), 10);
    world.run(ms(20));
    world.configure(None, &[sized(2)]);
    world.keep_busy(call(0, ms(100)), 10);
    world.run(ms(20));
    assert_eq!((world.workload(0).in_use(), world.workload(0).open()), (2, 2));
}

#[test]
fn a_tenant_fills_neither_the_slots_nor_the_queue() {
    let mut world =
        World::new(None, &[Limits { tenant_max_size: Some(1), max_waiting: 8, ..sized(2) }]);
    let from = |tenant| Plan { tenant: Some(tenant), ..call(0, ms(10)) };
    (0..20).for_each(|_| world.arrive(from(1)));
    assert_eq!(world.reasons(), [Reason::TenantLimit; 15]);
    world.run(ms(5));
    assert_eq!(world.workload(0).in_use(), 1);
    world.arrive(from(2));
    world.run(ms(4));
    assert_eq!(world.workload(0).in_use(), 2);
}

#[test]
fn waiting_tenants_take_turns() {
    let mut world = World::new(None, &[Limits { tenant_max_size: Some(1), ..sized(1) }]);
    for tenant in [1, 1, 1, 2, 2, 2, 3, 3, 3] {
        world.arrive(Plan { tenant: Some(tenant), ..call(0, ms(2)) });
    }
    world.run(ms(100));
    assert_eq!(
        world.granted.iter().filter_map(|plan| plan.tenant).collect::<Vec<_>>(),
        [1, 2, 3, 1, 2, 3, 1, 2, 3]
    );
    assert_eq!(world.stats(0).tenants, 0);
}

#[test]
fn the_breaker_opens_probes_and_closes() {
    let breaker =
        BreakerLimits { min_calls: 4, probes: 2, open_for: ms(500), ..BreakerLimits::default() };
    let mut world = World::new(None, &[Limits { breaker: Some(breaker), ..sized(10) }]);
    let state = |world: &World| world.stats(0).breaker.unwrap();
    let failing = Plan { outcome: Outcome::Failed, ..call(0, ms(5)) };
    // A straggler that ends while it is half-open is no probe.
    world.arrive(Plan { hold: ms(630), ..failing });
    world.keep_busy(failing, 4);
    world.run(ms(20));
    assert_eq!(state(&world), BreakerState::Closed);
    world.arrive(failing);
    world.run(ms(20));
    world.arrive(failing);
    assert_eq!((state(&world), world.reasons()), (BreakerState::Open, vec![Reason::BreakerOpen]));

    world.run(ms(650));
    assert_eq!(state(&world), BreakerState::HalfOpen);
    world.arrive(failing);
    world.run(ms(20));
    assert_eq!(state(&world), BreakerState::Open);

    world.run(ms(550));
    world.keep_busy(call(0, ms(5)), 5);
    assert_eq!(world.reasons().len(), 1 + 3);
    world.run(ms(20));
    assert_eq!(state(&world), BreakerState::Closed);
}

#[test]
fn the_breaker_counts_slow_calls_and_forgets_old_ones() {
    let breaker = BreakerLimits {
        min_calls: 4,
        slow_call: Some(ms(50)),
        window: ms(1000),
        ..BreakerLimits::default()
    };
    let mut world = World::new(None, &[Limits { breaker: Some(breaker), ..sized(10) }]);
    for (slow, expected) in
        [(3, BreakerState::Closed), (3, BreakerState::Closed), (4, BreakerState::Open)]
    {
        world.keep_busy(call(0, ms(60)), slow);
        world.run(ms(1200));
        assert_eq!(world.stats(0).breaker, Some(expected));
    }
}

#[test]
fn spare_budget_goes_to_the_critical_then_evenly_and_then_stays_put() {
    let critical = Limits { critical: true, reserved: Some(1), ..sized(4) };
    let mut world = World::new(Some(11), &[sized(10), sized(10), critical]);
    let open = |world: &World| [0, 1, 2].map(|workload| world.workload(workload).open());
    let busy = |workloads| {
        move |world: &mut World| (0..workloads).for_each(|w| world.keep_busy(call(w, ms(7)), 20))
    };
    world.run_with(ms(500), busy(1));
    assert_eq!(open(&world), [9, 0, 0]);
    world.run_with(ms(500), busy(2));
    assert_eq!(open(&world), [5, 5, 0]);
    world.run_with(ms(500), busy(3));
    assert_eq!(
        (
            open(&world)[0] + open(&world)[1],
            open(&world)[0].abs_diff(open(&world)[1]),
            open(&world)[2]
        ),
        (7, 1, 4)
    );
    let connects = world.connects;
    world.run_with(ms(3000), busy(3));
    assert_eq!(world.connects, connects);
}

#[test]
fn a_workload_that_reserves_nothing_still_gets_a_turn() {
    let nothing = Limits { reserved: Some(0), ..sized(1) };
    let mut world = World::new(Some(1), &[nothing, nothing]);
    world.run_with(ms(3000), |world| {
        (0..2).for_each(|workload| world.keep_busy(call(workload, ms(5)), 3))
    });
    let second = world.granted.iter().filter(|plan| plan.workload == 1).count();
    assert!(second * 3 > world.granted.len() && world.connects < 15 && world.reasons().is_empty());
}
