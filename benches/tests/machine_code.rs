//! What RADV makes of the kernels for four AMD cards. Without that driver these tests are reported as ignored,
//! or under `CI=true` fail.

use std::path::Path;

use libtest_mimic::{Arguments, Trial};
use sha2::{Digest, Sha256};
use vkinfer_benches::amd::{self, CHIPS, Usage};
use vkinfer_benches::{assembly, usual};
use vkinfer_gguf::Format;
use vkinfer_vulkan::kernels::Kernel;
use vkinfer_vulkan::{Card, Compiler, SHADERS};

/// Compiling every kernel takes minutes for each chip. So `tests/compiled/CHIP.txt` has a digest of each module that was
/// found clean, which covers its SPIR-V, its constants and the driver. Of such a module only one kernel is compiled again.
/// `UPDATE_EXPECT=1` writes the digests.
fn nothing_spills_or_overfills(chip: &str, card: &Card) {
    let kernels = Vec::from_iter(amd::choosable_kernels(card, false).unwrap());
    assert!(kernels.len() > 500);
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/compiled/{chip}.txt"));
    let (known, mut digests) = (std::fs::read_to_string(&path).unwrap_or_default(), String::new());
    let (mut compiler, mut faults) = (Compiler::new(card, false).unwrap(), Vec::new());
    for kernels in kernels.chunk_by(|a, b| a.module == b.module) {
        let line = digest(card, kernels);
        for kernel in if known.contains(&line) { &kernels[..1] } else { kernels } {
            let usage = Usage::of(&compiler.compile(kernel).unwrap()).unwrap();
            if usage.spills > 0 || usage.shared_bytes > card.features.shared_memory as u64 {
                faults.push(format!("{kernel}: {usage:?}"));
            }
        }
        digests += &line;
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    if std::env::var_os("UPDATE_EXPECT").is_some() {
        std::fs::write(path, digests).unwrap();
    }
}

/// Of all that decides the machine code of one module's kernels. Names and comments in the shader do not.
fn digest(card: &Card, kernels: &[Kernel]) -> String {
    const DEBUG_OPCODES: std::ops::RangeInclusive<u32> = 2..=8;
    let module = SHADERS.iter().find(|module| module.name == kernels[0].module).unwrap();
    let (code, mut hash) = (module.code(), Sha256::new_with_prefix(format!("{} {kernels:?}", card.driver)));
    let mut rest = &code[5..];
    while let Some(words) = rest.first().and_then(|first| rest.split_off(..(first >> 16) as usize)) {
        if !DEBUG_OPCODES.contains(&(words[0] & 0xffff)) {
            words.iter().for_each(|word| hash.update(word.to_le_bytes()));
        }
    }
    format!("{} {}\n", module.name, String::from_iter(hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}"))))
}

fn hot_loops_are_tight(_: &str, card: &Card) {
    let mut compiler = Compiler::new(card, true).unwrap();
    for (format, most) in [(Format::Q4_0, 1.5), (Format::Q8_0, 1.0), (Format::Q4_K, 2.0), (Format::Q6_K, 2.5)] {
        let dispatch = usual::square_matmul(card, format, 1).unwrap();
        let compiled = compiler.compile(&dispatch.kernel).unwrap();
        let count = usual::instructions_per_weight(&dispatch.kernel, assembly::hot_loop(&compiled.assembly).unwrap());
        assert!(count.unwrap() <= most, "{format}: {count:?}");
        assert!(
            Usage::of(&compiled).unwrap().waves_per_simd >= 4 && usual::subgroups(card, &dispatch) >= 240,
            "{format}"
        );

        let compiled = compiler.compile(&usual::square_matmul(card, format, 512).unwrap().kernel).unwrap();
        let hot = assembly::hot_loop(&compiled.assembly).unwrap();
        assert!(100 * hot.multiplying >= 55 * hot.vector, "{format}: {hot:?}");
    }
}

/// One trip takes 64 tokens of four heads' keys and values, over four subgroups.
fn decoding_attention_is_tight(_: &str, card: &Card) {
    let mut compiler = Compiler::new(card, true).unwrap();
    let fused =
        usual::other_kernels(card).unwrap().into_iter().filter(|kernel| kernel.module.starts_with("attend.fused"));
    let compiled = Vec::from_iter(fused.map(|kernel| compiler.compile(&kernel).unwrap()));
    assert_eq!(compiled.len(), 2, "one for each cache");
    for (compiled, most) in compiled.iter().zip([700, 800]) {
        let hot = assembly::hot_loop(&compiled.assembly).unwrap();
        assert!(hot.instructions <= most && 100 * hot.multiplying >= 45 * hot.vector, "{hot:?}");
        assert!(Usage::of(compiled).unwrap().waves_per_simd >= 2);
    }
}

type Check = fn(&str, &Card);

const CHECKS: [(&str, Check, &[&str]); 3] = [
    ("nothing_spills_or_overfills", nothing_spills_or_overfills, &CHIPS),
    ("hot_loops_are_tight", hot_loops_are_tight, &["vega20"]),
    ("decoding_attention_is_tight", decoding_attention_is_tight, &["vega20"]),
];

fn main() {
    if let Some((chip, card)) = amd::pretended().unwrap() {
        let name = std::env::args().nth(1).unwrap();
        return CHECKS.iter().find(|(own, ..)| *own == name).unwrap().1(&chip, &card);
    }
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let trial = |name: &'static str, chip: &'static str| {
        let run = move || {
            let output = amd::again_for(chip, None)?.arg(name).output()?;
            if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
        };
        Trial::test(format!("{chip}::{name}"), run).with_ignored_flag(amd::driver().is_none() && !is_ci)
    };
    let trials = CHECKS.iter().flat_map(|(name, _, chips)| chips.iter().map(move |chip| trial(name, chip)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
