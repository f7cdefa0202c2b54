//! The connection to the controller, and the file that keeps the routes while it is unreachable.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use remuster_core::model::service::{RouterStatus, Routes, Traffic};
use remuster_protocol::secret::Tls;
use remuster_protocol::transport::{self, Io, REDIAL};
use remuster_protocol::v1;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::WatchStream;

use crate::Config;
use crate::pool::Pool;

const REPORT_EVERY: Duration = Duration::from_secs(1);
const FILE_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Kept {
    version: u32,
    routes: Routes,
}

pub async fn keep(pool: Rc<Pool>, config: Config) {
    let kept = fs::read(&config.routes_file).ok();
    let kept = kept.and_then(|json| serde_json::from_slice::<Kept>(&json).ok());
    if let Some(kept) = kept.filter(|kept| kept.version == FILE_VERSION) {
        pool.set_routes(kept.routes);
    }
    let statuses = watch::Sender::new(status(&pool, &config));
    let report = async {
        let mut stored = pool.routes();
        loop {
            let _ = timeout(REPORT_EVERY, pool.news.notified()).await;
            let routes = pool.routes();
            if routes != stored {
                store(&config.routes_file, &routes);
                stored = routes;
            }
            statuses.send_replace(status(&pool, &config));
        }
    };
    let listen = async {
        let mut failures = 0;
        loop {
            let _ = converse(&pool, &config, statuses.subscribe(), &mut failures).await;
            sleep(REDIAL.fail(&mut failures)).await;
        }
    };
    tokio::join!(report, listen);
}

/// Stores the routes. If that fails the file is removed, since stale routes are worse than none.
fn store(file: &Path, routes: &Routes) {
    let draft = file.with_extension("routes-draft");
    let json = serde_json::to_vec(&Kept { version: FILE_VERSION, routes: routes.clone() });
    if remuster_store::replace(file, &draft, |draft| fs::write(draft, json?)).is_err() {
        let _ = fs::remove_file(file);
    }
}

fn status(pool: &Pool, config: &Config) -> v1::RouterStatus {
    let traffic = Traffic { waiting: pool.waiting(), ..pool.traffic.borrow().clone() };
    let Config { serial, last_death, .. } = *config;
    RouterStatus { serial, instances: pool.sightings(), busy: pool.busy(), last_death, traffic }
        .into()
}

async fn converse(
    pool: &Rc<Pool>,
    config: &Config,
    statuses: watch::Receiver<v1::RouterStatus>,
    failures: &mut u32,
) -> io::Result<()> {
    let stream: Box<dyn Io> = match &config.remote {
        None => Box::new(transport::dial_local(&transport::job_socket(&config.job))?),
        Some((host, port, credential)) => {
            let tls = Tls::of_credential(credential)?;
            Box::new(transport::dial_remote(host, *port, Some(&config.job), &tls).await?.0)
        }
    };
    let call = transport::client(stream).await?.route(WatchStream::new(statuses)).await;
    let mut all = call.map_err(io::Error::other)?.into_inner();
    while let Some(routes) = all.message().await.map_err(io::Error::other)? {
        pool.set_routes(routes.into());
        *failures = 0;
    }
    Ok(())
}
