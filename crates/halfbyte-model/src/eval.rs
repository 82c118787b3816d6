//! Perplexity, and the distance from a reference model.

use crate::dataset::Dataset;
use crate::generate::likeliest;
use crate::observer::Task;
use crate::{Error, Model, Observer, Result, Session, Tokenizer};
use halfbyte::ops::softmax;
use halfbyte::{Cpu, kv};
use std::ops::ControlFlow;
use std::path::Path;

/// Positions whose logits are held at once.
const STEP_TOKENS: usize = 128;
/// Cutting a text can change the tokens near the cut, so those are never used.
const MARGIN: usize = 256;
/// Enough for most text. More is tokenized only if it falls short.
const BYTES_PER_TOKEN: usize = 8;

/// Consecutive runs of a text's tokens, each read from an empty cache.
///
/// ```no_run
/// # use halfbyte_model::{Windows, read_text};
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// let windows = Windows::new(&tokenizer, &read_text("book.txt".as_ref())?, 512, 8)?;
/// println!("the text fills {} windows", windows.count());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Windows {
    tokens: Vec<u32>,
    context: usize,
}

impl Windows {
    /// The first `count` windows of `context` tokens, or as many as `text` fills. No special tokens
    /// are added.
    pub fn new(tokenizer: &Tokenizer, text: &str, context: usize, count: usize) -> Result<Self> {
        if context < 2 || count == 0 {
            return Err(Error::Input("at least one window of two tokens is needed".into()));
        }
        let wanted = context.saturating_mul(count);
        let mut bytes = wanted.saturating_add(MARGIN).saturating_mul(BYTES_PER_TOKEN);
        let mut tokens = loop {
            let tokens = tokenizer.encode(&text[..text.floor_char_boundary(bytes)], false)?;
            if bytes >= text.len() || tokens.len() >= wanted + MARGIN {
                break tokens;
            }
            bytes *= 2;
        };
        if tokens.len() < context {
            return Err(Error::Input(format!(
                "the text has {} tokens, too short for one window of {context}; \
                 use a longer text or a smaller --context",
                tokens.len()
            )));
        }
        tokens.truncate(wanted.min(tokens.len() / context * context));
        Ok(Self { tokens, context })
    }

    /// As much of a text file or a data set as holds `tokens` tokens. Rows are joined by a blank
    /// line.
    #[doc(hidden)]
    pub fn read_start(
        path: &Path,
        tokenizer: &Tokenizer,
        tokens: usize,
        observer: &dyn Observer,
    ) -> Result<String> {
        let wanted = tokens.saturating_add(MARGIN);
        let mut bytes = wanted.saturating_mul(BYTES_PER_TOKEN);
        let mut text = String::new();
        let mut append = |separator: &str, piece: &str| {
            if !text.is_empty() {
                text.push_str(separator);
            }
            text.push_str(piece);
            while text.len() >= bytes {
                let start = &text[..text.floor_char_boundary(bytes)];
                if tokenizer.encode(start, false)?.len() >= wanted {
                    return Ok(ControlFlow::Break(()));
                }
                bytes *= 2;
            }
            Ok(ControlFlow::Continue(()))
        };
        match Dataset::open(path)? {
            Dataset::Text(mut chunks) => {
                while let Some(chunk) = chunks.next().transpose()?
                    && append("", &chunk)?.is_continue()
                {}
            }
            Dataset::Rows(rows) => {
                rows.visit(tokenizer, observer, |row| match row.document()? {
                    Some(document) => append("\n\n", &document.text),
                    None => Ok(ControlFlow::Continue(())),
                })?;
            }
        }
        Ok(text)
    }

    /// The number of windows.
    pub fn count(&self) -> usize {
        self.tokens.len() / self.context
    }
}

/// How well a model predicts a text.
///
/// ```
/// # use halfbyte_model::Quality;
/// fn describe(quality: &Quality) -> String {
///     format!("perplexity {:.2} on {} tokens", quality.perplexity, quality.tokens)
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Quality {
    /// The tokens in all windows.
    pub tokens: usize,
    /// Over every token but the first of each window.
    pub perplexity: f64,
    /// KL(reference ‖ model) in nats, averaged over every position.
    pub kl: Option<f64>,
    /// The share of positions at which the model and the reference favour the same token.
    pub top1: Option<f64>,
    /// The most layers whose cache kept its keys wider than asked, in any window.
    pub widened_layers: usize,
}

/// Measures each of `models` with `cache`, against `reference` with a 16-bit cache if there is one.
/// That may itself be among them.
///
/// ```no_run
/// # use halfbyte::kv;
/// # use halfbyte_model::{Format, Model, Recipe, Windows, evaluate, read_text};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// let mut unquantized = Recipe::default();
/// unquantized.format = Some(Format::None);
/// let reference = Model::load(&cpu, &source, &unquantized)?;
/// let windows = Windows::new(&tokenizer, &read_text("book.txt".as_ref())?, 512, 8)?;
/// let (cache, notices) = (kv::Options::new(16, 16), |notice: &str| eprintln!("{notice}"));
/// let qualities = evaluate(&cpu, &[&model], &cache, Some(&reference), &windows, &notices)?;
/// println!("KL {:?}", qualities[0].kl);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn evaluate(
    cpu: &Cpu,
    models: &[&Model],
    cache: &kv::Options,
    reference: Option<&Model>,
    windows: &Windows,
    observer: &dyn Observer,
) -> Result<Vec<Quality>> {
    check(models, reference, windows)?;
    let is_plain = (cache.keys.bits, cache.values.bits) == (16, 16);
    // A checkpoint's quality should not depend on the processor that judges it.
    let start = |model, cache| Session::with_cache(cpu, model, cache).map(Session::precise);
    let plain = kv::Options::new(16, 16);
    let mut reference = reference.map(|model| start(model, &plain)).transpose()?;
    let mut sessions =
        models.iter().map(|model| start(model, cache)).collect::<Result<Vec<_>>>()?;
    let mut totals = vec![Totals::default(); models.len()];
    let mut task = Task::start(observer, "evaluating", windows.tokens.len() as u64);
    for window in windows.tokens.chunks(windows.context) {
        sessions.iter_mut().chain(&mut reference).for_each(|session| session.truncate(0));
        for (step, tokens) in window.chunks(STEP_TOKENS).enumerate() {
            let next = &window[step * STEP_TOKENS + 1..];
            let expected =
                reference.as_mut().map(|session| Prediction::new(session, tokens)).transpose()?;
            for (session, totals) in sessions.iter_mut().zip(&mut totals) {
                match &expected {
                    Some(same) if is_plain && std::ptr::eq(same.model, session.model) => {
                        totals.add(same, Some(same), next)
                    }
                    _ => totals.add(&Prediction::new(session, tokens)?, expected.as_ref(), next),
                }
                totals.widened_layers = totals.widened_layers.max(session.widened_layers());
            }
            task.advance(tokens.len());
        }
    }
    let tokens = windows.tokens.len();
    let mean = |total: f64| reference.is_some().then_some(total / tokens as f64);
    let quality = |totals: Totals| Quality {
        tokens,
        perplexity: (totals.surprise / (tokens - windows.count()) as f64).exp(),
        // Rounding can leave equal models a hair below zero.
        kl: mean(totals.divergence.max(0.0)),
        top1: mean(totals.agreements as f64),
        widened_layers: totals.widened_layers,
    };
    Ok(totals.into_iter().map(quality).collect())
}

fn check(models: &[&Model], reference: Option<&Model>, windows: &Windows) -> Result<()> {
    for model in models.iter().chain(&reference) {
        if windows.context > model.context() {
            return Err(Error::Input(format!(
                "--context is {}, but the model's context holds {}; lower it",
                windows.context,
                model.context()
            )));
        }
        if let Some(other) = reference.filter(|other| other.vocabulary() != model.vocabulary()) {
            return Err(Error::Input(format!(
                "the models have vocabularies of {} and {} tokens; name the original in --against",
                model.vocabulary(),
                other.vocabulary()
            )));
        }
        // A window's last token is scored in the step before the one that would check it.
        model.check_tokens(&windows.tokens)?;
    }
    Ok(())
}

/// A model's distributions for a few positions.
struct Prediction<'a> {
    model: &'a Model,
    /// `[position][token]`, as is `probabilities`.
    logits: &'a [f32],
    probabilities: Vec<f32>,
    /// What turns each position's logits into log-probabilities.
    log_totals: Vec<f32>,
}

impl<'a> Prediction<'a> {
    fn new(session: &'a mut Session, tokens: &[u32]) -> Result<Self> {
        let (cpu, model) = (session.cpu, session.model);
        let logits = &*session.feed_all(tokens)?;
        let mut probabilities = logits.to_vec();
        let log_totals = softmax(cpu, &mut probabilities, model.vocabulary())?;
        Ok(Self { model, logits, probabilities, log_totals })
    }

    fn rows(&self) -> impl Iterator<Item = (&[f32], &[f32], f64)> {
        let width = self.model.vocabulary();
        let rows = self.logits.chunks(width).zip(self.probabilities.chunks(width));
        rows.zip(&self.log_totals).map(|((logits, shares), &total)| (logits, shares, total.into()))
    }
}

#[derive(Debug, Clone, Default)]
struct Totals {
    surprise: f64,
    divergence: f64,
    agreements: usize,
    widened_layers: usize,
}

impl Totals {
    /// `next` starts with the token that follows the first position, and ends with the window.
    fn add(&mut self, found: &Prediction, expected: Option<&Prediction>, next: &[u32]) {
        for ((logits, _, log_total), &token) in found.rows().zip(next) {
            self.surprise += log_total - f64::from(logits[token as usize]);
        }
        let expected = expected.into_iter().flat_map(Prediction::rows);
        for ((logits, _, log_total), (truths, shares, true_total)) in found.rows().zip(expected) {
            let shift = (log_total - true_total) as f32;
            let terms = shares.iter().zip(truths.iter().zip(logits));
            let terms = terms.map(|(share, (truth, logit))| share * (truth - logit + shift));
            self.divergence += terms.map(f64::from).sum::<f64>();
            self.agreements += usize::from(likeliest(logits) == likeliest(truths));
        }
    }
}
