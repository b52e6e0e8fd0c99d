//! The rig file: a machine described in TOML. docs/planner.md has its fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vkinfer_gguf::Format;
use vkinfer_model::program::Target;

use crate::catalogue::typed::{self, Item, Named};
use crate::error::{Error, Result, check_file_size};
use crate::link::Link;
use crate::words::{GB_PER_SECOND, TERA_OPERATIONS, figure};
use crate::{Device, DeviceKind, Rated, Speeds, size};

const VERSION: i64 = 1;
const MAX_CARDS: usize = 256;
/// What drivers of real cards allow at least.
const DEFAULT_MAX_BINDING: u64 = 2 << 30;
/// For a host of which nothing is said: GiB, GB/s and TFLOP/s of a desktop with two channels of DDR4.
const USUAL_HOST: (u64, f64, f64) = (64, 50.0, 0.5);

pub struct Rig {
    /// The cards in their order, then the host.
    pub devices: Vec<Device>,
    /// What was assumed, and what looks wrong.
    pub notes: Vec<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct RigFile {
    version: Option<i64>,
    host: Option<Entry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    device: Vec<Entry>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Option<String>,
    count: Option<usize>,
    pci_address: Option<String>,
    memory: Option<Size>,
    reserve: Option<Size>,
    display: Option<bool>,
    integrated: Option<bool>,
    #[serde(alias = "bandwidth")]
    bandwidth_gbs: Option<Figure>,
    tflops: Option<Figure>,
    int8_tops: Option<Figure>,
    /// These two are accepted and not used: no kernel's speed depends on them.
    fp16_tflops: Option<Figure>,
    shared_memory: Option<Size>,
    #[serde(alias = "link")]
    link_gbs: Option<Figure>,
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

#[derive(Clone, Deserialize, Serialize)]
#[serde(untagged, expecting = "expected a number, or a figure with its unit in quotes")]
enum Figure {
    Number(f64),
    Text(String),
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

impl Figure {
    fn read(&self, field: &str, units: &[(&str, f64)]) -> std::result::Result<f64, String> {
        match self {
            Figure::Number(value) => Ok(*value),
            Figure::Text(text) => {
                figure(text, units).ok_or_else(|| format!("{field} is {text:?}; write a number of {}", units[0].0))
            }
        }
    }

    fn link(&self) -> std::result::Result<Link, String> {
        match self {
            Figure::Text(text) => Link::parse(text),
            Figure::Number(gbs) => Ok(Link::of_gbs(*gbs)),
        }
    }
}

/// Figures that no real device has, but would have in another unit.
fn doubts(Rated { bandwidth_gbs, tflops, int8_tops, link_gbs }: Rated, memory: u64) -> impl Iterator<Item = String> {
    let figures = [
        ("bandwidth_gbs", "GB/s", bandwidth_gbs, 5.0..10_000.0),
        ("tflops", "TFLOP/s", tflops, 0.03..300.0),
        ("int8_tops", "TOPS", int8_tops.unwrap_or(1.0), 0.2..5000.0),
        ("link_gbs", "GB/s", if link_gbs == bandwidth_gbs { 1.0 } else { link_gbs }, 0.1..200.0),
        ("memory", "GiB", memory as f64 / f64::from(1 << 30), 0.1..4097.0),
    ];
    figures.into_iter().filter(|(.., value, usual)| !usual.contains(value)).map(|(field, unit, value, usual)| {
        format!(
            "{field} is {value} {unit}, which looks a thousand times too {}",
            if value < usual.start { "low" } else { "high" }
        )
    })
}

fn gibibytes(gib: f64) -> Size {
    Size((gib * f64::from(1 << 30)) as u64)
}

impl Entry {
    fn missing(&self, kind: DeviceKind) -> Vec<&'static str> {
        let has_link = self.link_gbs.is_some() || kind != DeviceKind::Card;
        let fields = [
            ("memory", self.memory.is_some()),
            ("bandwidth_gbs", self.bandwidth_gbs.is_some()),
            ("tflops", self.tflops.is_some()),
            ("link_gbs", has_link),
        ];
        fields.into_iter().filter(|(_, is_given)| !is_given).map(|(field, _)| field).collect()
    }

    fn kind(&self) -> DeviceKind {
        if self.integrated == Some(true) { DeviceKind::Integrated } else { DeviceKind::Card }
    }

    /// Takes what it lacks from the catalogue. An integrated GPU may use the host's memory.
    fn completed(
        self,
        Named { card, count, gib, slot }: Named,
        host: &Entry,
        notes: &mut Vec<String>,
    ) -> std::result::Result<Entry, String> {
        let own = card.pcie.as_deref().map(Link::parse).transpose()?.unwrap_or_default().in_slot(slot);
        let link = own.in_slot(self.link_gbs.as_ref().map(Figure::link).transpose()?.unwrap_or_default());
        let memory = self.memory.or(gib.or(card.gib).map(gibibytes)).or(host.memory);
        let (name, count) = (card.full_name(), self.count.unwrap_or(1).saturating_mul(count * card.gpus.unwrap_or(1)));
        let entry = Entry {
            count: Some(count),
            memory,
            integrated: self.integrated.or(Some(card.integrated)),
            bandwidth_gbs: self.bandwidth_gbs.or(Some(Figure::Number(card.gbs))),
            tflops: self.tflops.or(Some(Figure::Number(card.tflops))),
            int8_tops: self.int8_tops.or(card.int8_tops().map(Figure::Number)),
            link_gbs: link.gbs().map(Figure::Number),
            name: Some(card.name.clone()),
            ..self
        };
        let size = size::show(memory.unwrap_or_default().0);
        let unusual = card
            .gib
            .filter(|&sold| memory.is_some_and(|size| size.0 != gibibytes(sold).0))
            .map(|sold| format!(" (it is sold with {sold})"));
        let link = link.gbs().map_or(String::new(), |_| format!(", {link}"));
        let note = card.note.as_ref().map_or(String::new(), |note| format!(". {note}"));
        let each = if count > 1 { " each" } else { "" };
        notes.push(format!("{count}x {name}: {size}{each}{}{link}{note}", unusual.unwrap_or_default()));
        Ok(entry)
    }

    /// For a card of a rig file, which is looked up only if a figure is missing.
    fn looked_up(self, host: &Entry, notes: &mut Vec<String>) -> std::result::Result<Entry, String> {
        let missing = self.missing(self.kind());
        let is_partial_link =
            self.link_gbs.as_ref().is_some_and(|link| link.link().is_ok_and(|link| link.gbs().is_none()));
        let name = self.name.clone().unwrap_or_default();
        if missing.is_empty() && !is_partial_link {
            if let Some(Named { count, .. }) =
                typed::parse_named(&name).ok().filter(|named| named.count > 1 && self.count.is_none())
            {
                notes.push(format!(
                    "{name} has all its figures, so it is one card of that name; count = {count} makes more"
                ));
            }
            return Ok(self);
        }
        let sized = self.memory.map(|size| format!("{}GB each {name}", size.0 >> 30));
        let named = typed::parse_named(&name)
            .or_else(|problem| sized.and_then(|name| typed::parse_named(&name).ok()).ok_or(problem));
        let lacking = if missing.is_empty() { "part of its link".into() } else { missing.join(", ") };
        self.completed(named.map_err(|problem| format!("it lacks {lacking}, and {problem}"))?, host, notes)
    }

    fn device(&self, name: &str, kind: DeviceKind, notes: &mut Vec<String>) -> std::result::Result<Device, String> {
        let (Some(Size(memory)), Some(bandwidth), Some(tflops)) = (self.memory, &self.bandwidth_gbs, &self.tflops)
        else {
            return Err(format!("it lacks {}", self.missing(kind).join(", ")));
        };
        let (measured, bandwidth_gbs) =
            (self.measured.clone().unwrap_or_default(), bandwidth.read("bandwidth_gbs", &GB_PER_SECOND)?);
        let link_gbs =
            self.link_gbs.as_ref().map(Figure::link).transpose()?.and_then(Link::gbs).unwrap_or(bandwidth_gbs);
        let int8_tops = self.int8_tops.as_ref().map(|tops| tops.read("int8_tops", &TERA_OPERATIONS)).transpose()?;
        let rated @ Rated { tflops, .. } =
            Rated { bandwidth_gbs, tflops: tflops.read("tflops", &TERA_OPERATIONS)?, int8_tops, link_gbs };
        let rates = [
            ("bandwidth_gbs", Some(bandwidth_gbs)),
            ("tflops", Some(tflops)),
            ("int8_tops", int8_tops),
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
        for (field, bytes) in [("memory", self.memory), ("max_binding", self.max_binding)] {
            if let Some(Size(bytes)) = bytes.filter(|bytes| bytes.0 < 1 << 20) {
                return Err(format!("{field} is only {bytes} bytes; give it a unit, as in \"8GiB\""));
            }
        }

        if measured.weights_gbs.is_none() {
            notes.extend(doubts(rated, memory).map(|doubt| format!("{name}: {doubt}")));
        }
        let derated = rated.derate(kind);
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
            memory,
            reserve: self.reserve.map_or(Device::default_reserve(kind, self.display == Some(true)), |size| size.0),
            target: if kind == DeviceKind::Host { Target::Host } else { Target::device(max_binding) },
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
            memory: Some(Size(device.memory)),
            reserve: Some(Size(device.reserve)),
            integrated: (device.kind == DeviceKind::Integrated).then_some(true),
            bandwidth_gbs: Some(Figure::Number(round(speeds.weights_gbs))),
            tflops: Some(Figure::Number(round(speeds.prefill_tflops))),
            link_gbs: (!device.is_host()).then(|| Figure::Number(round(speeds.link_gbs))),
            max_binding: match device.target {
                Target::Host => None,
                Target::Device { max_binding, .. } => Some(Size(max_binding)),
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

/// As [`read`], without the notes.
pub fn parse(text: &str) -> Result<Vec<Device>> {
    read(text).map(|rig| rig.devices)
}

pub fn read(text: &str) -> Result<Rig> {
    check_file_size(text)?;
    let invalid = |error: toml::de::Error| Error::File(error.to_string().trim_end().into());
    let table: toml::Table = text.parse().map_err(invalid)?;
    if let Some(version) = table.get("version").filter(|version| version.as_integer() != Some(VERSION)) {
        return Err(Error::File(format!(
            "it is version {version}, and this vkinfer reads rig files of version {VERSION}"
        )));
    }
    let file: RigFile = toml::from_str(text).map_err(invalid)?;
    let mut notes = Vec::new();
    let host = file.host.unwrap_or_else(|| host_with(None, None, &mut notes));
    let mut cards = Vec::new();
    for (number, entry) in (1..).zip(file.device) {
        let name =
            entry.name.as_deref().map(str::trim).filter(|name| !name.is_empty() && !name.contains(char::is_control));
        cards.push(match name.map(String::from) {
            None => Err(format!("device {number} needs a name of one line")),
            Some(name) if name.eq_ignore_ascii_case("cpu") => {
                Err("a device cannot be named cpu; describe the CPU under [host]".into())
            }
            Some(name) => entry.looked_up(&host, &mut notes).map_err(|problem| format!("{name}: {problem}")),
        });
    }
    assemble(cards, &host, notes).map_err(Error::File)
}

/// From a list such as `2x Tesla P40, RTX 3060 12GB@3.0x4, 128GB RAM`.
pub fn of_cards(list: &str) -> Result<Rig> {
    let (items, mut notes) = (typed::parse_list(list).map_err(Error::Request)?, Vec::new());
    let ram = items.iter().find_map(|item| if let Item::Ram(gib, gbs) = *item { Some((gib, gbs)) } else { None });
    // An APU's memory is the system's.
    let of_apu = items.iter().find_map(|item| {
        if let Item::Cards(named) = item { named.gib.filter(|_| named.card.integrated) } else { None }
    });
    let host = host_with(ram.unwrap_or_default().0.or(of_apu), ram.unwrap_or_default().1, &mut notes);
    let named = items.into_iter().filter_map(|item| if let Item::Cards(named) = item { Some(named) } else { None });
    let cards = named.map(|named| Entry::default().completed(named, &host, &mut notes)).collect();
    assemble(cards, &host, notes).map_err(Error::Request)
}

fn host_with(gib: Option<f64>, gbs: Option<f64>, notes: &mut Vec<String>) -> Entry {
    let assumed = if gib.and(gbs).is_some() { "" } else { ", as far as nothing else is said" };
    let (gib, gbs) = (gib.unwrap_or(USUAL_HOST.0 as f64), gbs.unwrap_or(USUAL_HOST.1));
    notes.push(format!("the host has {gib} GiB of RAM at {gbs:.0} GB/s{assumed}"));
    let [bandwidth_gbs, tflops] = [gbs, USUAL_HOST.2].map(|value| Some(Figure::Number(value)));
    Entry { memory: Some(gibibytes(gib)), bandwidth_gbs, tflops, ..Entry::default() }
}

/// Reports every device's problem at once.
fn assemble(
    cards: Vec<std::result::Result<Entry, String>>,
    host: &Entry,
    mut notes: Vec<String>,
) -> std::result::Result<Rig, String> {
    let (mut devices, mut problems) = (Vec::new(), Vec::new());
    for entry in cards {
        let counted = entry.and_then(|entry| {
            let name = entry.name.as_deref().unwrap_or_default().trim();
            let device =
                entry.device(name, entry.kind(), &mut notes).map_err(|problem| format!("{name}: {problem}"))?;
            Ok((device, entry.count.unwrap_or(1)))
        });
        match counted {
            Ok((_, count)) if count > MAX_CARDS - devices.len() => {
                return Err(format!("it has more than {MAX_CARDS} cards"));
            }
            Ok((device, count)) => devices.extend(std::iter::repeat_n(device, count)),
            Err(problem) => problems.push(problem),
        }
    }
    match host.device(host.name.as_deref().unwrap_or("cpu"), DeviceKind::Host, &mut notes) {
        Ok(host) => devices.push(host),
        Err(problem) => problems.push(format!("host: {problem}")),
    }
    Device::share_host_memory(&mut devices);
    Device::number_repeats(&mut devices);
    if problems.is_empty() {
        Ok(Rig { devices, notes })
    } else {
        Err(problems[..problems.len().min(MAX_CARDS)].join("\n"))
    }
}

pub fn write(host: &Device, cards: &[Device]) -> Result<String> {
    let file =
        RigFile { version: Some(VERSION), host: Some(Entry::of(host)), device: cards.iter().map(Entry::of).collect() };
    let text = toml::to_string(&file).map_err(|error| Error::File(error.to_string()))?;
    Ok(format!("# Measured by `vkinfer devices --save`. The rated figures repeat the measured ones.\n{text}"))
}
