//! Reads the queue file, and reads it again whenever it changes.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use remuster_agent::descriptors::is_exhaustion;
use remuster_controller::server::Handle;
use remuster_controller::server::api::Refusal;
use remuster_formats::Problem;
use remuster_formats::queues::{self, Queues};
use remuster_store::Home;

use super::log;
use crate::display::print_problems;
use remuster_launcher::{Error, Result};

/// Polling also sees a file on NFS, and a ConfigMap whose link is swapped.
const LOOK_EVERY: Duration = Duration::from_millis(200);

type Contents = std::result::Result<Vec<u8>, Problem>;

pub struct QueueFile {
    path: PathBuf,
    /// The file's contents when they were last acted on.
    contents: Contents,
}

impl QueueFile {
    pub fn open(named: Option<PathBuf>, home: &Home) -> Result<(QueueFile, Queues)> {
        let optional = named.is_none();
        let path = std::path::absolute(named.unwrap_or_else(|| home.queues()))?;
        let file = QueueFile { contents: remuster_formats::read(&path), path };
        let queues = match optional && !file.path.exists() {
            true => Queues::default(),
            false => file
                .parse()
                .map_err(|problems| Error::Refused(Box::new(Refusal::of_file(problems))))?,
        };
        print_problems("warning", &queues.warnings);
        Ok((file, queues))
    }

    fn parse(&self) -> std::result::Result<Queues, Vec<Problem>> {
        let bytes = self.contents.as_ref().map_err(|problem| vec![problem.clone()])?;
        queues::parse(&remuster_formats::file_name(&self.path), bytes)
    }

    pub async fn watch(mut self, handle: Handle) {
        let mut last = self.contents.clone();
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let path = self.path.clone();
            let read = move || match File::open(&path) {
                // A lack of descriptors says nothing about the file.
                Err(error) if is_exhaustion(&error) => None,
                opened => {
                    drop(opened);
                    Some(remuster_formats::read(path))
                }
            };
            let Ok(now) = tokio::task::spawn_blocking(read).await else { return };
            let Some(now) = now else { continue };
            // Wait until two reads agree: a half-written file may be valid and yet lack some queues.
            if std::mem::replace(&mut last, now) != last || last == self.contents {
                continue;
            }
            self.contents = last.clone();
            let parsed = self.parse();
            match &parsed {
                Ok(queues) => {
                    print_problems("warning", &queues.warnings);
                    log(&format!("the queues of {} are in force", self.path.display()));
                }
                Err(problems) => {
                    print_problems("error", problems);
                    log("WARNING: the queue file has errors, so the earlier queues stay in force");
                }
            }
            handle.configure(parsed).await;
        }
    }
}
