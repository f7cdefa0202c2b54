//! The agent's side of warm starts: a fork server, and a standby process ready for each rank.
//!
//! The first attempt starts cold and journals its imports. The fork server, which is the ranks'
//! own command held at interpreter start-up, repeats them. See `python/remuster/_warm`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use remuster_core::Signal;
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType,
};
use serde::Deserialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::config::Config;
use crate::environment::{self, Variables};
use crate::page::MemoryFile;
use crate::{process, python};

/// The kernel passes at most this many descriptors in a message.
const STANDBYS_MAX: usize = 253;
/// A server that dies this many times in a row without answering will not start to work.
const DEATHS_MAX: u32 = 3;

pub struct Standby {
    pub pid: u32,
    socket: OwnedFd,
}

impl Standby {
    pub fn launch(
        self,
        page: &str,
        variables: &Variables,
        arguments: &[OsString],
        outputs: &[OwnedFd; 2],
    ) -> io::Result<u32> {
        let variables = variables
            .iter()
            .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
        let arguments = arguments.iter().map(|argument| argument.as_bytes().to_vec());
        let fields = [page.as_bytes().to_vec()]
            .into_iter()
            .chain(variables)
            .chain([Vec::new()])
            .chain(arguments);
        let order: Vec<u8> = fields.flat_map(|field| field.into_iter().chain([0])).collect();
        send(self.socket.as_fd(), &order, &outputs.each_ref().map(AsFd::as_fd))?;
        Ok(self.pid)
    }
}

#[derive(Deserialize)]
struct Reply {
    journal: u64,
    notes: Vec<String>,
    #[serde(default)]
    pids: Vec<u32>,
    cold: Option<String>,
}

struct Server {
    /// The `setsid` id that the server and its standbys keep, though the server's pid changes.
    session: u32,
    control: AsyncFd<OwnedFd>,
    /// The agent's ends of the sockets of the standbys that have been asked for.
    requested: Option<Vec<OwnedFd>>,
}

/// The standbys that the server forked when the import journal had the length `journal`, or why it could not.
struct Pool {
    journal: u64,
    standbys: Result<Vec<Standby>, String>,
}

pub struct Warm {
    config: Arc<Config>,
    journal: MemoryFile,
    server: Option<Server>,
    deaths: u32,
    pool: Option<Pool>,
    notes: Vec<String>,
    notes_shown: Vec<String>,
}

impl Warm {
    pub fn new(config: Arc<Config>) -> io::Result<Warm> {
        let journal = MemoryFile::new("remuster-imports")?;
        let line = |module| format!("('import', '{module}', {{}})\n");
        let known: String = config.preload.iter().map(line).collect();
        journal.appender()?.write_all(known.as_bytes())?;
        Ok(Warm {
            config,
            journal,
            server: None,
            deaths: 0,
            pool: None,
            notes: Vec::new(),
            notes_shown: Vec::new(),
        })
    }

    /// The file in which ranks record their imports, or an empty string if every start is cold.
    pub fn journal_path(&self) -> String {
        if self.config.cold_reason.is_some() { String::new() } else { self.journal.path() }
    }

    /// The journal, if it has grown beyond `length`.
    pub fn journal_beyond(&self, length: usize) -> Option<Vec<u8>> {
        (self.journal.length() > length as u64).then(|| self.journal.contents())
    }

    /// Adds what another node's ranks have imported, so that a spare starts warm.
    pub fn preload(&mut self, imports: &[u8]) {
        let lines = |text| {
            <[u8]>::split_inclusive(text, |&byte| byte == b'\n')
                .filter(|line| line.ends_with(b"\n"))
        };
        let own = self.journal.contents();
        let mut known: BTreeSet<&[u8]> = lines(&own).collect();
        let fresh: Vec<&[u8]> = lines(imports).filter(|line| known.insert(line)).collect();
        // If this write fails, the spare starts cold.
        let _ = self.journal.appender().and_then(|mut journal| journal.write_all(&fresh.concat()));
    }

    pub fn owns(&self, pid: u32) -> bool {
        self.server.as_ref().is_some_and(|server| {
            process::stat(pid).is_some_and(|stat| stat.session == server.session)
        })
    }

    /// Takes `count` standbys, or says why the ranks must start cold. Returns `None` if that is not known
    /// yet.
    pub fn take(&mut self, count: usize) -> Option<Result<Vec<Standby>, String>> {
        if let Some(reason) = self.hopeless() {
            return Some(Err(reason));
        }
        let is_frozen = |pid| process::stat(pid).is_some_and(|stat| stat.state == 'T');
        if self.processes().into_iter().any(is_frozen) {
            self.lose_server();
        }
        self.stock(count);
        match self.pool.as_mut().map(|pool| &mut pool.standbys) {
            Some(Err(reason)) => Some(Err(reason.clone())),
            Some(Ok(standbys)) if standbys.len() >= count => {
                Some(Ok(standbys.drain(..count).collect()))
            }
            _ => self.hopeless().map(Err),
        }
    }

    fn hopeless(&self) -> Option<String> {
        let reason = if let Some(reason) = &self.config.cold_reason {
            reason
        } else if self.journal.length() == 0 {
            "the script was not seen to import an installed library"
        } else if self.config.ranks as usize > STANDBYS_MAX {
            "the node has more ranks than one fork server can start"
        } else if self.deaths >= DEATHS_MAX {
            "the fork server keeps dying"
        } else {
            return None;
        };
        Some(reason.to_owned())
    }

    /// What the user has not yet been told about libraries that are not preloaded.
    pub fn fresh_notes(&mut self) -> Vec<String> {
        let fresh =
            self.notes.iter().filter(|note| !self.notes_shown.contains(note)).cloned().collect();
        self.notes_shown.clone_from(&self.notes);
        fresh
    }

    pub fn replenish(&mut self) {
        self.stock(self.config.ranks as usize);
    }

    /// Asks the server for standbys, unless `count` are ready that have imported all that the ranks have.
    fn stock(&mut self, count: usize) {
        self.pool.take_if(|pool| pool.journal != self.journal.length());
        let at_hand = self.pool.as_ref().map(|pool| pool.standbys.as_ref().map_or(count, Vec::len));
        let lacking = count.saturating_sub(at_hand.unwrap_or(0));
        let asked = self.server.as_ref().is_some_and(|server| server.requested.is_some());
        if lacking > 0 && !asked && self.hopeless().is_none() && self.request(lacking).is_err() {
            self.lose_server();
        }
    }

    fn request(&mut self, count: usize) -> io::Result<()> {
        let server = match self.server.take() {
            Some(server) => server,
            None => self.start_server()?,
        };
        let server = self.server.insert(server);
        let pairs: Vec<_> = (0..count).map(|_| socket_pair()).collect::<io::Result<_>>()?;
        let (ours, theirs): (Vec<OwnedFd>, Vec<OwnedFd>) = pairs.into_iter().unzip();
        send(server.control.as_fd(), b"fork", &theirs.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        server.requested = Some(ours);
        Ok(())
    }

    fn start_server(&self) -> io::Result<Server> {
        let (common, own_names) =
            (environment::common(&self.config), environment::own_names(&self.config));
        let (ours, theirs) = socket_pair()?;
        let role = format!(
            "server:{}:{}:{}",
            theirs.as_raw_fd(),
            self.journal.path(),
            own_names.join(",")
        );
        let program = &self.config.program;
        let mut command = Command::new(&program.executable);
        command.args(&program.leading).args(&program.arguments).envs(common);
        command
            .envs(python::shim(&self.config.python_path, role))
            .env("REMUSTER_SHIM_ROOM", ".".repeat(1024));
        for name in own_names {
            command.env_remove(name);
        }
        // Python notes at start-up whether its streams can seek, and a rank's cannot.
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let session = process::spawn(&mut command, &[theirs.as_fd()], true)?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as it is registered.
        let control = unsafe { AsyncFd::register_with_interest(ours, Interest::READABLE) }?;
        Ok(Server { session, control, requested: None })
    }

    /// Waits for the server to answer or die. Safe to cancel.
    pub async fn changed(&mut self) {
        let Some(server) = &mut self.server else { return std::future::pending().await };
        let receive = |control: &OwnedFd| {
            let mut buffer = vec![0; 64 << 10];
            let (length, _) = rustix::net::recv(control, &mut buffer[..], RecvFlags::DONTWAIT)?;
            Ok(serde_json::from_slice::<Reply>(&buffer[..length]).ok())
        };
        let reply = server.control.async_io(Interest::READABLE, receive).await;
        match (reply, server.requested.take()) {
            (Ok(Some(reply)), Some(sockets))
                if reply.cold.is_some() || reply.pids.len() == sockets.len() =>
            {
                let kept = self.pool.take().filter(|pool| pool.journal == reply.journal);
                let mut standbys = kept.and_then(|pool| pool.standbys.ok()).unwrap_or_default();
                let fresh = reply.pids.into_iter().zip(sockets);
                standbys.extend(fresh.map(|(pid, socket)| Standby { pid, socket }));
                self.pool = Some(Pool {
                    journal: reply.journal,
                    standbys: reply.cold.map_or(Ok(standbys), Err),
                });
                (self.notes, self.deaths) = (reply.notes, 0);
            }
            _ => self.lose_server(),
        }
    }

    pub fn handle_exit(&mut self, pid: u32) {
        self.pool.take_if(|pool| pool.standbys.iter().flatten().any(|standby| standby.pid == pid));
    }

    fn processes(&self) -> Vec<u32> {
        let children = process::children(std::process::id()).into_iter();
        process::trees(children.filter(|&pid| self.owns(pid)).collect())
    }

    /// Kills the server and its standbys, so that the next ones import everything anew.
    pub fn discard(&mut self) {
        self.processes().into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
        (self.server, self.pool) = (None, None);
    }

    fn lose_server(&mut self) {
        self.discard();
        self.deaths += 1;
    }
}

fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

fn send(socket: BorrowedFd<'_>, message: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(STANDBYS_MAX))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(fds));
    rustix::net::sendmsg(
        socket,
        &[IoSlice::new(message)],
        &mut attached,
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    )?;
    Ok(())
}
