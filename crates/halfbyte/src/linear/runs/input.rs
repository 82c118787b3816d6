//! Inputs rounded to eight bits in long runs, with their strongest columns apart.

use super::RUN;
use super::weights::{CODE_OFFSET, LEAST_RANGE};
use crate::cpu::bytes::{ByteOps, round_product};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES};
use crate::linear::activations::BLOCK;
use crate::{Cpu, Kernels};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// Tokens whose sums fit AVX-512's registers.
pub(super) const BAND: usize = 16;
/// The columns that are kept apart. No row is shorter.
pub(super) const STRONG: usize = BLOCK;
/// The tokens by which columns are ranked.
const SAMPLED_TOKENS: usize = 32;

/// One run of a band of tokens.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Band {
    /// Not finite if an input was not, so that the outputs are not either.
    pub(super) scales: [f32; BAND],
    /// Cancels [`CODE_OFFSET`] in each token's product.
    pub(super) corrections: [i32; BAND],
    /// Four codes to a word, with each block's in the order of the weights' numbers.
    pub(super) codes: [[i32; RUN / 4]; BAND],
}

/// How a row is cut into runs, which are about equally long.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Layout {
    columns: usize,
    run_len: usize,
}

impl Layout {
    fn new(columns: usize) -> Self {
        Self { columns, run_len: columns.div_ceil(columns.div_ceil(RUN)).next_multiple_of(BLOCK) }
    }

    pub(super) fn count(self) -> usize {
        self.columns.div_ceil(self.run_len)
    }

    pub(super) fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.columns).step_by(self.run_len);
        starts.map(move |start| start..self.columns.min(start + self.run_len))
    }
}

/// Rounded tokens, and memory that is reused for the next ones.
#[derive(Debug, Default)]
pub(in crate::linear) struct RunInput {
    layout: Layout,
    /// `[band][run]`
    bands: Vec<Band>,
    strong_columns: [usize; STRONG],
    /// Each token's values in those columns.
    strong: Vec<[f32; STRONG]>,
}

/// The tokens of a [`RunInput`] from one on.
#[derive(Clone, Copy)]
pub(in crate::linear) struct Runs<'a> {
    pub(super) layout: Layout,
    pub(super) bands: &'a [Band],
    pub(super) strong_columns: &'a [usize; STRONG],
    pub(super) strong: &'a [[f32; STRONG]],
}

impl RunInput {
    pub(in crate::linear) fn fill(&mut self, cpu: &Cpu, input: &[f32], columns: usize) {
        let layout = Layout::new(columns);
        let tokens = input.len() / columns;
        self.make_room(layout, tokens);
        self.strong_columns = strongest_columns(cpu.kernels(), input, columns);
        let mut kept = vec![1.0; columns];
        self.strong_columns.iter().for_each(|&column| kept[column] = 0.0);

        let targets = self.bands.chunks_mut(layout.count()).zip(self.strong.chunks_mut(BAND));
        cpu.pool.map(input.chunks(BAND * columns).zip(targets), |(rows, (bands, strong))| {
            for (token, (row, strong)) in rows.chunks(columns).zip(strong).enumerate() {
                dispatch!(cpu.kernels(), |simd| {
                    for (band, run) in bands.iter_mut().zip(layout.runs()) {
                        band.round(simd, token, &row[run.clone()], &kept[run]);
                    }
                });
                for (value, &column) in strong.iter_mut().zip(&self.strong_columns) {
                    *value = row[column];
                }
            }
        });
    }

    /// Copies some tokens of another input.
    pub(in crate::linear) fn gather(&mut self, source: Runs, tokens: &[u32]) {
        let count = source.layout.count();
        self.make_room(source.layout, tokens.len());
        self.strong_columns = *source.strong_columns;
        for (place, token) in tokens.iter().map(|&token| token as usize).enumerate() {
            let targets = &mut self.bands[place / BAND * count..][..count];
            for (target, band) in targets.iter_mut().zip(&source.bands[token / BAND * count..]) {
                target.scales[place % BAND] = band.scales[token % BAND];
                target.corrections[place % BAND] = band.corrections[token % BAND];
                target.codes[place % BAND] = band.codes[token % BAND];
            }
            self.strong[place] = source.strong[token];
        }
    }

    /// `first` must begin a band.
    pub(in crate::linear) fn tokens_from(&self, first: usize) -> Runs<'_> {
        Runs {
            layout: self.layout,
            bands: &self.bands[first / BAND * self.layout.count()..],
            strong_columns: &self.strong_columns,
            strong: &self.strong[first..],
        }
    }

    fn make_room(&mut self, layout: Layout, tokens: usize) {
        let bands = tokens.div_ceil(BAND) * layout.count();
        self.layout = layout;
        self.bands.resize(bands.max(self.bands.len()), Band::zeroed());
        self.strong.resize(tokens.next_multiple_of(BAND).max(self.strong.len()), [0.0; STRONG]);
    }
}

impl Band {
    /// Rounds one token's values, each times its factor in `kept`.
    #[inline(always)]
    fn round<S: ByteOps>(&mut self, simd: S, token: usize, values: &[f32], kept: &[f32]) {
        let mut masked = [simd.splat(0.0); RUN / LANES];
        // Compared as integers, NaN outranks every magnitude and so reaches the scale.
        let mut range = simd.splat(LEAST_RANGE).to_bits();
        let pairs = values.as_chunks().0.iter().zip(kept.as_chunks().0);
        for (masked, (values, kept)) in masked.iter_mut().zip(pairs) {
            *masked = simd.load(values) * simd.load(kept);
            range = range.max(masked.abs().to_bits());
        }
        let range: f32 = bytemuck::cast(range.to_array().into_iter().fold(0, i32::max));
        let factor = simd.splat(127.0 / range);

        let mut total = simd.splat_int(0);
        let targets = self.codes[token].as_chunks_mut().0.iter_mut();
        for (target, masked) in targets.zip(masked.as_chunks::<4>().0) {
            let mut codes = [total; 4];
            for (codes, &values) in codes.iter_mut().zip(masked) {
                *codes = round_product(simd, values, factor);
                total = total + *codes;
            }
            *target = simd.pack_bytes(codes);
        }
        self.scales[token] = range / 127.0;
        // Codes of non-finite inputs are arbitrary, and so is their sum.
        let total = total.to_array().into_iter().fold(0, i32::wrapping_add);
        self.corrections[token] = total.wrapping_mul(-CODE_OFFSET);
    }
}

/// The columns with the greatest sums of squares, over tokens from all over the input.
fn strongest_columns(kernels: Kernels, input: &[f32], columns: usize) -> [usize; STRONG] {
    let stride = (input.len() / columns).div_ceil(SAMPLED_TOKENS);
    let mut powers = vec![0.0f32; columns];
    dispatch!(kernels, |_| {
        for row in input.chunks(columns).step_by(stride) {
            for (power, value) in powers.iter_mut().zip(row) {
                *power += value * value;
            }
        }
    });
    let mut ranked = Vec::from_iter(0..columns);
    ranked.select_nth_unstable_by(STRONG - 1, |&a, &b| {
        powers[b].total_cmp(&powers[a]).then(a.cmp(&b))
    });
    ranked[..STRONG].sort_unstable();
    std::array::from_fn(|index| ranked[index])
}
