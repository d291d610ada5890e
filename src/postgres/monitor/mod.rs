//! The monitor: watches our backends on one server through a control connection.
//!
//! It cancels abandoned statements, finds silent connections and lock queues, and sees backends
//! exit. It only advises: no caller or connect waits for it, and if it cannot connect or cannot
//! see, calls go on as they would on a `PgPool`.

mod round;
mod task;
mod watched;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use watched::Watched;

use super::{
    backend::{Backend, Exit, Socket},
    control::Privileges,
    errors::ConnectError,
    limitation::Limitation,
    locks::LockWait,
    session::{Endpoint, Session},
    watchdog::Silence,
};
use crate::runtime::{Spawner, restart_on_panic};

const TICK: Duration = Duration::from_millis(50);
/// It keeps its control connection this long after it was last wanted.
const KEPT_OPEN_FOR: Duration = Duration::from_secs(3);
/// It leaves its place on the server to a workload for this long after that last needed it.
const PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Monitor {
    session: Session,
    spawner: Arc<Spawner>,
    state: Mutex<State>,
    /// Tells the task to look at `state` now.
    wake: Notify,
    /// Tells the task to drop what it is doing, and its control connection.
    interrupt: Notify,
    phase: watch::Sender<Phase>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Stopped,
    /// The first connect since it was started is under way.
    Starting,
    Running,
}

#[derive(Default)]
struct State {
    backends: Vec<Watched>,
    wanted_until: Option<Instant>,
    paused_until: Option<Instant>,
    closed: bool,
    /// How long a connect may take: the longest `acquire_timeout` of its workloads.
    connect_within: Duration,
    /// Set while a connect or a query is under way.
    unanswered_since: Option<Instant>,
    control: Option<ControlInfo>,
    /// The server is up, and turned the last connect away.
    refused: bool,
    event: Option<(u64, ServerEvent)>,
    /// By workload.
    lock_waits: HashMap<Arc<str>, Vec<LockWait>>,
    yields: HashMap<Arc<str>, u64>,
}

/// What is known of the control connection while it is open.
#[derive(Clone)]
pub(crate) struct ControlInfo {
    pub pid: i32,
    pub server: i64,
    pub role: String,
    pub database: String,
    privileges: Privileges,
}

/// What the monitor's own connects have shown.
#[derive(Clone)]
pub(crate) enum ServerEvent {
    /// The server answers again, perhaps after a restart.
    Found,
    Lost(ConnectError),
}

/// Every monitor of a bulkhead. Workloads with the same target share one.
pub(crate) struct Monitors {
    spawner: Arc<Spawner>,
    all: Mutex<Vec<Weak<Monitor>>>,
}

impl Monitors {
    pub fn new(spawner: Arc<Spawner>) -> Self {
        Self { spawner, all: Mutex::default() }
    }

    /// The monitor for this endpoint. It starts only when it is wanted.
    pub(super) fn get(&self, endpoint: Endpoint, acquire_timeout: Duration) -> Arc<Monitor> {
        let known = self.live().into_iter().find(|monitor| monitor.endpoint().is_same(&endpoint));
        let monitor = known.unwrap_or_else(|| {
            let monitor = Arc::new(Monitor {
                session: Session::new(Arc::new(endpoint), BTreeMap::new()),
                spawner: self.spawner.clone(),
                state: Mutex::default(),
                wake: Notify::new(),
                interrupt: Notify::new(),
                phase: watch::Sender::new(Phase::Stopped),
            });
            self.all.lock().push(Arc::downgrade(&monitor));
            monitor
        });
        let mut state = monitor.state.lock();
        state.connect_within = state.connect_within.max(acquire_timeout);
        drop(state);
        monitor
    }

    fn live(&self) -> Vec<Arc<Monitor>> {
        let mut all = self.all.lock();
        all.retain(|monitor| monitor.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }

    /// The workload that has the backend with this pid, on the server that `monitor` watches.
    pub fn workload_of(&self, monitor: &Monitor, pid: i32) -> Option<Arc<str>> {
        let wanted = (monitor.control()?.server, pid);
        let mut backends = self.live().into_iter().flat_map(|monitor| monitor.backends());
        let found =
            backends.find(|backend| (backend.identity.server, backend.identity.pid) == wanted);
        found.map(|backend| backend.rules.workload.clone())
    }

    /// Terminates every backend that is left, and waits until they are gone.
    pub async fn end_backends(&self, answer_within: Duration) {
        let exits = self.live().into_iter().flat_map(|monitor| {
            monitor.state.lock().closed = true;
            monitor
                .backends()
                .into_iter()
                .map(move |backend| monitor.wait_for_exit(&backend, Socket::Closed, answer_within))
        });
        futures_util::future::join_all(exits.collect::<Vec<_>>()).await;
    }

    /// Fails whatever I/O is still waiting, and closes the control connections.
    pub async fn close(&self) {
        for monitor in self.live() {
            for backend in monitor.backends() {
                if let Some(wait) = backend.watchdog.wait() {
                    let owner = backend.clone();
                    backend.runtime.after_polling_sockets(move || {
                        owner.watchdog.give_up(wait, Silence::Unseen)
                    });
                }
            }
            {
                let mut state = monitor.state.lock();
                state.backends.iter().for_each(|watched| watched.backend.stop_waiting_for_exit());
                (state.closed, state.backends, state.wanted_until) = (true, Vec::new(), None);
            }
            monitor.interrupt.notify_one();
            let _ = monitor.phase.subscribe().wait_for(|phase| *phase == Phase::Stopped).await;
        }
    }
}

impl Monitor {
    pub(super) fn endpoint(&self) -> &Arc<Endpoint> {
        &self.session.endpoint
    }

    /// Starts it if need be, and keeps it running for a few seconds more.
    pub fn keep_running(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.closed {
            return;
        }
        state.wanted_until = Some(Instant::now() + KEPT_OPEN_FOR);
        // The task stops under this same lock.
        let was_stopped = *self.phase.borrow() == Phase::Stopped;
        if was_stopped {
            self.phase.send_replace(Phase::Starting);
            drop(state);
            let monitor = self.clone();
            self.spawner
                .on_background(async move { restart_on_panic(|| task::run(&monitor)).await });
        }
    }

    /// Starts it, and waits until its first connect has ended, one way or the other.
    pub(super) async fn first_contact(self: &Arc<Self>) {
        self.keep_running();
        let _ = self.phase.subscribe().wait_for(|phase| *phase != Phase::Starting).await;
    }

    /// Watches a backend for as long as its connection exists.
    pub(super) fn register(self: &Arc<Self>, backend: Arc<Backend>) {
        self.state.lock().backends.push(Watched::new(backend));
        self.keep_running();
    }

    /// Ends once the backend is gone, or as soon as the monitor cannot tell, or once the server has
    /// given no answer for `answer_within`. The monitor looks for the exit even if the future is dropped.
    pub(super) fn wait_for_exit(
        &self,
        backend: &Backend,
        socket: Socket,
        answer_within: Duration,
    ) -> impl Future<Output = ()> + use<> {
        let (waiter, exited) = oneshot::channel();
        let state = self.state.lock();
        if state.backends.iter().any(|watched| std::ptr::eq(&*watched.backend, backend)) {
            let exit = Exit { since: Instant::now(), socket, answer_within, waiter: Some(waiter) };
            backend.shared().exit = Some(exit);
            self.wake.notify_one();
        }
        async { drop(exited.await) }
    }

    /// Closes the control connection for a while, since a workload needs its place on the server.
    pub(super) fn pause(&self) {
        self.state.lock().paused_until = Some(Instant::now() + PAUSE);
        self.interrupt.notify_one();
    }

    fn backends(&self) -> Vec<Arc<Backend>> {
        self.state.lock().backends.iter().map(|watched| watched.backend.clone()).collect()
    }

    pub fn control(&self) -> Option<ControlInfo> {
        self.state.lock().control.clone()
    }

    /// What was last learned of the server, with a number that no other event of this process has.
    pub fn event(&self) -> Option<(u64, ServerEvent)> {
        self.state.lock().event.clone()
    }

    pub fn lock_waits(&self, workload: &str) -> Vec<LockWait> {
        self.state.lock().lock_waits.get(workload).cloned().unwrap_or_default()
    }

    /// How many of the workload's calls were made to give way since this was last called.
    pub fn take_yields(&self, workload: &str) -> u64 {
        self.state.lock().yields.remove(workload).unwrap_or(0)
    }

    /// What keeps it from watching or stopping this workload's backends, if anything.
    pub(super) fn limitation(&self, workload: &str) -> Option<Limitation> {
        if !self.endpoint().has_fixed_backends() {
            return None;
        }
        let state = self.state.lock();
        let Some(ControlInfo { privileges, server, .. }) = state.control else {
            let is_paused = state.paused_until.is_some_and(|until| Instant::now() < until);
            return (state.refused || is_paused).then_some(Limitation::NoControlConnection);
        };
        let is_unseen = |watched: &Watched| {
            let Backend { identity, rules, .. } = &*watched.backend;
            (watched.is_unseen || identity.server != server)
                && watched.backend.shared().exit.is_none()
                && identity.tracks_activity
                && &*rules.workload == workload
        };
        if !privileges.see {
            Some(Limitation::ActivityUnreadable)
        } else if !privileges.cancel || !privileges.terminate {
            Some(Limitation::SignalsRevoked)
        } else {
            state.backends.iter().any(is_unseen).then_some(Limitation::BackendsUnseen)
        }
    }
}
