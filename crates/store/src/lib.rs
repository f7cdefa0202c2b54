//! What remuster keeps under its home: a database of jobs, and each job's logs.

mod costs;
mod database;
mod files;
mod home;
mod inbox;
pub mod log;
mod mirror;
mod reading;
mod removal;
mod resumed;
mod search;
mod served;
pub mod state;
pub mod tasks;
pub mod terms;

pub use costs::Loss;
pub use database::{Changes, Database, ENVIRONMENT_SECRETS, Recorded, StoreError};
pub use files::{read_json, replace, write_json, write_whole};
pub use home::{Home, Liveness, claim, host_name, is_on_network};
pub use inbox::{Inbox, ReturnAddress};
pub use reading::Listed;
pub use resumed::Runner;
pub use search::{JobIncident, Search};
pub use served::{Principal, Token};

/// Whether this process, or the whole machine, has run out of file descriptors.
pub fn is_exhaustion(error: &std::io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// The time by which records are dated.
pub fn wall_clock() -> remuster_core::Time {
    remuster_core::Time::default() + std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}
