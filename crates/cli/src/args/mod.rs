//! The arguments that several commands share.

pub mod slurm;
pub mod values;

/// What runs a server's jobs.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum ServerBackend {
    Local,
    Kubernetes,
    Slurm,
}
