//! Several signals as one stream.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use remuster_core::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::wrappers::SignalStream;
use tokio_stream::{StreamExt, StreamMap};

use crate::process;

pub const CHILD: Signal = Signal(libc::SIGCHLD);
/// Caught so that a write past `ulimit -f` fails like one to a full disk, instead of killing.
pub const FILE_TOO_LARGE: Signal = Signal(libc::SIGXFSZ);

/// A scheduler signals all the processes of a job, one by one. A rank or a task may end of that, and
/// even with code 0, this long before its agent has the signal.
pub(crate) const SWEEP_TIMEOUT: Duration = Duration::from_millis(250);

/// Read before any signal is caught, since a handler hides that its signal was ignored.
static UNDER_NOHUP: LazyLock<bool> =
    LazyLock::new(|| process::ignores(std::process::id(), Signal::HUP));

pub struct Signals(StreamMap<i32, SignalStream>);

impl Signals {
    /// Under `nohup`, SIGHUP is left ignored, for this process and all that it starts.
    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Signals> {
        Signals::catch_despite_nohup(heeded(signals))
    }

    /// For a process that must know of a hangup, but does not end of one.
    pub fn catch_despite_nohup(signals: impl IntoIterator<Item = Signal>) -> io::Result<Signals> {
        LazyLock::force(&UNDER_NOHUP);
        let streams = signals
            .into_iter()
            .map(|s| Ok((s.0, SignalStream::new(signal(SignalKind::from_raw(s.0))?))));
        Ok(Signals(streams.collect::<io::Result<_>>()?))
    }

    pub async fn next(&mut self) -> Signal {
        match self.0.next().await {
            Some((number, ())) => Signal(number),
            None => std::future::pending().await,
        }
    }
}

fn heeded(signals: impl IntoIterator<Item = Signal>) -> impl Iterator<Item = Signal> {
    signals.into_iter().filter(|&own| own != Signal::HUP || !*UNDER_NOHUP)
}

/// Lets these end the process again, unless they were ignored all along.
pub fn restore(signals: impl IntoIterator<Item = Signal>) {
    for signal in heeded(signals).filter(|&own| !process::ignores(std::process::id(), own)) {
        // SAFETY: the default action runs no code of this process.
        unsafe { libc::signal(signal.0, libc::SIG_DFL) };
    }
}
