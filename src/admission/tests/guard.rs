//! The latency guard against models of a server.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    world::{World, call},
    *,
};
use crate::admission::guard::{Guard, Other};

const CHECKOUT: usize = 0;
const REPORTING: usize = 1;

fn shop() -> World {
    let checkout = Limits { critical: true, latency_target: Some(ms(10)), ..Limits::new(50) };
    World::new(None, &[checkout, Limits { acquire_timeout: ms(60_000), ..Limits::new(10) }])
}

/// Floods reporting, and gives its limit at each 100 ms. `latency` is checkout's, in milliseconds,
/// from the number of reports that run.
fn flood(world: &mut World, seconds: u64, mut latency: impl FnMut(u64) -> u64) -> Vec<usize> {
    let (mut limits, mut now) = (Vec::new(), 0);
    world.run_with(ms(seconds * 1000), |world| {
        now += 1;
        world.keep_busy(call(REPORTING, ms(300)), 12);
        if now % 5 == 0 {
            world.arrive(call(CHECKOUT, ms(latency(world.workload(REPORTING).in_use() as u64))));
        }
        if now % 100 == 0 {
            limits.push(world.workload(REPORTING).limit());
        }
    });
    limits
}

#[test]
fn it_finds_the_largest_limit_that_meets_the_target_and_stays_there() {
    for best in [1, 2, 3, 6] {
        let limits = flood(&mut shop(), 100, |reports| if reports <= best { 3 } else { 25 });
        assert!(limits[..30].iter().any(|&limit| limit <= best as usize), "{best}: {limits:?}");
        let astray = limits[200..].iter().filter(|&&limit| limit != best as usize).count();
        assert!(astray < 40, "{best}: {limits:?}");
    }
}

#[test]
fn a_flood_that_does_no_harm_keeps_every_slot_despite_stray_slow_calls() {
    let mut rng = Rng::with_seed(7);
    let limits = flood(&mut shop(), 60, |_| if rng.u16(..400) == 0 { 30 } else { 2 });
    assert!(limits.iter().all(|&limit| limit == 10), "{limits:?}");
}

#[test]
fn it_lets_go_of_a_workload_that_is_slow_by_itself() {
    let mut world = shop();
    let limits = flood(&mut world, 90, |_| 50);
    assert!(limits.contains(&1) && limits[40..].iter().all(|&limit| limit == 10), "{limits:?}");
    assert_eq!(world.stats(CHECKOUT).guard, Some(GuardState::NotHelping));
}

#[test]
fn for_a_target_out_of_reach_it_throttles_only_as_far_as_helps() {
    let limits = flood(&mut shop(), 60, |reports| 15 * reports.max(2) / 2);
    assert!(limits[50..].iter().filter(|&&limit| limit != 2).count() < 50, "{limits:?}");
}

#[test]
fn a_stall_that_it_could_not_help_does_not_blind_it_to_a_flood() {
    let mut world = shop();
    flood(&mut world, 5, |_| 200);
    assert_eq!(flood(&mut world, 4, |reports| 4 * reports.max(1)).last(), Some(&2));
}

#[test]
fn capacity_comes_back_when_the_harm_ends() {
    let mut world = shop();
    assert_eq!(flood(&mut world, 5, |reports| 4 * reports.max(1)).last(), Some(&2));
    assert_eq!(flood(&mut world, 20, |_| 2).last(), Some(&10));
}

#[test]
fn capacity_comes_back_when_the_guarded_workload_goes_idle() {
    let mut world = shop();
    flood(&mut world, 5, |reports| 4 * reports.max(1));
    world.run_with(ms(2500), |world| world.keep_busy(call(REPORTING, ms(300)), 12));
    assert_eq!(world.workload(REPORTING).in_use(), 10);
}

/// The step of a [`Load`], in seconds.
const STEP: f64 = 0.01;
/// Checkout's p99 in milliseconds under a CPU flood that is not throttled, and its target.
const FLOODED_P99: f64 = 10.0;
const TARGET: f64 = 0.4 * FLOODED_P99;

fn exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

/// A number in the range, with each order of magnitude equally likely.
fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

/// A noisy load on a bare guard, which is quick enough to run for many seeds. Times are in
/// seconds, and checkout's latencies in milliseconds.
#[derive(Clone, Copy, Debug, Default)]
struct Load {
    seconds: f64,
    checkout_rate: f64,
    /// The fraction of checkouts that are slow by themselves, and the least that those take.
    stray_fraction: f64,
    stray_latency: f64,
    /// The mean time between blips, each of which slows half of the checkouts for up to a second.
    blip_every: Option<f64>,
    /// The other workload's slots, and those of them that hold idle leases for ever.
    slots: usize,
    idle_leases: usize,
    /// Its calls arrive in an open loop, and give up after `acquire_timeout`.
    rate: f64,
    acquire_timeout: f64,
    hold: f64,
    holds_vary: bool,
    flood: Option<CpuFlood>,
}

/// From `starts` on, the other workload is always busy, and its calls share two cores.
#[derive(Clone, Copy, Debug)]
struct CpuFlood {
    starts: f64,
    /// The CPU time of one report.
    cpu: f64,
    /// The fraction of checkouts over the target with ten reports running, and with two.
    fraction_at_ten: f64,
    fraction_at_two: f64,
}

impl CpuFlood {
    /// Some checkouts wait for a core, for a time that is exponentially distributed.
    fn delay(&self, reports: usize, rng: &mut Rng) -> f64 {
        let crowding = (reports.saturating_sub(2) as f64 / 8.0).sqrt();
        let mean_at_ten = (FLOODED_P99 - TARGET) / (self.fraction_at_ten / 0.01).ln();
        let mean = 1.2 + (mean_at_ten - 1.2) * crowding;
        let fraction =
            self.fraction_at_two + (self.fraction_at_ten - self.fraction_at_two) * crowding;
        let waits = reports >= 2 && rng.f64() < fraction * ((TARGET - 0.5) / mean).exp();
        if waits { mean * exponential(rng) } else { 0.0 }
    }
}

#[derive(Default)]
struct Run {
    /// The other workload's calls that arrived, and those that timed out.
    arrived: f64,
    rejected: f64,
    /// From 3 s into the flood: checkout's latencies without strays, and reports finished.
    latencies: Vec<f64>,
    reports: f64,
}

impl Run {
    fn p99(&mut self) -> f64 {
        let rank = self.latencies.len() * 99 / 100;
        *self.latencies.select_nth_unstable_by(rank, f64::total_cmp).1
    }
}

impl Load {
    /// Checkout is slow by itself, beside a workload that only sleeps and is near its capacity.
    fn harmless(rng: &mut Rng) -> Self {
        let (slots, hold) = ([10, 20, 20, 40][rng.usize(..4)], between(rng, 0.02, 4.0));
        Self {
            seconds: 60.0,
            checkout_rate: between(rng, 20.0, 1000.0),
            stray_fraction: between(rng, 0.015, 0.1),
            stray_latency: TARGET * between(rng, 1.0, 20.0),
            slots,
            rate: (0.7 + 0.2 * rng.f64()) * slots as f64 / hold,
            acquire_timeout: between(rng, 0.05, 0.5),
            hold,
            holds_vary: rng.bool(),
            ..Self::default()
        }
    }

    /// The floods of the benchmark: 8 to 80 reports a second, against 200 to 1,000 checkouts.
    fn flooded(starts: f64, rng: &mut Rng) -> Self {
        let flood = CpuFlood {
            starts,
            cpu: between(rng, 0.025, 0.25),
            fraction_at_ten: between(rng, 0.03, 0.15),
            fraction_at_two: between(rng, 0.004, 0.013),
        };
        Self {
            seconds: starts + 8.0,
            checkout_rate: between(rng, 200.0, 1000.0),
            slots: 10,
            flood: Some(flood),
            ..Self::default()
        }
    }

    /// The other workload's arrivals and holds are the same with and without the guard.
    fn run(&self, seed: u64, guarded: bool) -> Run {
        let (mut rng, mut other_rng) = (Rng::with_seed(seed), Rng::with_seed(!seed));
        let start = Instant::now();
        let mut guard = Guard::new(Duration::from_secs_f64(TARGET / 1e3), start);
        let (mut run, mut finished) = (Run::default(), 0);
        let mut held = 0.0;
        let (mut waiting, mut running) = (VecDeque::new(), Vec::<(f64, f64)>::new());
        let mut next_arrival = exponential(&mut other_rng) / self.rate;
        let (mut next_checkout, mut blip_ends) = (0.0, 0.0);

        for step in 1..=(self.seconds / STEP) as u64 {
            let now = step as f64 * STEP;
            let flood = self.flood.filter(|flood| now >= flood.starts);
            let counted = flood.is_some_and(|flood| now >= flood.starts + 3.0);

            let speed = if flood.is_some() { (2.0 / running.len() as f64).min(1.0) } else { 1.0 };
            let mut spare = Vec::new();
            running.retain_mut(|(began, left)| {
                *left -= STEP * speed;
                if *left <= 0.0 {
                    finished += 1;
                    held += now - *began;
                    run.reports += f64::from(counted);
                    spare.push(*left);
                }
                *left > 0.0
            });
            while next_arrival <= now && flood.is_none() {
                let scale = if self.holds_vary { exponential(&mut other_rng) } else { 1.0 };
                waiting.push_back((next_arrival, self.hold * scale));
                run.arrived += 1.0;
                next_arrival += exponential(&mut other_rng) / self.rate;
            }
            while waiting.front().is_some_and(|(at, _)| now - at > self.acquire_timeout) {
                waiting.pop_front();
                run.rejected += 1.0;
            }
            let limit = guard.limit().map_or(self.slots, |limit| limit.min(self.slots));
            while running.len() + self.idle_leases < limit {
                let report = flood.map(|flood| flood.cpu * (0.8 + 0.4 * other_rng.f64()));
                let Some(work) = report.or_else(|| Some(waiting.pop_front()?.1)) else { break };
                // A call starts as the one before it ends, part of the way through the step.
                running.push((now, work + spare.pop().unwrap_or(0.0)));
            }
            let in_use = running.len() + self.idle_leases;

            if self.blip_every.is_some_and(|every| rng.f64() < STEP / every) {
                blip_ends = now + between(&mut rng, 0.1, 1.0);
            }
            while next_checkout <= now && (guarded || flood.is_some()) {
                next_checkout += 1.0 / self.checkout_rate;
                let mut latency = 0.3 + 0.4 * rng.f64();
                latency += flood.map_or(0.0, |flood| flood.delay(in_use, &mut rng));
                if counted {
                    run.latencies.push(latency);
                }
                if rng.f64() < if now < blip_ends { 0.5 } else { self.stray_fraction } {
                    // A Pareto distribution, for its heavy tail.
                    latency += self.stray_latency / (1.0 - rng.f64()).powf(0.7);
                }
                if guarded {
                    guard.record(Duration::from_nanos((latency * 1e6) as u64));
                }
            }
            if !guarded && flood.is_none() {
                next_checkout = now;
            }
            if guarded && step % 5 == 0 {
                let held = Duration::from_secs_f64(held);
                let other = Other { in_use, max_size: self.slots, finished, held };
                guard.tick(true, &[other], start + ms(10 * step));
            }
        }
        run
    }
}

const SEEDS: u64 = 60;

/// Asserts that the guard costs the other workload under 5% of its calls, for every seed.
fn assert_harmless(load: impl Fn(&mut Rng) -> Load) {
    let mut failures = Vec::new();
    for seed in 0..SEEDS {
        let load = load(&mut Rng::with_seed(seed));
        let (guarded, control) = (load.run(seed, true), load.run(seed, false));
        let cost = (guarded.rejected - control.rejected) / control.arrived;
        if cost >= 0.05 {
            failures.push(format!("seed {seed} lost {cost:.3}: {load:.2?}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Asserts that 3 s into the flood, the p99 is halved and 70% of the reports still finish. Five
/// seconds of calls give only a rough p99, so one seed in ten may miss.
fn assert_protects(load: impl Fn(&mut Rng) -> Load) {
    let mut failures = Vec::new();
    for seed in 0..SEEDS {
        let load = load(&mut Rng::with_seed(seed));
        let (mut guarded, mut control) = (load.run(seed, true), load.run(seed, false));
        let (p99, reports) = (guarded.p99() / control.p99(), guarded.reports / control.reports);
        if p99 > 0.5 || reports < 0.7 {
            failures.push(format!("seed {seed}, p99 {p99:.2}, reports {reports:.2}: {load:.3?}"));
        }
    }
    assert!(failures.len() as u64 <= SEEDS / 10, "{}", failures.join("\n"));
}

#[test]
fn stray_slow_calls_cost_others_little() {
    assert_harmless(Load::harmless);
}

#[test]
fn bursts_of_blips_cost_others_little() {
    assert_harmless(|rng| Load {
        blip_every: Some(between(rng, 2.0, 20.0)),
        stray_fraction: between(rng, 0.001, 0.05),
        ..Load::harmless(rng)
    });
}

#[test]
fn idle_leases_do_not_keep_the_limit_on() {
    assert_harmless(|rng| {
        let load = Load::harmless(rng);
        Load {
            blip_every: Some(15.0),
            stray_fraction: between(rng, 0.001, 0.05),
            idle_leases: load.slots / 2,
            rate: load.rate / 2.0,
            ..load
        }
    });
}

#[test]
fn it_halves_the_p99_under_a_cpu_flood() {
    assert_protects(|rng| Load::flooded([0.0, 10.0][rng.usize(..2)], rng));
}

#[test]
fn a_failed_trial_does_not_blind_it_to_a_flood_on_top_of_stray_slow_calls() {
    assert_protects(|rng| {
        let load = Load::flooded(15.0, rng);
        Load {
            stray_fraction: between(rng, 0.02, 0.05),
            stray_latency: TARGET * between(rng, 1.0, 10.0),
            rate: 80.0,
            hold: 0.1,
            acquire_timeout: 0.1,
            flood: load
                .flood
                .map(|flood| CpuFlood { fraction_at_ten: between(rng, 0.08, 0.15), ..flood }),
            ..load
        }
    });
}

#[test]
fn it_waits_for_long_reports_to_end_if_the_miss_began_with_them() {
    let load = Load::flooded(15.0, &mut Rng::with_seed(1));
    let flood = load.flood.map(|flood| CpuFlood { cpu: 1.0, fraction_at_ten: 0.15, ..flood });
    let mut run = Load { seconds: 30.0, flood, ..load }.run(1, true);
    run.latencies.drain(..run.latencies.len() / 3);
    assert!(run.p99() <= FLOODED_P99 / 2.0, "{}", run.p99());
}

#[test]
fn the_p99_follows_recent_calls_and_a_gap_in_ticks_clears_it() {
    let mut now = Instant::now();
    let mut guard = Guard::new(ms(10), now);
    assert_eq!(guard.p99(), None);
    for slow in [300, 40, 10, 2] {
        for _ in 0..110 {
            (0..100).for_each(|call| guard.record(ms(if call < 2 { slow } else { 1 })));
            now += ms(50);
            guard.tick(true, &[], now);
        }
        let ratio = guard.p99().unwrap().div_duration_f64(ms(slow));
        assert!((0.87..1.13).contains(&ratio), "{slow}: {ratio}");
    }
    guard.tick(false, &[], now + Duration::from_secs(86_400));
    assert_eq!((guard.p99(), guard.limit(), guard.state()), (None, None, GuardState::Watching));
}
