//! Every Postgres rule: how connections are opened, watched, reclaimed and closed.

pub(crate) mod backend;
pub(crate) mod cancel;
pub(crate) mod carved;
pub(crate) mod connection;
pub(crate) mod connector;
mod control;
pub(crate) mod errors;
mod lexer;
pub(crate) mod limitation;
pub(crate) mod locks;
pub(crate) mod monitor;
mod pooler;
pub(crate) mod preflight;
mod probe;
pub(crate) mod release;
pub(crate) mod session;
pub(crate) mod solo_pool;
pub(crate) mod sql;
mod stall;
pub(crate) mod watchdog;
