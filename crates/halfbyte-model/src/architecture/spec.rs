//! The description of a decoder-only model. Its parts refer to each other by index.

use super::gguf::GgufModel;
use super::{Rope, Weight};
use halfbyte::kv;
use halfbyte::ops::{Activation, DeltaRule};

/// An index into [`Spec::weights`].
pub(crate) type WeightId = usize;
/// An index into [`Spec::norms`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct NormId(pub(crate) usize);
/// An index into [`Spec::products`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ProductId(pub(crate) usize);
/// An index into [`Spec::convolutions`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct ConvolutionId(pub(crate) usize);

pub(crate) struct Spec {
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) hidden: usize,
    pub(crate) embedding: Embedding,
    pub(crate) layers: Vec<Layer>,
    pub(crate) head: Head,
    /// Multiplies what each sublayer adds to the residual stream.
    pub(crate) residual_scale: f32,
    pub(crate) weights: Vec<Weight>,
    pub(crate) norms: Vec<Norm>,
    pub(crate) products: Vec<Product>,
    pub(crate) convolutions: Vec<Convolution>,
    pub(crate) ropes: Vec<Rope>,
    /// What the names of the base model's tensors start with. Towers and other heads lie outside.
    pub(crate) base: &'static str,
    /// What the names start with of tensors that a checkpoint may hold and nothing reads.
    pub(crate) unused: Vec<String>,
    pub(crate) gguf: GgufModel,
}

pub(crate) struct Embedding {
    pub(crate) table: WeightId,
    pub(crate) scale: f32,
    /// A learned row per position, which is added.
    pub(crate) positions: Option<WeightId>,
    pub(crate) per_layer: Option<PerLayerEmbedding>,
}

/// Gives every layer an input of its own: a table's row, mixed with a projection of the embedding.
pub(crate) struct PerLayerEmbedding {
    pub(crate) table: WeightId,
    /// The size of one layer's input.
    pub(crate) width: usize,
    pub(crate) projection: ProductId,
    pub(crate) norm: NormId,
}

pub(crate) struct Head {
    pub(crate) norm: NormId,
    /// Absent if the embedding table serves.
    pub(crate) table: Option<WeightId>,
    /// Whether the config says that the embedding table serves.
    pub(crate) tied: bool,
    pub(crate) logit_scale: f32,
    pub(crate) softcap: Option<f32>,
}

pub(crate) struct Layer {
    pub(crate) norms: LayerNorms,
    pub(crate) mixer: Mixer,
    pub(crate) feed_forward: FeedForward,
    pub(crate) per_layer_input: Option<PerLayerInput>,
    /// One number, which multiplies the residual stream at the end.
    pub(crate) scale: Option<WeightId>,
}

impl Layer {
    pub(super) fn new(norms: LayerNorms, mixer: Mixer, feed_forward: FeedForward) -> Self {
        Self { norms, mixer, feed_forward, per_layer_input: None, scale: None }
    }

    /// The small weights that belong to no norm, product or convolution.
    pub(crate) fn vectors(&self) -> impl Iterator<Item = WeightId> {
        let of_mixer = match &self.mixer {
            Mixer::Attention(attention) => [attention.sinks, None],
            Mixer::Convolution(_) => [None, None],
            Mixer::DeltaNet(mixer) => [Some(mixer.log_rates), Some(mixer.step_biases)],
        };
        let of_experts = match &self.feed_forward {
            FeedForward::Dense(_) => None,
            FeedForward::Experts(experts) => experts.scales,
        };
        of_mixer.into_iter().chain([of_experts, self.scale]).flatten()
    }
}

pub(crate) struct LayerNorms {
    pub(crate) before_mixer: NormId,
    pub(crate) after_mixer: Option<NormId>,
    pub(crate) before_feed_forward: NormId,
    pub(crate) after_feed_forward: Option<NormId>,
}

/// The sublayer in which tokens meet.
pub(crate) enum Mixer {
    Attention(Attention),
    Convolution(GatedConvolution),
    DeltaNet(DeltaNet),
}

pub(crate) struct Attention {
    pub(crate) heads: Heads,
    /// The factor on every score.
    pub(crate) scale: f32,
    pub(crate) window: Option<usize>,
    /// An index into [`Spec::ropes`].
    pub(crate) rope: Option<usize>,
    /// Gives the queries, and then any keys and values.
    pub(crate) input: ProductId,
    /// Whether each head's query is followed by a sigmoid gate for its output.
    pub(crate) has_gate: bool,
    pub(crate) keys_and_values: KeysAndValues,
    pub(crate) query_norm: Option<NormId>,
    pub(crate) key_norm: Option<NormId>,
    pub(crate) value_norm: Option<NormId>,
    /// A score per head that takes part in the softmax and has no value.
    pub(crate) sinks: Option<WeightId>,
    pub(crate) query_growth: Option<QueryGrowth>,
    pub(crate) output: ProductId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Heads {
    pub(crate) queries: usize,
    /// The heads of keys, and of values.
    pub(crate) keys: usize,
    pub(crate) size: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeysAndValues {
    Projected,
    /// The key projection gives the values too.
    KeysAsValues,
    /// They are read from the cache of this earlier layer.
    Shared(usize),
}

/// Queries are multiplied by `1 + rate × ln(1 + ⌊position / period⌋)`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueryGrowth {
    pub(crate) rate: f32,
    pub(crate) period: usize,
}

/// `output(c × convolution(b × x))`, where `input` gives b, c and x side by side.
pub(crate) struct GatedConvolution {
    pub(crate) input: ProductId,
    pub(crate) convolution: ConvolutionId,
    pub(crate) output: ProductId,
}

/// A gated delta net, by Yang, Kautz and Hatamizadeh (<https://arxiv.org/abs/2412.06464>).
pub(crate) struct DeltaNet {
    pub(crate) rule: DeltaRule,
    /// Gives q, k and v, then the output's gate, and for each head a write strength and a step.
    pub(crate) input: ProductId,
    pub(crate) convolution: ConvolutionId,
    /// For each value head, the logarithm of its rate of decay.
    pub(crate) log_rates: WeightId,
    pub(crate) step_biases: WeightId,
    pub(crate) norm: NormId,
    pub(crate) output: ProductId,
}

pub(crate) enum FeedForward {
    Dense(Mlp),
    Experts(Experts),
}

#[derive(Clone, Copy)]
pub(crate) struct Mlp {
    /// With the activation.
    pub(crate) up: ProductId,
    pub(crate) down: ProductId,
}

pub(crate) struct Experts {
    pub(crate) router: ProductId,
    pub(crate) top_k: usize,
    /// Whether the weights of a token's experts add up to 1.
    pub(crate) renormalize: bool,
    /// A factor for each expert.
    pub(crate) scales: Option<WeightId>,
    pub(crate) mlp: Mlp,
    pub(crate) shared: Option<SharedExpert>,
}

/// A dense MLP that every token passes beside its experts.
pub(crate) enum SharedExpert {
    /// Its output is multiplied by the sigmoid of `gate`.
    Gated { mlp: Mlp, gate: ProductId },
    /// The router and the experts normalize the stream for themselves, and both outputs are
    /// normalized.
    Normalized {
        mlp: Mlp,
        after_mlp: NormId,
        before_router: NormId,
        before_experts: NormId,
        after_experts: NormId,
    },
}

/// Adds `norm(output(gelu(gate(stream)) × input))`, with this layer's input from the embedding.
pub(crate) struct PerLayerInput {
    pub(crate) gate: ProductId,
    pub(crate) output: ProductId,
    pub(crate) norm: NormId,
}

/// RMSNorm, or LayerNorm if it has a bias. Each gain is `(stored + offset) × factor`.
pub(crate) struct Norm {
    pub(crate) width: usize,
    /// Absent if every gain is 1.
    pub(crate) gain: Option<WeightId>,
    pub(crate) offset: f32,
    pub(crate) factor: f32,
    pub(crate) bias: Option<WeightId>,
    pub(crate) epsilon: f32,
}

/// A causal convolution of each channel with its last few values.
pub(crate) struct Convolution {
    pub(crate) taps: WeightId,
    pub(crate) bias: Option<WeightId>,
    pub(crate) silu: bool,
}

/// Matrices that read one input.
pub(crate) struct Product {
    /// Their outputs lie side by side. In a mixture, each expert's matrices follow the last one's.
    pub(crate) matrices: Vec<MatrixRef>,
    /// The number of experts, or 1.
    pub(crate) experts: usize,
    pub(crate) epilogue: Epilogue,
    pub(crate) inputs: usize,
    /// The width of the result, after any gating.
    pub(crate) outputs: usize,
}

/// A weight's matrix, or one member of a stack.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MatrixRef {
    pub(crate) weight: WeightId,
    pub(crate) member: usize,
    /// For a stack, it has a row per member.
    pub(crate) bias: Option<WeightId>,
}

/// What is done to a product's outputs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Epilogue {
    None,
    Gelu,
    Gated(GateRows, Activation),
}

/// Where the gate's rows lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum GateRows {
    /// In a matrix of their own, before the up projection.
    Apart,
    FirstHalf,
    Even,
}

impl Spec {
    pub(crate) fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| !matches!(layer.mixer, Mixer::Attention(_)))
    }

    pub(crate) fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.feed_forward, FeedForward::Experts(_)))
    }

    /// Whether a later layer reads the cache of layer `owner`.
    pub(crate) fn shares_cache_of(&self, owner: usize) -> bool {
        self.layers[owner..].iter().any(|layer| {
            matches!(&layer.mixer, Mixer::Attention(later) if later.shared_layer() == Some(owner))
        })
    }

    /// Whether the stream is all that the layers from `first` on need of those before.
    pub(crate) fn can_start_at(&self, first: usize) -> bool {
        self.layers[first..].iter().all(|layer| match &layer.mixer {
            Mixer::Attention(attention) => {
                attention.shared_layer().is_none_or(|owner| owner >= first)
            }
            Mixer::Convolution(_) | Mixer::DeltaNet(_) => true,
        })
    }

    /// The numbers in a sequence's recurrent state for one layer.
    pub(crate) fn state_len(&self, mixer: &Mixer) -> usize {
        let history = |id: ConvolutionId| {
            let (channels, taps) = self.weights[self.convolutions[id.0].taps].matrix_shape();
            channels * (taps - 1)
        };
        match mixer {
            Mixer::Attention(_) => 0,
            Mixer::Convolution(mixer) => history(mixer.convolution),
            Mixer::DeltaNet(mixer) => history(mixer.convolution) + mixer.rule.state_len(),
        }
    }

    /// Whether a checkpoint may hold a tensor that is none of the weights.
    pub(crate) fn tolerates(&self, name: &str) -> bool {
        !name.starts_with(self.base) || self.unused.iter().any(|prefix| name.starts_with(prefix))
    }
}

impl Embedding {
    pub(crate) fn tables(&self) -> impl Iterator<Item = WeightId> {
        let per_layer = self.per_layer.as_ref().map(|embedding| embedding.table);
        [Some(self.table), self.positions, per_layer].into_iter().flatten()
    }
}

impl Mixer {
    /// The attention, if it keeps a key-value cache of its own.
    pub(crate) fn cached_attention(&self) -> Option<&Attention> {
        match self {
            Self::Attention(attention) => attention.shared_layer().is_none().then_some(attention),
            Self::Convolution(_) | Self::DeltaNet(_) => None,
        }
    }

    pub(crate) fn output(&self) -> ProductId {
        match self {
            Self::Attention(mixer) => mixer.output,
            Self::Convolution(mixer) => mixer.output,
            Self::DeltaNet(mixer) => mixer.output,
        }
    }

    /// Whether it keeps anything for later tokens.
    pub(crate) fn has_state(&self) -> bool {
        !matches!(self, Self::Attention(attention) if attention.shared_layer().is_some())
    }
}

impl QueryGrowth {
    pub(crate) fn factor(self, position: usize) -> f32 {
        1.0 + self.rate * ((position / self.period) as f32).ln_1p()
    }
}

impl Attention {
    pub(crate) fn cache_shape(&self, batch: usize) -> kv::Shape {
        kv::Shape { batch, heads: self.heads.keys, head_size: self.heads.size }
    }

    /// The columns of the input product that come before the keys.
    pub(crate) fn query_columns(&self) -> usize {
        self.heads.queries * self.heads.size * if self.has_gate { 2 } else { 1 }
    }

    /// The earlier layer whose cache this one reads.
    pub(crate) fn shared_layer(&self) -> Option<usize> {
        match self.keys_and_values {
            KeysAndValues::Shared(layer) => Some(layer),
            KeysAndValues::Projected | KeysAndValues::KeysAsValues => None,
        }
    }
}
