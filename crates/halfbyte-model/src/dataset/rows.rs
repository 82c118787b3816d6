//! Turns a data set's rows into text, and accounts for those that give none.

use super::shapes::{self, BAD_TURN, Content};
use super::{TextChunks, json};
use crate::tokenizer::TemplateFailure;
use crate::{Error, Observer, Result, Tokenizer};
use serde_json::json;
use std::ops::ControlFlow;
use std::path::Path;

pub(crate) struct Rows(TextChunks);

/// A row that holds text. A chat is rendered only if its [`document`](Self::document) is wanted.
pub(crate) struct Row<'a> {
    content: Content,
    line: usize,
    tokenizer: &'a Tokenizer,
    tally: &'a mut Tally,
}

pub(crate) struct Document {
    pub(crate) text: String,
    /// Whether it went through the chat template.
    pub(crate) has_special_tokens: bool,
}

#[derive(Default)]
struct Tally {
    rows: usize,
    documents: usize,
    /// Chats that were joined for want of a template.
    joined: usize,
    empty: Skipped,
    refused: Skipped,
}

#[derive(Default)]
struct Skipped {
    count: usize,
    /// The first row's line, and what is wrong with it.
    first: Option<(usize, String)>,
}

impl Rows {
    pub(super) fn new(chunks: TextChunks) -> Self {
        Self(chunks)
    }

    /// Calls `visit` with each row that holds text, until it breaks.
    pub(crate) fn visit(
        self,
        tokenizer: &Tokenizer,
        observer: &dyn Observer,
        mut visit: impl FnMut(Row) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let path = self.0.path.clone();
        let mut tally = Tally::default();
        json::for_each_row(self.0, |fields, line| {
            tally.rows += 1;
            match shapes::content(&fields, tokenizer.has_chat_template()) {
                None => Err(Error::malformed(&path, format!("line {line}: {BAD_TURN}"))),
                Some(Content::Nothing) => {
                    tally.empty.add(line, || describe_keys(&fields));
                    Ok(ControlFlow::Continue(()))
                }
                Some(content) => visit(Row { content, line, tokenizer, tally: &mut tally }),
            }
        })?;
        tally.report(&path, observer)
    }
}

impl Row<'_> {
    /// None if the chat template refuses the row, as some do when roles do not alternate.
    pub(crate) fn document(self) -> Result<Option<Document>> {
        let (text, has_special_tokens) = match (self.content, self.tokenizer.template()) {
            (Content::Nothing, _) => return Ok(None),
            (Content::Text(text), _) => (text, false),
            (Content::Chat { turns, .. }, None) => {
                self.tally.joined += 1;
                let texts = turns.iter().filter_map(|turn| turn["content"].as_str());
                (Vec::from_iter(texts).join("\n\n"), false)
            }
            (Content::Chat { turns, tools }, Some(template)) => {
                match template.render(json!({"messages": turns, "tools": tools})) {
                    Ok(text) => (text, true),
                    Err(TemplateFailure::Refused(why)) => {
                        self.tally.refused.add(self.line, || why);
                        return Ok(None);
                    }
                    Err(failure) => return Err(template.blame(&failure, "give plain text")),
                }
            }
        };
        self.tally.documents += 1;
        Ok(Some(Document { text, has_special_tokens }))
    }
}

fn describe_keys(fields: &json::Fields) -> String {
    let keys = Vec::from_iter(fields.keys().take(8).map(|key| format!("`{key:.40}`")));
    if keys.is_empty() { "it has no keys".into() } else { format!("it has {}", keys.join(", ")) }
}

impl Skipped {
    fn add(&mut self, line: usize, why: impl FnOnce() -> String) {
        self.count += 1;
        self.first.get_or_insert_with(|| (line, why()));
    }
}

impl Tally {
    fn report(&self, path: &Path, observer: &dyn Observer) -> Result<()> {
        if self.documents == 0 {
            let problem = match (&self.refused.first, &self.empty.first) {
                (Some((line, why)), _) => format!(
                    "line {line}: the chat template refuses this row ({why}), and takes no other; \
                     give rows with `text`"
                ),
                (None, Some((line, why))) => format!(
                    "line {line}: this row has no text ({why}), nor has any other; give rows with \
                     `text`, `messages`, or `instruction` and `output`"
                ),
                (None, None) => "there are no rows; add some".into(),
            };
            return Err(Error::malformed(path, problem));
        }
        let path = path.display();
        let rows = self.rows;
        for (skipped, kind) in
            [(&self.empty, "without text"), (&self.refused, "that the chat template refuses")]
        {
            if let Skipped { count, first: Some((line, why)) } = skipped {
                observer.notice(&format!(
                    "{path}: of {rows} rows read, skipped {count} {kind}; the first is on line \
                     {line} ({why})"
                ));
            }
        }
        if self.joined > 0 {
            observer.notice("the model has no chat template, so turns are joined as plain text");
        }
        Ok(())
    }
}
