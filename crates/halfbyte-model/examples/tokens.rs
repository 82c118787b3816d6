//! Tokenizes: `tokens MODEL` reads a JSON list and prints the tokens of each item, as JSON.
//!
//! An item is a text, or a conversation as a list of `[role, content]`. An object holds a chat
//! template's variables, and gives the rendered text or the error instead.

use halfbyte_model::{Message, Source, Tokenizer};
use serde_json::{Value, json};
use std::sync::Arc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).ok_or("usage: tokens MODEL")?;
    let source = Source::open(&model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let tokenizer = Tokenizer::load(&source)?;
    let mut results = Vec::new();
    for item in serde_json::from_reader::<_, Vec<Value>>(std::io::stdin())? {
        results.push(match item {
            Value::String(text) => json!(tokenizer.encode(&text, true)?),
            Value::Object(_) => match tokenizer.render_variables(item) {
                Ok(text) => json!({"text": text}),
                Err(error) => json!({"error": error.to_string()}),
            },
            turns => {
                let turns = serde_json::from_value::<Vec<(String, String)>>(turns)?.into_iter();
                let messages: Vec<_> = turns.map(|(role, text)| Message::new(role, text)).collect();
                json!(tokenizer.encode_chat(&messages)?)
            }
        });
    }
    println!("{}", serde_json::to_string(&results)?);
    Ok(())
}
