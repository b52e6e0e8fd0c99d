use std::collections::HashSet;
use std::path::Path;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use vkinfer_cpu::Isa;

use super::{DeviceInfo, DeviceKind};

/// The physical cores that this process may use.
pub(crate) fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    cores_in_affinity(Path::new("/")).or_else(System::physical_core_count).unwrap_or(allowed).clamp(1, allowed)
}

/// On Linux. The threads of one core have the same list of siblings.
fn cores_in_affinity(root: &Path) -> Option<usize> {
    let (read, mut cores) = (|path: &str| std::fs::read_to_string(root.join(path)).ok(), HashSet::new());
    let status = read("proc/self/status")?;
    for run in status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let siblings = |cpu: u32| read(&format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        cores.extend((first.parse().ok()?..=last.parse().ok()?).filter_map(siblings));
    }
    Some(cores.len()).filter(|&count| count > 0)
}

/// With few ranks, mpirun ties each to one core unless it is told not to.
pub fn binding_note() -> Option<String> {
    let (all, usable) = (System::physical_core_count()?, default_threads());
    (usable < all).then(|| format!("rank 0 may use only {usable} of {all} cores; `mpirun --bind-to none` gives it all"))
}

/// What this process could take of the host's memory now.
pub fn free_host_memory() -> u64 {
    memory().1
}

/// In all, and free. A container's limit counts.
fn memory() -> (u64, u64) {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let (total, free) = (system.total_memory(), system.available_memory());
    let container = system.cgroup_limits().filter(|limits| limits.total_memory < total);
    container
        .map_or((total, free), |limits| (limits.total_memory, free.min(limits.total_memory.saturating_sub(limits.rss))))
}

pub(super) fn describe() -> DeviceInfo {
    let (system, (total, free)) =
        (System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing())), memory());
    let name =
        system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|name| !name.is_empty()).unwrap_or("processor");
    let threads = default_threads();
    DeviceInfo {
        id: "cpu".into(),
        name: name.into(),
        kind: DeviceKind::Cpu,
        memory_bytes: Some(total),
        free_bytes: Some(free),
        features: vec![
            Isa::chosen().map_or_else(|fault| fault.to_string(), |isa| isa.name().into()),
            format!("{threads} thread{}", if threads == 1 { "" } else { "s" }),
        ],
        used: true,
        ..DeviceInfo::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_socket_of_two_with_hyperthreads_counts_its_cores() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: String| {
            std::fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        };
        write("proc/self/status".into(), "Name:\tvkinfer\nCpus_allowed_list:\t0-11,24-35\n".into());
        for cpu in 0..48 {
            write(
                format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"),
                format!("{},{}", cpu % 24, cpu % 24 + 24),
            );
        }
        assert_eq!(cores_in_affinity(root.path()), Some(12));
    }
}
