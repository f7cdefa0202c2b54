//! What a job asks of the scheduler, in fields or in YuniKorn's and Volcano's annotations.

use std::time::Duration;

use remuster_core::model::manifest::{Scheduling, Topology};

use super::spec::Context;
use super::{Target, shape};
use crate::objects::{self, ALLOW_PREEMPTION};
use crate::wording::quoted;
use crate::yaml::{Field, whole};

/// In `MODES` and `STYLES`, each name comes with whether it is hard.
pub const MODES: [(&str, bool); 2] = [("hard", true), ("soft", false)];
pub const STYLES: [(&str, bool); 2] = [("Hard", true), ("Soft", false)];

const LABELS: &str = "labels";
const ANNOTATIONS: &str = "annotations";

/// The places that may name the queue, in order of precedence.
const QUEUE: [(&str, &str); 4] = [
    (LABELS, "yunikorn.apache.org/queue"),
    (ANNOTATIONS, "yunikorn.apache.org/queue"),
    (LABELS, "queue"),
    (ANNOTATIONS, "scheduling.volcano.sh/queue-name"),
];
const PREEMPTABLE: [(&str, &str); 3] = [
    (ANNOTATIONS, ALLOW_PREEMPTION),
    (ANNOTATIONS, "volcano.sh/preemptable"),
    (LABELS, "volcano.sh/preemptable"),
];
const GANG: [(&str, &str); 1] = [(ANNOTATIONS, "yunikorn.apache.org/schedulingPolicyParameters")];

/// The metadata of the job, and then of each of its templates.
pub struct Metadata<'a>(Vec<Field<'a>>);

impl<'a> Metadata<'a> {
    pub fn of(job: &Context<'a>) -> Metadata<'a> {
        let templates = job.tasks.iter().filter_map(|task| task.get("template").find("metadata"));
        Metadata([job.metadata].into_iter().chain(templates).collect())
    }

    /// The first of these keys that is set, from each of the metadata that has one.
    fn all(&self, keys: &[(&str, &str)]) -> Vec<Field<'a>> {
        let first = |metadata: &Field<'a>| {
            let found = keys.iter().filter_map(|(group, key)| metadata.find(group)?.find(key));
            found.into_iter().find(|field| !field.is_empty())
        };
        self.0.iter().filter_map(first).collect()
    }

    pub fn min_member(&self) -> Field<'a> {
        self.0[0].get(ANNOTATIONS).get("scheduling.volcano.sh/group-min-member")
    }
}

pub fn read<'a>(job: &mut Context<'a>, all_metadata: &Metadata<'a>) -> Scheduling {
    let (spec, mut scheduling) = (job.spec, Scheduling::default());
    scheduling.queue = queue(spec.get("queue"), all_metadata);
    scheduling.running_estimate = spec.get("runningEstimate").duration();

    let (priority, class) = (job.own(spec, "priority"), spec.get("priorityClassName"));
    if let Some(name) = class.filled() {
        priority.excludes(class, "priorityClassName");
        match job.classes.get(name) {
            Some(class) => {
                scheduling.priority = class.value;
                scheduling.may_preempt = class.may_preempt;
                scheduling.preemptable = class.preemptable;
            }
            None => scheduling.priority_class = Some(name.to_owned()),
        }
    }
    scheduling.priority = priority.integer().unwrap_or(scheduling.priority);

    // A gang is preempted whole, so one pod that opts out speaks for all.
    let marked = all_metadata.all(&PREEMPTABLE).into_iter().filter_map(Field::flag).min();
    let pods = || job.tasks.iter().map(|task| task.get("template").get("spec"));
    let pod_classes =
        || pods().filter_map(|pod| job.classes.get(pod.get("priorityClassName").peek()?));
    scheduling.preemptable = (job.own(spec, "preemptable").flag().or(marked))
        .unwrap_or(scheduling.preemptable && pod_classes().all(|class| class.preemptable));
    let own_policy =
        job.own(spec, "preemptionPolicy").choice("policy", &objects::PREEMPTION_POLICIES);
    scheduling.may_preempt = (own_policy.or(pods().filter_map(objects::may_preempt).min()))
        .unwrap_or(scheduling.may_preempt && pod_classes().all(|class| class.may_preempt));

    // This goes backwards, so that the job's own annotation overrides its templates'.
    for field in all_metadata.all(&GANG).into_iter().rev() {
        gang_parameters(field, &mut scheduling);
    }
    let gang = shape::only(job.own(spec, "gang"), shape::GANG);
    scheduling.hard = gang.get("style").choice("style", &STYLES).unwrap_or(scheduling.hard);
    scheduling.reservation_timeout =
        gang.get("timeout").positive_duration().unwrap_or(scheduling.reservation_timeout);
    let start = job.metadata.get(ANNOTATIONS).get("remuster.dev/start-timeout");
    scheduling.start_timeout = gang.get("startTimeout").or(start).positive_duration();
    if let Some(groups) =
        all_metadata.all(&[(ANNOTATIONS, "yunikorn.apache.org/task-groups")]).first()
    {
        groups.warn("task groups are not read", "the gang is the job's `minAvailable` pods");
    }

    let (own, network) = (job.own(spec, "topology"), spec.get("networkTopology"));
    own.excludes(network, "networkTopology");
    scheduling.topology = topology(own).or(network_topology(network));
    scheduling
}

fn queue(field: Field, all_metadata: &Metadata) -> Option<String> {
    if field.peek() == Some("root") {
        field.error("a job cannot run in `root`", "name a queue that has no queues below it");
    }
    let fields = [field].into_iter().chain(all_metadata.all(&QUEUE));
    let mut named = fields.filter_map(|field| Some((field.filled()?.trim(), field)));
    let (queue, chosen) = named.next()?;
    if queue.is_empty() || queue.contains(|c: char| c.is_control() || c.is_whitespace()) {
        chosen.error(
            format!("{} is not a queue's name", quoted(queue)),
            "write one such as root.team",
        );
    }
    if let Some((other, field)) = named.find(|(other, _)| !other.eq_ignore_ascii_case(queue)) {
        let cause = format!("the job asks for the queue {}, not {}", quoted(queue), quoted(other));
        field.warn(cause, "a job is in one queue, so name only that");
    }
    Some(queue.to_owned())
}

fn gang_parameters(field: Field, scheduling: &mut Scheduling) {
    const NAMES: [&str; 2] = ["placeholderTimeoutInSeconds", "gangSchedulingStyle"];
    for term in field.peek().unwrap_or("").split_whitespace() {
        let (name, value) = term.split_once('=').unwrap_or((term, ""));
        if name == NAMES[0] {
            match whole(value, 0..=u32::MAX) {
                // YuniKorn takes 0 for its default.
                Ok(0) => {}
                Ok(seconds) => scheduling.reservation_timeout = Duration::from_secs(seconds.into()),
                Err(hint) => field.error(format!("{} is not valid", quoted(term)), hint),
            }
        } else if name != NAMES[1] {
            field.unknown("parameter", name, NAMES.into_iter());
        } else if let Some(&(_, hard)) = STYLES.iter().find(|(style, _)| *style == value) {
            scheduling.hard = hard;
        } else {
            field.unknown("style", value, STYLES.iter().map(|&(style, _)| style));
        }
    }
}

fn is_hard(topology: Field) -> bool {
    topology.get("mode").choice("mode", &MODES).unwrap_or(true)
}

fn topology(field: Field) -> Option<Topology> {
    let hard = is_hard(shape::only(field.given()?, shape::TOPOLOGY));
    let label = field.get("label").required_filled("name a label of the nodes, such as `rack`");
    Some(Topology { label: label.filled()?.to_owned(), hard })
}

pub fn network_topology(field: Field) -> Option<Topology> {
    let hard = is_hard(shape::only(field.given()?, shape::NETWORK_TOPOLOGY));
    let (tier, name) = (field.get("highestTierAllowed"), field.get("highestTierName"));
    if !name.is_empty() {
        tier.excludes(name, "highestTierName");
    } else if !tier.is_given() {
        field
            .warn("with no tier it has no effect", "add `highestTierName` or `highestTierAllowed`");
    }
    let numbered = tier.count().map(|tier| format!("tier-{tier}"));
    Some(Topology { label: name.filled().map(str::to_owned).or(numbered)?, hard })
}

pub fn task_priority<'a>(job: &Context<'a>, task: Field<'a>) -> i32 {
    let template = task.get("template");
    let (pod, annotations) = (template.get("spec"), template.get("metadata").get(ANNOTATIONS));
    let number = job
        .own(task, "priority")
        .or(annotations.get("volcano.sh/task-priority"))
        .or(pod.get("priority"));
    let (class, job_class) =
        (pod.get("priorityClassName"), job.spec.get("priorityClassName").peek());
    let name = class.filled().or(job_class);
    let value = name.and_then(|name| job.classes.get(name)).map(|class| class.value);
    number.integer().or(value).unwrap_or_else(|| {
        if let Some(name) = name.filter(|_| name != job_class && job.notes.target == Target::Local)
        {
            let cause =
                format!("this file has no PriorityClass {}, so the task's is 0", quoted(name));
            class.warn(cause, "add the class to the file, or annotate `volcano.sh/task-priority`");
        }
        0
    })
}
