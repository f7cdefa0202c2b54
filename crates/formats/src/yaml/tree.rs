//! Builds the tree from the parser's events, within bounds.
//!
//! Scalars stay text. The reader knows what type it wants, so `"3"` can be a number, and `1.10`
//! or `no` a string.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError, StrInput};

use super::Report;
use super::report::Place;
use crate::wording::{quoted, shown};

/// This is twice the depth that a deep tree of queues or `managedFields` needs, and is light on the stack.
const DEPTH_MAX: usize = 100;
/// What a node counts for beside its text, so that copies of empty ones are not free.
const NODE_BYTES: usize = 8;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: u32,
    pub value: Value,
    /// Where the node is in the file, if a translation has put it elsewhere.
    pub(super) origin: Option<Place>,
}

/// A node's value. Its contents are shared, so that an alias costs nothing until it is read.
#[derive(Clone, Debug)]
pub enum Value {
    Null,
    /// A scalar. It is `literal` if its lines are the file's lines, as after `|`, and `bare` if it has no
    /// quotes.
    Text {
        text: Rc<str>,
        literal: bool,
        bare: bool,
    },
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Rc<str>,
    pub line: u32,
    pub node: Node,
}

/// Where a text's lines are in the file.
#[derive(Clone, Copy)]
pub enum Lines {
    After(u32),
    /// The text came from an escaped or folded string, so all its lines count as this one.
    AllAt(u32),
}

impl Lines {
    fn in_file(self, line: usize) -> u32 {
        match self {
            Lines::After(before) => before + line as u32,
            Lines::AllAt(line) => line,
        }
    }
}

struct Refusal {
    line: u32,
    cause: String,
    hint: &'static str,
}

/// The documents that are not empty, or `None` after an error that ends the reading.
pub fn parse(text: &str, lines: Lines, report: &Report) -> Option<Vec<Node>> {
    let build = |text: &str| {
        let parser = Parser::new_from_str(text);
        let (anchors, path) = Default::default();
        Builder { parser, lines, report, anchors, path, bytes: 0, deepest: 0 }.documents()
    };
    // JSON may have tabs wherever it has spaces, and has none within its strings.
    let is_json = text.trim_start().starts_with(['{', '[']);
    let built = match is_json && text.contains('\t') {
        true => build(&text.replace('\t', " ")),
        false => build(text),
    };
    let refuse = |mut refusal: Refusal| {
        // A no-break space looks like a plain one, so no other hint would lead to it.
        if let Some(before) = text.lines().position(is_oddly_spaced) {
            refusal = Refusal {
                line: lines.in_file(before + 1),
                cause: "a no-break space stands where YAML needs a plain one".into(),
                hint: "type the spaces of this line again",
            };
        } else if text.lines().any(|line| line.trim_start().starts_with("//")) {
            refusal.hint = "start comments with #, not //";
        }
        report.error(report.problem(refusal.line, String::new(), refusal.cause, refusal.hint));
    };
    built.map_err(refuse).ok()
}

fn is_oddly_spaced(line: &str) -> bool {
    let line = line.trim_start_matches([' ', '-']);
    let after_key = line.split_once(':').map_or("", |(_, rest)| rest);
    !line.starts_with('#') && [line, after_key].iter().any(|part| part.starts_with('\u{a0}'))
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    lines: Lines,
    report: &'a Report,
    anchors: BTreeMap<usize, Anchor>,
    /// The keys and positions that lead to the node being built.
    path: Vec<Result<Rc<str>, usize>>,
    bytes: usize,
    /// The greatest depth so far within the node being built.
    deepest: usize,
}

/// An anchored node, with the size and height that it would have if its own aliases were expanded.
struct Anchor {
    node: Node,
    bytes: usize,
    height: usize,
}

impl<'a> Builder<'a> {
    fn documents(mut self) -> Result<Vec<Node>, Refusal> {
        let mut documents = Vec::new();
        loop {
            match self.next()? {
                (Event::StreamEnd { .. }, _) => return Ok(documents),
                (event, line) if event.is_node() => documents.extend(
                    Some(self.node(event, line)?).filter(|node| !matches!(node.value, Value::Null)),
                ),
                _ => {}
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, u32), Refusal> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, self.lines.in_file(span.start.line()))),
            Some(Err(error)) => Err(self.malformed(&error)),
            None => Err(Refusal {
                line: self.lines.in_file(1),
                cause: "it ends too soon".into(),
                hint: "check that the whole file was copied",
            }),
        }
    }

    fn node(&mut self, event: Event<'a>, line: u32) -> Result<Node, Refusal> {
        if self.path.len() > DEPTH_MAX {
            return Err(too_deep(line));
        }
        if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema()) {
            let cause = format!("the tag {} means nothing here", quoted(&tag.original()));
            return Err(Refusal { line, cause, hint: "put text that starts with ! in quotes" });
        }
        let (anchor, before) = (event.anchor_id(), self.bytes);
        self.bytes += NODE_BYTES;
        self.deepest = self.path.len();
        let value = match event {
            Event::Alias { anchor_id, .. } => return self.alias(anchor_id, line),
            Event::Scalar { value, style, tag, .. } => {
                self.bytes += value.len();
                let bare = matches!(style, ScalarStyle::Plain { .. })
                    && tag.is_none_or(|tag| tag.is_yaml_core_schema_tag("null"));
                match &*value {
                    "" | "~" | "null" | "Null" | "NULL" if bare => Value::Null,
                    text => Value::Text {
                        text: text.into(),
                        literal: matches!(style, ScalarStyle::Literal { .. }),
                        bare,
                    },
                }
            }
            Event::SequenceStart { .. } => self.list()?,
            Event::MappingStart { .. } => self.map()?,
            _ => {
                let cause = "a value is missing".into();
                return Err(Refusal {
                    line,
                    cause,
                    hint: "check the indentation and the brackets",
                });
            }
        };
        let node = Node { line, value, origin: None };
        if let Some(anchor) = anchor {
            let (bytes, height) = (self.bytes - before, self.deepest - self.path.len());
            self.anchors.insert(anchor, Anchor { node: node.clone(), bytes, height });
        }
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, line: u32) -> Result<Node, Refusal> {
        let Some(Anchor { node, bytes, height }) = self.anchors.get(&anchor) else {
            let cause = "this alias is inside its own anchor".into();
            return Err(Refusal { line, cause, hint: "refer only to a value that has ended" });
        };
        if !self.report.spend_on_alias(*bytes) {
            let cause = "its aliases expand to more than the limit of 1 MiB".into();
            return Err(Refusal { line, cause, hint: "use fewer aliases, or split the file" });
        }
        self.bytes += bytes;
        self.deepest += height;
        if self.deepest > DEPTH_MAX {
            return Err(too_deep(line));
        }
        Ok(node.clone())
    }

    fn below(
        &mut self,
        step: Result<Rc<str>, usize>,
        (event, line): (Event<'a>, u32),
    ) -> Result<Node, Refusal> {
        self.path.push(step);
        let deepest = self.deepest;
        let node = self.node(event, line);
        self.deepest = self.deepest.max(deepest);
        self.path.pop();
        node
    }

    fn list(&mut self) -> Result<Value, Refusal> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(Value::List(items.into())),
                next => items.push(self.below(Err(items.len()), next)?),
            }
        }
    }

    fn map(&mut self) -> Result<Value, Refusal> {
        let (mut entries, mut merged, mut keys) = (Vec::new(), Vec::new(), BTreeSet::new());
        loop {
            let (event, line) = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                break;
            }
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let Value::Text { text: key, .. } = self.below(Err(0), (event, line))?.value else {
                let hint = "if this is a template, as with {{ name }}, fill it in first";
                return Err(Refusal { line, cause: "a key must be text".into(), hint });
            };
            let next = self.next()?;
            let node = self.below(Ok(key.clone()), next)?;
            if is_merge {
                merge(&node, line, &mut merged)?;
            } else if keys.insert(key.clone()) {
                entries.push(Entry { key, line, node });
            } else {
                self.repeated(&key, line);
            }
        }
        entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        Ok(Value::Map(entries.into()))
    }

    fn repeated(&self, key: &str, line: u32) {
        if self.report.is_full() {
            return;
        }
        let steps = self.path.iter().map(|step| match step {
            Ok(key) => format!(".{}", shown(key)),
            Err(index) => format!("[{index}]"),
        });
        let path = format!("{}.{}", steps.collect::<String>(), shown(key));
        let field = path.strip_prefix('.').unwrap_or(&path).to_owned();
        let hint = "keep one; or look for a missing `-` before an item, or `---` before a document";
        let cause = format!("the key {} is repeated", quoted(key));
        self.report.error(self.report.problem(line, field, cause, hint));
    }

    fn malformed(&self, error: &ScanError) -> Refusal {
        use ErrorKind::*;
        let line = self.lines.in_file(error.marker().line());
        let hint = match error.kind() {
            RecursionLimitExceeded => return too_deep(line),
            TabNotAllowed
            | TabInBlockIndentation
            | TabInIndentation
            | TabInPlainScalar
            | TabAtBlockScalarStart => "indent with spaces, not tabs",
            UnexpectedCharacter { character: '`' } => "remove any ``` lines, or quote this text",
            UnknownAnchor => "put text that starts with * in quotes, or define the anchor above",
            MappingValueNotAllowed => "check the indentation, and quote text that holds `: `",
            UnknownQuotedScalarEscape => "double the backslash, or use single quotes",
            _ => "check the indentation, quotes and brackets on this line and those before it",
        };
        Refusal { line, cause: format!("this is not valid YAML: {}", shown(&error.info())), hint }
    }
}

fn too_deep(line: u32) -> Refusal {
    let cause = format!("it is nested more than {DEPTH_MAX} levels deep");
    Refusal { line, cause, hint: "look for brackets that are never closed" }
}

fn merge(source: &Node, line: u32, merged: &mut Vec<Entry>) -> Result<(), Refusal> {
    let sources = match &source.value {
        Value::List(items) => items,
        _ => std::slice::from_ref(source),
    };
    for source in sources {
        let Value::Map(entries) = &source.value else {
            let cause = "`<<` merges only mappings".into();
            return Err(Refusal { line, cause, hint: "write `<<: *name`, or `<<: [*one, *two]`" });
        };
        merged.extend_from_slice(entries);
    }
    Ok(())
}
