//! The machines that a job holds, each assigned, spare or down.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Assigned,
    /// Spares get ranks in the order of their turns, which is the order in which the core chooses them.
    Spare {
        turn: u32,
    },
    Down,
}

pub(super) struct Pool {
    roles: Vec<Role>,
    assigned: u32,
    spares: BTreeMap<u32, u32>,
    turns: u32,
    /// The roles that machines had before each change since the last commit.
    journal: Vec<(u32, Role)>,
}

impl Pool {
    pub fn new(size: u32) -> Pool {
        let roles = (0..size).map(|turn| Role::Spare { turn }).collect();
        let spares = (0..size).zip(0..).collect();
        Pool { roles, assigned: 0, spares, turns: size, journal: Vec::new() }
    }

    pub fn role(&self, node: u32) -> Role {
        self.roles[node as usize]
    }

    pub fn assigned(&self) -> u32 {
        self.assigned
    }

    pub fn up(&self) -> u32 {
        self.assigned + self.spares.len() as u32
    }

    /// The first spare whose turn is `turn` or later, with its turn.
    pub fn spare_from(&self, turn: u32) -> Option<(u32, u32)> {
        self.spares.range(turn..).next().map(|(&turn, &node)| (turn, node))
    }

    /// Assigns spares until `count` machines are assigned, or no spare is left.
    pub fn assign(&mut self, count: u32) {
        while let Some((_, node)) = self.spare_from(0).filter(|_| self.assigned < count) {
            self.set(node, Role::Assigned);
        }
    }

    /// Makes a machine the last of the spares.
    pub fn park(&mut self, node: u32) {
        self.turns += 1;
        self.set(node, Role::Spare { turn: self.turns });
    }

    pub fn set(&mut self, node: u32, role: Role) {
        let before = self.replace(node, role);
        self.journal.push((node, before));
    }

    pub fn commit(&mut self) {
        self.journal.clear();
    }

    pub fn roll_back(&mut self) {
        while let Some((node, before)) = self.journal.pop() {
            self.replace(node, before);
        }
    }

    fn replace(&mut self, node: u32, role: Role) -> Role {
        let before = std::mem::replace(&mut self.roles[node as usize], role);
        if let Role::Spare { turn } = before {
            self.spares.remove(&turn);
        }
        if let Role::Spare { turn } = role {
            self.spares.insert(turn, node);
        }
        self.assigned += u32::from(role == Role::Assigned);
        self.assigned -= u32::from(before == Role::Assigned);
        before
    }
}
