//! What the fuzz targets share. `scripts/fuzz` runs them.

use halfbyte::Cpu;
use halfbyte_model::{Result, Source};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use tempfile::TempDir;

pub static CPU: LazyLock<Cpu> = LazyLock::new(|| Cpu::from_env(Some(1)).unwrap());

/// The small model that `seeds.py` saves.
pub fn model() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus/model")
}

pub fn folder_with<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

pub fn open(folder: &Path) -> Result<Source> {
    Source::open(folder.to_str().unwrap(), None, Arc::new(|_: &str| ()))
}
