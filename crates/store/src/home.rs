//! The layout of `$REMUSTER_HOME`.

use std::env;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use remuster_core::model::id::Uid;
use rustix::fs::{FlockOperation, flock};

/// File systems that several hosts can mount, by their `statfs` numbers: NFS, Lustre, GPFS, Ceph,
/// BeeGFS, Panasas, Weka, SMB (three), AFS, GFS2, OCFS2, 9p and anything on FUSE.
const SHARED_FILE_SYSTEMS: [u32; 15] = [
    0x6969,
    0x0bd0_0bd0,
    0x4750_4653,
    0x00c3_6400,
    0x1983_0326,
    0xaad7_aaea,
    0x1803_1977,
    0x517b,
    0xff53_4d42,
    0xfe53_4d42,
    0x5346_414f,
    0x0116_1970,
    0x7461_636f,
    0x0102_1997,
    0x6573_5546,
];

const SHARED: &str = "shared-home";

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn is_on_network(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|fs| SHARED_FILE_SYSTEMS.contains(&(fs.f_type as u32)))
}

/// Locks a file for as long as the result is open. Returns `None` if another process has the lock.
pub fn claim(path: &Path) -> io::Result<Option<File>> {
    let file =
        OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    match flock(&file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => file.set_len(0).map(|()| Some(file)),
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

/// While one of these exists in any process, its job is alive.
pub struct Liveness {
    _lock: File,
}

impl Home {
    pub fn new(path: PathBuf) -> Home {
        Home(path)
    }

    /// `$REMUSTER_HOME`, or else `remuster` in the XDG state directory.
    pub fn locate() -> Option<Home> {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let state =
            || variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
        let path = variable("REMUSTER_HOME").or_else(|| Some(state()?.join("remuster")))?;
        std::path::absolute(path).ok().map(Home)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("remuster.db")
    }

    pub fn signatures(&self) -> PathBuf {
        self.0.join("signatures.yaml")
    }

    pub fn queues(&self) -> PathBuf {
        self.0.join("queues.yaml")
    }

    /// The directory that holds the status of each of the server's pods.
    pub fn pods(&self) -> PathBuf {
        self.0.join("pods")
    }

    /// The file that holds the token of the user who runs the server.
    pub fn token_path(&self) -> PathBuf {
        self.0.join("token")
    }

    /// Reads a secret from `path`. If the file does not exist, it is created with `fresh`.
    pub fn secret(&self, path: &Path, fresh: &str) -> io::Result<Vec<u8>> {
        if !path.exists() {
            // A link appears whole or not at all, even on NFS, and only the first one succeeds.
            let draft = self.0.join(format!("secret.{}.{}", host_name(), std::process::id()));
            let mut file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            let linked = writeln!(file, "{fresh}")
                .and_then(|()| file.sync_all())
                .and_then(|()| fs::hard_link(&draft, path));
            fs::remove_file(&draft)?;
            linked.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
        }
        fs::read(path)
    }

    pub fn secret_path(&self) -> PathBuf {
        self.0.join("secret")
    }

    /// Claims the home for a server, for as long as the file is open. Returns `None` if another server has
    /// it.
    pub fn claim_for_server(&self) -> io::Result<Option<File>> {
        claim(&self.server())
    }

    /// Claims a job for the command that resumes or dispatches it. Returns `None` if another command has it.
    pub fn claim(&self, uid: &Uid) -> io::Result<Option<File>> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.job(uid))?;
        claim(&self.job(uid).join("claim"))
    }

    /// The URL that the server has written to its claim file, if a server is running.
    pub fn server_url(&self) -> Option<String> {
        let file = File::open(self.server()).ok()?;
        let claimed = flock(&file, FlockOperation::NonBlockingLockShared).is_err();
        let text = io::read_to_string(file).ok()?;
        Some(text.strip_suffix('\n').filter(|_| claimed)?.to_owned())
    }

    fn server(&self) -> PathBuf {
        self.0.join("server")
    }

    /// Whether the job's controller uses this home.
    pub fn hosts(&self, uid: &Uid) -> bool {
        self.job(uid).join("alive").exists()
    }

    /// The file that names the job whose nodes meet at this endpoint under this id.
    pub fn rendezvous(&self, endpoint: &str, id: &str) -> PathBuf {
        let name = crc32fast::hash(format!("{endpoint} {id}").as_bytes());
        self.0.join("rendezvous").join(format!("{name:08x}"))
    }

    pub fn python(&self) -> PathBuf {
        self.0.join("python")
    }

    pub fn job(&self, uid: &Uid) -> PathBuf {
        // A UID may come from another machine, so it must not be able to name another directory.
        self.0.join("jobs").join(uid.replace(['/', '.'], "_"))
    }

    pub fn logs(&self, uid: &Uid) -> PathBuf {
        self.job(uid).join("logs")
    }

    pub fn task_list(&self, uid: &Uid) -> PathBuf {
        self.job(uid).join("tasks")
    }

    /// Creates the home. Logs can hold anything, so it is private to the user.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    /// Whether other hosts may use this home. The first to see it over a network leaves a marker,
    /// for the sake of the host that exports it and sees a local disk.
    pub fn is_shared(&self) -> bool {
        let shared = is_on_network(&self.0);
        if shared {
            self.mark_shared();
        }
        shared || self.0.join(SHARED).exists()
    }

    pub(crate) fn mark_shared(&self) {
        const TEXT: &str = "Several hosts use this home, so its database does without WAL.\n";
        // A reader may lack permission to write, but then it cannot corrupt the database either.
        let _ =
            File::create_new(self.0.join(SHARED)).map(|mut file| file.write_all(TEXT.as_bytes()));
    }

    pub(crate) fn unmark_shared(&self) {
        let _ = fs::remove_file(self.0.join(SHARED));
    }

    /// Marks a job as alive, for as long as the result is kept.
    pub fn hold(&self, uid: &Uid) -> io::Result<Liveness> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.job(uid))?;
        let path = self.job(uid).join("alive");
        let lock =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
        // Where locks are not supported, `is_orphaned` fails to lock as well and presumes that the job is
        // alive.
        let _ = flock(&lock, FlockOperation::LockShared);
        Ok(Liveness { _lock: lock })
    }

    /// Whether a job that began on `host` has certainly lost all its processes.
    pub fn is_orphaned(&self, uid: &Uid, host: &str) -> bool {
        let lock = || OpenOptions::new().write(true).open(self.job(uid).join("alive"));
        // On some mounts a lock is visible only to the host that took it.
        (host == host_name() || !(host.is_empty() || self.is_shared()))
            && lock()
                .is_ok_and(|file| flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok())
    }

    /// Removes a job's directory, with its logs.
    pub fn discard(&self, uid: &Uid) {
        let _ = fs::remove_dir_all(self.job(uid));
    }
}
