//! The decisions of remuster. Nothing here does I/O or reads a clock.
//!
//! ```text
//! NodeStatus -> watchdog -> diagnosis -> planner -> Order to each node
//!               (stalled?)  (first cause) (remedy)   Incident to the store
//! ```
//!
//! [`Job`] ties these together and is the only type that a driver needs to call.

pub mod diagnosis;
pub mod job;
pub mod node;
pub mod planner;
pub mod record;
pub mod signal;
pub mod signature;
pub mod spec;
pub mod time;
pub mod watchdog;

#[cfg(test)]
mod fixtures;

pub use job::{Effect, Job};
pub use signal::Signal;
pub use time::Time;
