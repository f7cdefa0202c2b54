//! Chooses the CPUs near each rank's GPU, as torchrun's `--numa-binding` does.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use remuster_core::model::launch::NumaBinding;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::process;

type Cpus = BTreeSet<usize>;

/// The CPUs for the rank that has GPU `index` of those at these PCI addresses.
pub fn cpus_for(binding: NumaBinding, addresses: &[&str], index: usize) -> Result<CpuSet, String> {
    let own = sched_getaffinity(None).map_err(|error| error.to_string())?;
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| own.is_set(cpu)).collect();
    let chosen = Topology { sys: Path::new("/sys"), allowed }.choose(binding, addresses, index)?;
    let mut set = CpuSet::new();
    chosen.into_iter().for_each(|cpu| set.set(cpu));
    Ok(set)
}

/// Binds each thread of a process. Those that it starts later inherit that.
pub fn bind(pid: u32, cpus: &CpuSet) {
    for thread in process::threads(pid) {
        // This fails only for a thread that has just ended.
        let _ = sched_setaffinity(Pid::from_raw(thread.cast_signed()), cpus);
    }
}

struct Topology<'a> {
    sys: &'a Path,
    /// The CPUs that a cgroup or Slurm has left to this process.
    allowed: Cpus,
}

impl Topology<'_> {
    fn choose(
        &self,
        binding: NumaBinding,
        addresses: &[&str],
        index: usize,
    ) -> Result<Cpus, String> {
        let nodes: Vec<usize> = addresses.iter().map(|address| self.node_of(address)).collect();
        let node = *nodes.get(index).ok_or("NVML shows no GPU for it")?;
        let near = self.list(&format!("devices/system/node/node{node}/cpulist"));
        let &first = near.first().ok_or("it may use no CPU of its GPU's NUMA node")?;
        let count = |nodes: &[usize]| nodes.iter().filter(|&&other| other == node).count();
        let (place, sharers) = (count(&nodes[..index]), count(&nodes));
        let of_cpu =
            |cpu: usize, file: &str| self.list(&format!("devices/system/cpu/cpu{cpu}/{file}"));
        let groups = |file: &str| {
            let groups: BTreeSet<Cpus> =
                near.iter().map(|&cpu| &of_cpu(cpu, file) & &near).collect();
            Vec::from_iter(groups.into_iter().filter(|group| !group.is_empty()))
        };
        let chosen = match binding {
            NumaBinding::Node => near.clone(),
            NumaBinding::Socket => of_cpu(first, "topology/core_siblings_list"),
            NumaBinding::Exclusive => {
                let cores = groups("topology/thread_siblings_list");
                // The first ranks each get one of the cores that are left over.
                let start = |place: usize| {
                    place * (cores.len() / sharers) + place.min(cores.len() % sharers)
                };
                cores[start(place)..start(place + 1)].iter().flatten().copied().collect()
            }
            NumaBinding::CoreComplex => {
                // The kernel numbers a CPU's caches from the innermost.
                let files = (0..8).rev().map(|index| format!("cache/index{index}/shared_cpu_list"));
                let mut caches =
                    files.map(|file| groups(&file)).find(|all| !all.is_empty()).unwrap_or_default();
                caches.sort_by_key(|cache| std::cmp::Reverse(cache.len()));
                caches.iter().cycle().nth(place).cloned().unwrap_or_default()
            }
        };
        Some(chosen)
            .filter(|cpus| !cpus.is_empty())
            .ok_or("no core near its GPU is left for it".into())
    }

    /// A machine with one NUMA node gives its devices none.
    fn node_of(&self, address: &str) -> usize {
        self.read(&format!("bus/pci/devices/{address}.0/numa_node")).trim().parse().unwrap_or(0)
    }

    /// The allowed CPUs in a list such as `0-3,8`.
    fn list(&self, file: &str) -> Cpus {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let text = self.read(file);
        text.trim()
            .split(',')
            .filter_map(range)
            .flatten()
            .filter(|cpu| self.allowed.contains(cpu))
            .collect()
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.sys.join(file)).unwrap_or_default()
    }
}

#[test]
fn each_binding_gives_the_cpus_that_torchrun_documents() {
    // One socket has two NUMA nodes of four cores. Core N has the CPUs N and N + 8, and two cores share a cache.
    let sys = tempfile::tempdir().unwrap();
    let write = |file: String, text: String| {
        fs::create_dir_all(sys.path().join(&file).parent().unwrap()).unwrap();
        fs::write(sys.path().join(file), text + "\n").unwrap();
    };
    let cores = |first: usize, count: usize| {
        format!("{first}-{},{}-{}", first + count - 1, first + 8, first + count + 7)
    };
    for cpu in 0..16 {
        let (core, at) = (cpu % 8, format!("devices/system/cpu/cpu{cpu}"));
        write(format!("devices/system/node/node{}/cpulist", core / 4), cores(core / 4 * 4, 4));
        write(format!("{at}/topology/core_siblings_list"), "0-15".into());
        write(format!("{at}/topology/thread_siblings_list"), format!("{core},{}", core + 8));
        write(format!("{at}/cache/index0/shared_cpu_list"), cores(core, 1));
        write(format!("{at}/cache/index3/shared_cpu_list"), cores(core / 2 * 2, 2));
    }
    let addresses = ["a", "b", "c", "d"];
    for (address, node) in addresses.iter().zip([-1, 1, 1, 1]) {
        write(format!("bus/pci/devices/{address}.0/numa_node"), node.to_string());
    }
    let choose = |binding, index, allowed: std::ops::Range<usize>| {
        let topology = Topology { sys: sys.path(), allowed: allowed.collect() };
        topology.choose(binding, &addresses, index).map(Vec::from_iter).ok()
    };
    use NumaBinding::*;
    assert_eq!(choose(Node, 0, 0..16), Some(vec![0, 1, 2, 3, 8, 9, 10, 11]));
    assert_eq!(choose(Node, 1, 0..6), Some(vec![4, 5]));
    assert_eq!(choose(Socket, 1, 2..6), Some(vec![2, 3, 4, 5]));
    assert_eq!(choose(Exclusive, 1, 0..16), Some(vec![4, 5, 12, 13]));
    assert_eq!(choose(Exclusive, 3, 0..16), Some(vec![7, 15]));
    assert_eq!(choose(CoreComplex, 2, 0..16), Some(vec![6, 7, 14, 15]));
    assert_eq!(choose(CoreComplex, 3, 0..16), Some(vec![4, 5, 12, 13]));
    assert_eq!(
        [choose(Node, 1, 0..4), choose(Exclusive, 3, 0..6), choose(Node, 4, 0..16)],
        [None, None, None]
    );
}
