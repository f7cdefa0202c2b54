//! Nodes in order of preference, in blocks, so that those without enough capacity are skipped in bulk.

use crate::Standing;
use crate::cluster::NodeId;

/// This is near the square root of a large cluster's size, which balances blocks to skip against entries to
/// move.
const BLOCK_MAX: usize = 48;

/// A node's position in a ranking. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub standing: Standing,
    pub score: i64,
    pub node: NodeId,
}

type Outline = [u64; 3];

#[derive(Debug, Default)]
pub struct Ranking {
    blocks: Vec<Block>,
}

#[derive(Debug)]
struct Block {
    /// A rank above every entry of the previous block, and not above any entry of this one.
    floor: Rank,
    /// The most that any entry has of each resource.
    most: Outline,
    entries: Vec<(Rank, Outline)>,
}

fn covers(free_capacity: &Outline, need: &Outline) -> bool {
    free_capacity[0] >= need[0] && free_capacity[1] >= need[1] && free_capacity[2] >= need[2]
}

fn widen(most: Outline, free_capacity: &Outline) -> Outline {
    [most[0].max(free_capacity[0]), most[1].max(free_capacity[1]), most[2].max(free_capacity[2])]
}

fn most(entries: &[(Rank, Outline)]) -> Outline {
    entries.iter().fold([0; 3], |most, (_, free_capacity)| widen(most, free_capacity))
}

impl Ranking {
    fn block_of(&self, rank: Rank) -> usize {
        self.blocks.partition_point(|block| block.floor <= rank).saturating_sub(1)
    }

    pub fn insert(&mut self, rank: Rank, free_capacity: Outline) {
        let at = self.block_of(rank);
        let Some(block) = self.blocks.get_mut(at) else {
            return self.blocks.push(Block {
                floor: rank,
                most: free_capacity,
                entries: vec![(rank, free_capacity)],
            });
        };
        let place = block.entries.partition_point(|(other, _)| *other < rank);
        block.entries.insert(place, (rank, free_capacity));
        (block.floor, block.most) = (block.floor.min(rank), widen(block.most, &free_capacity));
        if block.entries.len() > BLOCK_MAX {
            let entries = block.entries.split_off(BLOCK_MAX / 2);
            block.most = most(&block.entries);
            self.blocks
                .insert(at + 1, Block { floor: entries[0].0, most: most(&entries), entries });
        }
    }

    pub fn remove(&mut self, rank: Rank) {
        let at = self.block_of(rank);
        let Some(block) = self.blocks.get_mut(at) else { return };
        if let Ok(place) = block.entries.binary_search_by_key(&rank, |(rank, _)| *rank) {
            block.entries.remove(place);
            block.most = most(&block.entries);
        }
        if block.entries.is_empty() {
            self.blocks.remove(at);
        }
    }

    /// The nodes with capacity for `need`, best first.
    pub fn covering(&self, need: Outline) -> impl Iterator<Item = Rank> {
        let blocks = self.blocks.iter().filter(move |block| covers(&block.most, &need));
        let entries = blocks.flat_map(|block| &block.entries);
        entries
            .filter(move |(_, free_capacity)| covers(free_capacity, &need))
            .map(|(rank, _)| *rank)
    }
}

#[test]
fn agrees_with_a_sorted_list() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut ranking, mut plain) = (Ranking::default(), Vec::new());
    for node in 0..2000 {
        let rank = Rank { standing: Standing::Healthy, score: random.i64(0..50), node };
        let free_capacity = [0; 3].map(|_| random.u64(0..9));
        ranking.insert(rank, free_capacity);
        plain.push((rank, free_capacity));
        if random.u8(0..3) > 0 {
            ranking.remove(plain.swap_remove(random.usize(..plain.len())).0);
        }
    }
    plain.sort();
    for need in [[0, 0, 0], [8, 0, 3], [8, 8, 7], [9, 0, 0]] {
        let expected = plain
            .iter()
            .filter(|(_, free_capacity)| covers(free_capacity, &need))
            .map(|(rank, _)| *rank);
        assert!(ranking.covering(need).eq(expected), "{need:?}");
    }
}
