//! Whether a statement that nobody waits for may be stopped. Nothing here does I/O.
//!
//! It may be stopped only if that changes nothing that would have lasted, had it run to its end.

use std::time::{Duration, Instant};

use sqlx::{Connection, PgConnection, SqlStr};

use super::{control::Activity, sql};

/// What is known of the statement that a returned connection may still be running.
#[derive(Clone, Debug)]
pub(crate) enum LastUse {
    /// This query, which was run directly on the pool.
    Statement(SqlStr),
    /// A query on the pool that we run in a transaction of our own, for a pooler. The reclaim commits
    /// that, as the query would have committed by itself.
    WrappedStatement,
    /// sqlx's transaction was dropped, or forgotten. It will be rolled back, unless what was
    /// dropped is its COMMIT.
    OpenTransaction,
    /// A statement on a lease, behind which sqlx has queued something: a ROLLBACK, an advisory
    /// unlock, or the rest of a statement that was too large for the socket. The instant is the
    /// lease's last use.
    UnsentBytes(Instant),
    /// COMMIT or ROLLBACK completed, so nothing is running unless replies are out of sync.
    TransactionEnded,
    Unknown,
}

impl LastUse {
    /// What may be running on a lease that was last used at `last_used`.
    pub fn of_lease(connection: &PgConnection, last_used: Instant) -> Self {
        match (connection.is_in_transaction(), connection.should_flush()) {
            (true, _) => Self::OpenTransaction,
            (false, true) => Self::UnsentBytes(last_used),
            (false, false) => Self::Unknown,
        }
    }

    /// What may be running on the connection of a `Transaction` that has ended or was dropped.
    pub fn of_transaction(connection: &PgConnection) -> Self {
        let is_unfinished = connection.should_flush() || connection.is_in_transaction();
        if is_unfinished { Self::OpenTransaction } else { Self::TransactionEnded }
    }
}

/// A connection that has come back from its caller, and may still be running a statement.
#[derive(Clone)]
pub(super) struct PendingCancel {
    pub last_use: LastUse,
    pub since: Instant,
}

impl PendingCancel {
    /// Whether the statement that the server shows may be cancelled.
    pub fn is_safe_to_cancel(&self, seen: &Activity, read_only: bool, now: Instant) -> bool {
        let text = match &self.last_use {
            LastUse::Statement(sql) => Some(sql.as_str()),
            _ => seen.text.as_deref(),
        };
        let may_commit = text.is_none_or(sql::may_control_transaction);
        // BEGIN READ WRITE overrides `read_only`, and its COMMIT must not be lost.
        if read_only && !(seen.has_written() && may_commit) {
            return true;
        }
        let Some(text) = text.filter(|text| !sql::acts_outside_tables(text)) else {
            return false;
        };
        let is_in_transaction = seen.transaction_start.is_some_and(|at| at < seen.statement_start);
        (is_in_transaction && !may_commit && self.is_rolling_back(seen, now))
            || (!seen.has_written() && sql::is_lone_query(text))
    }

    fn is_rolling_back(&self, seen: &Activity, now: Instant) -> bool {
        match self.last_use {
            LastUse::OpenTransaction => true,
            // What is queued is a ROLLBACK for this statement if there is no advisory lock to
            // release, and the statement began between the lease's last use and its return.
            LastUse::UnsentBytes(last_used) => {
                let ages = now - self.since..=now - last_used;
                !seen.advisory_locks
                    && ages.contains(&Duration::from_secs_f64(seen.seconds.max(0.0)))
            }
            LastUse::Statement(_)
            | LastUse::WrappedStatement
            | LastUse::TransactionEnded
            | LastUse::Unknown => false,
        }
    }

    /// Whether the connection may be closed while its backend waits for us.
    ///
    /// An idle backend may be waiting for a write or a COMMIT that is still on its way. sqlx leaves
    /// a transaction whose `commit` was dropped in the same state as one that was itself dropped.
    pub fn is_safe_to_close(&self, seen: &Activity, read_only: bool, now: Instant) -> bool {
        if seen.active {
            return self.is_safe_to_cancel(seen, read_only, now);
        }
        match &self.last_use {
            // The query has arrived, and the transaction that it left open will be rolled back.
            LastUse::Statement(_) if seen.idle_in_transaction => true,
            LastUse::Statement(sql) if read_only => !sql::may_control_transaction(sql.as_str()),
            _ if read_only => !seen.has_written(),
            LastUse::Statement(sql) => {
                sql::is_lone_query(sql.as_str()) && !sql::acts_outside_tables(sql.as_str())
            }
            LastUse::OpenTransaction | LastUse::UnsentBytes(_) if seen.idle_in_transaction => {
                !seen.has_written()
                    && seen.text.as_deref().is_some_and(|text| !sql::acts_outside_tables(text))
            }
            LastUse::OpenTransaction | LastUse::TransactionEnded => true,
            LastUse::WrappedStatement | LastUse::UnsentBytes(_) | LastUse::Unknown => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use sqlx::SqlSafeStr;

    use super::*;

    #[test]
    fn only_work_with_no_lasting_effect_is_safe_to_cancel() {
        let second = Duration::from_secs(1);
        let (lease_used, returned) = (Instant::now(), Instant::now() + second);
        let query = |sql: &'static str| LastUse::Statement(sql.into_sql_str());
        let queued = || LastUse::UnsentBytes(lease_used);
        // Two seconds after the lease's last use, it runs a statement that began just after that.
        let runs = |text: &str| Activity {
            active: true,
            text: Some(text.into()),
            transaction_start: Some(5),
            statement_start: 5,
            seconds: 1.9,
            ..Activity::default()
        };
        let wrote = |text| Activity { has_xid: true, write_locks: true, ..runs(text) };
        let in_transaction = |text| Activity { transaction_start: Some(1), ..wrote(text) };
        const INSERT: &str = "insert into t values (1)";

        // The last use, what the server shows, and whether it is safe without and with `read_only`.
        for (last_use, seen, expected) in [
            (query("select 1"), runs(""), [true, true]),
            (query("select f()"), wrote(""), [false, true]),
            (query("select f()"), Activity { write_locks: true, ..runs("") }, [false, true]),
            (query("select pg_notify('a', ''), f()"), runs(""), [false, true]),
            (query("select DBLINK_exec('a', b) from t"), runs(""), [false, true]),
            (query("select 1; select 2"), runs(""), [false, true]),
            (query(INSERT), runs(""), [false, true]),
            (query("begin read write; select f(); commit"), wrote(""), [false, false]),
            (LastUse::Unknown, runs("select 1"), [true, true]),
            (LastUse::Unknown, Activity { text: None, ..runs("") }, [false, true]),
            (LastUse::Unknown, in_transaction(INSERT), [false, true]),
            (LastUse::OpenTransaction, in_transaction(INSERT), [true, true]),
            (LastUse::OpenTransaction, wrote(INSERT), [false, true]),
            (LastUse::OpenTransaction, in_transaction("COMMIT"), [false, false]),
            (
                LastUse::OpenTransaction,
                in_transaction("select dblink_exec('a', 'b')"),
                [false, true],
            ),
            (
                LastUse::OpenTransaction,
                Activity { text: None, ..in_transaction("") },
                [false, false],
            ),
            (LastUse::TransactionEnded, in_transaction(INSERT), [false, true]),
            (queued(), in_transaction(INSERT), [true, true]),
            (queued(), Activity { advisory_locks: true, ..in_transaction(INSERT) }, [false, true]),
            (queued(), Activity { seconds: 2.5, ..in_transaction(INSERT) }, [false, true]),
            (queued(), Activity { seconds: 0.5, ..in_transaction(INSERT) }, [false, true]),
        ] {
            let pending = PendingCancel { last_use, since: returned };
            let safe = [false, true]
                .map(|read_only| pending.is_safe_to_cancel(&seen, read_only, returned + second));
            assert_eq!(safe, expected, "{:?}: {seen:?}", pending.last_use);
        }
    }

    #[test]
    fn an_idle_backend_is_given_up_only_if_no_write_can_be_on_its_way() {
        let now = Instant::now();
        let query = |sql: &'static str| LastUse::Statement(sql.into_sql_str());
        let idle = Activity::default;
        let in_transaction =
            |text: &str| Activity { idle_in_transaction: true, text: Some(text.into()), ..idle() };
        let wrote = || Activity { has_xid: true, ..in_transaction("select f()") };

        // The last use, what the server shows, and whether it is safe without and with `read_only`.
        for (last_use, seen, expected) in [
            (query("select 1"), idle(), [true, true]),
            (query("select pg_notify('a', '')"), idle(), [false, true]),
            (query("delete from t"), idle(), [false, true]),
            (query("begin read write; delete from t; commit"), idle(), [false, false]),
            (LastUse::OpenTransaction, in_transaction("NOTIFY a"), [false, true]),
            (
                LastUse::OpenTransaction,
                Activity { text: None, ..in_transaction("") },
                [false, true],
            ),
            (query("begin; select f()"), wrote(), [true, true]),
            (LastUse::Unknown, idle(), [false, true]),
            (LastUse::Unknown, in_transaction("begin"), [false, true]),
            (LastUse::Unknown, wrote(), [false, false]),
            (LastUse::OpenTransaction, idle(), [true, true]),
            (LastUse::OpenTransaction, in_transaction("select 1"), [true, true]),
            (LastUse::OpenTransaction, in_transaction("select pg_notify('a', '')"), [false, true]),
            (
                LastUse::OpenTransaction,
                Activity { write_locks: true, ..in_transaction("") },
                [false, false],
            ),
            (LastUse::OpenTransaction, wrote(), [false, false]),
            (LastUse::UnsentBytes(now), idle(), [false, true]),
            (LastUse::UnsentBytes(now), in_transaction("select 1"), [true, true]),
            (LastUse::UnsentBytes(now), wrote(), [false, false]),
            (LastUse::TransactionEnded, idle(), [true, true]),
        ] {
            let pending = PendingCancel { last_use, since: now };
            let safe =
                [false, true].map(|read_only| pending.is_safe_to_close(&seen, read_only, now));
            assert_eq!(safe, expected, "{:?}: {seen:?}", pending.last_use);
        }
    }
}
