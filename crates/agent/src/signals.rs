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

/// A scheduler signals a job's processes one by one. So a rank or a task may exit, even with code 0, up to
/// this long before its agent gets the same signal.
pub(crate) const SWEEP_TIMEOUT: Duration = Duration::from_millis(250);

/// Read before any signal is caught, since a handler hides that its signal was ignored.
static UNDER_NOHUP: LazyLock<bool> =
    LazyLock::new(|| process::ignores(std::process::id(), Signal::HUP));

pub struct Signals(StreamMap<i32, SignalStream>);

impl Signals {
    /// Catches these signals. Under `nohup`, SIGHUP stays ignored, for this process and all that it starts.
    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Signals> {
        Signals::catch_despite_nohup(heeded(signals))
    }

    /// Catches these signals even under `nohup`, for a process that must know of a hangup but survives it.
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

/// Restores the default action of these signals, unless they were ignored all along.
pub fn restore(signals: impl IntoIterator<Item = Signal>) {
    for signal in heeded(signals).filter(|&own| !process::ignores(std::process::id(), own)) {
        // SAFETY: the default action runs no code of this process.
        unsafe { libc::signal(signal.0, libc::SIG_DFL) };
    }
}
