//! Simulates many jobs' managers, which answer at once, for `scripts/bench recover`.
//!
//! Its arguments are the server's address and the jobs' ids. Each manager has a connection of its own. For each
//! line `COUNT TYPE` that it reads, the first COUNT managers report a fault of that type together. It then
//! prints how many seconds each round has taken, from that report to the end of the stream.

use std::time::Instant;

use remuster_clusterd::wire::recover_client::RecoverClient;
use remuster_clusterd::wire::{self, ClientInfo, ProcessManageSignal};
use tonic::Streaming;
use tonic::transport::{Channel, Endpoint};

type Error = Box<dyn std::error::Error + Send + Sync>;

struct Manager {
    job: String,
    client: RecoverClient<Channel>,
    signals: Streaming<ProcessManageSignal>,
}

fn accepted(reply: tonic::Response<wire::Status>) -> Result<(), Error> {
    let wire::Status { code, info } = reply.into_inner();
    if code == 0 { Ok(()) } else { Err(info.into()) }
}

impl Manager {
    /// Registers and subscribes in the role of the Go client, whose signals the server paces.
    async fn join(mut client: RecoverClient<Channel>, job: String) -> Result<Manager, Error> {
        let info = ClientInfo { job_id: job.clone(), role: "taskd".into() };
        accepted(client.init(info.clone()).await?)?;
        accepted(client.register(info.clone()).await?)?;
        let signals = client.subscribe_process_manage_signal(info).await?.into_inner();
        Ok(Manager { job, client, signals })
    }

    async fn round(&mut self, fault_type: String) -> Result<f64, Error> {
        let (began, client, mut chosen) = (Instant::now(), &mut self.client, String::new());
        let expected = if fault_type == "1" { "recover" } else { "retry" };
        let fault_ranks = vec![wire::FaultRank { rank_id: "1".into(), fault_type }];
        let request = wire::ProcessFaultRequest { job_id: self.job.clone(), fault_ranks };
        accepted(client.report_process_fault(request).await?)?;
        while let Some(signal) = self.signals.message().await? {
            let (job_id, status) = (signal.job_id, Some(wire::Status::default()));
            accepted(match &*signal.signal_type {
                "stopTrain" => {
                    let request = wire::StopCompleteRequest { job_id, status, ..<_>::default() };
                    client.report_stop_complete(request).await?
                }
                "globalFault" => {
                    let strategies = vec!["retry".into(), "recover".into()];
                    let request =
                        wire::RecoverStrategyRequest { job_id, strategies, ..<_>::default() };
                    client.report_recover_strategy(request).await?
                }
                "changeStrategy" => {
                    chosen = signal.change_strategy;
                    let strategy = chosen.clone();
                    let request =
                        wire::RecoverStatusRequest { job_id, status, strategy, ..<_>::default() };
                    client.report_recover_status(request).await?
                }
                _ => continue,
            })?;
        }
        let took = began.elapsed().as_secs_f64();
        (chosen == expected).then_some(took).ok_or(format!("a round ended with `{chosen}`").into())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let mut arguments = std::env::args().skip(1);
    let server =
        Endpoint::from_shared(format!("http://{}", arguments.next().ok_or("no address")?))?;
    let mut managers = Vec::new();
    for job in arguments {
        managers.push(Manager::join(RecoverClient::new(server.connect().await?), job).await?);
    }
    println!("[]");
    let read = || std::io::stdin().lines().next();
    while let Some(line) = tokio::task::spawn_blocking(read).await?.transpose()? {
        let (count, kind) = line.split_once(' ').ok_or("write COUNT TYPE")?;
        let rounds = managers.drain(..count.parse::<usize>()?).map(|mut own| {
            let kind = kind.to_owned();
            tokio::spawn(async move { own.round(kind).await.map(|took| (took, own)) })
        });
        let (mut times, mut done) = (Vec::new(), Vec::new());
        for round in rounds.collect::<Vec<_>>() {
            let (took, own) = round.await??;
            times.push(took);
            done.push(own);
        }
        for (at, own) in done.into_iter().enumerate() {
            managers.insert(at, Manager::join(own.client, own.job).await?);
        }
        println!("{}", serde_json::to_string(&times)?);
    }
    Ok(())
}
