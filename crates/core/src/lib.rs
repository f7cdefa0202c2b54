//! The decisions of remuster. Nothing here does I/O or reads a clock.
//!
//! Each module uses only those below it:
//!
//! ```text
//! job                          a whole job: its journal, its budget and its work
//! work                         one state machine for each kind of work
//! pods                         the pods of a submitted job, with its phase and its policies
//! journal, budget              what has happened and what it cost; how many restarts are left
//! diagnosis, health            the first cause of a fault; what is known about nodes
//! model                        plain data: specs, ids, statuses and records
//! ```
//!
//! A driver calls a job's `handle_*` methods with a [`Context`], and then carries out its
//! [`Effect`]s.

#[macro_use]
mod stored;

pub mod budget;
pub mod diagnosis;
mod effect;
pub mod health;
pub mod job;
pub mod journal;
pub mod model;
pub mod pods;
pub mod privacy;
pub mod shell;
pub mod text;
pub mod wording;
pub mod work;

mod context;
#[cfg(test)]
mod fixtures;

pub use context::{Context, WorkContext};
pub use effect::Effect;
pub use job::{ForeignJob, Job, LaunchedJob};
pub use model::signal::Signal;
pub use model::time::Time;
