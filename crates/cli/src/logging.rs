//! remuster's own log, which shows what it decides and why.

use std::env;

use remuster_launcher::{Error, Result};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

const VARIABLE: &str = "REMUSTER_LOG";
/// The prefix of the names of remuster's crates.
const OWN: &str = "remuster";

/// Begins to log to standard error, if `-v` or the variable asks for that. It must be called before
/// any thread is started.
pub fn start(verbosity: u8) -> Result<()> {
    if verbosity > 0 {
        // SAFETY: the process has one thread. The processes that it starts inherit the level.
        unsafe { env::set_var(VARIABLE, if verbosity == 1 { "info" } else { "debug" }) }
    }
    let Some(text) = env::var_os(VARIABLE).filter(|text| !text.is_empty()) else { return Ok(()) };
    let filter = text.to_str().and_then(filter).ok_or_else(|| {
        Error::input(
            format!("{VARIABLE} is {text:?}, which is no log level"),
            "write `info` or `debug`, or levels by crate as in `info,remuster_core=debug`",
        )
    })?;
    let local_time: fn(&mut Writer<'_>) -> std::fmt::Result =
        |writer| write!(writer, "{}", jiff::Zoned::now().strftime("%F %T%.3f"));
    let lines =
        tracing_subscriber::fmt::layer().with_timer(local_time).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(filter).init();
    Ok(())
}

/// Parses a log filter. It never enables libraries' logs, since those may hold tokens.
fn filter(text: &str) -> Option<Targets> {
    text.split(',').try_fold(Targets::new(), |filter, directive| {
        let (target, level) = directive.trim().split_once('=').unwrap_or((OWN, directive.trim()));
        let level: LevelFilter = level.parse().ok()?;
        target.starts_with(OWN).then(|| filter.with_target(target, level))
    })
}
