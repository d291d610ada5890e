//! One workload's waiters, first come first served, with tenants taking turns.

use std::collections::{BTreeMap, HashMap};

use slab::Slab;

use super::Tenant;

/// A tenant has at most `cap` calls admitted, which means holding a slot or standing in `line`.
/// Its other calls wait in its backlog, and join the back of the line as admitted ones end. That
/// is what makes tenants take turns, and everyone in the line can take the next free slot.
pub(super) struct Queue<T> {
    entries: Slab<Entry<T>>,
    line: BTreeMap<u64, usize>,
    /// Only those with a call admitted or waiting.
    tenants: HashMap<Tenant, Share>,
    cap: usize,
    waiting: usize,
    clock: u64,
}

struct Entry<T> {
    tenant: Option<Tenant>,
    place: Place,
    waiter: T,
}

#[derive(Clone, Copy)]
enum Place {
    Line(u64),
    Backlog(u64),
    /// Answered, but not yet claimed.
    Out,
}

#[derive(Default)]
struct Share {
    admitted: usize,
    /// In the line or the backlog.
    waiting: usize,
    backlog: BTreeMap<u64, usize>,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self {
            entries: Slab::new(),
            line: BTreeMap::new(),
            tenants: HashMap::new(),
            cap: usize::MAX,
            waiting: 0,
            clock: 0,
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn in_line(&self) -> usize {
        self.line.len()
    }

    pub fn tenants(&self) -> usize {
        self.tenants.len()
    }

    /// How many slots a tenant holds, and how many of its calls wait.
    pub fn usage(&self, tenant: &Tenant) -> (usize, usize) {
        self.tenants
            .get(tenant)
            .map_or((0, 0), |s| (s.admitted + s.backlog.len() - s.waiting, s.waiting))
    }

    pub fn is_in_backlog(&self, key: usize) -> bool {
        matches!(self.entries[key].place, Place::Backlog(_))
    }

    pub fn get_mut(&mut self, key: usize) -> &mut T {
        &mut self.entries[key].waiter
    }

    /// Counts a call that got a slot without queueing.
    pub fn enter(&mut self, tenant: &Tenant) {
        self.tenants.entry(tenant.clone()).or_default().admitted += 1;
    }

    /// Counts the end of a tenant's hold.
    pub fn leave(&mut self, tenant: &Tenant) {
        self.update(tenant, |share| share.admitted -= 1);
    }

    pub fn push(&mut self, tenant: Option<Tenant>, waiter: T) -> usize {
        let key = self.entries.insert(Entry { tenant, place: Place::Out, waiter });
        self.link(key);
        key
    }

    /// Takes the first in line, who stays admitted until [`leave`](Self::leave).
    pub fn pop(&mut self) -> Option<&mut T> {
        let (_, key) = self.line.pop_first()?;
        let entry = &mut self.entries[key];
        entry.place = Place::Out;
        self.waiting -= 1;
        if let Some(share) = entry.tenant.as_ref().and_then(|tenant| self.tenants.get_mut(tenant)) {
            share.waiting -= 1;
        }
        Some(&mut entry.waiter)
    }

    pub fn remove(&mut self, key: usize) -> T {
        self.unlink(key);
        self.entries.remove(key).waiter
    }

    /// Takes everyone out, and gives their keys in order.
    pub fn clear(&mut self) -> Vec<usize> {
        let backlogs = self.tenants.values().flat_map(|share| &share.backlog);
        let mut later: Vec<_> = backlogs.map(|(&turn, &key)| (turn, key)).collect();
        later.sort_unstable();
        let keys: Vec<_> =
            self.line.values().copied().chain(later.iter().map(|&(_, key)| key)).collect();
        keys.iter().rev().for_each(|&key| self.unlink(key));
        keys
    }

    pub fn set_tenant_cap(&mut self, cap: Option<usize>) {
        let cap = cap.unwrap_or(usize::MAX);
        if cap != self.cap {
            let keys = self.clear();
            self.cap = cap;
            keys.into_iter().for_each(|key| self.link(key));
        }
    }

    fn link(&mut self, key: usize) {
        self.clock += 1;
        self.waiting += 1;
        let entry = &mut self.entries[key];
        if let Some(tenant) = &entry.tenant {
            let share = self.tenants.entry(tenant.clone()).or_default();
            share.waiting += 1;
            if share.admitted >= self.cap {
                entry.place = Place::Backlog(self.clock);
                share.backlog.insert(self.clock, key);
                return;
            }
            share.admitted += 1;
        }
        entry.place = Place::Line(self.clock);
        self.line.insert(self.clock, key);
    }

    fn unlink(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        let place = std::mem::replace(&mut entry.place, Place::Out);
        match place {
            Place::Out => return,
            Place::Line(turn) => drop(self.line.remove(&turn)),
            Place::Backlog(_) => {}
        }
        self.waiting -= 1;
        if let Some(tenant) = entry.tenant.clone() {
            self.update(&tenant, |share| {
                share.waiting -= 1;
                match place {
                    Place::Backlog(turn) => drop(share.backlog.remove(&turn)),
                    _ => share.admitted -= 1,
                }
            });
        }
    }

    /// Changes a tenant's share, then lets its next call into the line or forgets it.
    fn update(&mut self, tenant: &Tenant, change: impl FnOnce(&mut Share)) {
        let Some(share) = self.tenants.get_mut(tenant) else { return };
        change(share);
        if share.admitted < self.cap
            && let Some((_, key)) = share.backlog.pop_first()
        {
            share.admitted += 1;
            self.clock += 1;
            self.entries[key].place = Place::Line(self.clock);
            self.line.insert(self.clock, key);
        }
        if share.admitted == 0 {
            self.tenants.remove(tenant);
        }
    }
}
