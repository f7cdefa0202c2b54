//! Builds a tree from the fields of another, to translate a format. Problems still point into the file.

use super::tree::{Entry, Node, Value};

impl Node {
    fn of(value: Value) -> Node {
        Node { line: 0, value, origin: None }
    }

    pub fn text(text: impl ToString) -> Node {
        Node::of(Value::Text { text: text.to_string().into(), literal: false, bare: false })
    }

    pub fn list(items: impl IntoIterator<Item = Node>) -> Node {
        Node::of(Value::List(items.into_iter().collect()))
    }

    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Node)>) -> Node {
        let empty = Node::of(Value::Map([].into()));
        entries.into_iter().fold(empty, |map, (key, node)| map.with(key, Some(node)))
    }

    /// This mapping with another value for `key`, or with none. Anything but a mapping is left for its reader
    /// to refuse.
    pub fn with(self, key: &str, node: Option<Node>) -> Node {
        let Value::Map(entries) = &self.value else { return self };
        let node = node.filter(|node| !matches!(node.value, Value::Null));
        let entry = node.map(|node| Entry { key: key.into(), line: node.line, node });
        let others = entries.iter().filter(|entry| *entry.key != *key).cloned();
        Node { value: Value::Map(others.chain(entry).collect()), ..self }
    }

    /// Has problems with this node reported where `other` is.
    pub fn at(self, other: Node) -> Node {
        Node { value: self.value, ..other }
    }
}
