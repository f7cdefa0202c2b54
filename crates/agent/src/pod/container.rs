//! One container of a pod, over all its runs.

use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::manifest::Restart;
use remuster_core::model::node::End;
use remuster_core::model::pod::Failure;
use remuster_core::model::time::Backoff;
use remuster_protocol::accept::exhaustion;
use tokio::time::Instant;

use super::Program;
use super::probe::Prober;
use crate::oom::OomWatch;
use crate::output::{Channel, Origin, Output, Stream};
use crate::process;

/// The delay before a container's restart. The first restart has none, and after that it doubles.
const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(30) };
/// A run this long starts the back-off afresh.
const SETTLED_AFTER: Duration = Duration::from_secs(600);
const EXHAUSTED_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Container {
    program: Program,
    is_remuster: bool,
    restart: Restart,
    output: Arc<Output>,
    origin: Origin,
    state: State,
    runs: u32,
    /// The number of restarts since the last run that lasted `SETTLED_AFTER`.
    unsettled: u32,
    last_pid: Option<u32>,
    failure: Option<(Instant, Failure)>,
    /// What keeps the container from starting, if the supervisor lacks a resource.
    holdup: Option<String>,
}

enum State {
    /// The container starts at this time, or with `None` as soon as its turn comes.
    Waiting(Option<Instant>),
    Running(Run),
    /// The container has ended. Its run is kept so that the output of its children is still read.
    Done(#[expect(dead_code, reason = "held, and never looked at")] Option<Run>),
}

struct Run {
    pid: u32,
    began_at: Instant,
    streams: [Stream; 2],
    oom_counter: Option<PathBuf>,
    prober: Prober,
}

impl Container {
    pub fn new(
        program: Program,
        restart: Restart,
        output: Arc<Output>,
        origin: Origin,
    ) -> Container {
        Container {
            program,
            is_remuster: false,
            restart,
            output,
            origin,
            state: State::Waiting(None),
            runs: 0,
            unsettled: 0,
            last_pid: None,
            failure: None,
            holdup: None,
        }
    }

    pub fn of_remuster(self) -> Container {
        Container { is_remuster: true, ..self }
    }

    pub fn pid(&self) -> Option<u32> {
        self.last_pid.filter(|_| matches!(self.state, State::Running(_)))
    }

    pub fn last_pid(&self) -> Option<u32> {
        self.last_pid
    }

    pub fn has_run(&self) -> bool {
        self.runs > 0
    }

    pub fn restarts(&self) -> u32 {
        self.runs.saturating_sub(1)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done(_))
    }

    pub fn has_failed(&self) -> bool {
        self.is_done() && self.failure.is_some()
    }

    pub fn is_ready(&self) -> bool {
        match &self.state {
            State::Running(run) => run.prober.is_ready(),
            _ => self.is_done() && self.failure.is_none(),
        }
    }

    pub fn failure(&self) -> Option<(Instant, &Failure)> {
        self.failure.as_ref().map(|(at, failure)| (*at, failure))
    }

    pub fn holdup(&self) -> Option<&str> {
        let backs_off = matches!(self.state, State::Waiting(_)) && self.failure.is_some();
        self.holdup
            .as_deref()
            .or(backs_off.then_some("it has failed, and is restarted after a pause"))
    }

    pub fn wake_at(&self) -> Option<Instant> {
        match &self.state {
            State::Waiting(at) => *at,
            State::Running(run) => run.prober.wake_at(),
            State::Done(_) => None,
        }
    }

    pub async fn advance(&mut self, oom: &mut OomWatch) {
        if matches!(self.state, State::Waiting(at) if at.is_none_or(|at| at <= Instant::now())) {
            let started = self.start(oom);
            let lack = started.as_ref().err().and_then(exhaustion);
            self.holdup = lack.map(|lack| format!("its supervisor is {lack}"));
            self.runs += u32::from(self.holdup.is_none());
            match started {
                Err(_) if self.holdup.is_some() => {
                    self.state = State::Waiting(Some(Instant::now() + EXHAUSTED_PAUSE));
                }
                Ok(run) => (self.last_pid, self.state) = (Some(run.pid), State::Running(run)),
                Err(error) => self.ended(None, Some(self.unstartable(&error))),
            }
        }
        if let State::Running(run) = &mut self.state {
            run.prober.advance(|words| command(&self.program, words)).await;
        }
    }

    fn start(&self, oom: &mut OomWatch) -> io::Result<Run> {
        let (stdout, to_stdout) = Stream::open(&self.output, self.origin, Channel::Stdout)?;
        let (stderr, to_stderr) = Stream::open(&self.output, self.origin, Channel::Stderr)?;
        let own = self.is_remuster.then(|| "/proc/self/exe".to_owned());
        let words: Vec<String> = own.into_iter().chain(self.program.command.clone()).collect();
        let mut command = command(&self.program, &words);
        if self.is_remuster {
            command.arg0("remuster");
        }
        let pid = process::spawn(command.stdout(to_stdout).stderr(to_stderr), &[], true)?;
        let (began_at, prober) =
            (Instant::now(), Prober::new(self.program.readiness.clone(), self.program.is_instance));
        Ok(Run { pid, began_at, streams: [stdout, stderr], oom_counter: oom.track(pid), prober })
    }

    /// The failure of a container that could not start, with the exit code that a shell would give.
    fn unstartable(&self, error: &io::Error) -> Failure {
        let reason = match self.program.directory.as_ref().filter(|d| !Path::new(d).is_dir()) {
            Some(directory) => format!("could not start: there is no directory {directory}"),
            None => format!(
                "could not start `{}`: {error}",
                self.program.command.first().map_or("", |word| word)
            ),
        };
        let reason = self.output.redactor.text(reason.as_bytes());
        self.output.notice(self.origin.attempt, &reason, true);
        let end = End::Code(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
        Failure {
            end,
            reason: Some(reason),
            oom: None,
            stderr: String::new(),
            stdout: String::new(),
        }
    }

    /// Handles the exit of any child. If the pod was `asked` to stop, no exit counts as a failure.
    pub fn handle_exit(&mut self, pid: u32, end: End, asked: bool, oom: &mut OomWatch) {
        let State::Running(run) = &mut self.state else { return };
        if run.pid != pid {
            return run.prober.handle_exit(pid, end);
        }
        let [stdout, stderr] = run.streams.each_ref().map(|stream| {
            stream.drain();
            stream.tail(|tail| tail.redacted(&self.output.redactor))
        });
        let killed = end.code() == End::Signal(Signal::KILL).code();
        let oom = killed.then(|| oom.explain(&[pid], run.oom_counter.as_deref())).flatten();
        let failure = Failure { end, reason: None, oom, stderr, stdout };
        let State::Running(run) = std::mem::replace(&mut self.state, State::Done(None)) else {
            return;
        };
        if asked {
            self.state = State::Done(Some(run));
        } else {
            self.ended(Some(run), Some(failure).filter(|_| end != End::Code(0)));
        }
    }

    fn ended(&mut self, run: Option<Run>, failure: Option<Failure>) {
        let again = match self.restart {
            Restart::Never => false,
            Restart::OnFailure => failure.is_some(),
            Restart::Always => true,
        };
        self.failure = failure.map(|failure| (Instant::now(), failure));
        if !again {
            return self.state = State::Done(run);
        }
        if let Some(run) = run {
            let own = |&pid: &u32| process::stat(pid).is_some_and(|stat| stat.session == run.pid);
            let left = process::children(std::process::id()).into_iter().filter(own).collect();
            process::trees(left).into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
            if run.began_at.elapsed() >= SETTLED_AFTER {
                self.unsettled = 0;
            }
        }
        self.state = State::Waiting(Some(Instant::now() + BACKOFF.after(self.unsettled)));
        self.unsettled = self.unsettled.saturating_add(1);
    }

    /// Reads the last of the container's output, and marks it as done.
    pub fn close(&mut self) {
        self.state = State::Done(None);
    }
}

fn command(program: &Program, words: &[String]) -> Command {
    let mut command = Command::new(words.first().map_or("", |word| word));
    command.args(words.iter().skip(1)).envs(program.env.iter().cloned()).stdin(Stdio::null());
    if let Some(directory) = &program.directory {
        command.current_dir(directory);
    }
    command
}
