//! Runs a scenario on a `PgPool` and on a bulkhead, in each way, and compares the failures.
//!
//! The runs of a scenario go on at the same time. Each has its own thread, runtime, proxy and role,
//! and a table `t (n int)`.

use std::{convert::Infallible, panic::resume_unwind, thread, time::Duration};

use sqlx::{
    PgPool,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::{sync::oneshot, time::sleep};

use crate::{
    client::{Client, Options, Outcomes, Side, Way},
    runner::block_on,
    servers::{self, Database},
    support::{ms, poll_until, proxy::Proxy, run, value},
};

/// How long a test waits before it fails. It is under the default `stall_timeout`, and under the
/// `pg_sleep(60)` that stands for a statement that only a cancel can end.
pub const PATIENCE: Duration = Duration::from_secs(45);

pub const WAYS: [Way; 3] = [Way::Query, Way::Lease, Way::Transaction];

/// Conditions on `pg_stat_activity`.
pub const CONTROL: &str = "application_name like '%:control'";
pub const WORKLOAD: &str = "application_name not like '%:control'";

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Polls `holds` until it is true, seldom enough for dozens of runs to do so at once.
pub async fn until(what: &str, holds: impl AsyncFnMut() -> bool) {
    poll_until(PATIENCE, ms(100), what, holds).await
}

/// Awaits `future`. Panics after [`PATIENCE`].
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it hung")
}

/// Awaits `work`, and panics if `holds` is ever false meanwhile.
pub async fn always<T>(what: &str, holds: impl Fn() -> bool, work: impl Future<Output = T>) -> T {
    let watch = async {
        while holds() {
            sleep(ms(10)).await;
        }
        panic!("for a time it was not true that {what}")
    };
    tokio::select! {
        output = work => output,
        never = watch => match never as Infallible {},
    }
}

/// Starts `work` at once, on a thread and a runtime of its own.
pub fn on_another_runtime(
    work: impl AsyncFnOnce() + Send + 'static,
) -> impl Future<Output = ()> + 'static {
    let (done, wait) = oneshot::channel();
    thread::spawn(move || {
        block_on(work());
        done.send(())
    });
    async { wait.await.expect("the other thread panicked") }
}

/// One run of a scenario: one side, in one way.
pub struct Run {
    pub side: Side,
    pub way: Way,
    pub role: String,
    /// The role's URL, through the proxy.
    pub url: String,
    pub proxy: Proxy,
    /// A superuser's pool, which does not go through the proxy.
    pub admin: PgPool,
    pub database: Database,
    outcomes: Outcomes,
}

impl Run {
    pub async fn new(database: &Database, side: Side, way: Way) -> Self {
        let (role, proxy) = (servers::unique_name(), Proxy::to(database.port()));
        let options = database.options().options([("search_path", &role)]);
        let (port, name) = (proxy.port, options.get_database().unwrap());
        let url = format!("postgres://{role}:hunter2@127.0.0.1:{port}/{name}?sslmode=disable");
        let admin = PgPoolOptions::new().test_before_acquire(false).acquire_timeout(PATIENCE);
        let (admin, database) = (admin.connect_lazy_with(options), database.clone());
        let this =
            Self { side, way, role, url, proxy, admin, database, outcomes: Default::default() };
        this.admin(&this.setup()).await;
        this
    }

    /// For a test that needs one run on the shared database, with a bulkhead and queries.
    pub async fn single() -> Self {
        Self::new(&servers::shared().await, Side::Bulkhead, Way::Query).await
    }

    fn setup(&self) -> String {
        let role = &self.role;
        format!(
            "create role {role} login password 'hunter2';
             create schema authorization {role} create table t (n int)"
        )
    }

    /// Lets the role use a second server too, and gives that server's port.
    pub async fn second_server(&self) -> u16 {
        let second = servers::second().await;
        second.run(&self.setup()).await;
        second.port()
    }

    pub async fn open(&self, options: Options) -> Client {
        self.open_at(&self.url, options).await
    }

    /// Like [`open`](Self::open), but not through the proxy.
    pub async fn open_direct(&self, options: Options) -> Client {
        self.open_at(&self.url_via(self.database.port()), options).await
    }

    /// The role's URL, with another port.
    pub fn url_via(&self, port: u16) -> String {
        self.url.replace(&format!(":{}/", self.proxy.port), &format!(":{port}/"))
    }

    pub async fn open_at(&self, url: &str, options: Options) -> Client {
        let opened = Client::open(self.side, self.way, url, options, self.outcomes.clone());
        let opened = soon(opened).await;
        opened.unwrap_or_else(|error| panic!("start-up failed: {error}"))
    }

    pub async fn try_open(&self, options: Options) -> sqlx::Result<Client> {
        Client::open(self.side, self.way, &self.url, options, self.outcomes.clone()).await
    }

    /// Runs `sql` as a superuser. `$role` in it stands for this run's role.
    pub async fn admin(&self, sql: &str) {
        run(&self.admin, &sql.replace("$role", &self.role)).await.unwrap();
    }

    /// The process ids of the role's backends that meet a condition on `pg_stat_activity`.
    pub async fn backends(&self, condition: &str) -> Vec<i32> {
        let sql = format!(
            "select pid from pg_stat_activity where usename = '{}' and {condition} order by 1",
            self.role
        );
        sqlx::query_scalar(sqlx::AssertSqlSafe(sql)).fetch_all(&self.admin).await.unwrap()
    }

    pub async fn until_backends(&self, condition: &str, count: usize) {
        let holds = async || self.backends(condition).await.len() == count;
        until(&format!("{count} backends have {condition}"), holds).await;
    }

    pub async fn until_sleeping(&self, count: usize) {
        self.until_backends("wait_event = 'PgSleep'", count).await;
    }

    /// Ends the backends that meet a condition, and waits until they are gone.
    pub async fn terminate(&self, condition: &str) {
        self.admin(&format!(
            "select pg_terminate_backend(pid, 30000) from pg_stat_activity
              where usename = '$role' and {condition}"
        ))
        .await;
    }

    /// Locks `t`, so that statements on it wait until the result is dropped.
    pub async fn lock_table(&self) -> sqlx::PgTransaction<'static> {
        let mut transaction = self.admin.begin().await.unwrap();
        run(&mut *transaction, "lock t").await.unwrap();
        transaction
    }

    pub async fn until_blocked(&self, count: usize) {
        self.until_backends("wait_event = 'relation'", count).await;
    }

    /// Listens on the channel that has the role's name.
    pub async fn listen(&self) -> PgListener {
        let mut listener = PgListener::connect_with(&self.admin).await.unwrap();
        listener.listen(&self.role).await.unwrap();
        listener
    }

    pub async fn rows(&self) -> usize {
        value(&self.admin, "select count(*) from t").await.parse().unwrap()
    }
}

/// Asserts that in each way the bulkhead fails no more recorded calls than `PgPool`.
pub async fn compare(scenario: impl AsyncFn(&Run) + Sync) {
    compare_on(&servers::shared().await, scenario);
}

pub fn compare_on(database: &Database, scenario: impl AsyncFn(&Run) + Sync) {
    let outcomes = run_all(database, &[Side::PgPool, Side::Bulkhead], scenario);
    let (theirs, ours) = outcomes.split_at(WAYS.len());
    for ((way, theirs), ours) in WAYS.iter().zip(theirs).zip(ours) {
        assert!(theirs.iter().any(Result::is_ok), "{way:?}: PgPool completed nothing: {theirs:?}");
        assert_eq!(theirs.len(), ours.len(), "{way:?}: the sides made different calls");
        let (their_errors, our_errors) = (errors(theirs), errors(ours));
        assert!(
            our_errors.len() <= their_errors.len(),
            "{way:?}: of {} calls, PgPool failed {} and the bulkhead {}, first with: {}",
            ours.len(),
            their_errors.len(),
            our_errors.len(),
            our_errors[0]
        );
    }
}

/// For what `PgPool` does not have: runs the bulkhead's side only, where no recorded call may fail.
pub async fn each_way(scenario: impl AsyncFn(&Run) + Sync) {
    each_way_on(&servers::shared().await, scenario);
}

pub fn each_way_on(database: &Database, scenario: impl AsyncFn(&Run) + Sync) {
    for (way, outcomes) in WAYS.iter().zip(run_all(database, &[Side::Bulkhead], scenario)) {
        assert_eq!(errors(&outcomes).first(), None, "{way:?}");
    }
}

fn errors(outcomes: &[Result<(), String>]) -> Vec<&String> {
    outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect()
}

/// Gives the outcomes of each run, by side and then by way.
fn run_all(
    database: &Database,
    sides: &[Side],
    scenario: impl AsyncFn(&Run) + Sync,
) -> Vec<Vec<Result<(), String>>> {
    let run_one = |side, way| {
        block_on(async {
            let run = Run::new(database, side, way).await;
            scenario(&run).await;
            run.outcomes.lock().unwrap().clone()
        })
    };
    thread::scope(|scope| {
        let runs = sides.iter().flat_map(|&side| WAYS.map(|way| (side, way)));
        let threads: Vec<_> = runs
            .map(|(side, way)| {
                // A panic's message names its thread.
                let thread = thread::Builder::new().name(format!("{side:?}, {way:?}"));
                thread.spawn_scoped(scope, move || run_one(side, way)).unwrap()
            })
            .collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}
