//! The CustomResourceDefinitions of remuster's kinds, from the types that read and write them.

use remuster_formats::job::{cluster_schema, cluster_service_schema};
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::api::Kind;
use crate::jobs::status::Status;

/// A printer column: its name, its type, its JSON path, and whether only `-o wide` shows it.
type Column = (&'static str, &'static str, &'static str, bool);

const PHASE: Column = ("Phase", "string", ".status.phase", false);
const QUEUE: Column = ("Queue", "string", ".status.queue", false);
const FAULTS: Column = ("Faults", "integer", ".status.incidents", false);
const LAST: [Column; 4] = [
    ("Down ms", "integer", ".status.downtimeMs", true),
    ("Age", "date", ".metadata.creationTimestamp", false),
    ("Message", "string", ".status.message", false),
    ("Last fault", "string", ".status.lastIncident", true),
];

pub fn job() -> Value {
    let running = ("Running", "integer", ".status.running", false);
    let columns =
        [PHASE, QUEUE, running, FAULTS, ("Retries", "integer", ".status.retriesUsed", true)];
    let about = "A distributed job that remuster keeps running through faults.";
    definition(Kind::JOB, ["rjob", "rjobs"], about, cluster_schema(), &columns)
}

pub fn service() -> Value {
    let state = ("State", "string", ".status.state", false);
    let columns = [PHASE, state, ("Ready", "string", ".status.ready", false), FAULTS];
    let about = "A model service that remuster keeps answering through faults.";
    let mut service = definition(
        Kind::MODEL_SERVICE,
        ["rsvc", "rsvcs"],
        about,
        cluster_service_schema(),
        &columns,
    );
    service["spec"]["versions"][0]["subresources"]["scale"] = json!({
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    });
    service
}

fn definition(kind: Kind, short: [&str; 2], about: &str, spec: Value, columns: &[Column]) -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|own| (own.inline_subschemas, own.meta_schema) = (true, None));
    let mut status = settings.into_generator().into_root_schema_for::<Status>().to_value();
    simplify(&mut status);
    status["description"] = "Written by remuster.".into();
    let column = |&(name, kind, path, wide): &Column| json!({"name": name, "type": kind, "jsonPath": path, "priority": u8::from(wide)});
    let columns: Vec<Value> = columns.iter().chain(&LAST).map(column).collect();
    let schema = json!({
        "type": "object",
        "description": about,
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.remuster.dev", kind.plural)},
        "spec": {
            "group": "remuster.dev",
            "scope": "Namespaced",
            "names": {
                "kind": kind.noun(), "plural": kind.plural, "singular": kind.noun().to_lowercase(),
                "shortNames": short, "categories": ["all"],
            },
            "versions": [{
                "name": "v1alpha1", "served": true, "storage": true, "subresources": {"status": {}},
                "additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

/// Strips defaults, which the API server would fill in, and formats, since it knows no unsigned ones.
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
