//! The options that set a chat template's variables.

use anyhow::bail;
use halfbyte_model::{Message, Prompt, Source, Tokenizer};
use serde_json::{Map, Value};

/// What templates call the switch for thinking.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

#[derive(clap::Args)]
pub(super) struct TemplateOptions {
    /// Have the model think before it answers [default: the chat template's]
    #[arg(long, conflicts_with_all = ["no_think", "raw"], help_heading = "Prompt")]
    think: bool,
    /// Have it answer at once
    #[arg(long, conflicts_with = "raw", help_heading = "Prompt")]
    no_think: bool,
    /// Set a variable of the chat template, to JSON or else to text. May be repeated
    #[arg(long, value_name = "NAME=VALUE", conflicts_with = "raw", value_parser = parse_variable, help_heading = "Prompt")]
    template_arg: Vec<(String, Value)>,
}

impl TemplateOptions {
    /// Refuses an option that could have no effect.
    pub(super) fn variables(
        &self,
        source: &Source,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Map<String, Value>> {
        let model = source.name();
        let mut variables = Map::from_iter(self.template_arg.iter().cloned());
        if let Some(name) = variables.keys().find(|name| !tokenizer.template_mentions(name)) {
            bail!("{model} has no chat template that reads `{name}`; drop that --template-arg");
        }
        if self.think || self.no_think {
            let flag = if self.think { "--think" } else { "--no-think" };
            let Some(switch) = SWITCHES.into_iter().find(|name| is_switch(name, tokenizer)) else {
                bail!("{model} has no chat template that switches thinking; drop {flag}");
            };
            if variables.insert(switch.into(), self.think.into()).is_some() {
                bail!("{flag} and --template-arg both set `{switch}`; drop one");
            }
        }
        Ok(variables)
    }
}

/// Templates also use these words for other things, so this tries the variable.
fn is_switch(name: &str, tokenizer: &Tokenizer) -> bool {
    let greeting = [Message::new("user", "Hello")];
    let render = |is_on: bool| {
        let variables = Map::from_iter([(name.into(), is_on.into())]);
        Prompt::ChatWith(&greeting, &variables).render(tokenizer, true).ok().map(String::from)
    };
    render(true) != render(false)
}

fn parse_variable(text: &str) -> Result<(String, Value), &'static str> {
    match text.split_once('=') {
        None | Some(("", _)) => Err("write a name and a value, such as reasoning_effort=low"),
        Some(("messages" | "add_generation_prompt", _)) => Err("halfbyte sets that one itself"),
        Some((name, value)) => {
            // As Python spells them, these would be text, which counts as true.
            let json = match value {
                "True" => "true",
                "False" => "false",
                "None" => "null",
                other => other,
            };
            Ok((name.into(), serde_json::from_str(json).unwrap_or_else(|_| value.into())))
        }
    }
}
