//! Logs go to standard error. By default those are the server's few lines; `VKINFER_LOG` asks for more.

use anyhow::Result;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::exit::Usage;

pub fn start() -> Result<()> {
    // With standard error gone there is nobody left to tell.
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let layer = match std::env::var("VKINFER_LOG").ok().filter(|filter| !filter.is_empty()) {
        Some(filter) => lines.with_filter(parse(&filter)?).boxed(),
        None => {
            let server = Targets::new().with_target("vkinfer_server", LevelFilter::INFO);
            lines.without_time().with_level(false).with_target(false).with_filter(server).boxed()
        }
    };
    Ok(tracing_subscriber::registry().with(layer).try_init()?)
}

/// `Targets` would take a mistyped level for the name of a crate, and log nothing.
fn parse(filter: &str) -> Result<Targets, Usage> {
    let is_known = |targets: &Targets| targets.iter().all(|(target, _)| target.starts_with("vkinfer"));
    filter.replace(' ', "").parse().ok().filter(is_known).ok_or_else(|| {
        Usage(format!(
            "VKINFER_LOG is {filter:?}; give error, warn, info, debug or trace, or a list such as warn,vkinfer_scheduler=debug"
        ))
    })
}
