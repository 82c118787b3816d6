//! One stored parameter: its names, its shape and what it is for.

use super::gguf::GgufTensor;

/// What a parameter does, which decides whether it is quantized.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A norm's gain, a bias, a short convolution, or another small parameter.
    Vector,
    /// A Linear layer in a repeated block, or a stack of experts.
    Linear,
    /// A Linear layer that stays unquantized unless an override names it.
    Spared(Spared),
    /// A table with a row per token. If it is `tied`, it is the head too.
    Embedding {
        tied: bool,
    },
    /// A table with a row per position.
    Positions,
    Head,
    Router,
    Unknown,
}

impl Role {
    pub(crate) fn can_be_quantized(self) -> bool {
        match self {
            Self::Linear | Self::Spared(_) | Self::Embedding { .. } | Self::Head => true,
            Self::Vector | Self::Positions | Self::Router | Self::Unknown => false,
        }
    }
}

/// Why a Linear layer is left alone by default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spared {
    Tower,
    Draft,
    /// Serving engines build it unquantized, whatever the config says.
    BuiltDense,
    /// It gives one number a head, which steers a recurrence for all later tokens.
    RecurrenceGate,
    /// It turns embeddings into inputs for every layer.
    InputProjection,
}

/// Which of an expert's matrices a weight holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Projection {
    Gate,
    Up,
    /// The gate's rows and then the up projection's.
    GateUp,
    Down,
    /// Anything that serving engines do not take one expert at a time.
    Other,
}

/// The usual names of the gate, up and down projections.
pub(super) const USUAL_MODULES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// A weight's place in a mixture of experts.
#[derive(Debug, Clone)]
pub(crate) struct ExpertPlace {
    /// The module that holds the layer's experts.
    pub(crate) mixture: String,
    pub(crate) projection: Projection,
    /// Absent for a stack, whose first dimension counts the experts.
    pub(crate) index: Option<usize>,
    /// The names of an expert's gate, up and down projections, where they are stored apart.
    pub(crate) modules: [&'static str; 3],
    /// The number of experts, if transformers loads them only as stacks.
    pub(crate) stack_len: Option<usize>,
}

#[derive(Debug, Clone)]
pub(crate) struct Weight {
    /// The tensor's name while it is unquantized.
    pub(crate) name: String,
    /// Its shape then.
    pub(crate) shape: Vec<usize>,
    /// Whether its matrices are then stored with a row per input.
    pub(crate) transposed: bool,
    pub(crate) role: Role,
    /// What the names of its quantized tensors start with.
    pub(crate) stem: String,
    /// Equal for the layers that serving engines fuse under one global scale.
    pub(crate) group: String,
    /// Whether vLLM regroups all of its tensors by heads, which fails on those of a quantized layer.
    pub(crate) is_regrouped: bool,
    pub(crate) expert: Option<ExpertPlace>,
    /// The tensors that it fills in a GGUF file. It has none if llama.cpp has no use for it.
    pub(crate) gguf: Vec<GgufTensor>,
}

impl Weight {
    pub(crate) fn new(name: String, shape: Vec<usize>, role: Role) -> Self {
        let stem = name.strip_suffix(".weight").unwrap_or(&name).to_owned();
        let group = stem.clone();
        Self {
            name,
            shape,
            transposed: false,
            role,
            stem,
            group,
            is_regrouped: false,
            expert: None,
            gguf: vec![],
        }
    }

    pub(crate) fn is_stack(&self) -> bool {
        self.expert.as_ref().is_some_and(|place| place.index.is_none())
    }

    /// Whether it is the `weight` of a module that a reader may take for a Linear layer.
    pub(crate) fn is_module_matrix(&self) -> bool {
        self.shape.len() == 2 && self.name.ends_with(".weight")
    }

    pub(crate) fn is_conv1d(&self) -> bool {
        self.transposed && !self.is_stack()
    }

    pub(crate) fn is_table(&self) -> bool {
        matches!(self.role, Role::Embedding { .. } | Role::Head)
    }

    /// The number of matrices that it holds.
    pub(crate) fn members(&self) -> usize {
        if self.is_stack() { self.shape[0] } else { 1 }
    }

    /// The outputs and inputs of each matrix. A vector counts as a column.
    pub(crate) fn matrix_shape(&self) -> (usize, usize) {
        let sides = &self.shape[usize::from(self.is_stack())..];
        let rows = sides.first().copied().unwrap_or(1);
        let columns = sides.iter().skip(1).product();
        if self.transposed { (columns, rows) } else { (rows, columns) }
    }

    /// The name of one of its matrices.
    pub(crate) fn module(&self, member: usize) -> String {
        if self.is_stack() { format!("{}.{member}", self.stem) } else { self.stem.clone() }
    }
}
