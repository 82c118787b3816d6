//! Attention over a key-value cache.

use super::Model;
use super::product::{Forward, explain};
use super::rows::{Buffer, Rows, Temporaries, scale};
use super::span::{Share, Span, divide, for_each};
use crate::Result;
use crate::architecture::{Attention, KeysAndValues, NormId, ProductId};
use halfbyte::Cpu;
use halfbyte::kv::{self, View};
use halfbyte::ops::{Activation, Strided, gate, rotate_partial};

/// Leaves the heads' outputs for the kept tokens in `rows.mixed`, and returns their projection.
pub(super) fn mix(
    forward: &mut Forward,
    attention: &Attention,
    layer: usize,
    spans: &mut [Span],
    rows: &mut Rows,
) -> Result<ProductId> {
    forward.multiply(attention.input, &rows.update, &mut rows.wide)?;
    let step = Step { cpu: forward.cpu, model: forward.model, attention, layer };
    let shares = divide(spans, &rows.wide, &mut rows.mixed, |span| span.kept * step.query_width());
    for_each(step.cpu, shares, &mut rows.temporaries, |share, temporaries| {
        step.attend(share, temporaries)
    })?;
    Ok(attention.output)
}

struct Step<'a> {
    cpu: &'a Cpu,
    model: &'a Model,
    attention: &'a Attention,
    layer: usize,
}

impl Step<'_> {
    fn query_width(&self) -> usize {
        self.attention.heads.queries * self.attention.heads.size
    }

    fn attend(
        &self,
        Share { span, input, output }: Share,
        temporaries: &mut Temporaries,
    ) -> Result<()> {
        let (attention, [queries, gates, keys, values]) = (self.attention, temporaries);
        let view = self.extend_cache(span, input, keys, values)?;
        if span.kept == 0 {
            return Ok(());
        }
        let width = input.len() / span.rows;
        let projected = input.chunks(width).skip(span.rows - span.kept);
        let projected = projected.map(|row| &row[..attention.query_columns()]);
        if attention.has_gate {
            let size = attention.heads.size;
            let heads = projected.flat_map(|row| row.chunks(2 * size));
            gather(queries, heads.clone().map(|head| &head[..size]));
            gather(gates, heads.map(|head| &head[size..]));
        } else {
            gather(queries, projected);
        }
        self.normalize(attention.query_norm, queries)?;
        self.rotate(span, span.kept, queries)?;
        if let Some(growth) = attention.query_growth {
            for (position, row) in
                span.positions(span.kept).zip(queries.chunks_mut(self.query_width()))
            {
                scale(row, growth.factor(position));
            }
        }
        let mut scores = kv::Attention::new(attention.heads.queries, attention.scale);
        scores.sink_scores = attention.sinks.map(|id| &self.model.vectors[&id][..]);
        view.attend(self.cpu, &scores, queries, output)?;
        if attention.has_gate {
            let gates = Strided { values: gates, stride: self.query_width() };
            gate(self.cpu, Activation::Sigmoid, gates, output, self.query_width())?;
        }
        Ok(())
    }

    /// Appends the span's keys and values, and returns all that its queries see.
    fn extend_cache(
        &self,
        span: &mut Span,
        input: &[f32],
        keys: &mut Buffer,
        values: &mut Buffer,
    ) -> Result<View> {
        let attention = self.attention;
        let (first_key, key_width) =
            (attention.query_columns(), attention.heads.keys * attention.heads.size);
        let first_value = match attention.keys_and_values {
            KeysAndValues::Projected => first_key + key_width,
            KeysAndValues::KeysAsValues => first_key,
            KeysAndValues::Shared(owner) => {
                let shared = span.shared.iter().find(|(layer, _)| *layer == owner);
                return Ok(shared.expect("the owner has run").1.clone());
            }
        };
        let projected = input.chunks(input.len() / span.rows);
        gather(keys, projected.clone().map(|row| &row[first_key..][..key_width]));
        gather(values, projected.map(|row| &row[first_value..][..key_width]));
        self.normalize(attention.key_norm, keys)?;
        self.normalize(attention.value_norm, values)?;
        self.rotate(span, span.rows, keys)?;
        let cache = span.sequence.caches[self.layer].as_mut().expect("the layer has a cache");
        let view = cache.append(self.cpu, keys, values).map_err(explain)?;
        if self.model.spec.shares_cache_of(self.layer) {
            span.shared.push((self.layer, view.clone()));
        }
        Ok(view)
    }

    fn normalize(&self, norm: Option<NormId>, heads: &mut [f32]) -> Result<()> {
        Ok(norm.map_or(Ok(()), |norm| self.model.norm(norm).apply(self.cpu, heads))?)
    }

    /// Applies RoPE to the heads of the span's last `count` tokens.
    fn rotate(&self, span: &Span, count: usize, heads: &mut [f32]) -> Result<()> {
        let Some(rope) = self.attention.rope else { return Ok(()) };
        let (size, rotated) = (self.attention.heads.size, self.model.spec.ropes[rope].channels());
        Ok(rotate_partial(self.cpu, heads, span.angles(rope, count), size, rotated)?)
    }
}

/// Sets `target` to the pieces, one after another.
fn gather<'a>(target: &mut Buffer, pieces: impl Iterator<Item = &'a [f32]> + Clone) {
    let mut rest = target.sized(pieces.clone().map(<[f32]>::len).sum());
    for piece in pieces {
        rest.split_off_mut(..piece.len()).unwrap_or_default().copy_from_slice(piece);
    }
}
