//! Lets a second Ctrl-C end a command whose own thread is stuck.

use std::io;
use std::time::Duration;

use remuster_agent::signals::Signals;
use remuster_core::Signal;
use tokio::sync::oneshot;

use crate::by_signal;
use crate::process::runtime;

/// After a second Ctrl-C, a command that is not stuck has cleaned up and exited within this time.
const PATIENCE: Duration = Duration::from_secs(2);

/// The watch ends when this is dropped.
pub struct Watch {
    _alive: oneshot::Sender<()>,
}

pub fn watch(before_exit: impl FnOnce() + Send + 'static) -> io::Result<Watch> {
    let (_alive, dropped) = oneshot::channel();
    let exit = async move {
        let mut signals = Signals::catch([Signal::INT])?;
        signals.next().await;
        signals.next().await;
        tokio::time::sleep(PATIENCE).await;
        before_exit();
        std::process::exit(by_signal(Some(Signal::INT)).into())
    };
    std::thread::Builder::new().spawn(move || -> io::Result<()> {
        runtime(c"remuster")?.block_on(async {
            tokio::select! {
                biased;
                _ = dropped => Ok(()),
                failed = exit => failed,
            }
        })
    })?;
    Ok(Watch { _alive })
}
