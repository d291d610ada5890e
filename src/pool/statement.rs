//! A query whose text we can read before it runs.

use sqlx::{
    Error, Execute, Postgres, Result, SqlStr,
    error::BoxDynError,
    postgres::{PgArguments, PgStatement},
};

use crate::postgres::may_open_transaction;

/// A query taken apart, since sqlx shows its text only by consuming it.
pub(super) struct Statement {
    pub sql: SqlStr,
    arguments: Option<PgArguments>,
    prepared: Option<Box<PgStatement>>,
    persistent: bool,
}

impl Statement {
    pub fn of<'q>(mut query: impl Execute<'q, Postgres>) -> Result<Self> {
        Ok(Self {
            prepared: query.statement().cloned().map(Box::new),
            arguments: query.take_arguments().map_err(Error::Encode)?,
            persistent: query.persistent(),
            sql: query.sql(),
        })
    }

    /// Whether it leaves its connection outside any transaction, if it runs to its end.
    pub fn leaves_clean(&self) -> bool {
        !may_open_transaction(self.sql.as_str(), self.arguments.is_some())
    }
}

impl Execute<'_, Postgres> for Statement {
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
