//! A row that a user adds to the table of signatures, which classes a failure by its text.

use regex_lite::Regex;

use crate::model::record::Class;

#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    pub pattern: Pattern,
    pub class: Class,
    pub hint: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Pattern {
    Text(String),
    Regex(String),
}

impl Pattern {
    /// Says what is wrong with a pattern that cannot be used.
    pub fn check(&self) -> Result<(), String> {
        let matches_all = match self {
            Pattern::Text(text) => text.trim().is_empty(),
            Pattern::Regex(source) => Regex::new(source).map_err(|e| e.to_string())?.is_match(""),
        };
        if matches_all { Err("it would match every line".into()) } else { Ok(()) }
    }

    pub fn matching<'a>(&self, lines: &[&'a str]) -> Vec<&'a str> {
        let lines = lines.iter().copied();
        match self {
            Pattern::Text(text) => lines.filter(|line| line.contains(text)).collect(),
            Pattern::Regex(source) => match Regex::new(source) {
                Ok(regex) => lines.filter(|line| regex.is_match(line)).collect(),
                Err(_) => Vec::new(),
            },
        }
    }
}

stored! {
    struct Signature {
        "pattern" => pattern: Pattern,
        "class" => class: Class,
        "hint" => hint: Option<String>,
    }
}

stored! {
    enum Pattern {
        "text" => Text(String),
        "regex" => Regex(String),
    }
}
