//! The background thread, and where a task is spawned.
//!
//! Work on a workload's connection runs on the application's runtime, which owns the socket. The
//! tick and the monitor run on one background thread that all bulkheads share, so that cancels and
//! health go on while the application's runtime is blocked. It does block: sqlx skips the unread
//! rows of a dropped query without yielding.

use std::{
    future::{pending, poll_fn},
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock, Weak, mpsc},
    task::Poll,
    thread,
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Dispatch, dispatcher, instrument::WithSubscriber, subscriber::NoSubscriber};

/// A task that the application's runtime has not started by now goes to the background thread.
const TAKEN_OVER_AFTER: Duration = Duration::from_millis(100);

static BACKGROUND: OnceLock<Handle> = OnceLock::new();

/// The background thread's runtime. The thread starts on first use, and sleeps while it has no task.
pub(crate) fn background() -> io::Result<&'static Handle> {
    static STARTING: Mutex<()> = Mutex::new(());
    let _starting = STARTING.lock();
    if let Some(handle) = BACKGROUND.get() {
        return Ok(handle);
    }
    let (started, start) = mpsc::channel();
    thread::Builder::new().name("bulkhead".into()).spawn(
        move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                runtime.block_on(pending())
            }
            Err(error) => drop(started.send(Err(error))),
        },
    )?;
    let handle = start.recv().map_err(io::Error::other)??;
    Ok(BACKGROUND.get_or_init(|| handle))
}

/// Spawns on the caller's runtime. A caller outside any runtime gets a thread for the task, since
/// skipping rows would block the background thread.
pub(crate) fn spawn_here(task: impl Future<Output = ()> + Send + 'static) {
    match Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn(task)),
        Err(_) => drop(background().map(|it| it.spawn_blocking(|| it.block_on(task)))),
    }
}

/// Runs `task` again whenever it panics, as it does if a log subscriber or a metrics recorder does.
pub(crate) async fn restart_on_panic<F: Future<Output = ()>>(task: impl Fn() -> F) {
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        sleep(Duration::from_millis(50)).await;
    }
}

/// Spawns one bulkhead's tasks.
pub(crate) struct Spawner {
    /// The application's runtime as last seen, for connects that the background thread decides on.
    application: Mutex<Option<Handle>>,
    /// A subscriber that is set only for the thread that made the bulkhead hears from ours too.
    subscriber: Option<Dispatch>,
}

impl Spawner {
    pub fn new() -> Self {
        let subscriber = dispatcher::get_default(Dispatch::clone);
        Self {
            application: Mutex::new(Handle::try_current().ok()),
            subscriber: Some(subscriber).filter(|subscriber| !subscriber.is::<NoSubscriber>()),
        }
    }

    pub fn on_background(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = match self.subscriber.clone() {
            Some(subscriber) => task.with_subscriber(subscriber).boxed(),
            None => task.boxed(),
        };
        // A process that can start no thread must still be able to run queries.
        if let Some(runtime) = background().ok().cloned().or_else(|| self.application()) {
            runtime.spawn(task);
        }
    }

    /// Runs on the application's runtime, or on the background thread if that runtime is blocked,
    /// idle or gone. Callers on other runtimes may be waiting for the task.
    pub fn on_application(&self, task: BoxFuture<'static, ()>) {
        let Some(runtime) = self.application() else { return self.on_background(task) };
        let unstarted = Arc::new(Mutex::new(Some(task)));
        let run = async |unstarted: Arc<Mutex<Option<BoxFuture<'static, ()>>>>| {
            let task = unstarted.lock().take();
            if let Some(task) = task {
                task.await;
            }
        };
        runtime.spawn(run(unstarted.clone()));
        self.on_background(async move {
            sleep(TAKEN_OVER_AFTER).await;
            run(unstarted).await;
        });
    }

    /// Runs `task`, unless its runtime stops running tasks for `blocked_after`. The background thread
    /// then drops it, since a task that has opened a socket cannot move to another runtime.
    pub async fn drop_if_blocked(
        self: Arc<Self>,
        blocked_after: Duration,
        task: BoxFuture<'static, ()>,
    ) {
        let shared = Arc::new((Mutex::new(Some(task)), AtomicWaker::new()));
        let (runtime, watched) = (Handle::current(), Arc::downgrade(&shared));
        self.on_background(async move {
            sleep(TAKEN_OVER_AFTER).await;
            while watched.strong_count() > 0 {
                let is_blocked = timeout(blocked_after, runtime.spawn(async {})).await.is_err();
                if let Some((task, waker)) = watched.upgrade().filter(|_| is_blocked).as_deref() {
                    drop(task.try_lock().and_then(|mut task| task.take()));
                    waker.wake();
                }
                sleep(TAKEN_OVER_AFTER).await;
            }
        });
        let (task, waker) = &*shared;
        poll_fn(|cx| {
            waker.register(cx.waker());
            task.lock().as_mut().map_or(Poll::Ready(()), |task| task.poll_unpin(cx))
        })
        .await;
    }

    /// The caller's runtime, or else the one on which the application was last seen.
    pub fn application(&self) -> Option<Handle> {
        let is_ours = |runtime: &Handle| BACKGROUND.get().is_some_and(|it| it.id() == runtime.id());
        let mut application = self.application.lock();
        if let Some(current) = Handle::try_current().ok().filter(|runtime| !is_ours(runtime)) {
            *application = Some(current);
        }
        application.clone()
    }
}

/// The runtime that a socket is registered with. The socket works only while that runtime runs.
pub(crate) struct SocketRuntime {
    handle: Handle,
    /// A task that ends only when the runtime shuts down, which tokio shows in no other way.
    sentinel: AbortOnDropHandle<()>,
}

impl SocketRuntime {
    /// The caller's runtime. All connections on one runtime share the value.
    pub fn current() -> Arc<Self> {
        static KNOWN: Mutex<Vec<Weak<SocketRuntime>>> = Mutex::new(Vec::new());
        let (handle, mut known) = (Handle::current(), KNOWN.lock());
        known.retain(|runtime| runtime.strong_count() > 0);
        let mut live = known.iter().filter_map(Weak::upgrade).filter(|it| !it.has_shut_down());
        live.find(|runtime| runtime.handle.id() == handle.id()).unwrap_or_else(|| {
            let sentinel = AbortOnDropHandle::new(handle.spawn(pending()));
            let runtime = Arc::new(Self { handle, sentinel });
            known.push(Arc::downgrade(&runtime));
            runtime
        })
    }

    pub fn has_shut_down(&self) -> bool {
        self.sentinel.is_finished()
    }

    /// Calls `then` once this runtime has had the chance to notice whatever has reached its sockets.
    pub fn after_polling_sockets(&self, then: impl FnOnce() + Send + 'static) {
        self.handle.spawn(async {
            sleep(Duration::from_millis(50)).await;
            then();
        });
    }
}
