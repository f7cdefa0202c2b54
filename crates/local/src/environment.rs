//! The variables that a container gets on top of the server's own environment.

use remuster_core::model::manifest::{Container, Value};
use remuster_core::model::pod::PodOrder;
use remuster_core::model::submission::Submission;
use remuster_core::pods::plugins::Plugins;

pub type Variables = Vec<(String, String)>;

/// One variable cannot hold more than this, and references could otherwise expand without bound.
const EXPANDED_BYTES_MAX: usize = 128 << 10;

/// A container's variables. Of two with the same name, the later wins.
pub fn variables(
    job: &Submission,
    order: &PodOrder,
    container: &Container,
    plugins: &Plugins<'_>,
) -> Variables {
    let manifest = &job.manifest;
    let own = [
        ("REMUSTER_JOB", manifest.name.clone()),
        ("REMUSTER_TASK", manifest.tasks[order.replica_id.task as usize].name.clone()),
        ("REMUSTER_REPLICA", order.replica_id.index.to_string()),
        ("REMUSTER_NODE", order.placement.node.clone()),
        ("REMUSTER_POD", manifest.pod_name(order.replica_id)),
    ];
    let mut variables: Variables =
        own.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    variables.extend(plugins.variables(order.replica_id));
    for (name, value) in &container.env {
        let value = match value {
            Value::Text(text) => expand(text, &variables),
            Value::Field(path) => field(job, order, path).unwrap_or_default(),
        };
        variables.push((name.clone(), value));
    }
    variables
}

fn field(job: &Submission, order: &PodOrder, path: &str) -> Option<String> {
    let manifest = &job.manifest;
    let key = |group| path.strip_prefix(group)?.strip_suffix("']");
    if let Some(key) = key("metadata.annotations['").or(key("metadata.labels['")) {
        return Some(match key.strip_prefix("volcano.sh/")? {
            "job-name" => manifest.name.clone(),
            "job-namespace" => manifest.namespace.clone(),
            "task-spec" => manifest.tasks[order.replica_id.task as usize].name.clone(),
            "task-index" => order.replica_id.index.to_string(),
            "queue-name" => job.queue.rsplit('.').next()?.to_owned(),
            "job-version" | "job-retry-count" => order.attempt.to_string(),
            "partition-id" => {
                let partitions =
                    manifest.tasks[order.replica_id.task as usize].partitions.as_ref()?;
                order.replica_id.index.checked_div(partitions.size)?.to_string()
            }
            _ => return None,
        });
    }
    Some(match path {
        "metadata.name" => manifest.pod_name(order.replica_id),
        "metadata.namespace" => manifest.namespace.clone(),
        "metadata.uid" => format!("{}-{}", job.uid, order.serial),
        "spec.nodeName" => order.placement.node.clone(),
        "spec.serviceAccountName" => "default".into(),
        _ => path.starts_with("status.").then(|| "127.0.0.1".into())?,
    })
}

/// Expands `$(NAME)` as Kubernetes does. `$$` before a name is one `$`, but alone it stays the pid.
pub fn expand(text: &str, variables: &Variables) -> String {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|inner| inner.split_once(')'));
        let known =
            reference.filter(|_| expanded.len() < EXPANDED_BYTES_MAX).and_then(|(name, after)| {
                Some((&*variables.iter().rfind(|(own, _)| own == name)?.1, after))
            });
        let (value, after) = known.unwrap_or(match after.strip_prefix('$') {
            Some(after) if after.starts_with(|c: char| c.is_alphabetic() || "({_".contains(c)) => {
                ("$", after)
            }
            Some(after) => ("$$", after),
            None => ("$", after),
        });
        expanded.extend([before, value]);
        rest = after;
    }
    expanded + rest
}

#[test]
fn only_known_references_are_expanded() {
    let variables =
        [("A", "old"), ("A", "$(B)"), ("B", "b")].map(|(k, v)| (k.into(), v.into())).into();
    let cases = [
        ("$(A)/$(B)", "$(B)/b"),
        ("$$(A) $$A $${A}", "$(A) $A ${A}"),
        ("kill -9 $$; echo $$", "kill -9 $$; echo $$"),
        ("$(hostname) $A $(A $", "$(hostname) $A $(A $"),
        ("$(( $(B) + 1 ))", "$(( b + 1 ))"),
    ];
    for (text, expanded) in cases {
        assert_eq!(expand(text, &variables), expanded);
    }
}
