//! A job as the API server of Kubernetes takes it: one of remuster's kinds, in JSON, with strict types.

use serde_json::{Map, Value, json};

use super::service_shape::SERVICE_SPEC;
use super::shape::{self, Key, Kind};
use super::{DIALECT, Dialect, MODEL_SERVICE, REMUSTER};
use crate::yaml::{Field, boolean, whole};

/// Below these keys Kubernetes has only text, though people write `value: 1` without quotes.
const TEXTS: [&str; 8] =
    ["value", "values", "command", "args", "labels", "annotations", "nodeSelector", "matchLabels"];

pub fn object(job: Field, dialect: Dialect) -> Value {
    let mut object = of_kind(job, "Job", shape::SPEC);
    if dialect == Dialect::Volcano {
        object["metadata"]["annotations"][DIALECT] = "volcano".into();
    }
    object
}

pub fn service(service: Field) -> Value {
    of_kind(service, MODEL_SERVICE, SERVICE_SPEC)
}

fn of_kind(job: Field, kind: &str, spec: &'static [Key]) -> Value {
    let own = ["name", "generateName", "namespace", "labels", "annotations"];
    let mut metadata = of(job.get("metadata"), Kind::Object(shape::METADATA));
    metadata.as_object_mut().into_iter().for_each(|all| all.retain(|key, _| own.contains(&&**key)));
    if let Some(annotations) = metadata.get_mut("annotations").and_then(Value::as_object_mut) {
        annotations.remove(super::spec::LAST_APPLIED);
    }
    let spec = of(job.get("spec"), Kind::Object(spec));
    json!({"apiVersion": REMUSTER, "kind": kind, "metadata": metadata, "spec": spec})
}

fn of(field: Field, kind: Kind) -> Value {
    let text = field.peek().unwrap_or_default();
    match kind {
        Kind::Flag => boolean(text).into(),
        Kind::From(_) => whole(text, i32::MIN..=i32::MAX).ok().into(),
        Kind::Choice(_) => text.trim().into(),
        Kind::Text | Kind::Scalar | Kind::Duration => text.into(),
        Kind::List(_) if field.is_empty() => json!([]),
        Kind::List(item) => field.one_or_more().into_iter().map(|one| of(one, *item)).collect(),
        Kind::Map(value) => field.entries().map(|(key, one)| (key, of(one, *value))).collect(),
        Kind::Object(keys) => mapping(field, keys).into(),
        Kind::Either(kinds) => {
            let suits = |kind: &&Kind| match kind {
                Kind::List(_) => field.is_list(),
                Kind::Map(_) | Kind::Object(_) => field.is_map(),
                _ => field.is_text(),
            };
            of(field, *kinds.iter().find(suits).unwrap_or(&kinds[0]))
        }
        Kind::Foreign => foreign(field, false),
    }
}

fn mapping(field: Field, keys: &[Key]) -> Map<String, Value> {
    let entry = |key: &Key| {
        // A plugin with no flags is null, but must still be exported.
        let is_list = matches!(key.kind, Kind::Either([Kind::List(_), ..]));
        let value = field.find(key.name).filter(|value| value.is_given() || is_list)?;
        Some((key.name.to_owned(), of(value, key.kind)))
    };
    keys.iter().filter_map(entry).collect()
}

/// Converts a part that Kubernetes defines, typing its scalars by the rules of YAML 1.1 as kubectl does.
fn foreign(field: Field, is_text: bool) -> Value {
    match field.peek() {
        Some(text) if is_text || !field.is_bare() => text.into(),
        Some(text) => {
            let octal = text.strip_prefix("0o").or(text.strip_prefix('0'));
            let number = octal.and_then(|digits| i64::from_str_radix(digits, 8).ok());
            let flag = boolean(text).map(Value::from);
            number.or(text.parse().ok()).map(Value::from).or(flag).unwrap_or(text.into())
        }
        None if field.is_list() => field.items().map(|item| foreign(item, is_text)).collect(),
        None if field.is_map() => {
            let given = field.entries().filter(|(_, value)| value.is_given());
            given.map(|(key, one)| (key, foreign(one, is_text || TEXTS.contains(&key)))).collect()
        }
        None => Value::Null,
    }
}
