//! What remuster keeps under its home: a database of jobs, and each job's logs.

mod database;
mod home;
pub mod log;
mod mirror;
mod reading;
mod served;

pub use database::{Changes, Database, Recorded, StoreError};
pub use home::{Home, Liveness, host_name};
pub use reading::Listed;
pub use served::{Bearer, Token};
