//! The `halfbyte` command line.

mod bench;
mod console;
mod convert;
mod eval;
mod inspect;
mod options;
mod plot;
mod prompt;
mod quantize;
mod run;
mod signals;

use clap::{Parser, Subcommand};
use console::Console;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::sync::Arc;

/// Shrinks and runs language models in 4 bits.
#[derive(Parser)]
#[command(name = "halfbyte", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or chat at a terminal
    Run(run::Arguments),
    /// Write a quantized checkpoint with its config and tokenizer
    Quantize(quantize::Arguments),
    /// Measure perplexity, and the distance from the unquantized model
    Eval(eval::Arguments),
    /// Measure prefill and decode speed
    Bench(bench::Arguments),
    /// Show what a checkpoint holds, and check it for faults
    Inspect(inspect::Arguments),
    /// Write the same codes in another layout
    Convert(convert::Arguments),
}

/// Runs a command line, the program's name first, and returns its exit code: 0 for success, 1 for
/// a bad input and 2 for bad usage. Ctrl-C ends the process.
#[doc(hidden)]
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let console = Arc::new(Console::default());
    let Err(error) = execute(arguments, &console) else { return 0 };
    console.clear();
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        let _ = usage.print();
        return if usage.use_stderr() { 2 } else { 0 };
    }
    // A reader that has seen enough, such as `head`, is no failure.
    if error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) {
        return 0;
    }
    console.error(&format!("{error:#}"));
    1
}

fn execute(
    arguments: impl IntoIterator<Item = OsString>,
    console: &Arc<Console>,
) -> anyhow::Result<()> {
    let command = Arguments::try_parse_from(arguments)?.command;
    signals::handle(console)?;
    match command {
        Command::Run(arguments) => run::execute(&arguments, console),
        Command::Quantize(arguments) => quantize::execute(&arguments, console),
        Command::Eval(arguments) => eval::execute(&arguments, console),
        Command::Bench(arguments) => bench::execute(&arguments, console),
        Command::Inspect(arguments) => inspect::execute(&arguments, console),
        Command::Convert(arguments) => convert::execute(&arguments, console),
    }
}
