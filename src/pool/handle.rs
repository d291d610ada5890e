//! The handle that an application uses in place of a `PgPool`.

use std::{fmt, panic::Location, sync::Arc, time::Duration, time::Instant};

use futures_util::future::{BoxFuture, FutureExt, lazy};
use sqlx::{Acquire, Postgres, SqlSafeStr, SqlStr, Transaction, postgres::PgConnectOptions};

use super::{
    acquire::begin_on,
    lease::Lease,
    scope::{PendingRoute, Route, SCOPE},
};
use crate::{
    admission::{limits::Limits, statements::Statement, stats::WorkloadStats},
    engine::{KeepAlive, workload::Workload},
    postgres::errors::Cause,
};

/// The cheap, cloneable handle to a workload. Use it as you would a `PgPool`.
///
/// `&Pool` is an [`Executor`](sqlx::Executor) and an [`Acquire`]. It keeps its bulkhead alive.
///
/// A handle from [`Bulkhead::pool`](crate::Bulkhead::pool) always uses one workload. One from
/// [`Bulkhead::scoped_pool`](crate::Bulkhead::scoped_pool) uses the workload of the
/// [scope](Self::scope) that it is called in, and so do its methods that describe a workload.
#[derive(Clone)]
pub struct Pool {
    route: Arc<Route>,
    follows_scope: bool,
}

impl Pool {
    pub(crate) fn new(
        keep_alive: Arc<KeepAlive>,
        workload: Arc<Workload>,
        follows_scope: bool,
    ) -> Self {
        Self {
            route: Arc::new(Route { keep_alive, workload, tenant: None, request: None }),
            follows_scope,
        }
    }

    /// The name of this handle's workload. For a scoped handle that is its default one, and
    /// `pool.current().name()` is the one in use.
    pub fn name(&self) -> &str {
        &self.route.workload.name
    }

    /// A handle whose calls count against this tenant's `tenant_max_size`.
    ///
    /// Tenants share connections, so by default a connection's session is reset after a tenant has
    /// used it. Making a handle for each request is cheap, and an idle tenant costs nothing.
    #[must_use]
    pub fn for_tenant(&self, tenant: impl AsRef<str>) -> Self {
        let route = Route { tenant: Some(tenant.as_ref().into()), ..Route::clone(&self.route) };
        Self { route: Arc::new(route), ..*self }
    }

    /// Runs `work` so that the calls of scoped handles in it use this handle's workload and tenant.
    ///
    /// Scopes nest. The innermost decides the workload, and keeps the tenant of the scope around it
    /// unless it has its own. **A spawned task has no scope**: move [`current`](Self::current) into it.
    ///
    /// ```
    /// # async fn example(bulkhead: sqlx_bulkhead::Bulkhead) -> sqlx::Result<()> {
    /// let pool = bulkhead.scoped_pool("web")?;
    /// let report = sqlx::query("select count(*) from orders").execute(&pool);
    /// bulkhead.pool("reporting")?.scope(report).await?;
    /// # Ok(()) }
    /// ```
    pub fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let route = self.pending_route();
        // Not an `async` block, which would have room for `work` twice.
        lazy(move |_| SCOPE.scope(route.into_scope(), work)).flatten()
    }

    /// A handle that is fixed to the workload and tenant that this one would use here and now.
    #[must_use]
    pub fn current(&self) -> Self {
        Self { route: self.route(), follows_scope: false }
    }

    /// Borrows a connection, waiting at most `acquire_timeout`.
    ///
    /// # Errors
    /// A [`Rejection`](crate::Rejection), or `PoolClosed`.
    ///
    /// # Cancel safety
    /// Dropping the future loses only its place in the queue.
    #[track_caller]
    pub fn acquire(&self) -> impl Future<Output = sqlx::Result<Lease>> + Send + use<> {
        let (route, site) = (self.pending_route(), Location::caller());
        async move {
            let route = route.resolve();
            route.slot(&route.request(Statement::call_site(site))).await.map(Lease::new)
        }
    }

    /// Borrows a connection if one is ready now.
    ///
    /// As in sqlx, the connection is not pinged. One that must first pass `before_acquire`, or have
    /// its session reset, is not ready.
    #[track_caller]
    pub fn try_acquire(&self) -> Option<Lease> {
        self.route().try_slot(Statement::call_site(Location::caller())).map(Lease::new)
    }

    /// Begins sqlx's own transaction, which holds a slot until it ends.
    ///
    /// # Errors
    /// As [`acquire`](Self::acquire), or the error of BEGIN.
    ///
    /// # Cancel safety
    /// Dropping the future, or the transaction, rolls back at once.
    #[track_caller]
    pub fn begin(
        &self,
    ) -> impl Future<Output = sqlx::Result<Transaction<'static, Postgres>>> + Send + use<> {
        self.transaction(None)
    }

    /// Like [`begin`](Self::begin), with your own statement, such as `BEGIN ISOLATION LEVEL SERIALIZABLE`.
    ///
    /// # Errors
    /// As [`begin`](Self::begin), or `BeginFailed` if the statement opens no transaction.
    #[track_caller]
    pub fn begin_with<S: SqlSafeStr>(
        &self,
        statement: S,
    ) -> impl Future<Output = sqlx::Result<Transaction<'static, Postgres>>> + Send + use<S> {
        self.transaction(Some(statement.into_sql_str()))
    }

    /// Like [`begin`](Self::begin), but gives `None` unless a connection is ready now.
    ///
    /// # Errors
    /// The error of BEGIN.
    #[track_caller]
    pub fn try_begin(
        &self,
    ) -> impl Future<Output = sqlx::Result<Option<Transaction<'static, Postgres>>>> + Send + use<>
    {
        self.try_transaction(None)
    }

    /// Like [`begin_with`](Self::begin_with), but gives `None` unless a connection is ready now.
    ///
    /// # Errors
    /// The error of the statement, or `BeginFailed` if it opens no transaction.
    #[track_caller]
    pub fn try_begin_with<S: SqlSafeStr>(
        &self,
        statement: S,
    ) -> impl Future<Output = sqlx::Result<Option<Transaction<'static, Postgres>>>> + Send + use<S>
    {
        self.try_transaction(Some(statement.into_sql_str()))
    }

    /// The workload's open connections, idle or in use.
    pub fn size(&self) -> u32 {
        let stats = self.stats();
        (stats.in_use + stats.idle) as u32
    }

    /// The workload's open connections that nobody is using.
    pub fn num_idle(&self) -> usize {
        self.stats().idle
    }

    /// The workload's cap, as `PgPool`'s `options().get_max_connections()`.
    pub fn max_size(&self) -> u32 {
        self.limits().max_size as u32
    }

    /// The workload's `acquire_timeout`, as `PgPool`'s `options().get_acquire_timeout()`.
    pub fn acquire_timeout(&self) -> Duration {
        self.limits().acquire_timeout
    }

    /// The workload's target, without its settings. `None` where a provider gives the options.
    pub fn connect_options(&self) -> Option<Arc<PgConnectOptions>> {
        self.route().workload.connector().target().fixed().cloned()
    }

    /// Whether the bulkhead has been closed.
    pub fn is_closed(&self) -> bool {
        self.route.engine().closed.is_cancelled()
    }

    /// Ends as soon as the bulkhead begins to close. The future does not keep the bulkhead alive.
    pub fn close_event(&self) -> impl Future<Output = ()> + Send + use<> {
        self.route.engine().closed.clone().cancelled_owned()
    }

    #[track_caller]
    fn transaction(
        &self,
        statement: Option<SqlStr>,
    ) -> impl Future<Output = sqlx::Result<Transaction<'static, Postgres>>> + Send + use<> {
        let (route, site) = (self.pending_route(), Location::caller());
        async move { route.resolve().begin(Statement::call_site(site), statement).await }
    }

    #[track_caller]
    fn try_transaction(
        &self,
        statement: Option<SqlStr>,
    ) -> impl Future<Output = sqlx::Result<Option<Transaction<'static, Postgres>>>> + Send + use<>
    {
        let (route, site) = (self.pending_route(), Location::caller());
        async move {
            let Some(slot) = route.resolve().try_slot(Statement::call_site(site)) else {
                return Ok(None);
            };
            begin_on(slot, statement).await.map(Some)
        }
    }

    #[inline]
    pub(super) fn pending_route(&self) -> PendingRoute {
        PendingRoute::new(self.route.clone(), self.follows_scope)
    }

    fn route(&self) -> Arc<Route> {
        self.pending_route().resolve()
    }

    fn limits(&self) -> Limits {
        let route = self.route();
        *route.engine().scheduler().limits(route.workload.id)
    }

    fn stats(&self) -> WorkloadStats<Cause> {
        let route = self.route();
        route.engine().scheduler().stats(route.workload.id, Instant::now())
    }
}

impl<'a> Acquire<'a> for &'_ Pool {
    type Database = Postgres;
    type Connection = Lease;

    #[track_caller]
    fn acquire(self) -> BoxFuture<'a, sqlx::Result<Lease>> {
        Box::pin(Pool::acquire(self))
    }

    #[track_caller]
    fn begin(self) -> BoxFuture<'a, sqlx::Result<Transaction<'a, Postgres>>> {
        let begin = Pool::begin(self);
        Box::pin(async move {
            let transaction: Transaction<'a, Postgres> = begin.await?;
            Ok(transaction)
        })
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("workload", &self.name())
            .field("scoped", &self.follows_scope)
            .finish_non_exhaustive()
    }
}
