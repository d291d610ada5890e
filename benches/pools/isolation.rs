//! Hard times: callers who leave, peaks that take turns, and a server short of CPU.

use std::{
    ops::DerefMut,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use sqlx::{AssertSqlSafe, PgConnection, PgExecutor, postgres::PgPoolOptions};
use sqlx_bulkhead::{Bulkhead, Pool};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Bench, end_backends,
    measure::{
        ROUND, Series,
        Target::{self, AtLeast, AtMost},
        millis, rate, round_count, rounds,
    },
    support::{config, ms, run, single},
    throughput::{CALLERS, point},
};

pub const SEPARATE: &str = "separate `PgPool`s";

/// Point queries a second, when one call in twenty is a 10 s query that is dropped after 20 ms.
async fn useful<P: Clone + Send + Sync + 'static, A, C>(pool: P, acquire: fn(&P) -> A) -> f64
where
    A: Future<Output = sqlx::Result<C>> + Send + 'static,
    C: DerefMut<Target = PgConnection> + Send,
    for<'c> &'c P: PgExecutor<'c>,
{
    let (served, length) = (Arc::new(AtomicU32::new(0)), Duration::from_secs(11));
    let mut callers = JoinSet::new();
    for seed in 0..CALLERS {
        let (pool, served, mut rng) =
            (pool.clone(), served.clone(), fastrand::Rng::with_seed(seed as u64));
        callers.spawn(async move {
            loop {
                if rng.u8(..20) == 0 {
                    // The 20 ms start once it has a connection, or few would ever get to run.
                    let Ok(mut connection) = acquire(&pool).await else { continue };
                    let _ = timeout(
                        ms(20),
                        sqlx::query("select pg_sleep(10)").execute(&mut *connection),
                    )
                    .await;
                } else if sqlx::query("select name from items where id = 1")
                    .execute(&pool)
                    .await
                    .is_ok()
                {
                    served.fetch_add(1, Relaxed);
                }
            }
        });
    }
    sleep(length).await;
    f64::from(served.load(Relaxed)) / length.as_secs_f64()
}

/// A flood of reports beside checkout.
#[derive(Clone, Copy)]
struct Flood {
    name: &'static str,
    report: &'static str,
    /// Between checkouts.
    interval: Duration,
}

const FLOODS: [Flood; 3] = [
    Flood {
        name: "joining reports",
        report: "select count(*) from items a, items b where a.id <= 200 and a.id + b.id > 0",
        interval: Duration::from_millis(2),
    },
    Flood {
        name: "short hashing reports",
        report: "select max(md5(name || n)) from items, generate_series(1, 4) n",
        interval: Duration::from_millis(1),
    },
    Flood {
        name: "long sorts",
        report: "select count(distinct name || n) from items, generate_series(1, 60) n",
        interval: Duration::from_millis(5),
    },
];

/// The guard tries one limit after another, while plain pools are steady almost at once.
const GUARD_SETTLES: Duration = Duration::from_secs(5);
const PLAIN_SETTLES: Duration = Duration::from_secs(1);
const COUNTED: Duration = Duration::from_secs(3);

/// Checkout's p99 in milliseconds and reports a second, over the time that follows `settling`.
async fn run_flood<P: Clone + Send + Sync + 'static>(
    checkout: P,
    reporting: P,
    flood: Flood,
    settling: Duration,
) -> (f64, f64)
where
    for<'c> &'c P: PgExecutor<'c>,
{
    let (reports, began) = (Arc::new(AtomicU32::new(0)), Instant::now());
    let mut reporters = JoinSet::new();
    for _ in 0..12 {
        let (reporting, reports) = (reporting.clone(), reports.clone());
        reporters.spawn(async move {
            loop {
                let report = sqlx::raw_sql(AssertSqlSafe(flood.report)).execute(&reporting).await;
                reports
                    .fetch_add(u32::from(report.is_ok() && began.elapsed() >= settling), Relaxed);
            }
        });
    }
    // Open loop: a checkout starts on schedule, whether or not the last has ended.
    let mut schedule = tokio::time::interval(flood.interval);
    let mut checkouts = Vec::new();
    while began.elapsed() < settling + COUNTED {
        schedule.tick().await;
        let (checkout, sent) = (checkout.clone(), Instant::now());
        let task = tokio::spawn(async move {
            sqlx::query("select name from items where id = 1").execute(&checkout).await.unwrap();
            millis(sent.elapsed())
        });
        checkouts.extend((began.elapsed() >= settling).then_some(task));
    }
    let reports = f64::from(reports.load(Relaxed)) / COUNTED.as_secs_f64();
    (
        Series(join_all(checkouts).await.into_iter().map(Result::unwrap).collect()).quantile(0.99),
        reports,
    )
}

impl Bench {
    pub async fn abandon(&mut self) {
        let url = &self.db.url;
        // One round, since each must outlast the abandoned query.
        let plain = PgPoolOptions::new().max_connections(8).connect(url).await.unwrap();
        let theirs = Series::from(useful(plain, |pool| pool.acquire().boxed()).await);
        end_backends(url).await;
        let ours = Series::from(useful(single(url, "max_size = 8").await.1, Pool::acquire).await);
        self.results.headline(
            "Queries a second, while 5% of callers abandon a 10 s query",
            [&ours, &theirs],
        );
        self.results.ratio(
            "useful queries a second when 5% of calls abandon a 10 s query",
            &ours,
            (SEPARATE, &theirs),
            AtLeast(10.0),
        );

        let (_, pool) = single(url, "max_size = 4; min_size = 4").await;
        let recover = async || {
            let _ =
                timeout(ms(37), join_all((0..4).map(|_| run(&pool, "select pg_sleep(30)")))).await;
            let dropped = Instant::now();
            point(&pool).await;
            let took = dropped.elapsed();
            sleep(ms(50)).await;
            took.as_secs_f64() * 1e3
        };
        let [recovery] = rounds(11, [&|| recover().boxed_local()]).await;
        self.results.figure(
            "ms until a pool of 4 serves again after four dropped sleeps",
            recovery,
            AtMost(250.0),
        );
    }

    pub async fn budget(&mut self) {
        for (count, seconds) in [(3, 1), (2, 1), (2, 3)] {
            let calls = async |budget: &'static str, size: usize| {
                let workloads: String = (0..count)
                    .map(|index| format!("workloads.w{index}.max_size = {size}\n"))
                    .collect();
                let bulkhead =
                    Bulkhead::connect(config(&self.db.url, &format!("{budget}\n{workloads}")))
                        .await
                        .unwrap();
                let mut sum = 0.0;
                for turn in 0..count + 1 {
                    let pool = bulkhead.pool(&format!("w{}", turn % count)).unwrap();
                    let call = move |_| {
                        let pool = pool.clone();
                        async move {
                            sqlx::query("select pg_sleep(0.01)").execute(&pool).await.unwrap();
                        }
                    };
                    sum += rate(CALLERS, Duration::from_secs(seconds), call).await;
                }
                sum / (count + 1) as f64
            };
            // One round, since these calls only sleep and so vary little.
            let shared = Series::from(calls("max_connections = 24", 24).await);
            let split = Series::from(calls("", 24 / count).await);
            let work = format!(
                "10 ms queries a second, {count} workloads peaking in {seconds} s turns, budget 24"
            );
            self.results.ratio(&work, &shared, ("a fixed split", &split), AtLeast(1.8));
        }
    }

    pub async fn guard(&mut self) {
        let url = self.db.url.clone();
        let guarded = async |target_ms: f64| {
            let toml = format!(
                "workloads.checkout = {{ max_size = 8, min_size = 8, critical = true, latency_target = '{:.0}us' }}
                 workloads.reporting = {{ max_size = 10, read_only = true, acquire_timeout = '1m' }}",
                target_ms * 1e3
            );
            let bulkhead = Bulkhead::connect(config(&url, &toml)).await.unwrap();
            (bulkhead.pool("checkout").unwrap(), bulkhead.pool("reporting").unwrap(), bulkhead)
        };
        let mut last_target = 0.0;
        for flood in FLOODS {
            let mut series: [Series; 4] = Default::default();
            for _ in 0..round_count(3) {
                let plain = |size| {
                    PgPoolOptions::new().max_connections(size).min_connections(size).connect(&url)
                };
                let theirs = run_flood(
                    plain(8).await.unwrap(),
                    plain(10).await.unwrap(),
                    flood,
                    PLAIN_SETTLES,
                )
                .await;
                end_backends(&url).await;
                last_target = theirs.0 * 0.4;
                let (checkout, reporting, bulkhead) = guarded(last_target).await;
                let ours = run_flood(checkout, reporting, flood, GUARD_SETTLES).await;

                bulkhead.close(ROUND).await;
                series
                    .iter_mut()
                    .zip([ours.0, theirs.0, ours.1, theirs.1])
                    .for_each(|(series, figure)| series.0.push(figure));
            }
            self.results.ratio(
                &format!("checkout's p99 in ms under {}, guard on", flood.name),
                &series[0],
                (SEPARATE, &series[1]),
                AtMost(0.5),
            );
            self.results.ratio(
                &format!("{} finished a second meanwhile", flood.name),
                &series[2],
                (SEPARATE, &series[3]),
                AtLeast(0.7),
            );
        }
        let (checkout, reporting, _) = guarded(last_target).await;
        let (_, reports) = run_flood(
            checkout,
            reporting,
            Flood { report: "select pg_sleep(0.25)", ..FLOODS[0] },
            GUARD_SETTLES,
        )
        .await;
        self.results.figure(
            "reporting slots in use, of 10, under a flood that only sleeps",
            Series(vec![reports / 4.0]),
            Target::None,
        );
    }
}
