//! Compiles the kernels for four AMD cards, and tabulates registers, spills, occupancy and hot loops. Nothing is run.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use vkinfer_benches::amd::{self, CHIPS, Usage};
use vkinfer_benches::{assembly, usual};
use vkinfer_gguf::Format;
use vkinfer_vulkan::{Card, Compiler};

#[derive(Parser)]
struct Arguments {
    #[arg(long, value_delimiter = ',', default_values = CHIPS)]
    chips: Vec<String>,
    /// Every kernel that could be chosen, and not only the first choice for a 2048 by 2048 matrix. Leaves out the hot loops
    #[arg(long)]
    all: bool,
    /// Only kernels whose names contain this
    #[arg(long, default_value = "")]
    only: String,
    /// The manifest of another RADV. Matrix units, as on navi31, need Mesa 23.3 or later
    #[arg(long)]
    driver: Option<String>,
    /// Print the machine code too
    #[arg(long)]
    assembly: bool,
}

fn tabulate(chip: &str, card: &Card, arguments: &Arguments) -> Result<()> {
    let mut kernels = Vec::new();
    if arguments.all {
        kernels.extend(amd::choosable_kernels(card, true)?.into_iter().map(|kernel| (kernel, None)));
    } else {
        for (format, rows) in [1, 8, 512].into_iter().flat_map(|rows| Format::ALL.map(|format| (format, rows))) {
            let dispatch = usual::square_matmul(card, format, rows)?;
            kernels.push((dispatch.kernel.clone(), Some(usual::subgroups(card, &dispatch))));
        }
        kernels.extend(usual::other_kernels(card)?.into_iter().map(|kernel| (kernel, None)));
    }
    let mut compiler = Compiler::new(card, !arguments.all || arguments.assembly)?;
    for (kernel, subgroups) in kernels.iter().filter(|(kernel, _)| kernel.to_string().contains(&arguments.only)) {
        let compiled = compiler.compile(kernel)?;
        let Usage { vector_registers, scalar_registers, spills, shared_bytes, waves_per_simd } = Usage::of(&compiled)?;
        let hot = assembly::hot_loop(&compiled.assembly);
        let cells = [
            subgroups.map(|count| count.to_string()),
            hot.map(|hot| hot.instructions.to_string()),
            hot.and_then(|hot| usual::instructions_per_weight(kernel, hot)).map(|count| format!("{count:.2}")),
            hot.map(|hot| format!("{}%", 100 * hot.multiplying / hot.vector)),
        ];
        let cells = cells.map(Option::unwrap_or_default).join(" | ");
        println!(
            "| {chip} | {kernel} | {vector_registers} | {scalar_registers} | {spills} | {shared_bytes} | {waves_per_simd} | {cells} |"
        );
        if arguments.assembly {
            println!("{}", compiled.assembly);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some((chip, card)) = amd::pretended()? {
        return tabulate(&chip, &card, &arguments);
    }
    println!(
        "| chip | kernel | VGPRs | SGPRs | spills | shared bytes | waves per SIMD | subgroups | hot loop | per weight | multiplying |"
    );
    println!("|---|---|{}", "--:|".repeat(9));
    for chip in &arguments.chips {
        let status = amd::again_for(chip, arguments.driver.as_deref())?
            .args(std::env::args_os().skip(1))
            .status()
            .context("cannot start itself")?;
        ensure!(status.success(), "{chip} failed");
    }
    Ok(())
}
