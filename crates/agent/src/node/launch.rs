//! Begins a generation on this node: parked ranks join it, and those that are missing are started.

use std::io;
use std::time::Duration;

use remuster_core::model::node::Launch;

use super::parking::Directions;
use super::{Activity, Node};
use crate::attempt::{Attempt, Facilities};
use crate::clock::Now;
use crate::compile_cache::CompileCache;
use crate::rank::Rank;
use crate::warm::{Assignment, Remark};

/// How long a launch waits for the fork server. One that is still importing beats a cold start, unless it is
/// stuck.
const WARM_TIMEOUT: Duration = Duration::from_secs(50);

pub(super) struct Pending {
    pub launch: Launch,
    pub preparing: bool,
}

impl Node {
    pub(super) fn advance_launch(&mut self, now: Now) -> io::Result<()> {
        if let Some(pending) = self.pending.take().filter(|_| self.farewell.is_none()) {
            // A node that has had a termination notice starts ranks only to save a snapshot, but takes part for
            // as long as it has any.
            let ready = match self.activity {
                Activity::Idle => {
                    self.interrupt.is_none() || pending.launch.briefing.snapshots.only_saves
                }
                Activity::Halting(_) | Activity::Launching { .. } if self.directions.preparing => {
                    self.abandon_standbys(now)
                }
                Activity::Running => self.nesting.has_returned,
                Activity::Halted => !self.end_incompatible_ranks(&pending.launch, now),
                _ => false,
            };
            if ready { self.begin(pending, now)? } else { self.pending = Some(pending) }
        }
        self.fill(now)
    }

    /// Ends the standbys, since those that have not parked yet could delay a launch for ever. Returns false.
    fn abandon_standbys(&mut self, now: Now) -> bool {
        self.halt(|_| true, &[], now);
        false
    }

    fn begin(&mut self, Pending { launch, preparing }: Pending, now: Now) -> io::Result<()> {
        if self.launch.job.is_empty() && self.facilities.config.job.is_none() {
            self.facilities
                .output
                .open_history(&launch.job, &self.facilities.config.log_name(&self.profile().id()));
        }
        if self.launch.job.is_empty() {
            self.compile_cache = CompileCache::start(&self.facilities.config, &launch.job);
        }
        let is_first = launch.node_rank == 0 && !preparing;
        self.compile_cache.iter().for_each(|cache| cache.set_publishing(is_first));
        let mut parked = self.attempt.take().map(|attempt| attempt.ranks).unwrap_or_default();
        if !std::mem::take(&mut self.nesting.has_returned) {
            parked.retain(Rank::is_parked);
            self.nesting.calls = 0;
        }
        let count = parked.len();
        self.port_used |= !preparing;
        if !(preparing || self.facilities.config.store.served) {
            self.port.vacate();
        }
        if !preparing {
            self.snapshots.begin(&launch, self.facilities.config.ranks)?;
        }
        let store = is_first.then(|| self.port.serve()).transpose()?;
        self.attempt = Some(Attempt::new(&self.facilities, &launch, parked, store, now)?);
        (self.generation, self.launch) = (launch.generation, launch);
        self.directions = Directions::new(preparing);
        self.activity = Activity::Launching { since: now.awake };
        self.reporter.forget_probe();
        (0..count).for_each(|index| self.send_join(index));
        Ok(())
    }

    fn fill(&mut self, now: Now) -> io::Result<()> {
        let (&Activity::Launching { since }, Some(attempt)) = (&self.activity, &mut self.attempt)
        else {
            return Ok(());
        };
        let config = &self.facilities.config;
        let missing = config.ranks as usize - attempt.ranks.len();
        let overdue = now.since(since) > WARM_TIMEOUT;
        let standbys = if missing == 0 {
            Ok(Vec::new())
        } else if self.launch.cold {
            self.facilities.warm.discard();
            Err("the last attempt may have failed because of its warm start".into())
        } else if self.launch.restarts == 0
            && config.cold_reason.is_none()
            && config.preload.is_empty()
        {
            Err("it is the first attempt".into())
        } else {
            let devices = &self.facilities.hardware.devices;
            let ranks: Vec<Assignment> = (0..config.ranks)
                .filter(|&local_rank| attempt.ranks.iter().all(|own| own.local_rank != local_rank))
                .map(|local_rank| {
                    Assignment::expected(config, Some(&self.launch), local_rank, devices)
                })
                .collect();
            match self.facilities.warm.take(&ranks) {
                Some(standbys) => standbys,
                None if overdue => Err("the fork server is not ready".into()),
                None => return Ok(()),
            }
        };
        let cold_reason = standbys.as_ref().err().cloned();
        self.facilities.warm.remarks.clear();
        attempt.fill(&mut self.facilities, &self.launch, standbys, now)?;
        // The nodes of a job are alike, so only the first explains how its ranks started.
        let expected = self.launch.restarts > 0 || !self.facilities.config.preload.is_empty();
        if let Some(reason) = cold_reason.filter(|_| self.launch.node_rank == 0 && expected) {
            self.explain_cold("starting cold", reason);
        }
        self.switch(Activity::Running, now);
        if self.directions.preparing {
            self.halt(|_| false, &[], now);
        }
        Ok(())
    }

    /// Readies standbys for the next attempt, in which this node will probably keep its place.
    pub(super) fn replenish(&mut self) {
        let Facilities { config, warm, hardware, .. } = &mut self.facilities;
        let launch = Some(&self.launch).filter(|launch| !launch.job.is_empty());
        warm.replenish(|local_rank| {
            Assignment::expected(config, launch, local_rank, &hardware.devices)
        });
    }

    /// Takes in what the forked ranks have said about their start.
    pub(super) fn hear_remarks(&mut self) {
        for remark in self.facilities.warm.remarks.poll() {
            match remark {
                Remark::Note(note) if self.launch.node_rank == 0 => self.notice(&note),
                Remark::Note(_) => {}
                Remark::Cold(what) => {
                    if let Some(reason) = self.attempt.as_mut().and_then(|own| own.demote(&what)) {
                        self.reporter.news = true;
                        self.explain_cold("this start is not warm", reason);
                    }
                }
            }
        }
    }

    fn explain_cold(&mut self, headline: &str, reason: String) {
        if self.cold_reason_shown.as_ref() != Some(&reason) {
            self.notice(&format!("{headline}: {reason}"));
            self.cold_reason_shown = Some(reason);
        }
    }
}
