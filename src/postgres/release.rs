//! Whether a connection that comes back from a caller may go to the next one.
//!
//! [`Reuse::decide`] is the one place that decides. Where it cannot tell without I/O, it asks for a
//! [`Reuse::reclaim`] and is then called again. Whatever is not provably clean is closed.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use sqlx::{Connection, Executor, PgConnection};

use super::{
    backend::Backend,
    cancel::LastUse,
    errors::{is_broken, is_server_failure},
    probe::{self, Clean, Probe, survives, verify_clean},
    session,
    sql::Leftover,
    watchdog::AtStake,
};
use crate::{
    admission::types::CloseReason,
    config::{ConnectionMeta, Hooks, KeepHook},
};

/// What a caller has done with a connection so far. The slot moves it on as the call goes, and
/// `docs/architecture.md` has the table of steps.
pub(crate) enum Usage {
    /// No caller has had it.
    NotLent,
    /// A caller has had it, and sent nothing.
    RanNothing,
    /// One query ran to its end.
    Completed(Leftover),
    /// It may be running something, or be inside a transaction.
    Unfinished(LastUse),
    /// A reclaim has shown it to be clean.
    Reclaimed,
    Unfit(CloseReason),
}

pub(crate) enum Decision {
    /// It is as it was before it was lent.
    Untouched,
    Reuse,
    Close(CloseReason),
    /// It needs a [`Reuse::reclaim`], which takes this.
    Reclaim(Usage),
}

/// What a reclaim has learned of the caller's last work.
pub(crate) struct ReclaimReport {
    /// The server failed that work, or took too long over it.
    pub server_failed: bool,
}

/// What decides one connection's reuse.
pub(crate) struct Reuse {
    pub usage: Usage,
    /// The caller has asked for it to be closed.
    pub close_requested: bool,
    /// The server accepts no writes, although the workload needs them.
    pub(super) server_is_read_only: bool,
    pub(super) backend: Arc<Backend>,
    /// Otherwise the session is shared with other clients, and nothing in it is ours to change.
    pub(super) has_fixed_backend: bool,
    pub(super) hooks: Hooks,
    pub(super) probe: Probe,
    pub(super) opened: Instant,
    /// The settings that [`Probe::reset`] leaves out.
    pub(super) secret_settings: Vec<(String, String)>,
    /// It could write when it was opened, and its workload is not `read_only`.
    pub(super) expects_writes: bool,
    /// `None` leaves it to the call: the session is reset for a tenant.
    pub(super) reset_session: Option<bool>,
    /// Whether the present call's session is reset.
    pub(super) reset_for_this_call: bool,
    /// A caller without `reset_session` may have left something in the session.
    pub(super) has_leftovers: bool,
    /// A caller has left, and nothing has yet shown that all it sent has reached the server.
    pub(super) may_be_sending: bool,
    /// It has never been lent. As in sqlx, `before_acquire` skips it.
    pub(super) is_new: bool,
}

impl Reuse {
    /// Decides with no I/O. For a query that ran to its end, this is all there is to a release.
    #[inline]
    pub fn decide(&mut self) -> Decision {
        let usage = std::mem::replace(&mut self.usage, Usage::NotLent);
        let needs_reclaim = match usage {
            Usage::Unfit(reason) => return Decision::Close(reason),
            Usage::NotLent => return Decision::Untouched,
            Usage::Reclaimed => false,
            Usage::Unfinished(_) | Usage::Completed(Leftover::SettingOrTransaction) => true,
            Usage::Completed(Leftover::SessionState) if self.reset_for_this_call => true,
            Usage::Completed(_) | Usage::RanNothing => {
                self.has_leftovers |= matches!(usage, Usage::Completed(Leftover::SessionState));
                (self.hooks.after_release.is_some() && !self.close_requested)
                    || !self.backend.try_end_call()
            }
        };
        if needs_reclaim {
            // Marked now, in case the reclaim never ends, as on a runtime that shuts down.
            self.usage = Usage::Unfit(CloseReason::Dirty);
            self.may_be_sending = matches!(usage, Usage::Unfinished(_));
            Decision::Reclaim(usage)
        } else if self.close_requested {
            Decision::Close(CloseReason::Requested)
        } else if matches!(usage, Usage::RanNothing) {
            Decision::Untouched
        } else {
            Decision::Reuse
        }
    }

    /// Waits out whatever the caller left running, while the monitor cancels it if that is safe, and
    /// then cleans the connection.
    pub async fn reclaim(&mut self, connection: &mut PgConnection, usage: Usage) -> ReclaimReport {
        let mut server_failed = false;
        let result = self.clean(connection, usage, &mut server_failed).await;
        self.usage = result.map_or_else(Usage::Unfit, |()| Usage::Reclaimed);
        // A socket whose runtime has shut down fails all I/O, although the kernel still sends.
        self.may_be_sending &= result.is_err() && self.backend.runtime.has_shut_down();
        ReclaimReport { server_failed: server_failed || result == Err(CloseReason::Broken) }
    }

    async fn clean(
        &mut self,
        connection: &mut PgConnection,
        usage: Usage,
        server_failed: &mut bool,
    ) -> Result<(), CloseReason> {
        let is_unfinished = matches!(usage, Usage::Unfinished(_));
        let transaction_ended = matches!(usage, Usage::Unfinished(LastUse::TransactionEnded));
        let may_be_in_transaction = !transaction_ended
            && (is_unfinished || matches!(usage, Usage::Completed(Leftover::SettingOrTransaction)));
        let left_nothing = matches!(usage, Usage::RanNothing | Usage::Completed(Leftover::Nothing));
        self.has_leftovers |= !left_nothing;
        if let Usage::Unfinished(last_use) = usage {
            let is_wrapped = matches!(last_use, LastUse::WrappedStatement);
            self.backend.abandon(last_use);
            *server_failed = self.drain(connection).await?;
            if is_wrapped {
                // If the statement has failed, this rolls back.
                let commit = self.backend.watch(AtStake::Statement, connection.execute("COMMIT"));
                commit.await.map(drop).or_else(|error| survives(&error))?;
            }
        }

        // The hook must run outside any transaction, and may itself change settings.
        let hook = self.hooks.after_release.clone().filter(|_| !self.close_requested);
        match hook {
            None => self.restore(connection, transaction_ended).await?,
            Some(_) if may_be_in_transaction => Box::pin(self.verify(connection)).await?,
            Some(_) => {}
        }
        *server_failed |= is_unfinished && self.backend.finish_abandoned();
        if !self.backend.try_end_call() {
            *server_failed &= self.backend.gave_way_to().is_none();
            Box::pin(self.absorb_signal(connection)).await?;
        }
        if let Some(hook) = hook {
            Box::pin(self.run_hook(connection, "after_release", hook, Duration::ZERO)).await?;
            // The probe that follows `before_acquire` will undo whatever this hook has left, too.
            if !left_nothing || self.hooks.before_acquire.is_none() {
                self.restore(connection, false).await?;
            }
        }
        Ok(())
    }

    /// Sends what sqlx has queued and reads every reply that it expects. Says if the server failed any.
    async fn drain(&self, connection: &mut PgConnection) -> Result<bool, CloseReason> {
        let mut server_failed = false;
        while let Err(error) =
            self.backend.watch(AtStake::Statement, pin!(connection.flush())).await
        {
            survives(&error)?;
            server_failed |= is_server_failure(&error);
        }
        // A savepoint was forgotten, and sqlx's count of depth cannot be set back.
        if connection.is_in_transaction() { Err(CloseReason::Dirty) } else { Ok(server_failed) }
    }

    /// Waits for a cancel that came too late for its statement, and then runs a probe, so that the
    /// cancel cannot hit the next caller.
    async fn absorb_signal(&self, connection: &mut PgConnection) -> Result<(), CloseReason> {
        if !self.backend.end_signalled_call().await {
            return Err(CloseReason::Dirty);
        }
        self.verify(connection).await
    }

    async fn verify(&self, connection: &mut PgConnection) -> Result<(), CloseReason> {
        self.run_probe(verify_clean(connection, "")).await.map(drop)
    }

    /// Leaves the connection outside any transaction, with the workload's settings.
    async fn restore(
        &mut self,
        connection: &mut PgConnection,
        transaction_ended: bool,
    ) -> Result<(), CloseReason> {
        let clean = if self.needs_reset() && !self.close_requested {
            Box::pin(self.reset(connection)).await?
        } else {
            self.run_probe(self.probe.restore(connection, transaction_ended)).await?
        };
        if clean.read_only && self.expects_writes {
            Box::pin(self.handle_read_only(connection)).await?;
        }
        Ok(())
    }

    /// Undoes a caller's own SET, which would fail the next caller's writes, or else notes that the
    /// server has turned read-only.
    async fn handle_read_only(&mut self, connection: &mut PgConnection) -> Result<(), CloseReason> {
        if self.has_fixed_backend
            && !self.run_probe(probe::undo_read_only(connection)).await?.read_only
        {
            return Ok(());
        }
        let ask = pin!(probe::is_server_read_only(connection));
        self.server_is_read_only = self.backend.watch(AtStake::Nothing, ask).await.unwrap_or(false);
        self.expects_writes = false;
        if self.server_is_read_only { Ok(()) } else { Err(CloseReason::Dirty) }
    }

    fn needs_reset(&self) -> bool {
        self.reset_for_this_call && self.has_leftovers
    }

    /// Clears the session, and sets it up again as on a new connection.
    async fn reset(&mut self, connection: &mut PgConnection) -> Result<Clean, CloseReason> {
        let mut clean = self.run_probe(self.probe.reset(connection)).await?;
        let set_up = Box::pin(async {
            session::apply(connection, &self.secret_settings).await?;
            match &self.hooks.after_connect {
                Some(hook) => hook(connection, self.meta(Duration::ZERO)).await,
                None => Ok(()),
            }
        });
        let result = self.backend.watch(AtStake::Statement, set_up).await;
        result.map_err(|error| self.hook_failed("after_connect", &error))?;
        if self.hooks.after_connect.is_some() {
            clean = self.run_probe(verify_clean(connection, "")).await?;
        }
        self.has_leftovers = false;
        Ok(clean)
    }

    async fn run_probe(
        &self,
        probe: impl Future<Output = Result<Clean, CloseReason>>,
    ) -> Result<Clean, CloseReason> {
        self.backend
            .watch(AtStake::Nothing, pin!(probe.map(Ok)))
            .await
            .unwrap_or(Err(CloseReason::Broken))
    }

    /// Notes who the next caller is, and says whether the connection can be lent to it with no I/O.
    #[inline]
    pub fn is_ready_for(&mut self, is_tenant: bool) -> bool {
        self.reset_for_this_call = self.reset_session.unwrap_or(is_tenant);
        !self.needs_reset()
            && (self.is_new || self.hooks.before_acquire.is_none())
            && !self.backend.runtime.has_shut_down()
    }

    /// Does whatever kept it from being [ready](Self::is_ready_for), and says whether it now is.
    pub async fn make_ready(&mut self, connection: &mut PgConnection, idle_for: Duration) -> bool {
        // Marked now, in case the caller leaves before this has finished.
        self.usage = Usage::Unfinished(LastUse::Unknown);
        let steps = async {
            if self.backend.runtime.has_shut_down() {
                return Err(CloseReason::Broken);
            }
            if self.needs_reset() {
                self.reset(connection).await?;
            }
            if let Some(hook) = self.hooks.before_acquire.clone() {
                self.has_leftovers |= !self.reset_for_this_call;
                self.run_hook(connection, "before_acquire", hook, idle_for).await?;
                // A hook can leave a transaction open, or change a setting, like any caller.
                self.run_probe(self.probe.restore(connection, false)).await?;
            }
            Ok(())
        };
        let result = steps.await;
        self.usage = result.map_or_else(Usage::Unfit, |()| Usage::NotLent);
        result.is_ok()
    }

    /// Marks the moment that a caller gets the connection.
    #[inline]
    pub fn lend(&mut self) {
        (self.usage, self.is_new) = (Usage::RanNothing, false);
        self.backend.begin_call();
    }

    async fn run_hook(
        &self,
        connection: &mut PgConnection,
        name: &str,
        hook: KeepHook,
        idle_for: Duration,
    ) -> Result<(), CloseReason> {
        match self.backend.watch(AtStake::Statement, hook(connection, self.meta(idle_for))).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(CloseReason::Hook),
            Err(error) => Err(self.hook_failed(name, &error)),
        }
    }

    fn hook_failed(&self, name: &str, error: &sqlx::Error) -> CloseReason {
        let workload = &*self.backend.rules.workload;
        tracing::warn!(workload, %error, "{name} failed, so its connection is closed");
        if is_broken(error) { CloseReason::Broken } else { CloseReason::Hook }
    }

    fn meta(&self, idle_for: Duration) -> ConnectionMeta {
        ConnectionMeta {
            workload: self.backend.rules.workload.clone(),
            age: self.opened.elapsed(),
            idle_for,
        }
    }
}
