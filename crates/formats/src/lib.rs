//! Reads what users write into the core's types, with errors that point at the place.

pub mod quantity;
pub mod signatures;
mod yaml;

pub use yaml::FileError;
