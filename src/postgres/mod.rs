//! Every Postgres rule: how connections are opened, watched, reclaimed and closed.

mod abandoned;
mod attendant;
mod backend;
mod carved;
mod connection;
mod control;
mod errors;
mod home;
mod profile;
mod reclaim;
mod session;
mod silence;
mod sql;
mod survey;

use std::sync::Arc;

pub(crate) use abandoned::Work;
pub(crate) use carved::carved_pool;
pub(crate) use connection::Connection;
pub(crate) use control::Controls;
pub(crate) use errors::{fault, is_broken, is_server_trouble, summary};
pub(crate) use profile::Profile;
pub(crate) use reclaim::Reclaimed;
pub(crate) use silence::unless_silent;
pub(crate) use sql::may_open_transaction;
pub(crate) use survey::Facts;

/// Why a connect failed. One failure is told to many callers.
pub(crate) type Cause = Arc<sqlx::Error>;
