//! Interleaved rounds, their medians and their spread.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::{LocalBoxFuture, join_all};

pub const ROUND: Duration = Duration::from_millis(600);

/// One figure for each round.
#[derive(Clone, Default)]
pub struct Series(pub Vec<f64>);

impl Series {
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Round by round, so that a slow spell of the machine cancels out.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect())
    }
}

/// Runs each contender once to warm up, then once a round, starting each round with the next.
pub async fn rounds<'a, const N: usize>(
    count: usize,
    contenders: [&dyn Fn() -> LocalBoxFuture<'a, f64>; N],
) -> [Series; N] {
    let mut series = [const { Series(Vec::new()) }; N];
    for round in 0..=count {
        for index in (0..N).map(|offset| (round + offset) % N) {
            let figure = contenders[index]().await;
            series[index].0.extend((round > 0).then_some(figure));
        }
    }
    series
}

/// Calls a second, from this many tasks that each make one call after another.
pub async fn rate<F: Future<Output = ()> + Send>(
    callers: usize,
    length: Duration,
    call: impl Fn(usize) -> F + Clone + Send + 'static,
) -> f64 {
    let (began, over) = (Instant::now(), Arc::new(AtomicBool::new(false)));
    let tasks: Vec<_> = (0..callers)
        .map(|caller| {
            let (call, over) = (call.clone(), over.clone());
            tokio::spawn(async move {
                let mut calls = 0_u32;
                while !over.load(Relaxed) {
                    call(caller).await;
                    calls += 1;
                }
                calls
            })
        })
        .collect();
    tokio::time::sleep(length).await;
    over.store(true, Relaxed);
    let calls: u32 = join_all(tasks).await.into_iter().map(Result::unwrap).sum();
    f64::from(calls) / began.elapsed().as_secs_f64()
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub struct Row {
    pub work: String,
    /// What the ratio is to, or `None` for a plain figure.
    pub peer: Option<&'static str>,
    pub series: Series,
    pub target: Target,
    /// The medians behind a ratio.
    detail: String,
}

impl Row {
    pub fn is_met(&self) -> Option<bool> {
        match self.target {
            Target::AtLeast(least) => Some(self.series.median() >= least),
            Target::AtMost(most) => Some(self.series.median() <= most),
            Target::None => None,
        }
    }
}

#[derive(Default)]
pub struct Results(pub Vec<Row>);

impl Results {
    pub fn ratio(
        &mut self,
        work: &str,
        ours: &Series,
        (peer, theirs): (&'static str, &Series),
        target: Target,
    ) {
        let detail = format!("{} and {}", brief(ours.median()), brief(theirs.median()));
        self.0.push(Row {
            work: work.into(),
            peer: Some(peer),
            series: ours.over(theirs),
            target,
            detail,
        });
    }

    pub fn figure(&mut self, work: &str, series: Series, target: Target) {
        self.0.push(Row { work: work.into(), peer: None, series, target, detail: String::new() });
    }
}

pub fn brief(figure: f64) -> String {
    let decimals = [100.0, 10.0].iter().take_while(|&&bound| figure < bound).count();
    format!("{figure:.decimals$}")
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| work | against | median | range | ours and theirs | target |\n| --- | --- | --- | --- | --- | --- |"
        )?;
        for row in &self.0 {
            let times = if row.peer.is_some() { "x" } else { "" };
            let [least, median, most] =
                [0.0, 0.5, 1.0].map(|share| brief(row.series.quantile(share)));
            let target = match row.target {
                Target::AtLeast(bound) => format!("≥ {bound}{times}"),
                Target::AtMost(bound) => format!("≤ {bound}{times}"),
                Target::None => String::new(),
            };
            let missed = if row.is_met() == Some(false) { ", **missed**" } else { "" };
            writeln!(
                f,
                "| {} | {} | {median}{times} | {least} to {most} | {} | {target}{missed} |",
                row.work,
                row.peer.unwrap_or(""),
                row.detail
            )?;
        }
        Ok(())
    }
}
