//! The commands that read a home. They need no running controller.

pub mod describe;
pub mod jobs;
pub mod logs;
pub mod report;

use std::io::{self, Write};

use remuster_store::{Database, Home, Listed};

use crate::error::{self, Error, Result};

#[derive(clap::Args)]
pub struct Which {
    /// A job's name, or the start of its UID [default: the newest job]
    #[arg(value_name = "NAME")]
    pub name: Option<String>,
}

pub struct Found {
    home: Home,
    database: Database,
    pub job: Listed,
}

impl Which {
    pub fn find(&self) -> Result<Found> {
        let home = error::home()?;
        let found = Database::open_existing(&home).and_then(|database| {
            let Some(database) = database else { return Ok(None) };
            let job =
                self.name.as_ref().map_or_else(|| database.latest(), |name| database.find(name))?;
            Ok(job.map(|job| (database, job)))
        });
        let Some((database, job)) = found.map_err(|error| Error::home(&home, error))? else {
            let wanted =
                self.name.as_ref().map(|name| format!(" named `{name}`")).unwrap_or_default();
            let cause = format!("there is no job{wanted} in {}", home.path().display());
            return Err(Error::input(
                cause,
                "`remuster jobs` lists the jobs, and REMUSTER_HOME chooses the home",
            ));
        };
        Ok(Found { home, database, job })
    }
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

pub fn print_lines(lines: &[String]) -> io::Result<()> {
    writeln!(io::stdout(), "{}", remuster_core::record::printable(&lines.join("\n")))
}
