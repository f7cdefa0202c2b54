//! A cursor over the tree, which knows its path and where to report.

use super::Report;
use super::report::{Place, Step};
use super::tree::{self, Entry, Lines, Node, Value};
use crate::Problem;
use crate::wording::{closest, quoted, suggest};

/// A field that may be absent or null, which mean the same.
///
/// Reading one that has the wrong type reports an error, and gives what an absent one gives.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub report: &'a Report,
    /// The field's own node, or that of its nearest ancestor that exists.
    node: &'a Node,
    place: Place,
    line: u32,
    /// The key that `node` lacks.
    missing: Option<&'static str>,
}

impl<'a> Field<'a> {
    pub fn document(report: &'a Report, node: &'a Node) -> Field<'a> {
        Field { report, node, place: None, line: node.line, missing: None }
    }

    pub(super) fn value(self) -> &'a Value {
        if self.missing.is_some() { &Value::Null } else { &self.node.value }
    }

    pub fn line(self) -> u32 {
        self.line
    }

    pub fn is_given(self) -> bool {
        !matches!(self.value(), Value::Null)
    }

    pub fn is_text(self) -> bool {
        matches!(self.value(), Value::Text { .. })
    }

    pub fn is_bare(self) -> bool {
        matches!(self.value(), Value::Text { bare: true, .. })
    }

    pub fn is_list(self) -> bool {
        matches!(self.value(), Value::List(_))
    }

    pub fn is_map(self) -> bool {
        matches!(self.value(), Value::Map(_))
    }

    /// Whether it is absent, or as good as: `[]`, `{}` or `""`.
    pub fn is_empty(self) -> bool {
        match self.value() {
            Value::Null => true,
            Value::Text { text, .. } => text.is_empty(),
            Value::List(items) => items.is_empty(),
            Value::Map(entries) => entries.is_empty(),
        }
    }

    pub fn given(self) -> Option<Field<'a>> {
        self.is_given().then_some(self)
    }

    /// This field if it is given, and otherwise the other.
    pub fn or(self, other: Field<'a>) -> Field<'a> {
        self.given().unwrap_or(other)
    }

    fn map(self) -> &'a [Entry] {
        if let Value::Map(entries) = self.value() { entries } else { &[] }
    }

    fn child(self, entry: &'a Entry) -> Field<'a> {
        self.below(&entry.node, entry.line, Step::Key(entry.key.clone()))
    }

    /// A node that a translation has made up has no line, and counts as its parent.
    fn below(self, node: &'a Node, line: u32, step: Step) -> Field<'a> {
        if line == 0 {
            return Field { node, ..self };
        }
        let place = node.origin.unwrap_or_else(|| self.report.step(self.place, step));
        Field { node, place, line, ..self }
    }

    /// This field, to be put in another tree.
    pub fn to_node(self) -> Node {
        Node { line: self.line, value: self.value().clone(), origin: Some(self.place) }
    }

    pub fn find(self, key: &str) -> Option<Field<'a>> {
        self.map().iter().find(|entry| *entry.key == *key).map(|entry| self.child(entry))
    }

    pub fn get(self, key: &'static str) -> Field<'a> {
        self.find(key).unwrap_or(self.without(key))
    }

    /// The field that `key` would be, were it absent.
    pub fn without(self, key: &'static str) -> Field<'a> {
        Field { missing: self.missing.or(Some(key)), ..self }
    }

    pub fn keys(self) -> impl Iterator<Item = &'a str> + Clone {
        self.map().iter().map(|entry| &*entry.key)
    }

    pub fn entries(self) -> impl Iterator<Item = (&'a str, Field<'a>)> {
        self.expect(self.is_map(), "a mapping", "write `key: value` pairs, indented below it");
        let entries = self.map().iter().take_while(move |_| !self.report.is_full());
        entries.map(move |entry| (&*entry.key, self.child(entry)))
    }

    /// The items of a list. Like [`Field::entries`], it ends early once no more errors would be shown.
    pub fn items(self) -> impl Iterator<Item = Field<'a>> {
        self.expect(self.is_list(), "a list", "start each item with `- `, or write [one, two]");
        let indexes = (0..self.item_count()).take_while(move |_| !self.report.is_full());
        indexes.map(move |index| self.at(index))
    }

    pub fn item_count(self) -> usize {
        if let Value::List(items) = self.value() { items.len() } else { 0 }
    }

    /// An item of a list, or this field itself if it has no such item.
    pub fn at(self, index: usize) -> Field<'a> {
        let Value::List(items) = self.value() else { return self };
        items.get(index).map_or(self, |node| self.below(node, node.line, Step::Index(index)))
    }

    /// The items of a list that may be written without brackets if it has only one.
    pub fn one_or_more(self) -> Vec<Field<'a>> {
        if self.is_text() { vec![self] } else { self.items().collect() }
    }

    /// Refuses anything but a mapping of these keys.
    pub fn only(self, known: &[&str]) -> Field<'a> {
        self.only_among(known.iter().copied())
    }

    pub fn only_among<'k>(self, known: impl Iterator<Item = &'k str> + Clone) -> Field<'a> {
        for (key, field) in self.entries() {
            if !known.clone().any(|known| known == key) {
                field.unknown("field", key, known.clone());
            }
        }
        self
    }

    pub fn unknown<'k>(self, what: &str, word: &str, known: impl Iterator<Item = &'k str> + Clone) {
        let hint = if self.report.is_full() { String::new() } else { suggest(word, known) };
        self.error(format!("unknown {what} {}", quoted(word)), hint);
    }

    /// Reports an error if the field is absent, unless an earlier error explains that.
    pub fn required(self, hint: &str) -> Field<'a> {
        let explained = match (self.missing, &self.node.value) {
            (None, _) | (_, Value::Null) => false,
            (Some(key), Value::Map(entries)) => {
                self.report.is_full()
                    || self.report.errors_seen() > 0
                        && entries.iter().any(|entry| closest(&entry.key, [key]).is_some())
            }
            (Some(_), _) => self.report.errors_seen() > 0,
        };
        if !self.is_given() && !explained {
            self.error("a value is required", hint);
        }
        self
    }

    /// Like `required`, but also refuses an empty value.
    pub fn required_filled(self, hint: &str) -> Field<'a> {
        if self.is_given() && self.is_empty() {
            self.error("it is empty", hint);
        }
        self.required(hint)
    }

    /// Charges a copy of text from elsewhere in the file to the limit on aliases, since copies can blow up too.
    pub fn spend_on_copy(self, text: &str) -> Option<()> {
        let allowed = self.report.spend_on_alias(text.len());
        if !allowed {
            self.error("references expand to more than the limit of 1 MiB", "use fewer of them");
        }
        allowed.then_some(())
    }

    /// Reads a string that holds a document of its own, with the lines that it has in the file.
    pub fn unwrapped<T>(self, read: impl FnOnce(Field<'_>) -> T) -> Option<T> {
        let text = self.text()?;
        let lines = match self.value() {
            // Such a scalar is located at its first line that is not blank.
            Value::Text { literal: true, .. } => {
                let blank = text.len() - text.trim_start_matches('\n').len();
                Lines::After(self.node.line.saturating_sub(1 + blank as u32))
            }
            _ => Lines::AllAt(self.line),
        };
        match &tree::parse(text, lines, self.report)?[..] {
            [node] => return Some(read(Field { node, line: node.line, ..self })),
            [] => self.error("it is empty", "fill it in"),
            _ => self.error("it holds several documents", "keep one"),
        }
        None
    }

    pub(super) fn expect(self, is_right: bool, wanted: &str, hint: &str) {
        let found = match self.value() {
            _ if is_right => return,
            Value::Null => return,
            Value::Text { text, .. } => quoted(text),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        };
        self.error(format!("expected {wanted}, but found {found}"), hint);
    }

    pub fn problem(self, cause: impl Into<String>, hint: impl AsRef<str>) -> Problem {
        let mut path = self.report.path(self.place);
        if let Some(key) = self.missing {
            path = if path.is_empty() { key.into() } else { format!("{path}.{key}") };
        }
        self.report.problem(self.line, path, cause.into(), hint.as_ref())
    }

    pub fn error(self, cause: impl Into<String>, hint: impl AsRef<str>) {
        self.report.error(self.problem(cause, hint));
    }

    pub fn warn(self, cause: impl Into<String>, hint: impl AsRef<str>) {
        self.report.warn(self.problem(cause, hint));
    }

    /// Reports an error if both fields are given.
    pub fn excludes(self, other: Field<'_>, other_name: &str) {
        if self.is_given() && other.is_given() {
            self.error(format!("it cannot stand beside `{other_name}`"), "keep one of the two");
        }
    }
}
