//! A `PgPool` or a bulkhead behind one type, which records how each call ends.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use sqlx::{AssertSqlSafe, PgPool, postgres::PgPoolOptions};
use sqlx_bulkhead::{Bulkhead, Config, Pool, Status};
use tokio::time::timeout;

use crate::{
    harness::{PATIENCE, until},
    support::{config, hook},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    PgPool,
    Bulkhead,
}

/// How a client runs a statement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Query,
    Lease,
    Transaction,
}

/// How each call ended, with the text of its error.
pub type Outcomes = Arc<Mutex<Vec<Result<(), String>>>>;

/// The settings of a pool. A bulkhead gets them as its one workload, `w`.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub max_size: u32,
    pub acquire_timeout: Duration,
    /// Workload keys that `PgPool` has no use for, separated by `; `.
    pub keys: &'static str,
    pub lazy: bool,
    /// The statement that each hook runs.
    pub after_connect: Option<&'static str>,
    pub before_acquire: Option<&'static str>,
    pub after_release: Option<&'static str>,
}

impl Options {
    /// With an `acquire_timeout` that is long enough for any machine.
    pub fn size(max_size: u32) -> Self {
        Self { max_size, acquire_timeout: Duration::from_secs(30), ..Self::default() }
    }

    pub fn timeout(self, acquire_timeout: Duration) -> Self {
        Self { acquire_timeout, ..self }
    }

    pub fn keys(self, keys: &'static str) -> Self {
        Self { keys, ..self }
    }

    pub fn lazy(self) -> Self {
        Self { lazy: true, ..self }
    }

    pub fn config(self, url: &str) -> Config {
        let toml = format!(
            "[workloads.w]\nmax_size = {}\nacquire_timeout = '{}ms'\n{}",
            self.max_size,
            self.acquire_timeout.as_millis(),
            self.keys.replace("; ", "\n")
        );
        let mut builder = config(url, &toml).into_builder();
        if let Some(sql) = self.after_connect {
            builder = builder.after_connect(move |connection, _| hook(connection, sql, ()));
        }
        if let Some(sql) = self.before_acquire {
            builder = builder.before_acquire(move |connection, _| hook(connection, sql, true));
        }
        if let Some(sql) = self.after_release {
            builder = builder.after_release(move |connection, _| hook(connection, sql, true));
        }
        builder.build().unwrap()
    }

    fn pg_pool(self) -> PgPoolOptions {
        let mut options = PgPoolOptions::new()
            .max_connections(self.max_size)
            .acquire_timeout(self.acquire_timeout);
        if let Some(sql) = self.after_connect {
            options = options.after_connect(move |connection, _| hook(connection, sql, ()));
        }
        if let Some(sql) = self.before_acquire {
            options = options.before_acquire(move |connection, _| hook(connection, sql, true));
        }
        if let Some(sql) = self.after_release {
            options = options.after_release(move |connection, _| hook(connection, sql, true));
        }
        options
    }
}

#[derive(Clone)]
pub enum AnyPool {
    PgPool(PgPool),
    Bulkhead(Bulkhead, Pool),
}

/// Evaluates the same code on whichever pool a client has.
macro_rules! on_pool {
    ($client:expr, $pool:ident => $code:expr) => {
        match &$client.pool {
            $crate::client::AnyPool::PgPool($pool) => $code,
            $crate::client::AnyPool::Bulkhead(_, $pool) => $code,
        }
    };
}
pub(crate) use on_pool;

#[derive(Clone)]
pub struct Client {
    pub pool: AnyPool,
    way: Way,
    outcomes: Outcomes,
}

impl Client {
    pub async fn open(
        side: Side,
        way: Way,
        url: &str,
        options: Options,
        outcomes: Outcomes,
    ) -> sqlx::Result<Self> {
        let pool = match side {
            Side::PgPool if options.lazy => AnyPool::PgPool(options.pg_pool().connect_lazy(url)?),
            Side::PgPool => AnyPool::PgPool(options.pg_pool().connect(url).await?),
            Side::Bulkhead => {
                let bulkhead = if options.lazy {
                    Bulkhead::connect_lazy(options.config(url))?
                } else {
                    Bulkhead::connect(options.config(url)).await?
                };
                let pool = bulkhead.pool("w")?;
                AnyPool::Bulkhead(bulkhead, pool)
            }
        };
        Ok(Self { pool, way, outcomes })
    }

    /// Runs `sql`, and records the outcome for the comparison.
    pub async fn call(&self, sql: &str) {
        self.record(self.try_call(sql)).await;
    }

    /// Makes `count` such calls at once.
    pub async fn calls(&self, count: usize, sql: &str) {
        join_all((0..count).map(|_| self.call(sql))).await;
    }

    /// Records the outcome of any use of the pool. One that hangs has failed.
    pub async fn record<T>(&self, call: impl Future<Output = sqlx::Result<T>>) {
        let outcome = match timeout(PATIENCE, call).await {
            Ok(result) => result.map(drop).map_err(|error| error.to_string()),
            Err(_) => Err("it hung".into()),
        };
        self.outcomes.lock().unwrap().push(outcome);
    }

    /// Runs `sql` without recording it.
    pub async fn try_call(&self, sql: &str) -> sqlx::Result<()> {
        let query = sqlx::query(AssertSqlSafe(sql));
        on_pool!(self, pool => match self.way {
            Way::Query => query.execute(pool).await.map(drop),
            Way::Lease => query.execute(&mut *pool.acquire().await?).await.map(drop),
            Way::Transaction => {
                let mut transaction = pool.begin().await?;
                query.execute(&mut *transaction).await?;
                transaction.commit().await
            }
        })
    }

    /// Opens `count` connections, and leaves them idle.
    pub async fn warm_up(&self, count: usize) {
        on_pool!(self, pool => drop(try_join_all((0..count).map(|_| pool.acquire())).await.unwrap()));
        self.until_idle(count).await;
    }

    pub async fn until_idle(&self, count: usize) {
        let idle = async || on_pool!(self, pool => pool.num_idle()) >= count;
        until(&format!("{count} connections are idle"), idle).await;
    }

    /// Whether this is a bulkhead whose health is `down`.
    pub fn is_down(&self) -> bool {
        matches!(&self.pool, AnyPool::Bulkhead(it, _) if it.snapshot().status == Status::Down)
    }

    /// For a scenario that has no `PgPool` side.
    pub fn bulkhead(&self) -> &Bulkhead {
        let AnyPool::Bulkhead(bulkhead, _) = &self.pool else { panic!("this is a PgPool") };
        bulkhead
    }
}
