//! The control connection: one extra connection to a server, to ask about our backends and to
//! signal them. Each query covers any number of backends.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use sqlx::{
    Connection, FromRow, PgConnection, Postgres, Row,
    postgres::{PgArguments, PgRow},
    query::Query,
};
use tokio::time::timeout;

use super::{
    errors::timed_out,
    session::{Identity, Session},
};

/// Visibility follows the current role, which `ALTER ROLE ... SET role` may have changed.
const PRIVILEGES: &str = "
    set role none;
    select has_table_privilege('pg_catalog.pg_stat_activity', 'select')
           and has_table_privilege('pg_catalog.pg_locks', 'select')
           and has_function_privilege('pg_catalog.pg_stat_get_activity(int4)', 'execute')
           and has_function_privilege('pg_catalog.pg_lock_status()', 'execute'),
           has_function_privilege('pg_catalog.pg_cancel_backend(int4)', 'execute'),
           bool_and(has_function_privilege(oid, 'execute'))
      from pg_catalog.pg_proc where proname = 'pg_terminate_backend'";

/// A query about the backends in `$1` to `$3`. It never matches a later backend with one of their
/// pids. `pg_locks` is costly to read, so `locks` is empty unless `$4`.
macro_rules! about_backends {
    ($select:expr, $rest:literal) => {
        concat!(
            "with locks as materialized (
               select pid, bool_or(locktype = 'advisory') as advisory,
                      bool_or(locktype = 'relation' and granted
                              and mode not in ('AccessShareLock', 'RowShareLock', 'SIReadLock')) as write
                 from pg_catalog.pg_locks where $4 and pid = any($1) group by pid) ",
            $select,
            " from unnest($1::int4[], $2::int8[], $3::text[]) with ordinality as ours(pid, alive_at, name, index)
              join pg_catalog.pg_stat_activity a on a.pid = ours.pid
               and coalesce((extract(epoch from backend_start) * 1e6)::int8 <= alive_at, true)
              left join locks on locks.pid = a.pid ",
            $rest
        )
    };
}

const STATUS: &str = about_backends!(
    "select index,
            coalesce(application_name <> ours.name, false) as renamed,
            coalesce(state = 'disabled', true) as hidden,
            coalesce(state = 'active', false) as active,
            coalesce(state like 'idle%' or wait_event in ('ClientRead', 'ClientWrite'), false) as awaits_us,
            coalesce(state like 'idle in%', false) as idle_in_transaction,
            backend_xid is not null as has_xid,
            coalesce(locks.write, false) as write_locks,
            coalesce(locks.advisory, false) as advisory_locks,
            (extract(epoch from xact_start) * 1e6)::int8 as transaction_start,
            coalesce((extract(epoch from query_start) * 1e6)::int8, 0) as statement_start,
            coalesce(extract(epoch from clock_timestamp() - query_start)::float8, 0) as seconds,
            case when octet_length(query) + 4 < pg_size_bytes(current_setting('track_activity_query_size'))
                 then query end as text",
    ""
);

/// Checks each [`Condition`] in the same statement that sends the signal.
macro_rules! signal {
    ($function:literal) => {
        about_backends!(
            concat!("select index, ", $function, "(a.pid)"),
            "where application_name = coalesce(ours.name, application_name)
               and (($5::int8[])[index] is null
                    or state = 'active' and ($5::int8[])[index] = (extract(epoch from query_start) * 1e6)::int8)
               and (($6::int8[])[index] is null or ($6::int8[])[index] = (extract(epoch from xact_start) * 1e6)::int8)
               and not (($7::bool[])[index] and (backend_xid is not null or coalesce(locks.write, false)))"
        )
    };
}

/// Every wait for a lock. `pg_blocking_pids` works for any role, unlike `wait_event`.
const LOCK_WAITS: &str = "
    with locks as materialized (select * from pg_catalog.pg_locks where pid is not null)
    select pid, concat(virtualtransaction, '/', relation) as key, pg_blocking_pids(pid) as blockers,
           array(select distinct held.pid from locks held
                  where wanted.locktype = 'relation' and held.locktype = 'relation' and held.granted
                    and (held.database, held.relation) = (wanted.database, wanted.relation)) as table_holders
      from locks wanted where not granted";

/// What the server says of one of our backends.
#[derive(Clone, Debug)]
pub(super) enum BackendStatus {
    /// It has left this very run of this server, or a pooler has taken it back.
    Gone,
    /// It is on another server, or the control connection may not see it. That proves nothing.
    Unseen,
    Present(Activity),
}

#[derive(Clone, Debug, Default, FromRow)]
pub(super) struct Activity {
    pub active: bool,
    /// It is idle, or blocked on its socket.
    pub awaits_us: bool,
    pub idle_in_transaction: bool,
    /// Its transaction has written or locked a row on this server.
    pub has_xid: bool,
    /// It holds a table lock that reads do not take, as after a write to a foreign table.
    pub write_locks: bool,
    pub advisory_locks: bool,
    /// In microseconds of the server's clock. They also tell one transaction or statement from the next.
    pub transaction_start: Option<i64>,
    pub statement_start: i64,
    /// The age of its statement.
    pub seconds: f64,
    /// `None` where the server may have cut it short.
    pub text: Option<String>,
}

impl Activity {
    /// Whether its transaction may have written, on this server or to a foreign table.
    pub fn has_written(&self) -> bool {
        self.has_xid || self.write_locks
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Signal {
    Cancel,
    Terminate,
}

/// What must still be true of a backend when it is signalled.
#[derive(Clone, Copy, Default)]
pub(super) struct Condition {
    /// It is running the statement that started then.
    pub statement_start: Option<i64>,
    pub transaction_start: Option<i64>,
    pub has_not_written: bool,
}

/// A backend, ours or not, that waits for a lock.
#[derive(FromRow)]
pub(super) struct LockRequest {
    pub pid: i32,
    /// Stays the same for as long as this wait lasts.
    pub key: String,
    /// Those that hold a conflicting lock, or are ahead of it in the queue for one.
    pub blockers: Vec<i32>,
    /// If it waits for a table: those that hold any lock on that table.
    pub table_holders: Vec<i32>,
}

/// What the control connection's role may do.
#[derive(Clone, Copy, Default)]
pub(super) struct Privileges {
    pub see: bool,
    pub cancel: bool,
    pub terminate: bool,
}

pub(super) struct Control {
    connection: PgConnection,
    pub identity: Identity,
    pub privileges: Privileges,
    /// A query that takes longer only makes the monitor reconnect, and fails no call.
    answer_within: Duration,
}

impl Control {
    /// Takes a connection that [`Session::connect`] has just opened.
    pub async fn initialize(session: &Session, mut connection: PgConnection) -> sqlx::Result<Self> {
        let identity = session.initialize(&mut connection).await?;
        let (began, mut privileges) = (Instant::now(), Privileges::default());
        if session.endpoint.has_fixed_backends() {
            let row = sqlx::raw_sql(PRIVILEGES).fetch_one(&mut connection).await?;
            privileges = Privileges {
                see: row.try_get(0)?,
                cancel: row.try_get(1)?,
                terminate: row.try_get(2)?,
            };
        }
        let answer_within = Duration::from_secs(3) + 4 * began.elapsed();
        Ok(Self { connection, identity, privileges, answer_within })
    }

    pub async fn close(self) {
        let _ = timeout(self.answer_within, self.connection.close()).await;
    }

    /// Shows that the server answers.
    pub async fn ping(&mut self) -> sqlx::Result<()> {
        within(self.answer_within, self.connection.ping()).await
    }

    /// A pid means nothing on another server.
    pub fn can_see(&self, backend: &Identity) -> bool {
        self.privileges.see && backend.server == self.identity.server
    }

    /// The status of each backend. Its locks are read only `with_locks`.
    pub async fn status(
        &mut self,
        backends: &[&Identity],
        with_locks: bool,
    ) -> sqlx::Result<Vec<BackendStatus>> {
        let unless_found = |backend| {
            if self.can_see(backend) { BackendStatus::Gone } else { BackendStatus::Unseen }
        };
        let mut statuses: Vec<_> = backends.iter().copied().map(unless_found).collect();
        if !backends.iter().any(|backend| self.can_see(backend)) {
            return Ok(statuses);
        }
        for row in self.fetch(self.about(STATUS, backends, with_locks)).await? {
            let (seen, renamed) = (Activity::from_row(&row)?, row.try_get::<bool, _>("renamed")?);
            statuses[position(&row)?] = if renamed && seen.awaits_us {
                BackendStatus::Gone
            } else if renamed || row.try_get("hidden")? {
                // A pooler's next client may have renamed it, but so may our own running statement.
                BackendStatus::Unseen
            } else {
                BackendStatus::Present(seen)
            };
        }
        Ok(statuses)
    }

    pub fn may_send(&self, signal: Signal) -> bool {
        self.privileges.see
            && if signal == Signal::Cancel {
                self.privileges.cancel
            } else {
                self.privileges.terminate
            }
    }

    /// Signals the backends whose conditions still hold, and says which those were.
    pub async fn signal(
        &mut self,
        signal: Signal,
        requests: &[(&Identity, Condition)],
    ) -> sqlx::Result<Vec<bool>> {
        let sql = match signal {
            Signal::Cancel => signal!("pg_cancel_backend"),
            Signal::Terminate => signal!("pg_terminate_backend"),
        };
        let (backends, conditions): (Vec<_>, Vec<_>) = requests.iter().copied().unzip();
        let query = self
            .about(sql, &backends, conditions.iter().any(|it| it.has_not_written))
            .bind(conditions.iter().map(|it| it.statement_start).collect::<Vec<_>>())
            .bind(conditions.iter().map(|it| it.transaction_start).collect::<Vec<_>>())
            .bind(conditions.iter().map(|it| it.has_not_written).collect::<Vec<_>>());
        let mut sent = vec![false; requests.len()];
        for row in self.fetch(query).await? {
            sent[position(&row)?] = row.try_get(1)?;
        }
        Ok(sent)
    }

    /// Every wait for a lock on the server, by the waiter's pid.
    pub async fn lock_requests(&mut self) -> sqlx::Result<HashMap<i32, LockRequest>> {
        let rows = self.fetch(sqlx::query(LOCK_WAITS)).await?;
        rows.iter()
            .map(|row| LockRequest::from_row(row).map(|request| (request.pid, request)))
            .collect()
    }

    fn about(
        &self,
        sql: &'static str,
        backends: &[&Identity],
        with_locks: bool,
    ) -> Query<'static, Postgres, PgArguments> {
        sqlx::query(sql)
            .bind(backends.iter().map(|it| self.can_see(it).then_some(it.pid)).collect::<Vec<_>>())
            .bind(backends.iter().map(|it| it.alive_at).collect::<Vec<_>>())
            .bind(backends.iter().map(|it| it.unique_name.clone()).collect::<Vec<_>>())
            .bind(with_locks)
    }

    async fn fetch(
        &mut self,
        query: Query<'static, Postgres, PgArguments>,
    ) -> sqlx::Result<Vec<PgRow>> {
        within(self.answer_within, query.fetch_all(&mut self.connection)).await
    }
}

/// Which of the backends that were asked about a row is for.
fn position(row: &PgRow) -> sqlx::Result<usize> {
    Ok(row.try_get::<i64, _>("index")? as usize - 1)
}

async fn within<T>(
    limit: Duration,
    query: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    timeout(limit, query)
        .await
        .unwrap_or_else(|_| Err(timed_out("no answer on the control connection")))
}
