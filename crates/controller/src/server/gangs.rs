//! Serves the agents of the jobs that have them, and opens the listeners for those agents and for routers.

use std::io;
use std::time::Duration;

use remuster_core::model::id::Uid;
use remuster_core::model::node::Order;
use remuster_protocol::Message;
use remuster_protocol::transport::{job_socket, listen_locally};
use remuster_store::{Inbox, Principal};
use tokio::task::AbortHandle;

use super::api::Command;
use super::routers::Routers;
use super::{Backend, Engine};
use crate::agents::AgentLinks;
use crate::questions::{Asker, Question, answer_of_idle};
use crate::{Listeners, service};

/// An event from an agent or a router, with its job's UID.
pub(super) type AgentEvent = (Uid, service::Event);

/// While this exists, the job's agents or routers can connect.
pub(super) struct Hosted {
    pub agent_links: AgentLinks,
    pub routers: Routers,
    relay: AbortHandle,
}

impl Drop for Hosted {
    fn drop(&mut self) {
        self.relay.abort();
    }
}

impl<B: Backend> Engine<B> {
    /// Opens the job's listeners, if it has agents or routers. They keep retrying, so a later call may do it.
    pub(super) fn host(&mut self, uid: &Uid) {
        let Some(entry) = self.index.get_mut(uid) else { return };
        let has_callers = entry.job.gang().is_some() || entry.job.routes().is_some();
        if entry.hosted.is_some() || !has_callers || !entry.job.has_pods() {
            return;
        }
        let listener = self.backend.cluster().map(|cluster| cluster.listener(uid));
        let open = || {
            let shared_port =
                listener.transpose()?.map(|(shared_port, tls)| (shared_port, uid.to_string(), tls));
            let local = vec![listen_locally(&job_socket(uid))?];
            service::serve(Listeners { local, shared_port, remote: None })
        };
        match open() {
            Ok(mut events) => {
                let (uid, to_engine) = (uid.to_owned(), self.from_agents.clone());
                let relay = tokio::spawn(async move {
                    while let Some(event) = events.recv().await
                        && to_engine.send((uid.clone(), event)).await.is_ok()
                    {}
                });
                let (agent_links, routers) = Default::default();
                entry.hosted = Some(Hosted { agent_links, routers, relay: relay.abort_handle() });
            }
            // The socket of the job's previous run is still closing.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => (self.mode.log)(&format!(
                "{}: cannot listen for its agents: {error}",
                entry.job.manifest().name
            )),
        }
    }

    pub(super) fn handle_agent(&mut self, uid: &Uid, event: service::Event) {
        let event = match event {
            service::Event::Router(status, link) => return self.handle_router(uid, status, link),
            service::Event::Inject(injection, reply) if self.services.contains(uid) => {
                return drop(reply.send(self.inject_in_service(uid, &injection)));
            }
            event => event,
        };
        self.feed(uid, |entry, cx| {
            let Some(hosted) = &mut entry.hosted else { return };
            if let service::Event::Status { status, orders, .. } = &event {
                match entry.job.node_of_launcher(&status.profile.launcher) {
                    // The agent's pod has been given up, though it may still be running.
                    None => {
                        let reason = "this pod is no longer part of the job".into();
                        let order = Message::Order(Order::Dismiss { reason, rejoin: false });
                        return match orders {
                            Some(orders) => drop(orders.try_send(Ok(order.into()))),
                            None => hosted.agent_links.links.send(&status.profile.id(), order),
                        };
                    }
                    // An agent may not report for another node. One that has merely connected early tries
                    // again.
                    Some(node) if node != status.profile.name => return,
                    Some(_) => {}
                }
            }
            entry.job.handle_gang(cx, |gang, cx| {
                hosted.agent_links.handle(gang, cx, event);
                hosted.agent_links.questions.answer(gang, cx.now);
            });
        });
    }

    pub(super) fn ask_gang(&mut self, uid: &Uid, question: Question, asker: Asker) {
        self.feed(uid, |entry, cx| match &mut entry.hosted {
            Some(hosted) if entry.job.gang().is_some() => {
                let questions = &mut hosted.agent_links.questions;
                entry.job.handle_gang(cx, |gang, cx| questions.take(gang, cx, question, asker));
            }
            _ => asker.tell(answer_of_idle(&entry.job.summary(), &question)),
        });
    }

    /// Takes the questions to the jobs of a foreground command, which has no API.
    pub(super) fn read_inboxes(&mut self) {
        let uids: Vec<Uid> = self.index.jobs().map(|entry| entry.job.uid().clone()).collect();
        for uid in uids {
            for (question, address) in Inbox::of(self.recorder.database().home(), &uid).take() {
                let asker = Asker::Inbox(address);
                let Question::Cancel { user } = question else {
                    self.ask_gang(&uid, question, asker);
                    continue;
                };
                match self.command(
                    &uid,
                    Command::Cancel,
                    &Principal { user, groups: Vec::new(), admin: true },
                ) {
                    Ok(_) => self.ask_gang(&uid, Question::Status, asker),
                    Err(refusal) => asker.tell(Err(refusal)),
                }
            }
        }
    }

    pub(super) fn pause_gangs(&mut self, span: Duration) {
        // A gang with pods always has a timer.
        let timed: Vec<Uid> = self.timers.iter().map(|(_, uid)| uid.clone()).collect();
        for uid in timed {
            self.feed(&uid, |entry, cx| {
                entry.job.handle_gang(cx, |gang, _| gang.handle_driver_stall(span))
            });
        }
    }
}
