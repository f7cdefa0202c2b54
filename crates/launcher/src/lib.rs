//! The launcher: the process that a user starts in place of torchrun.
//!
//! ```text
//! LaunchSpec -> Plan -> supervisor -> controller, on the node that hosts the job
//!                                  -> agents, or Slurm steps with a launcher on each node
//! ```
//!
//! A [`Launch`] checks a spec and records its job, and then supervises its processes until the job has
//! ended. [`slurm`] decides what a launcher's part is in an allocation, and obtains allocations.

mod child;
pub mod controller;
mod error;
mod identity;
pub mod interrupts;
mod launch;
mod plan;
pub mod process;
pub mod program;
mod rendezvous;
mod rescue;
pub mod router;
pub mod slurm;
mod succession;
mod supervisor;
pub mod tasks;
pub mod thaw;

pub use error::{Error, Result, home, say};
pub use identity::{Identity, fresh_secret, sweep_lost_jobs};
pub use launch::{Ended, Launch, by_signal, exit_code};
pub use plan::scratch;
