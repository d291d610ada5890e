//! The task that does a connection's background work, which costs less than a task for each job.

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use crate::tasks::Tasks;

/// Runs on the runtime that owns the connection's socket, and ends with that or the connection.
pub(super) struct Attendant(oneshot::Sender<Order>);

/// A job owns its connection, and so the attendant. In a lasting channel it could keep itself
/// alive, so each order brings the channel for the next.
struct Order(BoxFuture<'static, ()>, oneshot::Receiver<Order>);

/// The right to give an attendant its next job.
pub(crate) struct Errand(oneshot::Sender<Order>, oneshot::Receiver<Order>);

impl Attendant {
    pub fn start(tasks: &Tasks) -> Self {
        let (sender, mut orders) = oneshot::channel();
        tasks.here(async move {
            while let Ok(Order(job, next)) = orders.await {
                orders = next;
                job.await;
            }
        });
        Self(sender)
    }

    pub fn is_gone(&self) -> bool {
        self.0.is_closed()
    }

    pub fn errand(&mut self) -> Errand {
        let (sender, next) = oneshot::channel();
        Errand(std::mem::replace(&mut self.0, sender), next)
    }
}

impl Errand {
    /// The job is dropped if the runtime has shut down.
    pub fn run(self, job: impl Future<Output = ()> + Send + 'static) {
        let _ = self.0.send(Order(Box::pin(job), self.1));
    }
}
