//! `remuster server --backend kubernetes`

use std::env;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::process::ExitCode;
use std::time::Duration;

use remuster_controller::server::Engine;
use remuster_core::model::address;
use remuster_kubernetes::{Leader, RecoverSettings, Settings};
use remuster_web::api::{self, Api};
use tokio::sync::oneshot;

use super::{Common, log};
use crate::args::values;
use crate::machine::unstarted;
use crate::resource_file::ResourceFile;
use remuster_launcher::process::runtime;
use remuster_launcher::{Error, Result};

pub const POD_VARIABLE: &str = "REMUSTER_POD_NAME";
const AGENT_PORT_DEFAULT: u16 = 7412;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes")]
#[group(id = "Kubernetes")]
pub struct Args {
    /// Where the server keeps its Lease, its Secret and its queues [default: remuster]
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    namespace: Option<String>,
    /// An image that has `remuster` on its PATH, from which pods get their agent
    #[arg(long, value_name = "IMAGE")]
    agent_image: Option<String>,
    /// Where agents reach this server; the port is 7412 unless given
    #[arg(long, value_name = "HOST[:PORT]", value_parser = advertised)]
    advertise: Option<(String, u16)>,
    /// Where to listen for agents [default: all addresses, on the port of --advertise]
    #[arg(long, value_name = "ADDR", value_parser = crate::args::values::address, requires = "advertise")]
    agent_listen: Option<SocketAddr>,
    /// Also place the pods that name this scheduler, such as volcano or yunikorn; repeatable
    #[arg(long, value_name = "NAME")]
    scheduler_name: Vec<String>,
    /// Run batch.volcano.sh Jobs, in place of Volcano's controller
    #[arg(long)]
    volcano: bool,
    /// How many ended jobs keep their reports after they are deleted [default: 1000]
    #[arg(long, value_name = "N")]
    keep_reports: Option<usize>,
}

fn advertised(text: &str) -> std::result::Result<(String, u16), String> {
    let found = address::split(text).filter(|(_, port)| *port != Some(0));
    let (host, port) = found.ok_or("write HOST:PORT, with a host that pods can reach")?;
    Ok((host.to_owned(), port.unwrap_or(AGENT_PORT_DEFAULT)))
}

impl Args {
    pub fn are_given(&self) -> bool {
        let named =
            self.namespace.is_some() || self.agent_image.is_some() || self.advertise.is_some();
        named || self.volcano || self.keep_reports.is_some() || !self.scheduler_name.is_empty()
    }

    fn listen(&self) -> Result<Option<TcpListener>> {
        let Some((_, port)) = self.advertise else { return Ok(None) };
        let bound = remuster_protocol::accept::listen(
            self.agent_listen.unwrap_or((Ipv6Addr::UNSPECIFIED, port).into()),
        );
        let listener = bound.map_err(|error| {
            Error::input(
                format!("cannot listen for agents: {error}"),
                "choose another port, or --agent-listen",
            )
        })?;
        Ok(Some(listener))
    }
}

pub(super) fn main(args: Args, file: Option<ResourceFile>, common: Common) -> Result<ExitCode> {
    let agents = args.listen()?;
    let address = |(host, port): (String, u16)| address::join(&host, port);
    let recover = common.recover.as_ref().map(|own| RecoverSettings {
        host: own.host.clone().or(args.advertise.as_ref().map(|(host, _)| host.clone())),
        rules: own.settings.rules.clone(),
        namespaces: own.namespaces.clone(),
    });
    let settings = Settings {
        recover,
        namespace: args.namespace.unwrap_or("remuster".into()),
        scheduler_names: ["remuster".into()].into_iter().chain(args.scheduler_name).collect(),
        volcano: args.volcano,
        agent_image: args.agent_image,
        advertise: args.advertise.map(address),
        pod: env::var(POD_VARIABLE).ok().zip(env::var("REMUSTER_POD_IP").ok()),
        home: common.home.clone(),
        log_bytes_max: common.log_bytes_max,
        archived_max: args.keep_reports.unwrap_or(1000),
        log,
    };
    let (tell, told) = oneshot::channel();
    let standby = common.front.listener.try_clone()?;
    // The cluster's traffic has a thread of its own, so that it never delays a recovery.
    std::thread::spawn(move || {
        runtime(c"remuster-k8s")?.block_on(async {
            let standing_by = tokio::spawn(api::stand_by(standby));
            let leader = remuster_kubernetes::lead(settings, agents).await;
            standing_by.abort();
            let _ = tell.send(leader);
            std::future::pending::<std::io::Result<()>>().await
        })
    });

    runtime(c"remuster-server")?.block_on(async {
        let Common { home, front, database, mode, recover, .. } = common;
        let mut stop = std::pin::pin!(super::stopping()?);
        let Leader { mut backend, registry, token: shared_token, mut deposed, keeping } = tokio::select! {
            () = &mut stop => return Ok(ExitCode::SUCCESS),
            leader = told => leader.map_err(std::io::Error::other)?.map_err(|(cause, hint)| Error::input(cause, hint))?,
        };
        let queues = backend.first_queues();
        let (engine, handle) = Engine::start(mode, database, backend, queues).map_err(|error| unstarted(&home, error))?;
        let api = Api::new(handle.clone(), Some(registry), home.clone(), &[&front.token, &shared_token], crate::access::owner());
        let api = api.map_err(|error| Error::home(&home, error))?;
        recover.map(|own| own.serve(handle.clone())).transpose()?;
        let news = |url: &str| format!("leading, and listening on {url}");
        let _claim = front.serve(api, super::follow(file, handle), news)?;
        let mut code = ExitCode::SUCCESS;
        let end = async {
            tokio::select! {
                () = stop => {}
                why = &mut deposed => {
                    log(&format!("stopping, as {}", why.unwrap_or_default()));
                    code = ExitCode::FAILURE;
                }
            }
        };
        engine.run(end).await;
        drop(deposed);
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, keeping).await;
        Ok(code)
    })
}
