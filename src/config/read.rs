//! Turns loaded values into settings, strictly: `config`'s own conversions would round 2.5 to 3.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use config::{Value, ValueKind};

use super::{BreakerConfig, Config, Pooler, Target, WorkloadConfig, workload::TIMEOUTS};
use crate::{Error, error::suggest};

pub(super) const TOP_KEYS: [&str; 5] =
    ["url", "application_name", "max_connections", "pooler", "workloads"];
const WORKLOAD_KEYS: [&str; 19] = [
    "max_size",
    "min_size",
    "acquire_timeout",
    "max_waiting",
    "critical",
    "statement_timeout",
    "lock_timeout",
    "idle_in_transaction_timeout",
    "read_only",
    "settings",
    "url",
    "idle_timeout",
    "max_lifetime",
    "cancel_after",
    "hold_warning",
    "reserved",
    "latency_target",
    "tenant_max_size",
    "breaker",
];
const BREAKER_KEYS: [&str; 6] =
    ["failure_rate", "slow_call", "window", "min_calls", "open_for", "probes"];

pub(super) fn config(root: Value) -> Result<Config, Error> {
    let mut config = Config::empty();
    for (key, entry) in (Entry { path: String::new(), value: root }).table()? {
        match key.as_str() {
            "url" => config.target = Some(entry.target()?),
            "application_name" => config.application_name = Some(entry.text()?),
            "max_connections" => config.max_connections = Some(entry.count()?),
            "pooler" => config.pooler = pooler(&entry)?,
            "workloads" => {
                for (name, entry) in entry.table()? {
                    config.workloads.insert(name, workload(entry)?);
                }
            }
            _ if WORKLOAD_KEYS.contains(&key.as_str()) => {
                return Err(entry.error("this key belongs under [workloads.NAME]"));
            }
            _ => return Err(entry.unknown(&key, &TOP_KEYS)),
        }
    }
    config.validated()
}

fn pooler(entry: &Entry) -> Result<Option<Pooler>, Error> {
    match entry.text()?.trim().to_lowercase().as_str() {
        "session" => Ok(Some(Pooler::Session)),
        "none" | "off" => Ok(None),
        "transaction" | "statement" => Err(entry.refuse(
            "is not supported: backends change under us there, so settings and cancels are unsafe, \
             and through PgBouncer before 1.21 sqlx returns wrong answers; use a session-mode \
             pool with pooler = \"session\", or connect to Postgres itself",
        )),
        _ => Err(entry.refuse("is not a pooler mode; write \"session\", or leave the key out")),
    }
}

fn workload(table: Entry) -> Result<WorkloadConfig, Error> {
    let missing = Error::config(
        format!("{}.max_size", table.path),
        "missing; give the workload its cap, as in max_size = 10",
    );
    let entries = table.table()?;
    let sized = entries.contains_key("max_size");
    let mut w = WorkloadConfig::new(0);
    for (key, entry) in entries {
        w = match key.as_str() {
            "max_size" => w.max_size(entry.count()?),
            "min_size" => w.min_size(entry.count()?),
            "acquire_timeout" => w.acquire_timeout(entry.duration()?),
            "max_waiting" => w.max_waiting(entry.count()?),
            "critical" => w.critical(entry.flag()?),
            "read_only" => w.read_only(entry.flag()?),
            "settings" => settings(w, entry, "")?,
            "url" => WorkloadConfig { target: Some(entry.target()?), ..w },
            "idle_timeout" => w.idle_timeout(entry.duration_or_off()?),
            "max_lifetime" => w.max_lifetime(entry.duration_or_off()?),
            "cancel_after" => w.cancel_after(entry.duration_or_off()?),
            "hold_warning" => w.hold_warning(entry.duration_or_off()?),
            "reserved" => w.reserved(entry.count()?),
            "latency_target" => w.latency_target(entry.duration_or_off()?),
            "tenant_max_size" | "breaker" if entry.is_off() => w,
            "tenant_max_size" => w.tenant_max_size(entry.count()?),
            "breaker" => w.breaker(breaker(entry)?),
            _ => match TIMEOUTS.iter().find(|(ours, _)| *ours == key) {
                Some((_, name)) => w.timeout(name, entry.duration_or_off()?),
                None if TOP_KEYS.contains(&key.as_str()) => {
                    return Err(
                        entry.error("this is a top-level key; move it above the first [table]")
                    );
                }
                None => return Err(entry.unknown(&key, &WORKLOAD_KEYS)),
            },
        };
    }
    if sized { Ok(w) } else { Err(missing) }
}

/// TOML reads an unquoted `app.region` as a table, which Postgres knows by the dotted name.
fn settings(mut w: WorkloadConfig, table: Entry, prefix: &str) -> Result<WorkloadConfig, Error> {
    for (key, entry) in table.table()? {
        let name = format!("{prefix}{key}").to_lowercase();
        w = match entry.value.kind {
            ValueKind::Table(_) => settings(w, entry, &format!("{name}."))?,
            _ if w.settings.contains_key(&name) => {
                return Err(
                    entry.error("set twice, in different spellings; keep the lower-case one")
                );
            }
            _ => w.setting(&name, entry.text()?),
        };
    }
    Ok(w)
}

fn breaker(table: Entry) -> Result<BreakerConfig, Error> {
    let mut b = BreakerConfig::default();
    if table.flag().is_ok() {
        return Ok(b);
    }
    for (key, entry) in table.table()? {
        b = match key.as_str() {
            "failure_rate" => {
                b.failure_rate(entry.parsed("is not a number; write a share, such as 0.5")?)
            }
            "slow_call" => b.slow_call(entry.duration_or_off()?),
            "window" => b.window(entry.duration()?),
            "min_calls" => b.min_calls(entry.count()?),
            "open_for" => b.open_for(entry.duration()?),
            "probes" => b.probes(entry.count()?),
            _ => return Err(entry.unknown(&key, &BREAKER_KEYS)),
        };
    }
    Ok(b)
}

/// The environment variable that overrides a dotted key.
pub(super) fn variable(path: &str) -> String {
    format!("BULKHEAD__{}", path.replace('.', "__").to_uppercase())
}

/// A value, and where it stands.
struct Entry {
    path: String,
    value: Value,
}

impl Entry {
    fn table(self) -> Result<BTreeMap<String, Entry>, Error> {
        let ValueKind::Table(table) = self.value.kind else {
            return Err(self.error("expected a table of keys, as under [workloads.checkout]"));
        };
        let dot = if self.path.is_empty() { "" } else { "." };
        let entries = table.into_iter().map(|(key, value)| {
            let path = format!("{}{dot}{key}", self.path);
            (key, Entry { path, value })
        });
        Ok(entries.collect())
    }

    fn text(&self) -> Result<String, Error> {
        self.value
            .clone()
            .into_string()
            .map_err(|_| self.error("expected one value, not a list or a table"))
    }

    fn parsed<T: std::str::FromStr>(&self, problem: &str) -> Result<T, Error> {
        self.text()?.trim().parse().map_err(|_| self.refuse(problem))
    }

    fn count(&self) -> Result<u32, Error> {
        // `4.000` may mean four thousand.
        if matches!(self.value.kind, ValueKind::Float(_)) {
            return Err(self.refuse("has a decimal point; write a whole number, such as 10"));
        }
        self.parsed("is not a count; write a whole number, such as 10")
    }

    fn flag(&self) -> Result<bool, Error> {
        Value::from(self.text()?.trim())
            .into_bool()
            .map_err(|_| self.refuse("is neither true nor false"))
    }

    fn is_off(&self) -> bool {
        self.text().is_ok_and(|text| matches!(text.trim().to_lowercase().as_str(), "off" | "false"))
    }

    fn duration(&self) -> Result<Duration, Error> {
        let text = self.text()?;
        let text = text.trim();
        if text.parse::<f64>().is_ok() {
            return Err(self.refuse(format!("has no unit; write \"{text}s\" or \"{text}ms\"")));
        }
        humantime::parse_duration(text).map_err(|_| {
            self.refuse("is not a duration; write one such as \"250ms\", \"1.5s\" or \"2m\"")
        })
    }

    fn duration_or_off(&self) -> Result<Option<Duration>, Error> {
        if self.is_off() { Ok(None) } else { self.duration().map(Some) }
    }

    fn target(&self) -> Result<Target, Error> {
        Target::parse(&self.text()?).map_err(|problem| self.error(problem))
    }

    fn unknown(&self, key: &str, known: &[&str]) -> Error {
        self.error(format!("unknown key; {}", suggest(key, known.iter().copied())))
    }

    /// An error that shows the value, unless that is a misplaced URL.
    fn refuse(&self, problem: impl Display) -> Error {
        match self.text() {
            Ok(text) if !text.contains("://") => self.error(format!("`{text}` {problem}")),
            _ => self.error(format!("the value {problem}")),
        }
    }

    fn error(&self, problem: impl Display) -> Error {
        match self.value.origin() {
            Some("the environment") => Error::config(variable(&self.path), problem),
            // A URL pasted where a key belongs.
            _ if self.path.contains("://") => Error::config("a key that is a URL", problem),
            _ => Error::config(&self.path, problem),
        }
    }
}
