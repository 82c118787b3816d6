//! Every reader of checkpoints refuses damaged headers, and none panics.

use fastrand::Rng;
use halfbyte::Cpu;
use halfbyte_model::{Layout, Model, Output, Recipe, Source, convert, inspect};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::sync::Arc;

/// Whether loading, converting and inspecting each accept the folder.
fn verdicts(cpu: &Cpu, folder: &Path) -> [bool; 3] {
    let Ok(source) = Source::open(folder.to_str().unwrap(), None, Arc::new(|_: &str| ())) else {
        return [false; 3];
    };
    let mut output = Output::new(folder.with_file_name("dense"));
    (output.layout, output.force) = (Some(Layout::Dense), true);
    [
        Model::load(cpu, &source, &Recipe::default()).is_ok(),
        convert(cpu, &source, &output).is_ok(),
        inspect(cpu, &source, None).is_ok_and(|found| found.faults.is_empty()),
    ]
}

fn damage(rng: &mut Rng, file: &[u8]) -> (Vec<u8>, String) {
    let end = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let mut header: Value = serde_json::from_slice(&file[8..end]).unwrap();
    let tensors = header.as_object_mut().unwrap();
    tensors.remove("__metadata__");
    let name = rng.choice(Vec::from_iter(tensors.keys().cloned())).unwrap();
    let huge = [1 << 31, 1 << 40, 1 << 62, u64::MAX][rng.usize(..4)];
    let (kind, mut data) = (rng.usize(..9), file[end..].to_vec());
    match kind {
        0 => tensors[&name]["shape"] = json!([huge, huge]),
        1 => tensors[&name]["shape"] = json!([0, huge]),
        2 => tensors[&name]["data_offsets"][rng.usize(..2)] = json!(huge),
        3 => tensors[&name]["dtype"] = json!(["C64", "F4", "Q"][rng.usize(..3)]),
        4 => drop(tensors.remove(&name)),
        5 => drop(tensors.remove(&name).map(|tensor| tensors.insert(format!("{name}x"), tensor))),
        6 => data.truncate(rng.usize(..data.len())),
        // Some layouts keep a shape among the data.
        7 if name.ends_with("shape") || name.ends_with("nf4") => {
            let start = tensors[&name]["data_offsets"][0].as_u64().unwrap() as usize;
            data[start..][..8].copy_from_slice(&huge.to_le_bytes());
        }
        _ => return ([&huge.to_le_bytes(), &file[8..]].concat(), "the length".into()),
    }
    let header = header.to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    (bytes, format!("damage {kind} to {name}"))
}

#[test]
fn damaged_headers_are_refused_in_every_layout() {
    let (cpu, mut rng) = (Cpu::from_env(Some(1)).unwrap(), Rng::with_seed(3));
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("model");
    fs::create_dir(&folder).unwrap();
    for fixture in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap()
    {
        let fixture = fixture.unwrap().path();
        fs::copy(fixture.join("config.json"), folder.join("config.json")).unwrap();
        let file = fs::read(fixture.join("model.safetensors")).unwrap();
        fs::write(folder.join("model.safetensors"), &file).unwrap();
        assert_eq!(verdicts(&cpu, &folder), [true; 3], "{fixture:?}");
        for _ in 0..150 {
            let (bytes, what) = damage(&mut rng, &file);
            fs::write(folder.join("model.safetensors"), bytes).unwrap();
            assert_eq!(verdicts(&cpu, &folder), [false; 3], "{fixture:?}: {what}");
        }
    }
}
