//! Text to tokens and back.

mod contain;
mod jinja;
mod pipeline;
mod python_json;
mod stream;
mod template;

pub(crate) use stream::TextStream;
pub use template::Message;
pub(crate) use template::{Template, TemplateFailure};

use crate::settings::Settings;
use crate::{Error, Result, Source, read_text};
use contain::contain;
use serde_json::{Map, Value, json};
use std::path::PathBuf;

/// Far above any real vocabulary. Listing one takes a step for each id up to its highest.
const MAX_TOKEN_ID: u32 = 1 << 22;

/// A model's tokenizer and chat template.
///
/// ```no_run
/// # use halfbyte_model::Tokenizer;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// let tokenizer = Tokenizer::load(&source)?;
/// assert_eq!(tokenizer.decode(&tokenizer.encode("Hello", false)?)?, "Hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    /// `bos_token` and its like, as text.
    special_tokens: Map<String, Value>,
    template: Option<Template>,
    /// The special tokens that decoding keeps.
    shown: Vec<u32>,
}

impl Tokenizer {
    /// Reads `tokenizer.json` with the files that adjust it.
    pub fn load(source: &Source) -> Result<Self> {
        let remedy = "save its tokenizer with transformers to get one";
        let path = source.require("tokenizer.json", remedy)?;
        let text = read_text(&path)?;
        let mut inner = contain(|| text.parse()).map_err(|error| Error::damaged(&path, error))?;
        let config = tokenizer_config(source)?;
        let special_tokens = pipeline::adjust(&mut inner, &path, &config, &source.config)?;
        let template = Template::find(source, &config, &special_tokens)?;
        Ok(Self { inner, path, special_tokens, template, shown: vec![] })
    }

    /// Some templates print the date. This one's never changes, so a sample is the same every day.
    pub(crate) fn load_timeless(source: &Source) -> Result<Self> {
        let mut tokenizer = Self::load(source)?;
        tokenizer.template.iter_mut().for_each(Template::stop_clock);
        Ok(tokenizer)
    }

    /// The tokens of `text`. With `special`, those that the model expects around it are added.
    pub fn encode(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        self.attempt(|| Ok(self.inner.encode_fast(text, special)?.get_ids().into()))
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        if self.shown.is_empty() {
            return self.attempt(|| self.inner.decode(tokens, true));
        }
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_special = |token: &u32| added.get(token).is_some_and(|token| token.special);
        let is_kept = |token: &u32| self.shown.contains(token) || !is_special(token);
        let kept = Vec::from_iter(tokens.iter().copied().filter(is_kept));
        self.attempt(|| self.inner.decode(&kept, false))
    }

    /// Has [`decode`](Self::decode) keep the special tokens with these spellings, if there are any.
    #[doc(hidden)]
    pub fn show_special_tokens(&mut self, spellings: &[&str]) {
        self.shown = spellings.iter().filter_map(|text| self.hidden_token(text)).collect();
    }

    /// Whether the chat template can depend on a variable of this name.
    #[doc(hidden)]
    pub fn template_mentions(&self, name: &str) -> bool {
        self.template.as_ref().is_some_and(|template| template.mentions(name))
    }

    fn attempt<T>(&self, work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
        contain(work).map_err(|error| Error::damaged(&self.path, error))
    }

    /// Whether [`encode_chat`](Self::encode_chat) can work.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of a conversation, up to the start of the assistant's next turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode(&self.render(messages, true)?, false)
    }

    /// The text of a conversation. With `prompts`, the assistant's next turn is opened.
    pub(crate) fn render(&self, messages: &[Message], prompts: bool) -> Result<String> {
        self.render_variables(json!({"messages": messages, "add_generation_prompt": prompts}))
    }

    /// Renders the chat template with an object of its variables, such as `messages` and `tools`.
    #[doc(hidden)]
    pub fn render_variables(&self, variables: Value) -> Result<String> {
        let Some(template) = &self.template else {
            return Err(Error::Input("the model has no chat template; give a plain prompt".into()));
        };
        template.render(variables).map_err(|failure| template.blame(&failure, "use --raw"))
    }

    pub(crate) fn template(&self) -> Option<&Template> {
        self.template.as_ref()
    }

    /// The most bytes of text that a token stands for.
    pub(crate) fn longest_token(&self) -> usize {
        self.inner.get_vocab(true).keys().map(String::len).max().unwrap_or(1)
    }

    pub(crate) fn chat_template(&self) -> Option<&str> {
        self.template.as_ref().map(|template| template.text.as_str())
    }

    /// The token that the config gives a name such as `eos_token`.
    pub(crate) fn special(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.special_tokens.get(name)?.as_str()?)
    }

    /// The token that is spelled `text`, if [`decode`](Self::decode) leaves it out.
    pub(crate) fn hidden_token(&self, text: &str) -> Option<u32> {
        let is_special = self.inner.get_added_vocabulary().is_special_token(text);
        self.inner.token_to_id(text).filter(|_| is_special)
    }

    /// The special tokens that the model expects before a text.
    pub(crate) fn opening(&self) -> Result<Vec<u32>> {
        let first = self.encode("a", false)?.first().copied();
        Ok(self.encode("a", true)?.into_iter().take_while(|&token| Some(token) != first).collect())
    }

    /// The size of the vocabulary without added tokens.
    pub(crate) fn plain_tokens(&self) -> usize {
        self.inner.get_vocab_size(false)
    }

    /// The first id that is an ordinary token in both and is spelled differently, with each spelling.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<(u32, [String; 2])> {
        let ids = 0..self.plain_tokens().min(other.plain_tokens()) as u32;
        let spell = |id| [self, other].map(|side| side.inner.id_to_token(id).unwrap_or_default());
        ids.map(|id| (id, spell(id))).find(|(_, [first, second])| first != second)
    }

    /// `tokenizer.json` with all adjustments.
    pub(crate) fn describe(&self) -> Result<Value> {
        self.attempt(|| match self.inner.get_vocab(true).into_values().max() {
            Some(id) if id > MAX_TOKEN_ID => Err(format!("a token has the id {id}").into()),
            _ => Ok(serde_json::to_value(&self.inner)?),
        })
    }
}

/// `tokenizer_config.json`, with the special tokens that older models keep in a file of their own.
fn tokenizer_config(source: &Source) -> Result<Settings> {
    let mut config = source.settings("tokenizer_config.json")?.unwrap_or_default();
    if config.raw("added_tokens_decoder").is_none()
        && let Some(special) = source.settings("special_tokens_map.json")?
    {
        config.values.extend(special.values);
    }
    Ok(config)
}
