//! The agent's connection to its controller, made again whenever it breaks.

use std::error::Error;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use remuster_core::node::{NodeStatus, Order};
use remuster_protocol::v1::controller_client::ControllerClient;
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::transport::Endpoint;

/// The launcher keeps the socket listening between controllers, so this only stops a busy loop.
const RECONNECT_AFTER: Duration = Duration::from_millis(20);

pub enum Event {
    Connected,
    Order(Order),
    Disconnected,
}

/// Sends the latest of `statuses`, first of all on each new connection.
pub fn connect(socket: String, statuses: watch::Receiver<NodeStatus>) -> mpsc::Receiver<Event> {
    let (events, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        loop {
            // Whatever went wrong, the remedy is the same.
            let _ = converse(socket.clone(), statuses.clone(), &events).await;
            if events.send(Event::Disconnected).await.is_err() {
                return;
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    });
    receiver
}

async fn converse(
    socket: String,
    statuses: watch::Receiver<NodeStatus>,
    events: &mpsc::Sender<Event>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let dial = tower::service_fn(move |_| {
        let stream = SocketAddr::from_abstract_name(&socket)
            .and_then(|address| UnixStream::connect_addr(&address));
        async move {
            let stream = stream?;
            stream.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(stream).map(TokioIo::new)
        }
    });
    let channel = Endpoint::from_static("http://controller").connect_with_connector(dial).await?;
    let statuses = WatchStream::new(statuses).map(Into::into);
    let mut orders = ControllerClient::new(channel).attach(statuses).await?.into_inner();
    events.send(Event::Connected).await?;
    while let Some(order) = orders.message().await? {
        if let Some(order) = order.into_core() {
            events.send(Event::Order(order)).await?;
        }
    }
    Ok(())
}
