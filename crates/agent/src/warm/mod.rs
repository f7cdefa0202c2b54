//! The agent's side of warm starts: a fork server, and a standby process ready for each rank.
//!
//! The first attempt starts cold and journals its imports. The fork server, which is the ranks'
//! own command held at interpreter start-up, repeats them. A standby then imports, as the rank
//! that it will become, what ranks cannot share. See `python/remuster/_warm`.

mod remarks;
mod standby;

use std::collections::BTreeSet;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use remuster_core::Signal;
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use self::remarks::Remark;
use self::remarks::Remarks;
pub use self::standby::{Assignment, Standby};
use crate::config::Config;
use crate::environment;
use crate::page::MemoryFile;
use crate::{process, python};

/// The kernel passes at most this many descriptors in a message.
const STANDBYS_MAX: usize = 253;
/// A server that dies this many times in a row without answering will not start to work.
const DEATHS_MAX: u32 = 3;
/// Standbys begin their own imports once the journal has not grown for this long, since a script that is
/// still importing would make them begin again.
const QUIET: Duration = Duration::from_secs(1);
/// How a line of the journal begins if it says that a preloaded library must not be used.
const STALE: &[u8] = b"('stale',";

#[derive(Deserialize)]
struct Reply {
    /// The length of the journal that the server has followed.
    journal: u64,
    pids: Vec<u32>,
    /// Why the server holds nothing that is worth forking.
    cold: Option<String>,
    /// Whether ranks import libraries that the server does not hold.
    partial: bool,
}

struct Server {
    /// The `setsid` id that the server and its standbys keep, though the server's pid changes.
    session: u32,
    control: AsyncFd<OwnedFd>,
    /// The agent's ends of the sockets of the standbys that have been asked for.
    requested: Option<Vec<OwnedFd>>,
}

pub struct Warm {
    config: Arc<Config>,
    journal: MemoryFile,
    /// The journal's length when the standbys were last checked against it.
    checked: u64,
    pub remarks: Remarks,
    server: Option<Server>,
    deaths: u32,
    /// The server's last reply and its time, unless the journal has grown since.
    reply: Option<(Reply, Instant)>,
    /// The standbys, oldest first.
    standbys: Vec<Standby>,
    /// How many standbys in a row have died in their imports without saying why.
    import_deaths: u32,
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
            checked: 0,
            remarks: Remarks::new()?,
            server: None,
            deaths: 0,
            reply: None,
            standbys: Vec::new(),
            import_deaths: 0,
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

    /// Takes a standby for each of `ranks`, or says why they must start cold. Returns `None` if that is not
    /// known yet.
    pub fn take(&mut self, ranks: &[Assignment]) -> Option<Result<Vec<Standby>, String>> {
        if let Some(reason) = self.hopeless() {
            return Some(Err(reason));
        }
        let is_frozen = |pid| process::stat(pid).is_some_and(|stat| stat.state == 'T');
        if self.processes().into_iter().any(is_frozen) {
            self.lose_server();
        }
        self.drop_outdated();
        let unprepared: Vec<&Assignment> =
            ranks.iter().filter(|rank| self.prepared_for(rank).is_none()).collect();
        let is_awaited = |rank| self.standbys.iter().any(|standby| standby.is_worth_awaiting(rank));
        if unprepared.iter().copied().any(is_awaited) {
            return None;
        }
        if !unprepared.is_empty() {
            if let Some(reason) = self.reply.as_ref().and_then(|(reply, _)| reply.cold.clone()) {
                return Some(Err(reason));
            }
            let shared = self.standbys.iter().filter(|own| own.local_rank().is_none()).count();
            if shared < unprepared.len() {
                self.ask_for(unprepared.len() - shared);
                return self.hopeless().map(Err);
            }
        }
        let taken = ranks.iter().filter_map(|rank| {
            let index = self.prepared_for(rank).or_else(|| self.shared())?;
            Some(self.standbys.remove(index))
        });
        let taken = taken.collect();
        // The others of these ranks were prepared for another place, or would slow the recovery.
        self.dismiss(|standby| {
            ranks.iter().any(|rank| standby.local_rank() == Some(rank.local_rank))
        });
        Some(Ok(taken))
    }

    fn prepared_for(&self, rank: &Assignment) -> Option<usize> {
        self.standbys.iter().rposition(|standby| standby.is_prepared_for(rank))
    }

    fn shared(&self) -> Option<usize> {
        self.standbys.iter().position(|standby| standby.local_rank().is_none())
    }

    fn dismiss(&mut self, is_unwanted: impl Fn(&Standby) -> bool) {
        self.standbys.extract_if(.., |standby| is_unwanted(standby)).for_each(Standby::dismiss);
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

    /// Works towards one standby for each rank that has imported all that the ranks have. `expected` gives
    /// the variables that a local rank will probably have in the next attempt.
    pub fn replenish(&mut self, expected: impl Fn(u32) -> Assignment) {
        self.drop_outdated();
        let current =
            self.standbys.iter().filter(|standby| standby.journal == self.checked).count();
        let lacking = (self.config.ranks as usize).saturating_sub(current);
        match &self.reply {
            Some((Reply { cold: Some(_), partial: false, .. }, _)) => {}
            _ if lacking > 0 => self.ask_for(lacking),
            Some((Reply { partial: true, .. }, at)) if at.elapsed() >= QUIET => {
                (0..self.config.ranks).for_each(|local_rank| self.prepare(local_rank, &expected));
            }
            _ => {}
        }
    }

    fn prepare(&mut self, local_rank: u32, expected: impl Fn(u32) -> Assignment) {
        let is_its = |standby: &Standby| standby.local_rank() == Some(local_rank);
        let has_one = self.standbys.iter().any(|own| is_its(own) && own.journal == self.checked);
        if has_one || self.import_deaths >= DEATHS_MAX * self.config.ranks {
            return;
        }
        self.dismiss(|standby| is_its(standby) && standby.is_importing());
        if let Some(index) = self.shared()
            && self.standbys[index].prepare(&expected(local_rank)).is_err()
        {
            self.standbys.remove(index);
        }
    }

    /// Drops what the journal has outgrown. A standby with imports of its own takes seconds to replace, and a
    /// failing rank often imports one more module, so it stays until its successor is ready.
    fn drop_outdated(&mut self) {
        let length = self.journal.length();
        if length != self.checked {
            let contents = self.journal.contents();
            let stale_at = memchr::memmem::rfind(&contents, STALE).map(|at| at as u64);
            self.dismiss(|standby| {
                let is_behind = standby.local_rank().is_none() && standby.journal < length;
                is_behind || Some(standby.journal) <= stale_at
            });
            self.reply.take_if(|(reply, _)| reply.journal < length);
            (self.checked, self.import_deaths) = (length, 0);
        }
    }

    fn ask_for(&mut self, count: usize) {
        let asked = self.server.as_ref().is_some_and(|server| server.requested.is_some());
        if !asked && self.hopeless().is_none() && self.request(count).is_err() {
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
        Ok(Server { session, control: register(ours)?, requested: None })
    }

    /// Waits for the server, or a standby that is importing, to answer or die. Safe to cancel.
    pub async fn changed(&mut self) {
        let Some(server) = &mut self.server else { return std::future::pending().await };
        let importing = self.standbys.iter_mut().filter(|standby| standby.is_importing());
        let mut waits: Vec<_> = importing
            .map(|standby| Box::pin(async { (standby.pid, standby.finish_importing().await) }))
            .collect();
        let first = std::future::poll_fn(move |context| {
            let mut polls = waits.iter_mut().map(|wait| wait.as_mut().poll(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        tokio::select! {
            reply = receive(&server.control) => self.handle_reply(reply),
            (pid, succeeded) = first => self.handle_imports_end(pid, succeeded),
        }
    }

    fn handle_reply(&mut self, reply: Option<Reply>) {
        let sockets = self.server.as_mut().and_then(|server| server.requested.take());
        let (Some(reply), Some(sockets)) = (reply, sockets) else { return self.lose_server() };
        let needs_none = reply.cold.is_some() && !reply.partial;
        if reply.pids.len() != sockets.len() && !needs_none {
            return self.lose_server();
        }
        self.deaths = 0;
        self.drop_outdated();
        if reply.journal == self.checked {
            let fresh = reply.pids.iter().zip(sockets).filter_map(|(&pid, socket)| {
                Some(Standby::new(pid, reply.journal, register(socket).ok()?))
            });
            self.standbys.extend(fresh);
            self.reply = Some((reply, Instant::now()));
        }
    }

    fn handle_imports_end(&mut self, pid: u32, succeeded: bool) {
        let Some(standby) = self.standbys.iter().find(|standby| standby.pid == pid) else { return };
        let local_rank = standby.local_rank();
        if succeeded {
            self.import_deaths = 0;
            self.dismiss(|other| other.local_rank() == local_rank && other.pid != pid);
        } else {
            self.import_deaths += 1;
            self.dismiss(|other| other.pid == pid);
        }
    }

    pub fn handle_exit(&mut self, pid: u32) {
        let ended = self.standbys.extract_if(.., |standby| standby.pid == pid);
        self.import_deaths += ended.filter(Standby::is_importing).count() as u32;
    }

    fn processes(&self) -> Vec<u32> {
        let children = process::children(std::process::id()).into_iter();
        process::trees(children.filter(|&pid| self.owns(pid)).collect())
    }

    /// Kills the server and its standbys, so that the next ones import everything anew.
    pub fn discard(&mut self) {
        self.processes().into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
        (self.server, self.reply) = (None, None);
        self.standbys.clear();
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

fn register(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is registered.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}

/// The next message, or `None` if its sender has gone. Safe to cancel.
async fn receive<T: DeserializeOwned>(socket: &AsyncFd<OwnedFd>) -> Option<T> {
    let read = |socket: &OwnedFd| {
        let mut buffer = vec![0; 64 << 10];
        let (length, _) = rustix::net::recv(socket, &mut buffer[..], RecvFlags::DONTWAIT)?;
        Ok(serde_json::from_slice(&buffer[..length]).ok())
    };
    socket.async_io(Interest::READABLE, read).await.ok().flatten()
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
