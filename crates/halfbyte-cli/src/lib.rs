//! The `halfbyte` command line.

mod bench;
mod console;
mod convert;
mod eval;
mod examples;
mod inspect;
mod options;
mod plot;
mod prompt;
mod quantize;
mod run;
mod signals;
mod terminal;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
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
    #[command(before_help = examples::RUN)]
    Run(run::Arguments),
    /// Write a quantized checkpoint with its config and tokenizer
    #[command(before_help = examples::QUANTIZE)]
    Quantize(quantize::Arguments),
    /// Measure perplexity, and the distance from the unquantized model
    #[command(before_help = examples::EVAL)]
    Eval(eval::Arguments),
    /// Measure prefill and decode speed
    #[command(before_help = examples::BENCH)]
    Bench(bench::Arguments),
    /// Show what a checkpoint holds, and check it for faults
    #[command(before_help = examples::INSPECT)]
    Inspect(inspect::Arguments),
    /// Write the same codes in another layout
    #[command(before_help = examples::CONVERT)]
    Convert(convert::Arguments),
    /// Print a script that completes commands and options in a shell
    #[command(before_help = examples::COMPLETIONS)]
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

/// The examples come right after what a command does.
const HELP_TEMPLATE: &str = "{about}\n\n{before-help}{usage-heading} {usage}\n\n{all-args}";

fn definition() -> clap::Command {
    let commands = Arguments::command().before_help(examples::ALL).help_template(HELP_TEMPLATE);
    commands.mut_subcommands(|command| command.help_template(HELP_TEMPLATE))
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // Given a closed pipe, the generator would panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut definition(), "halfbyte", &mut script);
    console::print(String::from_utf8(script)?)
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
    let matches = definition().try_get_matches_from(arguments)?;
    let command = Arguments::from_arg_matches(&matches)?.command;
    signals::handle(console)?;
    match command {
        Command::Run(arguments) => run::execute(&arguments, console),
        Command::Quantize(arguments) => quantize::execute(&arguments, console),
        Command::Eval(arguments) => eval::execute(&arguments, console),
        Command::Bench(arguments) => bench::execute(&arguments, console),
        Command::Inspect(arguments) => inspect::execute(&arguments, console),
        Command::Convert(arguments) => convert::execute(&arguments, console),
        Command::Completions { shell } => print_completions(shell),
    }
}
