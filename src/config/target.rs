//! Where connections go. Nothing here prints a password.

use std::{fmt, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::postgres::PgConnectOptions;

use super::{database_url::DatabaseUrl, tls, value::FromValue};

type Provider = dyn Fn() -> BoxFuture<'static, sqlx::Result<PgConnectOptions>> + Send + Sync;

/// The server, database and role that a workload connects to.
#[derive(Clone)]
pub(crate) enum Target {
    Url(Arc<DatabaseUrl>),
    Options(Arc<PgConnectOptions>),
    Provider(Arc<Provider>),
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, String> {
        DatabaseUrl::parse(text).map(|url| Self::Url(Arc::new(url)))
    }

    pub fn from_options(options: PgConnectOptions) -> Self {
        Self::Options(Arc::new(tls::like_libpq(options)))
    }

    pub fn provider<F>(provide: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = sqlx::Result<PgConnectOptions>> + Send + 'static,
    {
        Self::Provider(Arc::new(move || provide().boxed()))
    }

    /// The options, unless a provider gives them.
    pub fn fixed(&self) -> Option<&Arc<PgConnectOptions>> {
        match self {
            Self::Url(url) => Some(&url.options),
            Self::Options(options) => Some(options),
            Self::Provider(_) => None,
        }
    }

    /// What the URL asks for and does not get.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        let warnings = if let Self::Url(url) = self { &url.warnings[..] } else { &[] };
        warnings.iter().map(String::as_str)
    }

    /// The options for one connect, which reads certificate files afresh.
    pub async fn options(&self) -> sqlx::Result<PgConnectOptions> {
        let options = tls::like_libpq(match self {
            Self::Url(url) => PgConnectOptions::clone(&url.options),
            Self::Options(options) => PgConnectOptions::clone(options),
            Self::Provider(provide) => provide().await?,
        });
        tls::require_readable_files(&options).map(|()| options)
    }
}

impl FromValue for Target {
    fn from_text(text: &str) -> Result<Self, String> {
        Self::parse(text)
    }
}

/// sqlx's options cannot be compared, so those given in code equal only their own clones.
impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Url(a), Self::Url(b)) => a.text == b.text,
            (Self::Options(a), Self::Options(b)) => Arc::ptr_eq(a, b),
            (Self::Provider(a), Self::Provider(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fixed() {
            Some(o) => write!(f, "{}@{}:{}", o.get_username(), o.get_host(), o.get_port()),
            None => f.write_str("<provider>"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Target;

    #[test]
    fn harmless_parameters_are_named_and_channel_binding_is_warned_of() {
        let url = "postgres://h/d?connect_timeout=5&channel_binding=require&schema=public&port=1";
        let target = Target::parse(url).unwrap();
        let warnings: Vec<_> = target.warnings().collect();
        assert!(warnings[0].contains("no channel binding"));
        assert_eq!(warnings[1..], ["these URL parameters have no effect: connect_timeout, schema"]);
    }
}
