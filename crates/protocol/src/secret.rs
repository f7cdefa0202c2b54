//! TLS between parties who share a secret, with no certificates to manage.
//!
//! Both sides derive the same Ed25519 key from the secret, present it as a raw public key
//! (RFC 7250), and accept no other. Each thereby proves that it knows the secret, which never
//! crosses the network.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName,
    Error, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// Anyone who can connect sees the public key and can test guesses offline, so a secret must be long.
pub const SECRET_CHARS_MIN: usize = 16;
/// Key stretching slows offline guessing, at a cost of some 20 ms at start.
const STRETCH_ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
/// What precedes the seed in the PKCS #8 form of an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

#[derive(Clone)]
pub struct Tls {
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

impl Tls {
    pub fn new(secret: &str) -> io::Result<Tls> {
        Tls::derive(secret, STRETCH_ROUNDS).map_err(io::Error::other)
    }

    /// Skips the stretching, for a random secret that remuster has generated and that cannot be guessed.
    pub fn of_credential(credential: &str) -> io::Result<Tls> {
        Tls::derive(credential, NonZeroU32::MIN).map_err(io::Error::other)
    }

    fn derive(secret: &str, rounds: NonZeroU32) -> Result<Tls, Error> {
        let mut seed = [0; 32];
        ring::pbkdf2::derive(
            ring::pbkdf2::PBKDF2_HMAC_SHA256,
            rounds,
            b"remuster.agent.v1",
            secret.as_bytes(),
            &mut seed,
        );
        let provider = provider();
        let key = provider.key_provider.load_private_key(
            PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &seed].concat()).into(),
        )?;
        let public = key.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec();
        let identity = Arc::new(CertifiedKey::new(vec![public.clone().into()], key));
        let peer = Arc::new(SameKey { public, provider: provider.clone() });

        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(peer.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity.clone())));
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(peer)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(identity)));
        Ok(Tls { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}

/// Whether a handshake failed because the two sides have different secrets.
pub fn is_mismatch(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(
        cause,
        Some(Error::InvalidCertificate(_) | Error::AlertReceived(AlertDescription::AccessDenied))
    )
}

#[expect(deprecated, reason = "the post-quantum provider needs more than a C compiler to build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[derive(Debug)]
struct SameKey {
    public: Vec<u8>,
    provider: Arc<CryptoProvider>,
}

impl SameKey {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        if presented[..] == self.public {
            Ok(())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }
}

/// The methods that rustls requires of both a client's verifier and a server's.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("TLS 1.2 is not offered".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &self.public[..].into(),
                signed,
                algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn server_accepts(server: &Tls, client: &TlsConnector) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let name = ServerName::try_from("remuster").unwrap();
        tokio::join!(server.acceptor.accept(near), client.connect(name, far)).0.is_ok()
    }

    #[tokio::test]
    async fn only_a_client_with_the_same_secret_gets_in() {
        let (ours, theirs) = (Tls::new("ours").unwrap(), Tls::new("theirs").unwrap());
        assert!(server_accepts(&ours, &Tls::new("ours").unwrap().connector).await);
        assert!(!server_accepts(&ours, &theirs.connector).await);

        // A client that is willing to trust the server must still prove itself.
        let mut trusting = ClientConfig::clone(ours.connector.config());
        trusting.client_auth_cert_resolver =
            theirs.connector.config().client_auth_cert_resolver.clone();
        assert!(!server_accepts(&ours, &Arc::new(trusting).into()).await);
    }
}
