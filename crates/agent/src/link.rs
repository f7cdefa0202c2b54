//! The agent's connection to its controller, which is redialed whenever it breaks.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use remuster_protocol::secret::{Tls, is_mismatch};
use remuster_protocol::transport::{self, Io, REDIAL};
use remuster_protocol::v1::report::Kind;
use remuster_protocol::{Message, v1};
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;

use crate::clock::monotonic;
use crate::config::Controller;

#[expect(clippy::large_enum_variant, reason = "nearly every event is a message")]
pub enum Event {
    /// The link has reached a controller, and waits for a fresh status to send.
    Dialed,
    Connected {
        is_local: bool,
        /// This node's address on the connection, unless that is a loopback one.
        address: String,
    },
    /// The controller's machine has refused a connection that was begun at this monotonic time.
    Refused(Duration),
    Message(Message),
    /// The connection has ended, for the reason given.
    Disconnected(String),
    SecretRefused,
}

/// What the link sends to the controller. The latest value of each is sent again on every new connection.
pub struct Outbox {
    pub status: watch::Receiver<v1::Report>,
    pub imports: watch::Receiver<Vec<u8>>,
}

/// Keeps a connection to the controller for as long as the result is kept.
pub fn connect(controller: Controller, outbox: Outbox) -> mpsc::Receiver<Event> {
    let (events, receiver) = mpsc::channel(16);
    let is_wanted = events.clone();
    let link = Link { controller, tls: None, outbox, events, failures: 0, is_local: false };
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = is_wanted.closed() => {}
            () = link.keep_up() => {}
        }
    });
    receiver
}

struct Link {
    controller: Controller,
    tls: Option<Tls>,
    outbox: Outbox,
    events: mpsc::Sender<Event>,
    failures: u32,
    is_local: bool,
}

impl Link {
    async fn keep_up(mut self) {
        loop {
            let began_at = monotonic();
            let ended = self.converse().await;
            if ended.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
                let _ = self.events.send(Event::Refused(began_at)).await;
            }
            let event = match ended {
                Err(error) if is_mismatch(&error) => Event::SecretRefused,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    Event::Disconnected("another program is using that port".into())
                }
                Err(error) => Event::Disconnected(error.to_string()),
                Ok(()) => Event::Disconnected("it closed the connection".into()),
            };
            let _ = self.events.send(event).await;
            tokio::time::sleep(REDIAL.fail(&mut self.failures)).await;
        }
    }

    /// Returns the stream, this node's address and the controller's. Of a machine's interfaces,
    /// the one that leads to the controller is the one that other nodes can most likely reach.
    async fn dial(&mut self) -> io::Result<(Box<dyn Io>, String, String)> {
        let local = self
            .controller
            .socket
            .as_deref()
            .map_or(Err(io::ErrorKind::NotFound.into()), transport::dial_local);
        self.is_local = local.is_ok();
        let (Err(_), Some(remote)) = (&local, &self.controller.remote) else {
            return Ok((Box::new(local?), String::new(), String::new()));
        };
        let listener = remote.listener.as_deref();
        let tls = match &self.tls {
            Some(tls) => tls,
            None if listener.is_some() => self.tls.insert(Tls::of_credential(&remote.secret)?),
            None => self.tls.insert(Tls::new(&remote.secret)?),
        };
        let (stream, own, peer) =
            transport::dial_remote(&remote.host, remote.port, listener, tls).await?;
        let public = |address: SocketAddr| {
            if address.ip().is_loopback() { String::new() } else { address.ip().to_string() }
        };
        Ok((Box::new(stream), public(own), public(peer)))
    }

    async fn converse(&mut self) -> io::Result<()> {
        let (stream, address, controller_address) = self.dial().await?;
        // Times are sent as ages, so an old status would make its events seem recent.
        self.outbox.status.mark_unchanged();
        self.events.send(Event::Dialed).await.map_err(broken)?;
        let _ = tokio::time::timeout(REDIAL.longest, self.outbox.status.changed()).await;
        let connected = Event::Connected { is_local: self.is_local, address: address.clone() };
        let statuses = WatchStream::new(self.outbox.status.clone()).map(move |mut report| {
            if let Some(Kind::Status(v1::NodeStatus { profile: Some(profile), .. })) =
                &mut report.kind
            {
                profile.controller_address.clone_from(&controller_address);
                if profile.address.is_empty() {
                    profile.address.clone_from(&address);
                }
            }
            report
        });
        let imports =
            WatchStream::new(self.outbox.imports.clone()).filter(|imports| !imports.is_empty());
        let reports = statuses.merge(
            imports.map(|imports| v1::Report { kind: Some(Kind::Imports(imports)), renewal: None }),
        );
        let mut orders =
            transport::client(stream).await?.attach(reports).await.map_err(broken)?.into_inner();
        self.failures = 0;
        self.events.send(connected).await.map_err(broken)?;
        while let Some(order) = orders.message().await.map_err(broken)? {
            if let Some(message) = order.into_message() {
                self.events.send(Event::Message(message)).await.map_err(broken)?;
            }
        }
        Ok(())
    }
}

fn broken<E>(_: E) -> io::Error {
    io::Error::other("the connection broke")
}
