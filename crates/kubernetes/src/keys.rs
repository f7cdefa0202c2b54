//! The operator's one Secret, and what is derived from it for each job.
//!
//! A job's Secret is written once and never read back, so the operator needs no right to read any.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use remuster_formats::digest::{hex, sha256};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::json;

use crate::api::{Answer, Api, Failure, Kind, parse};
use crate::objects::Object;

#[derive(Clone)]
pub struct Keys {
    master: hmac::Key,
    /// Of the API.
    pub token: String,
}

pub fn short_hash(text: &str) -> String {
    sha256(text)[..8].to_owned()
}

pub fn entry(secret: &Object, key: &str) -> Answer<String> {
    let bytes = secret.data.get(key).and_then(|text| STANDARD.decode(text).ok());
    let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    let lacks =
        || format!("the Secret {} has no `{key}` of 16 or more characters", secret.metadata.name);
    let text = text.map(|text| text.trim().to_owned()).filter(|text| text.len() >= 16);
    text.ok_or_else(|| Failure::new(400, lacks()))
}

impl Keys {
    /// The first server makes the Secret.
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

    /// What opens the door of this name: for a job's agents, its UID.
    pub fn credential(&self, door: &str) -> String {
        hex(self.derive("credential", door).as_ref())
    }

    /// See [`remuster_core::job::Submission::key`].
    pub fn seal(&self, uid: &str) -> String {
        hex(self.derive("seal", uid).as_ref())
    }

    /// The private and the public one, as OpenSSH writes them (its PROTOCOL.key).
    pub fn ssh(&self, uid: &str) -> (String, String) {
        const TYPE: &[u8] = b"ssh-ed25519";
        let seed = self.derive("ssh", uid);
        let pair = Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).expect("a tag has 32 bytes");
        let point = pair.public_key().as_ref();
        let strings = |parts: &[&[u8]]| -> Vec<u8> {
            parts
                .iter()
                .flat_map(|part| [&(part.len() as u32).to_be_bytes(), *part].concat())
                .collect()
        };
        let public = strings(&[TYPE, point]);
        let mut private =
            [vec![0; 8], strings(&[TYPE, point, &[seed.as_ref(), point].concat(), b""])].concat();
        private.extend((1..).take(private.len().next_multiple_of(8) - private.len()));
        let (heading, count) = (strings(&[b"none", b"none", b""]), 1u32.to_be_bytes());
        let file =
            [b"openssh-key-v1\0", &heading[..], &count, &strings(&[&public, &private])].concat();
        let text = STANDARD.encode(file);
        let lines: Vec<_> = text.as_bytes().chunks(70).map(String::from_utf8_lossy).collect();
        let edge = |word| format!("-----{word} OPENSSH PRIVATE KEY-----");
        let private = format!("{}\n{}\n{}\n", edge("BEGIN"), lines.join("\n"), edge("END"));
        (private, format!("ssh-ed25519 {}\n", STANDARD.encode(public)))
    }
}
