//! The steps of the forward pass, and the activations that pass between them.

use super::dimensions::Dimensions;
use super::{Block, Entrance};
use crate::{Error, Result};
use halfbyte::Cpu;
use halfbyte::kv::{Attention, LayerCache, View};
use halfbyte::linear::{Linear, Scratch, forward_stacked, forward_swiglu};
use halfbyte::ops::{Norm, gelu, rotate};

/// Activations that outlast a step, each with a row per token.
#[derive(Default)]
pub(super) struct Rows {
    /// The residual stream, which still lacks `update`.
    pub(super) stream: Vec<f32>,
    /// A sublayer's normalized input, and then its output.
    pub(super) update: Vec<f32>,
    /// The input of a sublayer's last product. It only grows, so nothing is cleared between uses.
    wide: Vec<f32>,
    wide_len: usize,
    /// The angles of rotary embedding, if the model has it.
    turns: Vec<f32>,
}

/// Memory that steps reuse.
#[derive(Default)]
pub(super) struct Workspace {
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    pub(super) scratch: Scratch,
}

pub(super) fn overflow() -> Error {
    Error::Input("the model's activations overflowed; its weights or scales are damaged".into())
}

/// Gives a refusal of NaN or infinite activations its likely cause.
pub(super) fn explain(error: halfbyte::Error) -> Error {
    match error {
        halfbyte::Error::NonFiniteToken { .. } | halfbyte::Error::NonFinite { .. } => overflow(),
        other => other.into(),
    }
}

impl Rows {
    pub(super) fn embed(
        &mut self,
        entrance: &Entrance,
        tokens: &[u32],
        positions: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        let (hidden, positions) = (entrance.embedding.width(), positions.take(tokens.len()));
        self.stream.resize(tokens.len() * hidden, 0.0);
        self.update.clear();
        self.update.resize(tokens.len() * hidden, 0.0);
        for (&token, row) in tokens.iter().zip(self.stream.chunks_mut(hidden)) {
            entrance.embedding.read_row(token as usize, row)?;
        }
        if let Some(table) = &entrance.positions {
            for (position, row) in positions.clone().zip(self.update.chunks_mut(hidden)) {
                table.read_row(position, row)?;
            }
        }
        if let Some(rope) = &entrance.rope {
            rope.fill(positions, &mut self.turns);
        }
        Ok(())
    }

    /// Adds the update to the stream, and makes the normalized sum the next input.
    pub(super) fn normalize(&mut self, cpu: &Cpu, norm: &Norm) -> Result<()> {
        Ok(norm.apply_to_sum(cpu, &mut self.stream, &mut self.update)?)
    }

    pub(super) fn wide(&self) -> &[f32] {
        &self.wide[..self.wide_len]
    }

    /// Makes room for `len` wide values, and lends them with the update.
    fn widen(&mut self, len: usize) -> (&[f32], &mut [f32]) {
        self.wide.resize(len.max(self.wide.len()), 0.0);
        self.wide_len = len;
        (&self.update, &mut self.wide[..len])
    }
}

impl Workspace {
    /// A whole block. Only the last `kept` tokens go further than the cache.
    pub(super) fn pass(
        &mut self,
        cpu: &Cpu,
        (sizes, block): (&Dimensions, &Block),
        cache: &mut LayerCache,
        rows: &mut Rows,
        kept: usize,
    ) -> Result<()> {
        rows.normalize(cpu, &block.attention_norm)?;
        let view = self.project(cpu, sizes, (&block.qkv, &block.head_norms), cache, rows)?;
        let tokens = rows.stream.len() / sizes.hidden;
        for buffer in [&mut rows.stream, &mut rows.update, &mut self.queries] {
            buffer.drain(..buffer.len() / tokens * (tokens - kept));
        }
        self.attend(cpu, &block.attention.scores, &view, rows)?;
        self.narrow(cpu, &block.output, rows)?;
        rows.normalize(cpu, &block.mlp_norm)?;
        self.activate(cpu, block.gate.as_ref(), &block.up, rows)?;
        self.narrow(cpu, &block.down, rows)
    }

    /// Computes the queries, and appends the keys and values to the cache.
    pub(super) fn project(
        &mut self,
        cpu: &Cpu,
        sizes: &Dimensions,
        (qkv, head_norms): (&[Linear], &Option<(Norm, Norm)>),
        cache: &mut LayerCache,
        rows: &mut Rows,
    ) -> Result<View> {
        let (tokens, kv_width) = (rows.stream.len() / sizes.hidden, sizes.kv_width());
        let width = sizes.query_width() + 2 * kv_width;
        let (input, joined) = rows.widen(tokens * width);
        forward_stacked(cpu, qkv, input, joined, &mut self.scratch).map_err(explain)?;

        self.queries.clear();
        self.keys.clear();
        self.values.clear();
        for row in joined.chunks(width) {
            let (queries, rest) = row.split_at(sizes.query_width());
            self.queries.extend_from_slice(queries);
            self.keys.extend_from_slice(&rest[..kv_width]);
            self.values.extend_from_slice(&rest[kv_width..]);
        }
        if let Some((query_norm, key_norm)) = head_norms {
            query_norm.apply(cpu, &mut self.queries)?;
            key_norm.apply(cpu, &mut self.keys)?;
        }
        if !rows.turns.is_empty() {
            rotate(cpu, &mut self.queries, &rows.turns, sizes.head_size)?;
            rotate(cpu, &mut self.keys, &rows.turns, sizes.head_size)?;
        }
        cache.append(cpu, &self.keys, &self.values).map_err(explain)
    }

    pub(super) fn attend(
        &self,
        cpu: &Cpu,
        scores: &Attention,
        view: &View,
        rows: &mut Rows,
    ) -> Result<()> {
        Ok(view.attend(cpu, scores, &self.queries, rows.widen(self.queries.len()).1)?)
    }

    /// With a gate the activation is SwiGLU, and without one GELU.
    pub(super) fn activate(
        &mut self,
        cpu: &Cpu,
        gate: Option<&Linear>,
        up: &Linear,
        rows: &mut Rows,
    ) -> Result<()> {
        let (intermediate, hidden) = up.shape();
        let (input, active) = rows.widen(rows.stream.len() / hidden * intermediate);
        match gate {
            Some(gate) => forward_swiglu(cpu, gate, up, input, active, &mut self.scratch),
            None => up.forward(cpu, input, active, &mut self.scratch).map(|()| gelu(cpu, active)),
        }
        .map_err(explain)
    }

    /// A sublayer's last product.
    pub(super) fn narrow(&mut self, cpu: &Cpu, layer: &Linear, rows: &mut Rows) -> Result<()> {
        let input = &rows.wide[..rows.wide_len];
        layer.forward(cpu, input, &mut rows.update, &mut self.scratch).map_err(explain)
    }
}
