//! Lists the GPUs and watches them through NVML, which reaches even a container that cannot read the kernel's log.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, EventSet, Nvml};
use remuster_core::model::node::Symptom;

/// A broken driver can hang NVML, so it has a thread of its own and a deadline.
const START_TIMEOUT: Duration = Duration::from_secs(20);
const EVERY: Duration = Duration::from_secs(2);
/// This Xid says that the driver has contained a memory error, so that only the program needs a restart.
const CONTAINED: u64 = 94;
const LOST: &str = "NVML reports that it has fallen off the bus";

#[derive(Clone)]
pub struct Gpu {
    pub uuid: String,
    /// The PCI address as the kernel writes it, such as `0000:05:00`.
    pub address: String,
    /// The UUIDs of its MIG slices.
    pub slices: Vec<String>,
    /// It was lost before it could be asked for its UUID. It is listed so that later GPUs keep their numbers.
    pub is_lost: bool,
}

/// A symptom, the UUID of its GPU unless it is the whole node's, and the evidence.
pub type Finding = (Symptom, Option<String>, String);

/// Lists the GPUs in the order of their numbers. With `reporting`, it goes on to watch them.
pub fn list_gpus(reporting: Option<Sender<Finding>>) -> Vec<Gpu> {
    let (listing, listed) = mpsc::channel();
    std::thread::spawn(move || watch(&listing, reporting));
    listed.recv_timeout(START_TIMEOUT).unwrap_or_default()
}

fn describe(nvml: &Nvml, index: u32) -> Result<(Gpu, Device<'_>), NvmlError> {
    let device = nvml.device_by_index(index)?;
    let pci = device.pci_info()?;
    let slice = |number| device.mig_device_by_index(number).and_then(|slice| slice.uuid()).ok();
    let gpu = Gpu {
        uuid: device.uuid()?,
        address: format!("{:04x}:{:02x}:{:02x}", pci.domain, pci.bus, pci.device),
        slices: (0..device.mig_device_count().unwrap_or(0)).filter_map(slice).collect(),
        is_lost: false,
    };
    Ok((gpu, device))
}

struct Watched<'a> {
    gpu: Gpu,
    device: Device<'a>,
    /// The count of uncorrected memory errors that is known to do no further harm.
    errors: u64,
    /// The count was higher at the last look. The Xid that says whether the error was contained may come later.
    has_more_errors: bool,
}

impl Watched<'_> {
    fn count_errors(&self) -> Result<u64, NvmlError> {
        self.device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
    }

    /// What the driver says that the GPU needs, which follows from the fatal errors of NVLink among others.
    fn recovery_action(&self) -> Option<u32> {
        let mut values =
            self.device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).ok()?;
        match values.pop()?.ok()?.value.ok()? {
            SampleValue::U32(action) => Some(action),
            _ => None,
        }
    }

    fn look(&mut self) -> Option<Finding> {
        const RESET: u32 = 1;
        const REBOOT: u32 = 2;
        let count = self.count_errors();
        let has_more = count.as_ref().is_ok_and(|&count| count > self.errors);
        let had_more = std::mem::replace(&mut self.has_more_errors, has_more);
        let evidence = match (count, self.recovery_action()) {
            (_, Some(REBOOT)) => {
                return Some((
                    Symptom::Broken,
                    None,
                    "NVML reports that the node needs a reboot".into(),
                ));
            }
            (Ok(count), _) if has_more && had_more => {
                format!("NVML counts {count} uncorrected memory errors")
            }
            (Err(NvmlError::GpuLost), _) => LOST.into(),
            (Err(NvmlError::ResetRequired), _) | (_, Some(RESET)) => {
                "NVML reports that it needs a reset".into()
            }
            _ => return None,
        };
        Some((Symptom::Broken, Some(self.gpu.uuid.clone()), evidence))
    }
}

fn xid_events<'a>(nvml: &'a Nvml, watched: &[Watched<'a>]) -> Option<EventSet<'a>> {
    const XID: EventTypes = EventTypes::CRITICAL_XID_ERROR;
    let devices = watched.iter().map(|own| &own.device);
    let mut able = devices.filter(|d| d.supported_event_types().is_ok_and(|all| all.contains(XID)));
    able.try_fold(nvml.create_event_set().ok()?, |set, device| {
        device.register_events(XID, set).ok()
    })
}

/// Lists the GPUs, then reports their Xids. A GPU that breaks is reported once.
fn watch(listing: &Sender<Vec<Gpu>>, reporting: Option<Sender<Finding>>) -> Option<()> {
    let nvml = Nvml::init().ok()?;
    let (mut gpus, mut watched) = (Vec::new(), Vec::new());
    for index in 0..nvml.device_count().ok()? {
        match describe(&nvml, index) {
            Ok((gpu, device)) => {
                gpus.push(gpu.clone());
                let own = Watched { gpu, device, errors: 0, has_more_errors: false };
                watched.push(Watched { errors: own.count_errors().unwrap_or(0), ..own });
            }
            Err(NvmlError::GpuLost) => {
                let uuid = format!("lost-{index}");
                reporting.iter().for_each(|to| {
                    drop(to.send((Symptom::Broken, Some(uuid.clone()), LOST.into())))
                });
                gpus.push(Gpu { address: uuid.clone(), uuid, slices: Vec::new(), is_lost: true });
            }
            Err(_) => {}
        }
    }
    listing.send(gpus).ok()?;
    let reporting = reporting?;
    let events = xid_events(&nvml, &watched);
    while !watched.is_empty() {
        match events.as_ref().map(|events| events.wait(EVERY.as_millis() as u32)) {
            Some(Ok(event)) => {
                let uuid = event.device.uuid().unwrap_or_default();
                let own = watched.iter_mut().find(|own| own.gpu.uuid == uuid);
                if let (Some(own), Some(XidError::Value(number))) = (own, event.event_data) {
                    if number == CONTAINED {
                        own.errors = own.count_errors().unwrap_or(own.errors);
                    }
                    let line = format!("NVML: Xid (PCI:{}): {number}", own.gpu.address);
                    reporting.send((Symptom::KernelLine, Some(uuid), line)).ok()?;
                }
            }
            Some(Err(NvmlError::Timeout)) => {}
            _ => std::thread::sleep(EVERY),
        }
        watched.retain_mut(|own| own.look().map(|finding| reporting.send(finding)).is_none());
    }
    Some(())
}
