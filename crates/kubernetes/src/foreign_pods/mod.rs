//! Pods that others own, and that name remuster as their scheduler.
//!
//! Those that belong together are one application to the scheduler. Nothing is stored for them:
//! after a restart, the pods that are bound say what each group holds.

mod binding;
mod group;
pub mod labels;
mod status;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::Labels;
use remuster_formats::queues::PriorityClass;
use remuster_scheduler::{ApplicationId, Decision, Scheduler, Update};
use serde::Deserialize;

use self::binding::Purpose;
use self::group::Group;
use self::labels::{Grouping, PodGroup, Terms};
use self::status::PodGroupObject;
use crate::api::{Answer, Failure};
use crate::needs::Needs;
use crate::objects::{Meta, Object};
use crate::outbox::{Input, Waiting};
use crate::site::Site;
use crate::watch::Change;
use crate::world::{Pod, Shelf, Stale};

/// How often waiting groups are reviewed. A pod that is placed before that saves a status write.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// Explaining a wait looks at every node, so beyond this many waiting groups they are reviewed less often.
const REVIEWS_MAX: usize = 500;

pub enum Reply {
    /// The answer to a call about the pod with this UID.
    Pod(Uid, Purpose, Answer<()>),
    /// The annotations of the group's owner.
    Owner(ApplicationId, Answer<Labels>),
    /// The status of the PodGroup with this UID has been written.
    Status(Uid, Answer<()>),
}

#[derive(Default)]
pub struct ForeignPods {
    groups: HashMap<ApplicationId, Group>,
    /// Each pod's group, by the pod's UID.
    group_of: HashMap<Uid, ApplicationId>,
    pod_groups: Shelf<PodGroupObject>,
    /// The UIDs of the PodGroups whose statuses may be out of date.
    unwritten: BTreeSet<Uid>,
    /// The groups whose requests may have changed. Those in `active` may have API calls to make.
    unplanned: BTreeSet<ApplicationId>,
    active: BTreeSet<ApplicationId>,
    /// The groups that still wait for something.
    unsettled: BTreeSet<ApplicationId>,
    reviewed_at: Time,
}

impl ForeignPods {
    /// Returns whether the scheduler holds the pod's capacity for a group.
    pub fn handle_pod(&mut self, site: &Site, pod: &Arc<Pod>, gone: bool) -> bool {
        let uid = &pod.meta.uid;
        let id = match self.group_of.get(uid) {
            Some(id) => id.clone(),
            None if gone || !site.settings.scheduler_names.contains(&pod.scheduler) => {
                return false;
            }
            None => {
                let grouping = Grouping::of(&pod.meta);
                let (id, name) = grouping.names(&pod.meta);
                let id: ApplicationId = id.into();
                self.groups
                    .entry(id.clone())
                    .or_insert_with(|| Group::new(site.now, id.clone(), name, grouping, pod));
                self.group_of.entry(uid.clone()).or_insert(id).clone()
            }
        };
        self.note_change(&id);
        if gone {
            self.group_of.remove(uid);
        }
        if self.groups.get_mut(&id).is_some_and(|group| group.observe(site.now, pod, gone)) {
            self.unplanned.insert(id);
        }
        true
    }

    pub fn handle_pod_group(&mut self, change: Change<Object>) {
        let meta = match change {
            Change::Gone(uid) => self.pod_groups.remove(&uid).map(|gone| gone.meta),
            Change::Put(object) => {
                let Object { metadata: meta, spec, status, .. } = *object;
                let spec = PodGroup::deserialize(&spec).map_err(|error| error.to_string());
                let known = self.pod_groups.remove(&meta.uid);
                let is_new = known.as_ref().is_none_or(|known| known.spec != spec);
                let mut throttle = known.map(|known| known.throttle).unwrap_or_default();
                throttle.echo();
                self.pod_groups
                    .put(&meta, PodGroupObject { meta: meta.clone(), spec, status, throttle });
                self.unwritten.insert(meta.uid.clone());
                is_new.then_some(meta)
            }
        };
        self.unplanned.extend(meta.as_ref().map(id_of));
    }

    /// Has the status of the group's PodGroup looked at, if it has one.
    fn note_change(&mut self, id: &ApplicationId) {
        if let Some(Group { grouping: Grouping::PodGroup(name), namespace, .. }) =
            self.groups.get(id)
        {
            self.unwritten
                .extend(self.pod_groups.named(namespace, name).map(|own| own.meta.uid.clone()));
        }
    }

    /// One that has no pods yet is left to Volcano's scheduler, unless this server stands in for that.
    fn write_statuses(&mut self, site: &Site) {
        let stands_in = site.settings.scheduler_names.iter().any(|name| name == "volcano");
        self.unwritten.retain(|uid| {
            let Some(object) = self.pod_groups.get_mut(uid) else { return false };
            if !object.throttle.is_free(site.now) {
                return true;
            }
            let group = self.groups.get(&id_of(&object.meta));
            let is_unadmitted =
                matches!(object.status["phase"].as_str(), None | Some("" | "Pending"));
            let is_due = group.is_some() || (stands_in && is_unadmitted);
            let pods = group.into_iter().flat_map(Group::pods).map(|pod| &**pod);
            let wait = group.and_then(|group| group.shown.as_ref());
            if let Some(status) = object.next_status(site.now, pods, wait).filter(|_| is_due) {
                object.throttle.begin();
                let (call, uid) = (object.write(site.slow.api.clone(), status), uid.clone());
                site.slow
                    .spawn(async move { Input::ForForeignPods(Reply::Status(uid, call.await)) });
            }
            false
        });
    }

    /// Plans the waiting groups again, since the new queues may accept one that was refused.
    pub fn handle_queues(&mut self) {
        self.unplanned.extend(self.unsettled.iter().cloned());
    }

    pub fn needs(&self) -> impl Iterator<Item = &Needs> {
        self.groups.values().flat_map(Group::needs)
    }

    /// A node that was deleted may register again, with its pods still running.
    pub fn handle_readiness(&mut self, site: &Site, node: &str) {
        for (id, group) in self.groups.iter_mut().filter(|_| site.nodes.is_ready(node)) {
            self.unplanned.extend(group.find_again(node).then(|| id.clone()));
        }
    }

    pub fn reshape(&mut self, stale: &Stale) {
        let hit =
            self.groups.iter().filter(|(_, group)| group.needs().any(|needs| stale.affects(needs)));
        self.unplanned.extend(hit.map(|(id, _)| id.clone()));
    }

    pub fn handle_reply(&mut self, site: &Site, reply: Reply) {
        match reply {
            Reply::Pod(uid, purpose, answer) => {
                let Some(id) = self.group_of.get(&uid) else { return };
                if self
                    .groups
                    .get_mut(id)
                    .is_some_and(|group| group.handle_answer(site, &uid, purpose, answer))
                {
                    self.unplanned.insert(id.clone());
                }
            }
            Reply::Status(uid, answer) => {
                self.pod_groups
                    .get_mut(&uid)
                    .into_iter()
                    .for_each(|own| own.throttle.end(site.now, &answer));
                self.unwritten.insert(uid);
            }
            Reply::Owner(id, answer) => {
                let Some(group) = self.groups.get_mut(&id) else { return };
                group.lookup.echo();
                group.lookup.end(site.now, &answer);
                group.owner = match answer {
                    Ok(annotations) => Some(annotations),
                    Err(failure) => (failure.code == Failure::NOT_FOUND).then(Labels::new),
                };
                self.unplanned.insert(id);
            }
        }
    }

    pub fn obey(&mut self, now: Time, decision: Decision) {
        let (Decision::Allocate(id, _) | Decision::Release(id, ..) | Decision::TimedOut(id, _)) =
            &decision
        else {
            return;
        };
        self.active.insert(id.clone());
        let id = id.clone();
        if self.groups.get_mut(&id).is_some_and(|group| group.obey(now, decision)) {
            self.unplanned.insert(id);
        }
    }

    /// Tells the scheduler what each group has and wants.
    pub fn plan(
        &mut self,
        site: &mut Site,
        classes: &BTreeMap<String, PriorityClass>,
        scheduler: &mut Scheduler,
    ) {
        for id in std::mem::take(&mut self.unplanned) {
            let Some(group) = self.groups.get_mut(&id) else { continue };
            let terms = terms(site, group, &self.pod_groups, classes);
            group.plan(site, terms, scheduler);
            if group.is_empty() {
                scheduler.handle_updates(site.now, [Update::Remove(id.clone())]);
                self.groups.remove(&id);
            } else {
                self.active.insert(id);
            }
        }
    }

    /// Makes the calls that have become possible. Returns whether there is more to plan.
    pub fn act(&mut self, site: &Site, scheduler: &Scheduler) -> bool {
        let rounds = 1 + (self.unsettled.len() / REVIEWS_MAX) as u32;
        let review = site.now - self.reviewed_at >= REVIEW_EVERY * rounds;
        if review {
            self.reviewed_at = site.now;
            self.active.append(&mut self.unsettled);
        }
        for id in std::mem::take(&mut self.active) {
            let Some(group) = self.groups.get_mut(&id) else { continue };
            if group.act(site, scheduler) | (review && group.review(site, scheduler)) {
                self.unplanned.insert(id.clone());
            }
            self.unsettled.extend((!group.is_settled()).then(|| id.clone()));
            self.note_change(&id);
        }
        self.write_statuses(site);
        !self.unplanned.is_empty()
    }
}

fn id_of(pod_group: &Meta) -> ApplicationId {
    Grouping::PodGroup(pod_group.name.clone()).names(pod_group).0.into()
}

/// What the group asks for, or why that is not known.
fn terms(
    site: &Site,
    group: &mut Group,
    pod_groups: &Shelf<PodGroupObject>,
    classes: &BTreeMap<String, PriorityClass>,
) -> Result<Terms, Waiting> {
    let lacks = |cause: String| Waiting::new(site.now, "group", &cause);
    // One pod gives the group's terms. Live pods come first, since an ended one may be from an earlier run.
    let rank = |pod: &&Arc<Pod>| {
        (pod.is_over(), !labels::has_task_groups(pod), pod.meta.creation_timestamp)
    };
    let speaker = group.pods().min_by_key(rank).cloned();
    let Some(pod) = speaker else { return Ok(Terms::default()) };
    let namespace = &pod.meta.namespace;
    let pod_group = match &group.grouping {
        Grouping::PodGroup(name) => match pod_groups.named(namespace, name) {
            Some(PodGroupObject { spec, .. }) => Some(
                spec.as_ref()
                    .map_err(|why| lacks(format!("its PodGroup cannot be read: {why}")))?,
            ),
            None => return Err(lacks(format!("its PodGroup {name} does not exist"))),
        },
        Grouping::Owner(owner)
            if group.owner.is_none()
                && let Some(kind) = labels::owner_kind(owner) =>
        {
            if group.lookup.is_free(site.now) {
                group.lookup.begin();
                let (api, path, id) = (
                    site.background.api.clone(),
                    kind.path(namespace, &owner.name),
                    group.id.clone(),
                );
                site.background.spawn(async move {
                    let owner = api.get::<Object>(&path).await;
                    Input::ForForeignPods(Reply::Owner(
                        id,
                        owner.map(|owner| owner.metadata.annotations),
                    ))
                });
            }
            return Err(lacks(format!("its owner {} has not been read yet", owner.name)));
        }
        _ => None,
    };
    labels::terms(&pod, group.owner.as_ref().unwrap_or(&Labels::new()), pod_group, classes)
        .map_err(lacks)
}
