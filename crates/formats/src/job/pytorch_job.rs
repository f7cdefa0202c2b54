//! Translates a PyTorchJob of Kubeflow's training operator into a remuster Job.

use super::{REMUSTER, REPLICAS_MAX};
use crate::yaml::{Field, Node};

pub const VERSION: &str = "kubeflow.org/v1";
pub const KIND: &str = "PyTorchJob";
/// Kubeflow's names for the container that trains, and for its port.
const CONTAINER: &str = "pytorch";
const PORT_NAME: &str = "pytorchjob-port";
const PORT_DEFAULT: u16 = 23456;
const RUN_POLICY: [&str; 7] = [
    "cleanPodPolicy",
    "ttlSecondsAfterFinished",
    "activeDeadlineSeconds",
    "backoffLimit",
    "schedulingPolicy",
    "suspend",
    "managedBy",
];
const SCHEDULING_POLICY: [&str; 5] =
    ["minAvailable", "queue", "minResources", "priorityClass", "scheduleTimeoutSeconds"];
const ELASTIC_POLICY: [&str; 11] = [
    "minReplicas",
    "maxReplicas",
    "rdzvBackend",
    "rdzvPort",
    "rdzvHost",
    "rdzvId",
    "rdzvConf",
    "standalone",
    "nProcPerNode",
    "maxRestarts",
    "metrics",
];
/// Each policy, with whether a failure is retried under it.
const RESTART_POLICIES: [(&str, bool); 4] =
    [("OnFailure", true), ("Always", true), ("ExitCode", true), ("Never", false)];

struct Role<'a> {
    name: &'static str,
    field: Field<'a>,
    replicas: u32,
}

pub fn translate(job: Field) -> Node {
    job.only(&["apiVersion", "kind", "metadata", "spec", "status"]);
    let spec = job.get("spec").only(&[
        "runPolicy",
        "elasticPolicy",
        "pytorchReplicaSpecs",
        "nprocPerNode",
    ]);
    let run = spec.get("runPolicy").only(&RUN_POLICY);
    let scheduling = run.get("schedulingPolicy").only(&SCHEDULING_POLICY);
    let elastic = spec.get("elasticPolicy").only(&ELASTIC_POLICY);
    report_unsupported(run, elastic);

    let listed = spec.get("pytorchReplicaSpecs");
    let roles = roles(listed.required_filled("give the job a `Master`, `Worker`s or both"));
    let variables = variables(spec, &roles);
    let tasks = roles.iter().map(|role| task(role, &variables));
    let restarts =
        |role: &Role| role.field.get("restartPolicy").choice("policy", &RESTART_POLICIES);
    let never = roles.iter().filter(|role| restarts(role) == Some(false)).count() > 0;
    let budget = elastic.get("maxRestarts").or(run.get("backoffLimit")).given().map(Field::to_node);
    let recovery = match job.get("metadata").get("annotations").get("remuster.dev/recovery").given()
    {
        Some(_) => None,
        None => Some(Node::map([]).with("maxRestarts", budget.or(never.then(|| Node::text(0))))),
    };
    let timeout = scheduling.get("scheduleTimeoutSeconds").positive();
    let spec = Node::map([
        ("tasks", Node::list(tasks).at(listed.to_node())),
        ("plugins", plugins(&roles)),
        ("minAvailable", elastic.get("minReplicas").or(scheduling.get("minAvailable")).to_node()),
        ("queue", scheduling.get("queue").to_node()),
        ("priorityClassName", scheduling.get("priorityClass").to_node()),
        ("ttlSecondsAfterFinished", run.get("ttlSecondsAfterFinished").to_node()),
    ])
    .with("recovery", recovery)
    .with(
        "gang",
        timeout.map(|seconds| Node::map([("timeout", Node::text(format!("{seconds}s")))])),
    )
    .at(spec.to_node());
    job.to_node()
        .with("apiVersion", Some(Node::text(REMUSTER)))
        .with("kind", Some(Node::text("Job")))
        .with("spec", Some(spec))
}

fn report_unsupported(run: Field, elastic: Field) {
    if run.get("suspend").flag() == Some(true) {
        let hint = "remove it, and use `remuster suspend` or a queue to hold the job back";
        run.get("suspend").error("a job cannot be submitted as suspended", hint);
    }
    let unsupported = [
        (
            run.get("activeDeadlineSeconds"),
            "remuster sets a job no deadline",
            "end it with `remuster cancel`",
        ),
        (elastic.get("metrics"), "remuster scales no job by metrics", "use `remuster scale`"),
    ];
    for (field, cause, hint) in unsupported.into_iter().filter(|(field, ..)| !field.is_empty()) {
        field.warn(format!("{cause}, so this has no effect"), hint);
    }
}

/// The job's roles in the order of their ranks. Kubeflow reads their names in any letter case.
fn roles(listed: Field<'_>) -> Vec<Role<'_>> {
    let mut roles = Vec::new();
    for (key, field) in listed.entries() {
        field.only(&["replicas", "template", "restartPolicy"]);
        field.get("template").required("describe the role's pods under `template.spec`");
        let replicas = field.get("replicas").within(0..=REPLICAS_MAX).unwrap_or(1);
        match ["master", "worker"].into_iter().find(|name| key.eq_ignore_ascii_case(name)) {
            Some(name) => roles.push(Role { name, field, replicas }),
            None => field.unknown("role", key, ["Master", "Worker"].into_iter()),
        }
    }
    roles.sort_by_key(|role| role.name);
    roles
}

fn pod<'a>(role: &Role<'a>) -> Field<'a> {
    role.field.get("template").get("spec")
}

/// A pod's containers, with the one that trains first.
fn containers<'a>(role: &Role<'a>) -> Vec<Field<'a>> {
    let mut all: Vec<Field<'a>> = pod(role).get("containers").items().collect();
    all.sort_by_key(|container| container.get("name").peek() != Some(CONTAINER));
    all
}

/// Volcano's plugins give pods the addresses and ranks that Kubeflow does.
fn plugins(roles: &[Role]) -> Node {
    let first = roles.first();
    let ports = first.and_then(|role| containers(role).first().map(|main| main.get("ports")));
    let port = ports
        .into_iter()
        .flat_map(Field::items)
        .find(|port| port.get("name").peek() == Some(PORT_NAME));
    let port = port.and_then(|port| port.get("containerPort").within(1..=u16::MAX));
    let (master, worker) = match first {
        Some(Role { name: "worker", .. }) => ("worker", "none"),
        _ => ("master", "worker"),
    };
    let pytorch = [
        format!("--master={master}"),
        format!("--worker={worker}"),
        format!("--port={}", port.unwrap_or(PORT_DEFAULT)),
        "--wait-master-enabled".into(),
    ];
    let svc =
        ["--publish-not-ready-addresses", "--disable-network-policy", "--inject-hosts-env=false"];
    Node::map([
        ("pytorch", Node::list(pytorch.map(Node::text))),
        ("svc", Node::list(svc.map(Node::text))),
    ])
}

/// The variables from which a torchrun takes the flags that its command leaves out.
fn variables(spec: Field, roles: &[Role]) -> Vec<(&'static str, String)> {
    let elastic = spec.get("elasticPolicy");
    let replicas: u32 = roles.iter().map(|role| role.replicas).sum();
    let is_count = |text: &str| text.parse().is_ok_and(|count: u32| count > 0);
    let processes = elastic.get("nProcPerNode").or(spec.get("nprocPerNode")).parse(
        "a count of ranks",
        |text| match is_count(text) || ["auto", "cpu", "gpu", "xpu"].contains(&text) {
            true => Ok(text.to_owned()),
            false => Err("write a number, or auto, cpu or gpu".to_owned()),
        },
    );
    let processes = processes.as_deref().unwrap_or("auto");
    let mut variables =
        vec![("PYTHONUNBUFFERED", "1".into()), ("PET_NPROC_PER_NODE", processes.into())];
    if elastic.is_given() {
        let min = elastic.get("minReplicas").positive().unwrap_or(replicas);
        let max = elastic.get("maxReplicas").positive().unwrap_or(replicas);
        variables.extend([
            ("PET_NNODES", format!("{min}:{max}")),
            ("PET_RDZV_BACKEND", "c10d".into()),
            ("PET_RDZV_ENDPOINT", "$(MASTER_ADDR):$(MASTER_PORT)".into()),
        ]);
    } else {
        variables.extend([
            ("PET_NNODES", replicas.to_string()),
            ("PET_NODE_RANK", "$(RANK)".into()),
            ("PET_MASTER_ADDR", "$(MASTER_ADDR)".into()),
            ("PET_MASTER_PORT", "$(MASTER_PORT)".into()),
        ]);
    }
    variables
}

fn task(role: &Role, variables: &[(&str, String)]) -> Node {
    let variable = |(name, text): &(&str, String)| {
        Node::map([("name", Node::text(name)), ("value", Node::text(text))])
    };
    let with_variables = |container: Field| {
        let env =
            variables.iter().map(variable).chain(container.get("env").items().map(Field::to_node));
        container.to_node().with("env", Some(Node::list(env)))
    };
    let mut containers = containers(role).into_iter().map(with_variables);
    let main = Node::list(containers.next()).at(pod(role).get("containers").to_node());
    let sidecars = containers.map(|other| other.with("restartPolicy", Some(Node::text("Always"))));
    let inits: Vec<Node> =
        pod(role).get("initContainers").items().map(Field::to_node).chain(sidecars).collect();
    let spec = pod(role)
        .to_node()
        .with("containers", Some(main))
        .with("initContainers", (!inits.is_empty()).then(|| Node::list(inits)))
        .with("restartPolicy", None);
    Node::map([
        ("name", Node::text(role.name)),
        ("replicas", Node::text(role.replicas)),
        ("template", role.field.get("template").to_node().with("spec", Some(spec))),
    ])
    .at(role.field.to_node())
}
