//! A site's own rows for the signature table.

use std::path::Path;

use remuster_core::record::Class;
use remuster_core::signature::{Pattern, Signature};
use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::{FileError, yaml};

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: Option<Spanned<u32>>,
    signatures: Option<Vec<Spanned<Row>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    text: Option<String>,
    regex: Option<String>,
    class: Class,
    hint: Option<String>,
}

pub fn read(path: &Path) -> Result<Vec<Signature>, FileError> {
    let at = |line: u64, problem: String| FileError {
        path: path.to_owned(),
        problem: format!("line {line}: {problem}"),
    };
    let mut signatures = Vec::new();
    for document in yaml::read::<Document>(path)? {
        if let Some(version) = document.version.filter(|version| version.value != VERSION) {
            let problem = format!("this remuster reads version {VERSION}, not {}", version.value);
            return Err(at(version.referenced.line(), problem));
        }
        for row in document.signatures.unwrap_or_default() {
            let line = row.referenced.line();
            signatures.push(row.value.into_signature().map_err(|problem| at(line, problem))?);
        }
    }
    Ok(signatures)
}

impl Row {
    fn into_signature(self) -> Result<Signature, String> {
        // A block scalar ends with a newline, and patterns are matched against single lines.
        let line = |text: String| text.trim_end_matches(['\r', '\n']).to_owned();
        let pattern = match (self.text, self.regex) {
            (Some(text), None) => Pattern::Text(line(text)),
            (None, Some(regex)) => Pattern::Regex(line(regex)),
            _ => return Err("a row needs exactly one of `text` and `regex`".into()),
        };
        pattern.check().map_err(|problem| format!("this pattern cannot be used: {problem}"))?;
        Ok(Signature { pattern, class: self.class, hint: self.hint.map(line) })
    }
}
