//! A config, a safetensors header and its data, with a zero byte after each of the first two.
#![no_main]

use halfbyte_fuzz::{CPU, folder_with, open};
use halfbyte_model::{Layout, Model, Output, Recipe, Session, convert, inspect};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [config, header, data] = Vec::from_iter(input.splitn(3, |&byte| byte == 0))[..] else {
        return;
    };
    let weights = [&(header.len() as u64).to_le_bytes(), header, data].concat();
    let folder = folder_with([("config.json", config), ("model.safetensors", &weights)]);
    let Ok(source) = open(folder.path()) else { return };
    let _ = inspect(&CPU, &source, None).and_then(|found| found.memory(&source, 100, 2));
    if let Ok(model) = Model::load(&CPU, &source, &Recipe::default()) {
        let _ = Session::new(&CPU, &model).and_then(|mut session| session.feed(&[0, 1]).map(drop));
    }
    let mut output = Output::new(folder.path().join("dense"));
    output.layout = Some(Layout::Dense);
    let _ = convert(&CPU, &source, &output);
});
