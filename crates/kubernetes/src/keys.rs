//! The operator's one Secret, and what is derived from it for each job.
//!
//! A job's Secret is written once and never read back, so the operator needs no right to read any.

use k8s_openapi::api::core::v1::Secret;
use remuster_core::model::id::Uid;
use remuster_formats::digest::{hex, sha256};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::json;
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use crate::api::{Answer, Api, Failure, Kind, parse};

#[derive(Clone)]
pub struct Keys {
    master: hmac::Key,
    /// The bearer token of the server's API.
    pub token: String,
}

pub fn short_hash(text: &str) -> String {
    sha256(text)[..8].to_owned()
}

pub fn entry(secret: &Secret, key: &str) -> Answer<String> {
    let bytes = secret.data.as_ref().and_then(|data| data.get(key));
    let text = bytes.and_then(|bytes| str::from_utf8(&bytes.0).ok());
    let name = secret.metadata.name.as_deref().unwrap_or_default();
    let lacks = || format!("the Secret {name} has no `{key}` of 16 or more characters");
    let text = text.map(|text| text.trim().to_owned()).filter(|text| text.len() >= 16);
    text.ok_or_else(|| Failure::new(400, lacks()))
}

impl Keys {
    /// Reads the Secret, or creates it if this is the first server.
    pub async fn load(api: &Api, namespace: &str, name: &str) -> Answer<Keys> {
        let fresh = || {
            let mut bytes = [0; 32];
            let filled = SystemRandom::new().fill(&mut bytes);
            filled.map(|()| hex(&bytes)).map_err(|error| Failure::new(0, error))
        };
        let secret = match api.get(&Kind::SECRET.path(namespace, name)).await {
            Err(failure) if failure.code == Failure::NOT_FOUND => {
                let data = json!({"key": fresh()?, "token": fresh()?});
                let secret = json!({"metadata": {"name": name}, "stringData": data});
                parse(&api.post(&Kind::SECRET.all_in(namespace), &secret).await?)?
            }
            found => found?,
        };
        Ok(Keys::new(&entry(&secret, "key")?, entry(&secret, "token")?))
    }

    pub fn new(master: &str, token: String) -> Keys {
        Keys { master: hmac::Key::new(hmac::HMAC_SHA256, master.as_bytes()), token }
    }

    fn derive(&self, purpose: &str, subject: &str) -> hmac::Tag {
        hmac::sign(&self.master, format!("{purpose}/{subject}").as_bytes())
    }

    /// The secret of the listener with this name. The listener for a job's agents is named by the job's UID.
    pub fn credential(&self, listener: &str) -> String {
        hex(self.derive("credential", listener).as_ref())
    }

    /// The signature of a token's claims.
    pub fn signature(&self, claims: &str) -> String {
        hex(self.derive("token", claims).as_ref())
    }

    /// See [`remuster_core::job::Submission::key`].
    pub fn record_key(&self, uid: &Uid) -> String {
        hex(self.derive("seal", uid).as_ref())
    }

    /// The private key and the public key of a job's pods, as OpenSSH writes them.
    pub fn ssh(&self, uid: &Uid) -> (String, String) {
        let seed = self.derive("ssh", uid);
        let pair = Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).expect("a tag has 32 bytes");
        let encode = || -> ssh_key::Result<_> {
            let bytes = [seed.as_ref(), pair.public_key().as_ref()].concat();
            let key = PrivateKey::from(Ed25519Keypair::try_from(&bytes[..])?);
            Ok((key.to_openssh(LineEnding::LF)?.to_string(), key.public_key().to_openssh()? + "\n"))
        };
        encode().expect("an Ed25519 key can be encoded")
    }
}
