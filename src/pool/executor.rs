//! Queries that run directly on the pool: a slot for one statement, and no round trip but its own.

use futures_util::{TryStreamExt, future::BoxFuture, stream::BoxStream};
use sqlx::{
    Describe, Either, Error, Execute, Executor, PgConnection, Postgres, Result, SqlStr,
    error::BoxDynError,
    postgres::{PgArguments, PgQueryResult, PgRow, PgStatement, PgTypeInfo},
};
use tokio::task::coop::consume_budget;

use super::{handle::Pool, slot::Slot};
use crate::{
    admission::statements::Statement,
    postgres::{
        cancel::LastUse,
        sql::{Leftover, leftover},
        watchdog::AtStake,
    },
};

type Replies<'c> = BoxStream<'c, Result<Either<PgQueryResult, PgRow>>>;

/// A query taken apart, since sqlx shows a query's text only by consuming it.
struct Query {
    sql: SqlStr,
    arguments: Option<PgArguments>,
    prepared: Option<Box<PgStatement>>,
    persistent: bool,
    /// sqlx sends an unnamed statement in two round trips, which must reach the same backend.
    needs_transaction: bool,
}

impl Query {
    fn of<'q>(mut query: impl Execute<'q, Postgres>) -> Result<Self> {
        Ok(Self {
            prepared: query.statement().cloned().map(Box::new),
            arguments: query.take_arguments().map_err(Error::Encode)?,
            persistent: query.persistent(),
            sql: query.sql(),
            needs_transaction: false,
        })
    }

    /// Tells the slot what is about to run. Gives what that leaves behind, if it runs to its end.
    fn start_on(&mut self, slot: &mut Slot) -> Leftover {
        let is_prepared = self.arguments.is_some();
        self.needs_transaction =
            is_prepared && !self.persistent && !slot.connection().has_fixed_backend();
        slot.mark_unfinished(match self.needs_transaction {
            true => LastUse::WrappedStatement,
            false => LastUse::Statement(self.sql.clone()),
        });
        leftover(self.sql.as_str(), is_prepared)
    }

    fn replies(self, connection: &mut PgConnection) -> Replies<'_> {
        if !self.needs_transaction {
            return connection.fetch_many(self);
        }
        // After an error, or if this is dropped, the reclaim ends the transaction.
        Box::pin(async_stream::try_stream! {
            connection.execute("BEGIN").await?;
            for await reply in connection.fetch_many(self) {
                yield reply?;
            }
            connection.execute("COMMIT").await?;
        })
    }

    fn execute(self, connection: &mut PgConnection) -> BoxFuture<'_, Result<PgQueryResult>> {
        Box::pin(async move { Ok(read_all(self.replies(connection)).await?.0) })
    }

    fn fetch_optional(self, connection: &mut PgConnection) -> BoxFuture<'_, Result<Option<PgRow>>> {
        match self.needs_transaction {
            true => Box::pin(async move { Ok(read_all(self.replies(connection)).await?.1) }),
            false => connection.fetch_optional(self),
        }
    }
}

/// The rows affected, and the first row.
async fn read_all(mut replies: Replies<'_>) -> Result<(PgQueryResult, Option<PgRow>)> {
    let (mut total, mut first) = (PgQueryResult::default(), None);
    while let Some(reply) = replies.try_next().await? {
        match reply {
            Either::Left(done) => total.extend([done]),
            Either::Right(row) => first = first.or(Some(row)),
        }
        consume_budget().await;
    }
    Ok((total, first))
}

impl Execute<'_, Postgres> for Query {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&PgStatement> {
        self.prepared.as_deref()
    }

    fn take_arguments(&mut self) -> Result<Option<PgArguments>, BoxDynError> {
        Ok(self.arguments.take())
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

impl Pool {
    /// The whole life of a query: a slot, the query, and the release.
    fn run<'e, T: Send + 'static>(
        &self,
        query: Result<Query>,
        send: impl for<'c> FnOnce(Query, &'c mut PgConnection) -> BoxFuture<'c, Result<T>> + Send + 'e,
    ) -> BoxFuture<'e, Result<T>> {
        // Unwrapped outside the async block, to keep the future small.
        let (route, mut query) = match query {
            Ok(query) => (self.pending_route(), query),
            Err(error) => return Box::pin(std::future::ready(Err(error))),
        };
        Box::pin(async move {
            let route = route.resolve();
            let mut slot = route.slot(&route.request(Statement::sql(query.sql.as_str()))).await?;
            let leftover = query.start_on(&mut slot);
            let (connection, backend) = slot.connection().split();
            let result = backend.watch(AtStake::Statement, send(query, connection)).await;
            slot.finish(result, leftover)
        })
    }

    /// Like [`run`](Self::run), for a caller that reads the replies one by one.
    fn stream<'e>(&self, query: Result<Query>) -> Replies<'e> {
        let route = self.pending_route();
        Box::pin(async_stream::try_stream! {
            let (route, mut query) = (route.resolve(), query?);
            let mut slot = route.slot(&route.request(Statement::sql(query.sql.as_str()))).await?;
            let leftover = query.start_on(&mut slot);
            let (connection, backend, is_between_rows) = slot.split_for_stream();
            let mut replies = query.replies(connection);
            let result = loop {
                *is_between_rows = false;
                match backend.watch(AtStake::Statement, replies.try_next()).await {
                    Ok(Some(reply)) => {
                        *is_between_rows = true;
                        yield reply;
                        // sqlx never yields while rows keep coming, which would stall other tasks.
                        consume_budget().await;
                    }
                    end => break end.map(drop),
                }
            };
            drop(replies);
            // The slot is released before an error is handed over, since the caller may keep the stream.
            slot.finish(result, leftover)?;
        })
    }
}

impl<'p> Executor<'p> for &'_ Pool {
    type Database = Postgres;

    fn execute<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(
        self,
        query: E,
    ) -> BoxFuture<'e, Result<PgQueryResult>>
    where
        'p: 'e,
    {
        self.run(Query::of(query), Query::execute)
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(
        self,
        query: E,
    ) -> BoxFuture<'e, Result<Option<PgRow>>>
    where
        'p: 'e,
    {
        self.run(Query::of(query), Query::fetch_optional)
    }

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(self, query: E) -> Replies<'e>
    where
        'p: 'e,
    {
        self.stream(Query::of(query))
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [PgTypeInfo],
    ) -> BoxFuture<'e, Result<PgStatement>>
    where
        'p: 'e,
    {
        let parameters = parameters.to_vec();
        self.run(Query::of(sql), |query, connection| {
            Box::pin(async move { connection.prepare_with(query.sql, &parameters).await })
        })
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, Result<Describe<Postgres>>>
    where
        'p: 'e,
    {
        self.run(Query::of(sql), |query, connection| connection.describe(query.sql))
    }
}
