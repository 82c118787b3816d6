//! `halfbyte run`

use crate::console::{Console, print, print_line};
use crate::options::{Cache, Common, Method, OneFormat, at_least, report_widening, usage_error};
use crate::prompt;
use crate::signals::CtrlC;
use anyhow::{Context, bail};
use halfbyte_model::{
    Error, Finish, GenerationConfig, Generator, Message, Model, Observer, Prompt, Session, Source,
    Tokenizer, check_prompt,
};
use serde_json::json;
use std::io::{Write, stderr, stdin};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    common: Common,
    /// Read from a pipe if absent; at a terminal, a chat starts instead
    prompt: Option<String>,
    /// Add a file's text to the prompt; `-` is standard input. May be repeated
    #[arg(long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long)]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// The longest answer [default: the model's, or else 1024]
    #[arg(long, value_name = "N", value_parser = at_least(1))]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = parse_temperature)]
    temperature: Option<f32>,
    /// Draw from the likeliest tokens that hold this much probability [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = parse_top_p)]
    top_p: Option<f32>,
    #[command(flatten)]
    format: OneFormat,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    method: Method,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    if arguments.temperature == Some(0.0) && arguments.top_p.is_some() {
        return Err(usage_error("--top-p has no effect with --temperature 0; drop one"));
    }
    let (cpu, source) = arguments.common.open(console)?;
    let prompt = prompt::read(arguments.prompt.as_deref(), &arguments.file)?;
    // What is quick to refuse is refused before the weights are read.
    let tokenizer = Tokenizer::load(&source)?;
    let is_chat = !arguments.raw && tokenizer.has_chat_template();
    if !is_chat && arguments.system.is_some() {
        bail!("{} has no chat template, so drop --system", source.name());
    }
    let system = arguments.system.iter().map(|text| Message::new("system", text));
    let history = is_chat.then(|| system.collect());
    if let Some(text) = &prompt {
        let messages = with_user_turn(&history, text);
        let prompt = messages.as_deref().map_or(Prompt::Text(text), Prompt::Chat);
        check_prompt(&source, &tokenizer, prompt)?;
    }
    let config = generation_config(arguments, &source, &tokenizer, console)?;

    let recipe = arguments.method.recipe_beside_sampling(arguments.format.format);
    let model = Model::load(&cpu, &source, &recipe)?;
    if !is_chat && !arguments.raw {
        console.notice("the model has no chat template, so the prompt is continued as plain text");
    }
    let session = Session::with_cache(&cpu, &model, &arguments.cache.options(4))?;
    let generator = Generator::new(session, &tokenizer, config)?;
    let mut talk = Conversation { generator, history, arguments, console };
    let Some(prompt) = prompt else { return talk.chat() };
    talk.reply(&prompt, None)?;
    // By now even a slow program before us in a pipe has written something.
    if prompt::has_unread_input() {
        console.notice("standard input was not read; pass `--file -` to add it to the prompt");
    }
    Ok(())
}

fn with_user_turn(history: &Option<Vec<Message>>, text: &str) -> Option<Vec<Message>> {
    let mut messages = history.clone()?;
    messages.push(Message::new("user", text));
    Some(messages)
}

fn generation_config(
    arguments: &Arguments,
    source: &Source,
    tokenizer: &Tokenizer,
    console: &Console,
) -> anyhow::Result<GenerationConfig> {
    let mut config = GenerationConfig::load(source, tokenizer)?;
    config.max_tokens = arguments.max_tokens.unwrap_or(config.max_tokens);
    let sampling = &mut config.sampling;
    // Asking for --top-p is asking to sample, even from a model that is greedy by default.
    if arguments.top_p.is_some() && sampling.temperature == 0.0 {
        sampling.temperature = 1.0;
    }
    sampling.temperature = arguments.temperature.unwrap_or(sampling.temperature);
    sampling.top_p = arguments.top_p.unwrap_or(sampling.top_p);
    sampling.seed = arguments.method.seed.unwrap_or(sampling.seed);
    if arguments.method.seed.is_some()
        && !arguments.method.calibrates()
        && sampling.temperature == 0.0
    {
        console.notice("--seed has no effect at temperature 0");
    }
    Ok(config)
}

struct Conversation<'a> {
    generator: Generator<'a>,
    /// Absent when prompts are continued as plain text.
    history: Option<Vec<Message>>,
    arguments: &'a Arguments,
    console: &'a Console,
}

impl Conversation<'_> {
    fn chat(&mut self) -> anyhow::Result<()> {
        self.console.notice("type a message; Ctrl-C stops an answer, and Ctrl-D leaves");
        loop {
            write!(stderr(), "> ")?;
            let mut line = String::new();
            if stdin().read_line(&mut line).context("cannot read standard input")? == 0 {
                return Ok(writeln!(stderr())?);
            }
            if line.trim().is_empty() {
                continue;
            }
            match self.reply(line.trim_end_matches(['\r', '\n']), Some(CtrlC::claim())) {
                // A message that does not fit costs only itself, and not the conversation.
                Err(error) if matches!(error.downcast_ref(), Some(Error::Input(_))) => {
                    self.console.error(&error.to_string());
                }
                result => result?,
            }
        }
    }

    fn reply(&mut self, text: &str, ctrl_c: Option<CtrlC>) -> anyhow::Result<()> {
        let mut messages = with_user_turn(&self.history, text);
        let prompt = messages.as_deref().map_or(Prompt::Text(text), Prompt::Chat);
        let (json, mut printed) = (self.arguments.common.json, Ok(()));
        let widened_before = self.generator.session().widened_layers();
        let answer = self.generator.answer(prompt, |piece| {
            printed = if json { Ok(()) } else { print(piece) };
            let is_over = printed.is_err() || ctrl_c.as_ref().is_some_and(CtrlC::was_pressed);
            if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        printed?;
        let (finish, notice) = match answer.finish {
            Finish::MaxTokens => {
                let is_unasked = self.arguments.max_tokens.is_none();
                ("max_tokens", is_unasked.then_some("the answer was cut off; raise --max-tokens"))
            }
            Finish::Context => {
                ("context", Some("the answer was cut off: the model's context is full"))
            }
            Finish::Cancelled => ("interrupted", Some("the answer was stopped")),
            _ => ("stop", None),
        };
        if json {
            print_line(json!({
                "text": answer.text,
                "prompt_tokens": answer.prompt.len(),
                "reused_tokens": answer.reused_tokens,
                "tokens": answer.tokens.len(),
                "finish": finish,
            }))?;
        } else {
            print_line("")?;
        }
        notice.into_iter().for_each(|notice| self.console.notice(notice));
        if widened_before == 0 {
            report_widening(self.console, self.generator.session().widened_layers());
        }
        messages
            .iter_mut()
            .for_each(|messages| messages.push(Message::new("assistant", &answer.text)));
        self.history = messages;
        Ok(())
    }
}

fn parse_temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|t| (0.0..f32::INFINITY).contains(t)).ok_or("it must be 0 or more")
}

fn parse_top_p(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&p| p > 0.0 && p <= 1.0).ok_or("it must be above 0 and at most 1")
}
