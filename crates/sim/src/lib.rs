//! Runs the real core against modelled agents in virtual time, to test it and to forecast with it.
//!
//! [`replay`] meters a job's goodput under a trace of faults. [`simulate`] also models the network
//! and the store, to find the core's bugs:
//!
//! One seed picks the job's shape, the rates of faults and every delay. Faults strike for a while,
//! with the [`audit`] watching, and then stop; the job must then end, with a reason if it fails.

mod agent;
mod audit;
mod controller;
pub mod replay;
mod world;

pub use world::{Tally, simulate};
