//! The flags that choose Slurm, and that say what to ask it for.

use std::time::Duration;

use remuster_core::model::launch::{self, SlurmSpec};
use remuster_formats::quantity::positive_duration;
use remuster_slurm::dispatch::option;

const HEADING: &str = "With --backend slurm";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Backend {
    Local,
    Slurm,
}

impl From<Backend> for launch::Backend {
    fn from(backend: Backend) -> launch::Backend {
        match backend {
            Backend::Local => launch::Backend::Local,
            Backend::Slurm => launch::Backend::Slurm,
        }
    }
}

#[derive(clap::Args, Clone, Default, PartialEq)]
#[group(id = "Slurm")]
pub struct Args {
    /// For sbatch
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    partition: Option<String>,
    /// For sbatch
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    account: Option<String>,
    /// For sbatch
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    qos: Option<String>,
    /// The limit of each allocation, as sbatch takes it: 90 is minutes, 1-12 a day and a half
    #[arg(long, value_name = "TIME", help_heading = HEADING)]
    time: Option<String>,
    /// For sbatch
    #[arg(long, value_name = "[TYPE:]N", help_heading = HEADING)]
    gpus_per_node: Option<String>,
    /// Any other option of sbatch, as in --sbatch=--mem=8G; repeatable
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = option, help_heading = HEADING)]
    sbatch: Vec<String>,
    /// An option for the srun that starts the nodes, also in your own allocation, as in --srun=--container-image=a.sqsh; repeatable
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = step_option, help_heading = HEADING)]
    srun: Vec<String>,
    /// How long before the time limit the job saves and stops [default: 30s more than its grace, and at most a quarter of --time]
    #[arg(long, value_name = "DURATION", value_parser = positive_duration, help_heading = HEADING)]
    warn_before: Option<Duration>,
    /// The most allocations that a job may have, for whatever reason [default: 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = HEADING)]
    allocations: Option<u32>,
}

fn step_option(word: &str) -> Result<String, &'static str> {
    let hint = "write one option as one word, as in --srun=--container-image=a.sqsh";
    (word.starts_with('-') && word.len() > 1 && word != "--").then(|| word.to_owned()).ok_or(hint)
}

impl Args {
    pub fn are_given(&self) -> bool {
        *self != Args::default()
    }

    pub fn to_spec(&self) -> SlurmSpec {
        let named = [
            ("partition", &self.partition),
            ("account", &self.account),
            ("qos", &self.qos),
            ("time", &self.time),
            ("gpus-per-node", &self.gpus_per_node),
        ];
        let named = named
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
        SlurmSpec {
            options: named.chain(self.sbatch.iter().cloned()).collect(),
            step_options: self.srun.clone(),
            warn_before: self.warn_before,
            allocations_max: self.allocations,
        }
    }

    /// Whether one of these flags has the clap id `name`.
    pub fn has(name: &str) -> bool {
        <Args as clap::Args>::augment_args(clap::Command::new(""))
            .get_arguments()
            .any(|arg| arg.get_id() == name)
    }
}
