//! The published schema says what the reader does.

use serde_json::{Value, json};

use super::*;

#[test]
fn the_published_schema_is_current() {
    let published = include_str!("../../../../docs/job.schema.json");
    let published: Value = serde_json::from_str(published).unwrap();
    assert!(published == job::schema(), "run `remuster check --schema > docs/job.schema.json`");
}

/// For each mapping with fixed keys, a document that has a stray key there, and those keys.
fn strays(schema: &Value) -> Vec<(Value, Vec<&str>)> {
    let mut found: Vec<_> =
        schema["anyOf"].as_array().into_iter().flatten().flat_map(strays).collect();
    if let Some(item) = schema.get("items") {
        found.extend(strays(item).into_iter().map(|(value, keys)| (json!([value]), keys)));
    }
    if let Some(properties) = schema["properties"].as_object() {
        found.push((json!({"zzzzzz": 1}), properties.keys().map(String::as_str).collect()));
        for (key, property) in properties {
            found.extend(
                strays(property).into_iter().map(|(value, keys)| (json!({key: value}), keys)),
            );
        }
    }
    found
}

#[test]
fn the_schema_and_the_reader_know_the_same_keys() {
    let schema = job::schema();
    let strays = strays(&schema);
    assert_eq!(strays.len(), 18);
    for (mut document, keys) in strays {
        document["apiVersion"] = "remuster.dev/v1alpha1".into();
        document["kind"] = "Job".into();
        let errors = errors(document.to_string());
        let error = errors.iter().find(|error| error.field.ends_with("zzzzzz"));
        let choices = error.and_then(|error| error.hint.strip_prefix("choose from "));
        let mut known: Vec<_> = choices.unwrap_or_default().split(", ").collect();
        known.sort_unstable();
        assert_eq!(known, keys, "{document}");
    }
}
