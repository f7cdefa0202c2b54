//! Queues, gang placement and preemption. Nothing here does I/O or reads a clock.

pub mod config;
mod contract;

pub use contract::*;
