use std::collections::VecDeque;
use std::fs;

use remuster_core::model::node::Generation;
use remuster_core::model::snapshot::{Instructions, SnapshotId};

use super::memory::available_under;
use super::store::{Assignment, Commit, Entry, Grant, Piece, Sharing, Store};
use super::tally::{Verdict, Vote};

const RANKS: u32 = 2;
const GENERATION: Generation = Generation(1);

fn id(step: u64) -> SnapshotId {
    SnapshotId { generation: GENERATION, call: 0, step }
}

fn store(node_rank: u32, nodes: u32) -> Store {
    let mut store = Store::default();
    store.begin_generation(Assignment {
        generation: GENERATION,
        ranks: node_rank * RANKS..(node_rank + 1) * RANKS,
        world_size: nodes * RANKS,
        node_rank,
        nodes,
        instructions: Instructions::default(),
    });
    store
}

/// One node, with what is on its way from it and to it.
struct Node {
    store: Store,
    /// For each rank, its next snapshot, and whether it has been granted a buffer for that.
    ranks: [(u64, bool); RANKS as usize],
    replica: Option<Entry>,
    votes: VecDeque<Vote>,
    verdicts: VecDeque<Verdict>,
}

fn step_rank(node: &mut Node, local: usize, rng: &mut fastrand::Rng, misses: u32) {
    let (step, is_granted) = &mut node.ranks[local];
    if *is_granted {
        match rng.u32(..100) < misses {
            true => node.store.skip(id(*step)),
            false => node.store.commit(local, id(*step), Commit::default()),
        }
        (*step, *is_granted) = (*step + 1 + u64::from(rng.u32(..100) < misses), false);
    } else if node.store.may_begin(local, id(*step)) {
        *is_granted = matches!(node.store.begin(local, id(*step)).unwrap(), Grant::Write(_));
        *step += u64::from(!*is_granted);
    }
}

fn step_replica(nodes: &mut [Node], at: usize) {
    let next = (at + 1) % nodes.len();
    if let Some(entry) = nodes[at].replica.take() {
        nodes[at].store.set_replicated(entry.part.id);
        nodes[next].store.insert(entry);
    } else if let Some(part) = nodes[at].store.unreplicated().map(|entry| entry.part.clone()) {
        let safe = nodes[at].store.safe();
        let buffers = nodes[next].store.admit(&part, safe).unwrap().into_iter();
        let pieces = buffers.map(|buffer| Piece { buffer, length: 0, checksum: None }).collect();
        nodes[at].replica = Some(Entry { part, pieces, is_replica: true });
    }
}

/// Whether the nodes other than `lost` have every part of some snapshot from `since` on.
fn can_restore(nodes: &[Node], lost: usize, since: SnapshotId) -> bool {
    let others = nodes.iter().enumerate().filter(|&(at, _)| at != lost);
    let parts: Vec<_> = others.flat_map(|(_, node)| node.store.parts()).collect();
    let has = |id, first| parts.iter().any(|part| (part.id, part.ranks.start) == (id, first));
    parts.iter().any(|part| {
        part.id >= since && (0..nodes.len() as u32).all(|node| has(part.id, node * RANKS))
    })
}

#[test]
fn whatever_is_late_or_missed_a_safe_snapshot_survives_the_loss_of_any_node() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (count, misses) = (rng.u32(2..5), rng.u32(0..20));
        let node = |rank| Node {
            store: store(rank, count),
            ranks: [(1, false); _],
            replica: None,
            votes: VecDeque::new(),
            verdicts: VecDeque::new(),
        };
        let mut nodes: Vec<Node> = (0..count).map(node).collect();
        let mut safe = None;
        // After the first 1,000 events no rank misses a snapshot, so the safe one has to advance.
        for event in 0..4000 {
            let at = rng.usize(..nodes.len());
            let before = nodes[at].store.vote();
            match rng.u8(..5) {
                local @ 0..2 => step_rank(
                    &mut nodes[at],
                    local.into(),
                    &mut rng,
                    if event < 1000 { misses } else { 0 },
                ),
                2 => step_replica(&mut nodes, at),
                3 => {
                    let vote = nodes[at].votes.pop_front();
                    let verdict =
                        vote.and_then(|vote| nodes[0].store.count(GENERATION, at as u32, vote));
                    nodes[1..].iter_mut().for_each(|node| {
                        node.verdicts
                            .extend(verdict.filter(|new| node.verdicts.back() != Some(new)))
                    });
                }
                _ => {
                    let node = &mut nodes[at];
                    node.verdicts
                        .pop_front()
                        .into_iter()
                        .for_each(|verdict| node.store.take_verdict(verdict));
                }
            }
            let vote = nodes[at].store.vote().filter(|&vote| Some(vote) != before);
            nodes[at].votes.extend(vote);
            safe = if event == 2000 { nodes[0].store.safe() } else { safe };
            assert!(nodes.iter().all(|node| node.store.parts().len() <= 4), "seed {seed}");
            if let Some(since) = nodes[0].store.safe() {
                assert!(
                    (0..nodes.len()).all(|lost| can_restore(&nodes, lost, since)),
                    "seed {seed}"
                );
            }
        }
        assert!(nodes[0].store.safe() > safe, "seed {seed} is stuck");
    }
}

#[test]
fn ranks_that_differ_in_what_they_were_to_share_make_no_snapshot() {
    let mut store = store(0, 1);
    for local in 0..2 {
        store.begin(local, id(1)).unwrap();
        let sharing = Some(Sharing { structure: 7, digest: local as u64 });
        store.commit(local, id(1), Commit { sharing, ..Commit::default() });
    }
    assert_eq!(
        (store.parts(), store.vote(), store.ranks_differ),
        (Vec::new(), Some(Vote::Void(id(1))), true)
    );
}

#[test]
fn a_part_that_is_lent_is_not_overwritten() {
    let mut store = store(0, 1);
    let take = |store: &mut Store, step| {
        for local in 0..2 {
            assert!(store.is_awaited(id(step)) && store.may_begin(local, id(step)));
            store.begin(local, id(step)).unwrap();
            store.commit(local, id(step), Commit::default());
        }
        store.set_replicated(id(step));
        store.count(GENERATION, 0, store.vote().unwrap());
    };
    take(&mut store, 1);
    assert!(store.lend(id(1)).is_some());
    take(&mut store, 2);
    assert!(!store.may_begin(0, id(3)));
    store.end_loan(id(1));
    take(&mut store, 3);
    assert!(store.lend(id(1)).is_none());

    // A loan outlasts its generation, and there the first snapshot does not wait for it.
    let lent = store.lend(id(2)).unwrap();
    let mut assignment = store.assignment().unwrap().clone();
    (assignment.generation, assignment.instructions.kept) = (Generation(2), vec![id(3), id(2)]);
    store.begin_generation(assignment);
    let next = SnapshotId { generation: Generation(2), ..id(4) };
    let Ok(Grant::Write(buffer)) = store.begin(0, next) else { panic!("no buffer was granted") };
    assert_ne!(buffer.serial, lent.pieces[0].buffer.serial);
}

#[test]
fn a_cgroups_cached_files_count_as_free_and_its_shared_memory_does_not() {
    let v1 = (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "active_file 1\ntotal_active_file 30\ntotal_inactive_file 20\ntotal_shmem 500\n",
    );
    let v2 = ("memory.max", "memory.current", "shmem 500\ninactive_file 20\nactive_file 30\n");
    for ((limit, usage, stat), none) in [(v1, "9223372036854771712\n"), (v2, "max\n")] {
        let group = tempfile::tempdir().unwrap();
        let write = |name, text| fs::write(group.path().join(name), text).unwrap();
        write(usage, "900\n");
        write("memory.stat", stat);
        write(limit, "1000\n");
        assert_eq!(available_under(&group.path().join(limit)), Some(150));
        write(limit, none);
        assert_eq!(available_under(&group.path().join(limit)), None);
    }
}
