//! The backend for Kubernetes: the operator of remuster's Jobs, and a gang scheduler for any pod.
//!
//! ```text
//! watches --> inputs --> world, nodes --> jobs, foreign pods --> news --> engine
//!    ^                                        | ^                     |
//!    `-------- API server <-- calls <---------' `------- orders ------'
//! ```
//!
//! The watches and calls run on the runtime that [`lead`] is called in. All that decides runs on
//! the engine's thread, and never waits.

mod api;
mod archive;
mod backend;
mod checkup;
mod costs;
pub mod crd;
mod foreign_pods;
mod identity;
mod jobs;
mod keys;
mod lease;
mod logs;
mod managers;
mod namespaces;
mod needs;
mod nodes;
mod npus;
mod objects;
mod outbox;
mod pod_builder;
pub mod proxy;
mod quotas;
mod registry;
mod site;
mod volcano;
mod watch;
mod world;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

pub use backend::Kubernetes;
pub use checkup::checkup;
use remuster_controller::SharedPort;
use remuster_controller::server::cluster::Registry;
use remuster_protocol::secret::Tls;
use remuster_protocol::transport::dial_remote;
use remuster_store::Home;
use serde_json::json;
use tokio::sync::oneshot;

use self::api::{Api, Failure, Kind, Patch};
use self::backend::Leadership;
use self::keys::Keys;
use self::lease::{Lease, Won};
use self::logs::Logs;
use self::objects::{Object, objects};

/// The name of the Lease, the Secret and the Service. It is fixed, since a cluster has one remuster.
const NAME: &str = "remuster";
const QUEUES_KEY: &str = "queues.yaml";
/// The Service selects the pod that has this label.
const LEADER: &str = "remuster.dev/leader";
/// The name of the listener on which a new leader tells the old one to stop. No job has such a UID.
const SUCCESSION: &str = "succession";
const RETRY_EVERY: Duration = Duration::from_secs(1);

pub struct RecoverSettings {
    /// The host at which jobs reach the Recover service.
    pub host: Option<String>,
    pub rules: remuster_formats::mindcluster::public::Rules,
    /// The namespaces that may report faults, besides the server's own.
    pub namespaces: Vec<String>,
}

impl RecoverSettings {
    fn trusts(&self, own: &str, namespace: &str) -> bool {
        namespace == own || self.namespaces.iter().any(|trusted| trusted == namespace)
    }
}

pub struct Settings {
    /// The namespace of the Lease, the Secret and the queues.
    pub namespace: String,
    /// The `schedulerName`s that remuster serves. Its own pods use the first.
    pub scheduler_names: Vec<String>,
    /// Whether to run Volcano's Jobs.
    pub volcano: bool,
    /// An image that has `remuster`. Jobs with agents need it and `advertise`, where agents reach this server.
    pub agent_image: Option<String>,
    pub advertise: Option<String>,
    /// The name and IP address of this process's pod, if it is in one.
    pub pod: Option<(String, String)>,
    /// This is set if the server speaks MindCluster's Recover protocol.
    pub recover: Option<RecoverSettings>,
    pub home: Home,
    /// The disk space that each container's log may take.
    pub log_bytes_max: u64,
    /// How many ended jobs keep their reports once their objects are deleted.
    pub archived_max: usize,
    pub log: fn(&str),
}

impl Settings {
    fn queues_name(&self) -> String {
        format!("{NAME}-queues")
    }
}

/// A cause and its remedy.
pub type Trouble = (String, String);

pub struct Leader {
    pub backend: Kubernetes,
    pub registry: Arc<dyn Registry>,
    /// The bearer token of the server's API.
    pub token: String,
    /// Fires with the reason once another server leads. Close it to give up the leadership.
    pub deposed: oneshot::Receiver<String>,
    /// The task that renews the Lease. It ends when the Lease has been given up.
    pub keeping: tokio::task::JoinHandle<()>,
}

fn trouble(what: &str, failure: &Failure) -> Trouble {
    let hint = match failure.code {
        Failure::NOT_FOUND => "install the chart, or apply its crds/ and create the namespace",
        Failure::FORBIDDEN => "give this account the rights that the chart's does",
        _ => "check the cluster, and the kubeconfig",
    };
    (format!("cannot use {what}: {failure}"), hint.into())
}

async fn connect() -> Result<Api, Trouble> {
    let hint = "set KUBECONFIG, or check that `kubectl get nodes` works";
    Api::connect().await.map_err(|why| (format!("cannot find a cluster: {why}"), hint.into()))
}

/// Waits until this process is the leader and has read the cluster. Agents connect to `listener`.
pub async fn lead(settings: Settings, listener: Option<TcpListener>) -> Result<Leader, Trouble> {
    let (settings, api) = (Arc::new(settings), connect().await?);
    let port = listener.as_ref().and_then(|own| own.local_addr().ok()).map_or(0, |own| own.port());
    let (identity, address) = match &settings.pod {
        Some((pod, ip)) => (pod.clone(), remuster_core::model::address::join(ip, port)),
        None => {
            let home = keys::short_hash(&settings.home.path().to_string_lossy());
            (
                format!("{}-{home}", remuster_store::host_name()),
                settings.advertise.clone().unwrap_or_default(),
            )
        }
    };
    let (namespace, name, log) = (settings.namespace.clone(), NAME.into(), settings.log);
    let lease = Lease { api: api.lane(2), namespace, name, identity, address, log };
    let won = lease.acquire().await.map_err(|failure| trouble("the Lease", &failure))?;
    let (lead, term, predecessor) = (won.until.subscribe(), won.term(), won.deposed.clone());
    let api = api.while_leading(lead.clone());
    let unusable = |error| {
        (format!("cannot listen for agents: {error}"), "choose another --agent-listen".into())
    };
    let shared_port =
        listener.map(SharedPort::open).transpose().map_err(unusable)?.unwrap_or_default();
    let ((depose, mut deposed), (tell_key, key)) = (oneshot::channel(), oneshot::channel());
    let keeping = tokio::spawn(keep(lease, won, shared_port.clone(), key, depose));

    let start = async {
        let keys = loop {
            match Keys::load(&api, &settings.namespace, NAME).await {
                Err(failure) if failure.is_transient() => tokio::time::sleep(RETRY_EVERY).await,
                loaded => break loaded.map_err(|failure| trouble("the Secret", &failure))?,
            }
        };
        let tls = Tls::of_credential(&keys.credential(SUCCESSION)).map_err(unusable)?;
        let _ = tell_key.send(tls.clone());
        tokio::spawn(depose_predecessor(predecessor, tls));
        let (logs, token) = (
            Logs::new(api.clone(), settings.home.clone(), settings.log_bytes_max),
            keys.token.clone(),
        );
        let front = Arc::new(registry::Front {
            api: api.lane(8),
            logs,
            identities: identity::Identities::new(api.lane(16), keys.clone(), &settings),
            since: remuster_controller::wall_clock(),
            settings: settings.clone(),
        });
        let leadership = Leadership { api: api.clone(), term, lead };
        let backend =
            Kubernetes::start(settings.clone(), keys, leadership, front.clone(), shared_port).await;
        let backend = backend.map_err(|(kind, failure)| {
            trouble(&format!("{} of {}", kind.plural, kind.api_version), &failure)
        })?;
        tokio::spawn(costs::keep(api.lane(1), settings.clone()));
        tokio::spawn(take_service(api.clone(), settings.clone()));
        Ok::<_, Trouble>((backend, front, token))
    };
    let (backend, front, token) = tokio::select! {
        started = start => started?,
        why = &mut deposed => return Err((why.unwrap_or_default(), "start this server again".into())),
    };
    Ok(Leader { backend, registry: front, token, deposed, keeping })
}

async fn keep(
    lease: Lease,
    mut won: Won,
    shared_port: SharedPort,
    key: oneshot::Receiver<Tls>,
    mut depose: oneshot::Sender<String>,
) {
    let told = async { shared_port.await_caller(SUCCESSION, key.await.ok()?).await.ok() };
    let why = tokio::select! {
        holder = lease.keep(&mut won) => format!("the Lease has gone to `{holder}`"),
        Some(()) = told => "another server has taken the lead".into(),
        () = depose.closed() => return lease.release(won).await,
    };
    drop((won, depose.send(why)));
}

/// Tells the previous leader to stop. If it is only cut off from the API server, it still serves its agents.
async fn depose_predecessor(predecessor: Option<String>, tls: Tls) -> Option<()> {
    let (host, port) = remuster_core::model::address::split(predecessor.as_ref()?)?;
    let connection = dial_remote(host, port?, Some(SUCCESSION), &tls).await.ok()?;
    // The other side finishes its handshake after this side, so the connection stays open for a moment.
    tokio::time::sleep(RETRY_EVERY).await;
    drop(connection);
    Some(())
}

objects! {
    struct List {
        items: Vec<Object>,
    }
}

/// Moves the leader's label to this pod, so that the Service routes here.
async fn take_service(api: Api, settings: Arc<Settings>) {
    let own = settings.pod.as_ref().map(|(pod, _)| pod);
    let pods = Kind::POD.all_in(&settings.namespace);
    let label = async |pod: &str, value: Option<&str>| {
        let patch = json!({"metadata": {"labels": {LEADER: value}}});
        api.patch(&format!("{pods}/{pod}"), Patch::Merge, &patch).await
    };
    let take = async || {
        let labelled: List = api.get(&format!("{pods}?labelSelector={LEADER}")).await?;
        for earlier in labelled.items.iter().filter(|pod| Some(&pod.metadata.name) != own) {
            label(&earlier.metadata.name, None).await?;
        }
        match own {
            Some(own) => label(own, Some("true")).await.map(drop),
            None => Ok(()),
        }
    };
    while let Err(failure) = take().await {
        (settings.log)(&format!("WARNING: the Service does not lead here yet: {failure}"));
        tokio::time::sleep(RETRY_EVERY).await;
    }
}
