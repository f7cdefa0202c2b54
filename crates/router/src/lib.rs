//! The request path of a model service.
//!
//! ```text
//! clients --> relay --> stage_request --> pool (who is next?) --> exchange --> instance
//!               |                          ^  ^
//!            stream, openai             link  probe (ready, failing?), watch (closed, frozen, unreachable?)
//!                                         |
//!                                     controller
//! ```
//!
//! The router finds out by itself which instances work, and keeps its routes in a file. So it needs
//! its controller only to learn of new ones. All of it runs on one thread, and takes no locks.

mod body;
mod claim;
mod clients;
mod connection;
mod exchange;
mod headers;
mod health;
mod instance;
mod link;
mod notify;
mod openai;
mod pool;
mod probe;
mod refusal;
mod relay;
mod stage_request;
mod stream;
mod suspicion;
mod watch;

use std::io;
use std::path::PathBuf;

use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::service::{Death, Service};
use remuster_protocol::accept::Bounded;
use serde::{Deserialize, Serialize};
use tokio::task::{LocalSet, spawn_local};

use self::pool::Pool;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub service: Service,
    /// The service's UID, and the serial of this router's pod.
    pub job: Uid,
    pub serial: PodSerial,
    /// The controller's host and port, and the job's credential. With `None`, the controller is on this
    /// machine.
    pub remote: Option<(String, u16, String)>,
    pub routes_file: PathBuf,
    pub last_death: Option<Death>,
}

/// Serves until `stop` is ready and the time that it gives has passed, and then until the requests that it has
/// taken are answered.
pub async fn run(
    config: Config,
    listener: std::net::TcpListener,
    stop: impl Future<Output = std::time::Duration>,
) -> io::Result<()> {
    let listener = Bounded::new(listener, clients::CONNECTIONS_MAX, clients::DESCRIPTOR_SHARE)?;
    let serve = async {
        let pool = Pool::new(config.service.clone());
        spawn_local(link::keep(pool.clone(), config));
        clients::serve(pool, listener, stop).await;
    };
    LocalSet::new().run_until(serve).await;
    Ok(())
}
