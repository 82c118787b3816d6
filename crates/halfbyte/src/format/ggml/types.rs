//! Each of ggml's block types, described once. Packing, encoding and the kernels all read this.
//!
//! The K and IQ types are by Iwan Kawrakow (<https://github.com/ggml-org/llama.cpp/pull/1684>,
//! <https://github.com/ggml-org/llama.cpp/pull/5590>).

use crate::format::levels::Codebook;

const IQ4_LEVELS: [f32; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// One of llama.cpp's formats, other than Q4_0 and Q8_0.
///
/// ```
/// # use halfbyte::format::GgmlType;
/// let kind = GgmlType::Iq4Xs;
/// assert_eq!((kind.name(), kind.block_len(), kind.block_bytes()), ("iq4_xs", 256, 136));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum GgmlType {
    /// 3.44 bits a weight.
    Q3K,
    /// 4.25 bits, with unevenly spaced levels.
    Iq4Xs,
    /// 4.5 bits, with the same levels in blocks of 32.
    Iq4Nl,
    /// 4.5 bits, with offsets.
    Q4K,
    /// 5 bits, with offsets, in blocks of 32.
    Q4_1,
    /// 5.5 bits, in blocks of 32.
    Q5_0,
    /// 5.5 bits, with offsets.
    Q5K,
    /// 6 bits, with offsets, in blocks of 32.
    Q5_1,
    /// 6.56 bits.
    Q6K,
}

/// A value is `level × step + offset`. A block stores an `f16` scale, perhaps a second one for
/// offsets, and for each of its groups the whole numbers that multiply those.
pub(crate) struct Description {
    name: &'static str,
    pub(crate) block_len: usize,
    pub(crate) block_bytes: usize,
    /// The values that share a step.
    pub(crate) group_len: usize,
    pub(crate) bits: u32,
    pub(crate) levels: Levels,
    /// Where the scale lies in a block. That of the offsets follows it.
    pub(crate) scale_at: usize,
    pub(crate) codes: &'static [Field],
    /// Absent if a block is one group.
    pub(crate) multipliers: Option<Multipliers>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Levels {
    /// Whole numbers around zero.
    Centered,
    /// Whole numbers from zero, above an offset.
    Offset,
    Iq4,
}

/// Those of the steps come first, and then any of the offsets.
pub(crate) struct Multipliers {
    pub(crate) fields: &'static [Field],
    /// What is added to a multiplier as it is stored.
    pub(crate) bias: u8,
    pub(crate) lowest: f32,
    pub(crate) highest: f32,
}

/// Where some bits of consecutive numbers lie. A run of them takes a byte each, and the next run
/// takes the next bits of the same bytes for as long as those have room.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) first: usize,
    pub(crate) count: usize,
    pub(crate) byte: usize,
    pub(crate) run: usize,
    pub(crate) width: u32,
    /// Its first bit in each byte, and in each number.
    pub(crate) stored_at: u32,
    pub(crate) number_bit: u32,
}

/// The bits `bits` of `count` numbers, from `byte` on.
const fn field(count: usize, bits: std::ops::Range<u32>, byte: usize, run: usize) -> Field {
    let width = bits.end - bits.start;
    Field { first: 0, count, byte, run, width, stored_at: 0, number_bit: bits.start }
}

/// Four of Q4_K's multipliers, whose bits fill the gaps that others leave.
const fn quartet(first: usize, bits: std::ops::Range<u32>, byte: usize, stored_at: u32) -> Field {
    Field { first, stored_at, ..field(4, bits, byte, 4) }
}

const SIX_BIT_PAIRS: Multipliers = Multipliers {
    fields: &[
        quartet(0, 0..6, 4, 0),
        quartet(8, 0..6, 8, 0),
        quartet(4, 0..4, 12, 0),
        quartet(12, 0..4, 12, 4),
        quartet(4, 4..6, 4, 6),
        quartet(12, 4..6, 8, 6),
    ],
    bias: 0,
    lowest: 0.0,
    highest: 63.0,
};

const fn signed_six_bits(fields: &'static [Field]) -> Option<Multipliers> {
    Some(Multipliers { fields, bias: 32, lowest: -32.0, highest: 31.0 })
}

const IQ4_NL: Description = Description {
    name: "iq4_nl",
    block_len: 32,
    block_bytes: 18,
    group_len: 32,
    bits: 4,
    levels: Levels::Iq4,
    scale_at: 0,
    codes: &[field(32, 0..4, 2, 16)],
    multipliers: None,
};
const IQ4_XS: Description = Description {
    name: "iq4_xs",
    block_len: 256,
    block_bytes: 136,
    codes: &[field(256, 0..4, 8, 16)],
    multipliers: signed_six_bits(&[field(8, 4..6, 2, 1), field(8, 0..4, 4, 1)]),
    ..IQ4_NL
};
const Q4_1: Description = Description {
    name: "q4_1",
    block_bytes: 20,
    levels: Levels::Offset,
    codes: &[field(32, 0..4, 4, 16)],
    ..IQ4_NL
};
const Q5_0: Description = Description {
    name: "q5_0",
    block_bytes: 22,
    bits: 5,
    levels: Levels::Centered,
    codes: &[field(32, 4..5, 2, 1), field(32, 0..4, 6, 16)],
    ..IQ4_NL
};
const Q5_1: Description = Description {
    name: "q5_1",
    block_bytes: 24,
    bits: 5,
    codes: &[field(32, 4..5, 4, 1), field(32, 0..4, 8, 16)],
    ..Q4_1
};
const Q4_K: Description = Description {
    name: "q4_k",
    block_len: 256,
    block_bytes: 144,
    codes: &[field(256, 0..4, 16, 32)],
    multipliers: Some(SIX_BIT_PAIRS),
    ..Q4_1
};
const Q5_K: Description = Description {
    name: "q5_k",
    block_bytes: 176,
    bits: 5,
    codes: &[field(256, 4..5, 16, 32), field(256, 0..4, 48, 32)],
    ..Q4_K
};
const Q3_K: Description = Description {
    name: "q3_k",
    block_len: 256,
    block_bytes: 110,
    group_len: 16,
    bits: 3,
    levels: Levels::Centered,
    scale_at: 108,
    codes: &[field(256, 2..3, 0, 32), field(256, 0..2, 32, 32)],
    multipliers: signed_six_bits(&[field(16, 0..4, 96, 8), field(16, 4..6, 104, 4)]),
};
const Q6_K: Description = Description {
    name: "q6_k",
    block_bytes: 210,
    bits: 6,
    scale_at: 208,
    codes: &[field(256, 0..4, 0, 64), field(256, 4..6, 128, 32)],
    multipliers: Some(Multipliers {
        fields: &[field(16, 0..8, 192, 16)],
        bias: 0,
        lowest: -128.0,
        highest: 127.0,
    }),
    ..Q3_K
};

impl GgmlType {
    /// Every type, the smallest first.
    pub const ALL: &[Self] = &[
        Self::Q3K,
        Self::Iq4Xs,
        Self::Iq4Nl,
        Self::Q4K,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5K,
        Self::Q5_1,
        Self::Q6K,
    ];

    /// llama.cpp's name, in lower case.
    pub fn name(self) -> &'static str {
        self.describe().name
    }

    /// The values in a block. A matrix's width must divide by this.
    pub fn block_len(self) -> usize {
        self.describe().block_len
    }

    /// The size of a block.
    pub fn block_bytes(self) -> usize {
        self.describe().block_bytes
    }

    /// The values that share a step, which is the block to give [`Feedback`](crate::calibrate::Feedback).
    pub fn group_len(self) -> usize {
        self.describe().group_len
    }

    #[inline(always)]
    pub(crate) fn describe(self) -> &'static Description {
        match self {
            Self::Q3K => &Q3_K,
            Self::Iq4Xs => &IQ4_XS,
            Self::Iq4Nl => &IQ4_NL,
            Self::Q4K => &Q4_K,
            Self::Q4_1 => &Q4_1,
            Self::Q5_0 => &Q5_0,
            Self::Q5K => &Q5_K,
            Self::Q5_1 => &Q5_1,
            Self::Q6K => &Q6_K,
        }
    }
}

impl Description {
    #[inline(always)]
    pub(crate) fn groups(&self) -> usize {
        self.block_len / self.group_len
    }

    #[inline(always)]
    pub(crate) fn has_offsets(&self) -> bool {
        self.levels == Levels::Offset
    }

    /// The K types subtract their offsets.
    #[inline(always)]
    pub(crate) fn offset_sign(&self) -> f32 {
        if self.multipliers.is_some() { -1.0 } else { 1.0 }
    }

    /// Only its levels apply, since no range is stored.
    pub(crate) fn codebook(&self) -> Codebook {
        let top = ((1 << self.bits) - 1) as f32;
        let (table, first) = match self.levels {
            Levels::Centered => (None, -(top + 1.0) / 2.0),
            Levels::Offset => (None, 0.0),
            Levels::Iq4 => (Some(&IQ4_LEVELS[..]), IQ4_LEVELS[0]),
        };
        Codebook { table, first, top, step_share: 1.0, offset_share: 0.0 }
    }
}
