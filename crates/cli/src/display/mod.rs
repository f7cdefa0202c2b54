//! What the commands print.

pub mod console;
pub mod describe;
mod printed;
pub mod summary;

use std::io::{self, Write};
use std::process::ExitCode;

use remuster_formats::Problem;
use remuster_launcher::{Error, say};
use remuster_store::StoreError;

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

pub fn print_lines(lines: &[String]) -> io::Result<()> {
    writeln!(io::stdout(), "{}", remuster_core::model::record::printable(&lines.join("\n")))
}

pub fn print_problems(level: &str, problems: &[Problem]) {
    for problem in problems {
        say(&format!("{level}: {problem}\nhint: {}", problem.hint));
    }
}

/// Prints an error with its remedy, and returns the exit code for it.
pub fn report(error: Error) -> ExitCode {
    let code = error.exit_code();
    match error {
        Error::Input { cause, hint } => say(&format!("error: {cause}\n\nhint: {hint}")),
        Error::Refused(refusal) if refusal.problems.is_empty() => {
            report(Error::input(refusal.error, refusal.hint));
        }
        Error::Refused(refusal) => print_problems("error", &refusal.problems),
        Error::Io(_) if code == 0 => {}
        Error::Io(error) => {
            let cause = format!("error: {error}");
            let hint = StoreError::Io(error).remedy().map(|hint| format!("\n\nhint: {hint}"));
            say(&(cause + &hint.unwrap_or_default()))
        }
    }
    code.into()
}
