//! What can go wrong before any query runs.

use std::{fmt::Display, sync::Arc};

/// Why a bulkhead could not be configured, started or searched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong.
    #[error("{key}: {problem}")]
    Config {
        /// The dotted key, the environment variable or the file at fault.
        key: String,
        /// What is wrong with it, and the fix.
        problem: String,
    },
    /// A workload could not reach Postgres.
    #[error("workload `{workload}` cannot connect: {cause}")]
    Connect {
        /// The workload's name.
        workload: String,
        /// What the server or the network said.
        cause: Arc<sqlx::Error>,
    },
    /// No workload has this name.
    #[error("no workload is named `{name}`; {hint}")]
    UnknownWorkload {
        /// The name that was asked for.
        name: String,
        /// The near match, or the names that exist.
        hint: String,
    },
    /// The bulkhead's background thread could not start.
    #[error("cannot start the bulkhead's thread: {0}")]
    Thread(std::io::Error),
    /// The bulkhead is closed.
    #[error("the bulkhead is closed")]
    Closed,
}

impl Error {
    pub(crate) fn config(key: impl Display, problem: impl Display) -> Self {
        Self::Config { key: key.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn unknown_workload<'a>(
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        Self::UnknownWorkload { name: name.to_owned(), hint: suggest(name, known) }
    }
}

/// Lets start-up code that returns `sqlx::Result` keep its `?`.
impl From<Error> for sqlx::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Connect { cause, .. } => {
                Arc::try_unwrap(cause).unwrap_or_else(|shared| Self::Configuration(shared.into()))
            }
            Error::Closed => Self::PoolClosed,
            other => Self::Configuration(other.into()),
        }
    }
}

/// Names the near match of a mistyped word, or else lists the choices.
pub(crate) fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let typed = typed.to_lowercase();
    let nearest = known
        .iter()
        .map(|word| (strsim::jaro_winkler(&typed, word), word))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, word)) if likeness > 0.8 => format!("did you mean `{word}`?"),
        _ => format!("the choices are {}", known.join(", ")),
    }
}
