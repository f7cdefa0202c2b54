//! Speaks the Recover protocol of MindCluster's ClusterD, so that its clients work unchanged.
//!
//! ```text
//! listener --> calls --reports--> engine --outbox--> subscription --signals--> client
//! ```
//!
//! It checks and translates, and paces what it sends. All decisions are the core's.

mod calls;
mod codec;
mod listener;
mod reports;
mod signals;
mod subscription;

use std::time::Duration;

pub use listener::{Tls, serve};
use remuster_core::model::manager::Timing;
use remuster_formats::mindcluster::public::Rules;

/// Generated from `proto/recover.proto`.
pub mod wire {
    tonic::include_proto!("_");
}

pub struct Settings {
    pub timing: Timing,
    /// The time that a client which keeps only its latest signal gets to read each one.
    pub read_time: Duration,
    pub rules: Rules,
    /// Whether callers' addresses are checked against the cluster's pods.
    pub checks_peers: bool,
    pub tls: Option<Tls>,
}
