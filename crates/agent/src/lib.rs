//! Runs the ranks of one node, reports on them, and carries out the controller's orders.
//!
//! ```text
//! launcher --control--> agent <--gRPC--> controller
//!                         |-- c10d store, keeper, snapshots
//!                         |-- fork server --> standbys
//!                         `-- ranks, or slots with tasks --> console, logs
//! ```
//!
//! The agent is the subreaper of everything below it. It decides nothing about faults.

mod attempt;
pub mod c10d;
mod checks;
mod clock;
mod compile_cache;
pub mod config;
pub mod descriptors;
mod environment;
mod hardware;
pub mod heartbeat;
mod inspection;
pub mod instance;
mod kernel;
mod link;
mod network;
mod node;
mod numa;
mod nvml;
mod oom;
mod output;
mod page;
mod pair_test;
pub mod pod;
pub mod process;
pub mod python;
mod rank;
pub mod redact;
pub mod signals;
mod slots;
mod snapshots;
mod stopping;
mod training;
mod warm;
mod wrapper;

pub use environment::JOB_UID;
pub use hardware::{machine_gpus, visible_as};
pub use node::run;
