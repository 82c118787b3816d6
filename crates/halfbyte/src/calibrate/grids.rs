//! Every format as calibration sees it: a block stores two numbers, which give a step and an offset.

use crate::Kernels;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::format::{Blockwise, FloatType, Ggml, Mxfp4, Nvfp4, Packed, Q8_0};
use crate::format::{bits, e2m1, e4m3, e8m0, nvfp4, q8_0};
use crate::quantize::blockwise::Encoder;
use crate::quantize::nvfp4::{CANDIDATES, candidate, standard_scale};
use crate::quantize::{ggml, mxfp4};
use crate::{Result, ScaleRule};
use half::f16;

/// A blockwise format's low and high end, or the step and offset of one of ggml's groups. The others
/// keep their scale, or its code, in the second.
pub(super) type Ends = [f32; 2];

const Q8_0_TOP: f32 = 127.0;

pub(super) struct Grids<'a> {
    format: Format<'a>,
    rule: ScaleRule,
    /// Feedback may ask for more than the largest weight, but gets no range beyond this.
    limit: f32,
}

enum Format<'a> {
    Nvfp4(&'a Nvfp4),
    Mxfp4(&'a Mxfp4),
    Q8_0(&'a Q8_0),
    Blockwise(&'a Blockwise, Box<Encoder>),
    /// A block here is one of its groups. The scales above those stay as they are.
    Ggml(&'a Ggml, Box<ggml::Encoder>),
}

impl<'a> Grids<'a> {
    pub(super) fn new(plain: &'a Packed, rule: ScaleRule, largest: f32) -> Self {
        let format = match plain {
            Packed::Nvfp4(matrix) => Format::Nvfp4(matrix),
            Packed::Mxfp4(matrix) => Format::Mxfp4(matrix),
            Packed::Q8_0(matrix) => Format::Q8_0(matrix),
            Packed::Blockwise(matrix) => {
                let encoder = Encoder::new(matrix.blocks, rule, matrix.end_type, None);
                Format::Blockwise(matrix, Box::new(encoder))
            }
            Packed::Ggml(matrix) => {
                Format::Ggml(matrix, Box::new(ggml::Encoder::new(matrix.kind, rule)))
            }
        };
        Self { format, rule, limit: 2.0 * largest }
    }

    pub(super) fn block_len(&self) -> usize {
        match &self.format {
            Format::Nvfp4(_) => nvfp4::BLOCK,
            Format::Mxfp4(_) => Mxfp4::BLOCK,
            Format::Q8_0(_) => q8_0::BLOCK,
            Format::Blockwise(matrix, _) => matrix.block_len(),
            Format::Ggml(matrix, _) => matrix.kind.group_len(),
        }
    }

    /// What the plain encoding stores for a block.
    pub(super) fn plain(&self, block: usize) -> Ends {
        match &self.format {
            Format::Nvfp4(matrix) => [0.0, matrix.scales()[block].into()],
            Format::Mxfp4(matrix) => [0.0, matrix.scales()[block].into()],
            Format::Q8_0(matrix) => [0.0, matrix.blocks[block].scale().into()],
            Format::Blockwise(matrix, _) => matrix.ends_of(block),
            Format::Ggml(matrix, encoder) => {
                let layout = encoder.layout;
                let groups = encoder.layout.groups();
                layout.grid(&layout.read_scales(matrix.block(block / groups)), block % groups)
            }
        }
    }

    /// Adds what each of sixteen blocks with these extremes might store. Every block gets as many.
    pub(super) fn candidates(
        &self,
        kernels: Kernels,
        blocks: [usize; LANES],
        extremes: [[f32; LANES]; 2],
        list: &mut Vec<Ends>,
    ) {
        let limited = |end: f32| end.max(-self.limit).min(self.limit);
        let [lows, highs] = extremes.map(|ends| ends.map(limited));
        let Format::Ggml(matrix, encoder) = &self.format else {
            let pairs = lows.into_iter().zip(highs);
            return pairs.for_each(|(low, high)| self.candidates_of_one([low, high], list));
        };
        let scales = blocks.map(|group| ggml_scales(matrix, group / encoder.layout.groups()));
        let scales = [0, 1].map(|side| scales.map(|pair| pair[side]));
        let start = list.len();
        let count = encoder.candidate_count();
        list.resize(start + LANES * count, [0.0; 2]);
        dispatch!(kernels, |simd| {
            // Adding zero drops the sign of a zero, on which processors disagree.
            let zero = simd.splat(0.0);
            let extremes = [simd.load(&lows) + zero, simd.load(&highs) + zero];
            let scales = [simd.load(&scales[0]), simd.load(&scales[1])];
            for index in 0..count {
                let [steps, offsets] = encoder.candidate(simd, index, extremes, scales);
                let (steps, offsets) = (steps.to_array(), offsets.to_array());
                for lane in 0..LANES {
                    list[start + lane * count + index] = [steps[lane], offsets[lane]];
                }
            }
        });
    }

    fn candidates_of_one(&self, extremes: [f32; 2], list: &mut Vec<Ends>) {
        let largest = extremes[0].abs().max(extremes[1].abs());
        let count = if self.rule == ScaleRule::Max { 1 } else { usize::MAX };
        match &self.format {
            Format::Nvfp4(matrix) => {
                let standard = standard_scale(largest, matrix.global_scale());
                let codes = CANDIDATES.iter().map(|&distance| candidate(standard, distance));
                list.extend(codes.take(count).map(|code| [0.0, code.into()]));
            }
            Format::Mxfp4(_) => {
                let standard = mxfp4::standard_scale(largest);
                let codes = mxfp4::CANDIDATES.map(|distance| mxfp4::candidate(standard, distance));
                list.extend(codes.into_iter().take(count).map(|code| [0.0, code.into()]));
            }
            Format::Q8_0(_) => list.push([0.0, FloatType::F16.round_up(largest / Q8_0_TOP)]),
            Format::Blockwise(_, encoder) => encoder.candidates(extremes, list),
            Format::Ggml(..) => unreachable!("its candidates come sixteen at a time"),
        }
    }

    /// The steps and the offsets of sixteen blocks.
    #[inline(always)]
    pub(super) fn grids<S: Simd>(&self, simd: S, ends: &[Ends; LANES]) -> [[f32; LANES]; 2] {
        let mut steps = [0.0; LANES];
        let mut offsets = [0.0; LANES];
        for (step, &[_, scale]) in steps.iter_mut().zip(ends) {
            *step = scale;
        }
        match &self.format {
            Format::Nvfp4(matrix) => {
                let scales = e4m3::decode_lanes(simd, simd.load(&steps).truncate());
                steps = (scales * simd.splat(matrix.global_scale())).to_array();
            }
            Format::Mxfp4(_) => steps = steps.map(|code| e8m0::decode(code as u8)),
            Format::Q8_0(_) => {}
            Format::Ggml(..) => {
                for (lane, &grid) in ends.iter().enumerate() {
                    [steps[lane], offsets[lane]] = grid;
                }
            }
            Format::Blockwise(_, encoder) => {
                for (lane, &ends) in ends.iter().enumerate() {
                    [steps[lane], offsets[lane]] = encoder.book.grid(ends);
                }
            }
        }
        [steps, offsets]
    }

    /// The nearest codes and their levels.
    #[inline(always)]
    pub(super) fn nearest<S: Simd>(&self, simd: S, scaled: S::F32) -> (S::I32, S::F32) {
        match &self.format {
            Format::Nvfp4(_) | Format::Mxfp4(_) => {
                let sign = scaled.to_bits() & simd.splat_int(i32::MIN);
                let level = e2m1::round_lanes(simd, scaled.abs()).to_bits() | sign;
                (e2m1::encode_lanes(simd, scaled), level.as_floats())
            }
            Format::Q8_0(_) => {
                let rounder = simd.splat(1.5 * (1 << 23) as f32);
                let sum = scaled.max(simd.splat(-Q8_0_TOP)).min(simd.splat(Q8_0_TOP)) + rounder;
                (sum.to_bits(), sum - rounder)
            }
            Format::Blockwise(_, encoder) => encoder.nearest.find(simd, scaled),
            Format::Ggml(_, encoder) => encoder.nearest.find(simd, scaled),
        }
    }

    /// The matrix with these codes, and with these ends unless there are none.
    pub(super) fn assemble(&self, codes: &[u8], ends: &[Ends]) -> Result<Packed> {
        let all_ends = (0..codes.len().div_ceil(self.block_len()))
            .map(|block| ends.get(block).copied().unwrap_or_else(|| self.plain(block)));
        let stream = |width: u32| {
            let mut stream = vec![0; (codes.len() * width as usize).div_ceil(8)];
            bits::pack(codes, width, &mut stream);
            stream
        };
        match self.format {
            Format::Nvfp4(plain) => {
                let ((rows, columns), global) = (plain.shape(), plain.global_scale());
                let scales = all_ends.map(|[_, code]| code as u8).collect();
                Nvfp4::from_parts(rows, columns, stream(4), scales, global).map(Packed::Nvfp4)
            }
            Format::Mxfp4(plain) => {
                let (rows, columns) = plain.shape();
                let scales = all_ends.map(|[_, code]| code as u8).collect();
                Mxfp4::from_parts(rows, columns, stream(4), scales).map(Packed::Mxfp4)
            }
            Format::Q8_0(plain) => {
                let ((rows, columns), mut bytes) = (plain.shape(), Vec::new());
                for ([_, scale], codes) in all_ends.zip(codes.chunks(q8_0::BLOCK)) {
                    bytes.extend(f16::from_f32(scale).to_le_bytes().iter().chain(codes));
                }
                Q8_0::from_bytes(rows, columns, &bytes).map(Packed::Q8_0)
            }
            Format::Blockwise(plain, _) => {
                let codes = stream(plain.blocks.bits());
                let mut matrix = Blockwise { codes, lows: vec![], highs: vec![], ..*plain };
                all_ends.for_each(|ends| matrix.push_ends(ends));
                Ok(Packed::Blockwise(matrix))
            }
            Format::Ggml(plain, ref encoder) => {
                let layout = encoder.layout;
                let all_ends = Vec::from_iter(all_ends);
                let mut bytes = vec![0; plain.bytes.len()];
                let parts = all_ends.chunks(layout.groups()).zip(codes.chunks(layout.block_len));
                for (index, (block, (grids, codes))) in
                    bytes.chunks_mut(layout.block_bytes).zip(parts).enumerate()
                {
                    encoder.write(ggml_scales(plain, index), grids, codes, block);
                }
                Ok(Packed::Ggml(Ggml { bytes, ..*plain }))
            }
        }
    }
}

fn ggml_scales(matrix: &Ggml, block: usize) -> [f32; 2] {
    matrix.kind.describe().read_outer_scales(matrix.block(block)).map(f16::to_f32)
}
