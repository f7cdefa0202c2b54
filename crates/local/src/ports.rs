//! Keeps the ports of jobs' plugins and of services' instances apart, since all pods share one network.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::{fs, io};

use remuster_agent::descriptors::is_exhaustion;
use remuster_core::model::id::Uid;
use remuster_core::model::submission::Submission;
use remuster_core::pods::plugins::{Network, Plugins};
use remuster_protocol::transport::listen_locally;

const SHIFT_MAX: u16 = 4096;
/// These are below Linux's ephemeral ports, which an outgoing connection might take before the instance
/// binds.
const INSTANCE_PORTS: Range<u16> = 20_000..30_000;

/// Reserves a free port for an instance, other than its service's. No server on this machine gives it out
/// again while the returned socket is open. It is chosen at random, so that stale routes lead nowhere.
pub fn reserve(besides: u16) -> io::Result<(u16, UnixListener)> {
    let random = RandomState::new().hash_one(());
    let first = INSTANCE_PORTS.start + (random % INSTANCE_PORTS.len() as u64) as u16;
    let ports = (first..INSTANCE_PORTS.end).chain(INSTANCE_PORTS.start..first);
    let claim = |port| {
        let lock = listen_locally(&format!("remuster/instance-port/{port}"))?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map(|_| (port, lock))
    };
    let mut claims = ports.filter(|&port| port != besides).map(claim);
    let found = claims.find(|claim| claim.as_ref().err().is_none_or(is_exhaustion));
    found.unwrap_or_else(|| Err(io::Error::other("no port from 20000 to 29999 is free")))
}

/// The offset by which a job's ports were shifted, and the resulting ports.
type Claim = (u16, Vec<u16>);

/// The ports that jobs have claimed. Each claim is also a file, since another server may start the job's
/// later pods.
pub struct Ports {
    directory: PathBuf,
    claims: BTreeMap<Uid, Claim>,
}

impl Ports {
    pub fn load(directory: PathBuf) -> Ports {
        let files = fs::read_dir(&directory).into_iter().flatten().flatten();
        let claims = files.filter_map(|file| {
            let uid = file.file_name().to_str()?.strip_suffix(".ports")?.to_owned();
            Some((uid, serde_json::from_slice(&fs::read(file.path()).ok()?).ok()?))
        });
        Ports { claims: claims.map(|(uid, claim)| (Uid::from(uid), claim)).collect(), directory }
    }

    /// Chooses a job's ports. It keeps those that it names if they are free, and otherwise all are shifted.
    pub fn network(&mut self, job: &Submission) -> Network {
        let ports =
            |shift| Plugins { manifest: &job.manifest, network: Network::Shared { shift } }.ports();
        if !self.claims.contains_key(&job.uid) && !ports(0).is_empty() {
            let is_free = |port: &u16| {
                !self.claims.values().any(|(_, taken)| taken.contains(port))
                    && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()
            };
            let shift = (0..SHIFT_MAX).find(|&shift| ports(shift).iter().all(is_free)).unwrap_or(0);
            let claim = (shift, ports(shift));
            // A failed write affects only pods that start after a restart of the server.
            let _ = serde_json::to_vec(&claim).map(|json| fs::write(self.file(&job.uid), json));
            self.claims.insert(job.uid.clone(), claim);
        }
        Network::Shared { shift: self.claims.get(&job.uid).map_or(0, |(shift, _)| *shift) }
    }

    pub fn release(&mut self, uid: &Uid) {
        if self.claims.remove(uid).is_some() {
            let _ = fs::remove_file(self.file(uid));
        }
    }

    fn file(&self, uid: &Uid) -> PathBuf {
        self.directory.join(format!("{uid}.ports"))
    }
}
