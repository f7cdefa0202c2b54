//! The schemas of a remuster Job and a ModelService, for editors and for Kubernetes.

use serde_json::{Map, Value, json};

use super::service;
use super::service_shape::{SERVICE, SERVICE_SPEC};
use super::shape::{JOB, Key, Kind, SPEC};

/// The JSON Schema of a Job, which gives each value's usual form. The reader also takes nulls and numbers in
/// quotes, and checks what a schema cannot, such as how fields depend on each other.
pub fn schema() -> Value {
    titled(JOB, "remuster Job")
}

pub fn service_schema() -> Value {
    titled(SERVICE, "remuster ModelService")
}

fn titled(keys: &[Key], title: &str) -> Value {
    let mut schema = object(keys, of);
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = title.into();
    schema
}

/// The schema of a Job's `spec`, in the structural form that a CustomResourceDefinition needs.
pub fn cluster_schema() -> Value {
    let mut schema = structural(Kind::Object(SPEC));
    let tasks = &mut schema["properties"]["tasks"];
    (tasks["minItems"], tasks["maxItems"]) = (1.into(), super::TASKS_MAX.into());
    tasks["items"]["properties"]["replicas"]["maximum"] = super::REPLICAS_MAX.into();
    tasks["items"]["properties"]["processes"]["maximum"] = super::PROCESSES_MAX.into();
    schema
}

pub fn cluster_service_schema() -> Value {
    let mut schema = structural(Kind::Object(SERVICE_SPEC));
    let stages = &mut schema["properties"]["stages"];
    (stages["minItems"], stages["maxItems"]) = (1.into(), service::STAGES_MAX.into());
    stages["items"]["properties"]["replicas"]["maximum"] = service::INSTANCES_MAX.into();
    schema
}

/// A structural schema cannot offer a choice of types, so it leaves such fields for the operator to check.
fn structural(kind: Kind) -> Value {
    const KEEP: &str = "x-kubernetes-preserve-unknown-fields";
    match kind {
        Kind::Choice(names) => json!({"type": "string", "enum": names()}),
        Kind::List(item) => json!({"type": "array", "items": structural(*item)}),
        Kind::Map(value) => json!({"type": "object", "additionalProperties": structural(*value)}),
        Kind::Object(keys) => {
            let mut schema = object(keys, structural);
            schema.as_object_mut().map(|schema| schema.remove("additionalProperties"));
            schema
        }
        Kind::Foreign => json!({"type": "object", KEEP: true}),
        Kind::Duration | Kind::Scalar | Kind::Either(_) => json!({KEEP: true}),
        Kind::Text | Kind::Flag | Kind::From(_) => of(kind),
    }
}

fn object(keys: &[Key], of: fn(Kind) -> Value) -> Value {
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
        Kind::Object(keys) => object(keys, of),
        Kind::Either(kinds) => json!({"anyOf": kinds.iter().copied().map(of).collect::<Vec<_>>()}),
        Kind::Foreign => json!({"type": "object"}),
    }
}
