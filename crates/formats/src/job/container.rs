//! A container: its command, its variables and its readiness probe.

use std::time::Duration;

use remuster_core::model::manifest::{Check, Container, Probe, Value};

use super::notes::Notes;
use super::pod::Keys;
use super::{Target, names};
use crate::wording::quoted;
use crate::yaml::Field;

pub const KEYS: Keys = Keys {
    honoured: "name command args env workingDir resources readinessProbe",
    ignored: "image imagePullPolicy envFrom lifecycle livenessProbe ports resizePolicy \
              restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce \
              terminationMessagePath terminationMessagePolicy tty volumeDevices volumeMounts",
};
const VALUE_FROM: Keys = Keys {
    honoured: "fieldRef",
    ignored: "configMapKeyRef secretKeyRef resourceFieldRef fileKeyRef",
};
const PROBE: Keys = Keys {
    honoured: "exec tcpSocket httpGet initialDelaySeconds periodSeconds timeoutSeconds",
    ignored: "grpc successThreshold failureThreshold terminationGracePeriodSeconds",
};
const TCP: Keys = Keys { honoured: "port", ignored: "host" };
const HTTP: Keys = Keys { honoured: "port path scheme", ignored: "host httpHeaders" };

/// Apart from labels and annotations, these are all the pod fields that Kubernetes lets a variable take.
const FIELD_PATHS: [&str; 9] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];

/// `metadata` is that of the container's template.
pub fn read<'a>(field: Field<'a>, metadata: Field<'a>, notes: &mut Notes<'a>) -> Container {
    let name = field.get("name").required_filled("name the container");
    Container {
        name: names::label(name).unwrap_or_default(),
        command: command(field, notes),
        env: listed_variables(field.get("env"), metadata, notes),
        working_dir: field.get("workingDir").filled().map(str::to_owned),
        readiness: probe(field, notes),
    }
}

/// The one container of a task that has no template.
pub fn short<'a>(task: Field<'a>, notes: &mut Notes<'a>) -> Container {
    if task.get("image").filled().is_some() {
        notes.ignore("image", task.get("image"));
    }
    let (line, args, env) = (task.get("command"), task.get("args"), task.get("env"));
    let command = if line.is_text() && !line.is_empty() {
        if !args.is_empty() {
            args.error("a command for the shell takes no `args`", "put them in the command");
        }
        require_image(task, notes);
        let text = line.text().unwrap_or("");
        notes.look_for_host_files(text, line);
        remuster_core::shell::command(text)
    } else {
        command(task, notes)
    };
    let env = match env.is_list() {
        true => listed_variables(env, task.without("metadata"), notes),
        false => (env.entries())
            .map(|(name, field)| (variable_name(name, field), text_value(field, notes)))
            .collect(),
    };
    let working_dir = task.get("workingDir").filled().map(str::to_owned);
    Container { name: "main".into(), command, env, working_dir, readiness: None }
}

fn require_image<'a>(container: Field<'a>, notes: &mut Notes<'a>) {
    if container.get("image").is_empty() {
        let cause = "on Kubernetes a container needs an image";
        notes.cannot_run(Target::Kubernetes, container.get("image"), cause, "add an `image`");
    }
}

fn command<'a>(container: Field<'a>, notes: &mut Notes<'a>) -> Vec<String> {
    require_image(container, notes);
    let (command, args) = (container.get("command"), container.get("args"));
    let [mut words, args] = [command, args].map(|field| {
        let words = field.texts();
        words.iter().for_each(|word| notes.look_for_host_files(word, field));
        words
    });
    match words.first() {
        None if notes.has_batch => {}
        None => {
            let cause = "only the image knows what to run, and the local backend runs no images";
            notes.cannot_run(Target::Local, command, cause, "add a `command`");
            return words;
        }
        Some(program) if program.is_empty() => {
            command.error("the program's name is empty", "start the list with the program");
        }
        Some(_) => {}
    }
    words.extend(args);
    words
}

fn variable_name(name: &str, field: Field) -> String {
    if name.is_empty() || name.contains(|c: char| c == '=' || c.is_control()) {
        let cause = format!("{} is not a variable's name", quoted(name));
        field.error(cause, "give the name and the value apart, and use no control characters");
    }
    name.to_owned()
}

fn text_value<'a>(field: Field<'a>, notes: &mut Notes<'a>) -> Value {
    let text = field.text().unwrap_or("");
    notes.look_for_host_files(text, field);
    Value::Text(text.to_owned())
}

fn listed_variables<'a>(
    list: Field<'a>,
    metadata: Field<'a>,
    notes: &mut Notes<'a>,
) -> Vec<(String, Value)> {
    let variable = |item: Field<'a>| {
        let name = item.only(&["name", "value", "valueFrom"]).get("name");
        let name = name.required("write `{name: NAME, value: text}`");
        let (text, source) = (item.get("value"), item.get("valueFrom"));
        let value = if source.is_empty() {
            Some(text_value(text, notes))
        } else {
            if !text.is_empty() {
                source.excludes(text, "value");
            }
            pod_field(VALUE_FROM.check(source, notes).get("fieldRef"), metadata)
        };
        Some((variable_name(name.text()?, name), value?))
    };
    list.items().filter_map(variable).collect()
}

fn pod_field(reference: Field, metadata: Field) -> Option<Value> {
    let field = reference.given()?.only(&["fieldPath", "apiVersion"]).get("fieldPath");
    let path = field.required("add one, such as `fieldPath: metadata.name`").text()?;
    let entry = ["labels", "annotations"].into_iter().find_map(|group| {
        let rest = path.strip_prefix("metadata.")?.strip_prefix(group)?;
        Some((group, rest.strip_prefix("['")?.strip_suffix("']")?))
    });
    match entry {
        // A manifest does not keep its templates' metadata, so the value is looked up now.
        Some((group, key)) => {
            if let Some(text) = metadata.get(group).find(key).and_then(Field::peek) {
                field.spend_on_copy(text)?;
                return Some(Value::Text(text.to_owned()));
            }
        }
        None if FIELD_PATHS.contains(&path) => {}
        None => field.unknown("field path", path, FIELD_PATHS.into_iter()),
    }
    Some(Value::Field(path.to_owned()))
}

fn probe<'a>(container: Field<'a>, notes: &mut Notes<'a>) -> Option<Probe> {
    let probe = PROBE.check(container.get("readinessProbe").given()?, notes);
    let seconds = |key, default| {
        let given = probe.get(key).seconds().filter(|seconds| !seconds.is_zero());
        given.unwrap_or(Duration::from_secs(default))
    };
    let (initial_delay, period, timeout) = (
        seconds("initialDelaySeconds", 0),
        seconds("periodSeconds", 10),
        seconds("timeoutSeconds", 1),
    );
    let handlers = ["exec", "tcpSocket", "httpGet", "grpc"].map(|key| probe.get(key).given());
    let check = match handlers {
        [Some(exec), None, None, None] => {
            let command = exec.only(&["command"]).get("command");
            Check::Exec(command.required_filled("list a program and its arguments").texts())
        }
        [None, Some(tcp), None, None] => {
            Check::Tcp { port: port(TCP.check(tcp, notes), container)? }
        }
        [None, None, Some(http), None] => {
            let port = port(HTTP.check(http, notes), container)?;
            let (scheme, path) = (http.get("scheme"), http.get("path").filled().unwrap_or("/"));
            if scheme.choice("scheme", &[("HTTP", false), ("HTTPS", true)]) == Some(true) {
                notes.ignore("a probe's HTTPS request, beyond connecting", scheme);
                Check::Tcp { port }
            } else {
                Check::Http { port, path: format!("/{}", path.strip_prefix('/').unwrap_or(path)) }
            }
        }
        [None, None, None, Some(grpc)] => Check::Tcp { port: port(grpc, container)? },
        _ => {
            let cause = "a probe needs exactly one of `exec`, `tcpSocket`, `httpGet` and `grpc`";
            probe.error(cause, "keep or add one");
            return None;
        }
    };
    Some(Probe { check, initial_delay, period, timeout })
}

/// A probe's port, given as a number or as the name of one of the container's `ports`.
fn port(handler: Field, container: Field) -> Option<u16> {
    let field = handler.get("port").required("give a port's number or its name");
    let name = field.text()?;
    let named = container.get("ports").items().find(|port| port.get("name").peek() == Some(name));
    let number = named.map(|port| port.get("containerPort").required("give the port's number"));
    number.unwrap_or(field).within(1..=u16::MAX)
}
