//! A GGUF file.
#![no_main]

use halfbyte_fuzz::{CPU, folder_with, open};
use halfbyte_model::{Model, Recipe, Session, Tokenizer, inspect};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = folder_with([("a.gguf", input)]);
    let Ok(source) = open(&folder.path().join("a.gguf")) else { return };
    let _ = inspect(&CPU, &source, None);
    let _ = Tokenizer::load(&source).and_then(|tokenizer| tokenizer.encode("a é", true));
    if let Ok(model) = Model::load(&CPU, &source, &Recipe::default()) {
        let _ = Session::new(&CPU, &model).and_then(|mut session| session.feed(&[0, 1]).map(drop));
    }
});
