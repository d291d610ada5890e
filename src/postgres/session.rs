//! Starting a session: its settings, and which backend serves it.
//!
//! This is the only file that knows a direct connection from a pooler's. Other files ask
//! [`Endpoint`] what can be done.

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use sqlx::{ConnectOptions, FromRow, PgConnection, postgres::PgConnectOptions};
use tokio::{sync::OnceCell, time::timeout};

use super::{
    errors::{ConnectError, connect_error, timed_out},
    limitation::Limitation,
    pooler,
};
use crate::config::{Pooler, Target};

/// sqlx sends these itself, and Postgres lets those win over the start-up `options`.
const SENT_BY_SQLX: [&str; 3] = ["timezone", "datestyle", "extra_float_digits"];
/// Postgres keeps this many bytes of an `application_name`.
const NAME_LENGTH: usize = 63;

/// The columns of [`SessionLimits`].
macro_rules! limits {
    () => {
        "extract(epoch from current_setting('statement_timeout')::interval)::float8 as statement_timeout,
         current_setting('transaction_read_only')::bool as read_only"
    };
}

const IDENTIFY: &str = concat!(
    "select pg_backend_pid() as pid,
            (extract(epoch from clock_timestamp()) * 1e6)::int8 as alive_at,
            (extract(epoch from pg_postmaster_start_time()) * 1e6)::int8 as server,
            concat(coalesce(host(inet_server_addr()), 'local'), ':', current_setting('port')) as address,
            session_user::text as role,
            current_database()::text as database,
            (select rolconnlimit from pg_catalog.pg_roles
              where rolname = session_user and rolconnlimit >= 0 and not rolsuper) as role_limit,
            current_setting('track_activities')::bool as tracks_activity,
            current_setting('bulkhead.marker', true) is not distinct from 'on' as got_options,
            current_setting('application_name') as application_name, ",
    limits!()
);

/// Where connections go, and what stands in between. Workloads with one target share it.
pub(super) struct Endpoint {
    pub target: Target,
    application_name: Option<String>,
    pooler: Option<Pooler>,
    /// Set once `pooler` has been tried. `false` if the test could not finish.
    pooler_confirmed: OnceCell<bool>,
    /// A refused workload keeps connecting, and one of its many tests would in the end miss the signs.
    was_seen_sharing: AtomicBool,
}

/// An endpoint, and the settings that one workload wants there.
pub(super) struct Session {
    pub endpoint: Arc<Endpoint>,
    pub settings: BTreeMap<String, String>,
    /// Set once the role's own settings have been found to match, where those are all there is.
    role_checked: OnceCell<()>,
}

/// One backend, told apart from any that later gets its pid.
#[derive(Clone, FromRow)]
pub(crate) struct Identity {
    pub pid: i32,
    /// The server's clock, in microseconds, at a moment when this backend had that pid.
    pub alive_at: i64,
    /// Behind a session pooler the backend passes to the next client, and only this name is ours.
    #[sqlx(skip)]
    pub unique_name: Option<String>,
    /// One run of one server, known by the microsecond of its start. Addresses prove nothing.
    pub server: i64,
    pub address: String,
    pub role: String,
    pub database: String,
    pub role_limit: Option<i32>,
    pub tracks_activity: bool,
    #[sqlx(flatten)]
    pub limits: SessionLimits,
    #[sqlx(skip)]
    pub connected: Option<Instant>,
    got_options: bool,
    application_name: String,
}

/// What a session's settings allow.
#[derive(Clone, Copy, FromRow)]
pub(crate) struct SessionLimits {
    /// In seconds, or 0 for none.
    statement_timeout: f64,
    pub read_only: bool,
}

impl SessionLimits {
    pub fn statement_timeout(&self) -> Option<Duration> {
        (self.statement_timeout > 0.0).then(|| Duration::from_secs_f64(self.statement_timeout))
    }
}

impl Endpoint {
    pub fn new(target: Target, application_name: Option<String>, pooler: Option<Pooler>) -> Self {
        Self {
            target,
            application_name,
            pooler,
            pooler_confirmed: OnceCell::new(),
            was_seen_sharing: AtomicBool::new(false),
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.target, &self.application_name, self.pooler)
            == (&other.target, &other.application_name, other.pooler)
    }

    /// Whether a connection keeps one backend, so that we may watch it and keep state on it.
    pub fn has_fixed_backends(&self) -> bool {
        self.pooler != Some(Pooler::Transaction)
    }

    /// Whether a connect that gets no answer may only be waiting for a free backend.
    pub fn may_queue_connects(&self) -> bool {
        self.pooler.is_some()
    }

    pub fn limitations(&self) -> impl Iterator<Item = Limitation> {
        let untested = self.pooler.is_some() && self.pooler_confirmed.get() == Some(&false);
        let shared = (!self.has_fixed_backends()).then_some(Limitation::TransactionPooler);
        shared.into_iter().chain(untested.then_some(Limitation::PoolerModeUntested))
    }
}

impl Session {
    pub fn new(endpoint: Arc<Endpoint>, settings: BTreeMap<String, String>) -> Self {
        Self { endpoint, settings, role_checked: OnceCell::new() }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.endpoint, &other.endpoint) && self.settings == other.settings
    }

    /// The options for one connect. `suffix` ends its `application_name`.
    pub async fn options(&self, suffix: &str) -> sqlx::Result<PgConnectOptions> {
        let options = self.endpoint.target.options().await?;
        let prefix = self.endpoint.application_name.as_deref().or(options.get_application_name());
        let name = shorten(&format!("{}{suffix}", prefix.unwrap_or("bulkhead")), NAME_LENGTH);
        let options = options.application_name(&name);
        if self.endpoint.pooler.is_none() {
            // Given at start-up, they survive RESET ALL.
            return Ok(options.options(&self.settings).options([("bulkhead.marker", "on")]));
        }
        if options.get_options().is_some() {
            return Err(pooler::setup_error(
                "a pooler refuses or drops the `options` of the URL or of PGOPTIONS; move them to the workload's `settings`",
            ));
        }
        Ok(options.extra_float_digits(None))
    }

    /// Opens a connection that belongs to no pool. It still needs [`initialize`](Self::initialize).
    pub async fn connect(&self, suffix: &str) -> sqlx::Result<PgConnection> {
        self.options(suffix).await?.connect().await.map_err(pooler::explain_refused_options)
    }

    /// Refuses a `pooler` key that is wrong. Only the first call for an endpoint tests anything.
    pub async fn verify_pooler(&self, connection: &mut PgConnection) -> sqlx::Result<()> {
        if self.endpoint.pooler == Some(Pooler::Session) {
            pooler::pin_backend(connection).await?;
        }
        let test = async || {
            let shared = self.shares_backends(connection).await?;
            match (shared, self.endpoint.has_fixed_backends()) {
                (Some(true), true) => Err(pooler::setup_error(
                    "backends change between transactions, so this is a transaction-mode pooler, where our settings \
                     would reach other clients; set pooler = \"transaction\", or use a session-mode pool",
                )),
                (Some(false), false) => Err(pooler::setup_error(
                    "each connection keeps its backend, so this is no transaction-mode pooler; \
                     set pooler = \"session\", or remove the key for Postgres itself",
                )),
                (_, false) => pooler::require_tracked_statements(connection).await,
                (_, true) => Ok(()),
            }
            .map(|()| shared.is_some())
        };
        match self.endpoint.pooler_confirmed.get_or_try_init(test).await {
            Err(error) if pooler::is_statement_mode(&error) => Err(pooler::setup_error(
                "the pooler is in statement mode, which allows no transactions; use a pool in session or transaction mode",
            )),
            result => result.map(drop),
        }
    }

    /// Whether backends change between transactions, or `None` if that could not be found out.
    async fn shares_backends(&self, connection: &mut PgConnection) -> sqlx::Result<Option<bool>> {
        let Endpoint { pooler, was_seen_sharing, .. } = &*self.endpoint;
        let shared = if pooler.is_some() && pooler::backend_moves(connection).await? {
            Some(true)
        } else {
            pooler::shares_backends(connection, self.connect(":check")).await?
        };
        was_seen_sharing.fetch_or(shared == Some(true), Relaxed);
        Ok(was_seen_sharing.load(Relaxed).then_some(true).or(shared))
    }

    /// Learns which backend a new connection has, and gives it the settings that it lacks.
    pub async fn initialize(&self, connection: &mut PgConnection) -> sqlx::Result<Identity> {
        let mode = self.endpoint.pooler;
        if mode.is_some() {
            self.verify_pooler(connection).await?;
        }
        let mut identity =
            Identity::from_row(&sqlx::raw_sql(IDENTIFY).fetch_one(&mut *connection).await?)?;
        identity.connected = Some(Instant::now());
        match mode {
            None if !identity.got_options => {
                return Err(pooler::undeclared("the start-up options were dropped"));
            }
            None => {}
            Some(Pooler::Session) => {
                let tag = format!("#{:016x}", fastrand::u64(..));
                identity.unique_name =
                    Some(shorten(&identity.application_name, NAME_LENGTH - tag.len()) + &tag);
            }
            Some(Pooler::Transaction) if self.settings.is_empty() => {}
            Some(Pooler::Transaction) => {
                let check =
                    pooler::require_role_settings(connection, &identity.role, &self.settings);
                self.role_checked.get_or_try_init(|| check).await?;
            }
        }
        apply(connection, &self.late_settings(&identity)).await?;
        Ok(identity)
    }

    /// The settings that we keep in force on a connection, with their configured values.
    pub fn kept_settings(&self, identity: &Identity) -> Vec<(String, String)> {
        let name = identity.unique_name.clone().map(|name| ("application_name".to_owned(), name));
        let settings = self.settings.clone().into_iter().chain(name);
        settings.filter(|_| self.endpoint.has_fixed_backends()).collect()
    }

    /// The kept settings that could not be given at start-up, and so do not survive `RESET ALL`.
    pub fn late_settings(&self, identity: &Identity) -> Vec<(String, String)> {
        let mut settings = self.kept_settings(identity);
        settings.retain(|(name, _)| {
            self.endpoint.pooler.is_some() || SENT_BY_SQLX.contains(&name.as_str())
        });
        settings
    }
}

/// Runs a connect for at most `limit`. A panic in the application's callbacks fails it too.
pub(crate) async fn limit_connect<T>(
    limit: Duration,
    connect: impl Future<Output = Result<T, ConnectError>>,
) -> Result<T, ConnectError> {
    let error = match timeout(limit, AssertUnwindSafe(connect).catch_unwind()).await {
        Ok(Ok(result)) => return result,
        Ok(Err(_)) => {
            sqlx::Error::Configuration("after_connect or the provider of options panicked".into())
        }
        Err(_) => timed_out(format!("no answer to a connect in {limit:?}")),
    };
    Err(connect_error(error))
}

/// Sets these for the rest of the session.
pub(super) async fn apply(
    connection: &mut PgConnection,
    settings: &[(String, String)],
) -> sqlx::Result<()> {
    if settings.is_empty() {
        return Ok(());
    }
    let (names, values): (Vec<_>, Vec<_>) = settings.iter().cloned().unzip();
    let set = "select set_config(name, value, false) from unnest($1::text[], $2::text[]) as s(name, value)";
    sqlx::query(set).bind(names).bind(values).execute(connection).await.map(drop)
}

/// Replaces each value in `settings` by the one now in force, and reads the session's limits.
pub(super) async fn read_back(
    connection: &mut PgConnection,
    settings: &mut [(String, String)],
) -> sqlx::Result<SessionLimits> {
    const READ: &str =
        concat!("select array(select current_setting(unnest($1::text[]))), ", limits!());
    let names: Vec<_> = settings.iter().map(|(name, _)| name.clone()).collect();
    let row = sqlx::query(READ).bind(names).fetch_one(connection).await?;
    for ((_, value), in_force) in
        settings.iter_mut().zip(sqlx::Row::try_get::<Vec<String>, _>(&row, 0)?)
    {
        *value = in_force;
    }
    SessionLimits::from_row(&row)
}

/// Replaces the middle of a name that is too long by a hash, so that long names stay distinct.
fn shorten(name: &str, most: usize) -> String {
    if name.len() <= most {
        return name.to_owned();
    }
    let hash = format!("~{:08x}~", foldhash::quality::FixedState::default().hash_one(name) as u32);
    let half = (most - hash.len()) / 2;
    let (start, end) = (name.floor_char_boundary(half), name.ceil_char_boundary(name.len() - half));
    format!("{}{hash}{}", &name[..start], &name[end..])
}
