//! Simulated callers and a simulated server around a scheduler. The invariants are checked after
//! every operation.

use std::{
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use super::*;
use crate::admission::{
    effects::{Action, Effects, PingResult},
    scheduler::Settings,
    statements::Statement,
    types::{CloseReason, ConnectionState, Ended, Permit, Pooled, Request, Returned, Tenant},
    wait::{Answer, Arrival, WaitHandle},
    workload::WorkloadState,
};

pub struct Fake(ConnectionState);

impl Pooled for Fake {
    type ConnectError = ();

    fn state(&mut self) -> &mut ConnectionState {
        &mut self.0
    }
}

/// What a caller will do with its slot.
#[derive(Clone, Copy)]
pub struct Plan {
    pub workload: usize,
    pub tenant: Option<u32>,
    /// Stands for the text of its statement.
    pub statement: u32,
    pub hold: Duration,
    pub outcome: Outcome,
    pub breaks: bool,
    /// Leaves the queue after this, without waiting for its timeout.
    pub gives_up_after: Option<Duration>,
    /// Set in [`World::granted`]: how long it waited.
    pub waited: Duration,
}

pub fn call(workload: usize, hold: Duration) -> Plan {
    let (outcome, waited) = (Outcome::Succeeded, Duration::ZERO);
    Plan {
        workload,
        tenant: None,
        statement: 0,
        hold,
        outcome,
        breaks: false,
        gives_up_after: None,
        waited,
    }
}

pub struct World {
    pub scheduler: Scheduler<Fake>,
    pub now: Instant,
    pub connect_takes: Duration,
    pub connect_fault: Option<ConnectErrorKind>,
    pub connects: usize,
    /// Whether new connections lead to a server that accepts no writes.
    pub read_only: bool,
    pub granted: Vec<Plan>,
    pub rejected: Vec<(Plan, Option<Reason>)>,
    pub generation: u64,
    waiting: Vec<(Plan, WaitHandle<Fake>, Instant)>,
    holding: Vec<(Plan, Permit<Fake>)>,
    actions: Vec<(Action<Fake>, Instant)>,
    elapsed_ms: u64,
}

impl World {
    pub fn new(budget: Option<usize>, workloads: &[Limits]) -> Self {
        let mut world = Self {
            scheduler: Scheduler::new(0),
            now: Instant::now(),
            connect_takes: ms(3),
            connect_fault: None,
            connects: 0,
            read_only: false,
            granted: Vec::new(),
            rejected: Vec::new(),
            generation: 0,
            waiting: Vec::new(),
            holding: Vec::new(),
            actions: Vec::new(),
            elapsed_ms: 0,
        };
        world.configure(budget, workloads);
        world
    }

    pub fn configure(&mut self, budget: Option<usize>, workloads: &[Limits]) {
        let settings = |&limits| Settings { limits, generation: self.generation, login: 0 };
        let all: Vec<_> = workloads.iter().map(settings).collect();
        self.step(|scheduler, effects| scheduler.configure(budget, &all, effects));
    }

    pub fn workload(&self, index: usize) -> &WorkloadState<Fake> {
        &self.scheduler.workloads()[index]
    }

    pub fn stats(&self, index: usize) -> WorkloadStats<()> {
        self.workload(index).stats(self.now)
    }

    pub fn reasons(&self) -> Vec<Reason> {
        self.rejected.iter().filter_map(|(_, reason)| *reason).collect()
    }

    /// The slots that calls which match hold now.
    pub fn holding(&self, matches: impl Fn(&Plan) -> bool) -> usize {
        self.holding.iter().filter(|(plan, _)| matches(plan)).count()
    }

    pub fn arrive(&mut self, plan: Plan) {
        let (tenant, text) =
            (plan.tenant.map(|it| Tenant::from(it.to_string())), plan.statement.to_string());
        let request = Request {
            tenant: tenant.as_ref(),
            statement: Statement::sql(&text),
            arrived: self.now,
        };
        match self.step(|scheduler, effects| {
            scheduler.arrive(WorkloadId(plan.workload), request, Waker::noop(), effects)
        }) {
            Arrival::Answered(answer) => self.answered(plan, answer, self.now),
            Arrival::Queued(handle) => self.waiting.push((plan, handle, self.now)),
        }
    }

    /// Arrives until this many callers of the plan's workload and statement wait or hold.
    pub fn keep_busy(&mut self, plan: Plan, callers: usize) {
        let is_alike =
            |other: &Plan| (other.workload, other.statement) == (plan.workload, plan.statement);
        let waiting = self.waiting.iter().filter(|(other, ..)| is_alike(other)).count();
        (self.holding(is_alike) + waiting..callers).for_each(|_| self.arrive(plan));
    }

    pub fn run(&mut self, time: Duration) {
        self.run_with(time, |_| {});
    }

    /// Steps a millisecond at a time, calling `each` before every step.
    pub fn run_with(&mut self, time: Duration, mut each: impl FnMut(&mut Self)) {
        for _ in 0..time.as_millis() {
            each(self);
            self.now += ms(1);
            self.elapsed_ms += 1;
            let now = self.now;
            for (action, _) in
                self.actions.extract_if(.., |(_, due)| *due <= now).collect::<Vec<_>>()
            {
                self.finish(action);
            }
            let ended =
                self.holding.extract_if(.., |(plan, permit)| permit.granted + plan.hold <= now);
            for (plan, Permit { key, connection, .. }) in ended.collect::<Vec<_>>() {
                let ended = Ended { outcome: plan.outcome, waited: plan.waited, held: plan.hold };
                let returned = match plan.breaks {
                    true => Returned::Unfit(connection, CloseReason::Broken),
                    false => Returned::Clean(connection),
                };
                self.step(|scheduler, effects| {
                    scheduler.release(WorkloadId(plan.workload), key, returned, ended, effects)
                });
            }
            if self.elapsed_ms.is_multiple_of(if self.scheduler.awaits_connection() {
                5
            } else {
                50
            }) {
                self.step(Scheduler::tick);
            }
            self.poll_waiters();
        }
    }

    fn poll_waiters(&mut self) {
        for (plan, handle, arrived) in std::mem::take(&mut self.waiting) {
            let (id, waited) = (WorkloadId(plan.workload), self.now - arrived);
            if plan.gives_up_after.is_some_and(|gives_up_after| waited >= gives_up_after) {
                self.step(|scheduler, effects| scheduler.give_up(id, handle, effects));
            } else if let Poll::Ready(answer) = handle.poll(Waker::noop()) {
                self.answered(plan, answer, arrived);
            } else if waited >= self.scheduler.limits(id).acquire_timeout {
                let answer =
                    self.step(|scheduler, effects| scheduler.time_out(id, &handle, effects));
                self.answered(plan, answer, arrived);
            } else {
                self.waiting.push((plan, handle, arrived));
            }
        }
    }

    fn answered(&mut self, plan: Plan, answer: Answer<Fake>, arrived: Instant) {
        match answer {
            Ok(permit) => {
                self.granted.push(Plan { waited: permit.granted - arrived, ..plan });
                self.holding.push((plan, permit));
            }
            Err(details) => self.rejected.push((plan, details.reason)),
        }
    }

    fn finish(&mut self, action: Action<Fake>) {
        let (now, fault, generation) = (self.now, self.connect_fault, self.generation);
        let state = ConnectionState {
            generation,
            server: 1,
            pid: None,
            opened: now,
            expires: Some(now + Duration::from_secs(1800)),
            idle_timeout: Some(Duration::from_secs(600)),
            idle_since: now,
            answered: now,
            read_only: self.read_only,
            may_hold_large_buffer: false,
        };
        self.connects += usize::from(matches!(action, Action::Open(_)));
        self.step(|scheduler, effects| match (action, fault) {
            (Action::Open(attempt), None) => scheduler.opened(attempt, Fake(state), effects),
            (Action::Open(attempt), Some(kind)) => {
                scheduler.connect_failed(attempt, generation, (kind, ()), effects)
            }
            (Action::Ping(attempt, fake), Some(ConnectErrorKind::Transient)) => {
                scheduler.pinged(attempt, fake, PingResult::Failed, effects)
            }
            (Action::Ping(attempt, fake), _) => {
                scheduler.pinged(attempt, fake, PingResult::Answered, effects)
            }
            (Action::Close(closing, _), _) => scheduler.closed(closing, effects),
        });
    }

    /// Limits may be lowered under what is in use, so the rule is that nothing grows past one.
    pub fn step<T>(
        &mut self,
        operation: impl FnOnce(&mut Scheduler<Fake>, &mut Effects<Fake>) -> T,
    ) -> T {
        let mut effects = Effects::at(self.now);
        let before: Vec<_> =
            self.scheduler.workloads().iter().map(WorkloadState::slots_by_tenant).collect();
        let result = operation(&mut self.scheduler, &mut effects);

        let total: usize = self.scheduler.workloads().iter().map(WorkloadState::open).sum();
        for action in &effects.actions {
            let Action::Open(attempt) = action else { continue };
            let workload = self.workload(attempt.workload.0);
            assert!(workload.open() <= workload.limits().max_size, "opened past the cap");
            assert!(
                self.scheduler.budget().is_none_or(|budget| total <= budget),
                "opened past the budget"
            );
        }
        for (workload, before) in self.scheduler.workloads().iter().zip(before) {
            let (after, limits) = (workload.slots_by_tenant(), workload.limits());
            let has_grown = after.values().sum::<usize>() > before.values().sum();
            assert!(!has_grown || workload.in_use() <= workload.limit(), "granted past the limit");
            for (tenant, &slots) in after.iter().filter(|(tenant, _)| tenant.is_some()) {
                let cap = limits.tenant_max_size.unwrap_or(usize::MAX);
                assert!(
                    slots <= cap.max(before.get(tenant).copied().unwrap_or(0)),
                    "granted past a tenant's cap"
                );
            }
            assert!(workload.limit() >= limits.reserved().max(1), "throttled below its reserve");
            assert!(workload.is_consistent(), "a waiter was left beside an idle connection");
        }
        for action in effects.actions {
            let takes = if matches!(action, Action::Open(_)) { self.connect_takes } else { ms(1) };
            self.actions.push((action, self.now + takes));
        }
        result
    }
}
