//! Makes the calls that bring a job's pods closer to its orders. It goes by what is, and not by what
//! it has done, so a pass after a crash or a lost answer is like any other.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use remuster_controller::server::cluster::News;
use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::pod::{Cause, HURRY, PodId, PodPhase, Removal};
use remuster_core::model::time::Span;
use remuster_scheduler::Scheduler;
use serde_json::{Value, json};

use super::{Order, Pods, Purpose, Subject, observe};
use crate::api::{Kind, is_over_quota};
use crate::jobs::Reply;
use crate::needs::Needs;
use crate::objects::{condition, timestamp};
use crate::outbox::{Call, Input, Outbox, Tone};
use crate::pod_builder::{FINGERPRINT, KUBE_SCHEDULER, PodBuilder, SERIAL, SERVING};
use crate::site::Site;
use crate::world::Pod;

/// A pod gets this long to start, which is enough to pull an image of some tens of gigabytes.
const START_TIMEOUT: Duration = Duration::from_secs(900);
/// How long an agent whose job is over gets to exit, and its kubelet to report that.
const AWAIT_TIMEOUT: Duration = Duration::from_secs(15);
/// A live kubelet has ended a pod within this time after its grace period.
const KUBELET_TIMEOUT: Duration = Duration::from_secs(5);

/// Within this time, the pods that held a quota have gone if they were leaving or only showed a wait.
const QUOTA_PATIENCE: Duration = Duration::from_secs(8);
const QUOTA_PAUSE: Duration = Duration::from_secs(120);

pub struct Pass<'a> {
    pub site: &'a mut Site,
    pub scheduler: &'a Scheduler,
    pub pod_builder: &'a Arc<PodBuilder>,
    pub needs: &'a mut Vec<Needs>,
    /// The number of the job's last durable status write.
    pub durable: u64,
    /// All of the job's status writes are durable.
    pub is_recorded: bool,
    /// When another pass is needed, even if nothing happens.
    pub due: Option<Time>,
}

impl Pass<'_> {
    /// Whether `time` has come. If not, there will be a pass when it has.
    fn has_come(&mut self, time: Time) -> bool {
        if time > self.site.now {
            self.due = Some(self.due.map_or(time, |due| due.min(time)));
        }
        time <= self.site.now
    }

    fn is_lost(&mut self, node: &str) -> bool {
        !self.site.nodes.is_ready(node) && self.has_come(self.site.nodes.trusted_from())
    }

    fn name(&self, replica_id: ReplicaId) -> String {
        self.pod_builder.manifest.pod_name(replica_id)
    }

    fn holder(&self, replica_id: ReplicaId) -> Option<Arc<Pod>> {
        self.site
            .world
            .pods
            .named(&self.pod_builder.meta.namespace, &self.name(replica_id))
            .cloned()
    }

    /// Whether the pod was made for this job as it now is, and waits to be bound.
    fn is_blank(&self, pod: &Pod) -> bool {
        let notes = &pod.meta.annotations;
        pod.meta.job() == Some(&self.pod_builder.meta.uid)
            && !(pod.is_bound()
                || pod.is_leaving()
                || pod.has_ended()
                || notes.contains_key(SERIAL))
            && notes.get(FINGERPRINT) == Some(&self.pod_builder.fingerprint())
    }

    fn create(&self, outbox: &Outbox, pod: Value) -> Call {
        let (api, path) = (outbox.api.clone(), Kind::POD.all_in(&self.pod_builder.meta.namespace));
        Box::pin(async move { api.post(&path, &pod).await.map(drop) })
    }
}

impl Pods {
    /// Makes one pass over `own`, which are all the pods that the job owns. Returns when to make the next.
    pub fn reconcile(&mut self, mut pass: Pass<'_>, own: &[Arc<Pod>]) -> Option<Time> {
        let mut orders = std::mem::take(&mut self.orders);
        let mut live: Vec<&mut Order> =
            orders.values_mut().filter(|o| !o.status.phase.is_over()).collect();
        live.sort_by_key(|order| !self.is_essential(order));
        self.make_companions(&mut pass, live.iter().any(|order| order.pod.is_none()));

        // No pod of a gang is bound before all exist, so a quota cannot start only some.
        let (mut gang_exists, mut blanks) = (true, Vec::new());
        for order in live {
            self.watch_start(&mut pass, order);
            let pod = order.pod.as_ref().and_then(|uid| pass.site.world.pods.get(uid)).cloned();
            if order.removal.is_some() || pod.as_ref().is_some_and(|pod| pod.is_leaving()) {
                self.remove_pod(&mut pass, order, pod);
            } else if let Some(pod) = pod.as_ref().filter(|pod| pod.is_bound()) {
                self.show_serving(&pass, order, pod);
            } else if pod.is_none_or(|pod| pod.scheduler != KUBE_SCHEDULER) {
                let is_essential = self.is_essential(order);
                match (is_essential || gang_exists)
                    .then(|| self.provide(&mut pass, order))
                    .flatten()
                {
                    Some(blank) => blanks.push((order, blank)),
                    None => gang_exists &= !is_essential,
                }
            }
        }
        if gang_exists {
            self.bind_all(&mut pass, blanks);
        }
        self.orders = orders;
        self.watch_quota(&mut pass);
        self.show_waiting(&mut pass, own);

        let now = pass.site.now;
        let mut due = self.companions_turn.free_at(now);
        for throttles in [&mut self.throttles, &mut self.status_turns] {
            throttles.retain(|_, throttle| !throttle.is_spent(now));
            due = throttles.values().filter_map(|throttle| throttle.free_at(now)).chain(due).min();
        }
        due.into_iter().chain(pass.due).min()
    }

    fn is_essential(&self, order: &Order) -> bool {
        self.essential
            .get(order.given.replica_id.task as usize)
            .is_some_and(|&count| order.given.replica_id.index < count)
    }

    /// Makes `call`, unless an earlier call about that pod is still pending or backing off.
    fn call(
        &mut self,
        pass: &Pass<'_>,
        name: &str,
        purpose: Purpose,
        call: impl FnOnce() -> Option<Call>,
    ) {
        let throttles = if purpose == Purpose::ShowStatus {
            &mut self.status_turns
        } else {
            &mut self.throttles
        };
        let Some(call) = throttles
            .get(name)
            .is_none_or(|throttle| throttle.is_free(pass.site.now))
            .then(call)
            .flatten()
        else {
            return;
        };
        throttles.entry(name.to_owned()).or_default().begin();
        let (uid, subject) =
            (pass.pod_builder.meta.uid.clone(), Subject { name: name.to_owned(), purpose });
        pass.site.outbox.spawn(async move { Input::ForJob(uid, Reply::Pod(subject, call.await)) });
    }

    fn delete(&mut self, pass: &Pass<'_>, pod: &Pod, grace_s: Option<u32>) {
        let saves = !self.deleted
            && grace_s != Some(0)
            && pod.meta.job() == Some(&pass.pod_builder.meta.uid);
        self.call(pass, &pod.meta.name, Purpose::Delete, || {
            let saved = saves.then(|| pass.site.logs.save(pod, &pass.pod_builder.secrets()));
            let delete = pass.site.outbox.delete((Kind::POD, &pod.meta), grace_s);
            Some(Box::pin(async move {
                if let Some(saved) = saved {
                    saved.await;
                }
                delete.await
            }))
        });
    }

    /// Writes the job's companion objects. A server that has just started does so only once they are needed.
    fn make_companions(&mut self, pass: &mut Pass<'_>, needed: bool) {
        let fingerprint = pass.pod_builder.fingerprint();
        let is_outdated = self.companions.as_ref().map(|made| *made != fingerprint);
        let scaled = self
            .fingerprint
            .replace(fingerprint.clone())
            .is_some_and(|before| before != fingerprint);
        let wanted = is_outdated.unwrap_or(needed || scaled || self.companions_problem.is_some());
        if wanted && self.companions_turn.is_free(pass.site.now) {
            self.companions_turn.begin();
            let (api, pod_builder) = (pass.site.outbox.api.clone(), pass.pod_builder.clone());
            pass.site.outbox.spawn(async move {
                let answer = pod_builder.create_companions(&api).await;
                Input::ForJob(pod_builder.meta.uid.clone(), Reply::Companions(fingerprint, answer))
            });
        }
    }

    /// Has the job give its capacity back if a quota refuses its pods. The scheduler foresees most refusals, but
    /// not those for other objects than pods, or for defaults that are added later.
    fn watch_quota(&mut self, pass: &mut Pass<'_>) {
        let (now, job) = (pass.site.now, pass.pod_builder.meta.uid.clone());
        if self.refusal.take_if(|(_, until)| pass.has_come(*until)).is_some() {
            pass.site.news.push(News::Reshaped(job.clone()));
        }
        let wanted =
            self.orders.iter().filter(|(_, order)| order.removal.is_none() && order.pod.is_none());
        let refused: Vec<_> = wanted
            .filter_map(|(&serial, order)| {
                Some((serial, order.status.waiting.as_ref().filter(|why| is_over_quota(why))?))
            })
            .collect();
        let Some(&(_, why)) = refused.first() else { return self.refused_since = None };
        pass.site.world.quotas.note_refusal(now, &pass.pod_builder.meta.namespace);
        if pass.has_come(*self.refused_since.get_or_insert(now) + QUOTA_PATIENCE) {
            (self.refusal, self.refused_since) = (Some((why.clone(), now + QUOTA_PAUSE)), None);
            pass.has_come(now + QUOTA_PAUSE);
            pass.site.news.push(News::Reshaped(job.clone()));
            let pods = refused.iter().map(|&(serial, _)| PodId { job: job.clone(), serial });
            pass.site.news.extend(pods.map(News::OverQuota));
        }
    }

    /// Opens or closes the readiness gate of a service's instance.
    fn show_serving(&mut self, pass: &Pass<'_>, order: &Order, pod: &Pod) {
        let service = pass.pod_builder.manifest.service.as_ref();
        let is_instance =
            service.is_some_and(|service| !service.is_router(order.given.replica_id.task));
        let is_open =
            condition(&pod.state.conditions, SERVING).is_some_and(|own| own.status == "True");
        if is_instance && is_open != self.serving.contains(&order.given.serial) {
            let (status, since) =
                (if is_open { "False" } else { "True" }, timestamp(pass.site.now));
            let gate = json!({"type": SERVING, "status": status, "lastTransitionTime": since});
            self.call(pass, &pod.meta.name, Purpose::ShowStatus, || {
                Some(pass.site.outbox.set_status(pod, json!({"conditions": [gate]})))
            });
        }
    }

    /// Gives up a pod that is not going to start.
    fn watch_start(&mut self, pass: &mut Pass<'_>, order: &mut Order) {
        if order.removal.is_some() || order.status.phase != PodPhase::Pending {
            return;
        }
        let pod = order.pod.as_ref().and_then(|uid| pass.site.world.pods.get(uid)).cloned();
        let timeout = pass.pod_builder.manifest.scheduling.start_timeout.unwrap_or(START_TIMEOUT);
        let (now, why) = (pass.site.now, order.status.waiting.clone());
        let why = why.unwrap_or("its Events may say why".into());
        let Some(pod) = pod.filter(|pod| pod.is_bound()) else {
            if pass.has_come(order.given_at + timeout) {
                order.give_up(
                    now,
                    Cause::Refused,
                    format!("had no node after {}: {why}", Span(timeout)),
                );
            }
            return;
        };
        if std::mem::replace(&mut order.working, observe::is_working(&pod)) || order.working {
            order.given_at = now;
        }
        if pass.is_lost(&pod.node) {
            order.give_up(now, Cause::Lost, format!("had not started when {} was lost", pod.node));
        } else if !order.working
            && pass.has_come(pod.bound_at().unwrap_or(now).max(order.given_at) + timeout)
        {
            order.give_up(
                now,
                Cause::Stuck,
                format!("had not started after {}: {why}", Span(timeout)),
            );
        }
    }

    /// Handles a pod that is to be removed, or that somebody else has deleted.
    fn remove_pod(&mut self, pass: &mut Pass<'_>, order: &mut Order, pod: Option<Arc<Pod>>) {
        let (how, write, since) = order.removal.unwrap_or((Removal::Stop, 0, Time(0)));
        let Some(pod) = pod else {
            // Only a call that is under way could still put the pod on a node.
            if self
                .throttles
                .get(&pass.name(order.given.replica_id))
                .is_none_or(|throttle| !throttle.is_in_flight())
            {
                order.report_gone(pass.site, &pass.pod_builder.meta.uid);
            }
            return;
        };
        let awaited = how == Removal::Await && !self.deleted;
        if how == Removal::Fence {
            pass.site.nodes.doubt(pass.site.now, &pod.node);
        }
        match pod.meta.deletion_timestamp {
            _ if write > pass.durable => {}
            _ if how == Removal::Fence => self.delete(pass, &pod, Some(0)),
            None if awaited && !pass.has_come(since + AWAIT_TIMEOUT) => {}
            None if how == Removal::Hurry => self.delete(pass, &pod, Some(HURRY.as_secs() as u32)),
            None => self.delete(pass, &pod, None),
            // A job fences its agents. Any other pod may still be running until its node is known to be dead.
            Some(_) if !pass.pod_builder.has_agents() && !pass.is_lost(&pod.node) => {}
            Some(deadline) if pass.has_come(deadline + KUBELET_TIMEOUT) => {
                if !pass.pod_builder.has_agents() && !self.throttles.contains_key(&pod.meta.name) {
                    let text = format!(
                        "{} is given up with {}; if that node is only cut off, it still runs",
                        pod.meta.name, pod.node
                    );
                    pass.site.outbox.event(
                        pass.site.now,
                        (pass.pod_builder.meta.kind(), &pass.pod_builder.meta),
                        Tone::Warning,
                        "Unfenced",
                        &text,
                    );
                }
                self.delete(pass, &pod, Some(0));
            }
            Some(_) => {}
        }
    }

    /// Makes sure that the order has a pod, and returns the pod if it is ready to be bound.
    fn provide(&mut self, pass: &mut Pass<'_>, order: &mut Order) -> Option<Arc<Pod>> {
        let (replica_id, pod_builder) = (order.given.replica_id, pass.pod_builder);
        let queue = self.queue.clone();
        let delegated = pass.site.world.unevaluated(&pass.needs[replica_id.task as usize]);
        let (mut problem, mut blank) = (order.problem.clone(), None);
        match pass.holder(replica_id) {
            _ if order.write > pass.durable => {}
            _ if self.companions.is_none() => problem.clone_from(&self.companions_problem),
            Some(pod) if pass.is_blank(&pod) && (delegated.is_none() || order.pod.is_some()) => {
                blank = Some(pod)
            }
            Some(pod) => problem = self.free_name(pass, &pod),
            None => self.call(
                pass,
                &pass.name(replica_id),
                Purpose::Create(Some(order.given.serial)),
                || {
                    let Some(why) = delegated else {
                        return Some(
                            pass.create(&pass.site.outbox, pod_builder.pod(replica_id, &queue)),
                        );
                    };
                    if replica_id.index == 0 && problem.is_none() {
                        let text = format!(
                            "kube-scheduler places {} and its like, as {why}",
                            pass.name(replica_id)
                        );
                        pass.site.outbox.event(
                            pass.site.now,
                            (pod_builder.meta.kind(), &pod_builder.meta),
                            Tone::Normal,
                            "Delegated",
                            &text,
                        );
                    }
                    Some(pass.create(
                        &pass.site.outbox,
                        pod_builder.delegated_pod(&order.given, &queue, &pass.site.nodes),
                    ))
                },
            ),
        }
        order.report_problem(pass.site, &pod_builder.meta.uid, problem);
        blank
    }

    /// Deletes the job's own pod that holds a needed name. If the pod is another's, this returns that problem.
    fn free_name(&mut self, pass: &Pass<'_>, pod: &Pod) -> Option<String> {
        let is_own = pod.meta.job() == Some(&pass.pod_builder.meta.uid);
        if is_own && !pod.is_leaving() {
            self.delete(pass, pod, None);
        }
        let whose = if pod.meta.job().is_some() { "an earlier job's" } else { "somebody else's" };
        (!is_own).then(|| format!("{whose} pod has its name"))
    }

    fn bind_all(&mut self, pass: &mut Pass<'_>, mut blanks: Vec<(&mut Order, Arc<Pod>)>) {
        let mut gang_fits = true;
        for (order, pod) in blanks.iter_mut().filter(|(order, _)| order.pod.is_none()) {
            let known = &mut pass.needs[order.given.replica_id.task as usize];
            let (node, shape) = (&order.given.placement.node, pass.site.world.shape(&pod.needs));
            // The namespace's defaults, or a webhook, may have changed since the job's dry run.
            let has_changed = Needs {
                labels: known.labels.clone(),
                priority: known.priority,
                ..pod.needs.clone()
            } != *known;
            let grew =
                pod.needs.resources.iter().any(|(name, amount)| amount > known.resources.get(name));
            let objection = match pass.site.nodes.objection(node, &shape, pass.scheduler) {
                None if grew || pod.needs.unevaluated.is_some() => {
                    Some("it needs more than its template says".into())
                }
                objection => objection,
            };
            if let Some(objection) = objection {
                if has_changed {
                    known.clone_from(&pod.needs);
                    pass.site.world.learn_terms(&pod.needs);
                    pass.site.news.push(News::Reshaped(pass.pod_builder.meta.uid.clone()));
                }
                order.give_up(
                    pass.site.now,
                    Cause::Refused,
                    format!("was not bound, as {objection}"),
                );
                order.report_gone(pass.site, &pass.pod_builder.meta.uid);
                gang_fits &= !self.is_essential(order);
            }
        }
        for (order, pod) in
            blanks.into_iter().filter(|(order, _)| gang_fits && order.removal.is_none())
        {
            self.call(pass, &pod.meta.name, Purpose::Bind(order.given.serial), || {
                order.pod = Some(pod.meta.uid.clone());
                let identity = pass.pod_builder.identity(&order.given);
                Some(pass.site.bind(&pass.site.outbox, &pod, &order.given.placement.node, identity))
            });
        }
    }

    /// Gives each waiting replica a pod that shows why it waits, and deletes the pods that are not wanted.
    fn show_waiting(&mut self, pass: &mut Pass<'_>, own: &[Arc<Pod>]) {
        let Some(waiting) = self.waiting.clone() else { return };
        let ordered = self.orders.values().map(|order| order.given.replica_id);
        let names: HashSet<String> = ordered
            .chain(waiting.iter().copied())
            .map(|replica_id| pass.name(replica_id))
            .collect();
        let held: HashSet<&Uid> = self.orders.values().flat_map(|order| &order.pod).collect();
        let is_stray = |pod: &&Arc<Pod>| {
            let wanted = held.contains(&pod.meta.uid)
                || (pass.is_blank(pod) && names.contains(&pod.meta.name));
            !(wanted || pod.is_over() || pod.is_leaving())
        };
        for pod in own.iter().filter(is_stray).collect::<Vec<_>>() {
            self.delete(pass, pod, None);
        }
        let Some(why) = self.why.clone() else { return };
        let (site, queue) = (&*pass.site, self.queue.clone());
        for replica_id in waiting {
            match pass.holder(replica_id) {
                Some(pod) if pass.is_blank(&pod) => {
                    self.call(pass, &pod.meta.name, Purpose::ShowStatus, || {
                        site.slow.mark_waiting(site.now, &pod, &why)
                    })
                }
                _ if !why.for_capacity => {}
                // How the pod ended must be recorded before it is deleted.
                Some(pod) if pod.has_ended() && pass.is_recorded => {
                    drop(self.free_name(pass, &pod))
                }
                Some(_) => {}
                None => self.call(pass, &pass.name(replica_id), Purpose::Create(None), || {
                    Some(pass.create(&site.slow, pass.pod_builder.pod(replica_id, &queue)))
                }),
            }
        }
    }
}
