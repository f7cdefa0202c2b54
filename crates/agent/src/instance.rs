//! Runs the processes of one instance of a service. If a process or a device fails, the whole instance has
//! failed: this kills the other processes, and exits as the first one did.

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::time::{Duration, Instant};

use remuster_core::Signal;
use remuster_core::diagnosis::xid;
use remuster_core::model::node::{End, NodeFault, Symptom};
use remuster_core::model::record::Class;
use remuster_core::model::service::{EXIT_HARDWARE, HardwareFault};

use crate::hardware::Hardware;
use crate::process;
use crate::signals::{self, Signals};

const HARDWARE_EVERY: Duration = Duration::from_millis(100);
/// During a requested stop, how long the other processes get after the first has exited.
const STRAGGLERS: Duration = Duration::from_secs(30);
/// The driver may report a GPU's fault this long after the process that hit it has exited.
const DRIVER_DELAY: Duration = Duration::from_millis(100);

/// Runs the instance, and returns how this process should exit. Messages go to standard error.
pub async fn run(processes: u32, has_gpus: bool, words: &[OsString]) -> io::Result<End> {
    let mut signals = Signals::catch(Signal::ENDING.into_iter().chain([signals::CHILD]))?;
    let mut hardware = has_gpus.then(Hardware::of_all_visible);
    hardware.iter().flat_map(Hardware::warning).for_each(|text| eprintln!("remuster: {text}"));
    let mut alive = match start(processes, words) {
        Ok(pids) => pids,
        Err(error) => {
            eprintln!("remuster: could not start {}: {error}", words[0].display());
            return Ok(End::Code(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    let (mut asked, mut first) = (false, None::<(End, Instant)>);
    while !alive.is_empty() && first.is_none_or(|(_, at)| asked && at.elapsed() < STRAGGLERS) {
        tokio::select! {
            signal = signals.next() => if signal != signals::CHILD {
                asked = true;
                alive.iter().for_each(|&pid| process::signal(pid, signal));
            },
            () = tokio::time::sleep(HARDWARE_EVERY), if has_gpus || asked => {}
        }
        while let Some((pid, end)) = process::reap() {
            if let Some(position) = alive.iter().position(|&own| own == pid) {
                alive.remove(position);
                first.get_or_insert((end, Instant::now()));
            }
        }
        if fault(&mut hardware).is_some() {
            break;
        }
    }
    process::trees(alive).into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
    let first = first.map(|(end, _)| end);
    let is_own_doing = first.is_some_and(|end| end != End::Signal(Signal::KILL));
    if has_gpus && is_own_doing && !asked {
        tokio::time::sleep(DRIVER_DELAY).await;
    }
    Ok(match fault(&mut hardware) {
        Some(fault) => {
            eprintln!("\n{fault}");
            End::Code(EXIT_HARDWARE)
        }
        None => first.unwrap_or(End::Code(0)),
    })
}

fn start(processes: u32, words: &[OsString]) -> io::Result<Vec<u32>> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let start_rank = |rank: u32| {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        if processes > 1 {
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|n| (n, processes.to_string())));
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        }
        process::spawn(&mut command, &[], true)
    };
    (0..processes).map(start_rank).collect()
}

/// Returns the first fault that concerns this instance. The kernel's log covers all the machine's GPUs.
fn fault(hardware: &mut Option<Hardware>) -> Option<HardwareFault> {
    let hardware = hardware.as_mut()?;
    hardware.poll();
    hardware.faults().into_iter().find_map(|NodeFault { symptom, device, evidence, .. }| {
        let class =
            if symptom == Symptom::Broken { Class::Device } else { xid::class(&[], &evidence) };
        match class {
            Class::Node => Some(HardwareFault { device: None, evidence }),
            Class::Device if hardware.devices.ids.contains(device.as_ref()?) => {
                Some(HardwareFault { device, evidence })
            }
            _ => None,
        }
    })
}
