//! What a backend cannot honour in one job, gathered so as to make few warnings.

use super::Target;
use crate::Problem;
use crate::yaml::Field;

/// Only the first few reasons why a job cannot run are kept.
const UNRUNNABLE_MAX: usize = 10;

#[derive(Default)]
pub struct Notes<'a> {
    pub target: Target,
    /// The job has a `batch`, so its pods need no command.
    pub has_batch: bool,
    /// Each ignored field's name, with the first place where it appears.
    ignored: Vec<(&'a str, Field<'a>)>,
    host_files: Option<Field<'a>>,
    unrunnable: Vec<Problem>,
}

impl<'a> Notes<'a> {
    pub fn new(target: Target, has_batch: bool) -> Notes<'a> {
        Notes { target, has_batch, ..Notes::default() }
    }

    /// Notes a field that has no effect on the local backend, unless it asks for nothing.
    pub fn ignore(&mut self, name: &'a str, field: Field<'a>) {
        if !field.is_empty() {
            self.ignore_even_empty(name, field);
        }
    }

    pub fn ignore_even_empty(&mut self, name: &'a str, field: Field<'a>) {
        if self.ignored.iter().all(|(known, _)| *known != name) {
            self.ignored.push((name, field));
        }
    }

    pub fn look_for_host_files(&mut self, text: &str, field: Field<'a>) {
        if self.host_files.is_none() && text.contains("/etc/volcano") {
            self.host_files = Some(field);
        }
    }

    pub fn cannot_run(&mut self, on: Target, field: Field, cause: &str, hint: &str) {
        let applies = on == self.target || (on, self.target) == (Target::Local, Target::Slurm);
        if applies && self.unrunnable.len() < UNRUNNABLE_MAX {
            self.unrunnable.push(field.problem(cause, hint));
        }
    }

    /// Gives the warnings, and returns why the job cannot run.
    pub fn finish(mut self) -> Vec<Problem> {
        let backend = match self.target {
            Target::Kubernetes => return self.unrunnable,
            Target::Local => "the local backend",
            Target::Slurm => "the Slurm backend",
        };
        self.ignored.sort_by_key(|(_, field)| field.line());
        if let [(name, first), rest @ ..] = &self.ignored[..] {
            let rest = rest.iter().map(|(name, field)| format!(", {name} (line {})", field.line()));
            first.warn(
                format!("{backend} ignores {name}{}", rest.collect::<String>()),
                "there a pod is a plain process, with the machine's programs, files and network",
            );
        }
        if let Some(field) = self.host_files {
            field.warn(
                format!("{backend} does not write host files under /etc/volcano"),
                "read VC_<TASK>_HOSTS, which the svc plugin sets, instead",
            );
        }
        self.unrunnable
    }
}
