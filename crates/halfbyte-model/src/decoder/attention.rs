//! Attention over a key-value cache.

use super::Model;
use super::product::{Forward, explain};
use super::rows::{Buffer, Rows, Temporaries, scale};
use super::span::{Share, SharedView, Span, divide, for_each};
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
        self.prepare_queries(span, input, queries, gates)?;
        let mut scores = kv::Attention::new(attention.heads.queries, attention.scale);
        scores.in_integers = true;
        scores.sink_scores = attention.sinks.map(|id| &self.model.vectors[&id][..]);

        let mut done = 0;
        let attend_run = |view: &View, tokens: usize| {
            let run = done..queries.len().min(done + tokens * self.query_width());
            done = run.end;
            if run.is_empty() {
                return Ok(());
            }
            Ok(view.attend(self.cpu, &scores, &queries[run.clone()], &mut output[run])?)
        };
        self.for_each_run(span, input, [keys, values], attend_run)?;
        if attention.has_gate && span.kept > 0 {
            let gates = Strided { values: gates, stride: self.query_width() };
            gate(self.cpu, Activation::Sigmoid, gates, output, self.query_width())?;
        }
        Ok(())
    }

    /// Fills `queries`, and any `gates`, for the kept tokens.
    fn prepare_queries(
        &self,
        span: &Span,
        input: &[f32],
        queries: &mut Buffer,
        gates: &mut Buffer,
    ) -> Result<()> {
        if span.kept == 0 {
            queries.sized(0);
            return Ok(());
        }
        let attention = self.attention;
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
        Ok(())
    }

    /// Appends the span's keys and values a run at a time. `visit` gets all that a run's queries
    /// see, and its length. Only a draft has several runs.
    fn for_each_run(
        &self,
        span: &mut Span,
        input: &[f32],
        [keys, values]: [&mut Buffer; 2],
        mut visit: impl FnMut(&View, usize) -> Result<()>,
    ) -> Result<()> {
        let attention = self.attention;
        let first_key = attention.query_columns();
        let key_width = attention.heads.keys * attention.heads.size;
        let first_value = match attention.keys_and_values {
            KeysAndValues::Projected => first_key + key_width,
            KeysAndValues::KeysAsValues => first_key,
            KeysAndValues::Shared(owner) => {
                let mut runs = span.shared.iter().filter(|shared| shared.layer == owner);
                return runs.try_for_each(|shared| visit(&shared.view, shared.tokens));
            }
        };
        let projected = input.chunks(input.len() / span.rows);
        gather(keys, projected.clone().map(|row| &row[first_key..][..key_width]));
        gather(values, projected.map(|row| &row[first_value..][..key_width]));
        self.normalize(attention.key_norm, keys)?;
        self.normalize(attention.value_norm, values)?;
        self.rotate(span, span.rows, keys)?;

        let is_draft = span.sequence.draft_start.is_some();
        let group = attention.heads.queries / attention.heads.keys;
        let cache = span.sequence.caches[self.layer].as_mut().expect("the layer has a cache");
        let mut done = 0;
        while done < span.rows {
            let mut tokens = span.rows - done;
            if is_draft {
                tokens =
                    tokens.min(kv::invariant_run(self.cpu, cache.len(), group, attention.window));
            }
            let run = done * key_width..(done + tokens) * key_width;
            let view = cache.append(self.cpu, &keys[run.clone()], &values[run]).map_err(explain)?;
            visit(&view, tokens)?;
            if self.model.spec.shares_cache_of(self.layer) {
                span.shared.push(SharedView { layer: self.layer, tokens, view });
            }
            done += tokens;
        }
        Ok(())
    }

    fn normalize(&self, norm: Option<NormId>, heads: &mut [f32]) -> Result<()> {
        Ok(norm.map_or(Ok(()), |norm| self.model.norm(norm).apply(self.cpu, heads))?)
    }

    /// Applies RoPE to the heads of the span's last `count` tokens.
    fn rotate(&self, span: &Span, count: usize, heads: &mut [f32]) -> Result<()> {
        let Some(rope) = self.attention.rope else { return Ok(()) };
        let size = self.attention.heads.size;
        let rotated = self.model.spec.ropes[rope].channels();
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
