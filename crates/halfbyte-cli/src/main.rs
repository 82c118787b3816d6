//! The `halfbyte` program.

use std::process::ExitCode;

fn main() -> ExitCode {
    halfbyte_cli::main(std::env::args_os()).into()
}
