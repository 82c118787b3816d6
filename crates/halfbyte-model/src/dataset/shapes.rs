//! The usual shapes of a row: a document, a chat, or an instruction with its answer.

use serde_json::{Map, Value, json};

type Fields = Map<String, Value>;

// In each list, the first key that holds something is taken.
const CHATS: &[&str] = &["messages", "conversations", "conversation"];
const TEXTS: &[&str] = &["text", "content", "document"];
const SYSTEMS: &[&str] = &["system", "system_prompt"];
const PROMPTS: &[&str] = &["instruction", "prompt", "question", "query", "problem"];
const CONTEXTS: &[&str] = &["input", "inputs", "context"];
const ANSWERS: &[&str] =
    &["output", "completion", "response", "answer", "solution", "chosen", "targets"];

pub(super) const BAD_TURN: &str = "give each turn a `role` and a `content`, or `from` and `value`";

pub(super) fn is_known_key(key: &str) -> bool {
    let lists = [CHATS, TEXTS, SYSTEMS, PROMPTS, CONTEXTS, ANSWERS, &["tools"]];
    lists.iter().any(|keys| keys.contains(&key))
}

pub(super) enum Content {
    Text(String),
    /// Turns with a `role` and a `content` of text, and the tools that they may call.
    Chat {
        turns: Vec<Value>,
        tools: Value,
    },
    Nothing,
}

/// What a row holds, or none if a turn is malformed. Without `has_template`, a row that has a
/// document and a chat gives the document.
pub(super) fn content(row: &Fields, has_template: bool) -> Option<Content> {
    // A lone turn is no document, though it has `content`.
    let text = first(row, TEXTS).and_then(Value::as_str).filter(|_| !row.contains_key("role"));
    let chat = first(row, CHATS).filter(|chat| chat.is_array());
    let mut turns = match (chat, text) {
        (Some(chat), _) if has_template || text.is_none() => turns_of(chat, "user")?,
        (_, Some(text)) => return Some(Content::Text(clean(text))),
        (_, None) => exchange(row)?,
    };
    if turns.iter().all(|turn| is_blank(&turn["content"])) {
        return Some(Content::Nothing);
    }
    if let Some(Value::String(system)) = first(row, SYSTEMS)
        && turns[0]["role"] != "system"
    {
        turns.insert(0, json!({"role": "system", "content": clean(system)}));
    }
    let tools = match first(row, &["tools"]) {
        // Tables with fixed columns store the list as JSON text.
        Some(Value::String(text)) => serde_json::from_str(text).unwrap_or_default(),
        tools => tools.cloned().unwrap_or_default(),
    };
    Some(Content::Chat { turns, tools })
}

/// The turns of an instruction and its answer, either of which may itself be a list of turns.
fn exchange(row: &Fields) -> Option<Vec<Value>> {
    let turns = |keys, role| first(row, keys).map_or(Some(vec![]), |value| turns_of(value, role));
    let answer = turns(ANSWERS, "assistant")?;
    // In preference data, the chosen conversation may repeat the prompt.
    if answer.iter().any(|turn| turn["role"] == "user") {
        return Some(answer);
    }
    let prompt = match (first(row, PROMPTS), first(row, CONTEXTS)) {
        (Some(Value::String(prompt)), Some(Value::String(context))) => {
            turns_of(&format!("{prompt}\n\n{context}").into(), "user")?
        }
        (Some(prompt), _) | (None, Some(prompt @ Value::String(_))) => turns_of(prompt, "user")?,
        (None, _) => vec![],
    };
    Some([prompt, answer].concat())
}

/// `role` is that of a bare text.
fn turns_of(value: &Value, role: &str) -> Option<Vec<Value>> {
    match value {
        Value::Array(turns) if turns.iter().all(Value::is_object) => {
            turns.iter().map(turn).collect()
        }
        Value::String(text) => Some(vec![json!({"role": role, "content": clean(text)})]),
        Value::Number(number) => turns_of(&number.to_string().into(), role),
        _ => Some(vec![]),
    }
}

fn turn(stored: &Value) -> Option<Value> {
    let mut turn = stored.as_object()?.clone();
    let role = turn.remove("role").or(turn.remove("from"))?.as_str()?.to_lowercase();
    let role = match role.as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "function_call" => "assistant",
        "observation" => "tool",
        other => other,
    };
    let content = match turn.remove("content").or(turn.remove("value")) {
        Some(Value::String(text)) => text,
        // Images and sounds have no text.
        Some(Value::Array(parts)) => {
            parts.iter().filter_map(|part| part["text"].as_str()).collect()
        }
        Some(Value::Null) => String::new(),
        Some(other) => other.to_string(),
        None => turn.contains_key("tool_calls").then(String::new)?,
    };
    // Tables with fixed columns give every turn every key, and templates test for keys.
    turn.retain(|_, value| !value.is_null());
    turn.insert("role".into(), role.into());
    turn.insert("content".into(), clean(&content).into());
    Some(turn.into())
}

fn first<'a>(row: &'a Fields, keys: &[&str]) -> Option<&'a Value> {
    keys.iter().filter_map(|&key| row.get(key)).find(|value| !is_blank(value))
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        other => other.is_null(),
    }
}

fn clean(text: &str) -> String {
    text.replace("\r\n", "\n")
}
