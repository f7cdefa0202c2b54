//! The flags with which a server speaks MindCluster's Recover protocol.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use remuster_clusterd::{Settings, Tls};
use remuster_controller::server::Handle;
use remuster_core::health::reported::Level;
use remuster_core::model::manager::Timing;
use remuster_formats::mindcluster::public::Rules;
use remuster_formats::quantity;

use super::log;
use remuster_launcher::process::runtime;
use remuster_launcher::{Error, Result};

const NAMESPACES_DEFAULT: [&str; 3] = ["kube-system", "mindx-dl", "cluster-system"];

#[derive(clap::Args)]
#[command(next_help_heading = "MindCluster's Recover protocol")]
#[group(id = "Recover", requires = "recover_listen")]
pub struct Args {
    /// Serve it here; its clients dial port 8899 [default: it is off]
    #[arg(long, value_name = "ADDR", value_parser = crate::args::values::address)]
    recover_listen: Option<SocketAddr>,
    /// What jobs find in MINDX_SERVER_IP [default: that address, or the host of --advertise]
    #[arg(long, value_name = "HOST")]
    recover_advertise: Option<String>,
    /// Ask for mutual TLS, with the tls.crt, tls.key and ca.crt of this directory
    #[arg(long, value_name = "DIR")]
    recover_tls: Option<PathBuf>,
    /// On Kubernetes, take calls from any address, for a network that hides those of pods
    #[arg(long)]
    recover_from_anywhere: bool,
    /// For hardware to let go of what a fault has left, before a job goes on [default: 0s]
    #[arg(long, value_name = "DURATION", value_parser = quantity::duration)]
    recover_settle: Option<Duration>,
    /// The deadline of each report [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = quantity::positive_duration)]
    recover_timeout: Option<Duration>,
    /// For the Go client to read a signal, before the next overwrites it [default: 1200ms]
    #[arg(long, value_name = "DURATION", value_parser = quantity::duration)]
    recover_read_time: Option<Duration>,
    /// The level of a public fault's code, as in 220001002=SeparateNPU; repeatable
    #[arg(long, value_name = "CODE=LEVEL", value_parser = fault_code)]
    fault_code: Vec<(String, Level)>,
    /// Who else may send public faults; repeatable
    #[arg(long, value_name = "NAME")]
    fault_sender: Vec<String>,
    /// Whose ConfigMaps and pods may tell of faults; repeatable [default: kube-system, mindx-dl, cluster-system]
    #[arg(long, value_name = "NAME")]
    fault_namespace: Vec<String>,
}

fn fault_code(text: &str) -> std::result::Result<(String, Level), String> {
    let (code, level) = text.split_once('=').ok_or("write CODE=LEVEL")?;
    let levels = || format!("the levels are {}", Level::NAMES.map(|(name, _)| name).join(", "));
    let code = Some(code).filter(|code| code.len() == 9).ok_or("a code has 9 characters")?;
    Ok((code.to_owned(), Level::named(level).ok_or_else(levels)?))
}

/// The Recover protocol's port, bound but not yet served, and its settings.
pub struct Recover {
    listener: TcpListener,
    pub settings: Settings,
    pub host: Option<String>,
    pub namespaces: Vec<String>,
}

impl Args {
    pub fn is_on(&self) -> bool {
        self.recover_listen.is_some()
    }

    pub fn open(self) -> Result<Option<Recover>> {
        let Some(address) = self.recover_listen else { return Ok(None) };
        let tls = self.recover_tls.as_deref().map(Tls::read).transpose();
        let tls = tls.map_err(|cause| Error::input(cause, "give certificates and a key in PEM"))?;
        let listener = remuster_protocol::accept::listen(address).map_err(|error| {
            Error::input(format!("cannot listen on {address}: {error}"), "change --recover-listen")
        })?;
        let (mut rules, usual) = (Rules::default(), Timing::default());
        rules.levels.extend(self.fault_code);
        rules.senders.extend(self.fault_sender);
        let timing = Timing {
            settle: self.recover_settle.unwrap_or(usual.settle),
            report: self.recover_timeout.unwrap_or(usual.report),
        };
        // MindCluster's client polls at least once a second.
        let read_time = self.recover_read_time.unwrap_or(Duration::from_millis(1200));
        let settings =
            Settings { timing, read_time, rules, checks_peers: !self.recover_from_anywhere, tls };
        let namespaces = match self.fault_namespace.is_empty() {
            true => NAMESPACES_DEFAULT.map(String::from).into(),
            false => self.fault_namespace,
        };
        Ok(Some(Recover { listener, settings, host: self.recover_advertise, namespaces }))
    }
}

impl Recover {
    /// The host at which pods on this machine reach the Recover port.
    pub fn local_host(&self) -> String {
        let own =
            self.listener.local_addr().ok().map(|own| own.ip()).filter(|ip| !ip.is_unspecified());
        self.host.clone().or(own.map(|ip| ip.to_string())).unwrap_or("127.0.0.1".into())
    }

    /// Serves the protocol on a thread of its own, so that thousands of clients delay no other recovery.
    pub fn serve(self, handle: Handle) -> std::io::Result<()> {
        log(&format!("speaking Recover on {}", self.listener.local_addr()?));
        let serving = remuster_clusterd::serve(self.listener, handle, self.settings);
        std::thread::spawn(move || runtime(c"remuster-recover")?.block_on(serving));
        Ok(())
    }
}
