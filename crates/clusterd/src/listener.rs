//! Accepts connections, within bounds, and with mutual TLS if that is asked for.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use remuster_controller::server::Handle;
use remuster_protocol::accept::Bounded;
use remuster_protocol::transport::{HANDSHAKE_TIMEOUT, Io};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use crate::Settings;
use crate::calls::Calls;
use crate::wire::pub_fault_server::PubFaultServer;
use crate::wire::recover_server::RecoverServer;

const CONNECTIONS_MAX: u32 = 50_000;
/// The most connections from one address. Loopback is exempt, since all of a local server's jobs use it.
const CONNECTIONS_EACH_MAX: usize = 512;
const STREAMS_MAX: u32 = 64;
const MESSAGE_BYTES_MAX: usize = 4 << 20;
const PING_EVERY: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Tls(TlsAcceptor);

impl Tls {
    /// Reads `tls.crt`, `tls.key` and `ca.crt`, as a mounted Kubernetes Secret has them.
    pub fn read(directory: &Path) -> Result<Tls, String> {
        let bad = |name: &str, error: &dyn std::fmt::Display| {
            format!("{}: {error}", directory.join(name).display())
        };
        let certificates = |name| {
            let all = CertificateDer::pem_file_iter(directory.join(name));
            all.and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(|error| bad(name, &error))
        };
        let (own, mut roots) = (certificates("tls.crt")?, rustls::RootCertStore::empty());
        let key = PrivateKeyDer::from_pem_file(directory.join("tls.key"));
        let key = key.map_err(|error| bad("tls.key", &error))?;
        roots.add_parsable_certificates(certificates("ca.crt")?);
        let provider = remuster_protocol::secret::provider();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let clients = clients.build().map_err(|error| bad("ca.crt", &error))?;
        let mut config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_client_cert_verifier(clients).with_single_cert(own, key)
            })
            .map_err(|error| bad("tls.crt", &error))?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Tls(Arc::new(config).into()))
    }
}

/// Managers take at most one in this many of the server's descriptors, which leaves the rest to jobs.
const DESCRIPTOR_SHARE: u32 = 2;

pub async fn serve(
    listener: std::net::TcpListener,
    handle: Handle,
    settings: Settings,
) -> io::Result<()> {
    let (listener, settings) =
        (Bounded::new(listener, CONNECTIONS_MAX, DESCRIPTOR_SHARE)?, Arc::new(settings));
    let shares: Arc<Mutex<HashMap<IpAddr, usize>>> = Arc::default();
    loop {
        let (stream, peer, permit) = listener.next().await;
        let (peer, shares) = (peer.ip().to_canonical(), shares.clone());
        let calls = Calls { handle: handle.clone(), settings: settings.clone(), peer };
        let count = move |change: isize| {
            let mut shares = shares.lock().unwrap_or_else(PoisonError::into_inner);
            let count = shares.remove(&peer).unwrap_or(0).saturating_add_signed(change);
            shares.extend((count > 0).then_some((peer, count)));
            count
        };
        tokio::spawn(async move {
            if count(1) <= CONNECTIONS_EACH_MAX || peer.is_loopback() {
                let _ = converse(stream, calls).await;
            }
            count(-1);
            drop(permit);
        });
    }
}

async fn converse(stream: TcpStream, calls: Calls) -> io::Result<()> {
    let greet = async {
        io::Result::Ok(match &calls.settings.tls {
            Some(Tls(acceptor)) => {
                Box::new(Box::pin(acceptor.accept(stream)).await?) as Box<dyn Io>
            }
            None => stream.readable().await.map(|()| Box::new(stream))?,
        })
    };
    let io = timeout(HANDSHAKE_TIMEOUT, greet).await??;
    let recover = RecoverServer::new(calls.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX);
    let public = PubFaultServer::new(calls).max_decoding_message_size(MESSAGE_BYTES_MAX);
    // Each service answers a path that it does not know with UNIMPLEMENTED.
    let service = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
        let (recover, public) = (recover.clone(), public.clone());
        async move {
            match request.uri().path().starts_with("/PubFault/") {
                true => public.oneshot(request).await,
                false => recover.oneshot(request).await,
            }
        }
    });
    http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .max_concurrent_streams(STREAMS_MAX)
        .keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_TIMEOUT)
        .serve_connection(TokioIo::new(io), service)
        .await
        .map_err(io::Error::other)
}
