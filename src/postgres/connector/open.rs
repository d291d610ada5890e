//! Opening a connection, and setting up its session.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use sqlx::{Connection as _, PgConnection};
use tokio::time::timeout;

use super::{Connector, address};
use crate::{
    admission::{backoff::ConnectErrorKind, types::ConnectionState},
    config::Target,
    postgres::{
        backend::{Backend, Socket},
        cancel::LastUse,
        connection::Connection,
        errors::{ConnectError, connect_error, is_broken},
        pooler::{explain_refused_options, may_be_secret},
        probe::{self, Probe, verify_clean},
        release::{Reuse, Usage},
        session::{self, Identity},
        solo_pool::SoloPool,
    },
};

const POOLER_ANSWERS_WITHIN: Duration = Duration::from_millis(80);

/// Without this setting the server goes on with a killed process's statements.
const DEAD_CLIENT_CHECK: (&str, &str) = ("client_connection_check_interval", "250");
/// It needs Postgres 14 or later, and is left alone where someone has set it.
const SET_DEAD_CLIENT_CHECK: &str = "
    select set_config('client_connection_check_interval', '250', false)
     where current_setting('client_connection_check_interval', true) = '0' and version() !~ 'Visual|msvc|mingw'";

/// Whether the role `$1` may see and cancel this session's backend.
const IS_VISIBLE_TO: &str = "
    select other.rolsuper or not own.rolsuper and (
               pg_has_role(other.oid, own.oid, 'usage')
               or pg_has_role(other.oid, 'pg_signal_backend', 'usage') and pg_has_role(other.oid, 'pg_read_all_stats', 'usage'))
      from pg_catalog.pg_roles own, pg_catalog.pg_roles other
     where own.rolname = session_user and other.rolname = $1";

/// A connection's session, once it has its settings and `after_connect` has run.
pub(crate) struct SetUp {
    pub identity: Identity,
    /// The settings to restore after each caller, with the values that `after_connect` left them.
    kept: Vec<(String, String)>,
    /// The settings that `RESET ALL` would lose.
    late: Vec<(String, String)>,
}

impl Connector {
    /// Opens a connection. It has no deadline of its own. `on_pooler_full` is called now and then
    /// while a session pooler has no backend for it.
    pub async fn open(
        &self,
        mut on_pooler_full: impl FnMut(),
    ) -> Result<Box<Connection>, ConnectError> {
        let began = Instant::now();
        let options = self.options().await.map_err(connect_error)?;
        let connected = SoloPool::connect(options).await;
        let mut pool = connected.map_err(|error| connect_error(explain_refused_options(error)))?;
        let endpoint = &self.session.endpoint;
        if endpoint.may_queue_connects() && endpoint.has_fixed_backends() {
            // The pooler logs a client in by itself, but it takes a backend to answer a ping.
            let (interval, mut ping) =
                (POOLER_ANSWERS_WITHIN.max(2 * began.elapsed()), pin!(pool.get_mut().ping()));
            loop {
                match timeout(interval, &mut ping).await {
                    Ok(answer) => break answer.map_err(connect_error)?,
                    Err(_) => on_pooler_full(),
                }
            }
        }
        let SetUp { identity, kept, late } = self.set_up(pool.get_mut()).await?;

        let (rules, has_fixed_backend) =
            (&self.spec.rules, self.session.endpoint.has_fixed_backends());
        let cannot_write = identity.limits.read_only && !rules.read_only;
        let read_only = cannot_write
            && probe::is_server_read_only(pool.get_mut()).await.map_err(connect_error)?;
        let opened = Instant::now();
        let state = ConnectionState {
            generation: self.generation,
            server: identity.server,
            pid: has_fixed_backend.then_some(identity.pid),
            opened,
            // Jittered, so that connections that were opened together are not closed together.
            expires: self
                .spec
                .max_lifetime
                .map(|age| opened + age.mul_f64(1.0 - fastrand::f64() / 10.0)),
            idle_timeout: self.idle_timeout(Some(&identity)),
            idle_since: opened,
            answered: opened,
            read_only,
            may_hold_large_buffer: false,
        };
        let reuse = Reuse {
            usage: Usage::NotLent,
            close_requested: false,
            server_is_read_only: read_only,
            expects_writes: !rules.read_only && !cannot_write,
            backend: self.register_backend(identity),
            has_fixed_backend,
            hooks: self.spec.hooks.clone(),
            probe: Probe::new(kept, &late),
            opened,
            secret_settings: late.into_iter().filter(|(name, _)| may_be_secret(name)).collect(),
            reset_session: if has_fixed_backend { self.spec.reset_session } else { Some(false) },
            reset_for_this_call: false,
            has_leftovers: false,
            may_be_sending: false,
            is_new: true,
        };
        Ok(Box::new(Connection {
            reuse,
            waited: Duration::ZERO,
            closed_tx: None,
            pool,
            state,
            monitor: self.monitor().clone(),
        }))
    }

    /// Has the monitor watch a new connection's backend.
    pub(crate) fn register_backend(&self, identity: Identity) -> Arc<Backend> {
        let backend = Backend::new(identity, self.spec.rules.clone());
        self.monitor().register(backend.clone());
        backend
    }

    /// Gives a new connection the workload's settings, then runs `after_connect`.
    pub(crate) async fn set_up(
        &self,
        connection: &mut PgConnection,
    ) -> Result<SetUp, ConnectError> {
        let mut set_up = self.apply_settings(connection).await.map_err(connect_error)?;
        let hook = self.spec.hooks.after_connect.as_ref();
        if let Some(hook) = hook {
            // sqlx retries after any error of this hook, so it counts as one that may pass.
            let failed = |error| (ConnectErrorKind::Transient, Arc::new(error));
            let mut guard = HookGuard { connector: self, identity: Some(&set_up.identity) };
            let result = hook(connection, self.meta(Duration::ZERO, Duration::ZERO)).await;
            guard.identity = None;
            result.map_err(failed)?;
            let unfit =
                |_| sqlx::Error::Protocol("after_connect left the connection unfit for use".into());
            verify_clean(connection, "").await.map_err(unfit).map_err(failed)?;
        }
        if hook.is_some() || set_up.identity.unique_name.is_some() {
            set_up.identity.limits =
                session::read_back(connection, &mut set_up.kept).await.map_err(connect_error)?;
        }
        Ok(set_up)
    }

    async fn apply_settings(&self, connection: &mut PgConnection) -> sqlx::Result<SetUp> {
        let identity = self.session.initialize(connection).await?;
        let (kept, mut late) =
            (self.session.kept_settings(&identity), self.session.late_settings(&identity));
        if !self.session.endpoint.has_fixed_backends() {
            return Ok(SetUp { identity, kept, late });
        }
        self.activity_untracked.store(!identity.tracks_activity, Relaxed);
        if self.spec.rules.read_only || self.is_fleet_capped(&identity) {
            match sqlx::raw_sql(SET_DEAD_CLIENT_CHECK).execute(&mut *connection).await {
                Ok(done) if done.rows_affected() > 0 => {
                    late.push((DEAD_CLIENT_CHECK.0.into(), DEAD_CLIENT_CHECK.1.into()))
                }
                Err(error) if is_broken(&error) => return Err(error),
                // A platform that cannot do it refuses the setting.
                _ => {}
            }
        }
        if let Some(top) =
            self.top_monitor.as_ref().filter(|_| self.uses_top_monitor.get().is_none())
        {
            let can_see_us = self.is_visible_to(&top.endpoint().target, connection).await?;
            self.uses_top_monitor.get_or_init(|| can_see_us);
        }
        Ok(SetUp { identity, kept, late })
    }

    /// Whether a control connection to `other` could see and cancel this connection's backend.
    async fn is_visible_to(
        &self,
        other: &Target,
        connection: &mut PgConnection,
    ) -> sqlx::Result<bool> {
        let (Ok(theirs), ours) = (other.options().await, self.target().options().await?) else {
            return Ok(false);
        };
        if address(&theirs) != address(&ours) {
            return Ok(false);
        }
        let ask = sqlx::query_scalar(IS_VISIBLE_TO).bind(theirs.get_username());
        Ok(ask.fetch_optional(connection).await?.unwrap_or(false))
    }
}

/// Has the monitor stop the statement of an `after_connect` whose connect is given up. Otherwise
/// each new connect would add a backend that waits for the same lock.
struct HookGuard<'a> {
    connector: &'a Connector,
    /// `None` once the hook has ended.
    identity: Option<&'a Identity>,
}

impl Drop for HookGuard<'_> {
    fn drop(&mut self) {
        let Some(identity) = self.identity else { return };
        let backend = self.connector.register_backend(identity.clone());
        backend.abandon(LastUse::Unknown);
        drop(self.connector.monitor().wait_for_exit(&backend, Socket::Closed, Duration::ZERO));
    }
}
