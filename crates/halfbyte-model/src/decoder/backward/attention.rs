//! Gradients through attention.

use super::layer::Backward;
use super::{columns, join, sigmoid};
use crate::Result;
use crate::architecture::{Attention, KeysAndValues, Mixer, NormId};
use crate::decoder::rows::{add, scale};
use halfbyte::ops::{CausalAttention, rotate_partial};

/// What one sequence's heads pass between their projection and the scores.
struct Path<'a> {
    attention: &'a Attention,
    norm: Option<NormId>,
    rotates: bool,
    tokens: usize,
    /// The heads as they were projected.
    heads: Vec<f32>,
}

impl Backward<'_> {
    pub(super) fn attention(
        &mut self,
        attention: &Attention,
        gradient: Vec<f32>,
    ) -> Result<Vec<f32>> {
        let (model, recording) = (self.model, self.recording);
        let of_mixed = self.product(attention.output, gradient)?;
        let projected = self.outputs(attention.input)?;
        let owner = attention.shared_layer().map(|owner| match &model.spec.layers[owner].mixer {
            Mixer::Attention(owner) => owner,
            Mixer::Convolution(_) | Mixer::DeltaNet(_) => {
                unreachable!("only attention has a cache")
            }
        });
        let by_owner = owner.map(|owner| self.outputs(owner.input)).transpose()?;
        let mixed = &recording.products[&attention.output.0];
        let [projections, cached, mixed, of_mixed] =
            [&projected, by_owner.as_ref().unwrap_or(&projected), mixed, &of_mixed]
                .map(|all| self.sequences(all));
        let mut from_later = self.shared.remove(&self.layer).unwrap_or_default().into_iter();
        let mut of_projected = Vec::with_capacity(projected.len());
        for (index, tokens) in self.windows.iter().map(Vec::len).enumerate() {
            let (queries, mut gates) = query_path(attention, projections[index], tokens);
            let [keys, values] = cache_paths(owner.unwrap_or(attention), cached[index], tokens);
            let mut of_heads = of_mixed[index].to_vec();
            for ((gate, slope), mixed) in gates.iter_mut().zip(&mut of_heads).zip(mixed[index]) {
                let share = sigmoid(*gate);
                *gate = *slope * mixed * (1.0 - share);
                *slope *= share;
            }
            let [of_queries, of_cache @ ..] = self.scores([&queries, &keys, &values], &of_heads)?;
            let mut of_queries = self.retrace(&queries, of_queries)?;
            if attention.has_gate {
                of_queries = join(&[&of_queries, &gates], tokens * attention.heads.queries);
            }
            if let Some(owner) = attention.shared_layer() {
                self.pass_to_owner(owner, index, of_cache);
                of_projected.extend(of_queries);
                continue;
            }
            let [mut of_keys, mut of_values] = of_cache;
            if let Some(later) = from_later.next() {
                add(&mut of_keys, &later[0]);
                add(&mut of_values, &later[1]);
            }
            let (mut of_keys, mut of_values) =
                (self.retrace(&keys, of_keys)?, self.retrace(&values, of_values)?);
            if attention.keys_and_values == KeysAndValues::KeysAsValues {
                add(&mut of_keys, &std::mem::take(&mut of_values));
            }
            of_projected.extend(join(&[&of_queries, &of_keys, &of_values], tokens));
        }
        self.product(attention.input, of_projected)
    }

    fn pass_to_owner(&mut self, owner: usize, sequence: usize, gradients: [Vec<f32>; 2]) {
        let known = self.shared.entry(owner).or_default();
        match known.get_mut(sequence) {
            Some(sums) => {
                sums.iter_mut().zip(&gradients).for_each(|(sums, gradient)| add(sums, gradient))
            }
            None => known.push(gradients),
        }
    }

    /// The gradients of the queries, keys and values at the ends of their paths.
    fn scores(&self, paths: [&Path; 3], gradient: &[f32]) -> Result<[Vec<f32>; 3]> {
        let (attention, tokens) = (paths[0].attention, paths[0].tokens);
        let grow = |queries: &mut [f32]| {
            for (position, row) in queries.chunks_mut(gradient.len() / tokens).enumerate() {
                attention.query_growth.inspect(|growth| scale(row, growth.factor(position)));
            }
        };
        let mut queries = self.follow(paths[0])?;
        grow(&mut queries);
        let shape = CausalAttention {
            heads: attention.heads.queries,
            key_heads: attention.heads.keys,
            size: attention.heads.size,
            scale: attention.scale,
            window: attention.window,
            sinks: attention.sinks.map(|id| &self.model.vectors[&id][..]),
        };
        let (keys, values) = (self.follow(paths[1])?, self.follow(paths[2])?);
        let mut gradients = shape.backward(self.cpu, [&queries, &keys, &values], gradient)?;
        grow(&mut gradients[0]);
        Ok(gradients)
    }

    fn follow(&self, path: &Path) -> Result<Vec<f32>> {
        let mut heads = path.heads.clone();
        if let Some(norm) = path.norm {
            self.model.norm(norm).apply(self.cpu, &mut heads)?;
        }
        self.rotate(path, 1.0, &mut heads)?;
        Ok(heads)
    }

    fn retrace(&self, path: &Path, mut gradient: Vec<f32>) -> Result<Vec<f32>> {
        self.rotate(path, -1.0, &mut gradient)?;
        if let Some(norm) = path.norm {
            self.model.norm(norm).backward(self.cpu, &path.heads, &mut gradient)?;
        }
        Ok(gradient)
    }

    fn rotate(&self, path: &Path, direction: f32, heads: &mut [f32]) -> Result<()> {
        let Some(rope) = path.attention.rope.filter(|_| path.rotates) else { return Ok(()) };
        let spec = &self.model.spec;
        let is_long = spec.ropes.iter().any(|rope| rope.is_long(path.tokens));
        let mut angles = spec.ropes[rope].angles(0..path.tokens, is_long);
        let rotated = spec.ropes[rope].channels();
        angles.chunks_mut(rotated).for_each(|angles| scale(&mut angles[rotated / 2..], direction));
        Ok(rotate_partial(self.cpu, heads, &angles, path.attention.heads.size, rotated)?)
    }
}

/// Also gives the gates, if there are any.
fn query_path<'a>(
    attention: &'a Attention,
    projected: &[f32],
    tokens: usize,
) -> (Path<'a>, Vec<f32>) {
    let size = attention.heads.size;
    let both = columns(projected, projected.len() / tokens, 0..attention.query_columns());
    let [heads, gates] = if attention.has_gate {
        [0..size, size..2 * size].map(|half| columns(&both, 2 * size, half))
    } else {
        [both, vec![]]
    };
    (Path { attention, norm: attention.query_norm, rotates: true, tokens, heads }, gates)
}

/// Those of the keys and of the values.
fn cache_paths<'a>(attention: &'a Attention, projected: &[f32], tokens: usize) -> [Path<'a>; 2] {
    let width = projected.len() / tokens;
    let len = attention.heads.keys * attention.heads.size;
    let first_key = attention.query_columns();
    [(first_key, attention.key_norm, true), (width - len, attention.value_norm, false)].map(
        |(first, norm, rotates)| Path {
            attention,
            norm,
            rotates,
            tokens,
            heads: columns(projected, width, first..first + len),
        },
    )
}
