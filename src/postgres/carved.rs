//! A real `PgPool` whose connections are set up as a workload's.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{PgPool, postgres::PgPoolOptions};

use super::{backend::Socket, connector::Connector};

/// How long a carved connection's backend is waited for, while the server gives no answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

impl Connector {
    /// `may_connect` is asked about each new connection. It is given a future that ends when that
    /// connection's backend has exited.
    pub async fn carved_pool(
        self: Arc<Self>,
        size: u32,
        acquire_timeout: Duration,
        may_connect: impl Fn(BoxFuture<'static, ()>) -> bool + Send + Sync + 'static,
    ) -> sqlx::Result<PgPool> {
        let (connector, may_connect) = (self.clone(), Arc::new(may_connect));
        let mut options = PgPoolOptions::new()
            .max_connections(size)
            .acquire_timeout(acquire_timeout)
            .idle_timeout(self.idle_timeout(None))
            .max_lifetime(self.spec.max_lifetime)
            .after_connect(move |connection, _| {
                let (connector, may_connect) = (connector.clone(), may_connect.clone());
                Box::pin(async move {
                    let set_up = connector.set_up(connection).await;
                    let set_up =
                        set_up.map_err(|(_, cause)| sqlx::Error::Configuration(cause.into()))?;
                    let backend = connector.register_backend(set_up.identity);
                    let exit =
                        connector.monitor().wait_for_exit(&backend, Socket::Open, ANSWER_WITHIN);
                    if may_connect(exit.boxed()) { Ok(()) } else { Err(sqlx::Error::PoolClosed) }
                })
            });
        if let Some(hook) = self.spec.hooks.before_acquire.clone() {
            let connector = self.clone();
            options = options
                .before_acquire(move |c, meta| hook(c, connector.meta(meta.age, meta.idle_for)));
        }
        if let Some(hook) = self.spec.hooks.after_release.clone() {
            let connector = self.clone();
            options = options
                .after_release(move |c, meta| hook(c, connector.meta(meta.age, meta.idle_for)));
        }
        Ok(options.connect_lazy_with(self.options().await?))
    }
}
