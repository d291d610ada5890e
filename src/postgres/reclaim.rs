//! Making a returned connection fit for its next caller, or finding that it cannot be.

use std::{pin::pin, sync::Arc};

use futures_util::TryStreamExt;
use sqlx::{Connection, Either, Executor, PgConnection};

use super::{
    abandoned::{Unfinished, Work},
    backend::Backend,
    errors::{is_broken, is_server_trouble},
    silence::unless_silent,
};
use crate::admission::Retirement;

/// How a reclaim ended.
pub(crate) struct Reclaimed {
    pub fit: Result<(), Retirement>,
    /// The work overran, or the server failed it.
    pub troubled: bool,
    /// A cancel was sent, and no probe has followed it.
    pub(super) cancelled: bool,
    /// Keeps the keeper on the case while an unfit connection's backend may still be running.
    pub(super) unfinished: Option<Arc<Unfinished>>,
}

impl Reclaimed {
    pub(super) fn plain(fit: Result<(), Retirement>) -> Self {
        Self { fit, troubled: fit == Err(Retirement::Broken), cancelled: false, unfinished: None }
    }
}

/// Waits out whatever is still running, under the keeper's eye. With `proof`, also shows that the
/// connection is outside any transaction and that its replies are in step.
pub(super) async fn reclaim(
    connection: &mut PgConnection,
    backend: &Arc<Backend>,
    work: Work,
    proof: bool,
) -> Reclaimed {
    let unfinished = Unfinished::begin(backend, work);
    let (mut troubled, mut cancelled) = (false, false);
    let steps = async {
        troubled = drain(connection).await?;
        if proof {
            prove(connection).await?;
        }
        let progress = unfinished.finish().await;
        troubled |= progress.overran;
        cancelled = progress.cancelled;
        if progress.tainted {
            return Err(Retirement::Dirty);
        }
        // A signal that came too late for its statement is spent on this, not on the next caller.
        if proof && std::mem::take(&mut cancelled) {
            prove(connection).await?;
        }
        Ok(())
    };
    let fit = unless_silent(backend, pin!(steps)).await.unwrap_or(Err(Retirement::Broken));
    troubled |= fit == Err(Retirement::Broken);
    Reclaimed { fit, troubled, cancelled, unfinished: fit.is_err().then_some(unfinished) }
}

/// Sends what sqlx has queued and reads every reply that it expects. Says if the server failed any.
async fn drain(connection: &mut PgConnection) -> Result<bool, Retirement> {
    let mut troubled = false;
    while let Err(error) = connection.flush().await {
        survivable(&error)?;
        troubled |= is_server_trouble(&error);
    }
    // A forgotten savepoint. sqlx's count of depth cannot be set back.
    if connection.is_in_transaction() { Err(Retirement::Dirty) } else { Ok(troubled) }
}

/// One round trip that ends a leaked transaction. sqlx loses count of its replies after a dropped
/// COPY, and neither `ping` nor `begin` notices; a reply of the wrong length does.
pub(super) async fn prove(connection: &mut PgConnection) -> Result<(), Retirement> {
    // The first fails inside a failed transaction. The second would warn outside one.
    for (probe, statements) in [("BEGIN; ROLLBACK", 2), ("ROLLBACK; BEGIN; ROLLBACK", 3)] {
        let mut replies = connection.fetch_many(probe);
        let mut results = 0;
        let error = loop {
            match replies.try_next().await {
                Ok(Some(Either::Left(done))) if done.rows_affected() == 0 => results += 1,
                Ok(None) if results == statements => return Ok(()),
                Ok(_) => return Err(Retirement::Dirty),
                Err(error) => break error,
            }
        };
        survivable(&error)?;
    }
    Err(Retirement::Dirty)
}

fn survivable(error: &sqlx::Error) -> Result<(), Retirement> {
    match error {
        error if is_broken(error) => Err(Retirement::Broken),
        sqlx::Error::Database(_) => Ok(()),
        _ => Err(Retirement::Dirty),
    }
}
