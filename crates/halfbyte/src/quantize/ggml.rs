//! The encoder of llama.cpp's formats. A lane is a group, so nothing is summed across lanes.
//!
//! A block's scales follow from its extremes. Each group then tries steps and offsets that can be
//! stored under those, so the search sees both levels of rounding.

use super::ScaleRule;
use super::nearest::Nearest;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::format::float::with_floats;
use crate::format::ggml::block::Scales;
use crate::format::ggml::types::{Description, Levels};
use crate::format::{FloatType, Floats, Ggml, GgmlType, Matrix, TASK_VALUES, blocks_per_row};
use crate::{Cpu, Error, Kernels, Result};
use half::f16;

/// Beyond this, an offset that calibration asks for could overflow `f16`.
const LARGEST: f32 = 16000.0;
/// Leaves a block's widest group room for a wider step, which error feedback often wants.
const HEADROOM: f32 = 1.12;
const MAX_GROUP: usize = 32;

/// A step and an offset, or the scales of both, for each lane.
type Pair<S> = [<S as Simd>::F32; 2];

impl Ggml {
    /// Encodes `matrix`. The bytes are the same for every instruction set and thread count.
    pub fn encode(cpu: &Cpu, matrix: Matrix, kind: GgmlType, rule: ScaleRule) -> Result<Self> {
        let Matrix { values, rows, columns } = matrix;
        let blocks = rows * blocks_per_row(kind.name(), columns, kind.block_len())?;
        let largest = matrix.max_magnitude(cpu)?;
        if largest > LARGEST {
            let name = kind.name();
            return Err(Error::Scale(format!(
                "{largest:e} is too large for {name}'s 16-bit scales"
            )));
        }
        let encoder = Encoder::new(kind, rule);
        let mut bytes = vec![0; blocks * kind.block_bytes()];
        let task_bytes = TASK_VALUES / kind.block_len() * kind.block_bytes();
        with_floats!(values, |values| {
            cpu.pool.map(
                values.chunks(TASK_VALUES).zip(bytes.chunks_mut(task_bytes)),
                |(values, bytes)| {
                    encoder.encode(cpu.kernels(), &Floats::from(values).as_f32(), bytes)
                },
            )
        });
        Ok(Self { kind, rows, columns, bytes })
    }
}

pub(crate) struct Encoder {
    pub(crate) layout: &'static Description,
    pub(crate) nearest: Nearest,
    rule: ScaleRule,
    /// What each candidate asks for. Without offsets: the level that the extreme lands on. With
    /// them: the shares of the range that are cut off below and above.
    targets: Vec<[f32; 2]>,
    /// The steps that a group's range, or its extreme, spans under the first candidate.
    span: f32,
}

impl Encoder {
    pub(crate) fn new(kind: GgmlType, rule: ScaleRule) -> Self {
        let layout = kind.describe();
        let book = layout.codebook();
        let (lowest, highest) = (book.level(0), book.level(book.top as u8));
        let mut targets = Vec::new();
        if layout.has_offsets() {
            let cuts = [0.0, -0.35, 0.35, 0.7, 1.2].map(|lost| lost / (book.top + lost));
            targets.extend(cuts.iter().flat_map(|&below| cuts.map(|above| [below, above])));
        } else {
            let gap = if layout.levels == Levels::Iq4 { 20.0 } else { 1.0 };
            // Six-bit multipliers cannot tell finer steps apart.
            let fineness = if layout.multipliers.is_some() { 5 } else { 8 };
            let beyond = |count: i32| count as f32 * gap / fineness as f32;
            targets.push([lowest, 0.0]);
            let counts = (-fineness..=fineness + 1).filter(|&count| count != 0);
            targets.extend(counts.map(|count| [lowest - beyond(count), 0.0]));
            targets.extend((-fineness / 2..fineness).map(|count| [highest + beyond(count), 0.0]));
        }
        if rule == ScaleRule::Max {
            targets.truncate(1);
        }
        let span = if layout.has_offsets() { book.top } else { -lowest };
        Self { layout, nearest: Nearest::new(book, layout.bits), rule, targets, span }
    }

    pub(crate) fn candidate_count(&self) -> usize {
        self.targets.len()
    }

    /// A step and an offset to try for groups with these extremes, in blocks with these scales.
    #[inline(always)]
    pub(crate) fn candidate<S: Simd>(
        &self,
        simd: S,
        index: usize,
        [low, high]: Pair<S>,
        scales: Pair<S>,
    ) -> Pair<S> {
        let (zero, [first, second]) = (simd.splat(0.0), self.targets[index]);
        if !self.layout.has_offsets() {
            let extreme = high.less_than(zero - low).select(low.to_bits(), high.to_bits());
            return self.storable(simd, [extreme.as_floats() / simd.splat(first), zero], scales);
        }
        // The K types have no offset above zero.
        let low = if self.layout.multipliers.is_some() { low.min(zero) } else { low };
        let range = high - low;
        let step = range * simd.splat((1.0 - first - second) / self.span);
        self.storable(simd, [step, low + range * simd.splat(first)], scales)
    }

    /// The nearest step and offset that a block with these scales can store.
    #[inline(always)]
    fn storable<S: Simd>(&self, simd: S, [step, offset]: Pair<S>, scales: Pair<S>) -> Pair<S> {
        let Some(multipliers) = &self.layout.multipliers else {
            return [simd.load_f16(&step.to_f16()), simd.load_f16(&offset.to_f16())];
        };
        let rounder = simd.splat(1.5 * (1 << 23) as f32);
        let mut pair = [step, offset];
        for (value, scale) in pair.iter_mut().zip([scales[0], simd.splat(0.0) - scales[1]]) {
            let exact = (*value * inverse(simd, scale)).max(simd.splat(multipliers.lowest));
            *value = (exact.min(simd.splat(multipliers.highest)) + rounder - rounder) * scale;
        }
        pair
    }

    /// Fills a block of zeros. Its groups' `grids` must be storable under `scales`.
    pub(crate) fn write(
        &self,
        scales: [f32; 2],
        grids: &[[f32; 2]],
        codes: &[u8],
        block: &mut [u8],
    ) {
        let layout = self.layout;
        let scales = if layout.multipliers.is_some() { scales } else { grids[0] };
        let mut stored = Scales { scales: scales.map(f16::from_f32), ..Scales::default() };
        for (group, [step, offset]) in grids.iter().enumerate() {
            // Under a scale of zero the quotient is NaN, which becomes zero.
            stored.multipliers[group] = (step / scales[0]) as i8;
            if layout.has_offsets() {
                stored.multipliers[grids.len() + group] = (-offset / scales[1]) as i8;
            }
        }
        layout.write(&stored, codes, block);
    }

    fn encode(&self, kernels: Kernels, values: &[f32], bytes: &mut [u8]) {
        let &Description { block_len, block_bytes, group_len, .. } = self.layout;
        let batch_len = LANES * group_len;
        let groups = self.layout.groups();
        let batches = values.chunks(batch_len).zip(bytes.chunks_mut(LANES / groups * block_bytes));
        for (values, bytes) in batches {
            let mut padded = [0.0; LANES * MAX_GROUP];
            padded[..values.len()].copy_from_slice(values);
            let mut codes = [0; LANES * MAX_GROUP];
            let [scales, grids] =
                dispatch!(kernels, |simd| self.encode_groups(simd, &padded, &mut codes));
            for (index, block) in bytes.chunks_mut(block_bytes).enumerate() {
                let grids = &grids[index * groups..][..groups];
                self.write(scales[index * groups], grids, &codes[index * block_len..], block);
            }
        }
    }

    /// Fills `codes` for sixteen groups, and returns their blocks' scales and their own grids.
    #[inline(always)]
    fn encode_groups<S: Simd>(
        &self,
        simd: S,
        values: &[f32],
        codes: &mut [u8],
    ) -> [[[f32; 2]; LANES]; 2] {
        let parts = self.layout.group_len / LANES;
        let mut squares = [[simd.splat(0.0); LANES]; MAX_GROUP / LANES];
        for (part, square) in squares[..parts].iter_mut().enumerate() {
            for (lane, row) in square.iter_mut().enumerate() {
                *row = simd.load(&values.as_chunks().0[lane * parts + part]);
            }
            *square = FloatVector::transpose(*square);
        }
        let places = &squares.as_flattened()[..self.layout.group_len];
        let mut extremes = [places[0]; 2];
        for &place in places {
            extremes = [extremes[0].min(place), extremes[1].max(place)];
        }
        // Adding zero drops the sign of a zero, on which processors disagree.
        extremes = [extremes[0] + simd.splat(0.0), extremes[1] + simd.splat(0.0)];
        let scales = self.block_scales(extremes[0].to_array(), extremes[1].to_array());
        let scales = [simd.load(&scales[0]), simd.load(&scales[1])];
        let [step, offset] = self.search(simd, places, extremes, scales);

        let inverse = inverse(simd, step);
        for (part, mut square) in squares.into_iter().take(parts).enumerate() {
            for place in &mut square {
                *place = self.nearest.find(simd, (*place - offset) * inverse).0.as_floats();
            }
            for (lane, &row) in FloatVector::transpose(square).iter().enumerate() {
                codes.as_chunks_mut::<LANES>().0[lane * parts + part] =
                    bytemuck::cast(row.to_bits().to_i8());
            }
        }
        [
            by_lane(scales[0].to_array(), scales[1].to_array()),
            by_lane(step.to_array(), offset.to_array()),
        ]
    }

    /// For each group, the scales of its block.
    fn block_scales(&self, lows: [f32; LANES], highs: [f32; LANES]) -> [[f32; LANES]; 2] {
        let mut scales = [[0.0; LANES]; 2];
        let Some(multipliers) = &self.layout.multipliers else { return scales };
        let scale_for =
            |widest: f32| FloatType::F16.round_up(widest * HEADROOM / multipliers.highest);
        for first in (0..LANES).step_by(self.layout.groups()) {
            let lanes = first..first + self.layout.groups();
            let mut widest = 0f32;
            let mut deepest = 0f32;
            for lane in lanes.clone() {
                let depth = (0.0 - lows[lane]).max(0.0);
                let high = highs[lane];
                let has_offsets = self.layout.has_offsets();
                widest = widest.max(if has_offsets { high + depth } else { high.max(depth) });
                deepest = deepest.max(if has_offsets { depth } else { 0.0 });
            }
            scales[0][lanes.clone()].fill(scale_for(widest / self.span));
            scales[1][lanes].fill(scale_for(deepest));
        }
        scales
    }

    /// The best candidate, or its least-squares fit if that is better still once it is stored.
    #[inline(always)]
    fn search<S: Simd>(
        &self,
        simd: S,
        places: &[S::F32],
        extremes: Pair<S>,
        scales: Pair<S>,
    ) -> Pair<S> {
        let mut best = self.candidate(simd, 0, extremes, scales);
        if self.rule == ScaleRule::Max {
            return best;
        }
        let mut least = self.error(simd, places, best);
        for index in 1..self.targets.len() + 2 {
            let grid = match index < self.targets.len() {
                true => self.candidate(simd, index, extremes, scales),
                false => self.storable(simd, self.fit(simd, places, best), scales),
            };
            let error = self.error(simd, places, grid);
            let is_better = error.less_than(least);
            for (best, new) in best.iter_mut().zip(grid) {
                *best = is_better.select(new.to_bits(), best.to_bits()).as_floats();
            }
            least = error.min(least);
        }
        best
    }

    #[inline(always)]
    fn error<S: Simd>(&self, simd: S, places: &[S::F32], [step, offset]: Pair<S>) -> S::F32 {
        let inverse = inverse(simd, step);
        let mut error = simd.splat(0.0);
        for &place in places {
            let above = place - offset;
            let miss = above - self.nearest.find(simd, above * inverse).1 * step;
            error = error + miss * miss;
        }
        error
    }

    /// The grid that best fits the codes under `[step, offset]`.
    #[inline(always)]
    fn fit<S: Simd>(&self, simd: S, places: &[S::F32], [step, offset]: Pair<S>) -> Pair<S> {
        let [mut levels, mut squares, mut values, mut products] = [simd.splat(0.0); 4];
        let inverse_step = inverse(simd, step);
        for &place in places {
            let level = self.nearest.find(simd, (place - offset) * inverse_step).1;
            levels = levels + level;
            squares = squares + level * level;
            values = values + place;
            products = products + level * place;
        }
        // Without offsets, the line goes through zero.
        let share = if self.layout.has_offsets() { 1.0 / places.len() as f32 } else { 0.0 };
        let mean_level = levels * simd.splat(share);
        let step = (products - mean_level * values) * inverse(simd, squares - mean_level * levels);
        [step, values * simd.splat(share) - mean_level * step + simd.splat(0.0)]
    }
}

/// Zero where a value is too small to have an inverse.
#[inline(always)]
fn inverse<S: Simd>(simd: S, values: S::F32) -> S::F32 {
    let is_usable = simd.splat(f32::MIN_POSITIVE).less_than(values.abs());
    (is_usable & (simd.splat(1.0) / values).to_bits()).as_floats()
}

fn by_lane(firsts: [f32; LANES], seconds: [f32; LANES]) -> [[f32; 2]; LANES] {
    std::array::from_fn(|lane| [firsts[lane], seconds[lane]])
}
