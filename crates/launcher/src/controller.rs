//! The controller's process, which a launcher starts, and restarts if it dies.

use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;

use remuster_agent::descriptors;
use remuster_agent::heartbeat::{self, Beat, Heartbeat, Line};
use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_controller::{Controller, Interrupt, Listeners, Outcome, Tenure, Term};
use remuster_core::Signal;
use remuster_core::model::id::Uid;
use remuster_protocol::secret::Tls;
use remuster_store::terms::{Holder, Terms};
use remuster_store::{Database, Home, StoreError};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

use crate::error::{Error, Result};
use crate::process::{inherited, runtime};

/// The first line that the launcher sends. After it, each line is an [`Interrupt`]. The controller answers with heartbeats,
/// and with the outcome once the launcher has closed its side. An outcome of `None` says that it has lost its term.
#[derive(Serialize, Deserialize)]
pub(crate) struct ControllerConfig {
    pub home: OsString,
    pub job: Uid,
    pub term: Option<Term>,
    pub log_bytes_max: u64,
    pub local_listeners: Vec<RawFd>,
    /// The descriptor of the TCP listener, and the secret that agents must know.
    pub remote_listener: Option<(RawFd, String)>,
}

pub fn main(launcher_fd: RawFd) -> Result<()> {
    let launcher = UnixStream::from(inherited(launcher_fd)?);
    launcher.set_nonblocking(true)?;
    descriptors::raise_limit();
    runtime(c"remuster-ctl")?.block_on(async {
        // A scheduler may signal every process of a job. The controller must stay to record the end.
        let _ignored = Signals::catch(Signal::ENDING.into_iter().chain([
            Signal::USR1,
            Signal::USR2,
            FILE_TOO_LARGE,
        ]))?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(launcher)?.into_split();
        let mut lines = BufReader::new(reader).lines();
        let config = serde_json::from_str(&lines.next_line().await?.unwrap_or_default())
            .map_err(io::Error::from)?;

        let ((interrupt, interrupts), (end, ended)) = (mpsc::channel(4), oneshot::channel());
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                interrupt.send(serde_json::from_str(&line).ok()?).await.ok()?;
            }
            Some(())
        });
        let beat = async {
            let (mut heartbeat, mut beat, mut ended) =
                (Heartbeat::default(), Beat::default(), ended);
            loop {
                heartbeat.send(writer.as_ref(), beat.clone());
                tokio::select! {
                    _ = &mut ended, if !beat.job_ended => beat.job_ended = true,
                    () = tokio::time::sleep(heartbeat::EVERY) => {}
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = control(config, interrupts, end) => outcome?,
            never = beat => never,
        };
        writer.write_all(&Line::Last(outcome).to_bytes()).await?;
        Ok(())
    })
}

async fn control(
    config: ControllerConfig,
    interrupts: mpsc::Receiver<Interrupt>,
    end: oneshot::Sender<()>,
) -> Result<Option<Outcome>> {
    let home = Home::new(config.home.into());
    let _alive = home.hold(&config.job);
    let begin = |term| Tenure::begin(Terms::of(&home, &config.job), term);
    let tenure = config.term.clone().map(begin).transpose()?;
    if let Some(tenure) = &tenure {
        tenure.await_predecessor().await;
    }
    let enter = || {
        let mut database = Database::open(&home)?;
        config.term.iter().try_for_each(|term| database.enter_term(&config.job, term.number))?;
        Ok::<_, StoreError>(database)
    };
    let database = loop {
        match enter() {
            Err(StoreError::Deposed) => return Ok(None),
            // The term is kept meanwhile, since any other node would wait for the same lock.
            Err(error)
                if error.is_busy()
                    && tenure.is_some()
                    && !interrupts.is_closed()
                    && interrupts.is_empty() =>
            {
                crate::say(
                    "remuster: waiting for the database, which a lost or frozen node may have locked",
                );
                tokio::time::sleep(heartbeat::EVERY).await;
            }
            entered => break entered.map_err(|error| Error::home(&home, error))?,
        }
    };
    let job = match database.load(&config.job).map_err(|error| Error::home(&home, error))? {
        Some(job) => job,
        // The job has ended, and its controller's node was lost before it could say so.
        None if config.term.is_some() => {
            return Ok(Terms::of(&home, &config.job).begin(&Holder::Closed(None)).map(|_| None)?);
        }
        None => return Err(io::Error::other("the job is not in the store").into()),
    };
    let remote =
        |(fd, secret): (RawFd, String)| io::Result::Ok((inherited(fd)?.into(), Tls::new(&secret)?));
    let listeners = Listeners {
        local: config
            .local_listeners
            .into_iter()
            .map(|fd| Ok(inherited(fd)?.into()))
            .collect::<io::Result<_>>()?,
        remote: config.remote_listener.map(remote).transpose()?,
        shared_port: None,
    };
    Ok(Controller { job, database, listeners, tenure, log_bytes_max: config.log_bytes_max }
        .run(interrupts, end)
        .await?)
}
