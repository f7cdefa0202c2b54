//! Talks to a server.

use std::cell::RefCell;
use std::time::Duration;
use std::{env, fs, io};

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Method, Request, Response, Uri};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use remuster_controller::server::api::Refusal;
use remuster_core::model::time::Span;
use remuster_kubernetes::Trouble;
use remuster_kubernetes::proxy::Proxy;
use remuster_web::api::TOKEN_HEADER;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::runtime::Runtime;

use remuster_launcher::{Error, Result};

const TOKEN_VARIABLE: &str = "REMUSTER_TOKEN";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);
/// The timeout for a command that can do without the server's answer.
const ANSWER_TIMEOUT_SHORT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Server {
    /// The server to ask, with the token in REMUSTER_TOKEN; `kubernetes` or kubernetes://NAMESPACE
    /// is the one in the kubeconfig's cluster [default: the home's]
    #[arg(
        long = "server",
        global = true,
        env = "REMUSTER_SERVER",
        hide_env_values = true,
        value_name = "URL"
    )]
    url: Option<String>,
}

type Body = UnsyncBoxBody<Bytes, io::Error>;

enum Route {
    Direct(Uri),
    Cluster(Proxy),
}

pub struct Client {
    /// The server's URL, as messages show it.
    url: String,
    route: Route,
    /// Through Kubernetes, it is empty until the user has signed in.
    token: RefCell<String>,
    /// The user is known by the kubeconfig, and signs in whenever there is no valid token.
    signs_in: bool,
    runtime: Runtime,
    timeout: Duration,
}

impl Server {
    /// Connects to the server that the user has named, if any.
    pub fn named(&self) -> Result<Option<Client>> {
        self.url.as_deref().filter(|url| !url.is_empty()).map(Client::new).transpose()
    }

    /// Connects to the server that the user has named, or else to the home's if it is running.
    pub fn any(&self) -> Result<Option<Client>> {
        match self.named()? {
            Some(client) => Ok(Some(client)),
            None => remuster_launcher::home()?.server_url().as_deref().map(Client::new).transpose(),
        }
    }

    pub fn connect(&self) -> Result<Client> {
        let home = remuster_launcher::home()?;
        let hint = "start one with `remuster server`, or name another with --server";
        self.any()?.ok_or_else(|| {
            Error::input(format!("no server is running in {}", home.path().display()), hint)
        })
    }
}

/// The path of a job, or of something below it.
pub fn job_path(name: &str, rest: &str) -> String {
    format!("/v1/jobs/{}{rest}", escaped(name))
}

pub fn escaped(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

pub fn with_query(path: &str, query: &impl Serialize) -> String {
    format!("{path}?{}", serde_urlencoded::to_string(query).unwrap_or_default())
}

fn parse(text: &str) -> Option<Uri> {
    let url: Uri =
        if text.contains("://") { text.parse() } else { format!("http://{text}").parse() }.ok()?;
    (url.scheme_str() == Some("http") && url.host().is_some_and(|host| !host.is_empty()))
        .then_some(url)
}

/// Returns the home's token if `url` is the home's server. No other server may be sent it.
fn home_token(url: &Uri) -> Option<String> {
    let home = remuster_launcher::home().ok()?;
    let own = parse(&home.server_url()?)?;
    let here =
        matches!(url.host()?, "localhost" | "127.0.0.1" | "[::1]") || url.host() == own.host();
    let bytes = fs::read(home.token_path()).ok().filter(|_| here && url.port() == own.port())?;
    Some(remuster_formats::secret(&bytes))
}

impl Client {
    pub fn new(text: &str) -> Result<Client> {
        let bad = || {
            Error::input(
                format!("cannot use the server `{text}`"),
                "write http://HOST:PORT; across a network, tunnel it as with `ssh -L`",
            )
        };
        let runtime = remuster_launcher::process::runtime(c"remuster")?;
        let token = env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty());
        let in_cluster = if text == "kubernetes" {
            Some("remuster")
        } else {
            text.strip_prefix("kubernetes://")
        };
        let (route, url, token) = match in_cluster {
            None => {
                let url = parse(text).ok_or_else(bad)?;
                let token = token.or_else(|| home_token(&url));
                (Route::Direct(url.clone()), url.to_string(), token)
            }
            Some(namespace) => {
                let open = async {
                    let proxy = Proxy::open(&escaped(namespace.trim_end_matches('/'))).await?;
                    let token = match token {
                        Some(token) => Some(token),
                        None => proxy.token().await?,
                    };
                    Ok((Route::Cluster(proxy), format!("kubernetes://{namespace}"), token))
                };
                runtime
                    .block_on(open)
                    .map_err(|(cause, hint): Trouble| Error::input(cause, hint))?
            }
        };
        let signs_in = in_cluster.is_some() && token.is_none();
        let token = token.unwrap_or_default().trim().to_owned();
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::input(
                format!("{TOKEN_VARIABLE} is not a token"),
                "copy it again from `remuster token`",
            ));
        }
        Ok(Client { url, route, token: token.into(), signs_in, runtime, timeout: ANSWER_TIMEOUT })
    }

    /// Shortens the timeout, to give up soon on a frozen server. A route through Kubernetes keeps the usual
    /// one.
    pub fn impatient(self) -> Client {
        match self.route {
            Route::Direct(_) => Client { timeout: ANSWER_TIMEOUT_SHORT, ..self },
            Route::Cluster(_) => self,
        }
    }

    /// Lengthens the timeout, for work as long as writing a checkpoint.
    pub fn patient(self) -> Client {
        Client { timeout: Duration::from_secs(3600), ..self }
    }

    async fn in_time<T>(&self, work: impl Future<Output = io::Result<T>>) -> Result<T> {
        let late =
            |_| Err(io::Error::other(format!("it has been silent for {}", Span(self.timeout))));
        let result = tokio::time::timeout(self.timeout, work).await.unwrap_or_else(late);
        result.map_err(|error| self.unreachable(error))
    }

    /// Says that the server answers and accepts the token, or fails.
    pub fn describe(&self) -> Result<String> {
        self.get::<Value>("/v1/jobs?limit=1")?;
        Ok(format!("{} answers, and takes your token", self.url.trim_end_matches('/')))
    }

    pub fn dashboard_key(&self) -> Result<String> {
        self.runtime.block_on(async {
            let body = self.send(Method::GET, "/dashboard/key", Vec::new()).await?;
            Ok(String::from_utf8_lossy(&self.in_time(body.collect()).await?.to_bytes()).into())
        })
    }

    /// Where a browser finds the server, and the command that must run for that.
    pub fn for_browser(&self) -> (String, Option<&'static str>) {
        match &self.route {
            Route::Direct(_) => (self.url.clone(), None),
            Route::Cluster(proxy) => {
                (format!("http://127.0.0.1:8001{}", proxy.prefix()), Some("kubectl proxy"))
            }
        }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(Method::GET, path, Vec::new())
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: Vec<u8>) -> Result<T> {
        self.call(Method::POST, path, body)
    }

    pub fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<T> {
        self.runtime.block_on(async { self.json(self.send(method, path, body).await?).await })
    }

    /// Reads an answer that has one JSON object on each line, and passes the objects to `take` as they
    /// arrive.
    pub fn stream<T: DeserializeOwned>(
        &self,
        path: &str,
        mut take: impl FnMut(Vec<T>) -> io::Result<()>,
    ) -> Result<()> {
        self.runtime.block_on(async {
            let (mut body, mut text) =
                (self.send(Method::GET, path, Vec::new()).await?, Vec::new());
            while let Some(frame) = body.frame().await {
                text.extend(
                    frame.map_err(|error| self.unreachable(error))?.into_data().unwrap_or_default(),
                );
                let whole = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
                let objects = serde_json::Deserializer::from_slice(&text[..whole]).into_iter();
                take(
                    objects
                        .collect::<serde_json::Result<_>>()
                        .map_err(|error| self.foreign(error))?,
                )?;
                text.drain(..whole);
            }
            Ok(())
        })
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> io::Result<Response<Body>> {
        let (mut request, token) = (Request::builder().method(method), self.token.borrow().clone());
        let url = match &self.route {
            Route::Direct(url) => url,
            Route::Cluster(proxy) => {
                // The API server would decode the slash in NAMESPACE/NAME into a path separator.
                let (path, query) = path.split_at(path.find('?').unwrap_or(path.len()));
                let path = proxy.prefix() + &path.replace("%2F", "%252F") + query;
                let request = request.uri(path).header(TOKEN_HEADER, token);
                let answer = proxy.send(request.body(body).map_err(io::Error::other)?).await;
                return Ok(answer
                    .map_err(io::Error::other)?
                    .map(|body| body.map_err(io::Error::other).boxed_unsync()));
            }
        };
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, url.port_u16().unwrap_or(80))).await?;
        stream.set_nodelay(true)?;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        request = request
            .uri(format!("{}{path}", url.path().trim_end_matches('/')))
            .header(HOST, url.authority().map_or("", |authority| authority.as_str()));
        if !token.is_empty() {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(Full::new(Bytes::from(body))).map_err(io::Error::other)?;
        let answer = sender.send_request(request).await.map_err(io::Error::other)?;
        Ok(answer.map(|body| body.map_err(io::Error::other).boxed_unsync()))
    }

    async fn send(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Body> {
        let (Route::Cluster(proxy), true) = (&self.route, self.signs_in) else {
            return self.send_once(method, path, body).await;
        };
        if !self.token.borrow().is_empty() {
            match self.send_once(method.clone(), path, body.clone()).await {
                Err(Error::Refused(refusal)) if refusal.status == Refusal::NO_TOKEN => {}
                answer => return answer,
            }
        }
        let secret = remuster_launcher::fresh_secret();
        proxy.vouch_for(&secret).await.map_err(|(cause, hint)| Error::input(cause, hint))?;
        self.token.replace(secret);
        let token =
            self.json(self.send_once(Method::POST, "/v1/sign-in", Vec::new()).await?).await?;
        self.token.replace(token);
        self.send_once(method, path, body).await
    }

    async fn send_once(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Body> {
        let (head, body) = self.in_time(self.exchange(method, path, body)).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let answer: Value = self.json(body).await.map_err(|_| self.foreign(head.status))?;
        // A `Status` object comes from the Kubernetes API server, not from remuster's server.
        if let Some(message) = answer["message"].as_str().filter(|_| answer["kind"] == "Status") {
            let hint = "check the namespace, and that you may use the proxy of its Service";
            let refuse = || Error::input(format!("cannot reach {}: {message}", self.url), hint);
            return Err(if head.status.is_server_error() {
                self.unreachable(message)
            } else {
                refuse()
            });
        }
        let refusal: Refusal =
            serde_json::from_value(answer).map_err(|_| self.foreign(head.status))?;
        Err(Error::Refused(Box::new(Refusal { status: head.status.as_u16(), ..refusal })))
    }

    async fn json<T: DeserializeOwned>(&self, body: Body) -> Result<T> {
        let bytes = self.in_time(body.collect()).await?.to_bytes();
        serde_json::from_slice(&bytes).map_err(|error| self.foreign(error))
    }

    fn unreachable(&self, error: impl std::fmt::Display) -> Error {
        let cause = format!("the server at {} did not answer: {error}", self.url);
        let hint = "check that it is running; `remuster jobs` shows whether a command took effect";
        Error::Refused(Box::new(Refusal::new(Refusal::UNAVAILABLE, cause, hint)))
    }

    fn foreign(&self, error: impl std::fmt::Display) -> Error {
        Error::input(
            format!("{} does not answer as a remuster server does: {error}", self.url),
            "check --server",
        )
    }
}
