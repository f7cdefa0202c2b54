//! Which nodes have arrived at a rendezvous, and why others cannot.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use remuster_store::write_whole;

use crate::files::{Files, Rendezvous, created};

/// The pause between two polls is a quarter of the time since the rendezvous began, within these bounds.
const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(5);
/// How long absent nodes are polled for. By then every srun has either started its launchers or given up.
const CALL_FOR: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Attendance {
    arrivals: PathBuf,
    excuses: PathBuf,
    heard: BTreeSet<String>,
    began: Instant,
    look_at: Instant,
}

fn file_name(node: &str) -> String {
    node.replace('/', "_")
}

impl Attendance {
    pub fn of(files: &Files, rendezvous: &Rendezvous) -> Attendance {
        let directory = |kind| files.path(&format!("{}.{kind}", rendezvous.nonce));
        let (heard, began) = (BTreeSet::new(), Instant::now());
        Attendance {
            arrivals: directory("nodes"),
            excuses: directory("absent"),
            heard,
            began,
            look_at: began,
        }
    }

    /// Records a node's arrival. Returns false if it had arrived before.
    pub fn arrive(&self, node: &str) -> io::Result<bool> {
        fs::create_dir_all(&self.arrivals)?;
        created(File::create_new(self.arrivals.join(file_name(node))))
    }

    /// Lets a node arrive again, since its launcher has been killed.
    pub(crate) fn forget(&self, node: &str) {
        let _ = fs::remove_file(self.arrivals.join(file_name(node)));
    }

    pub(crate) fn has_arrived(&self, node: &str) -> bool {
        self.arrivals.join(file_name(node)).exists()
    }

    fn excuse_path(&self, node: &str) -> PathBuf {
        self.excuses.join(file_name(node) + ".why")
    }

    /// Records why a node cannot join. If this cannot be written, the job waits for the node until its
    /// timeout.
    pub fn excuse(&self, node: &str, why: &str) {
        let _ = write_whole(&self.excuse_path(node), |mut file| file.write_all(why.as_bytes()));
    }

    pub(crate) fn has_joined(&self, node: &str) -> bool {
        self.has_arrived(node) && !self.excuse_path(node).exists()
    }

    /// The next node that will never join, and why. Safe to cancel.
    pub async fn next_absent(roll: Option<&mut Attendance>) -> (String, String) {
        let Some(roll) = roll else { return std::future::pending().await };
        while roll.began.elapsed() < CALL_FOR {
            tokio::time::sleep_until(roll.look_at.into()).await;
            let read = |entry: fs::DirEntry| {
                let node = entry.file_name().to_str()?.strip_suffix(".why")?.to_owned();
                let is_new = !roll.heard.contains(&node);
                Some((node, is_new.then(|| fs::read_to_string(entry.path()))?.ok()?))
            };
            if let Some((node, why)) =
                fs::read_dir(&roll.excuses).into_iter().flatten().flatten().find_map(read)
            {
                roll.heard.insert(node.clone());
                return (node, why);
            }
            roll.look_at = Instant::now() + (roll.began.elapsed() / 4).clamp(PAUSE_MIN, PAUSE_MAX);
        }
        std::future::pending().await
    }
}
