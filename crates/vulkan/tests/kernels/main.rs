//! Every kernel and format against the scalar reference, on every Vulkan device of this machine, in NaN-filled memory
//! and under the validation layer. A test that the machine cannot run is reported as ignored.

mod arithmetic;
mod cases;
mod peers;
mod setup;
mod stage;
mod state;

use cases::{Case, cases, is_routine};
use libtest_mimic::{Arguments, Trial};
use setup::probed;
use vkinfer_vulkan::kernels::Family;
use vkinfer_vulkan::{Card, CardKind, Instance};

fn main() {
    let cards = Instance::new().and_then(|instance| instance.cards()).unwrap_or_default();
    let validating = Instance::validating().is_ok();
    let validating_matrices = Instance::new().is_ok_and(|instance| instance.can_validate_matrices());
    let (mut trials, all, runs_all) = (Vec::new(), cases(), std::env::var_os("VKINFER_ALL_TESTS").is_some());
    for index in 0..cards.len().max(1) {
        let card = cards.get(index).filter(|card| card.unusable.is_none());
        let shares = card.map(|card| card.clone().sharing_memory()).is_some_and(|card| card.is_peer_of(&card));
        for Case { name, family, emulated, test } in all.clone() {
            let runnable =
                card.is_some_and(|card| card.features.lacks(emulated.map_or(family, |_| Family::Fp16)).is_none());
            let runnable = runnable && (shares || !name.starts_with("peers"));
            // Compiling is nearly all of a software driver's time. The formats' cases run the lanes' matmuls as
            // they are shipped.
            let rolls_loops = !name.starts_with("format::") || family == Family::Coopmat;
            let run = move || {
                let cooperates = family == Family::Coopmat && emulated.is_none();
                let validate = if cooperates { validating_matrices } else { validating };
                let instance = if validate { Instance::validating() } else { Instance::new() }?;
                let card = instance.cards()?.swap_remove(index);
                let card = if cooperates { card } else { card.without("coopmat")? };
                let card =
                    if rolls_loops && card.kind == CardKind::Software { card.without("unrolling")? } else { card };
                // An old validation layer complains about the query for cooperative matrices.
                instance.take_messages();
                let card = emulated.into_iter().try_fold(card, Card::emulating)?;
                test(&if family == Family::Coopmat { probed(card) } else { card });
                assert_eq!(instance.take_messages(), Vec::<String>::new());
                Ok(())
            };
            trials.push(
                Trial::test(format!("vk{index}::{name}"), run)
                    .with_ignored_flag(!(runnable && (runs_all || is_routine(&all, &name)))),
            );
        }
    }
    // Without these the tests above are ignored, or check values alone. Under `CI=true` that is a failure.
    let has_matrices = cards.iter().any(|card| card.features.matrices.is_some());
    let needs = [
        ("a_vulkan_driver_loads", cards.iter().any(|card| card.unusable.is_none()), true),
        ("the_validation_layer_is_on", validating, true),
        ("the_validation_layer_knows_coopmat", validating_matrices, has_matrices),
    ];
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    for (name, is_met, is_required) in needs {
        let check = move || if is_met { Ok(()) } else { Err("CI=true requires it; scripts/test installs it".into()) };
        trials.push(Trial::test(name, check).with_ignored_flag(!(is_met || is_ci && is_required)));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
