//! Checkpoints on disk: safetensors shards, and the layouts of quantized weights in them.

mod bitsandbytes;
mod compressed;
mod ignore;
mod layout;
mod modelopt;
mod reader;
mod scheme;
mod storage;
mod stored;
mod tensor;
mod writer;

pub(crate) use ignore::Exclusions;
pub use layout::Layout;
pub(crate) use modelopt::{SIDE_FILE, adopt_side_file, side_file};
pub(crate) use reader::Checkpoint;
pub(crate) use scheme::float_type;
pub use scheme::{Part, Scheme};
pub(crate) use storage::{Quantized, Sketch, Storage};
pub(crate) use stored::{Contents, Stored, unequal_fused_scales};
pub(crate) use tensor::{Tensor, Values};
pub(crate) use writer::{Entry, Writer};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

type Tensors = std::collections::BTreeMap<String, Tensor>;
