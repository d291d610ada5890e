//! What the bulkhead's own thread does: keeps time, probes the servers, and sees a close through.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::{admission::Fault, core::Core, observe::Reporter, postgres::fault, workload::Workload};

const TICK: Duration = Duration::from_millis(50);
const RING_EVERY: Duration = Duration::from_millis(500);
const PROBE_EVERY: Duration = Duration::from_secs(1);
/// How long a close waits, past its deadline, for the server to end what is left.
const LAST_WORD: Duration = Duration::from_secs(2);

pub(crate) async fn keep(core: Arc<Core>) {
    let probing = core.tasks.on_keeper(probe_forever(core.clone()));
    let mut reporters: Vec<Reporter> = Vec::new();
    let mut rung = Instant::now();
    loop {
        core.step(|ledger, step| ledger.tick(step));
        if rung.elapsed() >= RING_EVERY {
            rung = Instant::now();
            core.controls.ring();
        }
        core.controls.oversee();
        let workloads = core.workloads();
        reporters.resize_with(workloads.len(), Reporter::default);
        for (workload, reporter) in workloads.iter().zip(&mut reporters) {
            reporter.report(&core, workload);
        }

        let (closed, drained) = {
            let ledger = core.ledger();
            (ledger.is_closed(), ledger.is_closed() && ledger.is_drained())
        };
        let deadline = *core.deadline.lock();
        if drained {
            break;
        }
        if closed && deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            let _ = timeout(LAST_WORD, core.controls.end_backends()).await;
            break;
        }
        // Somebody is waiting for a close that has a deadline.
        let _ = timeout(if deadline.is_some() { TICK / 10 } else { TICK }, core.closing.notified())
            .await;
    }
    probing.abort();
    core.controls.close().await;
}

/// What the last probe of a workload's server found.
#[derive(Clone, Copy, Default, PartialEq)]
enum Probed {
    #[default]
    Never,
    /// Over the control connection that was opened at this instant.
    Reached(Instant),
    Failed,
}

/// Lets health turn down, and back, with no traffic.
async fn probe_forever(core: Arc<Core>) {
    let mut found: Vec<Probed> = Vec::new();
    loop {
        let workloads = core.workloads();
        found.resize(workloads.len(), Probed::Never);
        join_all(
            workloads.iter().zip(&mut found).map(|(workload, last)| probe(&core, workload, last)),
        )
        .await;
        let _ = timeout(PROBE_EVERY, core.broken.notified()).await;
        // Meanwhile the question after that backend shows whether the last answer still holds.
        sleep(TICK / 2).await;
    }
}

async fn probe(core: &Arc<Core>, workload: &Workload, last: &mut Probed) {
    let profile = workload.profile();
    let result = profile.probe().await;
    // A live change may have moved the workload to another server meanwhile.
    if profile.generation != workload.profile().generation {
        return;
    }
    let before =
        std::mem::replace(last, result.as_ref().map_or(Probed::Failed, |&at| Probed::Reached(at)));
    match result.map_err(|cause| (fault(&cause), cause)) {
        Ok(_) if before == Probed::Never || before == *last => {}
        Ok(_) => core.step(|ledger, step| ledger.server_found(workload.id, step)),
        // A full server is up. A denial may be the control's alone, so it is passed on just once.
        Err((Fault::Limit, _)) => {}
        Err((Fault::Denied, _)) if before == Probed::Failed => {}
        Err((fault, cause)) => {
            core.step(|ledger, step| ledger.server_lost(workload.id, fault, cause, step))
        }
    }
}
