//! The name of one of a model's small files, and from the next line on its contents.
#![no_main]

use halfbyte_fuzz::{CPU, folder_with, model, open};
use halfbyte_model::{Format, GenerationConfig, Message, Output, Recipe, Tokenizer, quantize};
use std::fs;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(name_len) = input.iter().position(|&byte| byte == b'\n') else { return };
    let (name, contents) = (&input[..name_len], &input[name_len + 1..]);
    let files = Vec::from_iter(fs::read_dir(model()).unwrap().map(|entry| entry.unwrap().path()));
    let is_named =
        |path: &&std::path::PathBuf| path.file_name().unwrap().as_encoded_bytes() == name;
    let Some(replaced) = files.iter().find(is_named) else { return };
    let folder = folder_with([(replaced.file_name().unwrap().to_str().unwrap(), contents)]);
    for file in files.iter().filter(|&file| file != replaced) {
        fs::copy(file, folder.path().join(file.file_name().unwrap())).unwrap();
    }

    let Ok(source) = open(folder.path()) else { return };
    if let Ok(tokenizer) = Tokenizer::load(&source) {
        let _ = tokenizer.encode_chat(&[Message::new("system", "é"), Message::new("user", "a b")]);
        let _ = GenerationConfig::load(&source, &tokenizer);
    }
    let mut recipe = Recipe::default();
    recipe.format = Some(Format::Q8_0);
    let _ = quantize(&CPU, &source, &recipe, &Output::new(folder.path().join("a.gguf")));
});
