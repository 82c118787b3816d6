//! Checkpoints on disk: safetensors shards, and the layouts of quantized weights in them.

mod adapter;
mod bitsandbytes;
mod compressed;
mod contents;
mod fp8;
mod fused;
mod gguf;
mod grid;
mod header;
mod ignore;
mod inventory;
mod marlin;
mod modelopt;
mod patterns;
mod reader;
mod repair;
mod rescaled;
mod shard;
mod stack;
mod storage;
mod stored;
mod tensor;
mod writer;

pub(crate) use header::{Entry, InputScales, MatrixHeader};
pub(crate) use ignore::{Exclusions, Modules};
pub(crate) use inventory::{Inventory, Item, Survey};
pub(crate) use marlin::MarlinFloors;
pub(crate) use modelopt::side_file;
pub(crate) use repair::Repair;
pub(crate) use rescaled::Factors;
pub(crate) use stack::stacked_entry;
pub(crate) use storage::{Quantized, Storage};
pub(crate) use stored::StoredMatrix;
pub(crate) use tensor::{Tensor, Values};
pub(crate) use writer::Writer;

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

type Tensors = std::collections::BTreeMap<String, Tensor>;
