//! `remuster batch`: stores a job's tasks in the home, and then runs them as `remuster run` does ranks.

use std::ffi::OsString;
use std::time::Duration;

use remuster_core::model::launch::{LaunchSpec, NodeRange, TaskOptions, Work};
use remuster_core::model::signature::Pattern;
use remuster_formats::job::batch as words;
use remuster_formats::quantity::{duration, lease, positive_duration};
use remuster_launcher::Result;
use remuster_launcher::slurm::BACKEND_VARIABLE;

use super::Flags;
use crate::args::{slurm, values};

#[derive(clap::Args)]
#[command(after_help = "A task that exits with code 111 is tried again, three times in all.")]
pub struct Args {
    /// One shell command on each line, or a job file with `batch`; `-` is standard input
    file: OsString,
    /// The job's name. With that of an earlier one, only what has not succeeded is run
    #[arg(long, value_parser = values::name)]
    name: Option<String>,
    #[command(flatten)]
    options: Options,
    /// Where to run; `slurm` obtains an allocation [default: here, or in the allocation that this is in]
    #[arg(long, env = BACKEND_VARIABLE)]
    backend: Option<slurm::Backend>,
    /// On Slurm, the nodes to obtain [default: 1, or an allocation's]
    #[arg(long, value_name = "N", value_parser = values::node_range)]
    nnodes: Option<NodeRange>,
    /// Rehearse: present this machine as this many nodes, named n0, n1 and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    local_nodes: Option<u32>,
    /// A node that is silent for this long is lost [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = lease)]
    lease: Option<Duration>,
    /// How long to wait for a first node [default: 10m; on Slurm 2m]
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    join_timeout: Option<Duration>,
    /// A shell command that must succeed on a node at the start and after each failure; repeatable
    #[arg(long, value_name = "COMMAND")]
    probe: Vec<OsString>,
    /// How long tasks have to stop before they are killed [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    shutdown_timeout: Option<Duration>,
    #[command(flatten)]
    pub observers: crate::observers::Args,
    #[command(flatten)]
    slurm: slurm::Args,
}

#[derive(clap::Args, Clone, Default)]
struct Options {
    /// Tasks at once on each node: a number, cpu, or gpu for a GPU each [default: cpu]
    #[arg(long, short = 'j', value_name = "SLOTS", value_parser = words::slots)]
    slots: Option<String>,
    /// Run the other tasks of its level after one has failed
    #[arg(long, short)]
    keep_going: bool,
    /// A failure is temporary if a line of the task's output matches this; repeatable
    #[arg(long, value_name = "REGEX", value_parser = words::temporary)]
    temporary: Vec<Pattern>,
    /// Run all tasks, even if an earlier job of this name has
    #[arg(long)]
    fresh: bool,
    /// Resume a job whose machine is down, and so cannot show that the job has ended
    #[arg(long)]
    force: bool,
}

impl Args {
    /// Builds the launcher's spec. Settings that `batch` has no flag for get the defaults of `run`.
    pub fn to_spec(&self) -> Result<LaunchSpec> {
        let Options { slots, keep_going, temporary, fresh, force } = self.options.clone();
        let flags = Flags {
            name: self.name.clone(),
            fresh,
            backend: self.backend,
            nnodes: self.nnodes,
            local_nodes: self.local_nodes,
            lease: self.lease,
            join_timeout: self.join_timeout,
            probe: self.probe.clone(),
            shutdown_timeout: self.shutdown_timeout,
            slurm: self.slurm.clone(),
            ..Flags::plain(self.file.clone())
        };
        Ok(LaunchSpec {
            work: Work::Tasks(TaskOptions { slots, keep_going, temporary, force }),
            ..flags.to_spec()?
        })
    }
}
