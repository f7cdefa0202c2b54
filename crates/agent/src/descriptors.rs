//! The limit on open files. remuster's servers raise their own, and users' programs get the one
//! that the user had, since `select` and loops that close every descriptor depend on it.

use std::sync::OnceLock;

pub use remuster_store::is_exhaustion;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

static INHERITED: OnceLock<Rlimit> = OnceLock::new();

/// Raises the soft limit, which is usually 1,024, to the hard one. Processes that are started
/// through [`crate::process`] get the inherited limit back.
pub fn raise_limit() {
    let maximum = INHERITED.get_or_init(|| getrlimit(Resource::Nofile)).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Undoes [`raise_limit`]. It is safe between fork and exec.
pub fn restore_limit() {
    if let Some(&inherited) = INHERITED.get() {
        let _ = setrlimit(Resource::Nofile, inherited);
    }
}

/// The soft limit that the user had, if this process has raised it.
pub fn inherited_limit() -> Option<u64> {
    INHERITED.get().filter(|own| own.current != own.maximum)?.current
}

/// The most files that this process can have open once it has raised its limit.
pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX)
}

/// How many descriptors an agent needs for itself, and for `ranks` ranks with their standbys and logs.
pub fn needed_by_agent(ranks: u32) -> u64 {
    48 + 9 * u64::from(ranks)
}
