//! Nodes in the order of preference, such that those without room are skipped in bulk.

use crate::Standing;
use crate::cluster::NodeId;

/// Near the square root of a large cluster, which balances blocks to skip against entries to move.
const BLOCK_MAX: usize = 48;

/// Lower is better.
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
    /// Above every entry of the block before, and not above any of this one.
    floor: Rank,
    /// The most that any entry has of each resource.
    most: Outline,
    entries: Vec<(Rank, Outline)>,
}

fn covers(room: &Outline, need: &Outline) -> bool {
    room[0] >= need[0] && room[1] >= need[1] && room[2] >= need[2]
}

fn widen(most: Outline, room: &Outline) -> Outline {
    [most[0].max(room[0]), most[1].max(room[1]), most[2].max(room[2])]
}

fn most(entries: &[(Rank, Outline)]) -> Outline {
    entries.iter().fold([0; 3], |most, (_, room)| widen(most, room))
}

impl Ranking {
    fn block_of(&self, rank: Rank) -> usize {
        self.blocks.partition_point(|block| block.floor <= rank).saturating_sub(1)
    }

    pub fn insert(&mut self, rank: Rank, room: Outline) {
        let at = self.block_of(rank);
        let Some(block) = self.blocks.get_mut(at) else {
            return self.blocks.push(Block {
                floor: rank,
                most: room,
                entries: vec![(rank, room)],
            });
        };
        let place = block.entries.partition_point(|(other, _)| *other < rank);
        block.entries.insert(place, (rank, room));
        (block.floor, block.most) = (block.floor.min(rank), widen(block.most, &room));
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

    /// The nodes with room for `need`, best first.
    pub fn covering(&self, need: Outline) -> impl Iterator<Item = Rank> {
        let blocks = self.blocks.iter().filter(move |block| covers(&block.most, &need));
        let entries = blocks.flat_map(|block| &block.entries);
        entries.filter(move |(_, room)| covers(room, &need)).map(|(rank, _)| *rank)
    }
}

#[test]
fn agrees_with_a_sorted_list() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut ranking, mut plain) = (Ranking::default(), Vec::new());
    for node in 0..2000 {
        let rank = Rank { standing: Standing::Healthy, score: random.i64(0..50), node };
        let room = [0; 3].map(|_| random.u64(0..9));
        ranking.insert(rank, room);
        plain.push((rank, room));
        if random.u8(0..3) > 0 {
            ranking.remove(plain.swap_remove(random.usize(..plain.len())).0);
        }
    }
    plain.sort();
    for need in [[0, 0, 0], [8, 0, 3], [8, 8, 7], [9, 0, 0]] {
        let expected = plain.iter().filter(|(_, room)| covers(room, &need)).map(|(rank, _)| *rank);
        assert!(ranking.covering(need).eq(expected), "{need:?}");
    }
}
