//! A batch's tasks at work.

use remuster_core::model::batch::{Failure, TEMPORARY_EXIT, TRIES_MAX, Verdict};
use remuster_core::model::node::End;
use remuster_core::model::record::{Phase, Summary};

use super::environment::Environment;
use super::launchers::Launchers;

#[derive(Clone, Default)]
struct Task {
    /// How often it has yet to fail with a temporary error before it succeeds.
    failures_left: u32,
    /// Whether the task fails every time, with an error that is not temporary.
    is_broken: bool,
    /// The number of the first task of its level.
    level_start: usize,
    has_succeeded: bool,
    /// Whether the controller has told a node that it has recorded the task's success.
    is_acknowledged: bool,
}

pub struct Tasks(Vec<Task>);

impl Tasks {
    pub fn new(env: &mut Environment, levels: &[u32]) -> Tasks {
        let mut tasks = Vec::new();
        for &count in levels {
            let level_start = tasks.len();
            tasks.extend((0..count).map(|_| Task {
                failures_left: if env.one_in(10) { env.rng.u32(1..TRIES_MAX) } else { 0 },
                is_broken: env.one_in(200),
                level_start,
                ..Task::default()
            }));
        }
        Tasks(tasks)
    }

    pub fn tick(&mut self, env: &mut Environment, launchers: &mut Launchers) -> Result<(), String> {
        let mut running = Vec::new();
        let agents = launchers.all.values_mut().map(|launcher| &mut launcher.agent);
        for agent in agents.filter(|agent| agent.exited.is_none() && !agent.paused) {
            for number in agent.slots.acknowledged.drain(..) {
                self.0[number as usize].is_acknowledged = true;
            }
            if env.one_in(3) {
                agent.end_task(|number| self.0[number as usize].end(number));
            }
            while let Some(ticket) = agent.start_task() {
                let (number, task) = (ticket.task, &self.0[ticket.task as usize]);
                require!(!task.is_acknowledged, "task {number} runs again after its success");
                require!(ticket.tries < TRIES_MAX, "task {number} has too many tries");
                let earlier = &self.0[..task.level_start];
                require!(earlier.iter().all(|task| task.has_succeeded), "task {number} is early");
            }
            running.extend(agent.slots.running.iter().map(|ticket| ticket.task));
        }
        running.sort_unstable();
        require!(running.is_sorted_by(|a, b| a < b), "a task runs twice at once: {running:?}");
        Ok(())
    }

    pub fn check_outcome(&self, summary: &Summary) -> Result<(), String> {
        let counts = summary.tasks.ok_or("a batch has no counts")?;
        let succeeded = self.0.iter().filter(|task| task.has_succeeded).count() as u32;
        require!(counts.succeeded <= succeeded, "{counts:?}, but {succeeded} have succeeded");
        require!(
            summary.phase != Phase::Completed || counts.succeeded == self.0.len() as u32,
            "the batch completed with {counts:?}"
        );
        // A task is also given up after it has been on eight nodes that failed.
        let broken = self.0.iter().filter(|task| task.is_broken).count() as u32;
        require!(
            counts.failed <= broken || summary.incident_count >= 8,
            "a sound task has failed: {:?}",
            summary.reason
        );
        Ok(())
    }
}

impl Task {
    fn end(&mut self, number: u32) -> Verdict {
        if !self.is_broken && self.failures_left == 0 {
            self.has_succeeded = true;
            return Verdict::Succeeded;
        }
        self.failures_left = self.failures_left.saturating_sub(1);
        Verdict::Failed(Box::new(Failure {
            number,
            end: End::Code(if self.is_broken { 1 } else { TEMPORARY_EXIT }),
            temporary: !self.is_broken,
            evidence: String::new(),
            detail: String::new(),
        }))
    }
}
