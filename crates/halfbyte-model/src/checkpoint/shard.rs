//! One safetensors file. It is read rather than mapped, so that the source never counts toward the
//! process's memory and a file that shrinks gives an error instead of a crash.

use super::Tensors;
use super::tensor::{Data, Tensor};
use crate::error::IoContext;
use crate::{Error, Result};
use safetensors::tensor::Metadata;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

/// The limit that the format's own library sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Each read opens the file anew, since a model may have more shards than a process has handles.
struct Shard {
    path: PathBuf,
    version: Version,
}

/// Tells a file from one that has replaced it.
#[derive(PartialEq)]
struct Version {
    size: u64,
    modified: Option<SystemTime>,
}

fn open(path: &Path) -> Result<(File, Version)> {
    let file = File::open(path).reading(path)?;
    let metadata = file.metadata().reading(path)?;
    Ok((file, Version { size: metadata.len(), modified: metadata.modified().ok() }))
}

impl Data for Shard {
    fn path(&self) -> &Path {
        &self.path
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (mut file, version) = open(&self.path)?;
        if version != self.version {
            let problem = "the file changed while it was being read; try again once it is saved";
            return Err(Error::malformed(&self.path, problem));
        }
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(buffer)).reading(&self.path)
    }
}

/// The bytes of any file.
pub(super) fn data(path: &Path) -> Result<Arc<dyn Data>> {
    Ok(Arc::new(Shard { path: path.into(), version: open(path)?.1 }))
}

/// Checks the file's header, and lists its tensors.
pub(super) fn read_header(path: &Path) -> Result<Tensors> {
    let (mut file, version) = open(path)?;
    let size = version.size;
    if size < 8 {
        return Err(Error::damaged(path, format!("the file is truncated to {size} bytes")));
    }
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).reading(path)?;
    if &prefix == b"version " {
        return Err(Error::malformed(path, "this is a Git LFS pointer; run `git lfs pull`"));
    }
    let length = u64::from_le_bytes(prefix);
    if length > MAX_HEADER_BYTES.min(size - 8) {
        return Err(Error::damaged(path, "the file is truncated, or is not safetensors"));
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header).reading(path)?;
    // Parsing checks that the offsets fit the shapes and leave no gap or overlap.
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|error| Error::damaged(path, format!("the header is inconsistent ({error})")))?;
    let start = 8 + length;
    let expected = start.saturating_add(header.data_len() as u64);
    if size != expected {
        let fault = if size < expected { "truncated" } else { "too long" };
        let problem = format!("the file is {fault}: {size} bytes, but its header says {expected}");
        return Err(Error::damaged(path, problem));
    }
    let shard = Arc::new(Shard { path: path.into(), version });
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (from, to) = info.data_offsets;
        let tensor = Tensor {
            name: name.clone(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            bytes: to - from,
            data: shard.clone(),
            offset: start + from as u64,
        };
        (name, tensor)
    });
    Ok(tensors.collect())
}
