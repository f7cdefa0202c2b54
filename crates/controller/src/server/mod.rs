//! Runs submitted jobs to their end, on a backend.
//!
//! ```text
//! HTTP API --> Handle --> Engine <--> Scheduler
//!                           |-- each Job --> store, then Backend
//!                           |-- each job's Gang <--> agents
//!                           `-- each service's routes <--> routers
//! ```

pub mod api;
mod backend;
pub mod cluster;
mod effects;
mod engine;
mod gangs;
pub(crate) mod handle;
mod held;
mod inventory;
pub mod managers;
mod news;
mod reported_faults;
mod requests;
mod routers;
mod scheduling;
mod submissions;
mod unrecorded;
mod updates;

pub use backend::{Backend, PodReport};
pub use cluster::Cluster;
pub use engine::{Engine, Mode, StartError};
pub use handle::{Counts, Handle, NewJobs, Request, ServiceSurvey, Survey};
pub use inventory::InventoryChange;
pub use remuster_scheduler::{Node, Standing};
pub use reported_faults::{PublicRefusal, SERIAL_NUMBER};
