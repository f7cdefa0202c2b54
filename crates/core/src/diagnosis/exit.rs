//! Explains the end of one rank from its status and its last output.

use std::time::Duration;

use super::traceback::{self, Traceback};
use super::{ENDED_ON_PURPOSE, ErrorKind, Finding, numerics, stack};
use crate::Signal;
use crate::diagnosis::signatures::{self, Match, WARM_START_VOID};
use crate::model::node::{End, Exit, RankStatus};
use crate::model::record::{Class, Kind};
use crate::model::signature::Signature;

/// Output further back than this is unlikely to be about the failure. A C++ backtrace, which
/// follows the message that matters, is not counted, nor is source code that `rich` quotes.
const RECENT_LINES: usize = 20;
const EVIDENCE_CHARS_MAX: usize = 300;
/// A traceback this long before an exit was of an error that the program handled.
const SHUTDOWN_MAX: Duration = Duration::from_secs(30);

/// The exceptions that have an [`ErrorKind`], each by the start of the line that names it.
const EXCEPTIONS: [(&str, ErrorKind); 6] = [
    ("KeyboardInterrupt", ErrorKind::Interrupt),
    ("bdb.BdbQuit", ErrorKind::Interrupt),
    ("ImportError", ErrorKind::Import),
    ("ModuleNotFoundError", ErrorKind::Import),
    ("AttributeError", ErrorKind::Import),
    ("remuster.RecoveryError", ErrorKind::Recovery),
];
/// The other errors that have an [`ErrorKind`], each by a part of its message.
const MESSAGES: [(ErrorKind, &[&str]); 5] = [
    (ErrorKind::GpuMemory, &["CUDA out of memory", "CUDA error: out of memory"]),
    (ErrorKind::Memory, &["out of memory", "can't allocate memory", "MemoryError"]),
    (ErrorKind::Mismatch, signatures::MISMATCHES),
    (ErrorKind::Service, signatures::SERVICE_ERRORS),
    (ErrorKind::MissingDevice, &["invalid device ordinal"]),
];

pub(super) fn explain(rank: &RankStatus, exit: &Exit, signatures: &[Signature]) -> Finding {
    let finding = by_status_and_output(rank, exit, signatures);
    let signals = [rank.obeyed, Some(Signal(exit.end.code() - 128))];
    let is_deliberate =
        signals.into_iter().flatten().any(|s| [Signal::INT, Signal::QUIT].contains(&s))
            || finding.error == Some(ErrorKind::Interrupt);
    if is_deliberate {
        let hint = Some("run the job again when it is wanted".into());
        Finding { no_restart: Some(ENDED_ON_PURPOSE.into()), hint, ..finding }
    } else if rank.error_is_final {
        Finding { no_restart: Some("no restart can fix this error".into()), ..finding }
    } else if rank.was_preempted() && exit.oom.is_none() {
        let evidence =
            format!("was sent {}, and ended with code {}", Signal::TERM, exit.end.code());
        let preempted = Finding::new(Kind::Preempted, Class::Planned, evidence, finding.ago);
        Finding { rank: finding.rank, ..preempted }
    } else {
        finding
    }
}

pub(super) fn after_script(rank: &RankStatus, exit: &Exit) -> Finding {
    let signal = Signal(exit.end.code() - 128);
    let evidence = format!("killed by {signal} after its script had finished");
    let hint = "check the script's results, which are most likely whole; a library has failed while Python shut down";
    Finding {
        rank: Some(rank.rank),
        detail: stack::display(&rank.stack)
            .or(Some(recent(&rank.stderr)).filter(|s| !s.is_empty())),
        hint: Some(hint.into()),
        exit_code: Some(exit.end.code()),
        ..Finding::new(Kind::Signal, Class::User, evidence, exit.ago)
    }
}

fn by_status_and_output(rank: &RankStatus, exit: &Exit, signatures: &[Signature]) -> Finding {
    let bare = |kind, class, evidence| Finding {
        rank: Some(rank.rank),
        ..Finding::new(kind, class, evidence, exit.ago)
    };
    if let Some(proof) = &exit.oom {
        return Finding {
            hint: Some("use less memory, or give the job more".into()),
            specific: true,
            ..bare(Kind::Oom, Class::User, format!("out of memory: {proof}"))
        };
    }
    let finding = match exit.end {
        End::Signal(signal) => {
            let finding = bare(Kind::Signal, Class::Transient, format!("killed by {signal}"));
            // The rank's output cannot explain a signal that came from outside.
            if signal.is_from_outside() {
                return finding;
            }
            finding
        }
        // A shell reports its child's signal like this.
        End::Code(code @ 129..=159) => {
            let evidence = format!("exited with code {code} ({})", Signal(code - 128));
            bare(Kind::Exit, Class::Transient, evidence)
        }
        End::Code(code) => bare(Kind::Exit, Class::User, format!("exited with code {code}")),
    };
    // A program may print an error and then exit by itself, but it does not crash by itself.
    let fatal = |raised: &Finding| match exit.end {
        _ if stack::is_uncaught(&rank.stack) => true,
        End::Code(..=128) => raised.ago <= exit.ago + SHUTDOWN_MAX,
        _ => false,
    };
    let void = rank.stderr.lines().last().is_some_and(|line| line.contains(WARM_START_VOID));
    if let Some(raised) = raised(rank, signatures).filter(|raised| fatal(raised) && !void) {
        return Finding { ago: raised.ago.max(exit.ago), ..raised };
    }
    let (stderr, stdout) = (recent(&rank.stderr), recent(&rank.stdout));
    let is_recent = rank.traceback_ago.is_some_and(|ago| ago <= exit.ago + SHUTDOWN_MAX);
    let unhandled =
        if is_recent { stderr.clone() } else { recent(&traceback::after_last(&rank.stderr)) };
    let found =
        signatures::find(signatures, &unhandled).or_else(|| signatures::find(signatures, &stdout));
    let output = Some(if stderr.is_empty() { &stdout } else { &stderr }).filter(|s| !s.is_empty());
    let finding = Finding { detail: stack::display(&rank.stack).or(output.cloned()), ..finding };
    match found {
        Some(found) => classed(finding, found),
        None => {
            let last_words = [&unhandled, &stdout].map(|text| text.lines().last().unwrap_or(""));
            let is_of_numerics =
                finding.kind == Kind::Exit && last_words.into_iter().any(numerics::is_mentioned);
            Finding { error: is_of_numerics.then_some(ErrorKind::Numerics), ..finding }
        }
    }
}

/// The exception that ended a rank's script, or else the one that its standard error ends with.
pub(super) fn raised(rank: &RankStatus, signatures: &[Signature]) -> Option<Finding> {
    let text = if stack::is_uncaught(&rank.stack) { &rank.stack } else { &rank.stderr };
    from_traceback(rank, text, rank.traceback_ago?, signatures)
}

/// Explains a rank by the last traceback in `text`.
pub(super) fn from_traceback(
    rank: &RankStatus,
    text: &str,
    ago: Duration,
    signatures: &[Signature],
) -> Option<Finding> {
    let Traceback { text, messages } = traceback::last(text)?;
    let headline = traceback::headline(messages.last()?);
    let finding = Finding {
        rank: Some(rank.rank),
        detail: Some(text),
        error: error_kind(headline),
        specific: true,
        ..Finding::new(Kind::Exit, Class::User, clip(headline), ago)
    };
    for (depth, message) in messages.iter().enumerate() {
        match signatures::find(signatures, message) {
            // The rank lost its peers only while handling its own error, so that error is the cause.
            Some(found) if found.class == Class::Victim && depth > 0 => {
                let root = traceback::headline(&messages[0]);
                return Some(Finding { evidence: clip(root), error: error_kind(root), ..finding });
            }
            Some(found) => return Some(classed(finding, found)),
            None => {}
        }
    }
    Some(finding)
}

fn classed(finding: Finding, found: Match<'_>) -> Finding {
    let kind = match found.class {
        Class::Device => Kind::Device,
        Class::Node => Kind::Node,
        Class::Planned if !found.line.contains(WARM_START_VOID) => Kind::Preempted,
        _ => finding.kind,
    };
    let evidence = clip(found.line);
    let error = error_kind(found.line);
    Finding {
        kind,
        class: found.class,
        evidence,
        error,
        hint: found.hint,
        specific: true,
        ..finding
    }
}

fn error_kind(line: &str) -> Option<ErrorKind> {
    let named = EXCEPTIONS.iter().find(|(name, _)| line.trim_start().starts_with(name));
    let said = MESSAGES.iter().find(|(_, texts)| texts.iter().any(|text| line.contains(text)));
    let kind = named.map(|&(_, kind)| kind).or(said.map(|&(kind, _)| kind));
    kind.or(numerics::is_mentioned(line).then_some(ErrorKind::Numerics))
}

pub(super) fn recent(output: &str) -> String {
    let mut lines: Vec<&str> = traceback::lines(output)
        .rev()
        .filter(|line| {
            !line.trim().is_empty() && !line.starts_with("frame #") && !line.starts_with('│')
        })
        .take(RECENT_LINES)
        .collect();
    lines.reverse();
    lines.join("\n")
}

fn clip(line: &str) -> String {
    crate::text::clipped(line.trim(), EVIDENCE_CHARS_MAX)
}
