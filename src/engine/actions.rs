//! The I/O that the scheduler asks for: connects, pings and closes.
//!
//! Each action reports its end when it is dropped, so that neither a panic nor a runtime that shuts
//! down loses a slot.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::time::sleep;

use super::Engine;
use crate::{
    admission::{
        backoff::ConnectErrorKind,
        effects::{Action, Attempt, Closing, PingResult},
    },
    postgres::{
        connection::Connection, connector::SHORTEST_CONNECT_LIMIT, errors::ConnectError,
        session::limit_connect,
    },
};

/// A runtime that runs a task within this time is busy, not blocked.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// The longest that a slot is kept for a backend of which the server says nothing.
const LONGEST_UNSEEN: Duration = Duration::from_secs(5);

impl Engine {
    #[cold]
    pub(super) fn start(self: &Arc<Self>, actions: Vec<Action<Box<Connection>>>) {
        for action in actions {
            let engine = self.clone();
            match action {
                Action::Open(attempt) => {
                    // A connect on a blocked runtime would keep its place from callers on others.
                    let timeout = self.scheduler().limits(attempt.workload).acquire_timeout;
                    let blocked_after = (timeout / 2).max(BLOCKED_AFTER);
                    let open = Open { engine, attempt, result: None }.run().boxed();
                    self.spawner.on_application(
                        self.spawner.clone().drop_if_blocked(blocked_after, open).boxed(),
                    )
                }
                Action::Ping(attempt, connection) => {
                    let (connection, result) = (Some(connection), PingResult::GivenUp);
                    self.spawner
                        .on_application(Ping { engine, attempt, connection, result }.run().boxed())
                }
                Action::Close(closing, connection) => {
                    // The connect that replaces it should start on this runtime.
                    self.spawner.application();
                    self.spawner.on_background(Close { engine, closing, connection }.run())
                }
            }
        }
        self.keep_ticking();
    }

    /// Ends once a connect or a ping should be given up: a waiter needs its place, or the bulkhead is closed.
    async fn no_longer_wanted(&self, attempt: Attempt) {
        let place_is_needed = async {
            sleep(attempt.time_allowed).await;
            while !self.scheduler().should_give_up(attempt) {
                sleep(Duration::from_millis(5)).await;
            }
        };
        self.closed.run_until_cancelled(place_is_needed).await;
    }
}

struct Open {
    engine: Arc<Engine>,
    attempt: Attempt,
    /// With the generation of the settings that were used. `None` if it was given up.
    result: Option<(u64, Result<Box<Connection>, ConnectError>)>,
}

impl Open {
    /// No caller's deadline applies: a connect that is too slow for one caller still serves the next.
    async fn run(mut self) {
        let (engine, id) = (&self.engine, self.attempt.workload);
        let (workload, began) = (engine.workload(id), Instant::now());
        let connector = workload.connector();
        let mut has_asked = false;
        let on_pooler_full = || {
            let is_in_need =
                engine.step(|scheduler, effects| scheduler.make_room_on_server(id, effects));
            if std::mem::replace(&mut has_asked, true) && is_in_need {
                connector.pause_monitor();
            }
        };
        let limit = self.attempt.time_allowed.max(SHORTEST_CONNECT_LIMIT);
        let result = tokio::select! {
            biased;
            result = limit_connect(limit, connector.open(on_pooler_full)) => result,
            () = engine.no_longer_wanted(self.attempt) => return,
        };
        workload
            .metrics
            .connected(result.as_ref().map(|_| began.elapsed()).map_err(|(kind, _)| *kind));
        self.result = Some((connector.generation, result));
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let (engine, attempt, id) = (&self.engine, self.attempt, self.attempt.workload);
        match self.result.take() {
            None => engine.step(|scheduler, effects| scheduler.connect_abandoned(attempt, effects)),
            Some((_, Ok(connection))) => {
                engine.release_hooks.lock().push(connection.release_hook());
                engine.step(|scheduler, effects| scheduler.opened(attempt, connection, effects));
            }
            Some((generation, Err(error))) => {
                let is_at_limit = error.0 == ConnectErrorKind::Limit;
                let must_pause_monitor = engine.step(|scheduler, effects| {
                    scheduler.connect_failed(attempt, generation, error, effects);
                    is_at_limit
                        && scheduler.make_room_on_server(id, effects)
                        && scheduler.is_at_connection_limit(id)
                });
                if must_pause_monitor {
                    engine.workload(id).connector().pause_monitor();
                }
            }
        }
    }
}

struct Ping {
    engine: Arc<Engine>,
    attempt: Attempt,
    connection: Option<Box<Connection>>,
    result: PingResult,
}

impl Ping {
    async fn run(mut self) {
        let Some(connection) = &mut self.connection else { return };
        self.result = tokio::select! {
            biased;
            answer = connection.ping() => answer.map_or(PingResult::Failed, |()| PingResult::Answered),
            () = self.engine.no_longer_wanted(self.attempt) => PingResult::GivenUp,
        };
    }
}

impl Drop for Ping {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.engine.step(|scheduler, effects| {
                scheduler.pinged(self.attempt, connection, self.result, effects)
            });
        }
    }
}

struct Close {
    engine: Arc<Engine>,
    closing: Closing,
    connection: Box<Connection>,
}

impl Close {
    async fn run(mut self) {
        let Closing { workload, reason, keeps_slot } = self.closing;
        self.engine.workload(workload).metrics.closed(reason);
        // A caller who is waiting for this slot must still have time to connect.
        let answer_within =
            (self.engine.scheduler().limits(workload).acquire_timeout / 2).min(LONGEST_UNSEEN);
        self.connection.close(reason, keeps_slot, answer_within).await;
        let exit = self.connection.report_exit(answer_within);
        drop(self);
        if let Some(exit) = exit {
            exit.await;
        }
    }
}

impl Drop for Close {
    fn drop(&mut self) {
        self.engine.step(|scheduler, effects| scheduler.closed(self.closing, effects));
    }
}
