//! Slurm, through its commands and a home that all nodes share.
//!
//! ```text
//! login node                      allocation
//! Dispatcher --sbatch--> script: launcher, controller
//!     ^                              |--srun--> launcher, agent   (on each node)
//!     `-------- the job's files <----'
//! ```
//!
//! No connection joins the two sides, and the allocation does not need its dispatcher to be alive.

mod allocation;
mod commands;
pub mod dispatch;
pub mod files;
mod host_list;
mod lost_script;
pub mod mailbox;
mod roll;
mod steps;

pub use allocation::{Allocation, Share, Step};
pub use commands::{Error, Queue, checkup};
pub use lost_script::Starter;
pub use roll::Attendance;
pub use steps::Steps;

/// Exit codes for outside dispatchers, as in Arvados: the job never began (75), or it ran out of nodes (93).
pub const EXIT_UNBEGUN: u8 = 75;
pub const EXIT_STRANDED: u8 = 93;
