//! The node's GPUs, and the faults that the kernel and NVML report for them.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver};

use remuster_core::diagnosis::xid;
use remuster_core::model::node::{NodeFault, Symptom};

use crate::config::{Config, visible_devices};
use crate::environment::Variables;
use crate::kernel::{self, KernelLog};
use crate::nvml::{Finding, Gpu, list_gpus};

/// A status carries at most this many faults. One failure logs a burst of lines, whose repeats are dropped.
const FAULTS_MAX: usize = 32;
const KERNEL_LOG_VARIABLE: &str = "REMUSTER_KERNEL_LOG";

pub struct Devices {
    /// The devices' ids. They are UUIDs where NVML gives them, since indices differ between jobs that see
    /// different GPUs.
    pub ids: Vec<String>,
    /// Whether these are real GPUs. If not, each rank has a pretend device, so that device faults can be
    /// rehearsed.
    pub real: bool,
    /// Whether the machine's GPUs are divided among several agents, and `ids` is this agent's share.
    pub partitioned: bool,
}

pub struct Hardware {
    pub devices: Devices,
    gpus: Vec<Gpu>,
    kernel_log: KernelLog,
    from_nvml: Receiver<Finding>,
    faults: VecDeque<NodeFault>,
}

impl Hardware {
    pub fn new(config: &Config) -> Hardware {
        Hardware::with(|gpus| devices(config, gpus))
    }

    pub fn of_all_visible() -> Hardware {
        Hardware::with(|gpus| Devices { ids: usable(gpus), real: true, partitioned: false })
    }

    fn with(devices: impl FnOnce(&[Gpu]) -> Devices) -> Hardware {
        let (reporting, from_nvml) = mpsc::channel();
        let gpus = list_gpus(Some(reporting));
        let path = std::env::var_os(KERNEL_LOG_VARIABLE).unwrap_or_else(|| kernel::DEVICE.into());
        Hardware {
            devices: devices(&gpus),
            gpus,
            kernel_log: KernelLog::open(path.as_ref()),
            from_nvml,
            faults: VecDeque::new(),
        }
    }

    /// Warns if a kernel log that the user has named cannot be read. `/dev/kmsg` is usually closed to users,
    /// so it gets no warning.
    pub fn warning(&self) -> Option<String> {
        let path = std::env::var_os(KERNEL_LOG_VARIABLE).filter(|_| !self.kernel_log.is_open())?;
        Some(format!(
            "WARNING: cannot read {}, which {KERNEL_LOG_VARIABLE} names; until then no Xid is seen",
            path.display()
        ))
    }

    /// The PCI addresses of the devices that are not `bad`, in the order in which ranks take them.
    pub fn addresses(&self, bad: &[String]) -> Vec<&str> {
        let gpu_of =
            |id: &String| self.gpus.iter().find(|gpu| gpu.uuid == *id || gpu.slices.contains(id));
        let good = self.devices.ids.iter().filter(|id| !bad.contains(id));
        good.map_while(gpu_of).map(|gpu| &*gpu.address).collect()
    }

    pub fn faults(&self) -> Vec<NodeFault> {
        self.faults.iter().cloned().collect()
    }

    /// Returns whether there is a new fault.
    pub fn poll(&mut self) -> bool {
        let mut news = false;
        for line in self.kernel_log.fresh_lines() {
            if let Some((address, _)) = xid::parse(&line) {
                let address = address.to_ascii_lowercase();
                let gpu = self.gpus.iter().find(|gpu| address.starts_with(&gpu.address));
                news |=
                    self.report_of_gpu(Symptom::KernelLine, gpu.map(|gpu| gpu.uuid.clone()), &line);
            }
        }
        while let Ok((symptom, uuid, evidence)) = self.from_nvml.try_recv() {
            // The kernel's line for the same Xid has more detail, so it is preferred.
            if symptom == Symptom::Broken || !self.kernel_log.is_open() {
                news |= self.report_of_gpu(symptom, uuid, &evidence);
            }
        }
        news
    }

    /// Records a fault of a GPU, and of each of its MIG slices that this agent has.
    fn report_of_gpu(&mut self, symptom: Symptom, uuid: Option<String>, evidence: &str) -> bool {
        let gpu = self.gpus.iter().find(|gpu| Some(&gpu.uuid) == uuid.as_ref());
        let slices =
            gpu.iter().flat_map(|gpu| &gpu.slices).filter(|slice| self.devices.ids.contains(slice));
        let devices: Vec<Option<String>> = slices.cloned().map(Some).chain([uuid]).collect();
        devices
            .into_iter()
            .filter(|device| self.report(symptom, device.clone(), evidence.into()))
            .count()
            > 0
    }

    /// Records a fault. Returns false if it only repeats the previous one.
    pub fn report(&mut self, symptom: Symptom, device: Option<String>, evidence: String) -> bool {
        let gist = |line: &str| (xid::number(line), xid::class(&[], line));
        let repeats =
            |fault: &NodeFault| fault.device == device && gist(&fault.evidence) == gist(&evidence);
        if symptom == Symptom::KernelLine && self.faults.back().is_some_and(repeats) {
            return false;
        }
        let number = self.faults.back().map_or(1, |last| last.number + 1);
        self.faults.push_back(NodeFault { number, symptom, device, evidence });
        self.faults.drain(..self.faults.len().saturating_sub(FAULTS_MAX));
        true
    }
}

/// The GPUs that this process may use, named as agents name them.
pub fn machine_gpus() -> Vec<String> {
    usable(&list_gpus(None))
}

/// The variables that make a process see only the GPUs with these ids.
///
/// vLLM and DeepSpeed take the entries of `CUDA_VISIBLE_DEVICES` for numbers, so each is given as this process
/// has inherited it, or else by its number.
pub fn visible_as(ids: &[&str]) -> Variables {
    static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| list_gpus(None));
    // CUDA may leave out a GPU that is lost, and then numbers the others differently.
    let has_numbers = GPUS.iter().all(|gpu| !gpu.is_lost);
    let inherited = visible_devices().map(|(_, listed)| listed);
    let known = usable(&GPUS);
    let entry = |id: &&str| match (
        known.iter().position(|own| own == id).filter(|_| has_numbers),
        &inherited,
    ) {
        (Some(index), Some(listed)) => listed[index].clone(),
        (Some(index), None) => index.to_string(),
        (None, _) => (*id).to_owned(),
    };
    let entries: Vec<String> = ids.iter().map(entry).collect();
    let mut variables = vec![("CUDA_VISIBLE_DEVICES", entries.join(",").into())];
    if inherited.is_none() && !GPUS.is_empty() {
        // NVML numbers them in this order, and CUDA by default puts the fastest first.
        variables.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
    }
    variables
}

fn usable(gpus: &[Gpu]) -> Vec<String> {
    let uuid = |listed: String| {
        let by_number = listed.parse().ok().and_then(|index: usize| gpus.get(index));
        by_number
            .or_else(|| gpus.iter().find(|gpu| gpu.uuid.starts_with(&listed)))
            .map_or(listed, |gpu| gpu.uuid.clone())
    };
    match visible_devices() {
        Some((_, listed)) => {
            listed.into_iter().take_while(|id| !id.is_empty() && id != "-1").map(uuid).collect()
        }
        None => gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
    }
}

fn devices(config: &Config, gpus: &[Gpu]) -> Devices {
    let mut ids = usable(gpus);
    if ids.is_empty() {
        return Devices {
            ids: (0..config.ranks).map(|number| number.to_string()).collect(),
            real: false,
            partitioned: false,
        };
    }
    let (index, agents) = (config.share.0 as usize, config.share.1 as usize);
    let each = ids.len() / agents;
    let partitioned = agents > 1 && each >= config.ranks as usize;
    if partitioned {
        ids = ids[index * each..][..each].to_vec();
    }
    Devices { ids, real: true, partitioned }
}
