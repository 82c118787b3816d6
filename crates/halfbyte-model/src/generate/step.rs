//! A step of decoding: draft, check all drafts in one pass, and keep what the model draws too.
//!
//! Each token is drawn just as in plain decoding, from the same logits and random numbers. A draft
//! only decides how many of those logits are ready.

use super::Engine;
use super::costs::{Costs, Timing};
use super::drafter::LONGEST_DRAFT;
use super::reply::{Reply, Stream};
use crate::decoder::{Feed, Logits, Slot, Workspace};
use crate::{Error, Result};
use std::ops::ControlFlow;
use std::time::Instant;

/// An answer, and the slot that holds all its tokens but the last.
pub(super) struct Turn<'a> {
    pub(super) slot: &'a mut Slot,
    pub(super) reply: &'a mut Reply,
}

/// Takes each piece of an answer, with the index of its turn.
type Streams<'a> = &'a mut dyn FnMut(usize, &str) -> ControlFlow<()>;

/// Feeds what the slot lacks of the prompt, and draws the first token.
pub(super) fn start(
    engine: Engine,
    workspace: &mut Workspace,
    Turn { slot, reply }: Turn,
    stream: Stream,
) -> Result<()> {
    if reply.history_len > slot.tokens().len() {
        let tokens = &reply.tokens[slot.tokens().len()..reply.history_len];
        workspace.prefill(
            engine.cpu,
            engine.model,
            Feed { slot, tokens, exact: Logits::All },
            0,
        )?;
    }
    let tokens = &reply.tokens[slot.tokens().len()..];
    let feed = Feed { slot, tokens, exact: reply.sampler.exact_logits() };
    reply.draw(engine, workspace.prefill(engine.cpu, engine.model, feed, 1)?, stream);
    Ok(())
}

/// Gives each answer one token or more. An error leaves them all as they were.
pub(super) fn advance(
    engine: Engine,
    workspace: &mut Workspace,
    costs: &mut Costs,
    turns: &mut [Turn],
    streams: Streams,
) -> Result<()> {
    let cpu = engine.cpu;
    let model = engine.model;
    let begun = Instant::now();
    let inputs = turns.iter_mut().map(|turn| next_input(engine, workspace, costs, turn));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let drafting = begun.elapsed();

    let feeds = turns.iter_mut().zip(&inputs).map(|(Turn { slot, reply }, tokens)| Feed {
        slot,
        tokens,
        exact: reply.sampler.exact_logits(),
    });
    let mut logits = workspace.step(cpu, model, &mut Vec::from_iter(feeds))?;
    let verifying = begun.elapsed() - drafting;

    let mut tokens = 0;
    for (index, (turn, input)) in turns.iter_mut().zip(&inputs).enumerate() {
        let rows = logits.split_off_mut(..input.len() * model.vocabulary()).unwrap_or_default();
        tokens += accept(engine, turn, &input[1..], rows, &mut |piece| streams(index, piece));
    }
    let rows = inputs.iter().map(Vec::len).sum();
    costs.record_step(&Timing { rows, tokens, drafting, verifying });
    turns.iter_mut().for_each(|turn| turn.reply.tally.decoding += begun.elapsed());
    Ok(())
}

/// Ends an answer with its own error. An interruption is for the caller.
pub(super) fn blame(reply: &mut Reply, result: Result<()>) -> Result<()> {
    match result {
        Ok(()) | Err(Error::Interrupted) => return result,
        Err(error) => reply.outcome = Some(Err(error)),
    }
    Ok(())
}

/// The answer's last token, followed by a draft.
fn next_input(
    engine: Engine,
    workspace: &mut Workspace,
    costs: &mut Costs,
    Turn { slot, reply }: &mut Turn,
) -> Result<Vec<u32>> {
    let room = slot.room_for_draft(engine.model, LONGEST_DRAFT.min(reply.tokens_left() - 1));
    let draft = reply.drafter.draft(engine, workspace, costs, &reply.tokens, room)?;
    Ok([&reply.tokens[slot.tokens().len()..], &draft].concat())
}

/// Draws tokens until one differs from the draft, and returns their number.
fn accept(
    engine: Engine,
    Turn { slot, reply }: &mut Turn,
    draft: &[u32],
    logits: &mut [f32],
    stream: Stream,
) -> usize {
    let len = reply.tokens.len();
    let mut accepted = 0;
    for row in logits.chunks_mut(engine.model.vocabulary()) {
        let drawn = reply.draw(engine, row, stream);
        if drawn.is_none() || drawn != draft.get(accepted).copied() {
            break;
        }
        accepted += 1;
    }
    slot.truncate(engine.cpu, engine.model, len + accepted);
    reply.drafter.learn(&reply.tokens[len..]);
    reply.tally.drafted += draft.len();
    reply.tally.accepted += accepted;
    reply.tally.decoded += accepted + 1;
    accepted + 1
}
