//! Checks the home, and the quarantines that its ledger holds.

use std::path::Path;

use remuster_core::health::{Ledger, State};
use remuster_core::wording::{counted, shell_word};
use remuster_store::{Database, Home, StoreError, wall_clock};

use super::Check;
use remuster_launcher::{Error, Result};

/// Enough free space for one job's logs at the default limit.
const FREE_BYTES_MIN: u64 = 256 << 20;

pub(super) fn checks() -> Vec<Check> {
    let looked = remuster_launcher::home().and_then(|home| Ok((ledger(&home)?, home)));
    match looked {
        Ok((ledger, home)) => [free_space(&home)].into_iter().chain(quarantines(&ledger)).collect(),
        Err(error) => vec![Check::of("home", Err(error))],
    }
}

pub(super) fn repair() -> Vec<Check> {
    let repaired = remuster_launcher::home()
        .and_then(|home| repair_in(&home).map_err(|why| Error::home(&home, why)));
    repaired.unwrap_or_else(|error| vec![Check::of("home", Err(error))])
}

fn repair_in(home: &Home) -> std::result::Result<Vec<Check>, StoreError> {
    match Database::open_checked(home) {
        Err(StoreError::Damaged(_)) => {}
        other => return other.map(|_| vec![Check::ok("home", "its database needs no repair")]),
    }
    let repair = Database::repair(home)?;
    let mut checks = vec![Check::ok(
        "home",
        format!(
            "the new database has {}, {} and {}; the damaged one is now {}",
            counted(repair.jobs, "job"),
            counted(repair.incidents, "incident"),
            counted(repair.tokens, "token"),
            repair.original.display()
        ),
    )];
    checks.extend(repair.failed.iter().map(|name| {
        Check::warning("home", format!("{name} cannot go on, and has failed"), "submit it again")
    }));
    checks.extend(repair.unrecorded.first().map(|first| {
        let lost = counted(repair.unrecorded.len() as u64, "job");
        Check::warning(
            "home",
            format!("no record is left of {lost}, whose files stay, as in {}", first.display()),
            "submit again those that had not ended; a server stops their pods",
        )
    }));
    Ok(checks)
}

pub(super) fn free_bytes(path: &Path) -> Option<u64> {
    rustix::fs::statvfs(path).ok().map(|fs| fs.f_bavail.saturating_mul(fs.f_frsize))
}

/// The home's directory, or its nearest ancestor that exists.
pub(super) fn nearest(home: &Home) -> &Path {
    home.path().ancestors().find(|path| path.exists()).unwrap_or(home.path())
}

/// Checks that the home can be written, locked and read, as a job would need. Returns its ledger.
fn ledger(home: &Home) -> Result<Ledger> {
    let refuse = |error| Error::home(home, error);
    let file = tempfile::NamedTempFile::new_in(nearest(home))
        .map_err(|error| refuse(std::io::Error::from(error.kind()).into()))?;
    remuster_store::claim(file.path()).map_err(|error| {
        let cause = format!("files in {} cannot be locked: {error}", home.path().display());
        Error::input(
            cause,
            "mount it with locks (Lustre's `flock`), or set REMUSTER_HOME elsewhere",
        )
    })?;
    let mut ledger = Ledger::default();
    if let Some(database) = Database::open_checked(home).map_err(refuse)? {
        database.load_ledger(&mut ledger).map_err(refuse)?;
    }
    Ok(ledger)
}

fn free_space(home: &Home) -> Check {
    let (path, free) = (home.path().display(), free_bytes(nearest(home)).unwrap_or(0));
    if free < FREE_BYTES_MIN {
        let hint = "make room, lower --home-log-limit, or set REMUSTER_HOME elsewhere";
        return Check::warning("home", format!("{path} has only {} MiB free", free >> 20), hint);
    }
    let state = if home.path().exists() { "" } else { " (not made yet)" };
    Check::ok("home", format!("{path}{state}, {:.1} GiB free", free as f64 / f64::from(1 << 30)))
}

fn quarantines(ledger: &Ledger) -> Option<Check> {
    let mut out = ledger.entries().filter(|(_, own)| own.state(wall_clock()) == State::Quarantined);
    let (subject, health) = out.next()?;
    let more = Some(out.count()).filter(|&count| count > 0);
    Some(Check::warning(
        "health",
        format!(
            "{subject} is quarantined ({}){}",
            health.reason.as_deref().unwrap_or_default(),
            more.map(|count| format!(", as are {count} more")).unwrap_or_default()
        ),
        format!("once it is repaired, run `remuster nodes release {}`", shell_word(&subject.node)),
    ))
}
