//! Advice that follows from a job's records. Each rule reports only what has cost the job time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::model::record::{
    Action, Advice, Class, Incident, Kind, Phase, RecoveryPhase, Report, Setting,
};
use crate::model::service::State;
use crate::text::sentence;
use crate::wording::{counted, ranks, shell_word, span};

/// A loss below one part in this many of the wall time is not worth a change.
const NEGLIGIBLE: u64 = 100;
/// Two faults on one node are too often chance.
const REPEATS_MIN: usize = 3;
/// A spare that is already running takes over in less time than this.
const SPARE_WAIT_MS: u64 = 5000;

fn advice(topic: &str, finding: String, change: &str, cost_ms: Option<u64>) -> Option<Advice> {
    Some(Advice { topic: topic.into(), finding, change: change.into(), cost_ms })
}

/// Returns the advice for a job: why it failed first, and then by decreasing cost.
pub(crate) fn of(report: &Report) -> Vec<Advice> {
    let rules = [
        redone,
        started_over,
        cold_starts,
        hangs,
        slow_stops,
        spares,
        crash_loop,
        repeating_node,
        preemptions,
    ];
    let wall_ms = report.goodput.map_or(0, |goodput| goodput.wall_ms);
    let mut all: Vec<_> = rules.into_iter().filter_map(|rule| rule(report)).collect();
    all.retain(|advice| advice.cost_ms.is_none_or(|ms| ms > wall_ms / NEGLIGIBLE));
    all.sort_by_key(|advice| Reverse(advice.cost_ms));
    failure(report).into_iter().chain(all).collect()
}

fn downtime<'a>(incidents: impl IntoIterator<Item = &'a Incident>) -> u64 {
    incidents.into_iter().filter_map(|incident| incident.downtime_ms).sum()
}

fn time_in(incident: &Incident, phase: RecoveryPhase) -> u64 {
    incident.phases_ms.get(&phase).copied().unwrap_or(0)
}

/// The incidents of a gang. Only these have phases, and only a gang has the settings that the rules name.
fn of_gang(report: &Report) -> impl Iterator<Item = &Incident> {
    report.incidents.iter().filter(|own| !own.phases_ms.is_empty() && report.job.tasks.is_none())
}

fn failure(Report { job, incidents, .. }: &Report) -> Option<Advice> {
    let fatal = incidents.iter().rfind(|incident| incident.action == Action::Fail);
    let is_down = job.service.as_ref().is_some_and(|service| service.state == State::Failed);
    let last = fatal.filter(|_| job.phase == Phase::Failed || is_down)?;
    let fatal = last.root(incidents);
    let is_alike = |other: &&Incident| other.evidence == fatal.evidence;
    let change = match (&fatal.hint, fatal.class) {
        (Some(hint), _) => sentence(hint),
        (_, Class::Device | Class::Node) => "Run it on other nodes, or give it spares.".into(),
        (_, Class::User) => "Fix the program: another try would fail in the same way.".into(),
        _ if incidents.iter().filter(is_alike).count() > 1 => {
            "Look in the program first, since the same fault came back.".into()
        }
        _ => "If that can be chance, allow more restarts.".into(),
    };
    let finding = match fatal.number == last.number {
        true => format!("Incident {} failed the job.", last.number),
        false => format!("Incident {} began the faults that failed the job.", fatal.number),
    };
    advice("failure", finding, &change, None)
}

fn has_setting(report: &Report, setting: Setting) -> bool {
    report.attempt_history.last().is_some_and(|attempt| attempt.settings.contains(&setting))
}

fn redone(report: &Report) -> Option<Advice> {
    let ms = report.goodput?.redone_ms;
    let steps: u64 = report.incidents.iter().filter_map(|incident| incident.steps_lost).sum();
    let finding = format!("Doing {} again took about {}.", counted(steps, "step"), span(ms));
    let uses_api = |incident: &Incident| incident.phases_ms.contains_key(&RecoveryPhase::Restore);
    let change = match report.incidents.iter().any(uses_api) {
        true => "Save checkpoints more often.",
        false => "Save checkpoints more often, or use the training API, which loses no step.",
    };
    advice("checkpoints", finding, change, Some(ms))
}

fn started_over(report: &Report) -> Option<Advice> {
    let attempts = report.attempt_history.iter().filter(|own| own.resumed == Some(false));
    // An attempt that was stopped for starting over already has an incident that says so.
    let stopped = report.incidents.iter().filter(|own| own.kind == Kind::Checkpoint);
    let stopped = stopped.filter(|own| own.action == Action::Fail).count();
    let count = Some(attempts.count().saturating_sub(stopped) as u64).filter(|&count| count > 0)?;
    let finding = format!("After {}, the script read no checkpoint.", counted(count, "restart"));
    let change = match has_setting(report, Setting::RestartArgs) {
        true => {
            "See why the arguments in --restart-args (recovery.restartArgs) do not make it load its newest."
        }
        false => {
            "Have it load its newest, or give the flag for that in --restart-args (recovery.restartArgs)."
        }
    };
    advice("resuming", finding, change, None)
}

fn cold_starts(report: &Report) -> Option<Advice> {
    let restarts =
        report.attempt_history.iter().filter(|own| own.attempt > 0 && own.steps.is_some());
    let cold: BTreeMap<u32, &String> =
        restarts.filter_map(|own| Some((own.attempt, own.cold_reason.as_ref()?))).collect();
    let before = of_gang(report).filter(|own| cold.contains_key(&(own.attempt + 1)));
    let ms = before.map(|incident| time_in(incident, RecoveryPhase::Start)).sum();
    let (count, reason) = (counted(cold.len() as u64, "cold start"), cold.values().next_back()?);
    let finding = format!("{count} took {}: {reason}.", span(ms));
    advice("warm-starts", finding, "Remove that cause, and restarts are forked warm.", Some(ms))
}

fn hangs(report: &Report) -> Option<Advice> {
    // A hang that is the program's fault is to be mended, and not to be noticed sooner.
    let is_hang = |own: &&Incident| own.kind == Kind::Hang && own.class == Class::Transient;
    let hangs: Vec<_> = of_gang(report).filter(is_hang).collect();
    let ms = hangs.iter().map(|incident| time_in(incident, RecoveryPhase::Detect)).sum();
    let finding = format!("Noticing {} took {}.", counted(hangs.len() as u64, "hang"), span(ms));
    let change = "Set --hang-timeout (recovery.hangTimeout) a little above the longest pause of a healthy run.";
    advice("hang-timeout", finding, change, Some(ms))
        .filter(|_| !has_setting(report, Setting::HangTimeout))
}

fn slow_stops(report: &Report) -> Option<Advice> {
    let stops = || of_gang(report).filter(|incident| !incident.outstayed.is_empty());
    let ms = stops().map(|incident| time_in(incident, RecoveryPhase::Stop)).sum();
    let finding = format!(
        "Stopping took {}, because {} did not exit on SIGTERM and had to be killed.",
        span(ms),
        ranks(&stops().last()?.outstayed)
    );
    let change =
        "Have the script's handler exit, and run no collective in it; or lower --shutdown-timeout.";
    advice("grace", finding, change, Some(ms))
}

fn spares(report: &Report) -> Option<Advice> {
    let losses = of_gang(report).filter(|own| matches!(own.class, Class::Node | Class::Device));
    let waits = losses.map(|incident| time_in(incident, RecoveryPhase::Start));
    let waits: Vec<u64> = waits.filter(|&ms| ms > SPARE_WAIT_MS).collect();
    let (ms, faults) = (waits.iter().sum(), counted(waits.len() as u64, "hardware fault"));
    let finding = format!("After {faults}, finding nodes and starting on them took {}.", span(ms));
    let change = "Park more spares (--spares, recovery.spares); `remuster simulate` says how many.";
    advice("spares", finding, change, Some(ms))
}

fn crash_loop(report: &Report) -> Option<Advice> {
    let is_own_restart =
        |own: &&Incident| own.action == Action::Restart && own.class == Class::User && !own.charged;
    let last = report.incidents.iter().rfind(is_own_restart)?;
    let all = || report.incidents.iter().filter(is_own_restart).filter(|own| own.pod == last.pod);
    let count = Some(all().count()).filter(|&count| count >= REPEATS_MIN)?;
    let finding = format!("{} has failed and been restarted {count} times.", last.pod.as_ref()?);
    let change = last.hint.as_deref().map_or("Fix the program.".into(), sentence);
    advice("crash-loop", finding, &change, Some(downtime(all())))
}

fn repeating_node(Report { job, incidents, .. }: &Report) -> Option<Advice> {
    let mut by_node = BTreeMap::<&String, Vec<&Incident>>::new();
    let faults = incidents.iter().filter(|own| own.class == Class::Transient && own.task.is_none());
    for (node, incident) in faults.filter_map(|own| Some((own.node.as_ref()?, own))) {
        by_node.entry(node).or_default().push(incident);
    }
    let total: usize = by_node.values().map(Vec::len).sum();
    let (node, own) = by_node.into_iter().max_by_key(|(_, own)| own.len())?;
    // Most of them would be there by chance if the node held half of the ranks.
    let share = job.ranks.iter().filter(|place| place.node == *node).count();
    if own.len() < REPEATS_MIN || own.len() * 3 < total * 2 || share * 2 >= job.ranks.len() {
        return None;
    }
    let finding = format!("{} of {total} unexplained faults were on {node}.", own.len());
    let change = format!("Try without it: `remuster nodes quarantine {}`.", shell_word(node));
    advice("node", finding, &change, Some(downtime(own)))
}

fn preemptions(report: &Report) -> Option<Advice> {
    let all = || report.incidents.iter().filter(|incident| incident.kind == Kind::Preempted);
    let count = Some(all().count()).filter(|&count| count > 1 && report.job.queue.is_some())?;
    let ms = downtime(all()) + report.goodput?.paused_ms;
    let finding = format!("It gave up capacity {count} times, and waited {} for more.", span(ms));
    let change = "Unless that was meant, raise its priority or its queue's guarantee.";
    advice("priority", finding, change, Some(ms))
}
