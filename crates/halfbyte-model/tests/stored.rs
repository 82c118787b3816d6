//! A checkpoint of every stored format version must keep opening, and keep its meaning.
//!
//! Fixtures are never regenerated. Each `logits.json` holds what transformers gives for `TOKENS`
//! with the fixture's weights decoded in Python.

use halfbyte::Cpu;
use halfbyte::format::{GgmlType, Levels};
use halfbyte_model::{Error, Format, Model, Recipe, Result, Session, Source};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const TOKENS: [u32; 8] = [3, 1, 4, 1, 5, 9, 2, 6];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn load(cpu: &Cpu, folder: &Path) -> Result<Model> {
    let no_notice = Arc::new(|notice: &str| panic!("{notice}"));
    Model::load(cpu, &Source::open(folder.to_str().unwrap(), None, no_notice)?, &Recipe::default())
}

#[test]
fn every_fixture_gives_its_logits() {
    let cpu = Cpu::from_env(None).unwrap();
    for (name, format) in [
        ("compressed-tensors-nvfp4", Format::Nvfp4),
        ("compressed-tensors-int4", Format::Blockwise(Levels::Int(4))),
        ("modelopt-nvfp4", Format::Nvfp4),
        ("bitsandbytes-nf4", Format::Blockwise(Levels::Nf4)),
        ("halfbyte-v1-nvfp4", Format::Nvfp4),
        ("halfbyte-v1-q8_0", Format::Q8_0),
        ("halfbyte-v1-q4_0", Format::Blockwise(Levels::Q4_0)),
        ("halfbyte-v1-nf4", Format::Blockwise(Levels::Nf4)),
        ("halfbyte-v1-int3", Format::Blockwise(Levels::Int(3))),
        ("halfbyte-v1-int5", Format::Blockwise(Levels::Int(5))),
        ("halfbyte-v1-mxfp4", Format::Mxfp4),
        ("halfbyte-v2-mix", Format::Nvfp4),
        ("halfbyte-v2-ggml", Format::Ggml(GgmlType::Q4K)),
    ] {
        let model = load(&cpu, &fixture(name)).unwrap();
        assert_eq!(model.format(), format);
        let expected = fs::read(fixture(name).join("logits.json")).unwrap();
        let expected: Vec<f32> = serde_json::from_slice(&expected).unwrap();
        let mut session = Session::new(&cpu, &model).unwrap();
        let logits = session.feed_all(&TOKENS).unwrap();
        assert_eq!(logits.len(), expected.len());
        // Rounding the activations moves the logits by up to 0.09, and those of the deeper mix by 0.2.
        let tolerance = if name == "halfbyte-v2-mix" { 0.3 } else { 0.1 };
        for (logit, expected) in logits.iter().zip(expected) {
            assert!((logit - expected).abs() < tolerance, "{name}: {logit} is not {expected}");
        }
    }
}

#[test]
fn a_later_version_asks_for_an_upgrade() {
    let folder = tempfile::tempdir().unwrap();
    let config = fs::read_to_string(fixture("halfbyte-v1-nvfp4/config.json")).unwrap();
    let config = config.replace(r#""format_version": 1"#, r#""format_version": 999"#);
    fs::write(folder.path().join("config.json"), config).unwrap();
    let result = load(&Cpu::from_env(None).unwrap(), folder.path());
    assert!(matches!(result, Err(Error::Unsupported(why)) if why.contains("upgrade")));
}

#[test]
fn a_refused_feed_leaves_the_session_as_it_was() {
    let cpu = Cpu::from_env(None).unwrap();
    let model = load(&cpu, &fixture("halfbyte-v1-q8_0")).unwrap();
    let mut session = Session::new(&cpu, &model).unwrap();
    let expected = session.feed(&TOKENS).unwrap().to_vec();
    session.truncate(5);
    for bad in [&[][..], &[16], &[1; 4]] {
        assert!(matches!(session.feed(bad), Err(Error::Input(_))));
    }
    assert_eq!(session.feed(&TOKENS[5..]).unwrap(), expected);
}
