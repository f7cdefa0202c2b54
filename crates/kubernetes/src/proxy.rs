//! Reaches the server in a cluster through the API server, with only a kubeconfig.

use hyper::{Request, Response};
pub use kube::client::Body;

use crate::api::{Api, Failure, Kind};
use crate::{NAME, Trouble, keys};

pub struct Proxy {
    api: Api,
    namespace: String,
}

impl Proxy {
    /// Connects to the cluster. This must be called in the runtime that is to send the requests.
    pub async fn open(namespace: &str) -> Result<Proxy, Trouble> {
        Ok(Proxy { api: crate::connect().await?, namespace: namespace.to_owned() })
    }

    /// Reads the server's own token, which takes the right to read its Secret.
    pub async fn token(&self) -> Result<String, Trouble> {
        let secret = self.api.get(&Kind::SECRET.path(&self.namespace, NAME)).await;
        secret.and_then(|secret| keys::entry(&secret, "token")).map_err(|failure| {
            let hint = match failure.code {
                Failure::FORBIDDEN => {
                    "set REMUSTER_TOKEN to a token that its admin has made for you"
                }
                Failure::NOT_FOUND => {
                    "name the namespace that remuster runs in, as in kubernetes://NAMESPACE"
                }
                _ => "check that `kubectl get nodes` works",
            };
            (format!("cannot get the server's token: {failure}"), hint.into())
        })
    }

    /// The prefix that routes one of the server's paths through the API server's proxy.
    pub fn prefix(&self) -> String {
        Kind::SERVICE.path(&self.namespace, &format!("{NAME}:api/proxy"))
    }

    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Body>, String> {
        let answer = self.api.client.send(request.map(Body::from)).await;
        answer.map_err(|error| Failure::from(error).message)
    }
}
