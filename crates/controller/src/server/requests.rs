//! What users ask of the engine. Each is answered at the end of the turn, when its effect is stored.

use std::collections::BTreeMap;

use remuster_core::Job;
use remuster_core::health::Subject;
use remuster_core::job;
use remuster_core::model::id::Uid;
use remuster_formats::job::{INSTANCES_MAX, REPLICAS_MAX, pod_name_fits};
use remuster_formats::{Problem, queues};
use remuster_store::Principal;

use super::api::{Command, Explanation, NodeState, Queues, Refusal, Scale, Submitted};
use super::handle::{PublicReply, Reply, Request, ServiceSurvey, Survey};
use super::held::Held;
use super::managers::{ManagerAnswer, ManagerReply};
use super::{Backend, Engine, PublicRefusal};
use crate::questions::Asker;

pub(super) enum Answer {
    Submitted(Vec<Uid>, Vec<Problem>, Reply<Submitted>),
    Commanded(Uid, Reply<Option<Explanation>>),
    Explain(Uid, Reply<Option<Explanation>>),
    Survey(Reply<Survey>),
    Manager(Uid, ManagerReply, ManagerAnswer),
    Public(PublicReply, Result<(), PublicRefusal>),
}

impl<B: Backend> Engine<B> {
    pub(super) fn take_requests(&mut self, requests: Vec<Request>) -> Vec<Answer> {
        let (mut answers, mut sets, mut submitters) = (Vec::new(), Vec::new(), Vec::new());
        for request in requests {
            match request {
                Request::Submit(mut jobs, who, reply) => {
                    self.apply_classes(&mut jobs);
                    submitters.push((std::mem::take(&mut jobs.warnings), reply));
                    sets.push((jobs, who));
                }
                Request::Command(uid, command, who, reply) => {
                    match self.command(&uid, command, &who) {
                        Ok(true) => answers.push(Answer::Commanded(uid, reply)),
                        Ok(false) => drop(reply.send(Ok(None))),
                        Err(refusal) => drop(reply.send(Err(refusal))),
                    }
                }
                Request::Explain(uid, reply) => answers.push(Answer::Explain(uid, reply)),
                Request::Question(uid, _, reply) if self.index.get(&uid).is_err() => {
                    drop(reply.send(Ok(None)))
                }
                Request::Question(uid, question, reply) => {
                    self.ask_gang(&uid, question, Asker::Server(reply))
                }
                Request::MayAdminister(uid, who, reply) => drop(
                    reply.send(Ok(self.scheduler.may_administer(&who.user, &who.groups, &uid))),
                ),
                Request::Configure(queues) => self.configure(queues),
                Request::Quarantine(node, device, reason, reply) => {
                    drop(reply.send(self.quarantine(Subject { node, device }, reason)))
                }
                Request::ReloadInventory(earlier, listed, reply) => {
                    self.reload_inventory(&earlier, &listed, reply)
                }
                Request::Manager(call, reply) => answers.push(Answer::Manager(
                    call.job.clone(),
                    reply,
                    self.handle_manager(call),
                )),
                Request::Public(claims, peer, reply) => {
                    answers.push(Answer::Public(reply, self.take_public(claims, peer)))
                }
                Request::Survey(reply) => answers.push(Answer::Survey(reply)),
                Request::Ping(reply) => {
                    drop(reply.send(Ok(self.recorder.error().map(str::to_owned))))
                }
            }
        }
        for (verdict, (warnings, reply)) in self.submit(sets).into_iter().zip(submitters) {
            match verdict {
                Ok(uids) => answers.push(Answer::Submitted(uids, warnings, reply)),
                Err(refusal) => drop(reply.send(Err(refusal))),
            }
        }
        answers
    }

    pub(super) fn configure(&mut self, queues: Result<Box<queues::Queues>, Vec<Problem>>) {
        match queues {
            Ok(queues) => {
                self.scheduler.handle_config(self.clock.now(), queues.config);
                (self.classes, self.queue_problems) = (queues.priority_classes, Vec::new());
            }
            Err(problems) => self.queue_problems = problems,
        }
    }

    fn quarantine(&mut self, subject: Subject, reason: Option<String>) -> Result<(), Refusal> {
        let (now, unknown) = (self.clock.now(), Refusal::unknown_subject(&subject));
        match reason {
            _ if self.backend.node(&subject.node).is_none() => return Err(unknown),
            Some(reason) => self.ledger.quarantine(now, subject, &reason),
            None if self.ledger.release_all(now, &subject.node, subject.device.as_deref()) => {}
            None => return Err(unknown),
        }
        Ok(())
    }

    pub(super) fn answer(&mut self, answer: Answer) {
        match answer {
            Answer::Submitted(uids, warnings, reply) => {
                let jobs = uids.iter().filter_map(|uid| self.explain(uid)).collect();
                drop(reply.send(Ok(Submitted { jobs, warnings })))
            }
            Answer::Commanded(uid, reply) => self.confirm_later(uid, reply),
            Answer::Explain(uid, reply) => drop(reply.send(Ok(self.explain(&uid)))),
            Answer::Manager(uid, reply, answer) => {
                self.after_record(&uid, Held::Answer(reply, answer))
            }
            Answer::Public(reply, result) => drop(reply.send(result)),
            Answer::Survey(reply) => drop(reply.send(Ok(self.survey()))),
        }
    }

    /// Carries out a user's command. Returns whether the engine has the job.
    pub(super) fn command(
        &mut self,
        uid: &Uid,
        command: Command,
        who: &Principal,
    ) -> Result<bool, Refusal> {
        let suspended = self.index.get(uid).is_ok_and(|entry| !entry.admitted);
        if suspended {
            // The job's queue says who may resume it. If it stays suspended, it leaves the scheduler again at
            // once.
            self.admit_again(uid);
        }
        let allowed = who.admin || self.scheduler.may_administer(&who.user, &who.groups, uid);
        let queued = match command {
            Command::Resume if suspended => self.requeue(uid),
            _ => Ok(()),
        };
        let is_cluster = self.backend.cluster().is_some();
        let done = self.feed(uid, |entry, cx| {
            let (job, name) = (&entry.job, &entry.job.manifest().name);
            let owner = &job.submission().user;
            if !allowed && *owner != who.user {
                return Err(Refusal::not_owner(name, owner));
            }
            queued?;
            let command = match command {
                Command::Cancel => job::Command::Cancel,
                Command::Suspend => job::Command::Suspend,
                Command::Resume => job::Command::Resume,
                Command::Scale(scale) => scaling(job, scale, is_cluster)?,
            };
            entry.job.handle_command(cx, &command, &who.user).map_err(Refusal::from)
        });
        done.transpose().map(|done| done.is_some())
    }

    pub(super) fn explain(&self, uid: &Uid) -> Option<Explanation> {
        let job = &self.index.get(uid).ok()?.job;
        let word = |reason: remuster_scheduler::Reason| Some(reason.code().into());
        let idle = Explanation::of(&job.summary());
        let waiting = |reason: Option<String>, cause, remedy| Explanation {
            waiting: true,
            reason,
            cause,
            remedy: Some(remedy),
            ..idle.clone()
        };
        Some(match (self.scheduler.explain(self.clock.now(), uid), job.holdup()) {
            (Some(wait), None) if job.has_pods() && job.is_whole() => {
                let wanted: u32 = job.demands().iter().map(|demand| demand.pods_max).sum();
                let held = job.placements().len();
                let cause = format!(
                    "it has capacity for {held} of its {wanted} pods; for one more, {}",
                    wait.cause
                );
                Explanation {
                    reason: Some("partly-placed".into()),
                    free_capacity: word(wait.reason),
                    cause,
                    ..idle
                }
            }
            (Some(_), Some(holdup)) if job.is_whole() => {
                waiting(Some(holdup.reason.into()), holdup.cause, holdup.remedy)
            }
            (Some(wait), _) => Explanation {
                never: wait.never,
                ..waiting(word(wait.reason), wait.cause, wait.remedy)
            },
            (None, Some(holdup)) => {
                waiting(Some(holdup.reason.into()), holdup.cause, holdup.remedy)
            }
            (None, None) => idle,
        })
    }

    fn survey(&self) -> Survey {
        let views = self.scheduler.nodes();
        let mut nodes = NodeState::all(&self.ledger, self.clock.now());
        for node in nodes.iter_mut().filter(|node| node.device.is_none()) {
            if let Ok(found) = views.binary_search_by(|view| view.name.cmp(&node.name)) {
                (node.capacity, node.used) =
                    (Some(views[found].capacity.clone()), Some(views[found].used.clone()));
            }
        }
        let mut phases = BTreeMap::new();
        self.index
            .jobs()
            .for_each(|entry| *phases.entry(entry.job.phase().to_string()).or_default() += 1);
        let jobs = self.services.iter().filter_map(|uid| Some(&self.index.get(uid).ok()?.job));
        let services = jobs.filter_map(|job| {
            let (namespace, name) = (job.manifest().namespace.clone(), job.manifest().name.clone());
            Some(ServiceSurvey {
                namespace,
                name,
                summary: job.service_summary()?,
                traffic: job.traffic(),
            })
        });
        Survey {
            services: services.collect(),
            queues: Queues {
                queues: self.scheduler.queues(),
                problems: self.queue_problems.clone(),
            },
            nodes,
            phases,
            counts: self.counts.clone(),
            store_error: self.recorder.error().map(str::to_owned),
        }
    }
}

impl From<job::Refusal> for Refusal {
    fn from(refusal: job::Refusal) -> Refusal {
        Refusal::new(Refusal::CONFLICT, refusal.cause, refusal.hint)
    }
}

fn scaling(job: &Job, scale: Scale, is_cluster: bool) -> Result<job::Command, Refusal> {
    let bad = |cause: String, hint: String| Err(Refusal::new(Refusal::BAD_INPUT, cause, hint));
    let (manifest, Scale { task, replicas, min_available }) = (job.manifest(), scale);
    let (name, names): (_, Vec<&str>) =
        (&manifest.name, manifest.tasks.iter().map(|task| &*task.name).collect());
    let is_service = manifest.service.is_some();
    let choices = || format!("name one of {}", names.join(", "));
    let position = match &task {
        _ if replicas.is_none() && min_available.is_none() => {
            return bad(
                "there is nothing to change".into(),
                "give the replicas, or minAvailable".into(),
            );
        }
        None if names.len() == 1 + usize::from(is_service) || replicas.is_none() => 0,
        None => return bad(format!("{name} has {} tasks", names.len()), choices()),
        Some(task) => match names.iter().position(|name| name == task) {
            Some(position) => position,
            None => return bad(format!("{name} has no task `{task}`"), choices()),
        },
    };
    let wanted: u32 = job.demands().iter().map(|demand| demand.pods_max).sum();
    let others = wanted - manifest.tasks[position].replicas;
    if let Some(replicas) = replicas.filter(|&count| is_cluster && count <= REPLICAS_MAX - others) {
        let mut scaled = manifest.clone();
        scaled.tasks[position].replicas = replicas;
        if let Some((cause, hint)) = remuster_formats::job::size::excess(&scaled, 0) {
            return bad(cause, hint);
        }
    }
    match replicas {
        Some(replicas) if is_service && replicas > INSTANCES_MAX => {
            bad(format!("a stage has at most {INSTANCES_MAX} instances"), "ask for fewer".into())
        }
        Some(replicas) if replicas > REPLICAS_MAX - others => bad(
            format!("a job has at most {REPLICAS_MAX} pods"),
            format!("ask for at most {}", REPLICAS_MAX - others),
        ),
        Some(replicas) if !pod_name_fits(name, names[position], replicas) => bad(
            format!("with {replicas} replicas, the names of its pods would be too long"),
            "ask for fewer".into(),
        ),
        _ => Ok(job::Command::Scale {
            task: position,
            replicas,
            min_available: min_available.filter(|&min| min > 0),
        }),
    }
}
