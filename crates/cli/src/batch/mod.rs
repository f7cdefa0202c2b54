//! `remuster batch`: keeps a job's tasks in the home, and then runs them as `remuster run` does ranks.

mod console;
mod fingerprint;
mod printed;
mod resume;
mod source;

use std::ffi::OsString;
use std::time::Duration;

pub use console::Console;
use remuster_core::model::signature::Pattern;
use remuster_formats::job::batch as words;
use remuster_formats::quantity::{duration, lease, positive_duration};
pub use source::{Settings, Source};

use crate::run::{Flags, values};
use crate::slurm::{self, BACKEND_VARIABLE};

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
    nnodes: Option<values::NodeRange>,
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
    onlookers: crate::onlookers::Args,
    #[command(flatten)]
    slurm: slurm::Args,
}

#[derive(clap::Args, Clone, Default)]
pub struct Options {
    /// Tasks at once on each node: a number, cpu, or gpu for a GPU each [default: cpu]
    #[arg(long, short = 'j', value_name = "SLOTS", value_parser = words::slots)]
    pub slots: Option<String>,
    /// Run the other tasks of its level after one has failed
    #[arg(long, short)]
    pub keep_going: bool,
    /// A failure is temporary if a line of the task's output matches this; repeatable
    #[arg(long, value_name = "REGEX", value_parser = words::temporary)]
    pub temporary: Vec<Pattern>,
    /// Run all tasks, even if an earlier job of this name has
    #[arg(long)]
    pub fresh: bool,
    /// Resume a job whose machine is down, and so cannot show that the job has ended
    #[arg(long)]
    pub force: bool,
}

impl Args {
    pub fn into_flags(self) -> Flags {
        let Args {
            file,
            name,
            options,
            backend,
            nnodes,
            local_nodes,
            lease,
            join_timeout,
            probe,
            shutdown_timeout,
            onlookers,
            slurm,
        } = self;
        let batch = Some(options);
        Flags {
            name,
            batch,
            backend,
            nnodes,
            local_nodes,
            lease,
            join_timeout,
            probe,
            shutdown_timeout,
            onlookers,
            slurm,
            ..Flags::plain(file)
        }
    }
}
