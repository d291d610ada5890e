//! Which connections to open, check and close.

use std::time::Instant;

use super::{Account, Trust};
use crate::admission::{Closing, Job, Retirement, Step, Stock, Vitals};

impl<C: Stock> Account<C> {
    /// Closes a connection that is counted nowhere else, unless it is still wanted.
    pub fn vet(&mut self, mut connection: C, step: &mut Step<C>) -> Option<C> {
        let why = if self.closed {
            Retirement::Shutdown
        } else if connection.vitals().generation < self.generation
            || self.kept() >= self.limits.max_size
        {
            Retirement::Reconfigured
        } else if connection.vitals().is_expired(step.now) {
            Retirement::Lifetime
        } else if self.owed > 0 {
            self.owed -= 1;
            Retirement::Budget
        } else {
            return Some(connection);
        };
        self.retire(connection, why, step);
        None
    }

    pub fn retire(&mut self, connection: C, why: Retirement, step: &mut Step<C>) {
        self.closing += 1;
        step.jobs.push(Job::Close(Closing { workload: self.id, why, lingers: false }, connection));
    }

    /// Closes up to `most` matching idle connections, and says how many.
    pub fn retire_idle(
        &mut self,
        most: usize,
        why: Retirement,
        step: &mut Step<C>,
        matches: impl Fn(&Vitals) -> bool,
    ) -> usize {
        let taken = self.shelf.extract(most, matches);
        let count = taken.len();
        taken.into_iter().for_each(|connection| self.retire(connection, why, step));
        count
    }

    /// Pings idle connections until `count` pings are under way.
    pub fn check_idle(&mut self, count: usize, step: &mut Step<C>) {
        while self.checking < count
            && let Some(connection) = self.shelf.pop()
        {
            self.check(connection, step);
        }
    }

    fn check(&mut self, connection: C, step: &mut Step<C>) {
        self.checking += 1;
        step.jobs.push(Job::Check(self.id, connection));
    }

    pub(super) fn take_idle(&mut self, trust: Trust, step: &mut Step<C>) -> Option<C> {
        while let Some(mut connection) = self.shelf.pop() {
            if connection.vitals().is_expired(step.now) {
                self.retire(connection, Retirement::Lifetime, step);
            } else if trust == Trust::Any || connection.vitals().is_trusted(step.now) {
                return Some(connection);
            } else {
                self.shelf.push(connection);
                break;
            }
        }
        None
    }

    /// How many connects it would start now, budget allowing.
    pub fn wanted(&self, now: Instant) -> usize {
        let room = self.limits.max_size.saturating_sub(self.open());
        if room == 0 || self.closed {
            return 0;
        }
        let needed =
            self.queue.in_line().min(self.free()).saturating_sub(self.opening + self.checking);
        let wanted = needed.max(self.limits.min_size.saturating_sub(self.kept()));
        match &self.outage {
            None => wanted.min(room),
            // One at a time, and also with no caller, so that health recovers without traffic.
            Some(outage) if self.opening == 0 && now >= outage.retry_at => {
                usize::from(wanted > 0 || self.is_cut_off(now))
            }
            Some(_) => 0,
        }
    }

    pub fn start_opening(&mut self, count: usize, step: &mut Step<C>) {
        self.opening += count;
        step.jobs.extend((0..count).map(|_| Job::Open(self.id)));
    }

    /// Closes idle connections that are too old, and forgets an outage that no longer matters.
    pub fn sweep(&mut self, step: &mut Step<C>) {
        let now = step.now;
        self.retire_idle(usize::MAX, Retirement::Lifetime, step, |vitals| vitals.is_expired(now));
        let spare = self.kept().saturating_sub(self.limits.min_size);
        self.retire_idle(spare, Retirement::Idle, step, |vitals| {
            vitals.idle_timeout.is_some_and(|timeout| now - vitals.idle_since >= timeout)
        });
        for connection in
            self.shelf.extract(usize::MAX, |vitals| vitals.bloated && !vitals.is_trusted(now))
        {
            self.check(connection, step);
        }
        if self.opening == 0 && !self.is_cut_off(now) {
            self.outage.take_if(|outage| outage.is_stale(now));
        }
        self.tally.tick(now);
    }
}
