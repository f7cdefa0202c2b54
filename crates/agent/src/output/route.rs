//! Where one stream of one rank goes, by torchrun's rules.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use remuster_store::log::Source;

use super::destination::{Redirected, Shown};
use super::{Channel, Output};
use crate::environment::substitute;

#[derive(Clone, Copy)]
pub struct Origin {
    pub attempt: u32,
    pub rank: u32,
    pub local_rank: u32,
}

pub struct Route {
    output: Arc<Output>,
    attempt: u32,
    source: Source,
    channel: Channel,
    shown: bool,
    /// The prefix of each line on the console, for a stream that is teed.
    prefix: Option<Vec<u8>>,
    mid_line: bool,
    file: Option<Arc<Path>>,
    /// The file for teed lines that contain one of the filters.
    filtered_file: Option<Arc<Path>>,
    filters: Vec<String>,
    redirected: bool,
    /// Whether the stream goes only to the console, and as it is.
    pub passes_through: bool,
}

impl Route {
    pub fn new(output: &Arc<Output>, origin: Origin, channel: Channel) -> Route {
        let Origin { attempt, rank, local_rank } = origin;
        let logs = &output.logs;
        let (bit, name, source, filters) = match channel {
            Channel::Stdout => (1, "stdout.log", Source::Stdout { rank }, &logs.stdout_filters),
            Channel::Stderr => (2, "stderr.log", Source::Stderr { rank }, &logs.stderr_filters),
        };
        let teed = logs.tee.has(local_rank, bit);
        let redirected = teed || logs.redirects.has(local_rank, bit);
        let shown = (teed || !redirected)
            && logs.console_ranks.as_ref().is_none_or(|ranks| ranks.contains(&local_rank));
        let template = logs.prefix_template.as_deref().unwrap_or("[${role_name}${local_rank}]:");
        let (rank, local_rank) = (rank.to_string(), local_rank.to_string());
        let values: [(&str, &str); 5] = [
            ("attempt", &attempt.to_string()),
            ("role_name", &logs.role),
            ("rank", &rank),
            ("local_rank", &local_rank),
            ("hostname", &logs.node),
        ];
        let path = |wanted: bool, relative: String| {
            Some(output.attempt_directory(attempt).filter(|_| wanted)?.join(relative).into())
        };
        let route = Route {
            output: output.clone(),
            attempt,
            source,
            channel,
            shown,
            prefix: teed.then(|| substitute(template.as_ref(), &values).into_vec()),
            mid_line: false,
            file: path(redirected, format!("{local_rank}/{name}")),
            filtered_file: path(!filters.is_empty(), format!("filtered_{name}")),
            filters: filters.clone(),
            redirected,
            passes_through: false,
        };
        // The files exist even if nothing is printed.
        route.write(route.file.as_ref(), Vec::new());
        route.write(route.filtered_file.as_ref(), Vec::new());
        route
    }

    /// Whether torchrun would have handed the rank its own console.
    pub fn is_direct(&self) -> bool {
        self.shown && !self.redirected
    }

    pub fn is_held_back(&self) -> bool {
        self.output.holds_back(self.channel)
    }

    pub fn deliver(&mut self, bytes: &[u8]) {
        if !self.passes_through {
            self.output.record(self.attempt, self.source, bytes);
        }
        if self.file.is_some() && !self.passes_through {
            self.write(self.file.as_ref(), bytes.to_vec());
        }
        if !self.shown {
            return;
        }
        let mut shown = Vec::with_capacity(bytes.len());
        match self.prefix.as_ref().filter(|_| !self.passes_through) {
            None => shown.extend(bytes),
            Some(prefix) => {
                for line in bytes.split_inclusive(|&byte| byte == b'\n') {
                    let start = shown.len();
                    if !std::mem::replace(&mut self.mid_line, !line.ends_with(b"\n")) {
                        shown.extend(prefix);
                    }
                    shown.extend(line);
                    if self
                        .filters
                        .iter()
                        .any(|filter| memchr::memmem::find(line, filter.as_bytes()).is_some())
                    {
                        self.write(self.filtered_file.as_ref(), shown[start..].to_vec());
                    }
                }
            }
        }
        let length = shown.len();
        self.output.console(self.channel).push(Shown::Output(self.channel, shown), length);
    }

    fn write(&self, path: Option<&Arc<Path>>, bytes: Vec<u8>) {
        if let Some((path, files)) = path.zip(self.output.files.as_ref()) {
            let length = bytes.len();
            files.push(Redirected { attempt: self.attempt, path: path.clone(), bytes }, length);
        }
    }
}
