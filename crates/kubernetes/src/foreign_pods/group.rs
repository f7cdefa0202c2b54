//! Presents a group of foreign pods to the scheduler as one application. Each pod is a replica, and pods with
//! the same needs form a task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::{Labels, Scheduling};
use remuster_core::model::placement::{Placement, ReplicaId};
use remuster_scheduler::constraints::AntiAffinity;
use remuster_scheduler::{Application, ApplicationId, Scheduler, Shape, Update};

use super::labels::{self, Grouping, TASK_GROUP_NAME, Terms};
use crate::needs::Needs;
use crate::objects::KubernetesPhase;
use crate::outbox::{Throttle, Waiting};
use crate::site::Site;
use crate::world::Pod;

#[derive(Default)]
pub struct Group {
    pub id: ApplicationId,
    name: String,
    pub(super) namespace: String,
    pub grouping: Grouping,
    /// The owner's annotations, once they have been read.
    pub owner: Option<Labels>,
    pub lookup: Throttle,
    submitted_at: Time,
    pub(super) members: BTreeMap<Uid, Member>,
    /// The needs of each task. The placeholders' tasks come first, and only they have names.
    tasks: Vec<(Option<String>, Needs)>,
    pub(super) shapes: Vec<Shape>,
    pub(super) assignments: BTreeMap<ReplicaId, Assignment>,
    /// The replicas that have been asked for, each with its pod's UID unless it is a placeholder.
    pub(super) asked: BTreeMap<ReplicaId, Option<Uid>>,
    /// The released replicas that the scheduler has yet to hear of.
    pub(super) released: Vec<ReplicaId>,
    /// The scheduling terms with which the group was admitted.
    pub(super) admitted: Option<Scheduling>,
    /// The group was admitted before its terms were known, only so that its bound pods are counted.
    provisional: bool,
    /// This server has seen the whole gang hold capacity.
    pub(super) whole: bool,
    /// The group has held capacity, so its placeholders are not asked for again.
    pub(super) reserved: bool,
    /// Why the group asks for nothing, if it does not. `shown` is the reason that its waiting pods show.
    pub(super) blocked: Option<Waiting>,
    pub(super) shown: Option<Waiting>,
    /// The back-off after a failed bind: when it ends, how many came before it, and the cause.
    pub(super) resting: Option<(Time, u32, String)>,
    pub(super) batches: u64,
    /// Since when part of the gang has been bound while the rest had no capacity.
    pub(super) split_since: Option<Time>,
}

#[derive(Default)]
pub(super) struct Member {
    pub pod: Arc<Pod>,
    pub seen_at: Time,
    pub replica_id: Option<ReplicaId>,
    /// A bind has gone out, and has not been refused.
    pub sent: bool,
    /// The pod has already caused a placeholder that it did not fit to be released.
    pub cancelled: bool,
    /// An Event has said that the pod waits.
    pub told: bool,
    pub pending_removal: Option<PendingRemoval>,
    /// Why remuster's scheduler cannot place the pod.
    pub unevaluated: Option<String>,
    pub throttle: Throttle,
    pub status_turn: Throttle,
}

#[derive(Clone, Debug)]
pub(super) enum PendingRemoval {
    /// The pod is to be deleted, with this reason and this message in its Event.
    Deleted(&'static str, String),
    Failed(String),
    /// The pod's node has gone, and Kubernetes will remove the pod.
    Lost,
}

pub(super) struct Assignment {
    pub node: String,
    pub since: Time,
    /// Assignments that were allocated together have the same number.
    pub batch: u64,
    pub member: Option<Uid>,
}

impl Member {
    pub fn is_live(&self) -> bool {
        !self.pod.is_over() && !matches!(self.pending_removal, Some(PendingRemoval::Lost))
    }

    /// Whether the pod is to be placed, and has not been.
    pub fn waits(&self) -> bool {
        let gated = self.pod.needs.unevaluated.as_deref() == Some("scheduling gates");
        self.is_live()
            && !(self.replica_id.is_some() || self.pod.is_bound() || self.pod.is_leaving() || gated)
            && self.pending_removal.is_none()
    }
}

/// Whether capacity for `held` will do for a pod with these needs and this anti-affinity.
fn stands_for(held: &Shape, needs: &Needs, anti_affinity: &AntiAffinity) -> bool {
    needs.resources.iter().all(|(name, amount)| amount <= held.resources.get(name))
        && anti_affinity.tags.is_subset(&held.constraints.anti_affinity.tags)
        && anti_affinity.avoids.is_subset(&held.constraints.anti_affinity.avoids)
}

impl Group {
    pub fn new(
        now: Time,
        id: ApplicationId,
        name: String,
        grouping: Grouping,
        first: &Pod,
    ) -> Group {
        let (namespace, submitted_at) =
            (first.meta.namespace.clone(), first.meta.submitted_at(now));
        Group { id, name, namespace, grouping, submitted_at, ..Group::default() }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.members.values().map(|member| &member.pod)
    }

    /// The needs of the group's pods and of its placeholders.
    pub fn needs(&self) -> impl Iterator<Item = &Needs> {
        let placeholders = self.tasks.iter().filter(|(name, _)| name.is_some());
        self.pods().map(|pod| &pod.needs).chain(placeholders.map(|(_, needs)| needs))
    }

    /// Takes back the pods that were counted as lost with `node`. Returns whether there were any.
    pub fn find_again(&mut self, node: &str) -> bool {
        let there = self.members.values_mut().filter(|member| member.pod.node == node);
        there
            .filter_map(|own| {
                own.pending_removal
                    .take_if(|pending_removal| matches!(pending_removal, PendingRemoval::Lost))
            })
            .count()
            > 0
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Takes in a change to one of the group's pods. Returns whether the group has to be planned again.
    pub fn observe(&mut self, now: Time, pod: &Arc<Pod>, gone: bool) -> bool {
        let fresh = || Member { seen_at: now, ..Member::default() };
        let member = self.members.entry(pod.meta.uid.clone()).or_insert_with(fresh);
        let before = std::mem::replace(&mut member.pod, pod.clone());
        member.throttle.echo();
        member.status_turn.echo();
        let (replica_id, sent) = (member.replica_id, member.sent);
        let assignment = replica_id.and_then(|replica_id| self.assignments.get(&replica_id));
        let is_elsewhere =
            pod.is_bound() && assignment.is_none_or(|assignment| assignment.node != pod.node);
        if (gone || pod.is_over())
            && !pod.is_bound()
            && let Some(replica_id) = replica_id.filter(|_| sent)
        {
            self.roll_back(
                now,
                replica_id,
                format!("{} was deleted while it was being bound", pod.meta.name),
            );
        }
        if gone || pod.is_over() || is_elsewhere {
            self.unassign(&pod.meta.uid);
        }
        if gone {
            self.members.remove(&pod.meta.uid);
        }
        let same = before.needs == pod.needs && before.meta.annotations == pod.meta.annotations;
        gone || is_elsewhere
            || !same
            || (before.is_over(), before.is_leaving()) != (pod.is_over(), pod.is_leaving())
    }

    pub(super) fn unassign(&mut self, uid: &Uid) {
        let Some(member) = self.members.get_mut(uid) else { return };
        member.sent = false;
        member.replica_id.take().into_iter().for_each(|replica_id| self.release(replica_id));
    }

    pub(super) fn release(&mut self, replica_id: ReplicaId) {
        self.released.extend(self.assignments.remove(&replica_id).map(|_| replica_id));
    }

    pub fn plan(
        &mut self,
        site: &mut Site,
        terms: Result<Terms, Waiting>,
        scheduler: &mut Scheduler,
    ) {
        let (now, id) = (site.now, self.id.clone());
        self.blocked = terms.as_ref().err().cloned();
        if self.provisional && terms.is_ok() {
            self.members.values_mut().for_each(|member| member.replica_id = None);
            (self.assignments, self.admitted) = Default::default();
        }
        self.provisional = terms.is_err() && (self.provisional || self.admitted.is_none());
        let terms = terms.unwrap_or_else(|_| Terms {
            scheduling: self.admitted.clone().unwrap_or_default(),
            ..Terms::default()
        });
        if let Some((_, _, why)) = self.resting.as_ref().filter(|(until, ..)| now < *until) {
            self.blocked = Some(Waiting::new(now, "bind", why));
        }
        let is_idle = !self.members.values().any(Member::is_live);
        if is_idle {
            (self.assignments, self.reserved, self.whole) = Default::default();
        }
        // A group that holds no capacity can still change its queue, so it is removed and admitted afresh.
        if self.assignments.is_empty()
            && (is_idle || self.admitted.as_ref() != Some(&terms.scheduling))
        {
            scheduler.handle_updates(now, [Update::Remove(id.clone())]);
            (self.admitted, self.shapes, self.asked, self.released) = Default::default();
        }
        if self.assignments.is_empty() {
            self.tasks = terms
                .placeholders
                .iter()
                .map(|own| (Some(own.name.clone()), own.needs.clone()))
                .collect();
        }
        if is_idle {
            return;
        }
        terms.placeholders.iter().for_each(|own| site.world.learn_terms(&own.needs));
        let mut shapes: Vec<Shape> =
            self.tasks.iter().map(|(_, needs)| site.world.shape(needs)).collect();
        self.unassign_changed(site, &shapes);
        let placed = self.assign_bound(site, &mut shapes);
        self.reserved |= !self.assignments.is_empty();
        let asked = match self.blocked {
            Some(_) => BTreeMap::new(),
            None if !self.reserved && !terms.placeholders.is_empty() => {
                shapes
                    .iter_mut()
                    .zip(&terms.placeholders)
                    .for_each(|(shape, own)| shape.essential = own.count);
                let replica_ids = (0..).zip(&shapes).flat_map(|(task, own)| {
                    (0..own.essential).map(move |index| ReplicaId { task, index })
                });
                replica_ids.map(|replica_id| (replica_id, None)).collect()
            }
            None => self.ask(site, scheduler, &terms, &mut shapes),
        };
        if self.admitted.is_none()
            && !self.admit(now, terms.scheduling, &shapes, &placed, scheduler)
        {
            return;
        }
        let mut updates = vec![Update::Released(id.clone(), std::mem::take(&mut self.released))];
        updates.extend((shapes != self.shapes).then(|| Update::Shapes(id.clone(), shapes.clone())));
        updates.extend(
            placed
                .into_iter()
                .map(|(replica_id, place)| Update::Placed(id.clone(), replica_id, place)),
        );
        updates.push(Update::Ask(id, asked.keys().copied().collect()));
        scheduler.handle_updates(now, updates);
        (self.shapes, self.asked) = (shapes, asked);
    }

    fn admit(
        &mut self,
        now: Time,
        scheduling: Scheduling,
        shapes: &[Shape],
        placed: &[(ReplicaId, Placement)],
        scheduler: &mut Scheduler,
    ) -> bool {
        if self.blocked.is_some() && placed.is_empty() {
            return false;
        }
        let labels = self.pods().next().map(|pod| pod.meta.labels.clone()).unwrap_or_default();
        let tags = remuster_scheduler::tags(labels, &self.namespace);
        let application = Application {
            id: self.id.clone(),
            name: self.name.clone(),
            user: self.namespace.clone(),
            groups: Vec::new(),
            tags,
            submitted_at: self.submitted_at,
            scheduling: scheduling.clone(),
            shapes: shapes.to_vec(),
            accepted_into: None,
            placed: placed.to_vec(),
            started_at: self.pods().filter_map(|pod| pod.bound_at()).min(),
        };
        match scheduler.admit(now, application) {
            Ok(_) => (self.admitted, self.shapes) = (Some(scheduling), shapes.to_vec()),
            Err(refusal) => {
                self.blocked = Some(Waiting::new(
                    now,
                    "queue",
                    &format!("{}; {}", refusal.cause, refusal.hint),
                ))
            }
        }
        self.admitted.is_some()
    }

    /// Unassigns the bound pods that have been resized, or whose anti-affinity has changed.
    fn unassign_changed(&mut self, site: &Site, shapes: &[Shape]) {
        let has_changed = |(_, member): &(&Uid, &Member)| {
            member.replica_id.filter(|_| member.pod.is_bound()).is_some_and(
                |ReplicaId { task, .. }| {
                    let (needs, held) = (&member.pod.needs, &shapes[task as usize]);
                    let anti_affinity = site.world.anti_affinity(needs);
                    let is_own = self.tasks[task as usize].0.is_none();
                    !stands_for(held, needs, &anti_affinity)
                        || (is_own && anti_affinity != held.constraints.anti_affinity)
                },
            )
        };
        let changed = self.members.iter().filter(has_changed).map(|(uid, _)| uid.clone());
        changed.collect::<Vec<_>>().iter().for_each(|uid| self.unassign(uid));
    }

    /// The lowest free replica in the task of the pods like this one. `next` holds where each task's search
    /// resumes.
    fn free_replica_id(
        &mut self,
        site: &Site,
        pod: &Pod,
        shapes: &mut Vec<Shape>,
        next: &mut BTreeMap<u32, u32>,
    ) -> ReplicaId {
        let shape = site.world.shape(&pod.needs);
        let is_alike = |&task: &usize| self.tasks[task].0.is_none() && shapes[task] == shape;
        let task = (0..shapes.len()).find(is_alike).unwrap_or_else(|| {
            self.tasks.push((None, pod.needs.clone()));
            shapes.push(shape);
            shapes.len() - 1
        }) as u32;
        let next = next.entry(task).or_default();
        let replica_id = (*next..)
            .map(|index| ReplicaId { task, index })
            .find(|replica_id| !self.assignments.contains_key(replica_id));
        let replica_id = replica_id.unwrap_or(ReplicaId { task, index: u32::MAX });
        *next = replica_id.index.saturating_add(1);
        replica_id
    }

    /// Counts the pods that are on a node without having been put there by this process.
    fn assign_bound(
        &mut self,
        site: &Site,
        shapes: &mut Vec<Shape>,
    ) -> Vec<(ReplicaId, Placement)> {
        let is_unknown = |member: &&Member| {
            member.is_live() && member.pod.is_bound() && member.replica_id.is_none()
        };
        let mut pods: Vec<Arc<Pod>> =
            self.members.values().filter(is_unknown).map(|m| m.pod.clone()).collect();
        pods.sort_by_key(|pod| pod.bound_at());
        let mut next = BTreeMap::new();
        let assignment = |pod: Arc<Pod>| {
            let (replica_id, uid) =
                (self.free_replica_id(site, &pod, shapes, &mut next), &pod.meta.uid);
            self.assignments.insert(
                replica_id,
                Assignment {
                    node: pod.node.clone(),
                    since: site.now,
                    batch: 0,
                    member: Some(uid.clone()),
                },
            );
            self.members.entry(uid.clone()).or_default().replica_id = Some(replica_id);
            (replica_id, Placement { node: pod.node.clone(), devices: Vec::new() })
        };
        pods.into_iter().map(assignment).collect()
    }

    /// Gives a pod the capacity of one of its group's placeholders. If it fits none, one is released for it.
    fn take_placeholder(
        &mut self,
        site: &Site,
        scheduler: &Scheduler,
        pod: &Pod,
        shapes: &[Shape],
    ) -> Option<()> {
        let name = pod.meta.annotations.get(TASK_GROUP_NAME)?;
        let task = self.tasks.iter().position(|(own, _)| own.as_ref() == Some(name))?;
        let own = site.world.shape(&pod.needs);
        let fits = stands_for(&shapes[task], &pod.needs, &own.constraints.anti_affinity);
        let vacant = || {
            self.assignments.iter().filter(|(replica_id, assignment)| {
                replica_id.task == task as u32 && assignment.member.is_none()
            })
        };
        let suits = |(_, assignment): &(_, &Assignment)| {
            site.nodes.objection(&assignment.node, &own, scheduler).is_none()
        };
        let Some((&replica_id, _)) = vacant().filter(|_| fits).find(suits) else {
            let member = self.members.get_mut(&pod.meta.uid)?;
            let spare = vacant()
                .next()
                .map(|(&replica_id, _)| replica_id)
                .filter(|_| !std::mem::replace(&mut member.cancelled, true));
            self.release(spare?);
            return None;
        };
        self.assignments.get_mut(&replica_id)?.member = Some(pod.meta.uid.clone());
        self.members.get_mut(&pod.meta.uid)?.replica_id = Some(replica_id);
        Some(())
    }

    /// Gives replica ids to the waiting pods, and sets in `shapes` which replicas form the gang.
    fn ask(
        &mut self,
        site: &Site,
        scheduler: &Scheduler,
        terms: &Terms,
        shapes: &mut Vec<Shape>,
    ) -> BTreeMap<ReplicaId, Option<Uid>> {
        let mut waiting = Vec::new();
        for member in self.members.values_mut().filter(|member| member.waits()) {
            member.unevaluated = site.world.unevaluated(&member.pod.needs);
            waiting
                .extend(member.unevaluated.is_none().then(|| (member.seen_at, member.pod.clone())));
        }
        waiting.sort_by(|(a, one), (b, other)| (a, &one.meta.name).cmp(&(b, &other.meta.name)));
        waiting.retain(|(_, pod)| self.take_placeholder(site, scheduler, pod, shapes).is_none());

        // The gang is filled first by pods that have run or are placed, then by each task's minimum, then by
        // age.
        let done = self
            .members
            .values()
            .filter(|member| member.pod.state.phase == KubernetesPhase::Succeeded);
        let mut assigned: Vec<&Member> = self
            .members
            .values()
            .filter(|m| {
                m.replica_id.is_some() && m.pending_removal.is_none() && !m.pod.is_leaving()
            })
            .collect();
        assigned.sort_by_key(|member| {
            member.replica_id.map(|replica_id| (replica_id.index, replica_id.task))
        });
        let mut lacking = terms.min_by_task.clone();
        let mut fills = |pod: &Pod| {
            let count = labels::task_of(pod)
                .and_then(|task| lacking.get_mut(task))
                .filter(|count| **count > 0);
            count.map(|count| *count -= 1).is_some()
        };
        let done = done.inspect(|member| _ = fills(&member.pod)).count();
        assigned.iter().for_each(|member| _ = fills(&member.pod));
        let (mut first, rest): (Vec<_>, Vec<_>) =
            waiting.into_iter().partition(|(_, pod)| fills(pod));
        let present = done + assigned.len() + first.len() + rest.len();
        let placeholders: u32 = terms.placeholders.iter().map(|own| own.count).sum();
        let min =
            if placeholders > 0 { present.min(placeholders as usize) } else { terms.min as usize };
        let unfilled: u32 = lacking.values().sum();
        let is_short = present < min || unfilled > 0;
        let mut gang: BTreeSet<ReplicaId> = assigned
            .iter()
            .take(min.saturating_sub(done))
            .flat_map(|member| member.replica_id)
            .collect();
        let wanted = min.saturating_sub(done + assigned.len()).max(first.len());
        first.extend(rest);
        if is_short && !first.is_empty() {
            let more = min.saturating_sub(present).max(unfilled as usize);
            let cause = format!(
                "its gang needs {min} pods, and {more} of them are missing or cannot be placed"
            );
            self.blocked = Some(Waiting::new(site.now, "gang", &cause));
            first.clear();
        }
        self.whole |= wanted == 0 && !is_short;
        let (mut asked, mut next) = (BTreeMap::new(), BTreeMap::new());
        for (position, (_, pod)) in first.into_iter().enumerate() {
            // The scheduler takes a task's lowest replicas as its gang, so other pods must not fill gaps there.
            if position == wanted {
                next.extend(gang.iter().map(|replica_id| (replica_id.task, replica_id.index + 1)));
            }
            let replica_id = self.free_replica_id(site, &pod, shapes, &mut next);
            gang.extend((position < wanted).then_some(replica_id));
            asked.insert(replica_id, Some(pod.meta.uid.clone()));
        }
        gang.extend(
            self.assignments
                .iter()
                .filter(|(_, assignment)| assignment.member.is_none())
                .map(|(replica_id, _)| *replica_id),
        );
        gang.into_iter().for_each(|replica_id| {
            shapes[replica_id.task as usize].essential = replica_id.index + 1
        });
        asked
    }
}
