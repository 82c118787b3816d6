//! Checkpoints on disk: safetensors shards, and the layouts of quantized weights in them.

mod ignore;
mod layout;
mod reader;
mod scheme;
mod tensor;
mod writer;

pub use layout::Layout;
pub(crate) use layout::Storage;
pub(crate) use reader::Checkpoint;
pub(crate) use scheme::float_type;
pub use scheme::{Part, Scheme};
pub(crate) use tensor::Tensor;
pub(crate) use writer::{Entry, Writer};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
