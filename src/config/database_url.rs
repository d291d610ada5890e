//! Parses a database URL. No error or warning shows a value from it, which may be a password.

use std::{fmt::Display, sync::Arc};

use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};
use url::Url;

use super::{
    parameters::{Handling, handling},
    tls,
};

const FORM: &str = "postgres://USER:PASSWORD@HOST:5432/DATABASE";

/// A URL that sqlx can connect to as its writer meant.
pub(crate) struct DatabaseUrl {
    pub text: String,
    pub options: Arc<PgConnectOptions>,
    /// What the URL asks for and does not get.
    pub warnings: Vec<String>,
}

impl DatabaseUrl {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut url = parse_syntax(text.trim())?;
        let parameters: Vec<_> = url.query_pairs().into_owned().collect();
        let (mut ignored, mut warnings) = (Vec::new(), Vec::new());
        let mut least_modes: Vec<PgSslMode> = Vec::new();
        // sqlx logs the value of each parameter that it does not know, so it is given none of those.
        url.set_query(None);
        for (name, value) in parameters {
            match handling(&name, &value)? {
                Handling::PassToSqlx => drop(url.query_pairs_mut().append_pair(&name, &value)),
                Handling::Ignore => ignored.push(name),
                Handling::RequireTls(mode, warning) => {
                    least_modes.push(mode);
                    warnings.extend(warning.map(String::from));
                }
            }
        }
        if !ignored.is_empty() {
            warnings.push(format!("these URL parameters have no effect: {}", ignored.join(", ")));
        }
        let options = PgConnectOptions::from_url(&url).map_err(malformed)?;
        let options = tls::like_libpq(least_modes.into_iter().fold(options, tls::at_least));
        Ok(Self { text: text.to_owned(), options: Arc::new(options), warnings })
    }
}

/// Accepts what libpq does for a single host, and names the other forms that people paste.
fn parse_syntax(text: &str) -> Result<Url, String> {
    let is_postgres = |scheme: &str| matches!(&*scheme.to_lowercase(), "postgres" | "postgresql");
    let Some((_, rest)) = text.split_once("://").filter(|(scheme, _)| is_postgres(scheme)) else {
        return Err(other_form(text));
    };
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if has_stray_delimiter(authority, tail) {
        return Err(malformed("it has a stray / ? # & or @"));
    }
    let (user, address) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let several_hosts = || {
        format!(
            "a list of hosts is not supported; write {FORM} with one host that always leads to the \
             server you want, such as the cluster's writer endpoint"
        )
    };
    if address.contains(',') {
        return Err(several_hosts());
    }

    // libpq takes a user or a port without a host. The `url` crate does not, so it gets a stand-in.
    let lacks_host = !authority.is_empty() && (address.is_empty() || address.starts_with(':'));
    let stand_in = if lacks_host { "localhost" } else { "" };
    let mut url =
        Url::parse(&format!("postgres://{user}{stand_in}{address}{tail}")).map_err(malformed)?;
    let count = |name: &str| -> usize {
        let values = url.query_pairs().filter(|(key, _)| key == name);
        values.map(|(_, list)| list.split(',').count()).sum()
    };
    if count("host") > 1 || count("hostaddr") > 1 {
        return Err(several_hosts());
    }
    if lacks_host && count("host") + count("hostaddr") == 0 {
        let defaults = PgConnectOptions::new_without_pgpass();
        url.query_pairs_mut().append_pair("host", defaults.get_host());
    }
    Ok(url)
}

/// Whether a password seems to hold an unescaped delimiter. The rest of the password would then be
/// taken for a host, a database or a parameter, and be shown in errors and logs.
fn has_stray_delimiter(authority: &str, tail: &str) -> bool {
    let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
    let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_-.%[]".contains(c));
    // `?user=me@corp` is in real use, but not straight after what may be `USER:PASSWORD`.
    let may_hold_at = |name, value| {
        matches!(handling(name, value), Ok(Handling::PassToSqlx))
            && !(path.is_empty() && authority.contains(':'))
    };
    let is_parameter = |pair| {
        str::split_once(pair, '=').is_some_and(|(name, value)| {
            is_name(name) && (!value.contains('@') || may_hold_at(name, value))
        })
    };
    tail.contains('#')
        || path.contains('@')
        || !query.split('&').filter(|pair| !pair.is_empty()).all(is_parameter)
}

fn other_form(text: &str) -> String {
    let start = text.split("://").next().unwrap_or(text);
    let why = if text.starts_with(['"', '\'']) {
        "it is in quotes"
    } else if text.starts_with('$') {
        "variables are not expanded, so leave `url` out and set it in the environment"
    } else if start.starts_with("jdbc:") {
        "it is a JDBC URL, so remove `jdbc:`"
    } else if start.contains('=') {
        "it is in the keyword=value form"
    } else {
        "it does not start with postgres://"
    };
    format!("not a Postgres URL ({why}); write {FORM}")
}

fn malformed(why: impl Display) -> String {
    format!(
        "not a Postgres URL ({why}); write {FORM}, with any / ? # & or @ in the password or a \
         parameter percent-encoded"
    )
}
