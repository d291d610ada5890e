//! A connection on loan.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    time::Instant,
};

use futures_util::future::BoxFuture;
use sqlx::{Acquire, PgConnection, Postgres, Transaction};
use tokio::sync::oneshot;

use super::slot::Slot;
use crate::postgres::cancel::LastUse;

/// A connection on loan to a caller, like sqlx's `PoolConnection`.
///
/// Dropping a lease, on any thread, gives the connection back. The slot stays held until the server has finished, and a
/// transaction that was left open is rolled back.
pub struct Lease {
    slot: Slot,
    /// When it last gave out `&mut PgConnection`.
    last_used: Option<Instant>,
}

impl Lease {
    pub(super) fn new(slot: Slot) -> Self {
        Self { slot, last_used: None }
    }

    /// Closes the connection instead of giving it back, and waits until its backend has exited,
    /// where the server shows that.
    ///
    /// # Errors
    /// None at present. It returns a `Result` as sqlx's does.
    ///
    /// # Cancel safety
    /// Once polled, the close goes on without the future.
    pub async fn close(mut self) -> sqlx::Result<()> {
        let (closed_tx, gone) = oneshot::channel();
        self.slot.connection().closed_tx = Some(closed_tx);
        self.close_on_drop();
        drop(self);
        let _ = gone.await;
        Ok(())
    }

    /// Closes the connection when this lease is dropped. Use it if the session must not be reused.
    pub fn close_on_drop(&mut self) {
        self.slot.connection().reuse.close_requested = true;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(last_used) = self.last_used {
            let last_use = LastUse::of_lease(self, last_used);
            self.slot.mark_unfinished(last_use);
        }
    }
}

impl Deref for Lease {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.slot.connection_ref().get()
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.last_used = Some(Instant::now());
        self.slot.connection().get_mut()
    }
}

impl AsRef<PgConnection> for Lease {
    fn as_ref(&self) -> &PgConnection {
        self
    }
}

impl AsMut<PgConnection> for Lease {
    fn as_mut(&mut self) -> &mut PgConnection {
        self
    }
}

impl<'c> Acquire<'c> for &'c mut Lease {
    type Database = Postgres;
    type Connection = &'c mut PgConnection;

    fn acquire(self) -> BoxFuture<'c, sqlx::Result<Self::Connection>> {
        Acquire::acquire(self.deref_mut())
    }

    fn begin(self) -> BoxFuture<'c, sqlx::Result<Transaction<'c, Postgres>>> {
        Acquire::begin(self.deref_mut())
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}
