//! The CustomResourceDefinition of a remuster Job, from the types that read and write one.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::jobs::status::Status;

pub fn definition() -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|own| (own.inline_subschemas, own.meta_schema) = (true, None));
    let mut status = settings.into_generator().into_root_schema_for::<Status>().to_value();
    simplify(&mut status);
    status["description"] = "Written by remuster.".into();
    let column = |name: &str, kind: &str, path: &str, wide: bool| json!({"name": name, "type": kind, "jsonPath": path, "priority": u8::from(wide)});
    let columns = [
        column("Phase", "string", ".status.phase", false),
        column("Queue", "string", ".status.queue", false),
        column("Running", "integer", ".status.running", false),
        column("Faults", "integer", ".status.incidents", false),
        column("Retries", "integer", ".status.retriesUsed", true),
        column("Down ms", "integer", ".status.downtimeMs", true),
        column("Age", "date", ".metadata.creationTimestamp", false),
        column("Message", "string", ".status.message", false),
        column("Last fault", "string", ".status.lastIncident", true),
    ];
    let schema = json!({
        "type": "object",
        "description": "A distributed job that remuster keeps running through faults.",
        "required": ["spec"],
        "properties": {"spec": remuster_formats::job::cluster_schema(), "status": status},
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "jobs.remuster.dev"},
        "spec": {
            "group": "remuster.dev",
            "scope": "Namespaced",
            "names": {"kind": "Job", "plural": "jobs", "singular": "job", "shortNames": ["rjob", "rjobs"], "categories": ["all"]},
            "versions": [{
                "name": "v1alpha1", "served": true, "storage": true, "subresources": {"status": {}},
                "additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

/// The API server would fill defaults in, and knows no unsigned formats.
fn simplify(schema: &mut Value) {
    let Some(all) = schema.as_object_mut() else { return };
    all.retain(|key, _| !matches!(&**key, "default" | "format" | "title"));
    all.get_mut("items").into_iter().for_each(simplify);
    all.get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(|own| own.values_mut())
        .for_each(simplify);
}
