//! The operations that change a cache.

use super::codec::Codec;
use super::exact::Exact;
use super::packed::Packed;
use super::rotation::Rotation;
use super::sequence::{Part, Sequence, Track, Write, overlap, page_positions, pages_of, values_of};
use super::{
    Memory, Options, PAGE_TOKENS, Per, RECENT_TOKENS, SIDES, SINK_TOKENS, Scheme, Shape, Side,
    View, freed_pages, sealed_pages, widening, window_start,
};
use crate::cpu::simd::LANES;
use crate::error::{check_len, count_rows};
use crate::format::{Matrix, TASK_VALUES};
use crate::{Cpu, Error, Result};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// How far back [`LayerCache::expect_crops`] keeps 16-bit copies.
const ROLLBACK_TOKENS: usize = 128;

/// The keys and values of one attention layer, for a batch of sequences.
///
/// Tokens are given as `[sequence][token][head][channel]`. A refused operation changes nothing. A
/// clone shares all pages with the original until either writes to them.
///
/// ```
/// # use halfbyte::kv::{LayerCache, Options, Shape};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let mut cache = LayerCache::new(Shape { batch: 1, heads: 1, head_size: 16 }, &Options::new(4, 4))?;
/// cache.append(&cpu, &[1.0; 5 * 16], &[2.0; 5 * 16])?;
/// cache.crop(&cpu, 3)?;
/// cache.reorder(&[0, 0])?;
/// assert_eq!((cache.len(), cache.view().shape().batch), (3, 2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct LayerCache {
    view: View,
    options: Arc<Options>,
    /// Absent for a side that stays in 16 bits.
    codecs: [Option<Arc<Codec>>; 2],
    may_widen: bool,
    expects_crops: bool,
}

impl LayerCache {
    /// An empty cache, which grows with use.
    pub fn new(shape: Shape, options: &Options) -> Result<Self> {
        options.check(shape)?;
        let view = View {
            shape,
            window: options.window,
            rotation: Arc::new(Rotation::new(shape.channels())),
            sequences: vec![Arc::default(); shape.batch],
            first_page: 0,
            len: 0,
            reader: 0,
        };
        let values = Codec::new(Side::Values, shape, &options.values).map(Arc::new);
        let options = Arc::new(options.clone());
        let mut cache =
            Self { view, options, codecs: [None, values], may_widen: false, expects_crops: false };
        cache.reset();
        Ok(cache)
    }

    /// The length of the sequences, with any padding and freed tokens.
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The tokens, as the next one would see them.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The width of the keys. With [`Options::widen_keys`] it may rise once, just before the first
    /// tokens are sealed: RoPE spreads a large offset over a range that few steps cannot resolve.
    pub fn key_bits(&self) -> u32 {
        self.codecs[Side::Keys as usize].as_ref().map_or(16, |codec| codec.bits)
    }

    /// Counts the buffers that the cache holds.
    pub fn memory(&self) -> Memory {
        let View { shape, len, window, .. } = self.view;
        let buffers: HashMap<_, _> =
            self.view.sequences.iter().flat_map(|sequence| sequence.buffers()).collect();
        Memory::new(buffers.values().sum(), shape, len, window)
    }

    /// Adds tokens at the end, and returns the view in which their queries attend.
    pub fn append(&mut self, cpu: &Cpu, keys: &[f32], values: &[f32]) -> Result<View> {
        let start = self.len();
        self.store(cpu, start, [keys, values])?;
        let view = View { reader: start, ..self.view.clone() };
        self.release(self.expects_crops);
        Ok(view)
    }

    /// Replaces the tokens from `start` on, and appends any that reach beyond the end. Later tokens
    /// stay, though those that share a sealed page with a new one are rounded again.
    #[doc(hidden)]
    pub fn overwrite(
        &mut self,
        cpu: &Cpu,
        start: usize,
        keys: &[f32],
        values: &[f32],
    ) -> Result<()> {
        let is_padded = |padding: &usize| start < self.len().min(*padding);
        if let Some(sequence) = self.padding().iter().position(is_padded) {
            return Err(Error::Shape(format!(
                "position {start} of sequence {sequence} is padding, which holds nothing; \
                 start later, or crop first"
            )));
        }
        self.store(cpu, start, [keys, values])?;
        self.release(self.expects_crops);
        Ok(())
    }

    /// Forgets every token from position `len` on. Cutting into a sealed page, which takes more than
    /// 32 tokens, decodes the rest of it. It fails if the window would need freed tokens.
    pub fn crop(&mut self, cpu: &Cpu, len: usize) -> Result<()> {
        let len = len.min(self.len());
        let first_page = self.view.first_page;
        if len == 0 {
            self.reset();
            return Ok(());
        } else if window_start(len, self.view.window) < self.view.positions().start {
            return Err(Error::Shape(format!(
                "cannot crop to {len} tokens, since the window has freed those before {}; \
                 reset the cache and fill it again",
                self.view.positions().start
            )));
        }
        let cut = len / PAGE_TOKENS;
        let kept = len % PAGE_TOKENS;
        if kept > 0 {
            self.reopen(cpu, cut..cut + 1);
        }
        for track in tracks_mut(&mut self.view) {
            track.parts.truncate(len.div_ceil(PAGE_TOKENS) - first_page);
            for part in track.parts.iter_mut().skip(sealed_pages(len).saturating_sub(first_page)) {
                part.packed.take_if(|_| part.exact.is_some());
            }
            if let Some(Part { exact: Some(exact), .. }) = track.parts.get_mut(cut - first_page)
                && exact.tokens() != kept.next_multiple_of(LANES)
            {
                *exact = Arc::new(exact.resized(kept));
            }
        }
        (self.view.len, self.view.reader) = (len, len);
        let is_packed = |track: &mut Track| track.parts.iter().any(|part| part.packed.is_some());
        if sealed_pages(len) == 0 && first_page == 0 && !tracks_mut(&mut self.view).any(is_packed) {
            tracks_mut(&mut self.view).for_each(|track| track.sinks = None);
            self.restore_key_bits();
        }
        self.release(false);
        Ok(())
    }

    /// While this is on, appends free nothing that a crop of any length needs to succeed, or that
    /// one of up to 128 tokens needs to leave no trace. Each crop frees what has piled up.
    #[doc(hidden)]
    pub fn expect_crops(&mut self, on: bool) {
        self.expects_crops = on;
        self.release(on);
    }

    /// Makes sequence `i` the one that was number `sources[i]`, for a batch of any size. Copies share
    /// their pages.
    pub fn reorder(&mut self, sources: &[usize]) -> Result<()> {
        let shape = Shape { batch: sources.len(), ..self.view.shape };
        let batch = self.view.shape.batch;
        shape.check()?;
        if let Some(source) = sources.iter().find(|&&source| source >= batch) {
            return Err(Error::Shape(format!(
                "there is no sequence {source} in a batch of {batch}"
            )));
        }
        self.view.sequences = sources.iter().map(|&i| self.view.sequences[i].clone()).collect();
        self.view.shape = shape;
        Ok(())
    }

    /// Forgets every token and all padding, and frees the pages.
    pub fn reset(&mut self) {
        self.view.sequences.fill(Arc::default());
        (self.view.first_page, self.view.len, self.view.reader) = (0, 0, 0);
        self.restore_key_bits();
    }

    /// The positions at the start of each sequence that hold no token.
    pub fn padding(&self) -> Vec<usize> {
        self.view.sequences.iter().map(|sequence| sequence.padding).collect()
    }

    /// Declares left padding, before the positions that it adds or removes are written. No query
    /// sees padding, and it takes no part in any range.
    pub fn set_padding(&mut self, padding: &[usize]) -> Result<()> {
        check_len("the padding", padding.len(), self.view.shape.batch, 1)?;
        let is_late = |(&new, old): (&usize, usize)| new != old && new.min(old) < self.len();
        if let Some(sequence) = padding.iter().zip(self.padding()).position(is_late) {
            return Err(Error::Shape(format!(
                "sequence {sequence} has tokens already; set its padding before appending them"
            )));
        }
        for (sequence, &padding) in self.view.sequences.iter_mut().zip(padding) {
            Arc::make_mut(sequence).padding = padding.min(isize::MAX as usize);
        }
        Ok(())
    }

    fn restore_key_bits(&mut self) {
        let keys = &self.options.keys;
        self.codecs[Side::Keys as usize] =
            Codec::new(Side::Keys, self.view.shape, keys).map(Arc::new);
        self.may_widen = self.options.widen_keys
            && keys.bits < 16
            && *keys == Scheme::new(keys.bits, Per::Channel);
    }

    /// Writes tokens and seals what is due, but frees nothing.
    fn store(&mut self, cpu: &Cpu, start: usize, given: [&[f32]; 2]) -> Result<()> {
        let positions = self.check(cpu, start, given)?;
        let was_sealed = sealed_pages(self.len());
        self.reopen(cpu, pages_of(&positions));
        self.write(cpu, &positions, given);
        self.view.len = self.len().max(positions.end);
        // Without a 16-bit copy, a page is read from its packed form in any case.
        self.view.reader = 0;
        if was_sealed.min(start / PAGE_TOKENS) < sealed_pages(self.len()) {
            self.choose_key_bits(cpu);
            self.copy_sinks(cpu);
            self.seal(cpu, was_sealed.min(start / PAGE_TOKENS));
        }
        self.view.reader = self.len();
        Ok(())
    }

    fn check(&self, cpu: &Cpu, start: usize, [keys, values]: [&[f32]; 2]) -> Result<Range<usize>> {
        let shape = self.view.shape;
        let held = self.view.positions();
        let tokens = count_rows("keys", keys.len(), shape.batch * shape.token_len())?;
        check_len("values", values.len(), tokens, shape.batch * shape.token_len())?;
        if !(held.start..=held.end).contains(&start) {
            let why = if start > held.end { "leave a gap" } else { "reach freed tokens" };
            return Err(Error::Shape(format!(
                "writing at position {start} would {why}; start from {} to {}",
                held.start, held.end
            )));
        }
        self.options.check_capacity(start + tokens)?;
        for (name, given) in [("key", keys), ("value", values)] {
            let matrix = Matrix::new(given, shape.batch * tokens, shape.token_len())?;
            if let Err(Error::NonFinite { row, column }) = matrix.max_magnitude(cpu) {
                let sequence = row / tokens;
                let position = start + row % tokens;
                let head = column / shape.head_size;
                return Err(Error::NonFiniteToken { name, sequence, position, head });
            }
        }
        Ok(start..start + tokens)
    }

    /// Leaves those of `pages` that exist in 16 bits alone.
    fn reopen(&mut self, cpu: &Cpu, pages: Range<usize>) {
        let View { shape, first_page, len, .. } = self.view;
        for page in pages.start..pages.end.min(len / PAGE_TOKENS) {
            for (index, side) in (0..shape.batch).flat_map(|index| SIDES.map(|side| (index, side)))
            {
                let sequence = &self.view.sequences[index];
                let is_missing =
                    sequence.tracks[side as usize].parts[page - first_page].exact.is_none();
                let tokens = is_missing.then(|| {
                    self.view.read_tokens(cpu.kernels(), sequence, side, &page_positions(page))
                });
                let track =
                    &mut Arc::make_mut(&mut self.view.sequences[index]).tracks[side as usize];
                let part = &mut track.parts[page - first_page];
                if let Some(tokens) = &tokens {
                    Write { target: &mut part.exact, side, first_slot: 0, tokens }
                        .run(cpu.kernels(), shape);
                }
                part.packed = None;
            }
        }
    }

    fn write(&mut self, cpu: &Cpu, positions: &Range<usize>, given: [&[f32]; 2]) {
        let (View { shape, first_page, .. }, pages) = (&self.view, pages_of(positions));
        let shape = *shape;
        let first_page = *first_page;
        let mut writes = Vec::new();
        if positions.is_empty() {
            return;
        }
        for (index, sequence) in self.view.sequences.iter_mut().enumerate() {
            let sink_positions = sequence.sink_positions();
            let tracks = &mut Arc::make_mut(sequence).tracks;
            for ((side, Track { parts, sinks }), given) in SIDES.into_iter().zip(tracks).zip(given)
            {
                let given = &given[index * positions.len() * shape.token_len()..];
                parts.resize_with(parts.len().max(pages.end - first_page), Part::default);
                let parts =
                    parts[pages.start - first_page..].iter_mut().map(|part| &mut part.exact);
                let sinks = sinks.is_some().then_some((sink_positions.clone(), sinks));
                for (covered, target) in pages.clone().map(page_positions).zip(parts).chain(sinks) {
                    let part = overlap(&covered, positions);
                    if !part.is_empty() {
                        let tokens = &given[values_of(&part, positions.start, shape)];
                        writes.push(Write {
                            target,
                            side,
                            first_slot: part.start - covered.start,
                            tokens,
                        });
                    }
                }
            }
        }
        if given[0].len() < TASK_VALUES / 8 {
            writes.into_iter().for_each(|write| write.run(cpu.kernels(), shape));
        } else {
            cpu.pool.map(writes, |write| write.run(cpu.kernels(), shape));
        }
    }

    /// Decides from the tokens that are there when the first page with any real token falls due,
    /// so that chunking makes no difference.
    fn choose_key_bits(&mut self, cpu: &Cpu) {
        let view = &self.view;
        let bits = self.key_bits();
        let page = self.padding().into_iter().min().unwrap_or(0) / PAGE_TOKENS;
        if !self.may_widen || !(view.first_page..sealed_pages(view.len)).contains(&page) {
            return;
        }
        let end = page_positions(page).end;
        let sample = |sequence: &Arc<Sequence>| {
            let positions = sequence.sink_positions().end..end + RECENT_TOKENS;
            view.read_tokens(cpu.kernels(), sequence, Side::Keys, &positions)
        };
        let samples = Vec::from_iter(
            view.sequences.iter().filter(|sequence| sequence.padding < end).map(sample),
        );
        let scheme = Scheme::new(widening::key_bits(view.shape, bits, &samples), Per::Channel);
        self.codecs[Side::Keys as usize] =
            Codec::new(Side::Keys, view.shape, &scheme).map(Arc::new);
        self.may_widen = false;
    }

    fn copy_sinks(&mut self, cpu: &Cpu) {
        let shape = self.view.shape;
        let held = self.view.positions();
        for (index, side) in (0..shape.batch).flat_map(|index| SIDES.map(|side| (index, side))) {
            let sequence = &self.view.sequences[index];
            let is_needed =
                self.codecs.iter().any(Option::is_some) && sequence.padding >= held.start;
            if is_needed && sequence.tracks[side as usize].sinks.is_none() {
                let positions = overlap(&sequence.sink_positions(), &held);
                let mut sinks = Exact::new(side, shape, SINK_TOKENS);
                sinks.write(
                    cpu.kernels(),
                    0,
                    &self.view.read_tokens(cpu.kernels(), sequence, side, &positions),
                );
                Arc::make_mut(&mut self.view.sequences[index]).tracks[side as usize].sinks =
                    Some(sinks.into());
            }
        }
    }

    /// Packs each page from `first` on that is due and has no packed form.
    fn seal(&mut self, cpu: &Cpu, first: usize) {
        let View { sequences, rotation, first_page, len, .. } = &mut self.view;
        let pages = first.max(*first_page)..sealed_pages(*len);
        let mut due = Vec::new();
        for sequence in sequences {
            let copied = sequence.sink_positions().end;
            let tracks = &mut Arc::make_mut(sequence).tracks;
            for (track, codec) in tracks.iter_mut().zip(&self.codecs) {
                let Some(codec) = codec else { continue };
                for (page, part) in pages.clone().zip(&mut track.parts[pages.start - *first_page..])
                {
                    if let Part { exact: Some(exact), packed: packed @ None } = part {
                        due.push((
                            codec,
                            &**exact,
                            copied.saturating_sub(page * PAGE_TOKENS),
                            packed,
                        ));
                    }
                }
            }
        }
        cpu.pool.map(due, |(codec, exact, skipped, packed)| {
            *packed = Some(Arc::new(Packed::seal(cpu, codec, rotation, exact, skipped)));
        });
    }

    /// Drops the 16-bit copies of sealed pages, and the pages that have left the window.
    fn release(&mut self, expects_crops: bool) {
        let View { len, window, first_page, .. } = self.view;
        let freed = if expects_crops { 0 } else { freed_pages(len, window) }.max(first_page);
        let settled =
            sealed_pages(len.saturating_sub(if expects_crops { ROLLBACK_TOKENS } else { 0 }));
        let is_spare = |part: &Part| part.exact.is_some() && part.packed.is_some();
        for sequence in &mut self.view.sequences {
            let has_spare = |track: &Track| {
                track.parts.iter().take(settled.saturating_sub(first_page)).any(is_spare)
            };
            if freed == first_page && !sequence.tracks.iter().any(has_spare) {
                continue;
            }
            let has_left = sequence.sink_positions().end <= freed * PAGE_TOKENS;
            for track in &mut Arc::make_mut(sequence).tracks {
                track.parts.drain(..freed - first_page);
                track.sinks.take_if(|_| has_left);
                for part in track.parts.iter_mut().take(settled.saturating_sub(freed)) {
                    part.exact.take_if(|_| part.packed.is_some());
                }
            }
        }
        self.view.first_page = freed;
    }
}

fn tracks_mut(view: &mut View) -> impl Iterator<Item = &mut Track> {
    view.sequences.iter_mut().flat_map(|sequence| &mut Arc::make_mut(sequence).tracks)
}
