//! What a model remembers of one sequence: for each layer a cache or a recurrent state.

use crate::Result;
use crate::architecture::{Mixer, Spec};
use halfbyte::Cpu;
use halfbyte::kv::{self, LayerCache};

/// Enough for the end of a chat's last message, the start of the answer, and one older point.
const MAX_SNAPSHOTS: usize = 3;

#[derive(Clone)]
pub(crate) struct Sequence {
    len: usize,
    /// These two have an entry per layer.
    pub(super) caches: Vec<Option<LayerCache>>,
    /// Empty until a recurrent layer has run.
    pub(super) states: Vec<Vec<f32>>,
    /// Recurrent states cannot be cropped, so some are kept from earlier lengths, shortest first.
    snapshots: Vec<Snapshot>,
    is_recurrent: bool,
    /// Whether a pass has begun and not ended, so that the states may be ahead of `len`.
    is_in_pass: bool,
    /// Whether the keys have LongRoPE's second set of frequencies.
    pub(super) is_long: bool,
    /// Where a pass began whose last tokens are drafts. Those may be taken back without a trace.
    pub(super) draft_start: Option<usize>,
    /// For each layer, what takes its state back into that pass.
    pub(super) undo: Vec<Undo>,
}

/// A recurrent state before a pass, and the rows that went in.
#[derive(Clone, Default)]
pub(super) struct Undo {
    pub(super) state: Vec<f32>,
    pub(super) inputs: Vec<f32>,
}

impl Undo {
    pub(super) fn record(&mut self, state: &[f32], inputs: &[f32]) {
        state.clone_into(&mut self.state);
        inputs.clone_into(&mut self.inputs);
    }
}

#[derive(Clone, Default)]
struct Snapshot {
    len: usize,
    states: Vec<Vec<f32>>,
}

impl Sequence {
    pub(crate) fn new(spec: &Spec, options: &kv::Options) -> Result<Self> {
        let cache_of = |mixer: &Mixer| {
            let attention = mixer.cached_attention()?;
            let mut options = options.clone();
            options.window = attention.window;
            Some(LayerCache::new(attention.cache_shape(1), &options))
        };
        let caches = spec.layers.iter().map(|layer| cache_of(&layer.mixer).transpose());
        Ok(Self {
            len: 0,
            caches: caches.collect::<halfbyte::Result<_>>()?,
            states: vec![vec![]; spec.layers.len()],
            snapshots: vec![],
            is_recurrent: spec.is_recurrent(),
            is_in_pass: false,
            is_long: false,
            draft_start: None,
            undo: vec![Undo::default(); spec.layers.len()],
        })
    }

    /// An empty sequence with a 16-bit cache for each window.
    pub(crate) fn for_windows(spec: &Spec, windows: &[Vec<u32>]) -> Result<Vec<Self>> {
        let start = |tokens: &Vec<u32>| {
            let mut sequence = Self::new(spec, &kv::Options::new(16, 16))?;
            sequence.aim_at(spec, tokens.len());
            Ok(sequence)
        };
        windows.iter().map(start).collect()
    }

    /// The number of tokens that every layer has seen.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Prepares to grow to `len` tokens. If LongRoPE then changes its frequencies, all is forgotten.
    pub(crate) fn aim_at(&mut self, spec: &Spec, len: usize) {
        let is_long = spec.ropes.iter().any(|rope| rope.is_long(len));
        if std::mem::replace(&mut self.is_long, is_long) != is_long {
            self.reset();
        }
    }

    pub(super) fn begin_pass(&mut self) {
        self.is_in_pass = true;
    }

    pub(super) fn end_pass(&mut self, tokens: usize) {
        self.is_in_pass = false;
        self.len += tokens;
    }

    pub(super) fn begin_draft(&mut self) {
        self.draft_start = Some(self.len);
        self.caches.iter_mut().flatten().for_each(|cache| cache.expect_crops(true));
    }

    pub(super) fn end_draft(&mut self) {
        if self.draft_start.take().is_some() {
            self.caches.iter_mut().flatten().for_each(|cache| cache.expect_crops(false));
        }
    }

    /// If `len` cuts into a finished pass with drafts, how many of its tokens stay.
    pub(super) fn kept_of_draft(&self, len: usize) -> Option<usize> {
        len.checked_sub(self.draft_start?).filter(|_| len < self.len && !self.is_in_pass)
    }

    /// Frees what one layer holds, in a sequence that will not grow again.
    pub(crate) fn release(&mut self, layer: usize) {
        self.caches[layer] = None;
        self.states[layer] = vec![];
    }

    /// Makes the present length one that [`truncate`](Self::truncate) can return to.
    pub(super) fn take_snapshot(&mut self) {
        let latest = self.snapshots.last().map_or(0, |snapshot| snapshot.len);
        if !self.is_recurrent || latest == self.len {
            return;
        }
        let is_full = self.snapshots.len() == MAX_SNAPSHOTS;
        let mut snapshot = if is_full { self.snapshots.remove(0) } else { Snapshot::default() };
        snapshot.len = self.len;
        snapshot.states.clone_from(&self.states);
        self.snapshots.push(snapshot);
    }

    /// Goes back to `len` tokens, or further if the states or the windows allow no less.
    pub(super) fn truncate(&mut self, cpu: &Cpu, len: usize) {
        if len >= self.len && !self.is_in_pass {
            return;
        }
        self.is_in_pass = false;
        self.len = self.len.min(len);
        if self.is_recurrent {
            self.snapshots.retain(|snapshot| snapshot.len <= len);
            let Some(snapshot) = self.snapshots.last() else { return self.reset() };
            self.len = snapshot.len;
            self.states.clone_from(&snapshot.states);
        }
        self.crop_caches(cpu, self.len);
    }

    /// For a sequence whose states are at `len` already.
    pub(super) fn crop_caches(&mut self, cpu: &Cpu, len: usize) {
        self.len = len;
        if self.caches.iter_mut().flatten().any(|cache| cache.crop(cpu, len).is_err()) {
            self.reset();
        }
    }

    pub(super) fn reset(&mut self) {
        self.len = 0;
        self.caches.iter_mut().flatten().for_each(LayerCache::reset);
        self.states.iter_mut().for_each(Vec::clear);
        self.snapshots.clear();
    }

    /// Recurrent states are never quantized, so they count in full on both sides.
    pub(super) fn memory(&self) -> kv::Memory {
        let mut memory: kv::Memory = self.caches.iter().flatten().map(LayerCache::memory).sum();
        let snapshots = self.snapshots.iter().flat_map(|snapshot| &snapshot.states);
        let undo = self.undo.iter().flat_map(|undo| [&undo.state, &undo.inputs]);
        let states = self.states.iter().chain(snapshots).chain(undo);
        let bytes: usize = states.map(|state| size_of_val(&state[..])).sum();
        memory.bytes += bytes;
        memory.fp16_bytes += bytes;
        memory
    }
}
