//! Runs the real core against modelled agents in virtual time, to test it and to forecast with it.
//!
//! [`replay`] meters a job's goodput under a trace of faults. [`simulate`] looks for bugs: it runs
//! jobs of every kind and the scheduler on a modelled cluster, with a network and a store.

mod agent;
pub mod replay;
mod world;

pub use world::{
    Input, JobKind, JobTally, SlurmTally, TakeoverTally, Tally, simulate, simulate_slurm,
    simulate_takeovers,
};
