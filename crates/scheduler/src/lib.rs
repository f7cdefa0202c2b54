//! Queues, gang placement and preemption. Nothing here does I/O or reads a clock.

mod contract;

pub use contract::*;
