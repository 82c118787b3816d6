//! The delta rule a chunk of tokens at a time, for prefill: the WY form of
//! [Yang and others](https://arxiv.org/abs/2406.06484).
//!
//! With S the state before the chunk, γₜ the decay from there to token t, and Dₜₛ that from token s,
//!
//! ```text
//! uₜ = βₜ (vₜ − γₜ Sᵀkₜ − Σₛ<ₜ Dₜₛ (kₜ·kₛ) uₛ)
//! oₜ = γₜ Sᵀqₜ + Σₛ≤ₜ Dₜₛ (qₜ·kₛ) uₛ
//! S ← γₙ S + Σₛ Dₙₛ kₛ uₛᵀ, where n is the last token
//! ```
//!
//! so the state meets only matrix products. Decays are multiplied and never divided, so none overflows.

use super::{MIN_DECAY, StripRow, Task, flush};
use crate::Kernels;
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd, load_first, store_first};
use std::ops::Range;

/// The tokens of a chunk. The work within a chunk grows with its square, and one vector's worth
/// already fills the register tiles.
pub(super) const CHUNK: usize = LANES;

/// Tokens whose sums over the chunk's earlier tokens are taken side by side, to hide their latency.
const BAND: usize = 4;

/// One value for each token of a chunk.
type PerToken = [f32; CHUNK];

/// A vector for each token of a chunk.
#[derive(Clone, Default)]
#[repr(align(64))]
struct Square([[f32; LANES]; CHUNK]);

/// What the value heads of a key head share in a chunk. Tokens beyond its end are zero.
struct Chunk {
    tokens: Range<usize>,
    /// Normalized, as `[channel][token]`.
    queries: Aligned<f32>,
    keys: Aligned<f32>,
    /// qₜ·kₛ and kₜ·kₛ, as `[t][s]`.
    query_scores: Square,
    key_scores: Square,
}

/// A value head's factors in a chunk.
#[derive(Default)]
struct Factors {
    /// The chunk's scores times Dₜₛ.
    query_scores: Square,
    key_scores: Square,
    betas: PerToken,
    /// γₜ
    from_start: PerToken,
    /// Dₙₛ
    to_end: PerToken,
}

pub(super) fn run(kernels: Kernels, task: &mut Task, state: &mut [StripRow], tokens: Range<usize>) {
    let key_size = task.rule.key_size;
    let mut chunk = Chunk::new(key_size);
    let mut factors = Factors::default();
    // A head's values and then its outputs. The caller's rows lie far apart and share few cache
    // sets, so each is visited once for all strips.
    let mut strips = vec![Square::default(); task.rule.strips()];
    for start in tokens.clone().step_by(CHUNK) {
        chunk.load(kernels, task, start..tokens.end.min(start + CHUNK));
        for (head, state) in state.chunks_mut(strips.len() * key_size).enumerate() {
            dispatch!(kernels, |simd| {
                factors.load(simd, task, &chunk, head);
                for (t, token) in chunk.tokens.clone().enumerate() {
                    for (strip, values) in strips.iter_mut().enumerate() {
                        values.0[t] = load_first(simd, task.value(token, head, strip)).to_array();
                    }
                }
                let mut upcoming = (start + CHUNK..tokens.end).take(CHUNK);
                for (values, rows) in strips.iter_mut().zip(state.chunks_mut(key_size)) {
                    // Spread over the strips, the requests overlap with arithmetic.
                    for token in upcoming.by_ref().take(CHUNK.div_ceil(task.rule.strips())) {
                        task.prefetch(simd, token, head);
                    }
                    chunk.advance(simd, &factors, values, rows);
                }
                for (t, token) in chunk.tokens.clone().enumerate() {
                    for (strip, outputs) in strips.iter().enumerate() {
                        store_first(simd.load(&outputs.0[t]), task.output(token, head, strip));
                    }
                }
            });
        }
    }
}

impl Chunk {
    fn new(key_size: usize) -> Self {
        let len = key_size.next_multiple_of(LANES) * CHUNK;
        Self {
            tokens: 0..0,
            queries: Aligned::zeroed(len),
            keys: Aligned::zeroed(len),
            query_scores: Square::default(),
            key_scores: Square::default(),
        }
    }

    fn load(&mut self, kernels: Kernels, task: &Task, tokens: Range<usize>) {
        self.tokens = tokens.clone();
        dispatch!(kernels, |simd| {
            let mut queries = [(&[][..], 0.0); CHUNK];
            let mut keys = queries;
            for (t, token) in tokens.clone().enumerate() {
                let (query_scale, key_scale) = task.scales(simd, token);
                queries[t] = (task.query(token), query_scale);
                keys[t] = (task.key(token), key_scale);
            }
            transpose(simd, &queries[..tokens.len()], &mut self.queries);
            transpose(simd, &keys[..tokens.len()], &mut self.keys);
            let keys = self.keys.as_chunks().0;
            project(simd, self.queries.as_chunks().0, keys, &mut self.query_scores);
            project(simd, keys, keys, &mut self.key_scores);
        });
    }

    /// Takes one strip through the chunk, and replaces its `values` with its outputs.
    #[inline(always)]
    fn advance<S: Simd>(
        &self,
        simd: S,
        factors: &Factors,
        values: &mut Square,
        rows: &mut [StripRow],
    ) {
        let keys = self.keys.as_chunks().0;
        let mut updates = Square::default();
        project(simd, keys, rows, &mut updates);
        factors.solve(simd, values, &mut updates);
        project(simd, self.queries.as_chunks().0, rows, values);
        factors.attend(simd, &updates, values);
        for (update, &to_end) in updates.0.iter_mut().zip(&factors.to_end) {
            *update = (simd.load(update) * simd.splat(to_end)).to_array();
        }
        write(simd, keys, &updates, factors.from_start[self.tokens.len() - 1], rows);
    }
}

impl Factors {
    #[inline(always)]
    fn load<S: Simd>(&mut self, simd: S, task: &Task, chunk: &Chunk, head: usize) {
        let mut from_start = 1.0;
        let mut decays = [0.0; CHUNK];
        for (t, token) in chunk.tokens.clone().enumerate() {
            let (decay, beta) = task.gates(token, head);
            from_start = flush(from_start * decay);
            self.from_start[t] = from_start;
            self.betas[t] = beta;
            let decayed = simd.load(&decays) * simd.splat(decay);
            let is_negligible = decayed.less_than(simd.splat(MIN_DECAY));
            decays =
                is_negligible.select(simd.splat_int(0), decayed.to_bits()).as_floats().to_array();
            decays[t] = 1.0;
            let decays = simd.load(&decays);
            self.query_scores.0[t] = (simd.load(&chunk.query_scores.0[t]) * decays).to_array();
            self.key_scores.0[t] = (simd.load(&chunk.key_scores.0[t]) * decays).to_array();
        }
        self.to_end = decays;
        self.betas[chunk.tokens.len()..].fill(0.0);
    }

    /// Replaces each Sᵀkₜ with uₜ, by forward substitution.
    #[inline(always)]
    fn solve<S: Simd>(&self, simd: S, values: &Square, by_key: &mut Square) {
        for first in (0..CHUNK).step_by(BAND) {
            let mut recalled = self.sum_before(simd, by_key, &self.key_scores, by_key, first);
            for s in 0..BAND {
                let value = &values.0[first + s];
                let update = (simd.load(value) - recalled[s]) * simd.splat(self.betas[first + s]);
                by_key.0[first + s] = update.to_array();
                for (t, recalled) in recalled.iter_mut().enumerate().skip(s + 1) {
                    let score = simd.splat(self.key_scores.0[first + t][first + s]);
                    *recalled = score.mul_add(update, *recalled);
                }
            }
        }
    }

    /// Replaces each Sᵀqₜ with oₜ.
    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, updates: &Square, by_query: &mut Square) {
        for first in (0..CHUNK).step_by(BAND) {
            let outputs = self.sum_before(simd, by_query, &self.query_scores, updates, first);
            for (t, mut output) in outputs.into_iter().enumerate() {
                for s in 0..t + 1 {
                    let score = simd.splat(self.query_scores.0[first + t][first + s]);
                    output = score.mul_add(simd.load(&updates.0[first + s]), output);
                }
                by_query.0[first + t] = output.to_array();
            }
        }
    }

    /// γₜ `projected[t]` + Σ `scores[t][s]` uₛ over s < `first`, for the band that starts there.
    #[inline(always)]
    fn sum_before<S: Simd>(
        &self,
        simd: S,
        projected: &Square,
        scores: &Square,
        updates: &Square,
        first: usize,
    ) -> [S::F32; BAND] {
        let mut sums = [simd.splat(0.0); BAND];
        for (t, sum) in sums.iter_mut().enumerate() {
            *sum = simd.load(&projected.0[first + t]) * simd.splat(self.from_start[first + t]);
        }
        for (s, update) in updates.0[..first].iter().enumerate() {
            let update = simd.load(update);
            for (t, sum) in sums.iter_mut().enumerate() {
                *sum = simd.splat(scores.0[first + t][s]).mul_add(update, *sum);
            }
        }
        sums
    }
}

/// Sets `columns`, which are `[channel][token]`, to each token's row times its scale.
#[inline(always)]
fn transpose<S: Simd>(simd: S, rows: &[(&[f32], f32)], columns: &mut [f32]) {
    let squares = columns.as_chunks_mut::<CHUNK>().0.as_chunks_mut::<LANES>().0;
    for (index, columns) in squares.iter_mut().enumerate() {
        let mut square = [simd.splat(0.0); CHUNK];
        for (lanes, &(row, scale)) in square.iter_mut().zip(rows) {
            *lanes = load_first(simd, &row[index * LANES..]) * simd.splat(scale);
        }
        for (column, lanes) in columns.iter_mut().zip(S::F32::transpose(square)) {
            *column = lanes.to_array();
        }
    }
}

/// Sets `result[t]` to Σ `factors[channel][t]` × `rows[channel]`.
#[inline(always)]
fn project<S: Simd>(simd: S, factors: &[PerToken], rows: &[StripRow], result: &mut Square) {
    if S::VECTORS >= 32 {
        return project_tile::<S, 0, CHUNK>(simd, factors, rows, result);
    }
    project_tile::<S, 0, 6>(simd, factors, rows, result);
    project_tile::<S, 6, 5>(simd, factors, rows, result);
    project_tile::<S, 11, 5>(simd, factors, rows, result);
}

#[inline(always)]
fn project_tile<S: Simd, const FIRST: usize, const TOKENS: usize>(
    simd: S,
    factors: &[PerToken],
    rows: &[StripRow],
    result: &mut Square,
) {
    let mut sums = [simd.splat(0.0); TOKENS];
    for (factors, row) in factors.iter().zip(rows) {
        let row = simd.load(row);
        for (t, sum) in sums.iter_mut().enumerate() {
            *sum = simd.splat(factors[FIRST + t]).mul_add(row, *sum);
        }
    }
    for (t, sum) in sums.iter().enumerate() {
        result.0[FIRST + t] = sum.to_array();
    }
}

/// Decays each row, and adds Σ `keys[channel][t]` × `updates[t]` to it.
#[inline(always)]
fn write<S: Simd>(simd: S, keys: &[PerToken], updates: &Square, decay: f32, rows: &mut [StripRow]) {
    let strip_bytes = size_of_val(rows);
    let mut done = 0;
    if S::VECTORS >= 32 {
        done += write_tiles::<S, 8>(simd, keys, updates, decay, strip_bytes, rows);
    } else {
        done += write_tiles::<S, 6>(simd, keys, updates, decay, strip_bytes, rows);
    }
    done +=
        write_tiles::<S, 2>(simd, &keys[done..], updates, decay, strip_bytes, &mut rows[done..]);
    write_tiles::<S, 1>(simd, &keys[done..], updates, decay, strip_bytes, &mut rows[done..]);
}

/// Returns the number of rows that whole tiles cover, and prefetches those of the next strip.
#[inline(always)]
fn write_tiles<S: Simd, const ROWS: usize>(
    simd: S,
    keys: &[PerToken],
    updates: &Square,
    decay: f32,
    strip_bytes: usize,
    rows: &mut [StripRow],
) -> usize {
    for (rows, keys) in rows.as_chunks_mut::<ROWS>().0.iter_mut().zip(keys.as_chunks::<ROWS>().0) {
        let mut sums = [simd.splat(decay); ROWS];
        for (sum, row) in sums.iter_mut().zip(&*rows) {
            simd.prefetch(row.as_ptr().addr() + strip_bytes);
            *sum = *sum * simd.load(row);
        }
        for (t, update) in updates.0.iter().enumerate() {
            let update = simd.load(update);
            for (sum, keys) in sums.iter_mut().zip(keys) {
                *sum = simd.splat(keys[t]).mul_add(update, *sum);
            }
        }
        for (row, sum) in rows.iter_mut().zip(&sums) {
            *row = sum.to_array();
        }
    }
    rows.len() / ROWS * ROWS
}
