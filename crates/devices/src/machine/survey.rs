//! Decides which cards are used by default, and says why the others are not. Pure, so it is tested without cards.

use vkinfer_plan::size::show;
use vkinfer_vulkan::{Card, CardKind};

use super::sysfs::PciCard;
use super::{DeviceInfo, DeviceKind};

const VENDORS: [(u32, &str, &str); 3] = [
    (0x1002, "AMD", "mesa-vulkan-drivers"),
    (0x10de, "NVIDIA", "NVIDIA's driver with its Vulkan files (nvidia_icd.json)"),
    (0x8086, "Intel", "mesa-vulkan-drivers"),
];
/// Where a card has two drivers, these give way.
const SECOND_CHOICE_DRIVERS: [&str; 3] = ["NVK", "AMD open-source", "AMD proprietary"];

/// A Vulkan device, with its PCI vendor and product.
pub(super) type Seen = (DeviceInfo, (u32, u32));

pub(super) fn describe(card: &Card) -> Seen {
    let integer_dot = match (card.features.fast_integer_dot, card.features.integer_dot) {
        (true, _) => "integer dot",
        (false, true) => "emulated integer dot",
        (false, false) => "no integer dot",
    };
    let features = [
        Some(integer_dot.into()),
        card.features.fp16.then(|| "fp16".into()),
        card.features.matrices.map(|[m, n, k]| format!("{m}x{n}x{k} cooperative matrices")),
        card.is_peer_of(card).then(|| "memory handles".into()),
        Some(format!("subgroups of {}", card.subgroup_size)),
        card.features.compute_units.map(|count| format!("{count} compute units")),
        Some(format!("{} shared", show(card.features.shared_memory as u64))),
        Some(format!("{} bindings", show(card.max_binding))),
    ];
    let info = DeviceInfo {
        id: format!("vk{}", card.index),
        name: card.name.clone(),
        kind: match card.kind {
            CardKind::Discrete => DeviceKind::Discrete,
            CardKind::Integrated => DeviceKind::Integrated,
            CardKind::Software => DeviceKind::Software,
        },
        driver: Some(card.driver.clone()),
        pci_address: card.pci_address.clone(),
        memory_bytes: Some(card.memory),
        free_bytes: card.free_memory,
        features: features.into_iter().flatten().collect(),
        reason: card.unusable.clone(),
        ..DeviceInfo::default()
    };
    (info, (card.vendor, card.product))
}

fn link_name((speed, lanes): (f64, u32)) -> String {
    let generation = 1 + [2.5, 5.0, 8.0, 16.0, 32.0].iter().filter(|&&slower| speed > slower).count();
    format!("PCIe {generation}.0 x{lanes}")
}

fn why_hidden(card: &PciCard, packages: &str, vulkan_problem: Option<&str>) -> String {
    match (card.kernel_driver.as_deref(), &card.forbidden_node) {
        (None, _) => "no kernel driver has taken it; install its driver and firmware, and see dmesg".into(),
        (Some("vfio-pci"), _) => "it is bound to vfio-pci, for a virtual machine; unbind it to use it here".into(),
        (Some("radeon"), _) => {
            "it is on the radeon kernel driver, which has no Vulkan; for a GCN 1 or 2 card, boot with \
                                radeon.si_support=0 amdgpu.si_support=1 radeon.cik_support=0 amdgpu.cik_support=1"
                .into()
        }
        (Some(driver), Some(node)) if driver != "nvidia" => format!(
            "this user cannot open /dev/dri/{node}; run `sudo usermod -aG render,video $USER` and log in again, or \
             give the container --device /dev/dri"
        ),
        _ => vulkan_problem.map_or_else(|| format!("no Vulkan driver offers it; install {packages}"), Into::into),
    }
}

/// `visible` is the value of `GGML_VK_VISIBLE_DEVICES`. Returns an entry for each of `seen`, then the hidden cards.
pub(super) fn survey(
    seen: Vec<Seen>,
    pci: &[PciCard],
    visible: Option<&str>,
    vulkan_problem: Option<&str>,
) -> Vec<DeviceInfo> {
    let (mut infos, ids): (Vec<_>, Vec<_>) = seen.into_iter().unzip();
    // A driver that gives no address is taken to list its cards in the order of the bus.
    let mut unclaimed: Vec<_> =
        pci.iter().filter(|card| infos.iter().all(|info| info.pci_address.as_ref() != Some(&card.address))).collect();
    for (index, (info, id)) in infos.iter_mut().zip(ids).enumerate() {
        let by_address = pci.iter().find(|card| info.pci_address.as_ref() == Some(&card.address));
        let mut by_kind =
            || unclaimed.iter().position(|card| (card.vendor, card.product) == id).map(|at| unclaimed.remove(at));
        if let Some(card) = if info.pci_address.is_some() { by_address } else { by_kind() } {
            (info.link, info.display) = (card.link.map(link_name), card.display);
        }
        let listed = visible.is_none_or(|list| list.split([',', ' ']).any(|entry| entry.parse() == Ok(index)));
        let software = format!("it is a software driver, slower than the CPU backend; --device {} uses it", info.id);
        let reasons =
            [(info.kind == DeviceKind::Software, software), (!listed, "GGML_VK_VISIBLE_DEVICES leaves it out".into())];
        info.reason =
            info.reason.take().or(reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason));
    }

    // Only an address tells cards apart: some drivers give equal cards one UUID.
    let gives_way = |info: &DeviceInfo| {
        SECOND_CHOICE_DRIVERS.iter().any(|name| info.driver.as_ref().is_some_and(|driver| driver.contains(name)))
    };
    for index in 0..infos.len() {
        let same_card = infos.iter().filter(|other| {
            other.reason.is_none() && other.pci_address.is_some() && other.pci_address == infos[index].pci_address
        });
        let preferred = same_card.min_by_key(|other| gives_way(other)).map(|other| other.id.clone());
        let info = &mut infos[index];
        if let Some(preferred) = preferred.filter(|preferred| *preferred != info.id) {
            info.reason.get_or_insert(format!(
                "it is the same card as {preferred}, under another driver; --device {} uses this one",
                info.id
            ));
        }
        info.used = info.reason.is_none();
    }

    // Other vendors' display devices are server consoles and virtual screens.
    infos.extend(unclaimed.into_iter().filter_map(|card| {
        let (_, vendor, packages) = VENDORS.iter().find(|(id, ..)| *id == card.vendor)?;
        Some(DeviceInfo {
            id: card.address.clone(),
            name: format!("{vendor} card {:04x}:{:04x}", card.vendor, card.product),
            kind: DeviceKind::Hidden,
            driver: card.kernel_driver.clone(),
            pci_address: Some(card.address.clone()),
            link: card.link.map(link_name),
            display: card.display,
            reason: Some(why_hidden(card, packages, vulkan_problem)),
            ..DeviceInfo::default()
        })
    }));
    infos
}

#[cfg(test)]
mod tests {
    use super::DeviceKind::{Discrete, Software};
    use super::*;

    const MI50: (u32, u32) = (0x1002, 0x66a1);

    fn seen(cards: &[(DeviceKind, &str, Option<u8>)]) -> Vec<Seen> {
        let info = |(index, &(kind, driver, bus)): (usize, &(_, &str, Option<u8>))| {
            let (id, pci_address) = (format!("vk{index}"), bus.map(|bus| pci(bus, None).address));
            (
                DeviceInfo { id, kind, driver: Some(driver.into()), pci_address, ..Default::default() },
                if kind == Software { (0x10005, 0) } else { MI50 },
            )
        };
        cards.iter().enumerate().map(info).collect()
    }

    fn pci(bus: u8, driver: Option<&str>) -> PciCard {
        let (address, kernel_driver) = (format!("0000:{bus:02x}:00.0"), driver.map(Into::into));
        PciCard { address, vendor: MI50.0, product: MI50.1, kernel_driver, link: Some((2.5, 4)), ..Default::default() }
    }

    fn used(infos: &[DeviceInfo]) -> Vec<&str> {
        infos.iter().filter(|info| info.used).map(|info| info.id.as_str()).collect()
    }

    #[test]
    fn one_card_under_two_drivers_is_one_card() {
        let cards = seen(&[
            (Discrete, "AMD open-source driver", Some(3)),
            (Discrete, "radv", Some(3)),
            (Software, "llvmpipe", None),
        ]);
        let infos = survey(cards, &[pci(3, Some("amdgpu"))], None, None);
        assert_eq!((used(&infos), infos.len(), infos[1].link.as_deref()), (vec!["vk1"], 3, Some("PCIe 1.0 x4")));
        assert!(infos[0].reason.as_ref().unwrap().contains("same card as vk1"));
        assert!(infos[2].reason.as_ref().unwrap().contains("software driver"));
    }

    #[test]
    fn eight_equal_cards_are_eight_with_or_without_addresses() {
        let buses: Vec<_> = (1..=8).map(|bus| pci(bus, Some("amdgpu"))).collect();
        for has_address in [true, false] {
            let cards: Vec<_> = (1..=8).map(|bus| (Discrete, "radv", has_address.then_some(bus))).collect();
            let infos = survey(seen(&cards), &buses, None, None);
            assert_eq!((used(&infos).len(), infos.len()), (8, 8));
            assert_eq!(used(&survey(seen(&cards), &buses, Some("1,6"), None)), ["vk1", "vk6"]);
        }
    }

    #[test]
    fn each_way_of_being_hidden_has_its_own_fix() {
        let locked = PciCard { forbidden_node: Some("renderD129".into()), ..pci(4, Some("amdgpu")) };
        let console = PciCard { vendor: 0x1a03, ..pci(9, Some("ast")) };
        let buses =
            [pci(1, None), pci(2, Some("radeon")), pci(3, Some("vfio-pci")), locked, pci(5, Some("amdgpu")), console];
        let infos = survey(Vec::new(), &buses, None, None);
        let fixes =
            ["firmware", "amdgpu.si_support=1", "virtual machine", "/dev/dri/renderD129", "mesa-vulkan-drivers"];
        assert_eq!(infos.len(), fixes.len());
        for (info, fix) in infos.iter().zip(fixes) {
            assert!(!info.used && info.reason.as_ref().unwrap().contains(fix), "{info:?}");
        }
        let no_loader = vkinfer_vulkan::Unavailable::NoLoader.to_string();
        assert!(survey(Vec::new(), &buses, None, Some(&no_loader))[4].reason.as_ref().unwrap().contains("libvulkan1"));
    }
}
