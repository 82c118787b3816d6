//! `halfbyte run`

mod batch;
mod chat;
mod conversation;
mod history;
mod template;
mod thinking;

use crate::console::Console;
use crate::options::{Cache, Common, Method, OneFormat, at_least, usage_error};
use crate::prompt;
use anyhow::bail;
use batch::BatchRun;
use clap::builder::NonEmptyStringValueParser;
use conversation::Conversation;
use halfbyte_model::{
    Answer, Engine, GenerationConfig, GenerationOptions, Generator, Model, Observer, Requests,
    Scheduler, Session, Source, Speculation, Tokenizer, check_prompt,
};
use history::History;
use serde_json::{Map, Value, json};
use std::io::{IsTerminal, stdout};
use std::path::PathBuf;
use std::sync::Arc;
use template::TemplateOptions;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    common: Common,
    /// Read from a pipe if absent; at a terminal, a chat starts instead
    prompt: Option<String>,
    /// Add a file's text to the prompt; `-` is standard input. May be repeated
    #[arg(long, value_name = "FILE", help_heading = "Prompt")]
    file: Vec<PathBuf>,
    /// Answer each line of a file: a JSON object with `prompt` or `messages`. `-` is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "file"], help_heading = "Prompt")]
    batch: Option<PathBuf>,
    /// The most lines of a batch that are decoded at once
    #[arg(long, value_name = "N", requires = "batch", conflicts_with_all = ["prompt", "file"], default_value_t = Scheduler::DEFAULT_CAPACITY, value_parser = at_least(1), help_heading = "Prompt")]
    batch_size: usize,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long, help_heading = "Prompt")]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", help_heading = "Prompt")]
    system: Option<String>,
    #[command(flatten)]
    template: TemplateOptions,
    /// The longest answer [default: the model's, or else 1024]
    #[arg(long, value_name = "N", value_parser = at_least(1), help_heading = "Generation")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = parse_temperature, help_heading = "Generation")]
    temperature: Option<f32>,
    /// Draw from the likeliest tokens that hold this much probability [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = parse_top_p, help_heading = "Generation")]
    top_p: Option<f32>,
    /// Draw from this many of the likeliest tokens; 0 keeps all [default: the model's, or else 50]
    #[arg(long, value_name = "N", value_parser = at_least(0), help_heading = "Generation")]
    top_k: Option<usize>,
    /// Drop tokens that are less likely than this share of the likeliest [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = parse_min_p, help_heading = "Generation")]
    min_p: Option<f32>,
    /// End the answer before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new(), help_heading = "Generation")]
    stop: Vec<String>,
    /// Draft tokens from the text so far, or with a smaller model. The answer stays the same
    #[arg(
        long,
        value_name = "lookup|off|MODEL",
        default_value = "lookup",
        help_heading = "Generation"
    )]
    speculate: String,
    #[command(flatten)]
    format: OneFormat,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    method: Method,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    refuse_idle_filters(arguments)?;
    let (cpu, source) = arguments.common.open(console)?;
    let requests = arguments.batch.as_deref().map(Requests::open).transpose()?;
    let prompt = match requests {
        Some(_) => None,
        None => prompt::read(arguments.prompt.as_deref(), &arguments.file)?,
    };
    // What is quick to refuse is refused before the weights are read.
    let mut tokenizer = Tokenizer::load(&source)?;
    let is_chat = !arguments.raw && tokenizer.has_chat_template();
    if !is_chat && arguments.system.is_some() {
        bail!("{} has no chat template, so drop --system", source.name());
    }
    let variables = arguments.template.variables(&source, &tokenizer)?;
    let history = History::new(is_chat, arguments.system.as_deref(), variables);
    if let Some(text) = &prompt {
        history.ask(text, |prompt| check_prompt(&source, &tokenizer, prompt))?;
    }
    let config = generation_config(arguments, &source, &tokenizer, console)?;
    let speculation = Speculation::named(&arguments.speculate, &cpu, &tokenizer, console.clone())?;

    let recipe = arguments.method.recipe_beside_sampling(arguments.format.format);
    let model = Model::load(&cpu, &source, &recipe)?;
    if !is_chat && !arguments.raw {
        console.notice("the model has no chat template, so the prompt is continued as plain text");
    }
    let cache = arguments.cache.options(Cache::USUAL_BITS);
    if let Some(requests) = requests {
        let engine =
            Engine { cpu: &cpu, model: &model, tokenizer: &tokenizer, speculation: &speculation };
        let scheduler = Scheduler::new(&model, &cache, arguments.batch_size)?;
        let temperature = arguments.temperature;
        return BatchRun { engine, scheduler, config, temperature, history, console }.run(requests);
    }
    // Programs get the answer as the model wrote it.
    let is_for_a_person = prompt.is_none() || stdout().is_terminal();
    let parts_thinking = is_chat && is_for_a_person && !arguments.common.json;
    if parts_thinking {
        tokenizer.show_special_tokens(thinking::SPECIAL_TOKENS);
    }
    let session = Session::with_cache(&cpu, &model, &cache)?;
    let max_tokens = config.max_tokens;
    let generator = Generator::new(session, &tokenizer, config)?.with_speculation(&speculation);
    let mut conversation = Conversation {
        generator,
        tokenizer: &tokenizer,
        history,
        console,
        json: arguments.common.json,
        parts_thinking,
        marks_limit: is_for_a_person || arguments.max_tokens.is_none(),
    };
    let Some(prompt) = prompt else {
        return chat::run(conversation, model.context(), max_tokens);
    };
    conversation.reply(&prompt, None)?;
    // By now even a slow program before us in a pipe has written something.
    if prompt::has_unread_input() {
        console.notice("standard input was not read; pass `--file -` to add it to the prompt");
    }
    Ok(())
}

fn refuse_idle_filters(arguments: &Arguments) -> anyhow::Result<()> {
    let filters = [
        ("--top-p", arguments.top_p.is_some()),
        ("--top-k", arguments.top_k.is_some()),
        ("--min-p", arguments.min_p.is_some()),
    ];
    match filters.iter().find(|(_, is_given)| *is_given) {
        Some((name, _)) if arguments.temperature == Some(0.0) => {
            Err(usage_error(&format!("{name} has no effect with --temperature 0; drop one")))
        }
        _ => Ok(()),
    }
}

fn answer_fields(answer: &Answer) -> Map<String, Value> {
    let fields = [
        ("text", json!(answer.text)),
        ("prompt_tokens", json!(answer.prompt.len())),
        ("reused_tokens", json!(answer.reused_tokens)),
        ("tokens", json!(answer.tokens.len())),
        ("finish", json!(answer.finish.name())),
        ("drafted", json!(answer.drafted)),
        ("accepted", json!(answer.accepted)),
        ("tokens_per_s", json!(answer.tokens_per_second)),
    ];
    fields.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

fn generation_config(
    arguments: &Arguments,
    source: &Source,
    tokenizer: &Tokenizer,
    console: &Console,
) -> anyhow::Result<GenerationConfig> {
    let &Arguments { max_tokens, temperature, top_k, top_p, min_p, .. } = arguments;
    let seed = arguments.method.seed;
    let stop = Some(arguments.stop.clone());
    let options = GenerationOptions { max_tokens, temperature, top_k, top_p, min_p, seed, stop };
    let config = options.apply(&GenerationConfig::load(source, tokenizer)?)?;
    let seed_has_other_use = arguments.method.calibrates() || arguments.batch.is_some();
    if seed.is_some() && !seed_has_other_use && config.sampling.temperature == 0.0 {
        console.notice("--seed has no effect at temperature 0");
    }
    Ok(config)
}

fn parse_temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|t| (0.0..f32::INFINITY).contains(t)).ok_or("it must be 0 or more")
}

fn parse_top_p(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&p| p > 0.0 && p <= 1.0).ok_or("it must be above 0 and at most 1")
}

fn parse_min_p(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|p| (0.0..=1.0).contains(p)).ok_or("it must be from 0 to 1")
}
