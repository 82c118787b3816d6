//! Text to tokens and back, exactly as transformers does it.

mod pipeline;
mod stream;
mod template;

pub(crate) use stream::TextStream;
pub use template::Message;

use crate::settings::Settings;
use crate::{Error, Result, Source, read_text};
use serde_json::{Map, Value};
use std::path::PathBuf;
use template::Template;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    /// `bos_token` and its like, as text.
    special_tokens: Map<String, Value>,
    template: Option<Template>,
}

impl Tokenizer {
    /// Reads `tokenizer.json` with the files that adjust it.
    pub fn load(source: &Source) -> Result<Self> {
        let remedy = "save its tokenizer with transformers to get one";
        let path = source.require("tokenizer.json", remedy)?;
        let mut inner: tokenizers::Tokenizer =
            read_text(&path)?.parse().map_err(|error| Error::damaged(&path, error))?;
        let config = tokenizer_config(source)?;
        let special_tokens = pipeline::adjust(&mut inner, &config, &source.config)?;
        Ok(Self { inner, path, special_tokens, template: Template::find(source, &config)? })
    }

    /// The tokens of `text`. With `special`, those that the model expects around it are added.
    pub fn encode(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, special);
        Ok(encoding.map_err(|error| Error::damaged(&self.path, error))?.get_ids().into())
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(|error| Error::damaged(&self.path, error))
    }

    /// Whether [`encode_chat`](Self::encode_chat) can work.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of a conversation, up to the start of the assistant's next turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            return Err(Error::Input("the model has no chat template; give a plain prompt".into()));
        };
        self.encode(&template.render(messages, &self.special_tokens)?, false)
    }

    /// The token that the tokenizer's own config ends a text with.
    pub(crate) fn end_token(&self) -> Option<u32> {
        self.inner.token_to_id(self.special_tokens.get("eos_token")?.as_str()?)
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
