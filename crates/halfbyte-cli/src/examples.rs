//! The examples with which each command's help opens. Tests run them.

pub(crate) const ALL: &str = "\
Examples:
  halfbyte run HuggingFaceTB/SmolLM2-135M-Instruct \"What is a rainbow?\"
  halfbyte quantize MODEL -o model.gguf --bits 5 --self-calibrate";

pub(crate) const RUN: &str = "\
Examples:
  halfbyte run MODEL
  halfbyte run MODEL \"Summarize this.\" --file notes.txt --max-tokens 200
  halfbyte run MODEL --batch questions.jsonl --temperature 0";

pub(crate) const QUANTIZE: &str = "\
Examples:
  halfbyte quantize MODEL -o model.gguf --bits 5 --self-calibrate
  halfbyte quantize MODEL -o model-nvfp4 --calibrate sample.txt
  halfbyte quantize MODEL -o model-nf4 --format nf4 --dry-run";

pub(crate) const EVAL: &str = "\
Examples:
  halfbyte eval MODEL --text book.txt --format nvfp4,q4_0,int5
  halfbyte eval QUANTIZED --text book.txt --against MODEL";

pub(crate) const BENCH: &str = "\
Examples:
  halfbyte bench MODEL
  halfbyte bench MODEL --depth 256 --kv 8 --batch 4";

pub(crate) const INSPECT: &str = "\
Examples:
  halfbyte inspect QUANTIZED --against MODEL
  halfbyte inspect QUANTIZED --context 500";

pub(crate) const CONVERT: &str = "\
Examples:
  halfbyte convert QUANTIZED -o converted.gguf
  halfbyte convert QUANTIZED -o decoded --layout dense";

pub(crate) const COMPLETIONS: &str = "\
Examples:
  halfbyte completions bash > ~/.local/share/bash-completion/completions/halfbyte
  halfbyte completions fish > ~/.config/fish/completions/halfbyte.fish";
