//! Llama.

use crate::Result;
use crate::architecture::Spec;
use crate::architecture::builder::Builder;
use crate::architecture::gguf::GgufModel;
use serde_json::json;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    model.start(GgufModel::like_llama("llama"), &json!({"max_position_embeddings": 2048}))?;
    let attention = model.llama_attention()?.with_biases(&model.config)?;
    let mut mlp = model.llama_mlp()?;
    mlp.has_bias = model.config.flag("mlp_bias")?;
    model.refuse_window()?;
    for _ in model.windows(None, |_| false)? {
        model.add_llama_layer(attention, |model| model.dense(mlp));
    }
    model.finish()
}
