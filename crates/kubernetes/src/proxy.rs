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

    /// Reads the server's own token, or gives `None` if the user has no right to read its Secret.
    pub async fn token(&self) -> Result<Option<String>, Trouble> {
        let secret = self.api.get(&Kind::SECRET.path(&self.namespace, NAME)).await;
        let failure = match secret.and_then(|secret| keys::entry(&secret, "token")) {
            Err(failure) if failure.code != Failure::FORBIDDEN => failure,
            answer => return Ok(answer.ok()),
        };
        let hint = match failure.code {
            Failure::NOT_FOUND => {
                "name the namespace that remuster runs in, as in kubernetes://NAMESPACE"
            }
            _ => "check that `kubectl get nodes` works",
        };
        Err((format!("cannot get the server's token: {failure}"), hint.into()))
    }

    /// Has the API server record who holds `secret`, which the server then exchanges for a token.
    pub async fn vouch_for(&self, secret: &str) -> Result<(), Trouble> {
        let request = crate::identity::request(&self.namespace, secret);
        self.api.post(&Kind::SIGNING_REQUEST.all_in(""), &request).await.map(drop).map_err(|failure| {
            let hint = "ask for the role remuster-sign-in, which the chart gives to its `signIn` groups";
            (format!("cannot sign in: {failure}"), hint.into())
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
