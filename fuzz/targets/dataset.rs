//! A text file or a data set, under each kind of name.
#![no_main]

use halfbyte_fuzz::{folder_with, model, open};
use halfbyte_model::{Tokenizer, Windows, decode_text};
use std::sync::LazyLock;

static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::load(&open(&model()).unwrap()).unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = folder_with([("a.txt", input), ("a.jsonl", input)]);
    let read =
        |name| Windows::read_start(&folder.path().join(name), &TOKENIZER, 1 << 20, &|_: &str| ());
    let _ = read("a.jsonl");
    // Plain text reads the same in pieces as it does whole, but for stray returns and marks.
    if let (Ok(streamed), Some(b'a'..=b'z')) = (read("a.txt"), input.first()) {
        let whole = decode_text(input.into(), "a.txt".as_ref()).unwrap();
        assert!(!streamed.contains(['\r', '\u{feff}']));
        assert!(streamed == whole || input.contains(&b'\r') || whole.contains('\u{feff}'));
    }
});
