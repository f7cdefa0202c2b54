//! Decides which events become webhook messages. It reads no clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::record::Goodput;
use remuster_core::model::record::{Action, Incident, Phase, Report};
use remuster_core::text::clipped;
use remuster_core::wording::{job_line, remedy};
use serde::Serialize;

use remuster_controller::server::api::Event;

/// An incident is held back this long. Most recoveries are over by then, and take one message instead of two.
const HOLD: Duration = Duration::from_secs(2);
/// The most incidents announced for a job in `BURST_SPAN`, so that one job cannot drown the others.
const BURST_MAX: u32 = 20;
const BURST_SPAN: Duration = Duration::from_secs(60);
const TEXT_CHARS_MAX: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Topic {
    Incident,
    Recovered,
    Ended,
}

/// Fields may be added, but never renamed or removed.
#[derive(Debug, Serialize)]
pub struct Message {
    /// A message that is delivered twice has the same id both times.
    id: String,
    #[serde(rename = "type")]
    topic: Topic,
    /// A summary for people. Chat services show it, and ignore the other fields.
    text: String,
    name: String,
    pub uid: Uid,
    incident: Option<Incident>,
    phase: Option<Phase>,
    reason: Option<String>,
    goodput: Option<Goodput>,
    /// How many messages before this one were not sent.
    pub omitted: u64,
}

impl Message {
    fn new(topic: Topic, name: &str, uid: &Uid, serial: u64, text: String) -> Message {
        let id = format!("{uid}/{}/{serial}", format!("{topic:?}").to_lowercase());
        let (incident, phase, reason, goodput, omitted) = Default::default();
        let (name, uid) = (name.to_owned(), uid.to_owned());
        Message { id, topic, text, name, uid, incident, phase, reason, goodput, omitted }
    }

    fn of_incident(topic: Topic, name: &str, uid: &Uid, incident: Incident) -> Message {
        let node = incident.node.as_ref().filter(|node| !incident.evidence.contains(*node));
        let node = node.map(|node| format!(" (on {node})")).unwrap_or_default();
        let (number, cause, remedy) = (incident.number, incident.headline(), remedy(&incident));
        let text = match topic {
            Topic::Recovered => format!("{name}, incident {number}: {remedy}"),
            _ => format!("{name}, incident {number}: {cause}{node}; {remedy}"),
        };
        let incident = Incident { detail: None, ..incident };
        Message { incident: Some(incident), ..Message::new(topic, name, uid, number.into(), text) }
    }

    pub fn is_end(&self) -> bool {
        self.topic == Topic::Ended
    }

    /// Adds the ended job's totals and goodput, unless the job has been resumed since.
    pub fn add_totals(&mut self, Report { job, goodput, .. }: &Report) {
        if Some(job.phase) == self.phase {
            let share = goodput.map(|goodput| format!("; goodput {goodput}")).unwrap_or_default();
            (self.text, self.goodput) = (job_line(job) + &share, *goodput);
        }
    }

    pub fn body(&self) -> Vec<u8> {
        let mut text = clipped(&self.text, TEXT_CHARS_MAX);
        if self.omitted > 0 {
            text += &format!(" [{} earlier not sent]", self.omitted);
        }
        // In a chat, `<!channel>` from a job's output would call everybody.
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let mut body = serde_json::json!(self);
        body["text"] = text.into();
        body.to_string().into()
    }
}

/// What has been announced of a job, from its first incident until it ends.
#[derive(Default)]
struct Told {
    highest: u32,
    /// The incidents that were announced before their recovery was over.
    open: BTreeSet<u32>,
    burst: (Time, u32),
}

#[derive(Default)]
pub struct Notifier {
    jobs: BTreeMap<Uid, Told>,
    /// The incidents being held back, by job and number, each with when it is due and its job's name.
    held: BTreeMap<(Uid, u32), (Time, String, Incident)>,
    ready: VecDeque<Message>,
    pub omitted: u64,
}

impl Notifier {
    pub fn handle_event(&mut self, now: Time, event: &Event) {
        match event {
            Event::Incident { name, uid, incident } => self.note(now, name, uid, incident),
            Event::Job { name, uid, phase, reason } if phase.has_ended() => {
                self.release_if(|(own, _), _| own == uid);
                self.jobs.remove(uid);
                let why = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
                let text = format!("{name} {}{why}", phase.to_string().to_lowercase());
                let message = Message::new(Topic::Ended, name, uid, now.0, text);
                self.ready.push_back(Message {
                    phase: Some(*phase),
                    reason: reason.clone(),
                    ..message
                });
            }
            _ => {}
        }
    }

    fn note(&mut self, now: Time, name: &str, uid: &Uid, incident: &Incident) {
        let (key, told) =
            ((uid.to_owned(), incident.number), self.jobs.entry(uid.clone()).or_default());
        if incident.part_of.is_some() {
            self.held.remove(&key);
            told.open.remove(&incident.number);
        } else if let Some((.., held)) = self.held.get_mut(&key) {
            *held = incident.clone();
        } else if incident.number > told.highest {
            told.highest = incident.number;
            let (since, count) = told.burst;
            told.burst = if now - since < BURST_SPAN { (since, count + 1) } else { (now, 1) };
            match told.burst.1 > BURST_MAX {
                true => self.omitted += 1,
                false => drop(self.held.insert(key, (now + HOLD, name.into(), incident.clone()))),
            }
        } else if !incident.is_open() && told.open.remove(&incident.number) {
            let recovered = incident.downtime_ms.is_some() && incident.action != Action::Fail;
            let message = || Message::of_incident(Topic::Recovered, name, uid, incident.clone());
            self.ready.extend(recovered.then(message));
        }
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn release(&mut self, now: Time) {
        self.release_if(|_, due| due <= now);
    }

    fn release_if(&mut self, is_due: impl Fn(&(Uid, u32), Time) -> bool) {
        let due = self.held.extract_if(.., |key, (at, ..)| is_due(key, *at));
        for ((uid, number), (_, name, incident)) in due {
            if let Some(told) = self.jobs.get_mut(&uid).filter(|_| incident.is_open()) {
                told.open.insert(number);
            }
            self.ready.push_back(Message::of_incident(Topic::Incident, &name, &uid, incident));
        }
    }

    pub fn poll_message(&mut self) -> Option<Message> {
        let message = self.ready.pop_front()?;
        Some(Message { omitted: std::mem::take(&mut self.omitted), ..message })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fault(number: u32, more: serde_json::Value) -> Event {
        let mut incident = json!({
            "number": number, "attempt": 0, "at_ms": 0, "kind": "exit", "class": "transient",
            "nodes": [], "evidence": "e", "victims": [], "action": "restart", "tried": [],
            "charged": true, "phases_ms": {}, "inexact": [],
        });
        incident.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let incident = serde_json::from_value(incident).unwrap();
        Event::Incident { name: "j".into(), uid: "u".into(), incident }
    }

    fn end() -> Event {
        Event::Job { name: "j".into(), uid: "u".into(), phase: Phase::Failed, reason: None }
    }

    /// The topics and omitted counts of the messages for these events, each given with its time in seconds.
    fn told(events: Vec<(u64, Event)>) -> Vec<(Topic, u64)> {
        let (mut notifier, mut messages) = (Notifier::default(), Vec::new());
        for (second, event) in events.into_iter().chain([(9999, Event::Missed { count: 0 })]) {
            let now = Time(1_000_000 + second * 1000);
            notifier.release(now);
            notifier.handle_event(now, &event);
            messages.extend(std::iter::from_fn(|| notifier.poll_message()));
        }
        messages.iter().map(|message| (message.topic, message.omitted)).collect()
    }

    #[test]
    fn an_incident_is_announced_once_and_a_slow_recovery_again() {
        use Topic::*;
        let (open, over) = (|| fault(1, json!({})), || fault(1, json!({"downtime_ms": 5})));
        let cases = [
            ("quick", vec![(0, open()), (1, over()), (5, over())], vec![Incident]),
            (
                "slow",
                vec![(0, open()), (3, open()), (4, over()), (5, over())],
                vec![Incident, Recovered],
            ),
            (
                "in vain",
                vec![(0, open()), (3, fault(1, json!({"action": "fail"}))), (3, end())],
                vec![Incident, Ended],
            ),
            ("at the end", vec![(0, open()), (0, end())], vec![Incident, Ended]),
            ("part of another", vec![(0, open()), (1, fault(1, json!({"part_of": 0})))], vec![]),
        ];
        for (name, events, topics) in cases {
            assert_eq!(Vec::from_iter(told(events).iter().map(|own| own.0)), topics, "{name}");
        }
    }

    #[test]
    fn a_flood_is_cut_short_and_counted() {
        let flood = (1..=500).map(|number| (0, fault(number, json!({}))));
        let messages = told(flood.chain([(61, fault(501, json!({}))), (62, end())]).collect());
        let omitted: u64 = messages.iter().map(|own| own.1).sum();
        assert_eq!((messages.len(), omitted), (22, 480));
    }
}
