//! The dashboard and the webhook of a job in the foreground. They read the home, from a thread of
//! their own, so that neither can hold the job up.

use std::net::SocketAddr;
use std::thread::JoinHandle;
use std::time::Duration;

use remuster_controller::StorePoller;
use remuster_core::model::id::Uid;
use remuster_store::{Database, Home};
use remuster_web::webhook::{self, Address};
use tokio::sync::{broadcast, oneshot};

use crate::access::LoneDashboard;
use remuster_launcher::process::runtime;
use remuster_launcher::{Error, Result, say};

const HEADING: &str = "Watching";
const LOOK_EVERY: Duration = Duration::from_millis(250);
const EVENTS_MAX: usize = 1024;
/// How long the command waits for the webhook to take the last messages.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args, Clone, Default)]
#[group(id = "Observers")]
pub struct Args {
    /// Serve the dashboard while this runs, and print a link to it [default: 127.0.0.1:7410, or a free port]
    #[arg(long, value_name = "ADDR", num_args = 0..=1, require_equals = true, value_parser = crate::args::values::address, help_heading = HEADING)]
    dashboard: Option<Option<SocketAddr>>,
    #[command(flatten)]
    pub webhook: Webhook,
}

#[derive(clap::Args, Clone, Default)]
pub struct Webhook {
    /// Post incidents and the ends of jobs to this URL, as JSON
    #[arg(long, env = "REMUSTER_WEBHOOK", hide_env_values = true, value_name = "URL", help_heading = HEADING)]
    webhook: Option<String>,
}

impl Webhook {
    /// Parses the webhook's URL. This is not left to clap, whose error would print the secret in it.
    pub fn address(&self) -> Result<Option<Address>> {
        let url = self.webhook.as_deref().filter(|url| !url.trim().is_empty());
        url.map(str::parse).transpose().map_err(|why| {
            Error::input(
                format!("cannot use the webhook: {why}"),
                "check --webhook or REMUSTER_WEBHOOK",
            )
        })
    }
}

/// The observers' thread. Dropping this sends the last messages.
pub struct Observers(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

fn warn(text: &str) {
    say(&format!("remuster: {text}"));
}

impl Args {
    /// Starts the observers of a job that is recorded but has not begun. If they fail, the job goes on.
    pub fn watch(&self, home: &Home, uid: &Uid) -> Observers {
        let dashboard =
            self.dashboard.and_then(|address| match LoneDashboard::open(address, home) {
                Ok(dashboard) => {
                    warn(&format!("the dashboard is at {}", dashboard.link));
                    Some(dashboard)
                }
                Err(error) => {
                    warn(&format!(
                        "WARNING: there is no dashboard: {}",
                        error.into_refusal().error
                    ));
                    None
                }
            });
        let hook = self.webhook.address().ok().flatten().and_then(|address| {
            let hook = Hook::open(address, home, uid);
            hook.inspect_err(|error| warn(&format!("WARNING: the webhook is not used: {error}")))
                .ok()
        });
        if dashboard.is_none() && hook.is_none() {
            return Observers(None);
        }
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            let Ok(runtime) = runtime(c"remuster-watch") else { return };
            runtime.block_on(async {
                drop(dashboard.map(|dashboard| tokio::spawn(dashboard.serve())));
                match hook {
                    Some(hook) => hook.run(stopped).await,
                    None => drop(stopped.await),
                }
            });
            runtime.shutdown_background();
        });
        Observers(Some((stop, thread)))
    }
}

impl Drop for Observers {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

struct Hook {
    announce: std::pin::Pin<Box<dyn Future<Output = ()> + Send>>,
    poller: StorePoller,
    database: Database,
    uid: Uid,
}

impl Hook {
    fn open(
        address: Address,
        home: &Home,
        uid: &Uid,
    ) -> std::result::Result<Hook, remuster_store::StoreError> {
        let (sender, events) = broadcast::channel(EVENTS_MAX);
        let (mut poller, database) = (StorePoller::new(sender, |_| {}), Database::open(home)?);
        database.find(uid)?.into_iter().for_each(|job| poller.take_up(job.summary));
        let announce = Box::pin(webhook::announce(address, events, home.clone(), warn));
        Ok(Hook { announce, poller, database, uid: uid.to_owned() })
    }

    async fn run(self, mut stopped: oneshot::Receiver<()>) {
        let Hook { announce, mut poller, database, uid } = self;
        let (announcing, mut is_last) = (tokio::spawn(announce), false);
        while !is_last {
            is_last = tokio::time::timeout(LOOK_EVERY, &mut stopped).await.is_ok();
            // A failed poll is retried on the next round.
            let _ = poller.look(&database, |database| Ok(Vec::from_iter(database.find(&uid)?)));
        }
        drop(poller);
        if tokio::time::timeout(FLUSH_TIMEOUT, announcing).await.is_err() {
            warn("WARNING: the webhook has not taken the last messages");
        }
    }
}
