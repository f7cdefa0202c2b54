//! A `policies` list, of a job or of a task.

use std::collections::BTreeSet;

use remuster_core::model::manifest::{Action, Event, Rule, Trigger};

use super::shape;
use crate::yaml::Field;

pub const EVENTS: [(&str, Event); 8] = [
    ("*", Event::Any),
    ("PodFailed", Event::PodFailed),
    ("PodEvicted", Event::PodEvicted),
    ("PodPending", Event::PodPending),
    ("TaskCompleted", Event::TaskCompleted),
    ("TaskFailed", Event::TaskFailed),
    ("Unknown", Event::Unknown),
    ("JobUpdated", Event::JobUpdated),
];

pub const ACTIONS: [(&str, Action); 8] = [
    ("RestartJob", Action::RestartJob),
    ("RestartTask", Action::RestartTask),
    ("RestartPartition", Action::RestartPartition),
    ("RestartPod", Action::RestartPod),
    ("AbortJob", Action::AbortJob),
    ("TerminateJob", Action::TerminateJob),
    ("CompleteJob", Action::CompleteJob),
    ("ResumeJob", Action::ResumeJob),
];

/// Volcano has these events and actions, but lets no policy name them.
const INTERNAL: [&str; 8] = [
    "OutOfSync",
    "CommandIssued",
    "PodRunning",
    "SyncJob",
    "EnqueueJob",
    "SyncQueue",
    "OpenQueue",
    "CloseQueue",
];

const FIRST_WINS: &str = "keep one: only the first match would ever apply";

/// The triggers that the list has used so far.
#[derive(Default)]
struct Used {
    events: BTreeSet<Event>,
    codes: BTreeSet<i32>,
}

pub fn read(list: Field) -> Vec<Rule> {
    let mut used = Used::default();
    list.items().filter_map(|policy| rule(policy, &mut used)).collect()
}

fn rule(policy: Field, used: &mut Used) -> Option<Rule> {
    let errors = policy.report.errors_seen();
    shape::only(policy, shape::POLICY);
    let has_slip = policy.report.errors_seen() > errors;
    let action = policy.get("action").required_filled("add one, such as `action: RestartJob`");
    let action = public(action, "action", &ACTIONS);
    let timeout = policy.get("timeout").duration();
    let mut events = policy.get("events").one_or_more();
    events.insert(0, policy.get("event"));
    events.retain(|event| !event.is_empty());
    let trigger = match (events.is_empty(), policy.get("exitCode").given()) {
        (true, Some(code)) => Trigger::ExitCode(exit_code(code, used)?),
        (false, None) => Trigger::Events(
            events.into_iter().filter_map(|field| event(field, timeout.is_some(), used)).collect(),
        ),
        (true, None) if has_slip => return None,
        _ => {
            let cause = "a policy needs either events or an `exitCode`, and not both";
            policy.error(cause, "write `event: PodFailed`, or `exitCode: 3`");
            return None;
        }
    };
    Some(Rule { trigger, action: action?, timeout })
}

fn public<T: Copy>(field: Field, what: &str, choices: &[(&str, T)]) -> Option<T> {
    let Some(name) = field.peek().filter(|name| INTERNAL.contains(name)) else {
        return field.choice(what, choices);
    };
    let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
    field.error(
        format!("`{name}` is internal to Volcano"),
        format!("choose from {}", names.join(", ")),
    );
    None
}

fn event(field: Field, has_timeout: bool, used: &mut Used) -> Option<Event> {
    let event = public(field, "event", &EVENTS)?;
    if !used.events.insert(event) {
        field.error("this list already has a policy for that event", FIRST_WINS);
    } else if used.events.len() > 1 && used.events.contains(&Event::Any) {
        field.error("`*` cannot share a list with another event", "name each event instead of `*`");
    } else if event == Event::PodPending && !has_timeout {
        field.warn("`PodPending` matches only a policy with a timeout", "add `timeout: 10m`");
    } else if event == Event::JobUpdated {
        field.warn("`JobUpdated` is never raised", "remove it");
    }
    Some(event)
}

fn exit_code(field: Field, used: &mut Used) -> Option<i32> {
    let code = field.integer()?;
    if code == 0 {
        field.error("exit code 0 is not a failure", "use `event: TaskCompleted` to act on success");
    } else if !used.codes.insert(code) {
        field.error(format!("this list already has a policy for exit code {code}"), FIRST_WINS);
    }
    Some(code)
}
