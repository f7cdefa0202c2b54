//! The API's description of itself. Its schemas come from the types that the routes use.

use remuster_controller::questions::Saved;
use remuster_core::model::cost::Costs;
use remuster_core::model::live::{Stacks, Status};
use remuster_core::model::record::{Report, Summary};
use remuster_core::model::trace::Trace;
use remuster_store::log::Line;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use remuster_controller::server::api::{
    CostOptions, Event, Explanation, LogOptions, NodeState, Page, QuarantineOptions, Queues,
    Refusal, ReportOptions, Scale, SubmitOptions, Submitted, TraceOptions,
};

const JSON: &str = "application/json";

struct Paths {
    paths: Value,
    generator: SchemaGenerator,
}

impl Paths {
    /// Adds a route, and returns its operation so that more can be added to it.
    fn add<Answer: JsonSchema>(
        &mut self,
        route: &str,
        id: &str,
        summary: &str,
        media: &str,
    ) -> &mut Value {
        let (method, path) = route.split_once(' ').unwrap_or_default();
        let status = if id == "submit" { "201" } else { "200" };
        let job = json!({
            "name": "job", "in": "path", "required": true, "schema": {"type": "string"},
            "description": "A name, `namespace/name`, or at least 6 characters of a UID",
        });
        let node =
            json!({"name": "node", "in": "path", "required": true, "schema": {"type": "string"}});
        let parameters = [("{job}", job), ("{node}", node)].into_iter();
        self.paths[path][method] = json!({
            "operationId": id,
            "summary": summary,
            "parameters": Vec::from_iter(parameters.filter(|(name, _)| path.contains(name)).map(|(_, one)| one)),
            "responses": {
                status: {"description": "Done", "content": {media: {"schema": self.generator.subschema_for::<Answer>()}}},
                "default": {"description": "Refused", "content": {JSON: {"schema": self.generator.subschema_for::<Refusal>()}}},
            },
        });
        &mut self.paths[path][method]
    }
}

fn add_query<Query: JsonSchema>(operation: &mut Value) {
    // A parameter has nowhere to keep the definitions that it would refer to.
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<Query>();
    let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let parameters =
        properties.map(|(name, schema)| json!({"name": name, "in": "query", "schema": schema}));
    if let Some(list) = operation["parameters"].as_array_mut() {
        list.extend(parameters);
    }
}

pub(super) fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut api = Paths { paths: json!({}), generator: settings.into_generator() };

    let submit = api.add::<Submitted>(
        "post /v1/jobs",
        "submit",
        "Submit the jobs of a file, all or none",
        JSON,
    );
    add_query::<SubmitOptions>(submit);
    let file = json!({"application/yaml": {"schema": {"type": "string"}}, JSON: {"schema": {"type": "object"}}});
    submit["requestBody"] = json!({"required": true, "content": file});
    add_query::<Page>(api.add::<Vec<Summary>>(
        "get /v1/jobs",
        "jobs",
        "List jobs, the newest first",
        JSON,
    ));
    add_query::<ReportOptions>(api.add::<Report>(
        "get /v1/jobs/{job}",
        "report",
        "A job, with its attempts and incidents",
        JSON,
    ));
    api.add::<Summary>("delete /v1/jobs/{job}", "remove", "Delete an ended job and its logs", JSON);
    let costs = "What faults have cost, by node, queue and cause";
    add_query::<CostOptions>(api.add::<Costs>("get /v1/costs", "costs", costs, JSON));
    let trace = "The faults of nodes over time, to replay in a simulation";
    add_query::<TraceOptions>(api.add::<Trace>("get /v1/trace", "trace", trace, JSON));
    api.add::<Explanation>("get /v1/jobs/{job}/explain", "explain", "Why a job waits", JSON);
    api.add::<Status>("get /v1/jobs/{job}/status", "status", "A running job, rank by rank", JSON);
    api.add::<Vec<Stacks>>("get /v1/jobs/{job}/stacks", "stacks", "Where its ranks are", JSON);
    api.add::<Saved>(
        "post /v1/jobs/{job}/checkpoint",
        "checkpoint",
        "Have it write a checkpoint, and wait for that",
        JSON,
    );
    let logs = "What a job has printed, as an object on each line";
    add_query::<LogOptions>(api.add::<Line>(
        "get /v1/jobs/{job}/logs",
        "logs",
        logs,
        "application/x-ndjson",
    ));
    api.add::<Explanation>("post /v1/jobs/{job}/cancel", "cancel", "End a job for good", JSON);
    api.add::<Explanation>(
        "post /v1/jobs/{job}/suspend",
        "suspend",
        "Stop a job until it is resumed",
        JSON,
    );
    api.add::<Explanation>(
        "post /v1/jobs/{job}/resume",
        "resume",
        "Queue a suspended or aborted job again",
        JSON,
    );
    let scale = json!({"required": true, "content": {JSON: {"schema": api.generator.subschema_for::<Scale>()}}});
    api.add::<Explanation>("post /v1/jobs/{job}/scale", "scale", "Change a job's size", JSON)["requestBody"] =
        scale;
    api.add::<Queues>("get /v1/queues", "queues", "Queues, and what they use", JSON);
    api.add::<Vec<NodeState>>(
        "get /v1/nodes",
        "nodes",
        "Nodes, their health and what is used of them",
        JSON,
    );
    let summary = "Replace the queues of a server on Kubernetes";
    api.add::<Queues>("put /v1/queues", "setQueues", summary, JSON)["requestBody"] =
        json!({"required": true, "content": file});
    for (verb, summary) in [("quarantine", "Take a node out of use"), ("release", "Put it back")] {
        let route = format!("post /v1/nodes/{{node}}/{verb}");
        add_query::<QuarantineOptions>(api.add::<Vec<NodeState>>(&route, verb, summary, JSON));
    }
    api.add::<Event>(
        "get /v1/events",
        "events",
        "Server-sent events, each with this as its data",
        "text/event-stream",
    );
    api.add::<String>(
        "get /metrics",
        "metrics",
        "Metrics for Prometheus",
        "application/openmetrics-text",
    );
    api.add::<Map<String, Value>>("get /openapi.json", "openapi", "This description", JSON);
    api.add::<String>("get /healthz", "health", "Whether the server is alive", "text/plain")["security"] =
        json!([]);
    api.add::<String>("get /readyz", "readiness", "Whether it can take jobs", "text/plain")["security"] =
        json!([]);

    json!({
        "openapi": "3.1.0",
        "info": {"title": "remuster", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": api.paths,
        "components": {
            "schemas": api.generator.take_definitions(true),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    })
}
