//! A task's pod, from a Kubernetes template or from the short form.

use std::collections::BTreeSet;
use std::time::Duration;

use remuster_core::model::manifest::{Pod, Restart};
use remuster_core::model::resources::Resources;

use super::notes::Notes;
use super::spec::Context;
use super::{Dialect, Target, container, names, resources, shape};
use crate::wording::{closest, quoted};
use crate::yaml::Field;

pub const GRACE_DEFAULT: Duration = Duration::from_secs(30);
const SHORT_FORM: [&str; 7] =
    ["command", "args", "image", "env", "resources", "workingDir", "nodeSelector"];
const RESTARTS: [(&str, Restart); 3] =
    [("Never", Restart::Never), ("OnFailure", Restart::OnFailure), ("Always", Restart::Always)];

/// The keys that Kubernetes has in one kind of mapping, separated by spaces.
pub struct Keys {
    pub honoured: &'static str,
    pub ignored: &'static str,
}

const POD: Keys = Keys {
    honoured: "containers initContainers restartPolicy nodeSelector terminationGracePeriodSeconds \
               activeDeadlineSeconds hostname subdomain priority priorityClassName \
               preemptionPolicy overhead schedulerName",
    ignored: "affinity automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks \
              ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers \
              hostnameOverride imagePullSecrets nodeName os readinessGates resourceClaims \
              resources runtimeClassName schedulingGates securityContext serviceAccount \
              serviceAccountName setHostnameAsFQDN shareProcessNamespace tolerations \
              schedulingGroup topologySpreadConstraints volumes workloadRef",
};

/// Volcano's own examples put these in a pod, and Kubernetes drops them. Each has its hint.
const STRAYS: [(&str, &str); 2] = [
    ("priorityClass", "did you mean `priorityClassName`?"),
    ("imagePullPolicy", "it belongs in a container"),
];

impl Keys {
    pub fn has(&self, key: &str) -> bool {
        self.all().any(|known| known == key)
    }

    fn all(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.honoured.split_ascii_whitespace().chain(self.ignored.split_ascii_whitespace())
    }

    /// Notes a valid key that is not honoured, and refuses a misspelt one. A later Kubernetes may know any other.
    pub fn sort<'a>(&self, key: &'a str, field: Field<'a>, notes: &mut Notes<'a>) {
        if self.honoured.split_ascii_whitespace().any(|known| known == key) {
            return;
        }
        if self.has(key) {
            notes.ignore(key, field);
        } else if closest(key, self.all()).is_some() {
            field.unknown("field", key, self.all());
        } else {
            let hint = "check its name; on Kubernetes it is passed on as it is";
            field.warn(format!("remuster does not know the field {}", quoted(key)), hint);
        }
    }

    pub fn check<'a>(&self, mapping: Field<'a>, notes: &mut Notes<'a>) -> Field<'a> {
        mapping.entries().for_each(|(key, field)| self.sort(key, field, notes));
        mapping
    }
}

pub fn read<'a>(job: &mut Context<'a>, task: Field<'a>) -> Pod {
    let template = task.get("template");
    let short = SHORT_FORM.map(|key| job.own(task, key));
    if template.is_given() {
        short.iter().for_each(|field| field.excludes(template, "template"));
        return from_template(template, &mut job.notes);
    }
    if job.dialect == Dialect::Volcano {
        template.required("describe the task's pods under `template.spec`");
        return Pod::default();
    }
    if task.get("image").is_empty() && !job.notes.has_batch {
        task.get("command").required_filled("give the task a `command`, or a pod `template`");
    }
    Pod {
        containers: vec![container::short(task, &mut job.notes)],
        resources: resources::flat_or_nested(task.get("resources"), &mut job.notes),
        node_selector: task.get("nodeSelector").labels(),
        grace: GRACE_DEFAULT,
        ..Pod::default()
    }
}

fn from_template<'a>(template: Field<'a>, notes: &mut Notes<'a>) -> Pod {
    let metadata =
        shape::only(template.only(&["metadata", "spec"]).get("metadata"), shape::METADATA);
    for group in ["labels", "annotations"] {
        for (_, value) in metadata.get(group).entries() {
            value.text();
        }
    }
    let spec = template.get("spec");
    for (key, field) in spec.entries() {
        let no_such = || format!("a pod has no field {}", quoted(key));
        match STRAYS.iter().find(|(stray, _)| *stray == key) {
            Some((_, hint)) => field.warn(no_such() + ", so it has no effect", hint),
            None if !POD.has(key) && container::KEYS.has(key) => {
                field.error(no_such(), "it belongs in a container");
            }
            None => POD.sort(key, field, notes),
        }
    }
    let mut pod = Pod {
        restart: spec.get("restartPolicy").choice("policy", &RESTARTS).unwrap_or_default(),
        node_selector: spec.get("nodeSelector").labels(),
        grace: spec.get("terminationGracePeriodSeconds").seconds().unwrap_or(GRACE_DEFAULT),
        deadline: (spec.get("activeDeadlineSeconds").positive())
            .map(|seconds| Duration::from_secs(seconds.into())),
        hostname: names::label(spec.get("hostname")),
        subdomain: names::label(spec.get("subdomain")),
        ..Pod::default()
    };
    containers(spec, metadata, &mut pod, notes);
    pod
}

/// Reads a pod's containers and totals their requests. Init containers run one at a time, beside only the
/// sidecars that started before them.
fn containers<'a>(spec: Field<'a>, metadata: Field<'a>, pod: &mut Pod, notes: &mut Notes<'a>) {
    let mut names = BTreeSet::new();
    let mut read = |field: Field<'a>, notes: &mut Notes<'a>| {
        for (key, child) in field.entries() {
            if !container::KEYS.has(key) && POD.has(key) {
                let cause = format!("a container has no field {}", quoted(key));
                child.error(cause, "it belongs in the pod, beside `containers`");
            } else {
                container::KEYS.sort(key, child, notes);
            }
        }
        let container = container::read(field, metadata, notes);
        if !container.name.is_empty() && !names.insert(container.name.clone()) {
            let cause = format!("there are two containers named {}", quoted(&container.name));
            field.get("name").error(cause, "rename one");
        }
        (container, resources::nested(field.get("resources"), notes))
    };
    let (mut lasting, mut peak) = (Resources::default(), Resources::default());
    for field in spec.get("initContainers").items() {
        let (container, mut needs) = read(field, notes);
        let restart = field.get("restartPolicy");
        if restart.peek() == Some("Always") {
            let cause = "the local backend has no sidecars, and would wait for this one to end";
            notes.cannot_run(Target::Local, restart, cause, "move it to `containers`");
            lasting.add(&needs);
        } else {
            needs.add(&lasting);
            peak.raise(&needs);
        }
        pod.init_containers.push(container);
    }
    let hint = "list at least one container under `template.spec.containers`";
    for field in spec.get("containers").required_filled(hint).items() {
        let (container, needs) = read(field, notes);
        lasting.add(&needs);
        pod.containers.push(container);
    }
    lasting.raise(&peak);
    lasting.add(&resources::flat(spec.get("overhead"), notes));
    pod.resources = lasting;
}

/// Whether each container of a task asks for one or more whole CPUs.
pub fn has_whole_cpus(task: Field) -> bool {
    match task.get("template").given() {
        Some(template) => {
            template.get("spec").get("containers").items().all(resources::has_whole_cpus)
        }
        None => resources::has_whole_cpus(task),
    }
}
