//! What remuster keeps under its home: a database of jobs, and each job's logs.

mod database;
mod home;
pub mod log;

pub use database::{Changes, Database, History, Listed, StoreError};
pub use home::{Home, Liveness, host_name};
