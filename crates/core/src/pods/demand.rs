//! How many pods a job needs, and which of them must start together.

use std::time::Duration;

use crate::model::manifest::Manifest;
use crate::model::spec::Nodes;

/// How many replicas one task has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    /// How many of the task's first replicas belong to the gang.
    pub essential: u32,
    pub replicas: u32,
    /// The most pods that the task can have, including spares.
    pub pods_max: u32,
}

/// Works out each task's demand. The gang is the job's `minAvailable` pods: first each task's own minimum,
/// and then more by priority. A task comes after those that it depends on, or it could never start.
pub(crate) fn demands(manifest: &Manifest) -> Vec<Demand> {
    let tasks = &manifest.tasks;
    let spares = manifest.recovery.as_ref().map_or(0, |recovery| recovery.spares);
    let mut demands: Vec<Demand> = (tasks.iter())
        .map(|task| Demand { essential: 0, replicas: task.replicas, pods_max: task.replicas })
        .collect();
    demands.last_mut().into_iter().for_each(|last| last.pods_max += spares);

    for (replica_id, _) in &manifest.stand_ins {
        demands[replica_id.task as usize].pods_max = tasks[replica_id.task as usize].replicas + 1;
    }

    let mut left = manifest.min_available();
    if manifest.recovery.is_some() {
        // A job with a gang ends when its ranks do, so every pod that it needs must be in the gang.
        for (task, demand) in tasks.iter().zip(&mut demands) {
            demand.essential = task.min_available.unwrap_or(1).min(task.replicas);
        }
        let least = left.max(manifest.min_success.unwrap_or(0));
        left = least.saturating_sub(demands.iter().map(|demand| demand.essential).sum());
    }
    let order = start_order(manifest);
    for own_minimum in [true, false] {
        for &position in &order {
            let (task, demand) = (&tasks[position], &mut demands[position]);
            let most = if own_minimum { task.min_available() } else { task.replicas };
            let unit = task.partitions.as_ref().map_or(1, |partitions| partitions.size.max(1));
            let before = demand.essential;
            let wanted = before + most.saturating_sub(before).min(left);
            demand.essential = task.replicas.min(wanted.next_multiple_of(unit));
            left = left.saturating_sub(demand.essential - before);
        }
    }
    demands
}

fn start_order(manifest: &Manifest) -> Vec<usize> {
    let tasks = &manifest.tasks;
    let mut by_priority: Vec<usize> = (0..tasks.len()).collect();
    by_priority.sort_by_key(|&position| std::cmp::Reverse(tasks[position].priority));
    let (mut order, mut seen) = (Vec::new(), vec![false; tasks.len()]);
    let mut stack: Vec<(usize, bool)> = by_priority.into_iter().rev().map(|p| (p, false)).collect();
    while let Some((position, ready)) = stack.pop() {
        if ready {
            order.push(position);
        } else if !std::mem::replace(&mut seen[position], true) {
            let needed = tasks[position].depends_on.iter().flat_map(|on| on.tasks.iter().rev());
            stack.push((position, true));
            stack.extend(needed.map(|&needed| (needed, false)));
        }
    }
    order
}

/// The node requirements of the gang that runs in a job's pods.
pub fn gang_nodes(manifest: &Manifest) -> Nodes {
    let demands = demands(manifest);
    let mut roles = vec![0; demands.len()];
    (0..).zip(&demands).for_each(|(task, d)| roles[manifest.role(task) as usize] = d.essential);
    let (min, max) = (roles.iter().sum::<u32>().max(1), manifest.replicas().max(1));
    roles.truncate(if roles.len() > 1 { roles.len() } else { 0 });
    // The scheduler, and not the gang, limits the wait for nodes.
    let nodes = Nodes { join_timeout: Duration::MAX, roles, ..Nodes::new(min, max, None) };
    let lease = manifest.recovery.as_ref().and_then(|recovery| recovery.lease);
    Nodes { lease: lease.unwrap_or(nodes.lease), ..nodes }
}
