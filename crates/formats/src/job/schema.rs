//! The JSON Schema of a remuster Job, for editors.

use serde_json::{Map, Value, json};

use super::shape::{JOB, Key, Kind};

/// It gives each value's usual form. The reader also takes nulls and numbers in quotes, and checks
/// what a schema cannot, such as how fields bear on each other.
pub fn schema() -> Value {
    let mut schema = object(JOB);
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "remuster Job".into();
    schema
}

fn object(keys: &[Key]) -> Value {
    let property = |key: &Key| {
        let mut schema = of(key.kind);
        schema["description"] = key.about.into();
        (key.name.to_owned(), schema)
    };
    let properties: Map<_, _> = keys.iter().map(property).collect();
    let mut schema =
        json!({"type": "object", "properties": properties, "additionalProperties": false});
    let required: Vec<_> = keys.iter().filter(|key| key.required).map(|key| key.name).collect();
    if !required.is_empty() {
        schema["required"] = required.into();
    }
    schema
}

fn of(kind: Kind) -> Value {
    match kind {
        Kind::Text => json!({"type": "string"}),
        Kind::Flag => json!({"type": "boolean"}),
        Kind::From(least) => json!({"type": "integer", "minimum": least}),
        Kind::Duration => json!({"type": ["string", "number"]}),
        Kind::Scalar => json!({"type": ["string", "number", "boolean"]}),
        Kind::Choice(names) => json!({"enum": names()}),
        Kind::List(item) => json!({"type": "array", "items": of(*item)}),
        Kind::Map(value) => json!({"type": "object", "additionalProperties": of(*value)}),
        Kind::Object(keys) => object(keys),
        Kind::Either(kinds) => json!({"anyOf": kinds.iter().copied().map(of).collect::<Vec<_>>()}),
        Kind::Foreign => json!({"type": "object"}),
    }
}
