//! Tidies up after jobs whose processes were all killed at once, which have left their secrets.

use remuster_slurm::files::Files;
use remuster_store::{Database, Home};

/// No job depends on the tidying of others, so errors are of no interest.
pub fn sweep(home: &Home, database: &Database) {
    let _ = database.abandon_lost(|uid| Files::of(home, uid).revoke_credential());
}
