//! The gRPC protocol between the controller and its agents, and its mapping to the core's types.

pub mod accept;
pub mod arguments;
mod batch;
mod order;
mod pair_test;
mod routes;
pub mod secret;
mod snapshot;
mod status;
mod training;
pub mod transport;

pub use order::Message;

/// Generated from `proto/agent.proto`.
#[expect(clippy::large_enum_variant, reason = "nearly every report is a status")]
pub mod v1 {
    tonic::include_proto!("remuster.agent.v1");
}

/// Large enough for a status in which a thousand ranks have each left a traceback.
pub const MESSAGE_BYTES_MAX: usize = 64 << 20;

fn port(number: u32) -> u16 {
    u16::try_from(number).unwrap_or(0)
}
