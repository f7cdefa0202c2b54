//! What job files and queue files share: Kubernetes objects, lists of them, and PriorityClasses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::wording::{closest, quoted, shown};
use crate::yaml::{Field, Report};

pub const PRIORITY_CLASS: &str = "PriorityClass";
pub const ALLOW_PREEMPTION: &str = "yunikorn.apache.org/allow-preemption";
pub const PREEMPTION_POLICIES: [(&str, bool); 2] =
    [("PreemptLowerPriority", true), ("Never", false)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PriorityClass {
    pub value: i32,
    pub may_preempt: bool,
    pub preemptable: bool,
}

pub type PriorityClasses = BTreeMap<String, PriorityClass>;

/// Gives `read` the file's documents, with the items of a `kind: List` or of an array in its place.
pub fn read<T>(report: &Report, bytes: &[u8], read: impl FnOnce(&[Field]) -> T) -> T {
    let documents = report.documents(bytes);
    let mut objects = Vec::new();
    for document in documents.iter().map(|node| Field::document(report, node)) {
        if document.is_list() {
            objects.extend(document.items());
        } else if kind(document).is_some_and(|kind| kind.ends_with("List")) {
            objects.extend(document.get("items").items());
        } else {
            objects.push(document);
        }
    }
    objects.retain(|object| object.is_given());
    read(&objects)
}

pub fn kind(object: Field<'_>) -> Option<&str> {
    object.get("kind").peek().map(str::trim)
}

pub fn is_priority_class(object: Field) -> bool {
    kind(object) == Some(PRIORITY_CLASS)
}

/// Warns of an object that is not read. A misspelling of one of `kinds` is an error instead.
pub fn skip(object: Field, kinds: &[&str], hint: &str) {
    if let Some(kind) = kind(object).filter(|kind| !kinds.contains(kind))
        && closest(kind, kinds.iter().copied()).is_some()
    {
        return object.get("kind").unknown("kind", kind, kinds.iter().copied());
    }
    let name = object.get("metadata").get("name").peek();
    let name = name.map(|name| format!(" {}", quoted(name))).unwrap_or_default();
    let version = object.get("apiVersion").peek();
    let version = version.map(|version| format!(" ({})", shown(version))).unwrap_or_default();
    let kind = shown(kind(object).unwrap_or("document"));
    object.warn(format!("the {kind}{name}{version} is skipped"), hint);
}

pub fn priority_classes(objects: &[Field]) -> PriorityClasses {
    const KEYS: [&str; 7] = [
        "apiVersion",
        "kind",
        "metadata",
        "value",
        "preemptionPolicy",
        "globalDefault",
        "description",
    ];
    let mut classes = PriorityClasses::new();
    for &object in objects.iter().filter(|&&object| is_priority_class(object)) {
        let metadata = object.only(&KEYS).get("metadata");
        let class = PriorityClass {
            value: object
                .get("value")
                .required("add one, such as `value: 100`")
                .integer()
                .unwrap_or(0),
            may_preempt: may_preempt(object).unwrap_or(true),
            preemptable: metadata.get("annotations").get(ALLOW_PREEMPTION).flag().unwrap_or(true),
        };
        let default = object.get("globalDefault");
        if default.flag() == Some(true) {
            default.warn("a job that names no class has priority 0", "name the class in each job");
        }
        let name = metadata.get("name").required("name the class under `metadata.name`");
        if let Some(text) = name.text()
            && classes.insert(text.to_owned(), class).is_some()
        {
            name.error(format!("there are two classes named {}", quoted(text)), "rename one");
        }
    }
    classes
}

pub fn may_preempt(parent: Field) -> Option<bool> {
    parent.get("preemptionPolicy").choice("policy", &PREEMPTION_POLICIES)
}
