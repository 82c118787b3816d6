//! Estimates the time and memory of a calibration, from counts of its work and this machine's rates.

mod rates;

use crate::architecture::{Epilogue, Mixer, Spec};
use crate::calibration::{Sample, layer_bytes, rows_per_token};
use crate::plan::Plan;
use crate::{Effort, Encoding, Recipe, Result, Scheme};
use halfbyte::Cpu;
use rates::Rates;

/// A pass has more to do than its products, and the sample's activations do not fit the caches.
const PASS_OVERHEAD: f64 = 1.25;
/// What a multiplication of attention costs, in those of a quantized layer.
const ATTENTION_COST: f64 = 3.0;
/// A step of writing has few tokens, reads a 4-bit cache, and draws from the vocabulary.
const WRITING_OVERHEAD: f64 = 1.5;
/// High effort also holds the original model's activations, and gradients.
const HIGH_EFFORT_MEMORY: f64 = 3.0;
/// The tokens on which a mix is measured.
const MEASURED_TOKENS: f64 = 2048.0;

pub(crate) struct Estimate {
    pub(crate) seconds: f64,
    pub(crate) memory: u64,
}

/// Multiplications, summed over the model.
#[derive(Default)]
struct Counts {
    weights: f64,
    /// These four are for each token.
    products: f64,
    attention: f64,
    head: f64,
    hessians: f64,
    /// For each token, in the covariances of gradients.
    covariances: f64,
    factorizations: f64,
    /// In passing errors to other columns.
    feedback: f64,
}

/// `chooses_mix` says whether the plan stands for one that is yet to be measured.
pub(crate) fn calibration(
    cpu: &Cpu,
    plan: &Plan,
    (recipe, sample): (&Recipe, &Sample),
    chooses_mix: bool,
) -> Result<Estimate> {
    let spec = plan.inventory.spec.as_ref().expect("the family is known");
    let mut encodings = plan.quantized().filter_map(|id| plan.encoding(id));
    let usual = encodings.find(|encoding| encoding.scheme.format() == plan.format);
    let rates = Rates::measure(cpu, usual.unwrap_or(&Encoding::plain(Scheme::Nvfp4)))?;
    let ([tokens, written], len) =
        (sample.token_counts().map(|count| count as f64), sample.window_len());
    let counts = Counts::new(spec, len);
    let is_high = recipe.effort() == Effort::High;

    let pass =
        (counts.products + ATTENTION_COST * counts.attention) * rates.forward * PASS_OVERHEAD;
    let head = counts.head * rates.forward;
    let backward = 2.7 * pass
        + head
        + counts.products * rates.rough
        + 5.0 * ATTENTION_COST * counts.attention * rates.forward;
    let reading = counts.weights * rates.plain;
    let rounding = |tokens: f64, rate: f64| {
        let statistics = tokens * counts.hessians * rates.rough
            + (counts.factorizations + counts.feedback) * rates.factor;
        tokens * pass + statistics + counts.weights * rate
    };
    let compensation =
        2.2 * tokens * counts.products * rates.rough + 2.0 * counts.feedback * rates.factor;
    let parts = [
        (true, written * (pass + head) * WRITING_OVERHEAD + written.min(1.0) * reading),
        (true, rounding(tokens, rates.steered) + counts.head * rates.plain),
        (chooses_mix, rounding(tokens / 2.0, rates.trial)),
        (
            chooses_mix,
            tokens.min(MEASURED_TOKENS) * (backward + counts.products * rates.rough)
                + 2.0 * reading,
        ),
        (
            is_high,
            tokens * (backward + pass + (counts.covariances + counts.hessians) * rates.rough),
        ),
        (
            is_high,
            tokens * counts.hessians * rates.rough + 2.0 * counts.factorizations * rates.factor,
        ),
        (is_high, compensation),
    ];
    let seconds = parts.iter().filter(|part| part.0).map(|part| part.1).sum();

    // Whole models lie in work files, and the system pages them out when it must.
    let memory =
        layer_bytes(spec, tokens as usize) * if is_high { HIGH_EFFORT_MEMORY } else { 1.0 };
    Ok(Estimate { seconds, memory: memory as u64 })
}

impl Counts {
    fn new(spec: &Spec, window_len: usize) -> Self {
        let mut counts = Self { head: (spec.vocabulary * spec.hidden) as f64, ..Self::default() };
        for product in &spec.products {
            let (columns, experts) = (product.inputs as f64, product.experts as f64);
            let rows = product
                .matrices
                .iter()
                .map(|matrix| spec.weights[matrix.weight].matrix_shape().0 as f64);
            let weights = rows.clone().sum::<f64>() * columns;
            let uses = rows_per_token(spec, product);
            counts.weights += weights;
            counts.products += weights / experts * uses;
            counts.hessians += columns * columns / 2.0 * uses;
            counts.factorizations += columns.powi(3) / 6.0 * experts;
            counts.feedback += weights * columns / 2.0;
            if product.epilogue == Epilogue::None {
                counts.covariances += rows.map(|rows| rows * rows / 2.0).sum::<f64>() / experts;
            }
        }
        for layer in &spec.layers {
            counts.attention += match &layer.mixer {
                Mixer::Attention(mixer) => mixer.heads.queries * mixer.heads.size * window_len,
                Mixer::DeltaNet(mixer) => 3 * mixer.rule.state_len(),
                Mixer::Convolution(_) => 0,
            } as f64;
        }
        counts
    }
}
