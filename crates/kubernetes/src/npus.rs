//! Chooses the Ascend NPUs of a pod that takes part of a node.
//!
//! Huawei's device plugin, with its default `volcanoType`, leaves that choice to the scheduler, and refuses
//! a pod that is not annotated with it.

use std::collections::{BTreeMap, HashMap};

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::Labels;
use remuster_formats::mindcluster::devices;

use crate::world::Pod;

/// The plugin serves the pod with the lowest value first, and sets the highest on one that it has served.
const CHOSEN_AT: &str = "predicate-time";
/// NPUs are linked in rings of four, and a pod that fits in one must not span two.
const RING: usize = 4;

#[derive(Default)]
pub struct Npus(HashMap<String, OfNode>);

#[derive(Default)]
struct OfNode {
    /// What the plugin lists as free, by resource. The list lags behind the pods.
    listed: BTreeMap<String, Vec<String>>,
    taken: HashMap<Uid, Vec<String>>,
}

impl Npus {
    pub fn handle_list(&mut self, node: &str, listed: BTreeMap<String, Vec<String>>) {
        self.0.entry(node.to_owned()).or_default().listed = listed;
    }

    pub fn handle_pod(&mut self, pod: &Pod, gone: bool) {
        let Some(resource) = resource(pod) else { return };
        if gone || pod.is_over() {
            self.0.values_mut().for_each(|node| _ = node.taken.remove(&pod.meta.uid));
        } else if let Some(list) = pod.meta.annotations.get(resource).filter(|_| pod.is_bound()) {
            let names = list.split(',').map(String::from).collect();
            self.0.entry(pod.node.clone()).or_default().taken.insert(pod.meta.uid.clone(), names);
        }
    }

    /// The annotations with which to bind the pod to `node`.
    pub fn choose(&mut self, now: Time, pod: &Pod, node: &str) -> Labels {
        let mut choose = || {
            let (resource, node) = (resource(pod)?, self.0.get_mut(node)?);
            node.taken.remove(&pod.meta.uid);
            let mut free = node.listed.get(resource)?.clone();
            free.retain(|name| node.taken.values().all(|taken| !taken.contains(name)));
            let chosen = pick(free, pod.needs.resources.get(resource) as usize)?;
            let notes = [
                (resource.to_owned(), chosen.join(",")),
                (CHOSEN_AT.into(), (now.0 * 1_000_000).to_string()),
            ];
            node.taken.insert(pod.meta.uid.clone(), chosen);
            Some(notes.into())
        };
        choose().unwrap_or_default()
    }
}

fn resource(pod: &Pod) -> Option<&str> {
    pod.needs.resources.iter().map(|(name, _)| name).find(|name| name.starts_with("huawei.com/"))
}

/// Takes `count` devices from the fullest ring that has enough, or else the first ones.
fn pick(mut free: Vec<String>, count: usize) -> Option<Vec<String>> {
    let number =
        |name: &String| devices(name).pop().and_then(|id| id.parse::<usize>().ok()).unwrap_or(0);
    free.sort_by_key(number);
    let rings = free.chunk_by(|one, next| number(one) / RING == number(next) / RING);
    let ring = rings.filter(|ring| ring.len() >= count).min_by_key(|ring| ring.len());
    Some(ring.unwrap_or(&free).get(..count)?.to_vec())
}

#[test]
fn a_pod_gets_the_fullest_ring_that_it_fits_in() {
    let names = |ids: &[u32]| ids.iter().map(|id| format!("Ascend910-{id}")).collect::<Vec<_>>();
    let free = || names(&[7, 0, 1, 2, 3, 6]);
    assert_eq!(pick(free(), 2), Some(names(&[6, 7])));
    assert_eq!(pick(free(), 4), Some(names(&[0, 1, 2, 3])));
    assert_eq!((pick(free(), 6).map(|all| all.len()), pick(free(), 8)), (Some(6), None));
}
