//! The node's GPUs, and the faults that the kernel and NVML report for them.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use remuster_core::diagnosis::xid;
use remuster_core::model::node::{NodeFault, Symptom};

use crate::config::{Config, visible_devices};
use crate::kernel::{self, KernelLog};

/// A broken driver can hang NVML, so it has a thread of its own and a deadline.
const NVML_START_TIMEOUT: Duration = Duration::from_secs(20);
const NVML_EVERY: Duration = Duration::from_secs(2);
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

#[derive(Clone)]
struct Gpu {
    uuid: String,
    /// The PCI address as the kernel writes it, such as `0000:05:00`.
    address: String,
}

/// A symptom that NVML reports, the GPU's UUID, and the evidence.
type Finding = (Symptom, String, String);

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

    pub fn faults(&self) -> Vec<NodeFault> {
        self.faults.iter().cloned().collect()
    }

    /// Returns whether there is a new fault.
    pub fn poll(&mut self) -> bool {
        let mut news = false;
        for line in self.kernel_log.fresh_lines() {
            if let Some((address, _)) = xid::parse(&line) {
                let gpu = self
                    .gpus
                    .iter()
                    .find(|gpu| address.to_ascii_lowercase().starts_with(&gpu.address));
                news |=
                    self.report(Symptom::KernelLine, gpu.map(|gpu| gpu.uuid.clone()), line.clone());
            }
        }
        while let Ok((symptom, uuid, evidence)) = self.from_nvml.try_recv() {
            // The kernel's line for the same Xid has more detail, so it is preferred.
            if symptom == Symptom::Broken || !self.kernel_log.is_open() {
                news |= self.report(symptom, Some(uuid), evidence);
            }
        }
        news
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

fn list_gpus(reporting: Option<Sender<Finding>>) -> Vec<Gpu> {
    let (listing, listed) = mpsc::channel();
    std::thread::spawn(move || watch_nvml(&listing, reporting));
    listed.recv_timeout(NVML_START_TIMEOUT).unwrap_or_default()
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

/// Subscribes to the driver's Xid events, which reach even a container that cannot read the kernel's log.
fn xid_events<'a>(
    nvml: &'a Nvml,
    devices: impl Iterator<Item = &'a Device<'a>>,
) -> Option<EventSet<'a>> {
    const XID: EventTypes = EventTypes::CRITICAL_XID_ERROR;
    let mut able = devices.filter(|d| d.supported_event_types().is_ok_and(|all| all.contains(XID)));
    able.try_fold(nvml.create_event_set().ok()?, |set, device| {
        device.register_events(XID, set).ok()
    })
}

/// Lists the GPUs, then reports their Xids. A GPU that breaks is reported once.
fn watch_nvml(listing: &Sender<Vec<Gpu>>, reporting: Option<Sender<Finding>>) -> Option<()> {
    let nvml = Nvml::init().ok()?;
    let describe = |index| {
        let device = nvml.device_by_index(index).ok()?;
        let pci = device.pci_info().ok()?;
        let gpu = Gpu {
            uuid: device.uuid().ok()?,
            address: format!("{:04x}:{:02x}:{:02x}", pci.domain, pci.bus, pci.device),
        };
        Some((gpu, device))
    };
    let found: Vec<_> = (0..nvml.device_count().ok()?).filter_map(describe).collect();
    let errors = |device: &Device<'_>| {
        device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
    };
    let mut watched: Vec<_> =
        found.iter().map(|(gpu, device)| (gpu, device, errors(device).unwrap_or(0))).collect();
    listing.send(found.iter().map(|(gpu, _)| gpu.clone()).collect()).ok()?;
    let reporting = reporting?;
    let events = xid_events(&nvml, found.iter().map(|(_, device)| device));
    while !watched.is_empty() {
        match events.as_ref().map(|events| events.wait(NVML_EVERY.as_millis() as u32)) {
            Some(Ok(event)) => {
                let uuid = event.device.uuid().unwrap_or_default();
                let gpu = found.iter().map(|(gpu, _)| gpu).find(|gpu| gpu.uuid == uuid);
                if let (Some(gpu), Some(XidError::Value(number))) = (gpu, event.event_data) {
                    let line = format!("NVML: Xid (PCI:{}): {number}", gpu.address);
                    reporting.send((Symptom::KernelLine, uuid, line)).ok()?;
                }
            }
            Some(Err(NvmlError::Timeout)) => {}
            _ => std::thread::sleep(NVML_EVERY),
        }
        watched.retain(|(gpu, device, at_start)| {
            let evidence = match errors(device) {
                Ok(count) if count > *at_start => {
                    format!("NVML counts {count} uncorrected memory errors")
                }
                Err(NvmlError::GpuLost) => "NVML reports that it has fallen off the bus".to_owned(),
                Err(NvmlError::ResetRequired) => "NVML reports that it needs a reset".to_owned(),
                _ => return true,
            };
            let _ = reporting.send((Symptom::Broken, gpu.uuid.clone(), evidence));
            false
        });
    }
    Some(())
}
