//! When to give up on a connection whose socket is silent. Nothing here does I/O.
//!
//! Silence alone proves nothing: the statement may be slow, an upload may be on its way, or the
//! runtime that owns the socket may be blocked.

use std::time::Duration;

use super::watchdog::{AtStake, Silence};

/// How long a state must hold, so that TCP has had time to resend a lost reply.
const CONFIRMED_AFTER: Duration = Duration::from_secs(1);
/// For the probe of a returned connection, while its backend cannot be seen.
const PROBE_LIMIT: Duration = Duration::from_secs(8);

/// What the monitor has seen of a backend while its socket was silent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BackendState {
    Working,
    /// It is waiting for us. `safe_to_close` says that nothing would be lost.
    AwaitsUs {
        safe_to_close: bool,
    },
    Gone,
    Unseen,
}

/// A silent connection.
pub(super) struct Stall {
    pub at_stake: AtStake,
    pub caller_has_left: bool,
    pub state: BackendState,
    /// For how long that state has held.
    pub held_for: Duration,
    pub stall_timeout: Option<Duration>,
    pub statement_timeout: Option<Duration>,
}

impl Stall {
    pub fn verdict(&self) -> Option<Silence> {
        let is_harmless = self.at_stake == AtStake::Nothing;
        let (why, limit) = match self.state {
            BackendState::Working => return None,
            BackendState::Gone => (Silence::Gone, CONFIRMED_AFTER),
            BackendState::AwaitsUs { safe_to_close: true } => (Silence::Waiting, CONFIRMED_AFTER),
            BackendState::AwaitsUs { .. } => (Silence::Waiting, self.stall_timeout?),
            BackendState::Unseen if is_harmless && self.caller_has_left => {
                (Silence::Unseen, PROBE_LIMIT)
            }
            BackendState::Unseen if is_harmless => (Silence::Unseen, self.stall_timeout?),
            // By then the server would have ended a single statement under that timeout, and said so.
            BackendState::Unseen => {
                (Silence::Unseen, self.stall_timeout? + self.statement_timeout?)
            }
        };
        (self.held_for >= limit).then_some(why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_statement_is_given_up_early_only_with_proof() {
        let seconds = |count: Option<u64>| count.map(Duration::from_secs);
        let waits = |safe_to_close| BackendState::AwaitsUs { safe_to_close };
        // What is at stake, the state, the two timeouts, and the second at which it is given up.
        for (at_stake, state, stall_timeout, statement_timeout, expected) in [
            (AtStake::Statement, BackendState::Working, Some(60), Some(5), None),
            (AtStake::Statement, BackendState::Gone, None, None, Some(1)),
            (AtStake::Statement, waits(false), Some(60), None, Some(60)),
            (AtStake::Statement, waits(false), None, Some(5), None),
            (AtStake::Statement, waits(true), None, None, Some(1)),
            (AtStake::Statement, BackendState::Unseen, Some(60), Some(5), Some(65)),
            (AtStake::Statement, BackendState::Unseen, Some(60), None, None),
            (AtStake::Nothing, waits(true), None, None, Some(1)),
            (AtStake::Nothing, waits(false), Some(60), None, Some(60)),
            (AtStake::Nothing, BackendState::Unseen, Some(60), None, Some(60)),
        ] {
            let given_up = (0..1000).find(|&held| {
                let stall = Stall {
                    at_stake,
                    caller_has_left: false,
                    state,
                    held_for: Duration::from_secs(held),
                    stall_timeout: seconds(stall_timeout),
                    statement_timeout: seconds(statement_timeout),
                };
                stall.verdict().is_some()
            });
            assert_eq!(given_up, expected, "{at_stake:?}, {state:?}");
        }
    }
}
