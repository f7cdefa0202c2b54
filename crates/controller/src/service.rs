//! Turns gRPC calls into events for the driver.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use remuster_core::model::node::{NodeId, NodeStatus, Profile};
use remuster_core::model::service::RouterStatus;
use remuster_protocol::v1::controller_server::{Controller, ControllerServer};
use remuster_protocol::v1::report::Kind;
use remuster_protocol::{MESSAGE_BYTES_MAX, v1};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use crate::listeners::{Caller, Listeners};

const EVENTS_MAX: usize = 1024;
/// An agent that is this many orders behind is disconnected. It gets its current order when it reconnects.
const ORDERS_MAX: usize = 256;
/// Keep-alives only free the connections of nodes that are long gone. Leases detect the failures.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
const BEACON_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkId(u64);

pub type Orders = mpsc::Sender<Result<v1::Order, Status>>;

/// Only the latest routes count, so a router that is slow holds nothing up.
pub type RoutesTo = watch::Sender<v1::Routes>;

pub enum Event {
    /// `orders` comes with the first status of a connection.
    Status {
        link: LinkId,
        status: Box<NodeStatus>,
        renewal: Option<u64>,
        orders: Option<Orders>,
    },
    Imports(Vec<u8>),
    /// A router's status. The channel for its routes comes with the first status of a connection.
    Router(RouterStatus, Option<RoutesTo>),
    Detached {
        node: NodeId,
        link: LinkId,
    },
    Dead {
        node: NodeId,
        incarnation: u64,
    },
    Refused(IpAddr),
    Inject(v1::Injection, oneshot::Sender<Result<(), String>>),
}

/// Serves the listeners, and returns their events. The listeners close when the receiver is dropped.
pub fn serve(listeners: Listeners) -> io::Result<mpsc::Receiver<Event>> {
    let (events, receiver) = mpsc::channel(EVENTS_MAX);
    let incoming = ReceiverStream::new(listeners.open(&events)?);
    let service = ControllerServer::new(Service { events, links: AtomicU64::new(0) });
    let server = tonic::transport::Server::builder()
        .max_concurrent_streams(4)
        .http2_keepalive_interval(Some(KEEP_ALIVE))
        .http2_keepalive_timeout(Some(KEEP_ALIVE));
    tokio::spawn(
        server.serve_with_incoming(service.max_decoding_message_size(MESSAGE_BYTES_MAX), incoming),
    );
    Ok(receiver)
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
        request: Request<Streaming<v1::Report>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let link = LinkId(self.links.fetch_add(1, Ordering::Relaxed));
        let (orders, receiver) = mpsc::channel(ORDERS_MAX);
        tokio::spawn(relay(link, request.into_inner(), orders, self.events.clone()));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    type RouteStream = BoxStream<v1::Routes>;

    async fn route(
        &self,
        request: Request<Streaming<v1::RouterStatus>>,
    ) -> Result<Response<Self::RouteStream>, Status> {
        let (link, routes) = watch::channel(v1::Routes::default());
        let (mut link, mut statuses, events) =
            (Some(link), request.into_inner(), self.events.clone());
        tokio::spawn(async move {
            while let Ok(Some(status)) = statuses.message().await
                && events.send(Event::Router(status.into(), link.take())).await.is_ok()
            {
            }
        });
        Ok(Response::new(Box::pin(WatchStream::from_changes(routes).map(Ok))))
    }

    async fn inject(&self, request: Request<v1::Injection>) -> Result<Response<v1::Empty>, Status> {
        if request.extensions().get() != Some(&Caller::OwnUser) {
            return Err(Status::permission_denied(
                "faults are injected on the controller's machine",
            ));
        }
        let (reply, answer) = oneshot::channel();
        let _ = self.events.send(Event::Inject(request.into_inner(), reply)).await;
        let answer = answer.await.unwrap_or_else(|_| Err("the job has ended".into()));
        answer.map(|()| Response::new(v1::Empty {})).map_err(Status::failed_precondition)
    }
}

async fn relay(
    link: LinkId,
    mut reports: Streaming<v1::Report>,
    orders: Orders,
    events: mpsc::Sender<Event>,
) -> Option<()> {
    let (mut orders, mut agent) = (Some(orders), None);
    while let Ok(Some(report)) = reports.message().await {
        let event = match report.kind {
            Some(Kind::Status(status)) => {
                let status = Box::new(NodeStatus::from(status));
                agent.get_or_insert_with(|| (status.profile.clone(), status.incarnation));
                Event::Status { link, status, renewal: report.renewal, orders: orders.take() }
            }
            Some(Kind::Imports(imports)) => Event::Imports(imports),
            None => continue,
        };
        events.send(event).await.ok()?;
    }
    let (profile, incarnation) = agent?;
    events.send(Event::Detached { node: profile.id(), link }).await.ok()?;
    if is_dead(&profile).await {
        events.send(Event::Dead { node: profile.id(), incarnation }).await.ok()?;
    }
    Some(())
}

/// Whether an agent is known to be dead. A closed connection does not prove that, but a refused connection to
/// its beacon port does. A dying agent may still accept a connection, and then closes or resets it.
async fn is_dead(profile: &Profile) -> bool {
    let host = if profile.address.is_empty() { "127.0.0.1" } else { &profile.address };
    let knock = async || TcpStream::connect((host, profile.beacon_port)).await?.read_u8().await;
    let listen = async {
        match knock().await {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => knock().await,
            heard => heard,
        }
    };
    let heard = tokio::time::timeout(BEACON_TIMEOUT, listen).await;
    matches!(heard, Ok(Err(error)) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset))
}
