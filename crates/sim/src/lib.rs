//! Runs the real core against modelled agents, network and store, in virtual time.
//!
//! One seed picks the job's shape, the rates of faults and every delay. Faults strike for a while,
//! with the [`audit`] watching, and then stop; the job must then end, with a reason if it fails.

mod agent;
mod audit;
mod controller;
mod world;

pub use world::{Tally, simulate};
