//! Callers and a server around a ledger, with the invariants checked after every operation.

use std::{
    collections::BTreeMap,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use super::ms;
use crate::admission::{account::Account, *};

pub struct Fake(Vitals);

impl Stock for Fake {
    type Cause = ();

    fn vitals(&mut self) -> &mut Vitals {
        &mut self.0
    }
}

/// What a caller will do with its slot.
#[derive(Clone, Copy)]
pub struct Plan {
    pub workload: usize,
    pub tenant: Option<u32>,
    pub hold: Duration,
    pub outcome: Outcome,
    pub breaks: bool,
    /// Leaves the queue after this, without waiting for its timeout.
    pub patience: Option<Duration>,
}

pub fn call(workload: usize, hold: Duration) -> Plan {
    Plan { workload, tenant: None, hold, outcome: Outcome::Fine, breaks: false, patience: None }
}

pub struct World {
    pub ledger: Ledger<Fake>,
    pub now: Instant,
    pub connect_takes: Duration,
    pub connect_fault: Option<Fault>,
    pub connects: usize,
    pub granted: Vec<Plan>,
    pub refused: Vec<(Plan, Option<Reason>)>,
    pub generation: u64,
    waiting: Vec<(Plan, Ticket<Fake>, Instant)>,
    holding: Vec<(Plan, Grant<Fake>)>,
    jobs: Vec<(Job<Fake>, Instant)>,
    elapsed_ms: u64,
}

impl World {
    pub fn new(budget: Option<usize>, workloads: &[Limits]) -> Self {
        let mut world = Self {
            ledger: Ledger::new(0),
            now: Instant::now(),
            connect_takes: ms(3),
            connect_fault: None,
            connects: 0,
            granted: Vec::new(),
            refused: Vec::new(),
            generation: 0,
            waiting: Vec::new(),
            holding: Vec::new(),
            jobs: Vec::new(),
            elapsed_ms: 0,
        };
        world.configure(budget, workloads);
        world
    }

    pub fn configure(&mut self, budget: Option<usize>, workloads: &[Limits]) {
        let all: Vec<_> = workloads.iter().map(|&limits| (limits, self.generation)).collect();
        self.step(|ledger, step| ledger.configure(budget, &all, step));
    }

    pub fn account(&self, workload: usize) -> &Account<Fake> {
        &self.ledger.accounts[workload]
    }

    pub fn reasons(&self) -> Vec<Reason> {
        self.refused.iter().filter_map(|(_, reason)| *reason).collect()
    }

    pub fn arrive(&mut self, plan: Plan) {
        let call = Call {
            tenant: plan.tenant.map(|tenant| tenant.to_string().into()),
            location: None,
            arrived: self.now,
        };
        match self.step(|ledger, step| {
            ledger.arrive(WorkloadId(plan.workload), call, Waker::noop(), step)
        }) {
            Arrival::Granted(grant) => self.answered(plan, Ok(grant)),
            Arrival::Refused(refusal) => self.refused.push((plan, refusal.reason)),
            Arrival::Queued(ticket) => self.waiting.push((plan, ticket, self.now)),
        }
    }

    /// Arrives until this many of the workload's callers wait or hold.
    pub fn keep_busy(&mut self, plan: Plan, callers: usize) {
        let account = self.account(plan.workload);
        for _ in account.holds.len() + account.queue.waiting()..callers {
            self.arrive(plan);
        }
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
            for (job, _) in self.jobs.extract_if(.., |(_, due)| *due <= now).collect::<Vec<_>>() {
                self.finish(job);
            }
            for (plan, grant) in self
                .holding
                .extract_if(.., |(plan, grant)| grant.at + plan.hold <= now)
                .collect::<Vec<_>>()
            {
                let returned = match plan.breaks {
                    true => Returned::Unfit(grant.connection, Retirement::Broken),
                    false => Returned::Clean(grant.connection),
                };
                self.step(|ledger, step| {
                    ledger.release(
                        WorkloadId(plan.workload),
                        grant.hold,
                        returned,
                        plan.outcome,
                        step,
                    )
                });
            }
            if self.elapsed_ms.is_multiple_of(50) {
                self.step(Ledger::tick);
            }
            self.poll_waiters();
        }
    }

    fn poll_waiters(&mut self) {
        for (plan, ticket, arrived) in std::mem::take(&mut self.waiting) {
            let (id, waited) = (WorkloadId(plan.workload), self.now - arrived);
            if plan.patience.is_some_and(|patience| waited >= patience) {
                self.step(|ledger, step| ledger.give_up(id, ticket, step));
            } else if let Poll::Ready(answer) = ticket.claim(Waker::noop()) {
                self.answered(plan, answer);
            } else if waited >= self.ledger.acquire_timeout(id) {
                let answer = self.step(|ledger, step| ledger.time_out(id, &ticket, step));
                self.answered(plan, answer);
            } else {
                self.waiting.push((plan, ticket, arrived));
            }
        }
    }

    fn answered(&mut self, plan: Plan, answer: Answer<Fake>) {
        match answer {
            Ok(grant) => {
                self.granted.push(plan);
                self.holding.push((plan, grant));
            }
            Err(refusal) => self.refused.push((plan, refusal.reason)),
        }
    }

    fn finish(&mut self, job: Job<Fake>) {
        let (now, fault) = (self.now, self.connect_fault);
        match job {
            Job::Open(id) => {
                self.connects += 1;
                let vitals = Vitals {
                    generation: self.generation,
                    server: 1,
                    opened: now,
                    expires: Some(now + Duration::from_secs(1800)),
                    idle_timeout: Some(Duration::from_secs(600)),
                    idle_since: now,
                    answered: now,
                    bloated: false,
                };
                let result = fault.map_or(Ok(Fake(vitals)), |fault| Err((fault, ())));
                self.step(|ledger, step| ledger.opened(id, Some(result), step));
            }
            Job::Check(id, fake) => self
                .step(|ledger, step| ledger.checked(id, fake, fault != Some(Fault::Network), step)),
            Job::Close(closing, _) => self.step(|ledger, step| ledger.closed(closing, step)),
        }
    }

    /// Limits may be lowered under what is in use, so the rule is that nothing grows past one.
    pub fn step<T>(
        &mut self,
        operation: impl FnOnce(&mut Ledger<Fake>, &mut Step<Fake>) -> T,
    ) -> T {
        let mut step = Step::at(self.now);
        let before: Vec<_> = self
            .ledger
            .accounts
            .iter()
            .map(|account| (account.holds.len(), tenants(account)))
            .collect();
        let result = operation(&mut self.ledger, &mut step);

        let total: usize = self.ledger.accounts.iter().map(Account::open).sum();
        for job in &step.jobs {
            let Job::Open(id) = job else { continue };
            let account = self.account(id.0);
            assert!(account.open() <= account.limits.max_size, "opened past the cap");
            assert!(
                self.ledger.budget().is_none_or(|budget| total <= budget),
                "opened past the budget"
            );
        }
        for (account, (held, by_tenant)) in self.ledger.accounts.iter().zip(before) {
            assert!(
                account.holds.len() <= held || account.in_use() <= account.limit(),
                "granted past the limit"
            );
            for (tenant, holds) in tenants(account) {
                let cap = account.limits.tenant_max_size.unwrap_or(usize::MAX);
                assert!(
                    holds <= cap.max(by_tenant.get(&tenant).copied().unwrap_or(0)),
                    "granted past a tenant's cap"
                );
            }
            assert!(
                account.limit() >= account.limits.reserved().max(1),
                "throttled below its reserve"
            );
            assert!(account.is_settled(), "a waiter was left beside an idle connection");
        }
        let due = |job: &Job<Fake>| {
            self.now + if matches!(job, Job::Open(_)) { self.connect_takes } else { ms(1) }
        };
        let jobs: Vec<_> = step
            .jobs
            .into_iter()
            .map(|job| (due(&job), job))
            .map(|(due, job)| (job, due))
            .collect();
        self.jobs.extend(jobs);
        result
    }
}

fn tenants(account: &Account<Fake>) -> BTreeMap<Tenant, usize> {
    let mut holds = BTreeMap::new();
    for tenant in account.holds.iter().filter_map(|(_, hold)| hold.call.tenant.clone()) {
        *holds.entry(tenant).or_default() += 1;
    }
    holds
}
