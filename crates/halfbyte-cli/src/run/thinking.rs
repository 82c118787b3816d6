//! Tells a model's thinking from its answer, while both are still arriving.

/// What opens thinking, and what closes it.
const MARKERS: [(&str, &str); 5] = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "assistant<|channel|>final<|message|>"),
    // An answer in channels without any thinking.
    ("<|channel|>final<|message|>", ""),
];

/// The parts of those markers that a tokenizer may hide.
pub(super) const SPECIAL_TOKENS: &[&str] = &[
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<|channel>",
    "<channel|>",
    "<|channel|>",
    "<|message|>",
];

#[derive(Clone, Copy)]
enum Stage {
    /// The text so far may still become an opening marker.
    Undecided,
    Thinking {
        closing: &'static str,
    },
    Answering,
}

/// Newly known text of each kind. Thinking comes first.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Parts {
    pub(super) thinking: String,
    pub(super) answer: String,
}

pub(super) struct Splitter {
    stage: Stage,
    /// Text that may be the start of a marker.
    held: String,
    /// Blank space after a marker is part of it.
    is_after_marker: bool,
}

impl Splitter {
    /// Some templates open the thinking themselves, at the end of `prompt`.
    pub(super) fn after(prompt: &str) -> Self {
        let opened = MARKERS.iter().find(|(opening, _)| prompt.trim_end().ends_with(opening));
        let stage = opened.map_or(Stage::Undecided, |&(_, closing)| Stage::Thinking { closing });
        Self { stage, held: String::new(), is_after_marker: opened.is_some() }
    }

    pub(super) fn push(&mut self, piece: &str) -> Parts {
        self.held.push_str(piece);
        let mut parts = Parts::default();
        if let Stage::Undecided = self.stage {
            self.decide();
        }
        if let Stage::Thinking { closing } = self.stage {
            if let Some(end) = self.held.find(closing) {
                parts.thinking = self.take(end);
                self.pass_marker(closing.len(), Stage::Answering);
            } else {
                let may_close = |&start: &usize| closing.starts_with(&self.held[start..]);
                let held_from = self.held.char_indices().map(|(start, _)| start).find(may_close);
                parts.thinking = self.take(held_from.unwrap_or(self.held.len()));
            }
        }
        if let Stage::Answering = self.stage {
            parts.answer = self.take(self.held.len());
        }
        parts
    }

    /// What was held back in vain.
    pub(super) fn finish(self) -> Parts {
        match self.stage {
            Stage::Thinking { .. } => Parts { thinking: self.held, ..Parts::default() },
            _ => Parts { answer: self.held, ..Parts::default() },
        }
    }

    fn decide(&mut self) {
        let text = self.held.trim_start();
        if let Some((opening, closing)) = MARKERS.iter().find(|(open, _)| text.starts_with(open)) {
            let end = self.held.len() - text.len() + opening.len();
            self.pass_marker(end, Stage::Thinking { closing });
        } else if !MARKERS.iter().any(|(opening, _)| opening.starts_with(text)) {
            self.stage = Stage::Answering;
        }
    }

    fn pass_marker(&mut self, end: usize, next: Stage) {
        self.held.drain(..end);
        self.stage = next;
        self.is_after_marker = true;
    }

    fn take(&mut self, end: usize) -> String {
        let text = String::from_iter(self.held.drain(..end));
        let text = if self.is_after_marker { text.trim_start() } else { &text };
        self.is_after_marker &= text.is_empty();
        text.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_do_not_depend_on_how_the_text_arrives() {
        let channels = "<|channel|>analysis<|message|>hm assistant<|channel|>final<|message|>Ja";
        let cases = [
            (
                "",
                "\n<think>\nIs 1 < 2, né?</think>\n\nYes </think>",
                "Is 1 < 2, né?",
                "Yes </think>",
            ),
            ("assistant\n<think>\n", "hm</think> Yes", "hm", "Yes"),
            ("<think>\n\n</think>\n\n", "Yes <think>", "", "Yes <think>"),
            ("", "<|channel>thought\nhm<channel|>Yes", "hm", "Yes"),
            ("", channels, "hm ", "Ja"),
            ("", "<|channel|>final<|message|>Yes", "", "Yes"),
            ("", "[THINK]cut off [/TH", "cut off [/TH", ""),
            ("", " <thin", "", " <thin"),
            ("", "  indented", "", "  indented"),
        ];
        for (prompt, text, thinking, answer) in cases {
            let characters = Vec::from_iter(text.chars());
            for length in 1..=characters.len() {
                let mut splitter = Splitter::after(prompt);
                let pieces = characters.chunks(length).map(String::from_iter);
                let mut all = Vec::from_iter(pieces.map(|piece| splitter.push(&piece)));
                all.push(splitter.finish());
                assert_eq!(String::from_iter(all.iter().map(|parts| &*parts.thinking)), thinking);
                assert_eq!(String::from_iter(all.iter().map(|parts| &*parts.answer)), answer);
            }
        }
    }
}
