//! The decisions of remuster. Nothing here does I/O or reads a clock.
//!
//! ```text
//! NodeStatus -> watchdog -> diagnosis -> planner -> Order to each node
//!               (stalled?)  (first cause) (remedy)   Incident to the store
//! ```
//!
//! [`Job`] ties these together. A job that was submitted from a file also has a
//! [`lifecycle::Lifecycle`], which sees to its pods. All jobs share one [`health::Ledger`] of what
//! is known about nodes.

#[macro_use]
mod stored;

pub mod address;
pub mod advice;
pub mod ailment;
pub mod batch;
pub mod diagnosis;
pub mod goodput;
pub mod health;
pub mod index;
pub mod job;
pub mod lifecycle;
pub mod managed;
pub mod manifest;
pub mod node;
pub mod placement;
pub mod planner;
pub mod pod;
pub mod privacy;
pub mod record;
pub mod resources;
pub mod secrets;
pub mod service;
pub mod shell;
pub mod signal;
pub mod signature;
pub mod spec;
pub mod straggler;
pub mod text;
pub mod time;
pub mod trace;
pub mod training;
pub mod watchdog;
pub mod wording;
pub mod xid;

#[cfg(test)]
mod fixtures;

pub use job::{Context, Effect, Job};
pub use signal::Signal;
pub use time::Time;
