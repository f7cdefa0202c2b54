//! Reads one stream of one rank, in whole lines where it can, so that ranks do not garble each other.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

use super::route::{Origin, Route};
use super::tail::Tail;
use super::{Channel, Output};

/// A prompt or a progress bar ends in no newline, and must still appear promptly.
const PARTIAL_LINE_WAIT: Duration = Duration::from_millis(100);
const READ_BYTES: usize = 64 << 10;
/// Empties the largest pipe, and returns even if a leftover process keeps filling it.
const DRAIN_READS_MAX: usize = 32;

pub struct Stream {
    reader: Arc<Reader>,
    task: AbortHandle,
}

struct Reader {
    fd: AsyncFd<OwnedFd>,
    state: Mutex<State>,
}

struct State {
    route: Route,
    tail: Tail,
    partial: Vec<u8>,
    partial_since: Option<Instant>,
}

impl Stream {
    /// Returns the stream, and the descriptor that the rank is to write to.
    pub fn open(
        output: &Arc<Output>,
        origin: Origin,
        channel: Channel,
    ) -> io::Result<(Stream, OwnedFd)> {
        let route = Route::new(output, origin, channel);
        let terminal = route.is_direct().then(|| match channel {
            Channel::Stdout => terminal_like(io::stdout().as_fd()),
            Channel::Stderr => terminal_like(io::stderr().as_fd()),
        });
        let (ours, theirs) =
            terminal.and_then(Result::ok).map_or_else(|| pipe_with(PipeFlags::CLOEXEC), Ok)?;
        fcntl_setfl(&ours, OFlags::NONBLOCK)?;
        let state =
            State { route, tail: Tail::default(), partial: Vec::new(), partial_since: None };
        // SAFETY: an `OwnedFd` stays open and the same for as long as it is registered.
        let fd = unsafe { AsyncFd::register(ours) }?;
        let reader = Arc::new(Reader { fd, state: Mutex::new(state) });
        let task = tokio::spawn(reader.clone().pump(output.clone(), channel)).abort_handle();
        Ok((Stream { reader, task }, theirs))
    }

    /// Attributes the rank's further output to `origin`.
    pub fn reroute(&self, output: &Arc<Output>, origin: Origin, channel: Channel) {
        self.drain();
        self.reader.lock().route = Route::new(output, origin, channel);
    }

    pub fn pass_through(&self, passes: bool) {
        self.drain();
        self.reader.lock().route.passes_through = passes;
    }

    /// Reads all that the rank has written so far.
    pub fn drain(&self) {
        (0..DRAIN_READS_MAX).take_while(|_| matches!(self.reader.read(), Ok(1..))).for_each(drop);
        self.reader.lock().emit_all();
    }

    /// Whether the rank's writes may be waiting for a reader.
    pub fn is_held_back(&self) -> bool {
        self.reader.lock().route.is_held_back()
    }

    pub fn tail<T>(&self, look: impl FnOnce(&mut Tail) -> T) -> T {
        look(&mut self.reader.lock().tail)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.task.abort();
        self.drain();
    }
}

/// If `console` is a terminal, gives the rank one too, so that it keeps its colours and bars.
fn terminal_like(console: BorrowedFd<'_>) -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let size = termios::tcgetwinsize(console)?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    let mut modes = termios::tcgetattr(&theirs)?;
    modes.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&theirs, size)?;
    Ok((ours, theirs))
}

impl Reader {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn pump(self: Arc<Reader>, output: Arc<Output>, channel: Channel) {
        loop {
            output.wait_for_space(channel).await;
            let since = self.lock().partial_since;
            tokio::select! {
                biased;
                Ok(mut ready) = self.fd.readable() => match self.read() {
                    Ok(1..) => tokio::task::yield_now().await,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => ready.clear_ready(),
                    // A terminal reports its end as an error.
                    _ => return self.lock().emit_all(),
                },
                () = sleep_until(since.unwrap_or_else(Instant::now) + PARTIAL_LINE_WAIT), if since.is_some() => {
                    self.lock().emit_all();
                }
            }
        }
    }

    fn read(&self) -> io::Result<usize> {
        let mut buffer = [const { std::mem::MaybeUninit::uninit() }; READ_BYTES];
        let (bytes, _) = rustix::io::read(self.fd.get_ref(), &mut buffer)?;
        let mut state = self.lock();
        state.partial.extend(&*bytes);
        match memchr::memrchr2(b'\n', b'\r', bytes) {
            Some(last) => {
                let whole = state.partial.len() - (bytes.len() - last - 1);
                state.emit(whole);
            }
            None if state.partial.len() >= READ_BYTES => state.emit_all(),
            None => {}
        }
        if !state.partial.is_empty() {
            state.partial_since.get_or_insert_with(Instant::now);
        }
        Ok(bytes.len())
    }
}

impl State {
    fn emit_all(&mut self) {
        self.emit(self.partial.len());
    }

    fn emit(&mut self, length: usize) {
        if length > 0 {
            self.tail.take_in(&self.partial[..length]);
            self.route.deliver(&self.partial[..length]);
            self.partial.drain(..length);
        }
        self.partial_since = None;
    }
}
