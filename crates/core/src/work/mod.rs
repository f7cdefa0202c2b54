//! One state machine for each kind of work.
//!
//! | Kind | Module | On pods |
//! |---|---|---|
//! | ranks that start and restart together | [`gang`] | `gang_pods` |
//! | tasks that run one by one | [`batch`], on the nodes of a gang | `gang_pods` |
//! | a model service | `service` | `service` |
//! | ranks with a manager of their own | [`managed`] | `managed_pods` |
//! | plain pods, restarted by policies | `plain` | `plain` |
//!
//! None of them keeps records or counts retries. They use the job's journal and budget, which come
//! with their [`crate::WorkContext`].

pub mod batch;
pub mod gang;
pub(crate) mod gang_pods;
mod group;
pub mod ladder;
pub mod managed;
pub(crate) mod managed_pods;
pub(crate) mod plain;
pub(crate) mod service;
mod stand_in;
