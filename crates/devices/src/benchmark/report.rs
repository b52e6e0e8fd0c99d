//! What `doctor --speed` found on one card, as JSON and as text to paste.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::kernels::Trial;

#[derive(Debug, Default, Serialize)]
pub(crate) struct SpeedReport {
    pub(super) software: bool,
    pub(super) fragment_order: Option<String>,
    pub(super) ceilings: Option<Ceilings>,
    /// Its build, and what it ran on.
    pub(super) llama_cpp: Option<String>,
    pub(super) models: Vec<ModelSpeed>,
    pub(super) notes: Vec<String>,
}

/// What kernels reach that do nothing but read, or nothing but multiply.
#[derive(Debug, Default, Serialize)]
pub(super) struct Ceilings {
    pub reading_gbs: f64,
    /// By family.
    pub tflops: BTreeMap<String, f64>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct ModelSpeed {
    pub name: String,
    pub layers: usize,
    /// Each job, and its variant.
    pub variants: Vec<[String; 2]>,
    pub tests: Vec<Test>,
    pub kernels: Vec<KernelShare>,
}

/// In tokens a second, over all sequences.
#[derive(Debug, Serialize)]
pub(super) struct Test {
    pub test: String,
    pub tps: f64,
    pub predicted_tps: f64,
    pub llama_cpp_tps: Option<f64>,
    #[serde(skip)]
    pub trial: Trial,
}

#[derive(Debug, Serialize)]
pub(super) struct KernelShare {
    pub test: String,
    pub kernel: String,
    pub us_per_layer: f64,
    pub share_of_time: f64,
    /// Only matmuls and attention have one.
    pub rate: Option<f64>,
    pub unit: &'static str,
    pub share_of_ceiling: Option<f64>,
}

/// With three significant digits, or more before the point.
fn figure(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn line(f: &mut Formatter<'_>, text: fmt::Arguments) -> fmt::Result {
    writeln!(f, "    {}", text.to_string().trim_end())
}

impl Display for ModelSpeed {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n  {} layers of {}, with random weights", self.layers, self.name)?;
        self.variants.iter().try_for_each(|[job, variant]| line(f, format_args!("{job:26}{variant}")))?;
        writeln!(f)?;
        line(
            f,
            format_args!("{:16}{:>10}{:>11}{:>11}{:>7}", "tokens/s", "measured", "predicted", "llama.cpp", "ratio"),
        )?;
        for Test { test, tps, predicted_tps, llama_cpp_tps, .. } in &self.tests {
            let (peer, ratio) =
                llama_cpp_tps.map(|peer| (figure(peer), format!("{:.2}", tps / peer))).unwrap_or_default();
            line(f, format_args!("{test:16}{:>10}{:>11}{peer:>11}{ratio:>7}", figure(*tps), figure(*predicted_tps)))?;
        }
        writeln!(f)?;
        if self.kernels.is_empty() {
            return line(f, format_args!("kernels were not timed, because the device has no timestamps"));
        }
        line(
            f,
            format_args!(
                "{:16}{:38}{:>10}{:>9}{:>18}{:>12}",
                "test", "kernel", "us/layer", "of time", "rate", "of ceiling"
            ),
        )?;
        for KernelShare { test, kernel, us_per_layer, share_of_time, rate, unit, share_of_ceiling } in &self.kernels {
            let (time, share) = (figure(*us_per_layer), percent(*share_of_time));
            let rate = rate.map(|rate| format!("{} {unit}", figure(rate))).unwrap_or_default();
            let of_ceiling = share_of_ceiling.map(percent).unwrap_or_default();
            line(f, format_args!("{test:16}{kernel:38}{time:>10}{share:>9}{rate:>18}{of_ceiling:>12}"))?;
        }
        Ok(())
    }
}

impl Display for SpeedReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.software {
            writeln!(f, "  speed     of a software driver, which says nothing of any GPU")?;
        }
        self.fragment_order.iter().try_for_each(|order| writeln!(f, "  fragments {order}"))?;
        if let Some(Ceilings { reading_gbs, tflops }) = &self.ceilings {
            let computing = Vec::from_iter(tflops.iter().map(|(family, rate)| format!("{family} {}", figure(*rate))));
            writeln!(f, "  ceilings  reading {} GB/s; {} TFLOP/s", figure(*reading_gbs), computing.join(", "))?;
        }
        self.llama_cpp
            .iter()
            .try_for_each(|peer| writeln!(f, "  llama.cpp {peer}, with the better of -fa 0 and -fa 1"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "  note      {note}"))?;
        self.models.iter().try_for_each(|model| write!(f, "{model}"))
    }
}
