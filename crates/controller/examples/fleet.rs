//! Simulates many agents with no ranks against a real controller, each on a TLS connection of its own.
//!
//! `benchmarks/fleet.py` runs it as `fleet PORT AGENTS FAULTS`. For each fault it prints the seconds from
//! reporting a killed rank until the last agent has its order to launch again.

use std::error::Error;
use std::time::{Duration, Instant};

use remuster_core::Signal;
use remuster_core::model::node::{
    End, Exit, Generation, NodeStage, NodeStatus, Order, Profile, RankStatus,
};
use remuster_protocol::secret::Tls;
use remuster_protocol::{Message, transport, v1};
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const RANKS_PER_NODE: u32 = 8;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let numbers: Vec<u16> = std::env::args()
        .skip(1)
        .map(|number| number.parse())
        .collect::<std::result::Result<_, _>>()?;
    let [port, agents, faults] = numbers[..] else {
        return Err("usage: fleet PORT AGENTS FAULTS".into());
    };
    let tls = Tls::new(&std::env::var("REMUSTER_SECRET")?)?;
    let (launched, mut launches) = mpsc::unbounded_channel();
    let mut statuses = Vec::new();
    for number in 0..agents {
        let profile = Profile {
            name: format!("fake-{number}"),
            launcher: number.to_string(),
            run_id: "none".into(),
            ranks: RANKS_PER_NODE,
            ..Profile::default()
        };
        let status = watch::Sender::new(NodeStatus { profile, ..NodeStatus::default() });
        let (stream, ..) = transport::dial_remote("127.0.0.1", port, None, &tls).await?;
        tokio::spawn(agent(Box::new(stream), status.clone(), launched.clone()));
        statuses.push(status);
    }
    let mut struck_at: Option<Instant> = None;
    for fault in 0..=usize::from(faults) {
        let expected = Generation(u32::try_from(fault)? + 1);
        for _ in 0..agents {
            let generation = launches.recv().await;
            if generation != Some(expected) {
                return Err(format!("an agent launched {generation:?}, not {expected:?}").into());
            }
        }
        struck_at.inspect(|at| println!("{}", at.elapsed().as_secs_f64()));
        tokio::time::sleep(Duration::from_millis(1700)).await;
        let exit =
            Exit { end: End::Signal(Signal::KILL), ago: Duration::ZERO, asked: false, oom: None };
        statuses[fault * 97 % statuses.len()]
            .send_modify(|status| status.ranks[0].exit = Some(exit));
        struck_at = Some(Instant::now());
    }
    Ok(())
}

/// A fake agent, which obeys orders at once and reports every second as a real one does.
async fn agent(
    stream: Box<dyn transport::Io>,
    status: watch::Sender<NodeStatus>,
    launched: mpsc::UnboundedSender<Generation>,
) -> Result<()> {
    let report = |status: NodeStatus| v1::Report {
        kind: Some(v1::report::Kind::Status(status.into())),
        renewal: None,
    };
    let mut orders = transport::client(stream)
        .await?
        .attach(WatchStream::new(status.subscribe()).map(report))
        .await?
        .into_inner();
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    loop {
        let order = tokio::select! {
            order = orders.message() => order?.ok_or("the controller left")?.into_message(),
            _ = seconds.tick() => None,
        };
        if let Some(Message::Order(Order::Launch(launch))) = &order {
            // An order is repeated until a status shows that it was obeyed.
            if launch.generation <= status.borrow().generation {
                continue;
            }
            launched.send(launch.generation)?;
        }
        status.send_if_modified(|status| {
            match order {
                Some(Message::Order(Order::Launch(launch))) => {
                    let mut rank = RankStatus { pid: Some(4242), ..RankStatus::default() };
                    rank.progress.beat_ago = Some(Duration::ZERO);
                    status.ranks = (0..RANKS_PER_NODE)
                        .map(|local| RankStatus { rank: launch.first_rank + local, ..rank.clone() })
                        .collect();
                    (status.generation, status.stage, status.job) =
                        (launch.generation, NodeStage::Running, launch.job);
                }
                Some(Message::Order(Order::Stop { .. })) => status.stage = NodeStage::Idle,
                Some(Message::Order(Order::Probe { id, .. })) => status.probe = id,
                Some(_) => return false,
                None => {}
            }
            status.sequence += 1;
            true
        });
    }
}
