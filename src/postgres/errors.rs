//! What sqlx's errors mean for a pool.

use std::{borrow::Cow, error::Error as StdError, io, sync::Arc};

use sqlx::{
    Error,
    error::{DatabaseError, ErrorKind},
    postgres::{PgDatabaseError, PgSeverity},
};

use crate::admission::backoff::ConnectErrorKind;

/// Why a connect failed. One failure is told to many callers.
pub(crate) type Cause = Arc<Error>;

/// A failed connect, and what kind of failure it is.
pub(crate) type ConnectError = (ConnectErrorKind, Cause);

/// How poolers say that they are full. They have no SQLSTATE of their own for it.
const POOLER_IS_FULL: [&str; 5] = [
    "no more connections",
    "client connections exceeded",
    "max clients reached",
    "max client connections reached",
    "query_wait_timeout",
];

pub(super) fn from_server(error: &Error) -> Option<&PgDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}

pub(crate) fn timed_out(message: impl Into<String>) -> Error {
    Error::Io(io::Error::new(io::ErrorKind::TimedOut, message.into()))
}

pub(super) fn is_timed_out(error: &Error) -> bool {
    matches!(error, Error::Io(error) if error.kind() == io::ErrorKind::TimedOut)
}

/// rustls reports a bad certificate as invalid data on the socket.
fn is_tls(error: &Error) -> bool {
    match error {
        Error::Io(error) => error.kind() == io::ErrorKind::InvalidData,
        error => matches!(error, Error::Tls(_)),
    }
}

/// Sorts the error of a failed connect.
pub(crate) fn connect_error(error: Error) -> ConnectError {
    let kind = match from_server(&error) {
        Some(said) => {
            let (code, message) = (said.code(), said.message().to_lowercase());
            if code == "53300" || POOLER_IS_FULL.iter().any(|words| message.contains(words)) {
                ConnectErrorKind::Limit
            } else if ["080", "53", "57"].iter().any(|class| code.starts_with(class)) {
                ConnectErrorKind::Transient
            } else {
                ConnectErrorKind::Denied
            }
        }
        None if matches!(error, Error::Io(_)) && !is_tls(&error) => ConnectErrorKind::Transient,
        None => ConnectErrorKind::Denied,
    };
    (kind, Arc::new(error))
}

/// Every description that [`describe_connect_error`] gives.
pub(crate) const CONNECT_ERRORS: [&str; 7] = [
    "the connection could not be set up",
    "too many connections",
    "TLS failed",
    "the server does not answer",
    "authentication failed",
    "the database does not exist",
    "the server is starting or stopping",
];

/// A failed connect in fixed words, fit for a web page: no address, role or SQL.
pub(crate) fn describe_connect_error((kind, error): &ConnectError) -> &'static str {
    let [other, limit, tls, no_answer, authentication, no_database, starting] = CONNECT_ERRORS;
    match (kind, from_server(error).map(PgDatabaseError::code)) {
        (ConnectErrorKind::Limit, _) => limit,
        (_, None) if is_tls(error) => tls,
        (_, None) if matches!(**error, Error::Io(_)) => no_answer,
        (_, Some("28P01" | "28000")) => authentication,
        (_, Some("3D000")) => no_database,
        (_, Some(code)) if code.starts_with("57P") => starting,
        _ => other,
    }
}

/// Whether the connection that gave this error is dead.
pub(crate) fn is_broken(error: &Error) -> bool {
    matches!(error, Error::Io(_) | Error::Tls(_))
        || from_server(error)
            .is_some_and(|e| matches!(e.severity(), PgSeverity::Fatal | PgSeverity::Panic))
}

/// Whether the server is to blame, not the application: timeouts, lack of resources, crashes.
pub(crate) fn is_server_failure(error: &Error) -> bool {
    const CODES: [&str; 5] = ["55P03", "53", "57", "58", "XX"];
    is_broken(error)
        || from_server(error).is_some_and(|e| CODES.iter().any(|code| e.code().starts_with(code)))
}

pub(crate) const CONNECTION_BROKE: &str = "a connection broke";

/// A failed query in fixed words, unless the error is one that healthy applications meet, such as
/// a constraint violation.
pub(crate) fn describe_failure(error: &Error) -> Option<&'static str> {
    Some(match from_server(error).map_or("", PgDatabaseError::code) {
        _ if is_broken(error) => CONNECTION_BROKE,
        "57014" => "a statement timed out or was cancelled",
        "55P03" => "a wait for a lock timed out",
        "42P01" | "42703" | "42883" | "3F000" => "a table, column or function does not exist",
        "42501" => "permission was denied",
        _ if is_server_failure(error) => "the server failed a statement",
        _ => return None,
    })
}

/// The server's error for a statement that gave way under `yield_after`, with a message that says
/// so. Its code stays, and it still downcasts to `PgDatabaseError`.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct GaveWay {
    message: String,
    original: Box<dyn DatabaseError>,
}

/// Explains the error of a statement that was ended because it kept `waiter` from a lock.
pub(crate) fn gave_way(error: Error, workload: &str, waiter: i32) -> Error {
    let message = format!(
        "workload `{workload}` gave way: its table lock kept process {waiter} waiting for longer than yield_after"
    );
    match error {
        Error::Database(original) => Error::Database(Box::new(GaveWay { message, original })),
        Error::Io(original) => Error::Io(io::Error::new(original.kind(), message)),
        other => other,
    }
}

impl DatabaseError for GaveWay {
    fn message(&self) -> &str {
        &self.message
    }

    fn code(&self) -> Option<Cow<'_, str>> {
        self.original.code()
    }

    fn kind(&self) -> ErrorKind {
        self.original.kind()
    }

    fn as_error(&self) -> &(dyn StdError + Send + Sync + 'static) {
        self.original.as_error()
    }

    fn as_error_mut(&mut self) -> &mut (dyn StdError + Send + Sync + 'static) {
        self.original.as_error_mut()
    }

    fn into_error(self: Box<Self>) -> Box<dyn StdError + Send + Sync + 'static> {
        self.original.into_error()
    }
}
