//! Holding a slot for as long as sqlx's own transaction has its connection.

use sqlx::{Postgres, SqlStr, Transaction};

use super::{
    Caller, Pool,
    slot::{Held, Slot, State},
};
use crate::{
    admission::Retirement,
    postgres::{Away, Work},
};

impl Pool {
    pub(super) async fn transaction(
        self,
        statement: Option<SqlStr>,
        caller: Caller,
    ) -> sqlx::Result<Transaction<'static, Postgres>> {
        let call = self.call(Some(caller));
        loop {
            let slot = self.slot(&call, statement.is_none()).await?;
            let unproven = slot.peek().unproven;
            match slot.begin(statement.clone()).await {
                // Our own BEGIN read the last caller's reply, and that connection will be closed.
                Err(sqlx::Error::BeginFailed | sqlx::Error::Database(_)) if unproven => {}
                result => return result,
            }
        }
    }
}

impl Slot {
    pub(super) fn begin(
        self,
        statement: Option<SqlStr>,
    ) -> impl Future<Output = sqlx::Result<Transaction<'static, Postgres>>> {
        let mut held = self.into_held();
        held.state = State::Unfit(Retirement::Dirty);
        let (begin, away) = held.connection().begin(statement);
        held.core.tasks.clone().here(held.outlast(away));
        begin
    }
}

impl Held {
    async fn outlast(mut self, away: Away) {
        let (reclaimed, ordinary) = self.connection().wait_for_transaction(away).await;
        if let Err(why) = self.note(&reclaimed) {
            self.state = State::Unfit(why);
        } else if ordinary && self.core.ledger().has_waiters(self.workload.id) {
            // The next caller does the proving, for free if it also begins a transaction.
            self.connection().unproven = true;
            self.state = State::Clean;
        } else {
            self.state = State::Busy(Work::Unknown);
            Box::pin(self.reclaim()).await;
        }
    }
}
