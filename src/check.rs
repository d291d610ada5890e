//! Tries a config on the server, and compares what it may need with what the server allows.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use crate::{
    config::Config,
    error::Error,
    postgres::{
        connector::{Connector, ServerInfo},
        monitor::{ControlInfo, Monitors},
        preflight::preflight,
    },
    runtime::Spawner,
};

/// The least time that the control connection gets, to show what it may do.
const MONITOR_WAIT: Duration = Duration::from_secs(5);

/// What [`check`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Each workload, by name. `None` for one that a connection limit kept from connecting.
    pub workloads: BTreeMap<String, Option<WorkloadReport>>,
    /// Each limit on connections that applies.
    pub limits: Vec<ConnectionLimit>,
}

/// One workload, as the server sees it.
#[derive(Clone)]
#[non_exhaustive]
pub struct WorkloadReport {
    /// Its hard cap.
    pub max_size: usize,
    /// As `ROLE@ADDRESS/DATABASE`.
    pub target: String,
    /// Its timeouts and settings in force, by their names in Postgres.
    pub settings: BTreeMap<String, String>,
    /// The guarantees that are off for this workload, and what its URL asks for and does not get.
    pub warnings: Vec<String>,
    /// Whether it is behind a transaction-mode pooler. The server's limits then apply to the
    /// pooler's connections, not to this workload's.
    pub shares_backends: bool,
}

/// A limit of a server, a database or a role, and what the config may need of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionLimit {
    /// Whose limit it is.
    pub scope: String,
    /// The connections needed with every workload full, control connections included.
    pub needed: usize,
    /// The connections allowed, not counting those reserved for superusers.
    pub allowed: usize,
    /// Whether this is the limit of a workload's own role, which is meant to be reached.
    pub fleet_cap: bool,
}

impl ConnectionLimit {
    /// Whether the config can work within it.
    pub fn fits(&self) -> bool {
        self.fleet_cap || self.needed <= self.allowed
    }
}

impl fmt::Display for ConnectionLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} allows {} connections, and up to {} are needed",
            self.scope, self.allowed, self.needed
        )
    }
}

/// Leaves out the settings: applications keep secrets in custom ones.
impl fmt::Debug for WorkloadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkloadReport")
            .field("max_size", &self.max_size)
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}

/// Tries a config on the server, as if `replicas` processes ran it. It changes nothing there.
///
/// # Errors
/// As [`Bulkhead::connect`](crate::Bulkhead::connect).
///
/// # Cancel safety
/// Dropping the future closes what it had opened.
pub async fn check(config: &Config, replicas: u32) -> Result<Report, Error> {
    let config = config.clone().with_default_target()?;
    let monitors = Monitors::new(Arc::new(Spawner::new()));
    let connectors = Connector::for_each_workload(&config, &monitors, |_| None);
    let timeouts = config.workloads.values().map(|workload| workload.limits.acquire_timeout);
    preflight(&config, &connectors, timeouts.fold(MONITOR_WAIT, Duration::max)).await?;
    let workloads =
        config.workloads.iter().zip(&connectors).map(|((name, workload), connector)| {
            let limitations = connector.limitations().into_iter().map(|it| it.as_str());
            let report = connector.server_info.get().map(|info| WorkloadReport {
                max_size: workload.limits.max_size,
                target: format!("{}@{}/{}", info.role, info.address, info.database),
                settings: info.settings.clone(),
                warnings: limitations
                    .chain(connector.target().warnings())
                    .map(String::from)
                    .collect(),
                shares_backends: info.shares_backends,
            });
            (name.clone(), report)
        });
    let limits = connection_limits(&config, &connectors, replicas as usize);
    let report = Report { workloads: workloads.collect(), limits };
    monitors.close().await;
    Ok(report)
}

/// `connectors` are in the order of `config.workloads`. Those that have not connected are left out.
pub(crate) fn connection_limits(
    config: &Config,
    connectors: &[Arc<Connector>],
    replicas: usize,
) -> Vec<ConnectionLimit> {
    let mut servers = BTreeMap::<_, Vec<_>>::new();
    for (workload, connector) in config.workloads.values().zip(connectors) {
        if let Some(info) = connector.server_info.get().filter(|info| !info.shares_backends) {
            servers.entry(info.server).or_default().push((
                workload.limits.max_size,
                info,
                connector.monitor().control(),
            ));
        }
    }
    let budget = config.max_connections.map_or(usize::MAX, |budget| budget as usize);
    servers
        .into_values()
        .flat_map(|workloads| Demand { workloads, budget, replicas }.limits())
        .collect()
}

/// The workloads on one server, each with its `max_size` and its control connection.
struct Demand<'a> {
    workloads: Vec<(usize, &'a ServerInfo, Option<ControlInfo>)>,
    budget: usize,
    replicas: usize,
}

impl Demand<'_> {
    fn limits(&self) -> Vec<ConnectionLimit> {
        let mut limits = BTreeMap::new();
        for (_, info, _) in &self.workloads {
            let server = format!("server {}", info.address);
            let mut add = |scope: String, allowed, needed: &dyn Fn() -> usize, fleet_cap| {
                let entry = limits.entry(scope.clone());
                entry
                    .or_insert_with(|| ConnectionLimit {
                        scope,
                        needed: needed(),
                        allowed,
                        fleet_cap,
                    })
                    .fleet_cap &= fleet_cap;
            };
            if let Some(allowed) = info.role_limit {
                let needed = || self.wanted(|role, _| role == info.role);
                add(
                    format!("role {} on {server}", info.role),
                    allowed,
                    &needed,
                    info.has_own_target,
                );
            }
            if let Some(allowed) = info.database_limit {
                let needed = || self.admitted(|database| database == info.database);
                add(format!("database {} on {server}", info.database), allowed, &needed, false);
            }
            add(server, info.server_limit, &|| self.admitted(|_| true), false);
        }
        limits.into_values().rev().collect()
    }

    /// The connections that all replicas may ask for, among those of a role and a database.
    fn wanted(&self, counts: impl Fn(&str, &str) -> bool) -> usize {
        let slots = self
            .workloads
            .iter()
            .filter(|(_, f, _)| counts(&f.role, &f.database))
            .map(|(size, ..)| size);
        let controls = self.workloads.iter().filter_map(|(_, _, control)| control.as_ref());
        let controls: BTreeSet<_> =
            controls.filter(|it| counts(&it.role, &it.database)).map(|it| it.pid).collect();
        (slots.sum::<usize>().min(self.budget) + controls.len()).saturating_mul(self.replicas)
    }

    /// Like [`wanted`](Self::wanted) for a database, but only those that the roles' limits let through.
    fn admitted(&self, counts: impl Fn(&str) -> bool) -> usize {
        let capped: BTreeMap<_, _> = self
            .workloads
            .iter()
            .filter_map(|(_, f, _)| Some((f.role.as_str(), f.role_limit?)))
            .collect();
        let within = capped.iter().map(|(capped, &limit)| {
            self.wanted(|role, db| role == *capped && counts(db)).min(limit)
        });
        let free = self.wanted(|role, database| !capped.contains_key(role) && counts(database));
        (free + within.sum::<usize>()).min(self.wanted(|_, database| counts(database)))
    }
}
