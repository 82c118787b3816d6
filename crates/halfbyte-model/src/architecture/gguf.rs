//! A model in llama.cpp's terms: its keys, and where each weight goes.

use super::rope::{Rope, Scaling, yarn_magnitude};

/// The value of a key.
#[derive(Debug, Clone)]
pub(crate) enum Field {
    U32(usize),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    Texts(Vec<String>),
    I32s(Vec<i32>),
    F32s(Vec<f32>),
    Bools(Vec<bool>),
}

impl Field {
    /// A number for each layer, or one for all if they are equal.
    pub(super) fn per_layer(counts: impl IntoIterator<Item = usize>) -> Self {
        match &Vec::from_iter(counts)[..] {
            [first, rest @ ..] if rest.iter().all(|count| count == first) => Self::U32(*first),
            counts => Self::I32s(counts.iter().map(|&count| count as i32).collect()),
        }
    }
}

#[derive(Default)]
pub(crate) struct GgufModel {
    pub(crate) architecture: &'static str,
    /// Without the architecture's name, which starts each of them in the file.
    pub(crate) keys: Vec<(&'static str, Field)>,
    /// Vectors that follow from the config.
    pub(crate) constants: Vec<(&'static str, Vec<f32>)>,
    /// What llama.cpp would compute differently, so that no file may be written.
    pub(crate) obstacle: Option<String>,
    /// What llama.cpp computes a little differently.
    pub(crate) caveat: Option<&'static str>,
    /// Whether llama.cpp implements sliding windows for this architecture.
    pub(crate) has_windows: bool,
    /// Whether it reads tables of RoPE's divisors.
    pub(crate) has_rope_tables: bool,
    /// Whether it rotates neighbouring channels, where transformers pairs the halves of a head.
    pub(crate) rotates_neighbours: bool,
    /// Whether its graph names no global scales, so that NVFP4 needs a llama.cpp that looks them up.
    pub(crate) hides_scales: bool,
}

impl GgufModel {
    pub(super) fn named(architecture: &'static str) -> Self {
        Self { architecture, ..Self::default() }
    }

    /// An architecture that shares the graph of llama.cpp's Llama.
    pub(super) fn like_llama(architecture: &'static str) -> Self {
        Self { has_rope_tables: true, rotates_neighbours: true, ..Self::named(architecture) }
    }

    pub(super) fn set(&mut self, key: &'static str, field: Field) {
        self.keys.retain(|(known, _)| *known != key);
        self.keys.push((key, field));
    }

    pub(super) fn set_count(&mut self, key: &'static str, count: usize) {
        self.set(key, Field::U32(count));
    }

    pub(super) fn set_float(&mut self, key: &'static str, value: f32) {
        self.set(key, Field::F32(value));
    }

    pub(super) fn refuse_if(&mut self, condition: bool, what: &str) {
        if condition {
            self.obstacle.get_or_insert_with(|| format!("{} with {what}", self.architecture));
        }
    }

    pub(super) fn set_rope(&mut self, rope: &Rope) {
        self.set_count("rope.dimension_count", rope.channels());
        self.set_float("rope.freq_base", rope.theta);
        match rope.scaling {
            Scaling::None => {}
            Scaling::Linear(factor) => {
                self.set("rope.scaling.type", Field::Text("linear".into()));
                self.set_float("rope.scaling.factor", factor);
            }
            Scaling::PerPair => {
                self.refuse_if(!self.has_rope_tables, "this RoPE scaling");
                self.constants.push(("rope_freqs.weight", rope.divisors(false)));
            }
            Scaling::Yarn { factor, original_context, has_usual_betas, truncates } => {
                self.refuse_if(!has_usual_betas, "YaRN's `beta_fast` or `beta_slow` changed");
                self.caveat = (!truncates).then_some(
                    "llama.cpp ignores YaRN's `truncate: false`, so its output differs slightly",
                );
                self.set("rope.scaling.type", Field::Text("yarn".into()));
                self.set_float("rope.scaling.factor", factor);
                self.set_count("rope.scaling.original_context_length", original_context);
                self.set_float("rope.scaling.yarn_beta_fast", 32.0);
                self.set_float("rope.scaling.yarn_beta_slow", 1.0);
                self.set("rope.scaling.yarn_truncate", Field::Bool(truncates));
                // llama.cpp applies the usual magnitude by itself.
                let surplus = rope.magnitude / yarn_magnitude(factor, 1.0);
                self.set_float("rope.scaling.attn_factor", surplus);
            }
            Scaling::Long { original_context } => {
                self.refuse_if(!self.has_rope_tables, "LongRoPE");
                self.set("rope.scaling.type", Field::Text("longrope".into()));
                self.set_count("rope.scaling.original_context_length", original_context);
                self.set_float("rope.scaling.attn_factor", rope.magnitude);
                self.constants.push(("rope_factors_short.weight", rope.divisors(false)));
                self.constants.push(("rope_factors_long.weight", rope.divisors(true)));
            }
        }
    }
}

/// A tensor of a GGUF file, and how it is made from a weight. The experts of a layer share one.
#[derive(Debug, Clone)]
pub(crate) struct GgufTensor {
    pub(crate) name: String,
    pub(crate) rows: RowOrder,
    /// The order of the columns, which move in whole heads.
    pub(crate) columns: Option<ValueHeads>,
    pub(crate) values: ValueMap,
    /// Whether llama.cpp applies a global scale to it, which NVFP4 needs.
    pub(crate) takes_scale: bool,
}

impl GgufTensor {
    pub(super) fn new(name: String) -> Self {
        Self {
            name,
            rows: RowOrder::Same,
            columns: None,
            values: ValueMap::Same,
            takes_scale: true,
        }
    }

    /// The name of a tensor that goes with these weights.
    pub(crate) fn sibling(&self, leaf: &str) -> String {
        format!("{}{leaf}", self.name.trim_end_matches("weight"))
    }
}

/// Which of a matrix's rows are taken, and in what order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowOrder {
    Same,
    /// The first half, or the second.
    Half(usize),
    /// The even rows, or the odd ones.
    EveryOther(usize),
    /// Each row of a head's first half, followed by its partner in the second.
    Neighbours {
        head_size: usize,
    },
    /// The last rows are value heads.
    ValueHeads(ValueHeads),
}

impl RowOrder {
    /// The source of each row.
    pub(crate) fn sources(self, rows: usize) -> Vec<usize> {
        match self {
            Self::Same => (0..rows).collect(),
            Self::Half(half) => (half * rows / 2..(half + 1) * rows / 2).collect(),
            Self::EveryOther(first) => (first..rows).step_by(2).collect(),
            Self::Neighbours { head_size: size } => {
                let source = |row: usize| row / size * size + row % 2 * (size / 2) + row % size / 2;
                (0..rows).map(source).collect()
            }
            Self::ValueHeads(heads) => {
                let first = rows - heads.count * heads.size;
                let starts = heads.sources().into_iter().map(|head| first + head * heads.size);
                (0..first).chain(starts.flat_map(|start| start..start + heads.size)).collect()
            }
        }
    }

    pub(crate) fn len(self, rows: usize) -> usize {
        match self {
            Self::Half(_) | Self::EveryOther(_) => rows / 2,
            Self::Same | Self::Neighbours { .. } | Self::ValueHeads(_) => rows,
        }
    }
}

/// transformers keeps the value heads of a key head together. llama.cpp cycles through key heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ValueHeads {
    pub(crate) key_heads: usize,
    pub(crate) count: usize,
    pub(crate) size: usize,
}

impl ValueHeads {
    /// The source of each head.
    pub(crate) fn sources(self) -> Vec<usize> {
        let per_key = self.count / self.key_heads;
        (0..self.count)
            .map(|head| head % self.key_heads * per_key + head / self.key_heads)
            .collect()
    }
}

/// What llama.cpp stores for each of a vector's values.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ValueMap {
    Same,
    /// `(value + offset) × factor`
    Affine {
        offset: f32,
        factor: f32,
    },
    NegatedExp,
}

impl ValueMap {
    pub(crate) fn apply(self, value: f32) -> f32 {
        match self {
            Self::Same => value,
            Self::Affine { offset, factor } => (value + offset) * factor,
            Self::NegatedExp => -value.exp(),
        }
    }

    pub(crate) fn invert(self, stored: f32) -> f32 {
        match self {
            Self::Same => stored,
            Self::Affine { offset, factor } => stored / factor - offset,
            Self::NegatedExp => (-stored).ln(),
        }
    }

    pub(crate) fn is_identity(self) -> bool {
        [Self::Same, Self::Affine { offset: 0.0, factor: 1.0 }].contains(&self)
    }
}
