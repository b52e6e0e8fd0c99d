//! The report of `doctor`.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use serde_json::json;
use vkinfer_common::Reporter;
use vkinfer_common::Result;

use crate::DeviceInfo;
use crate::backend::Backend;
use crate::benchmark::SpeedReport;
use crate::kernels::{Finding, check_cpu};

/// The result of [`Machine::check`](crate::Machine::check). It displays as a report to paste into a bug report.
#[derive(Debug)]
pub struct Checkup {
    devices: Vec<CheckedDevice>,
    unchecked: Vec<DeviceInfo>,
    vulkan_problem: Option<String>,
}

#[derive(Debug, Serialize)]
struct CheckedDevice {
    #[serde(flatten)]
    info: DeviceInfo,
    checks: Vec<Finding>,
    /// What ended the checks early.
    failure: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    speed: Option<SpeedReport>,
}

impl CheckedDevice {
    fn is_right(&self) -> bool {
        self.failure.is_none() && self.checks.iter().all(|finding| finding.right)
    }
}

fn system() -> String {
    format!("vkinfer {} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH)
}

impl Checkup {
    pub(crate) fn of(
        devices: Vec<(DeviceInfo, Backend)>,
        unchecked: Vec<DeviceInfo>,
        vulkan_problem: Option<String>,
        reporter: &Reporter,
    ) -> Checkup {
        let check_kernels = |(info, backend): (DeviceInfo, Backend)| {
            reporter.note(format!("checking {} ({})", info.id, info.name));
            let mut checks = Vec::new();
            let outcome = match backend {
                Backend::Cpu { threads } => check_cpu(threads, &mut checks),
                Backend::Vulkan(card) => card.check_kernels(&mut checks),
            };
            CheckedDevice { info, checks, failure: outcome.err().map(|fault| fault.to_string()), speed: None }
        };
        Checkup { devices: devices.into_iter().map(check_kernels).collect(), unchecked, vulkan_problem }
    }

    pub(crate) fn has(&self, id: &str) -> bool {
        self.devices.iter().any(|device| device.info.id == id)
    }

    /// Measures only a device whose checks came to an end. Wrong kernels are no obstacle, since plainer ones replace them.
    pub(crate) fn add_speed(&mut self, id: &str, measure: impl FnOnce() -> Result<SpeedReport>) {
        if let Some(device) = self.devices.iter_mut().find(|device| device.info.id == id && device.failure.is_none()) {
            match measure() {
                Ok(report) => device.speed = Some(report),
                Err(error) => device.failure = Some(error.to_string()),
            }
        }
    }

    /// The ids of the devices on which a kernel was wrong, or which failed.
    pub fn faulty_devices(&self) -> Vec<&str> {
        self.devices.iter().filter(|device| !device.is_right()).map(|device| device.info.id.as_str()).collect()
    }

    /// The JSON object that `vkinfer doctor --json` prints.
    pub fn to_json(&self) -> String {
        let report = json!({
            "system": system(),
            "ok": self.faulty_devices().is_empty(),
            "devices": self.devices,
            "unchecked": self.unchecked,
            "vulkan_problem": self.vulkan_problem,
        });
        format!("{report:#}")
    }
}

impl Display for CheckedDevice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let info = &self.info;
        writeln!(f, "{}: {} ({})", info.id, info.name, info.kind)?;
        info.driver.iter().try_for_each(|driver| writeln!(f, "  driver    {driver}"))?;
        writeln!(f, "  features  {}", info.features.join(", "))?;
        for findings in self.checks.chunk_by(|a, b| a.family == b.family) {
            let (right, wrong): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.right);
            let nearest = right.iter().map(|finding| finding.error / finding.tolerance).reduce(f64::max);
            let margin = nearest.map_or(String::new(), |share| {
                format!(", with errors of at most {:.0}% of the tolerance", 100.0 * share)
            });
            writeln!(f, "  {:9} {} of {} right{margin}", findings[0].family, right.len(), findings.len())?;
            for Finding { case, error, tolerance, place, kernels, .. } in wrong {
                writeln!(f, "    WRONG   {case}: error {error:.1e}, tolerance {tolerance:.0e} ({place})")?;
                kernels.iter().try_for_each(|kernel| writeln!(f, "              {kernel}"))?;
            }
        }
        self.speed.iter().try_for_each(|speed| write!(f, "{speed}"))?;
        self.failure.iter().try_for_each(|failure| writeln!(f, "  FAILED    {failure}"))
    }
}

impl Display for Checkup {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", system())?;
        self.vulkan_problem.iter().try_for_each(|problem| writeln!(f, "no card was checked: {problem}"))?;
        self.devices.iter().try_for_each(|device| write!(f, "\n{device}"))?;
        for DeviceInfo { id, name, reason, .. } in &self.unchecked {
            reason.iter().try_for_each(|reason| writeln!(f, "\n{id}: {name} was not checked: {reason}"))?;
        }
        match &self.faulty_devices()[..] {
            [] => write!(f, "\nEvery kernel that was checked is right."),
            faulty => write!(f, "\nSomething is wrong on {}.", faulty.join(", ")),
        }
    }
}
