//! A job's records, as they are shown to whoever may not read its output.
//!
//! Free text may quote the job, so it is written again from typed fields wherever there are any.
//! Elsewhere only its first clause is kept: remuster's sentences quote only after a colon or a
//! semicolon.

use crate::diagnosis::Finding;
use crate::diagnosis::signatures;
use crate::model::record::{Attempt, Checkpoint, Incident, Kind, Report, Summary, Try};
use crate::model::secrets::Secrets;
use crate::{Signal, Time};

const WITHHELD: &str = "the rest is in the job's full report";

/// The start of one of remuster's sentences, up to where it may quote a job.
pub fn first_clause(text: &str) -> &str {
    let ends = [": ", "; ", "\n"].into_iter().filter_map(|mark| text.find(mark));
    &text[..ends.min().unwrap_or(text.len())]
}

/// The first clause, and a remark if there is more.
pub fn without_quotes(text: &str) -> String {
    match first_clause(text) {
        whole if whole == text => whole.to_owned(),
        clause => format!("{clause} ({WITHHELD})"),
    }
}

/// Describes a fault without quoting any output of the job.
fn symptom(kind: Kind, exit_code: Option<i32>) -> String {
    match (kind, exit_code) {
        (Kind::Exit, Some(code @ 129..=159)) => {
            format!("exited with code {code} ({})", Signal(code - 128))
        }
        (Kind::Exit, Some(code)) => format!("exited with code {code}"),
        (Kind::Exit, None) => "failed".into(),
        (Kind::Signal, Some(code)) => format!("killed by {}", Signal(code - 128)),
        (Kind::Signal, None) => "killed by a signal".into(),
        (Kind::Oom, _) => "out of memory".into(),
        (Kind::Hang, _) => "made no progress".into(),
        (Kind::Device, _) => "failed with an error of a device".into(),
        (Kind::Node, _) => "failed with an error of its node".into(),
        (Kind::Slow, _) => "slow".into(),
        (Kind::Preempted, _) => "preempted".into(),
        (Kind::Checkpoint, _) => "a checkpoint was not written or not read".into(),
        (Kind::Numerics, _) => "the weights are not finite".into(),
    }
}

impl Finding {
    /// The reason that the ledger gives for this fault of `job`. Everybody can read the ledger, so the reason
    /// quotes only text that is also in the built-in signature table.
    pub fn reason_for_ledger(&self, job: &str) -> String {
        let known = signatures::built_in_text(&self.evidence).map(str::to_owned);
        format!("{job}: {}", known.unwrap_or_else(|| symptom(self.kind, self.exit_code)))
    }
}

impl Incident {
    pub fn without_output(self) -> Incident {
        // In these cases, the evidence may quote the job's output or a task's command.
        let is_quoted = self.detail.is_some()
            || self.task.is_some()
            || (self.kind == Kind::Exit && self.exit_code.is_some())
            || matches!(self.kind, Kind::Checkpoint | Kind::Numerics);
        let evidence = match is_quoted {
            true => symptom(self.kind, self.exit_code),
            false => first_clause(&self.evidence).to_owned(),
        };
        let built_in = signatures::find(&[], &self.evidence).and_then(|found| found.hint);
        let withheld = |tried: Try| Try { strategy: tried.strategy, error: WITHHELD.into() };
        Incident {
            evidence,
            detail: None,
            hint: self.hint.filter(|hint| Some(hint) == built_in.as_ref()),
            tried: self.tried.into_iter().map(withheld).collect(),
            inexact: self.inexact.iter().take(1).map(|_| WITHHELD.into()).collect(),
            ..self
        }
    }
}

impl Summary {
    pub fn without_output(self) -> Summary {
        Summary {
            reason: self.reason.as_deref().map(without_quotes),
            // Earlier versions stored a job file's command as it was.
            command: Secrets::default().blank_command(&self.command),
            ..self
        }
    }
}

impl Report {
    /// Removes the job's output from the report. The advice is computed again, since it quotes hints and
    /// reasons.
    pub fn without_output(self, now: Time) -> Report {
        let attempts = self.attempt_history.into_iter().map(|attempt| Attempt {
            cold_reason: attempt.cold_reason.map(|_| WITHHELD.into()),
            checkpoint: attempt.checkpoint.map(|own| Checkpoint { path: WITHHELD.into(), ..own }),
            ..attempt
        });
        let incidents = self.incidents.into_iter().map(Incident::without_output);
        crate::journal::report(
            now,
            self.job.without_output(),
            attempts.collect(),
            incidents.collect(),
        )
    }
}

#[test]
fn no_field_of_an_incident_keeps_a_quote() {
    use std::time::Duration;

    use crate::model::record::{Class, Strategy};

    // Each case has a kind, the evidence, whether there is a detail, and what is shown.
    let cases = [
        (Kind::Exit, "QUOTE: x", true, "exited with code 139 (SIGSEGV)"),
        (Kind::Exit, "QUOTE", false, "exited with code 139 (SIGSEGV)"),
        (Kind::Signal, "QUOTE", true, "killed by SIGSEGV"),
        (Kind::Device, "QUOTE uncorrectable", true, "failed with an error of a device"),
        (Kind::Hang, "did not exit after QUOTE", true, "made no progress"),
        (
            Kind::Hang,
            "silent while peers failed with: QUOTE",
            false,
            "silent while peers failed with",
        ),
        (Kind::Checkpoint, "cannot write QUOTE", false, "a checkpoint was not written or not read"),
        (Kind::Numerics, "QUOTE is nan", false, "the weights are not finite"),
        (Kind::Node, "n1 failed: the probe said: QUOTE", false, "n1 failed"),
        (Kind::Preempted, "preempted for urgent", false, "preempted for urgent"),
    ];
    for (kind, evidence, has_detail, shown) in cases {
        let finding = Finding::new(kind, Class::User, evidence.into(), Duration::ZERO);
        assert!(!finding.reason_for_ledger("a").contains("QUOTE"));
        let incident = Incident {
            exit_code: Some(139),
            detail: has_detail.then(|| "QUOTE".into()),
            hint: Some("QUOTE".into()),
            tried: vec![Try { strategy: Strategy::Retry, error: "QUOTE".into() }],
            inexact: vec!["QUOTE".into()],
            ..finding.into_incident(1, 0, Time(0), None)
        };
        let public = incident.without_output();
        assert_eq!(public.evidence, shown);
        assert!(!format!("{public:?}").contains("QUOTE"), "{public:?}");
    }
}
