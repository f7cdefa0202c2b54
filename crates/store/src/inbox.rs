//! Questions to the controller of a job, and its answers, as files in the job's directory.
//!
//! The home is all that a command shares with a controller that runs elsewhere, as in a Slurm allocation.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use remuster_core::model::id::Uid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Home, read_json, write_json};

const LOOK_EVERY: Duration = Duration::from_millis(20);

pub struct Inbox(PathBuf);

/// Where the answer to a question goes.
pub struct ReturnAddress(PathBuf);

impl Inbox {
    pub fn of(home: &Home, uid: &Uid) -> Inbox {
        Inbox(home.job(uid).join("inbox"))
    }

    /// Asks under an `id` that nobody else uses. Returns `None` if the question has not been taken within
    /// `patience`, or once it has been taken and `is_pointless` says that no answer will come.
    pub fn ask<A: DeserializeOwned>(
        &self,
        id: &str,
        question: &impl Serialize,
        patience: Duration,
        is_pointless: impl Fn(Duration) -> bool,
    ) -> io::Result<Option<A>> {
        let (asked, answered) =
            (self.0.join(format!("{id}.question")), self.0.join(format!("{id}.answer")));
        write_json(&asked, question)?;
        let began = Instant::now();
        loop {
            std::thread::sleep(LOOK_EVERY.max(began.elapsed() / 20));
            let is_last = is_pointless(began.elapsed());
            if let Some(answer) = read_json(&answered)? {
                return fs::remove_file(&answered).map(|()| Some(answer));
            }
            let is_withdrawn =
                (is_last || began.elapsed() > patience) && fs::remove_file(&asked).is_ok();
            if is_withdrawn || is_last {
                return Ok(None);
            }
        }
    }

    /// Takes the questions that have come.
    pub fn take<Q: DeserializeOwned>(&self) -> Vec<(Q, ReturnAddress)> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let take = |path: &Path| {
            let question = read_json(path);
            // Whoever removes the file has the question, be it the asker who gives up.
            fs::remove_file(path).ok()?;
            Some((question.ok()??, ReturnAddress(path.with_extension("answer"))))
        };
        files
            .filter(|path| path.extension().is_some_and(|own| own == "question"))
            .filter_map(|path| take(&path))
            .collect()
    }

    /// Drops what was meant for an earlier run of the job, such as a cancellation whose asker was killed.
    pub fn clear(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl ReturnAddress {
    /// On a full disk the asker gets no answer, and gives up in time.
    pub fn send(self, answer: &impl Serialize) {
        let _ = write_json(&self.0, answer);
    }
}
