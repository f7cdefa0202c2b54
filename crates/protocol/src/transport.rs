//! The connections that gRPC runs over: an abstract socket within one user on one machine, and
//! TLS everywhere else.

use std::io;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use remuster_core::model::id::Uid;
use remuster_core::model::time::Backoff;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Channel, Endpoint};

use crate::secret::Tls;
use crate::v1::controller_client::ControllerClient;

/// Once a network has healed, a new connection attempt is quicker than waiting out TCP's own back-off.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A controller that a thousand nodes reach at once needs a while for their handshakes.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(2);
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// The first retry is quick, for a controller that was only restarted.
pub const REDIAL: Backoff =
    Backoff { first: Duration::from_millis(20), longest: Duration::from_millis(500) };

/// Turns a listener's name, which may be all digits, into a valid TLS server name.
pub const LISTENER_SUFFIX: &str = ".remuster";

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// The abstract socket of the controller of a job.
pub fn job_socket(uid: &Uid) -> String {
    format!("remuster/{uid}")
}

/// Whether the peer runs as this user. An abstract socket has no file permissions, so each side checks.
pub fn is_own_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

pub fn listen_locally(name: &str) -> io::Result<std::os::unix::net::UnixListener> {
    let address = std::os::unix::net::SocketAddr::from_abstract_name(name)?;
    std::os::unix::net::UnixListener::bind_addr(&address)
}

pub fn dial_local(name: &str) -> io::Result<UnixStream> {
    let stream = std::os::unix::net::UnixStream::connect_addr(
        &std::os::unix::net::SocketAddr::from_abstract_name(name)?,
    )?;
    stream.set_nonblocking(true)?;
    Some(UnixStream::from_std(stream)?)
        .filter(is_own_user)
        .ok_or_else(|| io::ErrorKind::PermissionDenied.into())
}

/// Connects with TLS, and returns the stream, this end's address and the controller's. At a port that several
/// jobs share, `listener` selects the job whose secret is used.
pub async fn dial_remote(
    host: &str,
    port: u16,
    listener: Option<&str>,
    tls: &Tls,
) -> io::Result<(impl Io + use<>, SocketAddr, SocketAddr)> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in tokio::net::lookup_host((host, port)).await? {
        match tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                let own = stream.local_addr()?;
                let name = listener
                    .and_then(|listener| format!("{listener}{LISTENER_SUFFIX}").try_into().ok());
                let handshake =
                    tls.connector.connect(name.unwrap_or(ServerName::from(address.ip())), stream);
                return Ok((
                    tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await??,
                    own,
                    address,
                ));
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A client that uses `stream` and never dials again by itself.
pub async fn client(stream: Box<dyn Io>) -> io::Result<ControllerClient<Channel>> {
    let mut stream = Some(stream);
    let connector = tower::service_fn(move |_| {
        std::future::ready(
            stream.take().map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::NotConnected)),
        )
    });
    let endpoint = Endpoint::from_static("http://controller")
        .http2_keep_alive_interval(KEEP_ALIVE_EVERY)
        .keep_alive_timeout(KEEP_ALIVE_TIMEOUT);
    Ok(ControllerClient::new(
        endpoint.connect_with_connector(connector).await.map_err(io::Error::other)?,
    ))
}
