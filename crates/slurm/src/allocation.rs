//! The allocation that this process is in.

use std::collections::BTreeMap;
use std::env;

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::commands::{self, Error, Queue};
use crate::host_list;

/// Step ids from here up belong to the batch script, `salloc`'s shell and logins.
const STEP_ID_MAX: u32 = 0xffff_fff0;

pub struct Allocation {
    pub id: u64,
    /// How often Slurm has requeued the job.
    pub restarts: u32,
    /// The step, if this process is a task of the user's own `srun`.
    pub step: Option<Step>,
}

#[derive(Clone)]
pub struct Step {
    /// An id that all the step's tasks share, and no other step has.
    pub key: String,
    pub id: u32,
    /// This node's index in the step. `local_task` is the task's index on the node.
    pub node: u32,
    pub local_task: u32,
    pub nodes: u32,
    pub tasks: u32,
}

/// Nodes on each of which an allocation has the same devices.
#[derive(Debug, Default, PartialEq)]
pub struct Share {
    pub nodes: Vec<String>,
    /// The devices of each node, in the syntax of `--gres`.
    devices: String,
    /// Whether the job asked for a total number of GPUs. Slurm then gives a step no more than their mean per
    /// node.
    is_by_total: bool,
}

impl Share {
    /// The srun options that give a step on `count` of these nodes their devices.
    pub(crate) fn options(&self, count: usize) -> Vec<String> {
        let in_all = |device: &str| {
            let (kind, each) =
                device.strip_prefix("gpu").filter(|_| self.is_by_total)?.rsplit_once(':')?;
            let text = format!("{kind}:{}", each.parse::<usize>().ok()?.checked_mul(count)?);
            text.strip_prefix(':').map(str::to_owned)
        };
        let devices = || self.devices.split_terminator(',');
        let gpus: Vec<String> = devices().filter_map(in_all).collect();
        let others: Vec<&str> = devices().filter(|device| in_all(device).is_none()).collect();
        let options = [("--gpus", gpus.join(",")), ("--gres", others.join(","))];
        options
            .iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(name, list)| format!("{name}={list}"))
            .collect()
    }
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}

impl Step {
    /// Gives this task the CPUs of all the step's tasks on its node, since it starts the ranks for them all.
    pub fn take_all_cpus(&self) {
        let masks = env::var("SLURM_CPU_BIND_LIST").ok().filter(|_| self.tasks > self.nodes);
        let is_mask =
            env::var("SLURM_CPU_BIND_TYPE").is_ok_and(|kind| kind.starts_with("mask_cpu"));
        if let Some(masks) = masks.filter(|_| is_mask) {
            let mut set = CpuSet::new();
            cpus_in(&masks).filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
            // If none of them may be used, the task keeps its own.
            let _ = sched_setaffinity(None, &set);
        }
    }
}

/// The CPUs in a list of masks such as `0x03,0x0C`.
fn cpus_in(masks: &str) -> impl Iterator<Item = usize> {
    masks.split(',').flat_map(|mask| {
        let digits = mask.chars().rev().map_while(|digit| digit.to_digit(16)).enumerate();
        digits.flat_map(|(place, digit)| {
            (0..4).filter(move |bit| digit >> bit & 1 == 1).map(move |bit| 4 * place + bit)
        })
    })
}

impl Allocation {
    pub fn find() -> Option<Allocation> {
        let id =
            variable("SLURM_JOB_ID").filter(|_| env::var_os("SLURM_JOB_NODELIST").is_some())?;
        // Under `srun --pty`, only one task has a shell that somebody types in.
        let is_step = |step: &u32| *step < STEP_ID_MAX && env::var_os("SLURM_PTY_PORT").is_none();
        let restarts = variable("SLURM_RESTART_COUNT").unwrap_or(0);
        let step = variable("SLURM_STEP_ID").filter(is_step).and_then(|step| {
            Some(Step {
                key: format!("{id}.{restarts}.{step}"),
                id: step,
                node: variable("SLURM_NODEID")?,
                local_task: variable("SLURM_LOCALID")?,
                nodes: variable("SLURM_STEP_NUM_NODES").unwrap_or(1),
                tasks: variable("SLURM_STEP_NUM_TASKS").unwrap_or(1),
            })
        });
        Some(Allocation { id, restarts, step })
    }

    /// Whether the allocation has only this node or, in a step, this process is the only task.
    pub fn is_only_here(&self) -> bool {
        let tasks =
            if self.step.is_some() { "SLURM_STEP_NUM_TASKS" } else { "SLURM_JOB_NUM_NODES" };
        variable(tasks) == Some(1) && Allocation::node_name().is_some()
    }

    pub fn has_other_components(&self) -> bool {
        self.step.is_none() && variable::<u32>("SLURM_HET_SIZE") > Some(1)
    }

    /// The name that Slurm has for this machine, if it is a node.
    pub fn node_name() -> Option<String> {
        variable("SLURMD_NODENAME")
    }

    /// The GPUs that the allocation has on this node.
    pub fn gpus() -> Option<u32> {
        variable("SLURM_GPUS_ON_NODE").filter(|&count| count > 0)
    }

    pub fn cpus() -> Option<u32> {
        variable("SLURM_CPUS_ON_NODE").filter(|&count| count > 0)
    }

    /// The allocation's nodes. With `afresh` it asks Slurm, since the variables also name nodes that have
    /// since been lost.
    pub fn nodes(&self, afresh: bool) -> Result<Vec<String>, Error> {
        let asked = || Some(Queue::read().ok()?.get(self.id)?.nodes.clone());
        let list = match self.step {
            Some(_) => variable("SLURM_STEP_NODELIST"),
            None => afresh.then(asked).flatten().filter(|list| !list.is_empty()),
        };
        host_list::expand(&list.or(variable("SLURM_JOB_NODELIST")).unwrap_or_default())
    }

    /// Groups these nodes by the devices that the allocation has on them. A step that does not ask for them
    /// gets the devices of one task, or none, or is refused for wanting those of all nodes.
    pub fn shares(&self, nodes: &[String]) -> Result<Vec<Share>, Error> {
        let words = ["--details", "show", "job", &self.id.to_string()];
        let show = || commands::call(commands::command("scontrol").args(words));
        let details = commands::patiently(show).map_err(|error| {
            let hint =
                "where Slurm's commands are missing, as in a container, start remuster with srun";
            if error.is_transient {
                error
            } else {
                Error { text: format!("{error}; {hint}"), ..error }
            }
        })?;
        let (mut lists, mut held) = (BTreeMap::<String, Vec<&str>>::new(), BTreeMap::new());
        for (list, devices) in details.lines().filter_map(holding) {
            lists.entry(devices).or_default().push(list);
        }
        for (devices, lists) in lists.iter().filter(|(devices, _)| !devices.is_empty()) {
            held.extend(
                host_list::expand(&lists.join(","))?.into_iter().map(|node| (node, devices)),
            );
        }
        let share = |nodes: &[String]| Share {
            nodes: nodes.to_vec(),
            devices: held.get(&nodes[0]).map(|own| own.to_string()).unwrap_or_default(),
            is_by_total: details.lines().any(|line| line.trim_start().starts_with("TresPerJob=")),
        };
        let mut nodes = nodes.to_vec();
        nodes.sort_by_key(|node| held.get(node));
        Ok(nodes.chunk_by(|one, other| held.get(one) == held.get(other)).map(share).collect())
    }
}

/// The nodes in one of scontrol's lines, and their devices.
fn holding(line: &str) -> Option<(&str, String)> {
    let (nodes, rest) = line.trim_start().strip_prefix("Nodes=")?.split_once(" CPU_IDs=")?;
    let device = |text: &str| match text.trim_start_matches(',').split_once('(')? {
        (name, detail) if detail.starts_with("CNT:") => Some(format!("{name}{}", &detail[3..])),
        (name, _) => Some(name.to_owned()),
    };
    Some((
        nodes,
        rest.split_once("GRES=")?.1.split(')').filter_map(device).collect::<Vec<_>>().join(","),
    ))
}

#[test]
fn devices_are_read_as_a_step_asks_for_them() {
    let cases = [
        ("", ""),
        ("gpu:2(IDX:0-1)", "gpu:2"),
        ("gpu:a100:2(IDX:0,3),gpu:v100:1(IDX:4)", "gpu:a100:2,gpu:v100:1"),
        ("bandwidth(CNT:4),gpu:1(IDX:0)", "bandwidth:4,gpu:1"),
    ];
    for (shown, asked) in cases {
        let line = format!("     Nodes=n[1-2,7] CPU_IDs=0-3,8 Mem=0 GRES={shown}");
        assert_eq!(holding(&line), Some(("n[1-2,7]", asked.into())));
    }
    assert_eq!(holding("   NumNodes=2 NumCPUs=8"), None);
    let share =
        Share { devices: "gpu:2,gpu:v100:1,nic:1".into(), is_by_total: true, ..Share::default() };
    assert_eq!(share.options(3), ["--gpus=6,v100:3", "--gres=nic:1"]);
    assert!(Share::default().options(3).is_empty());
}

#[test]
fn fuzz_host_lists_and_devices_are_handed_on_as_written() {
    let samples = [
        "  Nodes=n[1-2,7],gpu-[01-04] CPU_IDs=0-3,8 Mem=0 GRES=gpu:a100:2(IDX:0,3),nic(CNT:4)",
        "  Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:18446744073709551615(IDX:0)",
    ];
    remuster_fuzz::text(10_000, &samples, |line| {
        let Some((nodes, devices)) = holding(line) else { return };
        assert!(line.contains(&format!("Nodes={nodes} CPU_IDs=")));
        let options = Share { devices, is_by_total: true, ..Share::default() }.options(1000);
        assert!(options.iter().all(|own| own.starts_with("--gpus=") || own.starts_with("--gres=")));
    });
}

#[test]
fn masks_are_read_from_their_lowest_bit() {
    assert_eq!(Vec::from_iter(cpus_in("0x0003,0x0100000000000000000C")), [0, 1, 2, 3, 72]);
}
