//! Finds devices by the names that users give them.

use vkinfer_common::{Error, ErrorKind, MakeError, Result};
use vkinfer_plan::Device;

use super::Machine;

pub fn is_cpu(name: &str) -> bool {
    ["cpu", "none"].iter().any(|cpu| name.trim().eq_ignore_ascii_case(cpu))
}

/// Finds `vk1`, `Vulkan1`, `1`, a PCI address with or without its domain, `cpu`, or a rig file's name.
fn find(name: &str, devices: &[Device]) -> Option<usize> {
    let name = name.trim().to_lowercase();
    let number = name.strip_prefix("vulkan").or(name.strip_prefix("vk")).unwrap_or(&name).parse::<usize>().ok();
    let at_address = |device: &Device| {
        device.pci_address.as_ref().is_some_and(|address| *address == name || *address == format!("0000:{name}"))
    };
    let by_name = devices
        .iter()
        .position(|device| device.id.to_lowercase() == name || is_cpu(&name) && device.is_host() || at_address(device));
    by_name.or(number.filter(|&index| devices.get(index).is_some_and(|device| !device.is_host())))
}

/// Indices into `present`.
pub(crate) fn find_all(names: &[String], present: &[Device], machine: Option<&Machine>) -> Result<Vec<usize>> {
    let missing = |name: &String| {
        let ids: Vec<_> = present.iter().map(|device| device.id.as_str()).collect();
        let hidden = machine
            .and_then(|machine| machine.infos.iter().find(|info| info.id.ends_with(name.as_str()))?.reason.as_deref());
        let cause =
            hidden.or(machine.and_then(Machine::vulkan_problem)).map_or(String::new(), |cause| format!(": {cause}"));
        Error::new(ErrorKind::Device, format!("there is no device {name:?}{cause}; the devices are {}", ids.join(", ")))
    };
    names.iter().map(|name| find(name, present).ok_or_else(|| missing(name))).collect()
}
