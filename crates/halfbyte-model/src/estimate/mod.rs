//! Estimates the time and memory of a calibration, from counts of its work and this machine's rates.

mod rates;

use crate::architecture::{Epilogue, FeedForward, Mixer, Product, Spec};
use crate::calibration::Sample;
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
    let usual = encodings.find(|own| own.scheme.format() == plan.format);
    let rates = Rates::measure(cpu, usual.unwrap_or(&Encoding::plain(Scheme::Nvfp4)))?;
    let ([tokens, written], len) =
        (sample.token_counts().map(|count| count as f64), sample.window_len());
    let (counts, is_high) = (Counts::new(spec, len), recipe.effort() == Effort::High);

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
    let writing = cache_bytes(spec, written);
    let layer = layer_bytes(spec, tokens) * if is_high { 2.5 } else { 1.0 };
    Ok(Estimate { seconds, memory: writing.max(layer) as u64 })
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
            let (weights, uses) = (rows.clone().sum::<f64>() * columns, uses(spec, product));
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

/// The rows that a token has in a product.
fn uses(spec: &Spec, product: &Product) -> f64 {
    let top_k = spec.layers.iter().find_map(|layer| match &layer.feed_forward {
        FeedForward::Experts(experts) if product.experts > 1 => Some(experts.top_k),
        FeedForward::Experts(_) | FeedForward::Dense(_) => None,
    });
    top_k.unwrap_or(1) as f64
}

/// The sample's activations in one layer, and the widest Hessian with its factor.
fn layer_bytes(spec: &Spec, tokens: f64) -> f64 {
    let widest =
        |size: &dyn Fn(&Product) -> f64| spec.products.iter().map(size).fold(0.0, f64::max);
    let rows = widest(&|product| {
        product.outputs as f64
            * if product.epilogue == Epilogue::None { 1.0 } else { uses(spec, product) }
    });
    4.0 * (tokens * (4.0 * spec.hidden as f64 + rows)
        + 2.0 * widest(&|product| (product.inputs as f64).powi(2)))
}

/// For the sequences that are written at once.
fn cache_bytes(spec: &Spec, written: f64) -> f64 {
    let caches = spec.layers.iter().filter_map(|layer| layer.mixer.cached_attention());
    let values: usize =
        caches.map(|attention| 2 * attention.heads.keys * attention.heads.size).sum();
    0.7 * values as f64 * written.min(16384.0)
}
