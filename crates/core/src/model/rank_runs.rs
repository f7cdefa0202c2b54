//! The stored form of a node's ranks, in which neighbours that are alike share one status.
//!
//! Ranks that train together differ only in their timings, which would make up most of a large job's record.
//! A controller that resumes gets those afresh from each agent.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::node::{Exit, Progress, RankStatus};

#[derive(Serialize, Deserialize)]
struct Run {
    #[serde(flatten)]
    first: RankStatus,
    /// The ranks that follow the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    peers: Vec<Peer>,
}

/// A rank's pid, and what tells the order in which ranks have failed: its exit and the age of its traceback.
#[derive(Serialize, Deserialize)]
struct Peer(Option<u32>, Option<Exit>, Option<Duration>);

impl Run {
    fn peer(&self, position: usize, Peer(pid, exit, traceback_ago): Peer) -> RankStatus {
        let rank = self.first.rank + 1 + position as u32;
        RankStatus { rank, pid, exit, traceback_ago, ..self.first.clone() }
    }
}

/// What the ranks of a run have in common.
fn common(rank: &RankStatus) -> impl PartialEq {
    let Progress { steps, resumed_from, beat_ago, output_loops, uses_torch, .. } = rank.progress;
    let progress = (steps, resumed_from, beat_ago.is_some(), output_loops, uses_torch);
    let flags = [rank.held, rank.exiting, rank.error_is_final, rank.lingers];
    (progress, flags, rank.frozen_for, rank.obeyed, &rank.saves, &rank.training)
}

pub fn serialize<S: Serializer>(ranks: &[RankStatus], serializer: S) -> Result<S::Ok, S::Error> {
    let runs = ranks.chunk_by(|one, next| one.rank + 1 == next.rank && common(one) == common(next));
    let peer = |rank: &RankStatus| Peer(rank.pid, rank.exit.clone(), rank.traceback_ago);
    let run = |run: &[RankStatus]| Run {
        first: run[0].clone(),
        peers: run[1..].iter().map(peer).collect(),
    };
    serializer.collect_seq(runs.map(run))
}

pub fn deserialize<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<RankStatus>, D::Error> {
    let mut ranks = Vec::new();
    for mut run in Vec::<Run>::deserialize(source)? {
        ranks.push(run.first.clone());
        let peers = std::mem::take(&mut run.peers).into_iter().enumerate();
        ranks.extend(peers.map(|(position, peer)| run.peer(position, peer)));
    }
    Ok(ranks)
}
