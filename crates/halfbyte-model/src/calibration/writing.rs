//! Calibration text that the model writes itself, after Williams, Chrysostomou and Aletras.

use super::sample::SampleSize;
use crate::decoder::{Batch, Loader};
use crate::generate::{Sampler, Sampling};
use crate::observer::Task;
use crate::{Message, Result, Source, Tokenizer};
use fastrand::Rng;
use halfbyte::kv;

/// Sequences that are written at once. More would cost cache memory and gain little.
const SEQUENCES: usize = 32;
/// One window in so many is a conversation, if the model has a chat template.
const CHAT_INTERVAL: usize = 4;

pub(super) fn windows(loader: Loader, source: &Source, size: SampleSize) -> Result<Vec<Vec<u32>>> {
    let (cpu, tokenizer) = (loader.cpu, Tokenizer::load(source)?);
    let model = loader.load_stand_in()?;
    let (opening, chat) = (tokenizer.opening()?, chat_opening(&tokenizer));
    let (mut rng, known) =
        (Rng::with_seed(size.seed), tokenizer.plain_tokens().min(model.vocabulary()));
    let total = size.windows.saturating_mul(size.len) as u64;
    let (mut task, mut windows) =
        (Task::start(&*source.observer, "writing calibration text", total), vec![]);
    let mut sampler = Sampler::new(Sampling::unshaped(rng.u64(..)))?;
    for first in (0..size.windows).step_by(SEQUENCES) {
        // A random first token sends each window to another subject.
        let start = |index: usize| match &chat {
            Some(chat) if index % CHAT_INTERVAL == CHAT_INTERVAL - 1 => chat.clone(),
            _ => opening.iter().copied().chain([rng.u32(..known.max(1) as u32)]).collect(),
        };
        let mut group = Vec::from_iter((first..size.windows.min(first + SEQUENCES)).map(start));
        let mut batch = Batch::new(&model, group.len(), size.len, &kv::Options::new(4, 4))?;
        for position in 0..size.len - 1 {
            let logits = batch.feed(
                cpu,
                &Vec::from_iter(group.iter().map(|window| &window[position..=position])),
            )?;
            for (window, logits) in group.iter_mut().zip(logits.chunks_mut(model.vocabulary())) {
                if window.len() == position + 1 {
                    window.push(sampler.draw(cpu, logits, &[])?);
                }
            }
            task.advance(group.len());
        }
        group.iter_mut().for_each(|window| window.truncate(size.len));
        windows.extend(group);
    }
    task.set(total);
    Ok(windows)
}

/// The template's tokens up to where the user's first words belong.
fn chat_opening(tokenizer: &Tokenizer) -> Option<Vec<u32>> {
    const MARK: &str = "\u{e000}";
    let rendered = tokenizer.render(&[Message::new("user", MARK)], false).ok()?;
    tokenizer.encode(rendered.split_once(MARK)?.0, false).ok().filter(|tokens| !tokens.is_empty())
}
