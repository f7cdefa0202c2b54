//! Reads what users write into the core's types, with errors that point at the place.
//!
//! Bytes become a tree whose nodes know their lines (`yaml`). Each reader walks that tree, notes
//! what is wrong in a report and carries on, so that one pass finds every error of a file.

pub mod commands;
pub mod digest;
mod input;
pub mod job;
pub mod mindcluster;
mod objects;
mod problem;
pub mod quantity;
pub mod queues;
pub mod resource_file;
pub mod signatures;
pub mod trace;
mod wording;
mod yaml;

pub use input::{FILE_BYTES_MAX, decode, file_name, read, secret};
pub use problem::Problem;
