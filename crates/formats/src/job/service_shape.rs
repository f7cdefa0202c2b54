//! The keys of a ModelService.

use super::shape::Kind::{Choice, Duration, Either, Flag, Foreign, From, Object, Scalar, Text};
use super::shape::{KEPT, Key, Kind, METADATA, SPEC, TASK, key, like, needed};

pub const SERVICE: &[Key] = &[
    needed("apiVersion", Choice(|| vec![super::REMUSTER]), "The version of this format."),
    needed("kind", Choice(|| vec![super::MODEL_SERVICE]), "The kind of object."),
    needed("metadata", Object(METADATA), "The service's name, labels and annotations."),
    needed("spec", Object(SERVICE_SPEC), "What to serve."),
    key("status", Foreign, KEPT),
];

pub const SERVICE_SPEC: &[Key] = &[
    key("listen", Scalar, "HOST:PORT, or a port. Default: 127.0.0.1:8080."),
    needed("stages", Kind::List(&Object(STAGE)), "Each request passes them in this order."),
    key(
        "replicas",
        From(1),
        "Instances of every stage, in place of its own. `kubectl scale` sets this.",
    ),
    key("requests", Object(REQUESTS), "Bounds on requests, and whether they are replayed."),
    key("recovery", Object(RECOVERY), "How faults are found, and what they lead to."),
    key("head", Either(&[Text, Object(HEAD)]), "A node that the service cannot do without."),
    key("routers", From(1), "On Kubernetes, the pods that route. Default: 2."),
    like(SPEC, "volumes"),
    like(SPEC, "queue"),
    like(SPEC, "priority"),
    like(SPEC, "priorityClassName"),
    like(SPEC, "preemptable"),
    like(SPEC, "preemptionPolicy"),
    like(SPEC, "topology"),
    like(SPEC, "ttlSecondsAfterFinished"),
];

pub const STAGE: &[Key] = &[
    needed("name", Text, "A DNS label."),
    key("replicas", From(1), "Instances. Default: 1."),
    key("processes", From(1), "In each instance. The one of rank 0 listens. Default: 1."),
    key("probe", Text, "A path that answers while an instance can take requests."),
    key(
        "protocol",
        Choice(|| vec!["http", "openai"]),
        "With openai, a stream outlives its instance. Default: http.",
    ),
    key("path", Text, "The path to send requests to. Default: the client's."),
    key("concurrency", From(1), "The most requests that an instance gets at once."),
    key("port", From(1), "On Kubernetes, the value of PORT. Default: 8000."),
    like(TASK, "command"),
    like(TASK, "args"),
    like(TASK, "image"),
    like(TASK, "env"),
    like(TASK, "resources"),
    like(TASK, "workingDir"),
    like(TASK, "nodeSelector"),
    like(TASK, "template"),
];

pub const REQUESTS: &[Key] = &[
    key("deadline", Duration, "For a reply to begin, and for each further part. Default: 30m."),
    key("wait", Duration, "The longest wait for an instance. Default: 30s."),
    key("maxBody", Scalar, "Of a request, and of a reply between stages. Default: 16Mi."),
    key("maxQueue", From(0), "The requests that may wait for one stage. Default: 1024."),
    key("replay", Flag, "Send a request again if its instance fails. Default: true."),
    key(
        "idempotent",
        Flag,
        "Even a POST may be sent again while its instance lives. Default: false.",
    ),
];

pub const RECOVERY: &[Key] = &[
    key("degrade", Flag, "Answer while instances are missing. Default: true."),
    key("hangTimeout", Duration, "This much silence is a freeze. Default: half the deadline."),
    key(
        "unhealthyTimeout",
        Duration,
        "Failing for this long, an instance is replaced. Default: 30s.",
    ),
    key("lease", Duration, "A node that is silent for this long is lost. Default: 5s."),
    key("timeout", Duration, "Unable to answer for this long, it has failed. Default: 10m."),
    key("startupTimeout", Duration, "For an instance to become ready. Default: 30m."),
];

pub const HEAD: &[Key] = &[
    needed("node", Text, "While it is out of use, the service has failed."),
    key("device", Scalar, "While this one of its devices is, the service does not run degraded."),
];
