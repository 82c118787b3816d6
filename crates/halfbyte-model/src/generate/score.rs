//! The likelihood of given continuations.

use super::{Engine, Prompt, likeliest};
use crate::decoder::{Feed, Interrupt, Logits, Slot, Workspace};
use crate::{Error, Result};
use halfbyte::kv;
use halfbyte::ops::softmax;

/// Positions whose logits are held at once.
const STEP_TOKENS: usize = 128;
/// Prefixes share their caches, but each has its own recurrent states.
const MOST_PREFIXES: usize = 4;

/// A text in tokens, of which those from `start` on are to be scored.
#[doc(hidden)]
pub struct Continuation {
    tokens: Vec<u32>,
    start: usize,
}

#[doc(hidden)]
pub struct Score {
    /// The sum over the continuation's tokens, in nats.
    pub log_probability: f64,
    pub tokens: usize,
    /// Whether each was the likeliest.
    pub is_greedy: bool,
}

impl Continuation {
    /// The two texts are tokenized as one. A token that spans both counts as the continuation's.
    pub fn new(engine: Engine, prompt: Prompt, continuation: &str) -> Result<Self> {
        let tokenizer = engine.tokenizer;
        let context = engine.model.context();
        let mut tokens = if prompt.is_chat() { vec![] } else { tokenizer.opening()? };
        let text = prompt.render(tokenizer, true)?;
        let whole =
            super::prompt::encode(&format!("{text}{continuation}"), false, tokenizer, context + 1)?;
        let shared =
            tokenizer.encode(&text, false)?.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        if tokens.len() + shared == 0 {
            let first = tokenizer.special("bos_token").or(tokenizer.special("eos_token"));
            let problem = "the model has no token to start from; give a longer prompt";
            tokens.push(first.ok_or_else(|| Error::Input(problem.into()))?);
        }
        let start = tokens.len() + shared;
        tokens.extend(whole);
        // The last token is only predicted, and takes no place in the context.
        if tokens.len() > context + 1 {
            return Err(super::prompt::too_long(tokens.len(), context));
        }
        engine.model.check_tokens(&tokens)?;
        Ok(Self { tokens, start })
    }

    /// The tokens whose logits are not needed.
    fn unscored(&self) -> &[u32] {
        &self.tokens[..self.start - 1]
    }
}

/// What the prompts of neighbours share, such as a question or worked examples, is read once.
#[doc(hidden)]
pub fn score(
    engine: Engine,
    cache: &kv::Options,
    continuations: &[Continuation],
    interrupt: Interrupt,
) -> Result<Vec<Score>> {
    let mut workspace = Workspace::default();
    workspace.interrupt = Some(interrupt);
    // Each holds a start of the next, and the first is empty.
    let mut prefixes = vec![Slot::new(engine.model, cache)?];
    let mut scores = Vec::new();
    for (index, continuation) in continuations.iter().enumerate() {
        let unscored = continuation.unscored();
        prefixes.retain(|prefix| unscored.starts_with(prefix.tokens()));
        let mut slot = prefixes[prefixes.len() - 1].clone();

        let next = continuations.get(index + 1).map_or(&[][..], Continuation::unscored);
        let shared = unscored.iter().zip(next).take_while(|(a, b)| a == b).count();
        if shared > slot.tokens().len() {
            extend(engine, &mut workspace, &mut slot, &unscored[..shared])?;
            prefixes.truncate(MOST_PREFIXES - 1);
            prefixes.push(slot.clone());
        }
        extend(engine, &mut workspace, &mut slot, unscored)?;
        let rest = &continuation.tokens[unscored.len()..];
        scores.push(score_rest(engine, &mut workspace, &mut slot, rest)?);
    }
    Ok(scores)
}

/// Feeds what the slot lacks of `tokens`.
fn extend(
    engine: Engine,
    workspace: &mut Workspace,
    slot: &mut Slot,
    tokens: &[u32],
) -> Result<()> {
    let tokens = &tokens[slot.tokens().len()..];
    if !tokens.is_empty() {
        workspace.prefill(
            engine.cpu,
            engine.model,
            Feed { slot, tokens, exact: Logits::All },
            0,
        )?;
    }
    Ok(())
}

/// Scores all of `tokens` but the first.
fn score_rest(
    engine: Engine,
    workspace: &mut Workspace,
    slot: &mut Slot,
    tokens: &[u32],
) -> Result<Score> {
    let inputs = &tokens[..tokens.len() - 1];
    let targets = &tokens[1..];
    let mut score = Score { log_probability: 0.0, tokens: targets.len(), is_greedy: true };
    let vocabulary = engine.model.vocabulary();
    for (tokens, targets) in inputs.chunks(STEP_TOKENS).zip(targets.chunks(STEP_TOKENS)) {
        let feed = Feed { slot, tokens, exact: Logits::All };
        let logits = workspace.prefill(engine.cpu, engine.model, feed, tokens.len())?;
        for (row, &target) in logits.chunks(vocabulary).zip(targets) {
            score.log_probability += f64::from(row[target as usize]);
            score.is_greedy &= likeliest(row) == target as usize;
        }
        let log_totals = softmax(engine.cpu, logits, vocabulary)?;
        score.log_probability -= log_totals.into_iter().map(f64::from).sum::<f64>();
    }
    Ok(score)
}
