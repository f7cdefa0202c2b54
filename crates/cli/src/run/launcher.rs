//! The foreground process. It passes signals on, and starts the controller or the agent again if
//! either dies.
//!
//! It and the agent each clean up if the other is killed, so that no rank outlives the job.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_agent::config::Control;
use remuster_agent::process;
use remuster_agent::signals::{CHILD, FILE_TOO_LARGE, Signals};
use remuster_controller::Outcome;
use remuster_core::Signal;
use remuster_core::node::End;
use tokio::time::{Instant, sleep_until};

use super::plan::Plan;
use crate::error::{Result, say};

/// Above this many deaths in a minute, an agent or a controller is not going to work.
const AGENT_DEATHS_MAX: usize = 20;
/// A controller that has died this soon after starting is given this long before the next try.
const CONTROLLER_PAUSE: Duration = Duration::from_millis(200);
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(60);

/// From here on, signals wait for [`supervise`] instead of killing this process.
pub fn catch_signals(ending: &[Signal]) -> io::Result<Signals> {
    let others = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT, CHILD, FILE_TOO_LARGE];
    Signals::catch(Signal::ENDING.iter().chain(&others).chain(ending).copied())
}

pub async fn supervise(plan: Plan, mut signals: Signals) -> Result<Outcome> {
    process::adopt_orphans()?;
    // The socket outlives any one controller, so the agent can always connect at once.
    let listener =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&plan.agent.controller)?)?;
    // A shell that has replaced itself with this process may have left children to it.
    let foreign = process::children(std::process::id());
    let mut launcher = Launcher {
        plan,
        listener,
        foreign,
        controller: None,
        controller_at: Instant::now(),
        agent: None,
        agent_deaths: Vec::new(),
        interrupt: None,
    };
    launcher.start_controller()?;
    launcher.start_agent()?;
    while launcher.agent.is_some() {
        tokio::select! {
            signal = signals.next() => launcher.handle_signal(signal)?,
            () = sleep_until(launcher.controller_at), if launcher.controller.is_none() => launcher.start_controller()?,
        }
    }
    let outcome = launcher.dismiss_controller().or_else(|_| launcher.dismiss_controller());
    Ok(outcome.map_err(|error| {
        io::Error::other(format!("the controller did not say how the job ended: {error}"))
    })?)
}

struct Helper {
    pid: u32,
    socket: UnixStream,
}

impl Helper {
    fn start(
        role: &str,
        kept: &[BorrowedFd<'_>],
        configure: impl FnOnce(&mut Command),
    ) -> io::Result<Helper> {
        let (socket, theirs) = UnixStream::pair()?;
        // This path still works after the binary has been upgraded or removed.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("remuster").args([role, "--launcher-fd", &theirs.as_raw_fd().to_string()]);
        configure(&mut command);
        let pid = process::spawn(&mut command, &[kept, &[theirs.as_fd()]].concat(), false)?;
        Ok(Helper { pid, socket })
    }

    /// A helper that cannot be written to has died, which its exit will show.
    fn send(&self, message: &impl serde::Serialize) {
        if let Ok(line) = serde_json::to_string(message) {
            let _ = (&self.socket).write_all(format!("{line}\n").as_bytes());
        }
    }
}

struct Launcher {
    plan: Plan,
    listener: UnixListener,
    foreign: Vec<u32>,
    controller: Option<Helper>,
    /// The earliest time to start another controller.
    controller_at: Instant,
    agent: Option<Helper>,
    agent_deaths: Vec<Instant>,
    interrupt: Option<Signal>,
}

impl Launcher {
    fn start_controller(&mut self) -> io::Result<()> {
        self.controller_at = Instant::now() + CONTROLLER_PAUSE;
        let helper = Helper::start("controller", &[self.listener.as_fd()], |command| {
            command.args([
                "--listener-fd",
                &self.listener.as_raw_fd().to_string(),
                "--job",
                &self.plan.uid,
            ]);
            command
                .args(["--log-bytes-max", &self.plan.home_log_bytes_max.to_string(), "--home"])
                .arg(self.plan.home.path());
            command.stdin(Stdio::null()).stdout(Stdio::null());
        })?;
        self.controller = Some(helper);
        Ok(())
    }

    fn start_agent(&mut self) -> io::Result<()> {
        self.plan.agent.incarnation += 1;
        let agent = Helper::start("agent", &[], |_| {})?;
        agent.send(&self.plan.agent);
        self.interrupt.iter().for_each(|&signal| agent.send(&Control::Interrupt(signal)));
        self.agent = Some(agent);
        Ok(())
    }

    fn tell_agent(&self, control: Control) {
        self.agent.iter().for_each(|agent| agent.send(&control));
    }

    fn handle_signal(&mut self, signal: Signal) -> io::Result<()> {
        match signal {
            CHILD => return self.reap(),
            FILE_TOO_LARGE => {}
            Signal::TSTP => {
                self.tell_agent(Control::Suspend);
                process::signal(std::process::id(), Signal::STOP);
            }
            Signal::CONT => self.tell_agent(Control::Resume),
            // Only a person repeats this. Schedulers repeat SIGTERM, and still mean the grace period.
            Signal::INT if self.interrupt == Some(Signal::INT) => self.tell_agent(Control::Kill),
            _ if self.plan.ending.contains(&signal) => {
                let first = *self.interrupt.get_or_insert(signal);
                self.tell_agent(Control::Interrupt(first));
            }
            _ => self.tell_agent(Control::Forward(signal)),
        }
        Ok(())
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Some((pid, end)) = process::reap() {
            if self.controller.take_if(|controller| controller.pid == pid).is_some() {
                // One that fails by itself has said why, and is likely to fail again.
                if matches!(end, End::Code(_)) {
                    self.controller_at = Instant::now() + 25 * CONTROLLER_PAUSE;
                }
            } else if self.agent.take_if(|agent| agent.pid == pid).is_some() && end != End::Code(0)
            {
                self.replace_agent()?;
            }
        }
        Ok(())
    }

    fn replace_agent(&mut self) -> io::Result<()> {
        let spared = [
            &self.foreign[..],
            self.controller.as_ref().map(|controller| controller.pid).as_slice(),
        ]
        .concat();
        let left = process::sweep(&spared, self.plan.agent.kill_timeout);
        self.agent_deaths.retain(|at| at.elapsed() < Duration::from_secs(60));
        self.agent_deaths.push(Instant::now());
        if !left.is_empty() {
            say(&format!("remuster: the agent died, and its processes {left:?} outlived SIGKILL"));
        } else if self.agent_deaths.len() < AGENT_DEATHS_MAX {
            self.start_agent()?;
        }
        Ok(())
    }

    fn dismiss_controller(&mut self) -> io::Result<Outcome> {
        if self.controller.is_none() {
            self.start_controller()?;
        }
        let Helper { pid, mut socket } = self.controller.take().ok_or(io::ErrorKind::NotFound)?;
        let mut json = Vec::new();
        let read = socket
            .shutdown(Shutdown::Write)
            .and_then(|()| socket.set_read_timeout(Some(OUTCOME_TIMEOUT)))
            .and_then(|()| socket.read_to_end(&mut json));
        process::kill_and_reap(pid);
        read?;
        Ok(serde_json::from_slice(&json)?)
    }
}
