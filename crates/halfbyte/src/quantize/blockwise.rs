//! The blockwise encoder. It fuses no operations, so every instruction set gives the same bytes.

use super::clip::Threshold;
use super::nearest::Nearest;
use super::{Clip, ScaleRule};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::format::blockwise::{LARGEST, Q4_0_BLOCK};
use crate::format::float::with_floats;
use crate::format::levels::Codebook;
use crate::format::{Blocks, Blockwise, FloatType, Floats, Levels, Matrix, Range};
use crate::format::{TASK_VALUES, bits, blocks_per_row};
use crate::{Cpu, Error, Kernels, Result};

/// Beyond this length, a block's extremes may lie far out in its tails.
const LONG_BLOCK: usize = 256;

impl Blockwise {
    /// Encodes `matrix`, and counts the values that were clipped. The bytes are the same for every
    /// instruction set and thread count.
    pub fn encode(
        cpu: &Cpu,
        matrix: Matrix,
        blocks: Blocks,
        rule: ScaleRule,
        clip: Option<Clip>,
    ) -> Result<(Self, usize)> {
        let Matrix { values, rows, columns } = matrix;
        blocks.check()?;
        clip.map(Clip::check).transpose()?;
        let is_q4_0 = blocks.levels == Levels::Q4_0;
        blocks_per_row("Q4_0", columns, if is_q4_0 { Q4_0_BLOCK } else { 1 })?;
        let largest = matrix.max_magnitude(cpu)?;
        if largest > if is_q4_0 { 8.0 * 65504.0 } else { LARGEST } {
            return Err(Error::Scale(format!("{largest:e} is too large for the format's ranges")));
        }
        let end_type = Self::end_type_for(blocks, rule, values.kind());
        let block_len = blocks.block_len(values.len());
        let encoder = Encoder::new(
            blocks,
            rule,
            end_type,
            clip.map(|clip| clip.prepare(values, blocks.size)),
        );
        // Every task starts on a block and on a byte.
        let task_len = TASK_VALUES.next_multiple_of(8 * block_len);
        let bits = blocks.bits() as usize;
        let mut codes = vec![0; (values.len() * bits).div_ceil(8)];
        let parts = with_floats!(values, |values| {
            cpu.pool.map(
                values.chunks(task_len).zip(codes.chunks_mut(task_len / 8 * bits)),
                |(values, stream)| encoder.encode(cpu.kernels(), values.into(), block_len, stream),
            )
        });
        let mut encoded =
            Self { blocks, rows, columns, codes, end_type, lows: vec![], highs: vec![] };
        parts.iter().flat_map(|(ends, _)| ends).for_each(|&ends| encoded.push_ends(ends));
        Ok((encoded, parts.iter().map(|(_, outliers)| outliers).sum()))
    }

    /// The type of the ranges' ends. Extremes keep the source's type, in which they are exact, and
    /// searched ends take 16 bits.
    #[doc(hidden)]
    pub fn end_type_for(blocks: Blocks, rule: ScaleRule, source: FloatType) -> FloatType {
        match (blocks.levels, rule, source) {
            (Levels::Q4_0, ..) => FloatType::F16,
            (_, ScaleRule::Search, FloatType::F32) => FloatType::Bf16,
            _ => source,
        }
    }
}

pub(crate) struct Encoder {
    blocks: Blocks,
    pub(crate) book: Codebook,
    rule: ScaleRule,
    end_type: FloatType,
    clip: Option<Threshold>,
    pub(crate) nearest: Nearest,
}

/// A block in whole vectors.
#[derive(Clone, Copy)]
struct Block<'a> {
    vectors: &'a [[f32; LANES]],
    len: usize,
}

/// What a grid leaves, in its own steps: sums over the levels `l` and the residuals `r`.
struct Sums {
    l: f32,
    ll: f32,
    r: f32,
    rl: f32,
    rr: f32,
}

impl Encoder {
    pub(crate) fn new(
        blocks: Blocks,
        rule: ScaleRule,
        end_type: FloatType,
        clip: Option<Threshold>,
    ) -> Self {
        let book = blocks.codebook();
        Self { blocks, book, rule, end_type, clip, nearest: Nearest::new(book, blocks.bits()) }
    }

    /// Fills `stream`, and returns each block's ends and the number of outliers.
    pub(crate) fn encode(
        &self,
        kernels: Kernels,
        values: Floats,
        block_len: usize,
        stream: &mut [u8],
    ) -> (Vec<[f32; 2]>, usize) {
        let values = values.as_f32();
        let mut ends = Vec::new();
        let mut outliers = 0;
        let mut codes = vec![0; values.len() + LANES];
        let mut padded = vec![];
        let mut scratch = vec![];
        for (start, values) in (0..).step_by(block_len).zip(values.chunks(block_len)) {
            values.clone_into(&mut padded);
            outliers += self.clip.map_or(0, |clip| clip.apply(&mut padded, &mut scratch));
            padded.resize(values.len().next_multiple_of(LANES), padded[0]);
            let block = Block { vectors: padded.as_chunks().0, len: values.len() };
            let extremes = dispatch!(kernels, |simd| extremes(simd, block));
            let standard = self.standard_ends(extremes, &padded);
            let stored = match self.rule {
                ScaleRule::Max => self.round(standard),
                _ => self.search(kernels, block, standard),
            };
            let codes = codes[start..].as_chunks_mut().0;
            if (self.blocks.levels, self.rule) == (Levels::Q4_0, ScaleRule::Max) {
                q4_0_codes(&padded, standard[1], codes.as_flattened_mut());
            } else {
                dispatch!(kernels, |simd| self.write_codes(
                    simd,
                    block,
                    self.book.grid(stored),
                    codes
                ));
            }
            ends.push(stored);
        }
        bits::pack(&codes[..values.len()], self.blocks.bits(), stream);
        (ends, outliers)
    }

    fn standard_ends(&self, [low, high]: [f32; 2], values: &[f32]) -> [f32; 2] {
        let magnitude = high.abs().max(low.abs());
        match (self.blocks.levels, self.blocks.range) {
            (Levels::Q4_0, _) => {
                // The first value of the largest magnitude becomes level −8.
                let extreme =
                    values.iter().find(|value| value.abs() == magnitude && magnitude > 0.0);
                let step = extreme.unwrap_or(&0.0) / -8.0;
                [-step, step]
            }
            (Levels::Int(_), Range::Absmax) => {
                // As in compressed-tensors, the extreme lies half a step inside the lowest level.
                let end = magnitude / self.book.top * (self.book.top + 1.0);
                [-end, end]
            }
            (_, Range::Absmax) => [-magnitude, magnitude],
            (_, Range::MinMax) => [low, high],
        }
    }

    fn round(&self, ends: [f32; 2]) -> [f32; 2] {
        let [low, high] = ends.map(|end| self.end_type.round(end));
        [if self.blocks.range == Range::MinMax { low } else { -high }, high]
    }

    /// The stored form of `standard` that leaves no value outside, as far as it can.
    fn covering(&self, standard: [f32; 2]) -> [f32; 2] {
        match self.blocks.range {
            Range::MinMax => {
                [-self.end_type.round_up(-standard[0]), self.end_type.round_up(standard[1])]
            }
            Range::Absmax => self.round(standard),
        }
    }

    /// The share of a range that is left when it gives up `lost` steps.
    fn keeping(&self, lost: f32) -> f32 {
        // NormalFloat's outer steps are wide.
        let steps = self.book.top / if self.book.table.is_some() { 1.5 } else { 1.0 };
        steps / (steps + lost)
    }

    /// Adds the stored ends that calibration tries for a block with these extremes.
    pub(crate) fn candidates(&self, extremes: [f32; 2], list: &mut Vec<[f32; 2]>) {
        let [low, high] = self.standard_ends(extremes, &extremes);
        list.push(self.covering([low, high]));
        if self.rule == ScaleRule::Max {
            return;
        }
        if self.blocks.range == Range::MinMax {
            let cuts =
                [-0.35, 0.0, 0.35, 0.7, 1.2].map(|lost| (high - low) * (1.0 - self.keeping(lost)));
            list.extend(cuts.iter().flat_map(|a| cuts.map(|b| self.round([low + a, high - b]))));
            return;
        }
        let scaled = |factor: f32| self.round([0.0, high * factor]);
        list.extend((-8..16).map(|fifth| scaled(self.keeping(fifth as f32 / 5.0))));
        if self.blocks.levels == Levels::Q4_0 {
            // With the other sign, the extreme lies at level 7.
            list.extend((0..8).map(|sixth| scaled(-8.0 / (6.7 + sixth as f32 / 6.0))));
        }
    }

    /// Rounds under a number of ranges, fits each result by least squares, and keeps the best
    /// unless the standard range is better once both are stored.
    fn search(&self, kernels: Kernels, block: Block, standard: [f32; 2]) -> [f32; 2] {
        let ([low, high], has_lows) = (standard, self.blocks.range == Range::MinMax);
        let covering = self.covering(standard);
        let unit = self.book.grid(standard)[0];
        if !unit.is_normal() {
            return covering;
        }
        let mut best = (f32::INFINITY, standard);
        let mut consider = |ends: Option<[f32; 2]>| {
            let fit = self.refit(kernels, block, ends.unwrap_or(best.1), unit);
            best = if fit.0 < best.0 { fit } else { best };
        };
        let shrunk =
            |share: f32, anchor: f32| Some([low, high].map(|end| anchor + (end - anchor) * share));
        if has_lows {
            for anchor in [low, (low + high) / 2.0, high] {
                [-0.6, 0.0, 0.4, 0.8, 1.3, 2.0]
                    .into_iter()
                    .for_each(|lost| consider(shrunk(self.keeping(lost), anchor)));
            }
        } else {
            (-5..9).for_each(|third| consider(shrunk(self.keeping(third as f32 / 3.0), 0.0)));
        }
        if block.len > LONG_BLOCK {
            let values = &block.vectors.as_flattened()[..block.len];
            let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / block.len as f64;
            let anchor = if has_lows { mean as f32 } else { 0.0 };
            for share in [0.8, 0.6, 0.45, 0.33, 0.25, 0.18, 0.12, 0.08] {
                consider(shrunk(share, anchor));
            }
        }
        consider(None);
        let error = |ends| {
            let grid = self.book.grid(ends);
            let squares = dispatch!(kernels, |simd| self.sums(simd, block, grid)).rr;
            if grid[0].is_normal() { squares * (grid[0] / unit).powi(2) } else { f32::INFINITY }
        };
        let found = self.round(best.1);
        let is_sound = found.iter().all(|end| end.abs() <= 4.0 * high.abs().max(low.abs()));
        if is_sound && error(found) < error(covering) { found } else { covering }
    }

    /// The squared error, in steps of `unit`, and the ends that best fit the codes under `ends`.
    fn refit(&self, kernels: Kernels, block: Block, ends: [f32; 2], unit: f32) -> (f32, [f32; 2]) {
        let [step, offset] = self.book.grid(ends);
        let Sums { l, ll, r, rl, rr } =
            dispatch!(kernels, |simd| self.sums(simd, block, [step, offset]));
        // Without a low end, the offset stays zero.
        let share = if self.blocks.range == Range::MinMax { 1.0 / block.len as f32 } else { 0.0 };
        let (variance, covariance) = (ll - l * l * share, rl - r * l * share);
        let stretch = if variance > 1e-3 { covariance / variance } else { 0.0 };
        let error = (rr - r * r * share - stretch * covariance) * (step / unit).powi(2);
        (error, self.book.ends([step * (1.0 + stretch), offset + step * (r - stretch * l) * share]))
    }

    #[inline(always)]
    fn sums<S: Simd>(&self, simd: S, block: Block, grid: [f32; 2]) -> Sums {
        let [mut l, mut ll, mut r, mut rl, mut rr] = [simd.splat(0.0); 5];
        let inverse = simd.splat(inverse(grid[0]));
        let offset = simd.splat(grid[1]);
        for (index, values) in block.vectors.iter().enumerate() {
            let scaled = (simd.load(values) - offset) * inverse;
            let mut level = self.nearest.find(simd, scaled).1;
            let mut residual = scaled - level;
            if (index + 1) * LANES > block.len {
                let is_real =
                    simd.load(&std::array::from_fn(|lane| f32::from(lane < block.len % LANES)));
                (level, residual) = (level * is_real, residual * is_real);
            }
            (l, ll, r) = (l + level, ll + level * level, r + residual);
            (rl, rr) = (rl + residual * level, rr + residual * residual);
        }
        Sums { l: l.sum(), ll: ll.sum(), r: r.sum(), rl: rl.sum(), rr: rr.sum() }
    }

    #[inline(always)]
    fn write_codes<S: Simd>(
        &self,
        simd: S,
        block: Block,
        grid: [f32; 2],
        codes: &mut [[u8; LANES]],
    ) {
        let inverse = simd.splat(inverse(grid[0]));
        let offset = simd.splat(grid[1]);
        for (codes, values) in codes.iter_mut().zip(block.vectors) {
            let wide = self.nearest.find(simd, (simd.load(values) - offset) * inverse).0;
            let signed = (wide - simd.splat_int(128)).to_i8();
            *codes = bytemuck::cast(
                bytemuck::cast::<_, u128>(signed) ^ u128::from_ne_bytes([128; LANES]),
            );
        }
    }
}

#[inline(always)]
pub(crate) fn inverse(step: f32) -> f32 {
    if step.is_normal() { 1.0 / step } else { 0.0 }
}

#[inline(always)]
fn extremes<S: Simd>(simd: S, block: Block) -> [f32; 2] {
    let (mut low, mut high) = (simd.load(&block.vectors[0]), simd.load(&block.vectors[0]));
    for values in block.vectors {
        (low, high) = (low.min(simd.load(values)), high.max(simd.load(values)));
    }
    // Adding zero drops the sign of a zero, on which processors disagree.
    [0.0 - (simd.splat(0.0) - low).largest(), high.largest() + 0.0]
}

/// llama.cpp's rule: divide by the unrounded step, and round halves up.
fn q4_0_codes(values: &[f32], step: f32, codes: &mut [u8]) {
    let inverse = inverse(step);
    codes
        .iter_mut()
        .zip(values)
        .for_each(|(code, value)| *code = ((value * inverse + 8.5) as u8).min(15));
}
