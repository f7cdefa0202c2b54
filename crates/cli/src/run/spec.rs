//! Turns the flags of `run` into a launcher's spec.

use std::env;
use std::time::Duration;

use remuster_core::model::launch::{
    LaunchSpec, NodeSpec, OutputSpec, PodSpec, RankSpec, RecoverySpec, RendezvousKind,
    RendezvousSpec, Work,
};
use remuster_core::model::record::Strategy;
use remuster_core::model::spec::{OnSick, Policy};
use remuster_formats::quantity;
use remuster_launcher::{Error, Result};

use super::Flags;
use crate::args::values::Deadline;

impl Flags {
    pub fn to_spec(&self) -> Result<LaunchSpec> {
        Ok(LaunchSpec {
            name: self.name.clone(),
            work: self.work()?,
            command: self.command.clone(),
            // A job on one machine can do without a directory that has been deleted.
            directory: env::current_dir().unwrap_or_default().into(),
            manifest: None,
            fresh: self.fresh,
            ranks: RankSpec {
                count: self.nproc_per_node.clone(),
                role: self.role.clone(),
                virtual_local_rank: self.virtual_local_rank,
                numa_binding: self.numa_binding,
                warm: !self.no_warm,
                preload: self.preload.to_vec(),
                interpreter: None,
            },
            nodes: self.nodes()?,
            rendezvous: self.rendezvous(),
            recovery: RecoverySpec {
                policy: self.policy()?,
                has_stated_grace: self.shutdown_timeout.is_some(),
                signature_file: self.signatures.clone().map(Into::into),
                kill_timeout: self.kill_timeout,
                ending_signals: self.signals_to_handle.to_vec(),
            },
            output: self.output(),
            backend: self.backend.map(Into::into),
            slurm: self.slurm.to_spec(),
            pod: self.pod.clone().map(|(job, launcher)| PodSpec {
                job: job.into(),
                launcher,
                server: self.controller.clone(),
            }),
        })
    }

    fn work(&self) -> Result<Work> {
        match (self.no_python, self.module) {
            _ if self.tasks => Ok(Work::PodTasks),
            _ if self.pod.is_some() => Ok(Work::Container),
            _ if self.run_path => Ok(Work::Script),
            (true, true) => Err(Error::input(
                "--no-python and --module contradict each other",
                "leave one of them out",
            )),
            (true, false) => Ok(Work::Program),
            (false, true) => Ok(Work::Module),
            (false, false) => Ok(Work::Script),
        }
    }

    /// The value of `key` in `--rdzv-conf`.
    fn conf(&self, key: &str) -> Option<&str> {
        let mut pairs = self.rdzv_conf.split(',').filter_map(|item| item.split_once('='));
        pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    }

    fn conf_duration(&self, key: &str) -> Result<Option<Duration>> {
        let parse = |text| {
            quantity::duration(text)
                .map_err(|advice| Error::input(format!("{key} in --rdzv-conf is `{text}`"), advice))
        };
        self.conf(key).map(parse).transpose()
    }

    fn nodes(&self) -> Result<NodeSpec> {
        let configured = self.conf_duration("join_timeout")?.or(self.conf_duration("timeout")?);
        Ok(NodeSpec {
            range: self.nnodes,
            spares: self.spares,
            local: self.local_nodes,
            name: self.node_name.clone(),
            rank: self.node_rank,
            lease: self.lease,
            join_timeout: self.join_timeout.or(configured),
            last_call: self.conf_duration("last_call_timeout")?,
            stop_on_lease_end: self.stop_on_lease_end,
            probes: self.probe.clone(),
            probe_timeout: self.probe_timeout,
        })
    }

    fn rendezvous(&self) -> RendezvousSpec {
        let is_true =
            |value: &str| ["1", "true", "t", "yes", "y"].contains(&&*value.to_ascii_lowercase());
        RendezvousSpec {
            kind: match &*self.rdzv_backend {
                _ if self.standalone => RendezvousKind::Standalone,
                "static" => RendezvousKind::Static,
                _ => RendezvousKind::Dynamic,
            },
            endpoint: Some(self.rdzv_endpoint.clone()).filter(|endpoint| !endpoint.is_empty()),
            master_addr: self.master_addr.clone(),
            master_port: self.master_port,
            local_addr: self.local_addr.clone(),
            id: self.rdzv_id.clone(),
            is_host: self.conf("is_host").map(is_true),
        }
    }

    fn output(&self) -> OutputSpec {
        let templates = [
            self.log_line_prefix_template.clone(),
            env::var("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").ok(),
        ];
        OutputSpec {
            directory: self.log_dir.clone().filter(|path| !path.is_empty() && path != "/dev/null"),
            redirects: self.redirects.clone(),
            tee: self.tee.clone(),
            console_ranks: Some(self.local_ranks_filter.to_vec()).filter(|ranks| !ranks.is_empty()),
            prefix_template: templates.into_iter().flatten().find(|template| !template.is_empty()),
            stdout_filters: self.duplicate_stdout_filters.to_vec(),
            stderr_filters: self.duplicate_stderr_filters.to_vec(),
            log_bytes_max: self.log_limit,
            home_log_bytes_max: self.home_log_limit,
        }
    }

    fn policy(&self) -> Result<Policy> {
        if self.hang_timeout == Some(Deadline::Off) && self.startup_timeout.is_some() {
            return Err(Error::input(
                "--hang-timeout off also turns off --startup-timeout",
                "leave one of them out",
            ));
        }
        let default = Policy::default();
        let strategies = self.strategies.as_deref().map_or(default.strategies, <[_]>::to_vec);
        Ok(Policy {
            on_sick: self.on_sick(&strategies)?,
            strategies,
            recovery_timeout: self.recovery_timeout.unwrap_or(default.recovery_timeout),
            grace: self.grace()?.unwrap_or(default.grace),
            restarts_max: self.max_restarts,
            restart_args: self.restart_args.as_deref().unwrap_or_default().to_vec(),
            snapshots: self.snapshots.unwrap_or_default(),
            refill_after: self.refill_after.unwrap_or(default.refill_after),
            hang_timeout: match self.hang_timeout {
                Some(Deadline::After(timeout)) => Some(timeout),
                _ => None,
            },
            startup_timeout: self.startup_timeout,
            hang_detection: self.hang_timeout != Some(Deadline::Off),
            signatures: Vec::new(),
            tests_nodes: self.test_nodes,
        })
    }

    fn grace(&self) -> Result<Option<Duration>> {
        const VARIABLE: &str = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
        match env::var(VARIABLE) {
            Ok(text) if self.shutdown_timeout.is_none() => quantity::duration(&text)
                .map(Some)
                .map_err(|advice| Error::input(format!("{VARIABLE} is `{text}`"), advice)),
            _ => Ok(self.shutdown_timeout),
        }
    }

    fn on_sick(&self, strategies: &[Strategy]) -> Result<OnSick> {
        let on_sick = self.on_sick.unwrap_or(OnSick::HotSwitch);
        let needed = match on_sick {
            OnSick::HotSwitch => Strategy::HotSwitch,
            OnSick::SaveAndExit => Strategy::Dump,
            OnSick::Ignore => return Ok(on_sick),
        };
        match self.on_sick {
            _ if strategies.contains(&needed) => Ok(on_sick),
            None => Ok(OnSick::Ignore),
            Some(_) => Err(Error::input(
                format!(
                    "this --on-sick needs the strategy {needed}, which --strategies leaves out"
                ),
                format!("add {needed} to --strategies"),
            )),
        }
    }
}
