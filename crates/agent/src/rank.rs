//! Watches one rank for signs of life, and records how it ended.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use remuster_core::Signal;
use remuster_core::diagnosis::stack;
use remuster_core::model::node::{End, Exit, Progress, RankStatus, Saves};
use remuster_core::model::record::Checkpoint;
use remuster_core::model::training::TrainingStage;

use crate::clock::{Now, monotonic};
use crate::inspection::{Findings, Inquiry};
use crate::oom::OomWatch;
use crate::output::{Channel, Origin, Output, Stream};
use crate::page::{Counters, Page};
use crate::process;
use crate::redact::Redactor;
use crate::training::{Line, RankOrder};

/// Idle ranks still run watchdog and telemetry threads, which stay well below these rates.
const WORK_CPU_PERCENT_MIN: u128 = 5;
const WORK_BYTES_PER_SECOND_MIN: u128 = 256 << 10;
/// CPU time is counted in hundredths of a second, so a shorter survey shows nothing.
const SURVEY_SPAN_MIN: Duration = Duration::from_millis(200);
/// A checkpoint is often several files and a rename, so a save is taken to last this long after a write, or
/// until the next step. `python/remuster/_saves.py` has the same rule.
const SAVE_LINGER: Duration = Duration::from_millis(500);
/// A script that stops within this many steps of a signal has obeyed it, however long they took.
const STEPS_TO_OBEY_MAX: u64 = 2;
/// A shell that ends later than this after its Python has gone on to other work.
const SHELL_EXIT_MAX: Duration = Duration::from_millis(500);
/// A rank that is still there this long after an exception ended its script has failed. Python needs about a
/// second to shut down. A shell around it gets longer, since it may be waiting to deal with the error itself.
const LINGER_MIN: Duration = Duration::from_secs(3);
const LINGER_IN_SHELL_MIN: Duration = Duration::from_secs(30);
/// The rate of steps is taken over at least this long, and at most twice that.
const RATE_SPAN: Duration = Duration::from_secs(5);

/// One rank and what has been observed of it. All times are on the awake clock.
pub struct Rank {
    pub rank: u32,
    pub local_rank: u32,
    pub pid: Option<u32>,
    pub line: Option<Line>,
    /// Whether the rank is being ended, even though others may live on.
    pub is_stopping: bool,
    /// Whether the rank has ended, along with every process that it left behind.
    pub swept: bool,
    pub page: Page,
    pub heartbeat_file: PathBuf,
    stdout: Stream,
    stderr: Stream,
    words: Counters,
    heartbeat: Option<SystemTime>,
    sampled_at: Duration,
    first_beat_at: Option<Duration>,
    beat_at: Option<Duration>,
    gap_max: Duration,
    /// The count of steps and the time of the last, at the starts of the two latest spans for the rate.
    rate_marks: [(u64, Duration); 2],
    inquiry: Option<Inquiry>,
    findings: Findings,
    lingers: bool,
    printed: Stamp,
    traceback: Stamp,
    work: Work,
    frozen_since: Option<Duration>,
    /// Whether a debugger or a slow reader has blocked the rank since the last probe. `was_held` says the
    /// same of the interval before that.
    held: bool,
    was_held: bool,
    python_seen_at: Duration,
    checkpoint: Option<Checkpoint>,
    /// The grace period. A script that keeps working longer than this after a signal did not exit because of
    /// it.
    grace: Duration,
    /// The rank's processes and its cgroup's kill counter, at the last survey.
    family: Vec<u32>,
    oom_counter: Option<PathBuf>,
    /// How the rank ended. Here `ago` holds the time of the exit, not its age.
    exit: Option<Exit>,
}

/// An event stamped by the monotonic clock, placed on the awake one when it is first seen.
#[derive(Default)]
struct Stamp {
    seen: Option<Duration>,
    at: Option<Duration>,
}

impl Stamp {
    fn update(&mut self, stamp: Option<Duration>, now: Now, floor: Duration) {
        if std::mem::replace(&mut self.seen, stamp) != stamp {
            self.at = stamp.map(|stamp| now.place(stamp, floor));
        }
    }
}

struct Work {
    at: Duration,
    surveyed_at: Duration,
    cpu: u64,
    bytes: u64,
}

impl Rank {
    /// Returns the rank, which has no process yet, and that process's standard output and error.
    pub fn prepare(
        output: &Arc<Output>,
        origin: Origin,
        page: Page,
        heartbeat_file: PathBuf,
        grace: Duration,
        now: Now,
    ) -> io::Result<(Rank, [OwnedFd; 2])> {
        let (stdout, stdout_fd) = Stream::open(output, origin, Channel::Stdout)?;
        let (stderr, stderr_fd) = Stream::open(output, origin, Channel::Stderr)?;
        // On a full disk the job goes on without this file.
        let _ = File::create(&heartbeat_file)
            .and_then(|file| file.set_modified(SystemTime::UNIX_EPOCH));
        let rank = Rank {
            rank: origin.rank,
            local_rank: origin.local_rank,
            pid: None,
            line: None,
            is_stopping: false,
            swept: false,
            page,
            heartbeat_file,
            stdout,
            stderr,
            words: Counters::default(),
            heartbeat: Some(SystemTime::UNIX_EPOCH),
            sampled_at: now.awake,
            first_beat_at: None,
            beat_at: None,
            gap_max: Duration::ZERO,
            rate_marks: Default::default(),
            inquiry: None,
            findings: Findings::default(),
            lingers: false,
            printed: Stamp::default(),
            traceback: Stamp::default(),
            work: Work { at: now.awake, surveyed_at: now.awake, cpu: 0, bytes: 0 },
            frozen_since: None,
            held: false,
            was_held: false,
            python_seen_at: now.awake,
            checkpoint: None,
            grace,
            family: Vec::new(),
            oom_counter: None,
            exit: None,
        };
        Ok((rank, [stdout_fd, stderr_fd]))
    }

    pub fn started(&mut self, pid: u32, oom: &mut OomWatch) {
        self.pid = Some(pid);
        self.oom_counter = oom.track(pid);
    }

    /// While an agent in torchrun's place writes to the rank's streams, it stores and labels what it writes.
    pub fn pass_output_through(&self, passes: bool) {
        [&self.stdout, &self.stderr].into_iter().for_each(|stream| stream.pass_through(passes));
    }

    /// The rank's processes at the last survey.
    pub fn family(&self) -> &[u32] {
        &self.family
    }

    pub fn live_pid(&self) -> Option<u32> {
        self.pid.filter(|_| self.exit.is_none())
    }

    /// The rank's Python process. The rank reports this pid itself, so it is trusted only while it names a
    /// process in the rank's session.
    pub fn python_pid(&self) -> Option<u32> {
        Some(self.words.pid).filter(|&python| self.is_alive(python))
    }

    fn is_alive(&self, member: u32) -> bool {
        let in_session = |own| process::stat(member).is_some_and(|stat| stat.session == own);
        self.live_pid().is_some_and(|own| member == own || in_session(own))
    }

    /// Moves a parked rank into a new generation as `origin`, and resets its progress.
    pub fn begin_generation(
        &mut self,
        output: &Arc<Output>,
        origin: Origin,
        now: Now,
    ) -> io::Result<()> {
        if std::mem::replace(&mut self.rank, origin.rank) != origin.rank {
            self.stdout.reroute(output, origin, Channel::Stdout);
            self.stderr.reroute(output, origin, Channel::Stderr);
        }
        self.stderr.drain();
        self.stderr.tail(|tail| tail.traceback_at = None);
        self.page.begin_generation()?;
        self.words = self.page.words();
        (self.first_beat_at, self.beat_at, self.work.at) = (None, None, now.awake);
        (self.traceback, self.rate_marks) = Default::default();
        (self.inquiry, self.findings) = Default::default();
        Ok(())
    }

    /// Whether the rank has named `pid` as its Python process.
    pub fn claims(&self, pid: u32) -> bool {
        self.words.pid == pid
    }

    pub fn tell(&mut self, order: &RankOrder<'_>) {
        self.line.iter_mut().for_each(|line| line.send(order));
    }

    /// Marks the rank to be ended. The training API catches SIGTERM, so it must be told that the signal is
    /// meant to end the rank.
    pub fn mark_to_stop(&mut self, signal: Signal) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            self.tell(&RankOrder::Stop { signal });
        }
    }

    pub fn is_parked(&self) -> bool {
        let parked = self.line.as_ref().is_some_and(|line| line.stage() == TrainingStage::Parked);
        parked && !self.is_stopping && self.exit.is_none()
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen_since.is_some()
    }

    pub fn has_beaten(&self) -> bool {
        self.beat_at.is_some()
    }

    /// The facts whose change is reported to the controller at once.
    pub fn outline(&self) -> [bool; 6] {
        let Counters { resumed, waiting_since, exiting, .. } = self.words;
        [
            self.has_beaten(),
            self.checkpoint.is_some(),
            resumed,
            waiting_since.is_some(),
            exiting,
            self.lingers,
        ]
    }

    /// Whether a signal now would leave a checkpoint half written, or cut short what a failed script does on its
    /// way out, such as uploading its logs.
    pub fn is_saving(&self) -> bool {
        let words = self.page.words();
        let goes_on = words.raised.is_none() && !words.exiting && words.last_beat < words.wrote_at;
        let lingers = goes_on && monotonic() < words.wrote_at + SAVE_LINGER;
        let has_worked = self.sampled_at.saturating_sub(self.work.at) < LINGER_MIN;
        let cleans_up = self.lingers && (words.in_exit_handlers || has_worked);
        (words.writing || lingers || cleans_up) && self.is_alive(words.pid)
    }

    /// The signal that the script handled, if that is why it has ended.
    fn obeyed(&self) -> Option<Signal> {
        let (signal, at) = self.words.handled?;
        let worked_at = if self.words.steps > 0 { self.words.last_beat } else { monotonic() };
        let steps_since = self.words.steps.checked_sub(self.words.steps_at_signal);
        let is_next_step = self.words.steps > 0 && steps_since <= Some(STEPS_TO_OBEY_MAX);
        (is_next_step || worked_at <= at + self.grace).then_some(signal)
    }

    /// Reads the signs that are cheap enough for every tick.
    pub fn sample(&mut self, now: Now) {
        if self.exit.is_some() {
            return;
        }
        let floor = std::mem::replace(&mut self.sampled_at, now.awake);
        let before = std::mem::replace(&mut self.words, self.page.words());
        if self.words.last_beat != before.last_beat {
            self.first_beat_at.get_or_insert(now.place(self.words.first_beat, floor));
            self.beat(now.place(self.words.last_beat, floor));
            self.mark_rate();
        }
        if self.words.saved != before.saved {
            self.checkpoint = self.page.checkpoint().or(self.checkpoint.take());
        }
        let heartbeat =
            fs::metadata(&self.heartbeat_file).and_then(|metadata| metadata.modified()).ok();
        if heartbeat.is_some() && std::mem::replace(&mut self.heartbeat, heartbeat) != heartbeat {
            // The file's own time shows whether a traceback came before this beat or after it.
            let age = heartbeat.and_then(|at| at.elapsed().ok()).unwrap_or_default();
            let at = now.awake.saturating_sub(age).max(floor);
            self.first_beat_at.get_or_insert(at);
            self.beat(at);
        }
        let printed_at =
            self.stdout.tail(|tail| tail.printed_at).max(self.stderr.tail(|tail| tail.printed_at));
        self.printed.update(printed_at, now, floor);
        self.traceback.update(
            self.words.raised.or(self
                .stderr
                .tail(|tail| tail.traceback_at)
                .filter(|&at| at > self.words.handled_until)),
            now,
            floor,
        );

        let python = self.python_pid();
        self.python_seen_at = python.map_or(self.python_seen_at, |_| now.awake);
        let patience = if python == self.pid { LINGER_MIN } else { LINGER_IN_SHELL_MIN };
        let has_ended = self.words.ended.is_some_and(|at| monotonic() >= at + patience);
        self.lingers = has_ended && python.is_some() && (self.lingers || !self.is_stopping);
        let python = python.filter(|&python| Some(python) != self.pid);
        let states: Vec<char> = self
            .pid
            .into_iter()
            .chain(python)
            .filter_map(process::stat)
            .map(|stat| stat.state)
            .collect();
        self.held |=
            states.contains(&'t') || self.stdout.is_held_back() || self.stderr.is_held_back();
        self.frozen_since = states.contains(&'T').then(|| self.frozen_since.unwrap_or(now.awake));
    }

    fn mark_rate(&mut self) {
        let (mark, [_, (steps, at)]) = ((self.words.steps, self.words.last_beat), self.rate_marks);
        if steps == 0 || mark.0 < steps {
            self.rate_marks = [mark; 2];
        } else if mark.0 > steps && mark.1 >= at + RATE_SPAN {
            self.rate_marks = [(steps, at), mark];
        }
    }

    fn step_time(&self) -> Option<Duration> {
        let (steps, at) = self.rate_marks[0];
        let count = u32::try_from(self.words.steps.checked_sub(steps)?).ok()?;
        self.words.last_beat.saturating_sub(at).checked_div(count)
    }

    fn beat(&mut self, at: Duration) {
        self.gap_max = self.gap_max.max(at.saturating_sub(self.beat_at.unwrap_or(at)));
        self.beat_at = self.beat_at.max(Some(at));
    }

    /// Lists all the rank's processes, and checks whether they are using CPU or doing I/O.
    pub fn survey(&mut self, now: Now, oom: &mut OomWatch) {
        let Some(pid) = self.live_pid() else { return };
        let main = self.python_pid().unwrap_or(pid);
        self.held |= process::is_traced(main);
        let span = now.since(self.work.surveyed_at);
        if span < SURVEY_SPAN_MIN {
            return;
        }
        self.oom_counter = oom.track(main).or(self.oom_counter.take());
        self.family = process::trees(vec![pid]);
        let cpu: u64 =
            self.family.iter().filter_map(|&pid| process::stat(pid)).map(|stat| stat.cpu).sum();
        let bytes: u64 = self.family.iter().map(|&pid| process::bytes_moved(pid)).sum();
        let cpu_percent =
            u128::from(cpu.saturating_sub(self.work.cpu + 1)) * 1000 / span.as_millis();
        let bytes_per_second =
            u128::from(bytes.saturating_sub(self.work.bytes)) * 1000 / span.as_millis();
        let working =
            cpu_percent >= WORK_CPU_PERCENT_MIN || bytes_per_second >= WORK_BYTES_PER_SECOND_MIN;
        self.work = Work {
            at: if working { now.awake } else { self.work.at },
            surveyed_at: now.awake,
            cpu,
            bytes,
        };
    }

    /// Begins the rank's answer to a probe.
    pub fn probe(&mut self, stacks: bool, workers: bool, now: Now) {
        let was_held_before = std::mem::replace(&mut self.was_held, std::mem::take(&mut self.held));
        if self.exit.is_some() {
            return;
        }
        self.page.clear_stack();
        (self.inquiry, self.findings) = Default::default();
        // Any signal would trip a debugger.
        let is_free =
            |&pid: &u32| stacks && self.frozen_since.is_none() && !process::is_traced(pid);
        let Some(python) = self.python_pid().filter(is_free) else { return };
        let mut signalled = if workers { process::trees(vec![python]) } else { vec![python] };
        // The signal would cut a write short, and `python -u` then drops the rest. A rank that was blocked on
        // its reader until just now is probably in a write.
        signalled.retain(|&pid| {
            !(self.was_held
                || was_held_before
                || process::is_writing(pid)
                || process::is_traced(pid))
        });
        self.inquiry = Some(Inquiry::begin(&self.page, python, signalled, now));
    }

    /// Returns whether the rank's answer to the probe is whole.
    pub fn advance_probe(&mut self, now: Now) -> bool {
        let page = &self.page;
        if let Some(inquiry) = self.inquiry.take_if(|inquiry| inquiry.advance(page, now)) {
            self.findings = inquiry.findings;
        }
        self.inquiry.is_none()
    }

    /// The stack and the inspection to report. What a rank has left at its end goes before what it said earlier.
    fn findings(&self) -> Findings {
        let last = self.page.has_last_report().then(|| Findings::of_page(&self.page)).flatten();
        let Findings { stack, inspection } = self.findings.clone();
        let written = self.page.stack();
        let stack = match self.words.raised {
            Some(_) => written,
            None if written.contains("Fatal Python error") => stack::of_crash(&written),
            // Only the stack of a crash says anything about an exit.
            None if self.exit.is_some() => String::new(),
            None => stack,
        };
        Findings { stack, inspection: last.map_or(inspection, |last| last.inspection) }
    }

    pub fn ended(&mut self, end: End, asked: bool, now: Now, oom: &mut OomWatch) {
        self.stdout.drain();
        self.stderr.drain();
        self.sample(now);
        (self.inquiry, self.lingers) = (None, self.lingers && asked);
        let killed = [End::Signal(Signal::KILL), End::Code(128 + Signal::KILL.0)].contains(&end);
        let lost_worker = || {
            self.stderr.tail(|tail| {
                memchr::memmem::find(tail.bytes(), b"killed by signal: Killed").is_some()
            })
        };
        let suspect = !asked && end != End::Code(0) && (killed || lost_worker());
        self.family.extend(self.pid.into_iter().chain([self.words.pid]));
        let oom = suspect.then(|| oom.explain(&self.family, self.oom_counter.as_deref())).flatten();
        self.words.exiting &= now.since(self.python_seen_at) <= SHELL_EXIT_MAX;
        // After the exit, a handled signal is kept only if it explains the exit.
        self.words.handled = self.words.handled.filter(|_| self.obeyed().is_some());
        self.exit = Some(Exit { end, ago: now.awake, asked, oom });
        self.frozen_since = None;
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.exit.as_ref().is_some_and(|exit| exit.oom.is_some())
    }

    pub fn has_failed(&self) -> bool {
        self.exit.as_ref().is_some_and(|exit| !exit.asked && exit.end != End::Code(0))
            || self.line.as_ref().is_some_and(Line::has_failed)
            || self.lingers
    }

    /// The rank's status. It includes the last output and the stack only if `redactor` is given.
    pub fn status(&self, now: Now, suspended: bool, redactor: Option<&Redactor>) -> RankStatus {
        let ago = |at: Option<Duration>| at.map(|at| now.since(at));
        let waiting_for = self.words.waiting_since.map(|since| monotonic().saturating_sub(since));
        let has_exited = self.exit.is_some();
        let text = |stream: &Stream| {
            let tail = redactor.map(|redactor| stream.tail(|tail| tail.redacted(redactor)));
            remuster_core::text::without_colours(&tail.unwrap_or_default())
        };
        // An error that has ended the script is not outlived, though a thread may beat on.
        let is_open = |&at: &Duration| self.words.ended.is_some() || Some(at) >= self.beat_at;
        let findings =
            redactor.map(|redactor| self.findings().redacted(redactor)).unwrap_or_default();
        let awaits_peers_since = self
            .words
            .awaits_peers_since
            .filter(|&since| !has_exited && since > self.words.last_beat);
        RankStatus {
            rank: self.rank,
            pid: self.pid,
            progress: Progress {
                steps: self.words.steps,
                resumed_from: self.words.resumed_from,
                first_beat_ago: ago(self.first_beat_at),
                beat_ago: ago(self.beat_at),
                gap_max: self.gap_max,
                output_ago: ago(self.printed.at),
                output_loops: self.stdout.tail(|tail| tail.loops)
                    || self.stderr.tail(|tail| tail.loops),
                work_ago: now.since(self.work.at),
                uses_torch: self.words.uses_torch,
                own_time: self.words.own_time,
                step_time: self.step_time(),
                awaits_peers_for: awaits_peers_since.map(|since| monotonic().saturating_sub(since)),
            },
            frozen_for: ago(self.frozen_since),
            held: suspended || self.held || self.was_held || waiting_for.is_some(),
            exiting: self.words.exiting && (has_exited || self.python_pid().is_some()),
            obeyed: match self.words.handled {
                Some((signal, _)) if has_exited => Some(signal),
                _ => self.obeyed().filter(|_| self.words.exiting),
            },
            error_is_final: self.words.error_is_final,
            lingers: self.lingers,
            saves: Saves {
                newest: self.checkpoint.clone(),
                resumed: self.words.resumed,
                waiting_for,
                saved_before_steps: self.words.saved_before_steps,
                died_writing: has_exited && self.words.writing,
            },
            exit: self.exit.as_ref().map(|exit| Exit { ago: now.since(exit.ago), ..exit.clone() }),
            traceback_ago: ago(self.traceback.at.filter(is_open)),
            training: self.line.as_ref().map(|line| line.status(now)),
            stderr: text(&self.stderr),
            stdout: text(&self.stdout),
            stack: findings.stack,
            inspection: findings.inspection.map(Box::new),
        }
    }
}
