//! An error or a warning about a place in a file.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::wording::one_line;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub file: String,
    pub line: Option<u64>,
    /// A path such as `spec.tasks[0].replicas`. It is empty if no single field is at fault.
    pub field: String,
    pub cause: String,
    pub hint: String,
}

impl Problem {
    pub(crate) fn of_file(file: &str, cause: impl Into<String>, hint: &str) -> Problem {
        let (file, cause, hint) = (file.to_owned(), one_line(&cause.into()), one_line(hint));
        Problem { file, line: None, field: String::new(), cause, hint }
    }
}

/// Shows all but the hint, as in `job.yaml:12: spec.tasks[0].replicas: cause`.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if !self.field.is_empty() {
            write!(f, ": {}", self.field)?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl std::error::Error for Problem {}
