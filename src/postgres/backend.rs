//! One of our backends: the state that its connection and the monitor share.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};

use super::{
    cancel::{LastUse, PendingCancel},
    session::Identity,
    watchdog::{AtStake, Watchdog},
};
use crate::runtime::SocketRuntime;

/// A connection whose signal is still in flight after this long is closed, not waited for.
const SIGNAL_ARRIVES_WITHIN: Duration = Duration::from_secs(1);
/// The lowest bit of a [`CallId`].
const SIGNALLED: u64 = 1;

/// The workload's settings that the monitor applies to a backend.
#[derive(Clone, PartialEq)]
pub(super) struct Rules {
    pub workload: Arc<str>,
    pub read_only: bool,
    pub cancel_after: Option<Duration>,
    pub stall_timeout: Option<Duration>,
    pub yield_after: Option<Duration>,
}

/// Tells one call on a backend from the next. It is an even number above 0.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CallId(u64);

/// A signal must never reach the next caller. So the monitor sends one only after marking the
/// present [`CallId`], and a marked call cannot end until that signal has arrived.
pub(crate) struct Backend {
    pub(super) identity: Identity,
    pub(super) rules: Rules,
    pub(super) runtime: Arc<SocketRuntime>,
    pub(super) watchdog: Watchdog,
    /// The present [`CallId`], plus [`SIGNALLED`] if it is marked. 0 while no caller has the backend.
    call: AtomicU64,
    last_call: AtomicU64,
    shared: Mutex<Shared>,
    signal_ended: Notify,
}

#[derive(Default)]
pub(super) struct Shared {
    /// Set from the return of its connection until that is shown to be clean.
    pub pending_cancel: Option<PendingCancel>,
    /// The abandoned statement was still running after `cancel_after`.
    pub overran: bool,
    /// Set while someone wants to know when the backend is gone.
    pub exit: Option<Exit>,
    signal_in_flight: bool,
    /// A signal may yet arrive, or may have hit an advisory unlock.
    must_close: bool,
    /// The pid of the lock waiter for whose sake the call was cancelled.
    gave_way_to: Option<i32>,
}

pub(super) struct Exit {
    pub since: Instant,
    pub socket: Socket,
    /// How long the waiter is kept without an answer from the server.
    pub answer_within: Duration,
    /// Dropped in order to release the waiter.
    pub waiter: Option<oneshot::Sender<()>>,
}

/// Our end of the socket of a backend whose exit is awaited.
#[derive(Clone, Copy)]
pub(super) enum Socket {
    Open,
    /// We closed it while it still worked, so the kernel may yet deliver a caller's last write.
    Lingering,
    /// A backend that still waits for us has missed the close, and is terminated.
    Closed,
}

/// The right to signal a backend. Dropping it before [`arrived`](Self::arrived) has the connection closed.
pub(super) struct SignalGuard<'a> {
    backend: &'a Backend,
    must_close: bool,
}

impl Backend {
    pub(super) fn new(identity: Identity, rules: Rules) -> Arc<Self> {
        Arc::new(Self {
            identity,
            rules,
            runtime: SocketRuntime::current(),
            watchdog: Watchdog::new(),
            call: AtomicU64::new(0),
            last_call: AtomicU64::new(0),
            shared: Mutex::default(),
            signal_ended: Notify::new(),
        })
    }

    /// Runs I/O on this backend's connection for as long as it takes, unless the monitor finds the
    /// connection silent.
    pub fn watch<'a, T>(
        &'a self,
        at_stake: AtStake,
        io: impl Future<Output = sqlx::Result<T>> + Unpin + 'a,
    ) -> impl Future<Output = sqlx::Result<T>> + 'a {
        self.watchdog.watch(at_stake, io)
    }

    /// If `yield_after` cancelled the present call, the pid of the lock waiter that it was blocking.
    pub fn gave_way_to(&self) -> Option<i32> {
        self.shared().gave_way_to
    }

    pub(super) fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock()
    }

    pub(super) fn call(&self) -> Option<CallId> {
        Some(self.call.load(Acquire) & !SIGNALLED).filter(|&call| call != 0).map(CallId)
    }

    /// Starts a call, unless one is under way. Only the connection's owner calls this.
    pub(super) fn begin_call(&self) {
        if self.call.load(Relaxed) == 0 {
            let next = self.last_call.load(Relaxed) + 2;
            self.last_call.store(next, Relaxed);
            self.call.store(next, Release);
        }
    }

    /// Ends the call unless it has been signalled, and says whether it did.
    pub(super) fn try_end_call(&self) -> bool {
        let unmarked = self.call.load(Relaxed) & !SIGNALLED;
        self.call.compare_exchange(unmarked, 0, AcqRel, Acquire).is_ok()
    }

    /// Ends a call that has been signalled. Says whether the connection may be kept.
    pub(super) async fn end_signalled_call(&self) -> bool {
        let arrived = async {
            loop {
                let ended = pin!(self.signal_ended.notified());
                {
                    let mut shared = self.shared();
                    self.call.store(0, Release);
                    if !shared.signal_in_flight {
                        shared.gave_way_to = None;
                        return !shared.must_close;
                    }
                }
                ended.await;
            }
        };
        timeout(SIGNAL_ARRIVES_WITHIN, arrived).await.unwrap_or(false)
    }

    /// Tells the monitor that nobody waits for whatever the backend may be running.
    pub(super) fn abandon(&self, last_use: LastUse) {
        self.begin_call();
        self.shared()
            .pending_cancel
            .get_or_insert_with(|| PendingCancel { last_use, since: Instant::now() });
    }

    /// Undoes [`abandon`](Self::abandon), since nothing is running. Says whether it had overrun.
    pub(super) fn finish_abandoned(&self) -> bool {
        let mut shared = self.shared();
        shared.pending_cancel = None;
        std::mem::take(&mut shared.overran)
    }

    /// Releases whoever waits for its exit. The exit is still looked for, so that a backend which
    /// missed the close of its socket can be terminated later.
    pub(super) fn stop_waiting_for_exit(&self) {
        if let Some(exit) = &mut self.shared().exit {
            exit.waiter = None;
        }
    }

    /// Marks `call` as signalled, unless it has ended.
    pub(super) fn begin_signal(
        &self,
        CallId(call): CallId,
        gives_way_to: Option<i32>,
    ) -> Option<SignalGuard<'_>> {
        let mut shared = self.shared();
        let mark = |present| (present & !SIGNALLED == call).then_some(call | SIGNALLED);
        self.call.fetch_update(AcqRel, Acquire, mark).ok()?;
        shared.signal_in_flight = true;
        shared.gave_way_to = gives_way_to.or(shared.gave_way_to);
        Some(SignalGuard { backend: self, must_close: true })
    }
}

impl SignalGuard<'_> {
    /// The server has answered, so the signal has arrived or will never be sent.
    pub fn arrived(mut self, must_close: bool) {
        self.must_close = must_close;
    }
}

impl Drop for SignalGuard<'_> {
    fn drop(&mut self) {
        let mut shared = self.backend.shared();
        shared.signal_in_flight = false;
        shared.must_close |= self.must_close;
        drop(shared);
        self.backend.signal_ended.notify_waiters();
    }
}
