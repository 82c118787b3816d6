//! `halfbyte convert`

use crate::console::Console;
use crate::options::{Common, Destination, usage_error};
use crate::quantize::print_report;
use halfbyte_model::convert;
use std::sync::Arc;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    destination: Destination,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    let output = arguments.destination.output();
    if output.layout.is_none()
        && output.path.extension().is_none_or(|end| !end.eq_ignore_ascii_case("gguf"))
    {
        return Err(usage_error("give --layout, or an output that ends in .gguf"));
    }
    let (cpu, source) = arguments.common.open(console)?;
    print_report(&convert(&cpu, &source, &output)?, &output, arguments.common.json)
}
