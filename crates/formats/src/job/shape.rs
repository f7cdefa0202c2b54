//! The keys of a job file. The reader refuses any other, and the schema is made from the same.

use super::Dialect;
use crate::yaml::Field;

#[derive(Clone, Copy)]
pub enum Kind {
    Text,
    Flag,
    /// A whole number that is at least this large.
    From(i32),
    Duration,
    Choice(fn() -> Vec<&'static str>),
    List(&'static Kind),
    /// A mapping with any keys.
    Map(&'static Kind),
    Object(&'static [Key]),
    Either(&'static [Kind]),
    /// Text, a number or a flag.
    Scalar,
    /// A mapping that Kubernetes defines.
    Foreign,
}

#[derive(Clone, Copy)]
pub struct Key {
    pub name: &'static str,
    pub kind: Kind,
    pub about: &'static str,
    pub required: bool,
    /// Only a remuster Job has this key, and a Volcano Job does not.
    pub own: bool,
}

/// Refuses anything but a mapping of these keys.
pub fn check<'a>(field: Field<'a>, keys: &[Key], dialect: Dialect) -> Field<'a> {
    let allowed = |key: &&Key| !key.own || dialect == Dialect::Remuster;
    for (name, child) in field.entries() {
        match keys.iter().find(|key| key.name == name) {
            Some(key) if allowed(&key) => {}
            Some(_) => child.error(
                format!("a Volcano Job has no field `{name}` here"),
                format!("remove it, or write `apiVersion: {}`", super::REMUSTER),
            ),
            None => child.unknown("field", name, keys.iter().filter(allowed).map(|key| key.name)),
        }
    }
    field
}

/// Like `check`, for a mapping that is the same in both kinds of job.
pub fn only<'a>(field: Field<'a>, keys: &[Key]) -> Field<'a> {
    check(field, keys, Dialect::Remuster)
}

pub const fn key(name: &'static str, kind: Kind, about: &'static str) -> Key {
    Key { name, kind, about, required: false, own: false }
}

pub const fn needed(name: &'static str, kind: Kind, about: &'static str) -> Key {
    Key { required: true, ..key(name, kind, about) }
}

const fn own(name: &'static str, kind: Kind, about: &'static str) -> Key {
    Key { own: true, ..key(name, kind, about) }
}

/// The key of this name among `keys`, which must be there.
pub const fn like(keys: &[Key], name: &str) -> Key {
    let mut position = 0;
    while !keys[position].name.eq_ignore_ascii_case(name) {
        position += 1;
    }
    keys[position]
}

macro_rules! choice {
    ($table:expr) => {
        Choice(|| $table.iter().map(|&(name, _)| name).collect())
    };
}

use Kind::{Choice, Duration, Either, Flag, Foreign, From, List, Map, Object, Scalar, Text};

const INTEGER: Kind = From(i32::MIN);
const LABELS: Kind = Map(&Scalar);
const TEXTS: Kind = Either(&[List(&Text), Text]);
const EVENT: Kind = choice!(super::policies::EVENTS);
const STRATEGY: Kind = choice!(super::recovery::strategy_names());
const MODE: Kind = choice!(super::scheduling::MODES);
const POLICIES: Kind = List(&Object(POLICY));
pub const KEPT: &str = "Written by Kubernetes, and not read.";

pub const JOB: &[Key] = &[
    needed("apiVersion", Choice(|| vec![super::REMUSTER]), "The version of this format."),
    needed("kind", Choice(|| vec!["Job"]), "The kind of object."),
    needed("metadata", Object(METADATA), "The job's name, labels and annotations."),
    needed("spec", Object(SPEC), "What to run."),
    key("status", Foreign, KEPT),
];

pub const METADATA: &[Key] = &[
    key("name", Text, "Lower-case letters, digits, - and dots."),
    key("generateName", Text, "A prefix for a new name, if there is no name."),
    key("namespace", Text, "Default: default."),
    key("labels", LABELS, "Some choose the queue."),
    key("annotations", LABELS, "Some affect scheduling and recovery."),
    key("uid", Text, KEPT),
    key("resourceVersion", Scalar, KEPT),
    key("generation", Scalar, KEPT),
    key("creationTimestamp", Text, KEPT),
    key("deletionTimestamp", Text, KEPT),
    key("deletionGracePeriodSeconds", Scalar, KEPT),
    key("selfLink", Text, KEPT),
    key("finalizers", List(&Text), KEPT),
    key("ownerReferences", List(&Foreign), KEPT),
    key("managedFields", List(&Foreign), KEPT),
];

pub const SPEC: &[Key] = &[
    key("tasks", List(&Object(TASK)), "The job's roles. With `batch`, at most one."),
    key("minAvailable", From(0), "The pods that must run together. Default: the tasks' sum."),
    key("minSuccess", From(1), "The job completes once this many pods have succeeded."),
    key("maxRetry", From(0), "The most runs, the first included."),
    key("ttlSecondsAfterFinished", From(0), "How long an ended job is kept. Default: for ever."),
    key("policies", POLICIES, "What to do on an event or an exit code."),
    key("plugins", Object(PLUGINS), "Volcano's plugins, each with its flags."),
    key("volumes", List(&Object(VOLUME)), "Claims to mount in every pod."),
    key("queue", Text, "The queue to ask for."),
    key("schedulerName", Text, "Accepted, and not read."),
    key("priorityClassName", Text, "A PriorityClass of this file or of the server."),
    key("runningEstimate", Duration, "How long the job is expected to run."),
    key("networkTopology", Object(NETWORK_TOPOLOGY), "Volcano's form of `topology`."),
    own("recovery", Either(&[Flag, Object(RECOVERY)]), "How the gang is recovered, if at all."),
    own("batch", Object(BATCH), "Commands to run in the slots of the job's pods."),
    own("priority", INTEGER, "Higher goes first. Default: 0."),
    own("gang", Object(GANG), "How long the job may keep capacity without running."),
    own("preemptable", Flag, "If false, it is the last to be preempted. Default: true."),
    own("preemptionPolicy", choice!(crate::objects::PREEMPTION_POLICIES), "Whether it preempts."),
    own("topology", Object(TOPOLOGY), "Asks for nodes that share the value of a label."),
];

pub const TASK: &[Key] = &[
    key("name", Text, "A DNS label. Default: `default` and the task's position."),
    key("replicas", From(0), "Pods. Default: 1."),
    key("minAvailable", From(0), "The pods of this task that it needs. Default: all."),
    key("maxRetry", From(-1), "Restarts of one pod at which the task fails; -1 is never."),
    key("policies", POLICIES, "Tried before the job's."),
    key("dependsOn", Object(DEPENDS_ON), "Tasks that start first."),
    key("topologyPolicy", choice!(super::tasks::NUMA_POLICIES), "NUMA alignment."),
    key("partitionPolicy", Object(PARTITION_POLICY), "Splits the replicas into equal runs."),
    key("template", Foreign, "A Kubernetes pod template, in place of the short form."),
    own("processes", From(1), "Ranks in each replica. Default: 1."),
    own("priority", INTEGER, "Tasks of a higher one get capacity first."),
    own("command", Either(&[List(&Scalar), Text]), "A program and arguments, or text for sh -c."),
    own("args", List(&Scalar), "Further arguments."),
    own("image", Text, "The container image."),
    own("env", Either(&[LABELS, List(&Foreign)]), "Variables, as a mapping or a Kubernetes list."),
    own("resources", Map(&Either(&[Scalar, LABELS])), "Amounts, or `requests` and `limits`."),
    own("workingDir", Text, "Where the command starts."),
    own("nodeSelector", LABELS, "Labels that the node must have."),
];

pub const BATCH: &[Key] = &[
    needed("tasks", List(&Object(BATCH_TASK)), "What to run."),
    key("slots", Scalar, "Tasks at once in each pod: a number, cpu or gpu. Default: cpu."),
    key("keepGoing", Flag, "Run the rest of its level after a task has failed. Default: false."),
    key("temporary", TEXTS, "Regular expressions for output that makes a failure temporary."),
];

pub const BATCH_TASK: &[Key] = &[
    needed(
        "command",
        Either(&[List(&Scalar), Text]),
        "A program and arguments, or text for sh -c.",
    ),
    key("count", From(0), "How many tasks run it, each with its REMUSTER_TASK_INDEX. Default: 1."),
    key("level", From(0), "It starts when all of lower levels have succeeded. Default: 0."),
];

pub const POLICY: &[Key] = &[
    key("event", EVENT, "The event that triggers it."),
    key("events", Either(&[List(&EVENT), EVENT]), "Several such events."),
    key("exitCode", INTEGER, "The exit code that triggers it, in place of an event. Not 0."),
    needed("action", choice!(super::policies::ACTIONS), "What to do."),
    key("timeout", Duration, "Delays the action."),
];

pub const PLUGINS: &[Key] = &[
    key("env", TEXTS, "Sets VC_TASK_INDEX and VK_TASK_INDEX."),
    key("svc", TEXTS, "Sets each task's hosts."),
    key("ssh", TEXTS, "Shares a key between the pods."),
    key("pytorch", TEXTS, "Sets MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK."),
    key("mpi", TEXTS, "Sets MPI_HOST."),
    key("tensorflow", TEXTS, "Sets TF_CONFIG."),
    key("ray", TEXTS, "Starts a Ray cluster."),
    key("hcclrank", TEXTS, "Gives pods their HCCL ranks."),
];

pub const VOLUME: &[Key] = &[
    needed("mountPath", Text, "Where it is mounted."),
    key("volumeClaimName", Text, "An existing claim."),
    key("volumeClaim", Foreign, "A claim to create, in place of an existing one."),
];

pub const NETWORK_TOPOLOGY: &[Key] = &[
    key("mode", MODE, "Default: hard."),
    key("highestTierAllowed", From(0), "N stands for the node label tier-N."),
    key("highestTierName", Text, "A node label, in place of a number."),
];

pub const TOPOLOGY: &[Key] =
    &[needed("label", Text, "A node label."), key("mode", MODE, "Default: hard.")];

pub const GANG: &[Key] = &[
    key("timeout", Duration, "Default: 15m."),
    key("style", choice!(super::scheduling::STYLES), "Hard fails at the timeout. Default: Soft."),
    key("startTimeout", Duration, "On Kubernetes, how long a pod may take to start. Default: 15m."),
];

pub const DEPENDS_ON: &[Key] = &[
    key("name", TEXTS, "Names of tasks."),
    key("iteration", choice!(super::tasks::ITERATIONS), "How many must be ready. Default: all."),
];

pub const PARTITION_POLICY: &[Key] = &[
    needed("totalPartitions", From(1), "How many there are."),
    needed("partitionSize", From(1), "Replicas in each."),
    key("minPartitions", From(0), "How many the task needs. Default: all."),
    key("networkTopology", Object(NETWORK_TOPOLOGY), "Applies to each partition."),
];

pub const RECOVERY: &[Key] = &[
    key("spares", From(0), "Further replicas of the last task, which park. Default: 0."),
    key("maxRestarts", From(0), "An exact budget. Default: 3, refilled by progress."),
    key("restartArgs", TEXTS, "Added to the command's arguments in every attempt but the first."),
    key(
        "snapshots",
        Scalar,
        "How often state is kept in memory: auto, off, or every N steps. Default: auto.",
    ),
    key("refillAfter", Duration, "Progress for this long refills that default. Default: 10m."),
    key("hangTimeout", Scalar, "No progress for this long is a hang; or off. Default: learned."),
    key("startupTimeout", Duration, "No first progress for this long is a hang."),
    key("testNodes", Flag, "Test the nodes in pairs before the first start. Default: false."),
    key("timeout", Duration, "The deadline of each step of a strategy. Default: 5m."),
    key("strategies", Either(&[List(&STRATEGY), STRATEGY]), "Those allowed. Default: all."),
    key("onSick", choice!(super::recovery::ON_SICK), "What to do about a sick or slow node."),
    key(
        "lease",
        Duration,
        "A pod that is silent for this long is lost. Default: 15s, or 10s on Kubernetes.",
    ),
    key("warm", Flag, "Restart from a fork server. Default: true."),
    key("probes", TEXTS, "Shell commands that must succeed on a node."),
    key("signatures", List(&Object(SIGNATURE)), "Rows to add to the signature table."),
];

const SIGNATURE: &[Key] = &[
    key("text", Text, "Text that a line of the failure holds."),
    key("regex", Text, "A regular expression, in place of text."),
    needed("class", choice!(crate::signatures::CLASSES), "Whose fault it is."),
    key("hint", Text, "Advice to show."),
];
