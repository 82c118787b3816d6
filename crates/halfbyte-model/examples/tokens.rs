//! Tokenizes: `tokens MODEL` reads a JSON list and prints the tokens of each item, as JSON.
//!
//! An item is a text, or a conversation as a list of `[role, content]`.

use halfbyte_model::{Message, Source, Tokenizer};
use serde_json::Value;
use std::sync::Arc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).ok_or("usage: tokens MODEL")?;
    let source = Source::open(&model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let tokenizer = Tokenizer::load(&source)?;
    let mut results = Vec::new();
    for item in serde_json::from_reader::<_, Vec<Value>>(std::io::stdin())? {
        results.push(match item {
            Value::String(text) => tokenizer.encode(&text, true)?,
            turns => {
                let turns = serde_json::from_value::<Vec<(String, String)>>(turns)?.into_iter();
                let messages: Vec<_> = turns.map(|(role, text)| Message::new(role, text)).collect();
                tokenizer.encode_chat(&messages)?
            }
        });
    }
    println!("{}", serde_json::to_string(&results)?);
    Ok(())
}
