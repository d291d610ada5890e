//! The I/O that the ledger asks for. Each job reports when it is dropped, so that neither a panic
//! nor a dying runtime loses a slot.

use std::{sync::Arc, time::Instant};

use crate::{
    admission::{Closing, Job, Retirement, WorkloadId},
    core::Core,
    postgres::{Connection, fault},
};

#[cold]
pub(crate) fn start(core: &Arc<Core>, job: Job<Box<Connection>>) {
    let (tasks, core) = (&core.tasks, core.clone());
    match job {
        Job::Open(id) => tasks.on_app(Opening { core, id, reported: false }.run()),
        Job::Check(id, connection) => {
            tasks.here(Checking { core, id, connection: Some(connection), alive: false }.run())
        }
        Job::Close(closing, connection) => {
            drop(tasks.on_keeper(Leaving { core, closing, connection }.run()))
        }
    }
}

struct Opening {
    core: Arc<Core>,
    id: WorkloadId,
    reported: bool,
}

impl Opening {
    async fn run(mut self) {
        let workload = self.core.workload(self.id);
        let (began, timeout) = (Instant::now(), self.core.ledger().acquire_timeout(self.id));
        let result = Connection::open(workload.profile(), timeout)
            .await
            .map_err(|cause| (fault(&cause), cause));
        workload
            .metrics
            .connected(result.as_ref().map(|_| began.elapsed()).map_err(|(fault, _)| *fault));
        self.reported = true;
        self.core.step(|ledger, step| ledger.opened(self.id, Some(result), step));
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        if self.reported {
            return;
        }
        let panicked = std::thread::panicking().then(|| {
            let cause = sqlx::Error::Configuration(
                "after_connect or the provider of options panicked".into(),
            );
            Err((fault(&cause), Arc::new(cause)))
        });
        // From the keeper, or the next try would go straight back to the dying runtime.
        let (core, id) = (self.core.clone(), self.id);
        self.core.tasks.on_keeper(async move {
            if panicked.is_none() {
                core.tasks.forget_app();
            }
            core.step(|ledger, step| ledger.opened(id, panicked, step));
        });
    }
}

struct Checking {
    core: Arc<Core>,
    id: WorkloadId,
    connection: Option<Box<Connection>>,
    alive: bool,
}

impl Checking {
    async fn run(mut self) {
        let timeout = self.core.ledger().acquire_timeout(self.id);
        if let Some(connection) = &mut self.connection {
            self.alive = connection.answers_ping(timeout).await;
        }
    }
}

impl Drop for Checking {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.core.step(|ledger, step| ledger.checked(self.id, connection, self.alive, step));
        }
    }
}

struct Leaving {
    core: Arc<Core>,
    closing: Closing,
    connection: Box<Connection>,
}

impl Leaving {
    async fn run(mut self) {
        self.core.workload(self.closing.workload).metrics.closed(self.closing.why);
        if self.closing.why == Retirement::Broken {
            self.core.broken.notify_one();
        }
        self.connection.close(self.closing.why).await;
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        self.core.step(|ledger, step| ledger.closed(self.closing, step));
    }
}
