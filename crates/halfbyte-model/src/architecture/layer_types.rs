//! The kind of each layer, for a model of no known family.

use crate::Result;
use crate::settings::Settings;
use serde_json::Value;

/// The config's `layer_types`, which older configs give by a rule.
pub(crate) fn layer_types(config: &Settings, layers: usize) -> Result<Vec<String>> {
    if let Some(listed) = config.get("layer_types")?.or(config.get("layers_block_type")?) {
        return Ok(listed);
    }
    if let Some(letters) = config.get::<String>("hybrid_override_pattern")? {
        let kind = |letter| if letter == '*' { "full_attention" } else { "mamba" };
        return Ok(letters.chars().map(|letter| kind(letter).into()).collect());
    }
    let number = |key| config.raw(key).and_then(Value::as_u64).map(|number| number as usize);
    let alternates = config.raw("model_type").is_some_and(|kind| kind == "gemma2");
    let sliding_period = number("sliding_window_pattern").or(alternates.then_some(2));
    let linear_period = number("full_attention_interval").or(number("attn_layer_period"));
    let others = if linear_period.is_some() { "linear_attention" } else { "sliding_attention" };
    let period = linear_period.or(sliding_period).filter(|&period| period > 0);
    let is_full = |layer: usize| {
        period.is_some_and(|period| {
            layer % period == number("attn_layer_offset").unwrap_or(period - 1)
        })
    };
    Ok((0..layers)
        .map(|layer| if is_full(layer) { "full_attention" } else { others }.into())
        .collect())
}
