//! Shell completions and the man page, both made from the flags' own descriptions.

use std::io::Write;

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;

const LAST_SECTIONS: &str = "\
.SH EXIT STATUS
0, 1 for a failure, 2 for wrong usage, or 130 when Ctrl\\-C stopped an answer outside a chat.
.SH ENVIRONMENT
.IP GGML_VK_VISIBLE_DEVICES
The cards that are used by default.
.IP \"HF_ENDPOINT, HF_TOKEN, HF_HOME, HF_HUB_OFFLINE\"
As for Hugging Face's own programs.
.IP OLLAMA_MODELS
Where Ollama keeps its models.
.SH FILES
.IP ~/.cache/vkinfer
Converted models, compiled kernels and measured speeds. All may be deleted.
.IP ~/.cache/huggingface
Downloads.
";

#[derive(Args)]
pub struct Completions {
    #[arg(value_enum)]
    shell: Shell,
}

impl Completions {
    pub fn execute(self, mut program: Command) -> Result<()> {
        // The generator would panic at a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut program, "vkinfer", &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}

/// One page, with a section for each command.
pub fn man(program: Command) -> Result<()> {
    let (mut program, out) = (program.disable_help_subcommand(true), &mut std::io::stdout().lock());
    program.build();
    let whole = Man::new(program.clone());
    for section in [Man::render_title, Man::render_name_section, Man::render_synopsis_section] {
        section(&whole, out)?;
    }
    for command in program.get_subcommands_mut() {
        writeln!(out, ".SH \"VKINFER {}\"\n.nf", command.get_name().to_uppercase())?;
        for line in command.render_long_help().to_string().lines() {
            writeln!(out, "\\&{}", line.replace('\\', "\\e").replace('-', "\\-"))?;
        }
        writeln!(out, ".fi")?;
    }
    Ok(out.write_all(LAST_SECTIONS.as_bytes())?)
}
