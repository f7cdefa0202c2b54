//! The files by which the nodes of a job agree on which of them runs its controller.
//!
//! `N` names the holder of term N, `N.beat` is its heartbeat, and `N.unreached.ID` says that a launcher cannot
//! reach it. `standby` shows that another node shares the home. No lock is used, because a network file system may keep a lost machine's lock for minutes.
//! [`remuster_core::job::succession`] has the rules.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use remuster_core::job::succession::Pulse;
use remuster_core::model::id::Uid;
use serde::{Deserialize, Serialize};

use crate::{Home, host_name, read_json, write_json};

#[derive(Clone)]
pub struct Terms(PathBuf);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Holder {
    /// The controller with which the job or its allocation began. The nodes know where it listens.
    First {
        node: String,
    },
    Successor {
        node: String,
        host: String,
        port: u16,
    },
    /// No node is to take over. This has how the job ended as JSON, if that is known.
    Closed(Option<String>),
}

/// What one look at the directory shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Listing {
    /// The latest term, or 0 if there is none.
    pub term: u32,
    pub complaints: usize,
}

impl Terms {
    pub fn of(home: &Home, uid: &Uid) -> Terms {
        Terms(home.job(uid).join("terms"))
    }

    /// Lists the directory, since NFS may go on saying that a file does not exist long after it was created.
    pub fn list(&self) -> io::Result<Listing> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Listing::default()),
            entries => entries?,
        };
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names: Vec<String> = entries.map(name).collect::<io::Result<_>>()?;
        let term = names.iter().filter_map(|name| name.parse().ok()).max().unwrap_or(0);
        let complaint = format!("{term}.unreached.");
        Ok(Listing {
            term,
            complaints: names.iter().filter(|name| name.starts_with(&complaint)).count(),
        })
    }

    /// The latest term with its holder, if there is one and it can be read.
    pub fn latest(&self) -> Option<(Pulse, Holder)> {
        let term = self.list().ok()?.term;
        let holder = read_json(&self.0.join(term.to_string())).ok()??;
        Some((Pulse { term, beat: self.last_beat(term).ok()? }, holder))
    }

    /// Creates a term. Returns false if another node has been first.
    pub fn claim(&self, term: u32, holder: &Holder) -> io::Result<bool> {
        // A link appears whole or not at all, and only the first one succeeds.
        let draft = self.0.join(format!("draft.{}.{}", host_name(), std::process::id()));
        write_json(&draft, holder)?;
        let linked = fs::hard_link(&draft, self.0.join(term.to_string()));
        let _ = fs::remove_file(&draft);
        match linked {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            linked => linked.map(|()| true),
        }
    }

    /// Creates the term after the latest, and returns its number.
    pub fn begin(&self, holder: &Holder) -> io::Result<u32> {
        loop {
            let term = self.list()?.term + 1;
            if self.claim(term, holder)? {
                return Ok(term);
            }
        }
    }

    /// Writes a heartbeat in place, so that it needs no space on a disk that has filled up.
    pub fn beat(&self, term: u32, count: u64) -> io::Result<()> {
        let mut file =
            File::options().write(true).create(true).truncate(false).open(self.beat_path(term))?;
        file.write_all(&count.to_le_bytes())
    }

    pub fn last_beat(&self, term: u32) -> io::Result<u64> {
        match fs::read(self.beat_path(term)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            bytes => Ok(bytes?.try_into().map_or(0, u64::from_le_bytes)),
        }
    }

    /// How old the term's heartbeat seems to be. It is only a hint, since the clocks of machines differ.
    pub fn beat_age(&self, term: u32) -> Option<Duration> {
        let written = fs::metadata(self.beat_path(term)).and_then(|file| file.modified()).ok()?;
        Some(written.elapsed().unwrap_or_default())
    }

    fn beat_path(&self, term: u32) -> PathBuf {
        self.0.join(format!("{term}.beat"))
    }

    /// Says that a node besides the controller's has this home.
    pub fn offer_standby(&self) {
        // Without it, the job ends when its first node is told to leave.
        let _ = File::create(self.0.join("standby"));
    }

    pub fn has_standby(&self) -> bool {
        self.0.join("standby").exists()
    }

    /// Says that a launcher cannot reach the term's holder, until the result is dropped.
    pub fn complain(&self, term: u32, launcher: &str) -> Complaint {
        let path = self.0.join(format!("{term}.unreached.{launcher}"));
        // Without it, a controller that is cut off merely keeps its term.
        let _ = File::create(&path);
        Complaint { term, path }
    }
}

pub struct Complaint {
    pub term: u32,
    path: PathBuf,
}

impl Drop for Complaint {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
