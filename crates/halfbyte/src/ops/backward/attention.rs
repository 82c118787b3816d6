//! The gradients of causal attention over one sequence. Queries go in bands, and a lane is a query.

use super::add_scaled;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Number, Simd, exp};
use crate::error::{check_len, count_rows};
use crate::{Cpu, Error, Result};

const BAND: usize = 2 * LANES;
/// Smaller weights count as zero. They change no digit, and their products would be subnormal.
const LEAST_WEIGHT: f32 = 1e-10;

type Band = [[f32; LANES]; 2];
const ZEROS: Band = [[0.0; LANES]; 2];

/// The shape of an attention layer.
#[derive(Debug, Clone, Copy)]
pub struct CausalAttention<'a> {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key heads, and of value heads.
    pub key_heads: usize,
    /// The channels of a head.
    pub size: usize,
    /// The factor on every score.
    pub scale: f32,
    /// How many tokens a query sees, its own included.
    pub window: Option<usize>,
    /// A score for each head that takes part in the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
}

/// One head's `[token][channel]`, with zeros up to whole bands both ways.
struct Head {
    values: Vec<f32>,
    width: usize,
}

impl CausalAttention<'_> {
    /// The gradients of the queries, keys and values, which are all `[token][head][channel]`.
    pub fn backward(
        self,
        cpu: &Cpu,
        [queries, keys, values]: [&[f32]; 3],
        gradient: &[f32],
    ) -> Result<[Vec<f32>; 3]> {
        let Self { heads, key_heads, size, .. } = self;
        let tokens = count_rows("the queries", queries.len(), heads * size)?;
        if !heads.is_multiple_of(key_heads) {
            return Err(Error::Shape(format!("{heads} heads cannot share {key_heads} key heads")));
        }
        check_len("the keys", keys.len(), tokens, key_heads * size)?;
        check_len("the values", values.len(), tokens, key_heads * size)?;
        check_len("the gradient", gradient.len(), tokens, heads * size)?;
        check_len("the sinks", self.sinks.map_or(heads, <[f32]>::len), 1, heads)?;
        let places = |head: usize| {
            let shared = (head / (heads / key_heads) * size, key_heads * size);
            [(head * size, heads * size), shared, shared]
        };
        let found = cpu.pool.map(0..heads, |head| {
            let [of_head, shared, _] = places(head);
            let inputs =
                [(queries, of_head), (keys, shared), (values, shared), (gradient, of_head)];
            let inputs = inputs.map(|(all, place)| Head::new(all, place, size));
            let sink = self.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
            dispatch!(cpu.kernels(), |simd| self.of_head(simd, &inputs, sink))
        });
        let mut totals = [queries, keys, values].map(|input| vec![0.0; input.len()]);
        for (head, gradients) in found.iter().enumerate() {
            for ((total, bands), (first, stride)) in
                totals.iter_mut().zip(gradients).zip(places(head))
            {
                for (left, bands) in
                    (0..).step_by(BAND).zip(bands.chunks(tokens.next_multiple_of(BAND)))
                {
                    for (row, band) in total.chunks_mut(stride).zip(bands) {
                        add_scaled(&mut row[first + left..first + size], 1.0, band.as_flattened());
                    }
                }
            }
        }
        Ok(totals)
    }

    /// Each gradient is `[band of channels][token]`.
    #[inline(always)]
    fn of_head<S: Simd>(self, simd: S, inputs: &[Head; 4], sink: f32) -> [Vec<Band>; 3] {
        let [queries, keys, values, gradient] = inputs;
        let width = keys.width;
        let tokens = keys.values.len() / keys.width;
        let mut results = [(); 3].map(|()| vec![ZEROS; width / BAND * tokens]);
        let by_channel = (0..width * tokens).map(|i| keys.values[i % tokens * width + i / tokens]);
        let keys_by_channel = Vec::from_iter(by_channel);
        for top in (0..tokens).step_by(BAND) {
            let end = top + BAND;
            // Both are `[key][query]`.
            let (mut weights, mut slopes) = (vec![ZEROS; end], vec![ZEROS; end]);
            add_product(simd, (&keys.values, width), &queries.transposed(top), &mut weights);
            add_product(simd, (&values.values, width), &gradient.transposed(top), &mut slopes);
            for half in 0..2 {
                self.through_softmax(
                    simd,
                    (top + half * LANES, half),
                    sink,
                    &mut weights,
                    &mut slopes,
                );
            }
            let mut of_queries = vec![ZEROS; width];
            add_product(simd, (&keys_by_channel, tokens), &slopes, &mut of_queries);
            for (channel, band) in of_queries.iter().enumerate() {
                let targets = &mut results[0][channel / BAND * tokens + top..];
                for (target, &value) in targets.iter_mut().zip(band.as_flattened()) {
                    target.as_flattened_mut()[channel % BAND] = value;
                }
            }
            for (index, factors, source) in [(1, &slopes, queries), (2, &weights, gradient)] {
                let factors = (factors.as_flattened().as_flattened(), BAND);
                for (band, sums) in results[index].chunks_mut(tokens).enumerate() {
                    add_product(simd, factors, &source.square(top, band), &mut sums[..end]);
                }
            }
        }
        results
    }

    /// Turns the scores of sixteen queries into weights, and the weights' gradients into the scores'.
    #[inline(always)]
    fn through_softmax<S: Simd>(
        self,
        simd: S,
        (first, half): (usize, usize),
        sink: f32,
        weights: &mut [Band],
        slopes: &mut [Band],
    ) {
        let (zero, scale) = (simd.splat(0.0), simd.splat(self.scale));
        let positions = simd.load(&std::array::from_fn(|lane| (first + lane) as f32));
        let window = simd.splat(self.window.map_or(f32::INFINITY, |window| window as f32));
        let hidden = simd.splat(f32::NEG_INFINITY).to_bits();
        let mut peak = simd.splat(sink);
        for (key, scores) in weights.iter_mut().enumerate() {
            let age = positions - simd.splat(key as f32);
            let is_seen = simd.splat(-1.0).less_than(age) & age.less_than(window);
            let score = is_seen.select((simd.load(&scores[half]) * scale).to_bits(), hidden);
            scores[half] = score.as_floats().to_array();
            peak = score.as_floats().max(peak);
        }
        let mut total = exp(simd, simd.splat(sink) - peak);
        let mut mean = zero;
        for (weights, slopes) in weights.iter_mut().zip(&*slopes) {
            let odds = exp(simd, simd.load(&weights[half]) - peak);
            let is_tiny = odds.less_than(simd.splat(LEAST_WEIGHT));
            let odds = is_tiny.select(zero.to_bits(), odds.to_bits()).as_floats();
            weights[half] = odds.to_array();
            total = total + odds;
            mean = odds.fma(simd.load(&slopes[half]), mean);
        }
        let inverse = simd.splat(1.0) / total;
        for (weights, slopes) in weights.iter_mut().zip(slopes) {
            let weight = simd.load(&weights[half]) * inverse;
            weights[half] = weight.to_array();
            slopes[half] =
                (weight * (simd.load(&slopes[half]) - mean * inverse) * scale).to_array();
        }
    }
}

impl Head {
    fn new(all: &[f32], (first, stride): (usize, usize), size: usize) -> Self {
        let width = size.next_multiple_of(BAND);
        let mut values = vec![0.0; (all.len() / stride).next_multiple_of(BAND) * width];
        for (target, row) in values.chunks_mut(width).zip(all.chunks(stride)) {
            target[..size].copy_from_slice(&row[first..][..size]);
        }
        Self { values, width }
    }

    /// A band of tokens, as `[channel][token]`.
    fn transposed(&self, top: usize) -> Vec<Band> {
        let mut channels = vec![ZEROS; self.width];
        for (lane, row) in self.values.chunks(self.width).skip(top).take(BAND).enumerate() {
            for (channel, &value) in channels.iter_mut().zip(row) {
                channel.as_flattened_mut()[lane] = value;
            }
        }
        channels
    }

    /// A band of channels of a band of tokens.
    fn square(&self, top: usize, band: usize) -> Vec<Band> {
        let rows = self.values.chunks(self.width).skip(top).take(BAND);
        rows.map(|row| row.as_chunks().0.as_chunks().0[band]).collect()
    }
}

/// Adds `a · b` to `sums`. `a` comes with its stride.
#[inline(always)]
fn add_product<S: Simd>(simd: S, a: (&[f32], usize), b: &[Band], sums: &mut [Band]) {
    if S::VECTORS >= 32 {
        add_tiles::<S, 8, 2>(simd, a, b, 0, sums);
    } else {
        add_tiles::<S, 4, 1>(simd, a, b, 0, sums);
        add_tiles::<S, 4, 1>(simd, a, b, 1, sums);
    }
}

#[inline(always)]
fn add_tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    (a, stride): (&[f32], usize),
    b: &[Band],
    first: usize,
    sums: &mut [Band],
) {
    for (index, tile) in sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        let mut rows = [&a[..b.len()]; ROWS];
        let mut running = [[simd.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            rows[row] = &a[(index * ROWS + row) * stride..][..b.len()];
            for v in 0..VECTORS {
                running[row][v] = simd.load(&tile[row][first + v]);
            }
        }
        for (term, b) in b.iter().enumerate() {
            for (running, row) in running.iter_mut().zip(rows) {
                for (v, sum) in running.iter_mut().enumerate() {
                    *sum = simd.splat(row[term]).mul_add(simd.load(&b[first + v]), *sum);
                }
            }
        }
        for (target, running) in tile.iter_mut().zip(&running) {
            for (v, sum) in running.iter().enumerate() {
                target[first + v] = sum.to_array();
            }
        }
    }
}
