//! A granted slot, from its grant to its release.

use std::{sync::Arc, time::Instant};

use futures_util::future::BoxFuture;
use sqlx::{PgConnection, Postgres, SqlStr, Transaction};

use crate::{
    admission::types::{CloseReason, Ended, Outcome, Permit, Returned},
    engine::{Engine, workload::Workload},
    postgres::{
        backend::Backend,
        cancel::LastUse,
        connection::Connection,
        errors::{CONNECTION_BROKE, describe_failure, gave_way, is_broken, is_server_failure},
        release::{Decision, ReclaimReport, Usage},
        sql::Leftover,
    },
    runtime::spawn_here,
};

const HAS_PERMIT: &str = "a slot has its permit until it is dropped";

/// Owns a slot and its connection. However it is dropped, both go back, and only once the server
/// has finished: if the connection needs a reclaim, the slot moves into a task that does it first.
pub(super) struct Slot {
    engine: Arc<Engine>,
    workload: Arc<Workload>,
    /// `None` once it has been released or has moved on.
    permit: Option<Permit<Box<Connection>>>,
    outcome: Outcome,
    /// Set while a stream's reader is between two rows. If it stops there it has what it wanted,
    /// so a statement that runs on is no failure.
    is_between_rows: bool,
}

impl Slot {
    pub fn new(
        engine: Arc<Engine>,
        workload: Arc<Workload>,
        permit: Permit<Box<Connection>>,
    ) -> Self {
        Self {
            engine,
            workload,
            permit: Some(permit),
            outcome: Outcome::NotLent,
            is_between_rows: false,
        }
    }

    pub fn connection(&mut self) -> &mut Connection {
        &mut self.permit.as_mut().expect(HAS_PERMIT).connection
    }

    pub fn connection_ref(&self) -> &Connection {
        &self.permit.as_ref().expect(HAS_PERMIT).connection
    }

    /// sqlx's connection, its backend, and the flag that a stream sets between two rows.
    pub fn split_for_stream(&mut self) -> (&mut PgConnection, &Backend, &mut bool) {
        let (connection, backend) = self.permit.as_mut().expect(HAS_PERMIT).connection.split();
        (connection, backend, &mut self.is_between_rows)
    }

    /// Gives up ownership. The caller must release the permit.
    pub fn into_permit(mut self) -> Permit<Box<Connection>> {
        self.permit.take().expect(HAS_PERMIT)
    }

    /// Marks the moment that the caller who came at `arrived` gets the slot.
    pub fn lend(&mut self, arrived: Instant) {
        self.outcome = Outcome::RanNothing;
        if let Some(permit) = &mut self.permit {
            permit.connection.reuse.lend();
            permit.connection.waited = permit.granted - arrived;
            self.workload.metrics.waited(permit.connection.waited);
        }
    }

    /// Notes that the connection may be running something from now on.
    pub fn mark_unfinished(&mut self, last_use: LastUse) {
        self.outcome = Outcome::Succeeded;
        self.connection().reuse.usage = Usage::Unfinished(last_use);
    }

    /// Releases the slot after a query on the pool has ended, and passes the query's result on.
    #[inline]
    pub fn finish<T>(mut self, result: sqlx::Result<T>, leftover: Leftover) -> sqlx::Result<T> {
        if result.is_ok() {
            self.connection().reuse.usage = Usage::Completed(leftover);
        }
        result.map_err(|error| self.failed(error))
    }

    #[cold]
    fn failed(&mut self, error: sqlx::Error) -> sqlx::Error {
        let is_server_failure = is_server_failure(&error);
        if let Some(waiter) =
            self.connection().backend().gave_way_to().filter(|_| is_server_failure)
        {
            return gave_way(error, &self.workload.name, waiter);
        }
        if is_server_failure {
            self.outcome = Outcome::Failed;
        }
        if is_broken(&error) {
            self.connection().reuse.usage = Usage::Unfit(CloseReason::Broken);
        }
        describe_failure(&error).into_iter().for_each(|why| self.workload.note_failure(why));
        error
    }

    /// Begins sqlx's own transaction. The slot waits in the connection's private pool, whose release
    /// hook reclaims it once the transaction has ended.
    pub fn begin(
        mut self,
        statement: Option<SqlStr>,
    ) -> BoxFuture<'static, sqlx::Result<Transaction<'static, Postgres>>> {
        self.outcome = Outcome::Succeeded;
        let taken = self.connection().take_for_transaction();
        taken.begin(statement, Box::new(|connection| Box::pin(self.end_transaction(connection))))
    }

    async fn end_transaction(mut self, connection: &mut PgConnection) -> sqlx::Result<bool> {
        let usage = Usage::Unfinished(LastUse::of_transaction(connection));
        let report = self.connection().reuse.reclaim(connection, usage).await;
        self.note_reclaim(report);
        let is_clean = matches!(self.connection().reuse.usage, Usage::Reclaimed);
        if is_clean {
            // sqlx pings the connection after this hook, and it is unfit until we have it back.
            self.connection().reuse.usage = Usage::Unfit(CloseReason::Dirty);
            spawn_here(async move { self.connection().take_back().await });
        }
        Ok(is_clean)
    }

    fn note_reclaim(&mut self, report: ReclaimReport) {
        if report.server_failed && !self.is_between_rows && self.outcome == Outcome::Succeeded {
            self.outcome = Outcome::Failed;
            if matches!(self.connection().reuse.usage, Usage::Unfit(CloseReason::Broken)) {
                self.workload.note_failure(CONNECTION_BROKE);
            }
        }
    }

    #[inline(never)]
    fn reclaim_in_task(&self, permit: Permit<Box<Connection>>, usage: Usage) {
        let mut slot = Self {
            engine: self.engine.clone(),
            workload: self.workload.clone(),
            permit: Some(permit),
            ..*self
        };
        spawn_here(async move {
            let report = slot.connection().reclaim(usage).await;
            slot.note_reclaim(report);
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Some(mut permit) = self.permit.take() else { return };
        let now = Instant::now();
        let (key, held) = (permit.key, now - permit.granted);
        let ended = Ended { outcome: self.outcome, waited: permit.connection.waited, held };
        let returned = match permit.connection.reuse.decide() {
            Decision::Reclaim(usage) => return self.reclaim_in_task(permit, usage),
            Decision::Close(reason) => Returned::Unfit(permit.connection, reason),
            Decision::Untouched => Returned::Untouched(permit.connection),
            Decision::Reuse => {
                permit.connection.finish_use(held);
                Returned::Clean(permit.connection)
            }
        };
        self.engine.step_at(now, |scheduler, effects| {
            scheduler.release(self.workload.id, key, returned, ended, effects)
        });
        if self.outcome != Outcome::NotLent {
            self.workload.metrics.held(held);
        }
    }
}
