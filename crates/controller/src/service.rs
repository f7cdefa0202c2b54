//! Turns agents' gRPC streams into events for the driver.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use remuster_core::node::NodeStatus;
use remuster_protocol::v1::controller_server::{Controller, ControllerServer};
use remuster_protocol::{MESSAGE_BYTES_MAX, v1};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::{Request, Response, Status, Streaming};

const EVENTS_MAX: usize = 256;
/// An agent this far behind is cut off. It gets its standing order when it connects again.
const ORDERS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkId(u64);

pub type Orders = mpsc::Sender<Result<v1::Order, Status>>;

pub enum Event {
    Attached { link: LinkId, status: NodeStatus, orders: Orders },
    Status(NodeStatus),
    Detached(LinkId),
}

pub fn serve(listener: std::os::unix::net::UnixListener) -> io::Result<mpsc::Receiver<Event>> {
    listener.set_nonblocking(true)?;
    let incoming = UnixListenerStream::new(UnixListener::from_std(listener)?).filter(is_own_user);
    let (events, receiver) = mpsc::channel(EVENTS_MAX);
    let service = ControllerServer::new(Service { events, links: AtomicU64::new(0) });
    let service = service.max_decoding_message_size(MESSAGE_BYTES_MAX);
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    Ok(receiver)
}

/// An abstract socket has no file permissions to keep other users out.
fn is_own_user(stream: &io::Result<UnixStream>) -> bool {
    let own = rustix::process::geteuid().as_raw();
    stream.as_ref().is_ok_and(|stream| stream.peer_cred().is_ok_and(|peer| peer.uid() == own))
}

struct Service {
    events: mpsc::Sender<Event>,
    links: AtomicU64,
}

#[tonic::async_trait]
impl Controller for Service {
    type AttachStream = ReceiverStream<Result<v1::Order, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<v1::NodeStatus>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let link = LinkId(self.links.fetch_add(1, Ordering::Relaxed));
        let (orders, receiver) = mpsc::channel(ORDERS_MAX);
        let (mut statuses, events) = (request.into_inner(), self.events.clone());
        tokio::spawn(async move {
            let mut orders = Some(orders);
            while let Ok(Some(status)) = statuses.message().await {
                let event = match orders.take() {
                    Some(orders) => Event::Attached { link, status: status.into(), orders },
                    None => Event::Status(status.into()),
                };
                events.send(event).await?;
            }
            events.send(Event::Detached(link)).await
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}
