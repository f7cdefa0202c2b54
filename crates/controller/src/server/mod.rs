//! Sees submitted jobs through, on a backend.
//!
//! ```text
//! HTTP API --> Handle --> Engine <--> Scheduler
//!                           |-- Lifecycle of each job --> store, then Backend
//!                           `-- Crew of each gang <-----> agents
//! ```

pub mod api;
mod backend;
mod effects;
mod engine;
mod gangs;
mod handle;
pub mod http;
mod requests;
mod room;
mod submissions;

pub use backend::{Backend, PodReport};
pub use engine::{Engine, Mode, StartError};
pub use handle::{Handle, NewJobs};
pub use remuster_scheduler::{Node, Standing};
