use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use vkinfer_cpu::Isa;

use super::DeviceInfo;

/// The physical cores that this process may use.
pub(super) fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().unwrap_or(allowed).clamp(1, allowed)
}

/// With few ranks, mpirun ties each to one core unless it is told not to.
pub(crate) fn binding_note() -> Option<String> {
    let (all, own) = (System::physical_core_count()?, default_threads());
    (own < all).then(|| format!("rank 0 may use only {own} of {all} cores; `mpirun --bind-to none` gives it all"))
}

pub(super) fn describe() -> DeviceInfo {
    let wanted =
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()).with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted);
    let (mut total, mut free) = (system.total_memory(), system.available_memory());
    if let Some(container) = system.cgroup_limits().filter(|limits| limits.total_memory < total) {
        (total, free) = (container.total_memory, free.min(container.total_memory.saturating_sub(container.rss)));
    }
    let name =
        system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|name| !name.is_empty()).unwrap_or("processor");
    DeviceInfo {
        id: "cpu".into(),
        name: name.into(),
        kind: "cpu",
        memory_bytes: Some(total),
        free_bytes: Some(free),
        features: vec![
            Isa::chosen().map_or_else(|fault| fault.to_string(), |isa| isa.name().into()),
            format!("{} threads", default_threads()),
        ],
        used: true,
        ..DeviceInfo::default()
    }
}
