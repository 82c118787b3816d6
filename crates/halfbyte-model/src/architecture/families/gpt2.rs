//! GPT-2: learned positions, LayerNorm, GELU, and `Conv1D` layers that have a row per input.

use crate::Result;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::{Builder, MAX_WIDTH, NormKind, Outline};
use crate::architecture::gguf::GgufModel;
use crate::architecture::{Epilogue, FeedForward, Heads, Layer, Mixer, Mlp, ProductId, Role, Spec};
use serde_json::json;

const OUTLINE: Outline = Outline {
    hidden: "n_embd",
    layers: "n_layer",
    context: "n_positions",
    epsilon: "layer_norm_epsilon",
    bases: &["transformer.", ""],
    layer_list: "h",
    embedding: "wte",
    final_norm: ("ln_f", "output_norm"),
};

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    let defaults = json!({
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": true,
        "scale_attn_weights": true,
    });
    model.norm_kind = NormKind::Layer;
    model.start_as(
        OUTLINE,
        GgufModel { hides_scales: true, ..GgufModel::named("gpt2") },
        &defaults,
    )?;
    let hidden = model.hidden;
    let heads = model.count("n_head")?;
    if !hidden.is_multiple_of(heads) {
        return Err(model.config.invalid("n_head", format!("it must divide {hidden}")));
    }
    let width = model.config.count("n_inner", Some(4 * hidden), MAX_WIDTH)?;
    let activations = [json!("gelu_new"), json!("gelu_pytorch_tanh")];
    model.config.allow_only("activation_function", &activations)?;
    let scales_by_size = model.config.flag("scale_attn_weights")?;
    let scales_by_depth = model.config.flag("scale_attn_by_inverse_layer_idx")?;
    model.gguf.refuse_if(!scales_by_size || scales_by_depth, "this attention scaling");
    model.gguf.set_count("feed_forward_length", width);
    model.gguf.set_count("attention.head_count", heads);

    let shape = [model.context, hidden];
    let positions = model.weight("wpe.weight", "position_embd.weight", &shape, Role::Positions);
    for index in 0..model.layer_count {
        let mut options =
            AttentionOptions::new(Heads { queries: heads, keys: heads, size: hidden / heads });
        if !scales_by_size {
            options.scale = 1.0;
        }
        if scales_by_depth {
            options.scale /= (index + 1) as f32;
        }
        model.enter_layer(index);
        let norms = model.two_norms("ln_1", ("ln_2", "ffn_norm"));
        let input = conv1d(&mut model, "attn.c_attn", "attn_qkv", [3 * hidden, hidden]);
        let output = conv1d(&mut model, "attn.c_proj", "attn_output", [hidden, hidden]);
        let up = conv1d(&mut model, "mlp.c_fc", "ffn_up", [width, hidden]);
        let down = conv1d(&mut model, "mlp.c_proj", "ffn_down", [hidden, width]);
        model.products[up.0].epilogue = Epilogue::Gelu;
        let mixer = Mixer::Attention(options.around(input, output));
        model.layers.push(Layer::new(norms, mixer, FeedForward::Dense(Mlp { up, down })));
    }
    let mut spec = model.finish()?;
    spec.embedding.positions = Some(positions);
    Ok(spec)
}

fn conv1d(model: &mut Builder, module: &str, gguf_name: &str, shape: [usize; 2]) -> ProductId {
    let product = model.projection(module, gguf_name, shape, true);
    let id = model.weight_of(product);
    model.weights[id].shape.reverse();
    model.weights[id].transposed = true;
    product
}
