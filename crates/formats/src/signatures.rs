//! A site's own rows for the signature table.

use std::fmt;
use std::path::Path;

use remuster_core::model::record::Class;
use remuster_core::model::signature::{Pattern, Signature};

use crate::yaml::{Field, Report};
use crate::{Problem, input};

const VERSION: u32 = 1;

pub(crate) const ROW_KEYS: [&str; 4] = ["text", "regex", "class", "hint"];
pub(crate) const CLASSES: [(&str, Class); 7] = [
    ("user", Class::User),
    ("transient", Class::Transient),
    ("device", Class::Device),
    ("node", Class::Node),
    ("victim", Class::Victim),
    ("planned", Class::Planned),
    ("watch", Class::Watch),
];

/// What is wrong with a signature file, shown one problem to a line.
#[derive(Debug)]
pub struct FileError(pub Vec<Problem>);

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |Problem { file, line, cause, hint, .. }: &Problem| {
            let line = line.map(|line| format!("line {line}: ")).unwrap_or_default();
            format!("{file}: {line}{cause}; {hint}")
        };
        f.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for FileError {}

pub fn read(path: &Path) -> Result<Vec<Signature>, FileError> {
    let bytes = input::read_file(path).map_err(|problem| FileError(vec![problem]))?;
    let report = Report::new(&path.display().to_string());
    let mut signatures = Vec::new();
    for node in &report.documents(&bytes) {
        let document = Field::document(&report, node).only(&["version", "signatures"]);
        let version = document.get("version");
        match version.count() {
            None | Some(VERSION) => signatures.extend(rows(document.get("signatures"))),
            Some(other) => version.error(
                format!("this remuster reads version {VERSION}, not {other}"),
                "upgrade remuster",
            ),
        }
    }
    report.finish(signatures).map(|(signatures, _)| signatures).map_err(FileError)
}

pub(crate) fn rows(list: Field) -> Vec<Signature> {
    list.items().filter_map(row).collect()
}

fn row(row: Field) -> Option<Signature> {
    row.only(&ROW_KEYS);
    // A block scalar ends with a newline, and patterns are matched against single lines.
    let line = |key| row.get(key).text().map(|text| text.trim_end_matches(['\r', '\n']).to_owned());
    let class = row.get("class");
    if class.is_empty() {
        class.error("a row needs a `class`", "add one, such as `class: transient`");
    }
    let class = class.choice("class", &CLASSES);
    let pattern = match (line("text"), line("regex")) {
        (Some(text), None) => Pattern::Text(text),
        (None, Some(regex)) => Pattern::Regex(regex),
        _ => {
            row.error("a row needs exactly one of `text` and `regex`", "give each its own row");
            return None;
        }
    };
    if let Err(cause) = pattern.check() {
        row.error(
            format!("this pattern cannot be used: {cause}"),
            "match what only the fault prints",
        );
    }
    Some(Signature { pattern, class: class?, hint: line("hint") })
}
