//! Watches the engine from the API's thread, in case it gets stuck. A server can exit at any moment and lose
//! nothing, so the remedy is to exit or to re-execute the server.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use remuster_agent::descriptors;
use remuster_agent::signals::Signals;
use remuster_controller::server::Handle;
use remuster_core::Signal;
use tokio::time::{sleep, timeout};

const ASK_EVERY: Duration = Duration::from_secs(2);
/// Silence is counted in ticks, so that time in which this process was suspended does not count.
const TICK: Duration = Duration::from_secs(1);
/// An engine may wait 20 s for a database that another host has locked.
const SILENT_TICKS_MAX: u32 = 45;
/// How long a stopping engine gets, which is enough to give up a Kubernetes Lease.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn watch(engine: Handle) -> io::Result<()> {
    let mut signals = Signals::catch(Signal::ENDING)?;
    tokio::select! {
        () = await_silence(&engine) => {
            announce("WARNING: the engine is stuck, so the server starts again; jobs go on").await;
            descriptors::restore_limit();
            let mut arguments = std::env::args_os();
            let name = arguments.next().unwrap_or_default();
            let _ = Command::new("/proc/self/exe").arg0(name).args(arguments).exec();
        }
        _ = signals.next() => {
            sleep(STOP_TIMEOUT).await;
            announce("the engine is stuck, so the server ends without it; jobs go on").await;
        }
    }
    std::process::exit(1)
}

async fn await_silence(engine: &Handle) {
    loop {
        sleep(ASK_EVERY).await;
        let mut answer = std::pin::pin!(engine.store_error());
        let mut silent_ticks = 0;
        while timeout(TICK, &mut answer).await.is_err() {
            silent_ticks += 1;
            if silent_ticks == SILENT_TICKS_MAX {
                return;
            }
        }
    }
}

/// Logs a message with a timeout, since the engine may be stuck in a write to the same stream.
async fn announce(text: &'static str) {
    let _ = timeout(TICK, tokio::task::spawn_blocking(|| super::log(text))).await;
}
