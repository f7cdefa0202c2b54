//! Queues, gang placement and preemption. Nothing here does I/O or reads a clock.
//!
//! ```text
//! Application -> admission -> queue -> line of equal requests -> pass -> Decision
//!                                                                 |
//!                 accounts (quota), planner (nodes), and if blocked: preemption, reservation
//! ```
//!
//! [`Scheduler`] gives the calling order.

mod accounts;
mod admission;
mod amounts;
mod application;
mod cluster;
pub mod config;
pub mod constraints;
mod contract;
mod jobs;
mod labels;
mod lines;
mod need;
mod planner;
mod queues;
mod ranking;
mod scheduler;
mod slab;

pub use admission::{Refusal, tags};
pub use contract::*;
pub use scheduler::{NodeView, QueueView, Reason, Scheduler, Wait};
