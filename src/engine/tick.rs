//! The tick, which lets the scheduler see time pass, and the shutdown that ends it.
//!
//! It runs on the background thread, and only while there is something to do. So a bulkhead with
//! no connection sends nothing, and lets a database that scales to zero sleep.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::time::timeout;

use super::{Engine, workload::Workload};
use crate::{postgres::monitor::ServerEvent, runtime::restart_on_panic};

const TICK: Duration = Duration::from_millis(50);
/// While callers wait for a connect, or someone waits for a close.
const SHORT_TICK: Duration = Duration::from_millis(5);
/// How long a close waits, past its deadline, for the server to end what is left.
const LAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct TickState {
    is_running: bool,
    /// It goes on until then, even with nothing to do.
    awake_until: Option<Instant>,
    /// When a close stops waiting for work to finish.
    close_deadline: Option<Instant>,
}

impl Engine {
    /// Starts the tick, unless it is running.
    pub(super) fn keep_ticking(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.tick.lock().is_running, true) {
            let engine = self.clone();
            self.spawner
                .on_background(async move { restart_on_panic(|| engine.run_ticks()).await });
        }
    }

    /// Keeps the tick and the monitors running for this long, so that health stays current.
    pub fn stay_awake(self: &Arc<Self>, time: Duration) {
        let mut tick = self.tick.lock();
        tick.awake_until = tick.awake_until.max(Some(Instant::now() + time));
        drop(tick);
        self.keep_ticking();
    }

    /// Begins a close. At `deadline`, if there is one, whatever still runs is terminated.
    pub fn close(self: &Arc<Self>, deadline: Option<Instant>) {
        let mut tick = self.tick.lock();
        tick.close_deadline = tick.close_deadline.into_iter().chain(deadline).min();
        drop(tick);
        self.step(|scheduler, effects| scheduler.close(effects));
        self.closed.cancel();
        self.tick_now.notify_one();
    }

    /// Waits until a close that has begun has ended.
    pub async fn finish_closing(self: &Arc<Self>) {
        self.keep_ticking();
        self.finished.cancelled().await;
    }

    async fn run_ticks(self: &Arc<Self>) {
        let mut reported: Option<Instant> = None;
        loop {
            let (now, is_urgent, is_quiet) = self.step(|scheduler, effects| {
                scheduler.tick(effects);
                (effects.now, scheduler.awaits_connection(), scheduler.is_quiet())
            });
            let (deadline, awake_until) = {
                let tick = self.tick.lock();
                (tick.close_deadline, tick.awake_until)
            };
            let is_closed = self.closed.is_cancelled();
            if is_closed && (self.scheduler().is_drained() || deadline.is_some_and(|at| now >= at))
            {
                return self.shut_down().await;
            }
            let is_wanted = !is_quiet || awake_until.is_some_and(|until| now < until);
            if !is_wanted || reported.is_none_or(|at| now - at >= TICK) {
                reported = Some(now);
                self.drop_lost_transactions();
                let workloads = self.workloads();
                if is_wanted {
                    workloads.iter().for_each(|workload| self.consult_monitor(workload));
                }
                let unlogged = workloads.iter().filter(|workload| self.report(workload)).count();
                if !is_wanted && unlogged == 0 && self.try_stop_ticking(now) {
                    return;
                }
            }
            let pause = if is_urgent || deadline.is_some() { SHORT_TICK } else { TICK };
            let _ = timeout(pause, self.tick_now.notified()).await;
        }
    }

    /// Whoever gives it work afterwards finds it stopped, and starts it again.
    fn try_stop_ticking(&self, now: Instant) -> bool {
        let mut tick = self.tick.lock();
        let scheduler = self.scheduler();
        tick.is_running = !scheduler.is_quiet()
            || scheduler.is_closed()
            || tick.awake_until.is_some_and(|until| now < until);
        !tick.is_running
    }

    /// Keeps a workload's monitor running, and passes on what that has learned of the server.
    fn consult_monitor(self: &Arc<Self>, workload: &Workload) {
        let connector = workload.connector();
        let monitor = connector.monitor();
        monitor.keep_running();
        workload.note_yields(monitor.take_yields(&workload.name));
        let event = monitor
            .event()
            .filter(|&(number, _)| workload.last_event.swap(number, Relaxed) != number);
        match event {
            Some((_, ServerEvent::Found)) => {
                self.step(|scheduler, effects| scheduler.server_found(workload.id, effects))
            }
            Some((_, ServerEvent::Lost(error))) => {
                self.step(|scheduler, effects| scheduler.server_lost(workload.id, error, effects))
            }
            None => {}
        }
    }

    fn drop_lost_transactions(&self) {
        let mut hooks = self.release_hooks.lock();
        hooks.retain(|hook| hook.strong_count() > 0);
        let live: Vec<_> = hooks.iter().filter_map(Weak::upgrade).collect();
        drop(hooks);
        live.iter().for_each(|hook| hook.drop_if_lost());
    }

    async fn shut_down(&self) {
        let _ = timeout(LAST_WAIT, self.monitors.end_backends(LAST_WAIT)).await;
        let _ = timeout(LAST_WAIT / 2, self.monitors.close()).await;
        self.finished.cancel();
        for workload in self.workloads() {
            self.report(&workload);
        }
    }
}
