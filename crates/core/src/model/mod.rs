//! Plain data: what a job asks for, what nodes and pods report, and what is recorded.
//!
//! Nothing here depends on the modules that make decisions.

pub mod address;
pub mod allocation;
pub mod batch;
pub mod cost;
pub mod id;
pub mod inspection;
pub mod launch;
pub mod live;
pub mod manager;
pub mod manifest;
pub mod node;
pub mod pair_test;
pub mod placement;
pub mod pod;
mod rank_runs;
pub mod record;
pub mod resources;
pub mod secrets;
pub mod service;
pub mod signal;
pub mod signature;
pub mod snapshot;
pub mod spec;
pub mod submission;
pub mod time;
pub mod trace;
pub mod training;
