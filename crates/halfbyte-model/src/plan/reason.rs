//! Why a tensor is not quantized.

use crate::architecture::{Role, Spared};
use std::fmt;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Reason {
    /// It is left alone by default, or always.
    Role(Role),
    /// The source has it unquantized, or nothing is to be quantized.
    NotAsked,
    /// The budget has room for it.
    Affordable,
    /// A stack whose matrices cannot be told apart.
    UnknownStack,
    /// A stack that this layout's readers cannot load.
    Stack(&'static str),
    /// See [`Weight::is_regrouped`](crate::architecture::Weight::is_regrouped).
    Regrouped,
    Type(String),
    Width {
        columns: usize,
        block: usize,
    },
    /// llama.cpp moves its columns in heads, which must be whole blocks.
    HeadWidth {
        columns: usize,
        block: usize,
    },
    Skip(String),
    Override(String),
    FusedWithSkipped,
    /// It shares its values with this parameter, which stays unquantized.
    TiedTo(String),
    /// The caller's own words.
    Given(String),
}

impl Reason {
    /// Whether the user might expect the tensor to be quantized.
    pub(crate) fn is_surprising(&self) -> bool {
        match self {
            Self::Role(_)
            | Self::NotAsked
            | Self::Affordable
            | Self::Skip(_)
            | Self::Override(_)
            | Self::TiedTo(_)
            | Self::Given(_) => false,
            Self::UnknownStack
            | Self::Stack(_)
            | Self::Regrouped
            | Self::Type(_)
            | Self::Width { .. }
            | Self::HeadWidth { .. }
            | Self::FusedWithSkipped => true,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Role(role) => f.write_str(describe(*role)),
            Self::NotAsked => write!(f, "it is to stay unquantized"),
            Self::Affordable => write!(f, "the size leaves room for it"),
            Self::UnknownStack => {
                write!(
                    f,
                    "an unfamiliar stack of experts, which HalfbyteConfig quantizes in Python"
                )
            }
            Self::Stack(layout) => write!(
                f,
                "readers of {layout} cannot load this stack of experts; --layout halfbyte holds it"
            ),
            Self::Regrouped => {
                write!(f, "vLLM loads this layer only unquantized; --layout halfbyte holds it")
            }
            Self::Type(dtype) => write!(f, "its type {dtype} is not f32, f16 or bf16"),
            Self::Width { columns, block } => {
                write!(f, "its width {columns} does not divide by {block}")
            }
            Self::HeadWidth { columns, block } => {
                write!(f, "the width {columns} of its heads does not divide by {block}")
            }
            Self::Skip(pattern) => write!(f, "it matches --skip {pattern}"),
            Self::Override(pattern) => write!(f, "it matches --override {pattern}=none"),
            Self::FusedWithSkipped => write!(f, "engines fuse it with a layer that is skipped"),
            Self::TiedTo(name) => write!(f, "it is tied to {name}"),
            Self::Given(words) => f.write_str(words),
        }
    }
}

fn describe(role: Role) -> &'static str {
    match role {
        Role::Vector => "a norm, bias or other vector",
        Role::Linear => "a Linear layer",
        Role::Spared(Spared::Tower) => "part of a vision or audio tower",
        Role::Spared(Spared::Draft) => "part of a draft layer",
        Role::Spared(Spared::BuiltDense) => "a layer that serving engines build unquantized",
        Role::Spared(Spared::RecurrenceGate) => "a small gate that steers a recurrence",
        Role::Spared(Spared::InputProjection) => "a projection of the embeddings",
        Role::Embedding { .. } | Role::Positions => "an embedding table",
        Role::Head => "the output head",
        Role::Router => "a router gate",
        Role::Unknown => "not recognized as a Linear weight in a repeated block",
    }
}
