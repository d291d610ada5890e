//! One connection of a workload, from its first use to the exit of its backend.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use sqlx::{Connection as _, PgConnection};
use tokio::{sync::oneshot, time::timeout};

use super::{
    backend::{Backend, Socket},
    cancel::LastUse,
    errors::Cause,
    monitor::Monitor,
    release::{ReclaimReport, Reuse, Usage},
    solo_pool::{PendingTransaction, ReleaseHook, SoloPool},
    watchdog::AtStake,
};
use crate::admission::types::{CloseReason, ConnectionState, Pooled};

/// A call shorter than this cannot have grown the buffers by more than a few megabytes.
const LARGE_REPLY_TAKES: Duration = Duration::from_millis(2);
const GOODBYE_WITHIN: Duration = Duration::from_millis(100);

pub(crate) struct Connection {
    pub reuse: Reuse,
    /// How long its present caller waited for it.
    pub waited: Duration,
    /// Dropped once the backend has exited, for `Lease::close`.
    pub closed_tx: Option<oneshot::Sender<()>>,
    pub(super) pool: SoloPool,
    pub(super) state: ConnectionState,
    pub(super) monitor: Arc<Monitor>,
}

impl Pooled for Box<Connection> {
    type ConnectError = Cause;

    fn state(&mut self) -> &mut ConnectionState {
        &mut self.state
    }
}

impl Connection {
    pub fn get(&self) -> &PgConnection {
        self.pool.get()
    }

    pub fn get_mut(&mut self) -> &mut PgConnection {
        self.pool.get_mut()
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.reuse.backend
    }

    /// sqlx's connection, and the backend that [watches](Backend::watch) I/O on it.
    pub fn split(&mut self) -> (&mut PgConnection, &Backend) {
        (self.pool.get_mut(), &self.reuse.backend)
    }

    /// If not, its backend may change between two round trips outside a transaction.
    pub fn has_fixed_backend(&self) -> bool {
        self.reuse.has_fixed_backend
    }

    pub async fn ping(&mut self) -> sqlx::Result<()> {
        let (connection, backend) = self.split();
        backend.watch(AtStake::Nothing, pin!(connection.ping())).await
    }

    /// See [`Reuse::make_ready`].
    pub async fn make_ready(&mut self) -> bool {
        self.reuse.make_ready(self.pool.get_mut(), self.state.idle_since.elapsed()).await
    }

    /// See [`Reuse::reclaim`].
    pub fn reclaim(&mut self, usage: Usage) -> impl Future<Output = ReclaimReport> {
        self.reuse.reclaim(self.pool.get_mut(), usage)
    }

    /// Readies a clean connection to lie idle, after it was held this long.
    pub fn finish_use(&mut self, held: Duration) {
        self.state.read_only = self.reuse.server_is_read_only;
        self.state.may_hold_large_buffer = held >= LARGE_REPLY_TAKES;
        if self.state.may_hold_large_buffer {
            self.pool.get_mut().shrink_buffers();
        }
    }

    pub fn release_hook(&self) -> Weak<ReleaseHook> {
        self.pool.release_hook()
    }

    /// Gives sqlx's connection away. Until it is [taken back](Self::take_back), this one is unfit.
    pub fn take_for_transaction(&mut self) -> PendingTransaction {
        self.reuse.usage = Usage::Unfit(CloseReason::Dirty);
        self.reuse.may_be_sending = true;
        self.pool.take_for_transaction()
    }

    /// Takes sqlx's connection back from a transaction.
    pub async fn take_back(&mut self) {
        let taken = self.reuse.backend.watch(AtStake::Nothing, pin!(self.pool.take_back())).await;
        self.reuse.usage = taken.map_or(Usage::Unfit(CloseReason::Broken), |()| Usage::Reclaimed);
    }

    /// Closes the socket. If the backend `may_be_running` a statement, this also waits until it has
    /// exited, or until the server has given the monitor no answer for `answer_within`.
    pub async fn close(
        &mut self,
        reason: CloseReason,
        may_be_running: bool,
        answer_within: Duration,
    ) {
        if let Some(connection) = self.pool.detach() {
            let _ = timeout(GOODBYE_WITHIN, connection.close()).await;
        }
        let backend = &self.reuse.backend;
        if may_be_running {
            backend.abandon(LastUse::Unknown);
            let socket = if self.reuse.may_be_sending { Socket::Lingering } else { Socket::Closed };
            self.monitor.wait_for_exit(backend, socket, answer_within).await;
        } else if reason == CloseReason::Broken {
            // Nothing waits for this backend, but if it did not see the socket close, it must be terminated.
            drop(self.monitor.wait_for_exit(backend, Socket::Closed, answer_within));
        }
    }

    /// After [`close`](Self::close), tells a caller of `Lease::close` once the backend has exited.
    pub fn report_exit(
        &mut self,
        answer_within: Duration,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let closed_tx = self.closed_tx.take()?;
        let exit = self.monitor.wait_for_exit(&self.reuse.backend, Socket::Closed, answer_within);
        Some(async {
            exit.await;
            drop(closed_tx);
        })
    }
}
