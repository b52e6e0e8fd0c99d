//! The rig file: a machine described in TOML. docs/planner.md has its fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vkinfer_gguf::Format;
use vkinfer_model::program::Target;

use crate::error::{Error, Result, check_file_size};
use crate::{Device, DeviceKind, Rated, Speeds, size};

const VERSION: i64 = 1;
const MAX_CARDS: usize = 256;
/// What drivers of real cards allow at least.
const DEFAULT_MAX_BINDING: u64 = 2 << 30;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct RigFile {
    version: Option<i64>,
    host: Entry,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    device: Vec<Entry>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Option<String>,
    count: Option<usize>,
    pci_address: Option<String>,
    memory: Size,
    reserve: Option<Size>,
    display: Option<bool>,
    integrated: Option<bool>,
    bandwidth_gbs: f64,
    tflops: f64,
    int8_tops: Option<f64>,
    /// These two are accepted and not used: no kernel's speed depends on them.
    fp16_tflops: Option<f64>,
    shared_memory: Option<Size>,
    link_gbs: Option<f64>,
    max_binding: Option<Size>,
    measured: Option<Measured>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Measured {
    weights_gbs: Option<f64>,
    cache_gbs: Option<f64>,
    prefill_tflops: Option<f64>,
    dispatch_us: Option<f64>,
    hop_us: Option<f64>,
    exchange_us: Option<f64>,
    link_gbs: Option<f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    format_gbs: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(try_from = "toml::Value", into = "String")]
struct Size(u64);

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> std::result::Result<Size, String> {
        size::parse(&value.as_str().map_or_else(|| value.to_string(), Into::into)).map(Size)
    }
}

impl From<Size> for String {
    fn from(size: Size) -> String {
        size::exact(size.0)
    }
}

impl Entry {
    fn device(&self, name: &str, kind: DeviceKind) -> std::result::Result<Device, String> {
        let measured = self.measured.clone().unwrap_or_default();
        let link_gbs =
            self.link_gbs.or((kind != DeviceKind::Card).then_some(self.bandwidth_gbs)).ok_or("link_gbs is missing")?;
        let rates = [
            ("bandwidth_gbs", Some(self.bandwidth_gbs)),
            ("tflops", Some(self.tflops)),
            ("int8_tops", self.int8_tops),
            ("link_gbs", Some(link_gbs)),
            ("weights_gbs", measured.weights_gbs),
            ("cache_gbs", measured.cache_gbs),
            ("prefill_tflops", measured.prefill_tflops),
            ("link_gbs", measured.link_gbs),
        ];
        let by_format = measured.format_gbs.iter().map(|(format, rate)| (format.as_str(), Some(*rate)));
        for (field, rate) in rates.into_iter().chain(by_format) {
            if let Some(rate) = rate.filter(|rate| !(1e-6..=1e6).contains(rate)) {
                return Err(format!("{field} is {rate}, and must be from 0.000001 to 1000000"));
            }
        }
        for (field, time) in
            [("dispatch_us", measured.dispatch_us), ("hop_us", measured.hop_us), ("exchange_us", measured.exchange_us)]
        {
            if let Some(time) = time.filter(|time| !(0.0..=1e7).contains(time)) {
                return Err(format!("{field} is {time}, and must be from 0 to 10000000"));
            }
        }
        for (field, bytes) in [("memory", Some(self.memory)), ("max_binding", self.max_binding)] {
            if let Some(Size(bytes)) = bytes.filter(|bytes| bytes.0 < 1 << 20) {
                return Err(format!("{field} is only {bytes} bytes; give it a unit, as in \"8GiB\""));
            }
        }

        let Entry { bandwidth_gbs, tflops, int8_tops, .. } = *self;
        let derated = Rated { bandwidth_gbs, tflops, int8_tops, link_gbs }.derate(kind);
        // A file from a later version may name formats that this one lacks.
        let by_format =
            Format::ALL.into_iter().filter_map(|format| Some((format, *measured.format_gbs.get(&format.to_string())?)));
        let max_binding = self.max_binding.map_or(DEFAULT_MAX_BINDING, |size| size.0);
        Ok(Device {
            id: if kind == DeviceKind::Host { "cpu" } else { name }.into(),
            name: name.into(),
            pci_address: self.pci_address.clone().filter(|_| self.count.unwrap_or(1) == 1),
            driver: None,
            pool: None,
            rank: 0,
            kind,
            memory: self.memory.0,
            reserve: self.reserve.map_or(Device::default_reserve(kind, self.display == Some(true)), |size| size.0),
            target: if kind == DeviceKind::Host { Target::Host } else { Target::Device { max_binding } },
            speeds: Speeds {
                weights_gbs: measured.weights_gbs.unwrap_or(derated.weights_gbs),
                format_gbs: by_format.collect(),
                cache_gbs: measured.cache_gbs.unwrap_or(derated.cache_gbs),
                prefill_tflops: measured.prefill_tflops.unwrap_or(derated.prefill_tflops),
                dispatch_us: measured.dispatch_us.unwrap_or(derated.dispatch_us),
                hop_us: measured.hop_us.unwrap_or(derated.hop_us),
                exchange_us: measured.exchange_us,
                link_gbs: measured.link_gbs.unwrap_or(derated.link_gbs),
            },
        })
    }

    /// Rated figures are required, and a driver reports none, so the achieved ones stand in for them.
    fn of(device: &Device) -> Entry {
        let speeds = &device.speeds;
        let round = |value: f64| format!("{value:.3e}").parse().unwrap_or(value);
        Entry {
            name: Some(device.name.clone()),
            pci_address: device.pci_address.clone(),
            memory: Size(device.memory),
            reserve: Some(Size(device.reserve)),
            integrated: (device.kind == DeviceKind::Integrated).then_some(true),
            bandwidth_gbs: round(speeds.weights_gbs),
            tflops: round(speeds.prefill_tflops),
            link_gbs: (!device.is_host()).then(|| round(speeds.link_gbs)),
            max_binding: match device.target {
                Target::Host => None,
                Target::Device { max_binding } => Some(Size(max_binding)),
            },
            measured: Some(Measured {
                weights_gbs: Some(round(speeds.weights_gbs)),
                cache_gbs: Some(round(speeds.cache_gbs)),
                prefill_tflops: Some(round(speeds.prefill_tflops)),
                dispatch_us: Some(round(speeds.dispatch_us)),
                hop_us: Some(round(speeds.hop_us)),
                exchange_us: speeds.exchange_us.map(round),
                link_gbs: Some(round(speeds.link_gbs)),
                format_gbs: speeds.format_gbs.iter().map(|(format, &rate)| (format.to_string(), round(rate))).collect(),
            }),
            ..Entry::default()
        }
    }
}

/// The cards in the file's order, then the host.
pub fn parse(text: &str) -> Result<Vec<Device>> {
    check_file_size(text)?;
    let invalid = |error: toml::de::Error| Error::File(error.to_string().trim_end().into());
    let table: toml::Table = text.parse().map_err(invalid)?;
    if let Some(version) = table.get("version").filter(|version| version.as_integer() != Some(VERSION)) {
        return Err(Error::File(format!(
            "it is version {version}, and this vkinfer reads rig files of version {VERSION}"
        )));
    }
    let file: RigFile = toml::from_str(text).map_err(invalid)?;
    let mut devices = Vec::new();
    for (number, entry) in (1..).zip(&file.device) {
        let name =
            entry.name.as_deref().map(str::trim).filter(|name| !name.is_empty() && !name.contains(char::is_control));
        let name = name.ok_or_else(|| Error::File(format!("device {number} needs a name of one line")))?;
        let (kind, count) = (
            if entry.integrated == Some(true) { DeviceKind::Integrated } else { DeviceKind::Card },
            entry.count.unwrap_or(1),
        );
        if count > MAX_CARDS - devices.len() {
            return Err(Error::File(format!("it has more than {MAX_CARDS} cards")));
        }
        if name.eq_ignore_ascii_case("cpu") {
            return Err(Error::File("a device cannot be named cpu; describe the CPU under [host]".into()));
        }
        let device = entry.device(name, kind).map_err(|problem| Error::File(format!("{name}: {problem}")))?;
        devices.extend(std::iter::repeat_n(device, count));
    }
    let host = file.host.device(file.host.name.as_deref().unwrap_or("cpu"), DeviceKind::Host);
    devices.push(host.map_err(|problem| Error::File(format!("host: {problem}")))?);
    Device::share_host_memory(&mut devices);
    Device::number_repeats(&mut devices);
    Ok(devices)
}

pub fn write(host: &Device, cards: &[Device]) -> Result<String> {
    let file = RigFile { version: Some(VERSION), host: Entry::of(host), device: cards.iter().map(Entry::of).collect() };
    let text = toml::to_string(&file).map_err(|error| Error::File(error.to_string()))?;
    Ok(format!("# Measured by `vkinfer devices --save`. The rated figures repeat the measured ones.\n{text}"))
}
