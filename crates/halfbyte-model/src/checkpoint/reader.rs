//! Finds a checkpoint's shards and checks their headers.

use super::tensor::{Shard, Tensor};
use super::{INDEX_FILE, SINGLE_FILE, Tensors};
use crate::error::IoContext;
use crate::files::stays_inside;
use crate::settings::Settings;
use crate::{Error, Result, Source};
use safetensors::tensor::Metadata;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The limit that the format's own library sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of a model. Their values stay on disk until they are read.
pub(crate) struct Checkpoint {
    /// The only shard, or the index.
    pub(crate) path: PathBuf,
    pub(crate) tensors: Tensors,
}

impl Checkpoint {
    pub(crate) fn open(source: &Source) -> Result<Self> {
        if let Some(path) = &source.weights {
            refuse_lone_shard(source, path)?;
        }
        let named = source.weights.clone().map(Ok);
        if let Some(path) = named.or_else(|| source.file(SINGLE_FILE).transpose()).transpose()? {
            return Ok(Self { tensors: read_header(&path)?, path });
        }
        let Some(index) = source.settings(INDEX_FILE)? else {
            let remedy = "name its .safetensors file, or save it again with transformers";
            return Err(source.lacks(SINGLE_FILE, remedy));
        };
        let tensors = read_shards(source, &index)?;
        Ok(Self { path: index.path, tensors })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.tensors.values().map(|tensor| tensor.bytes as u64).sum()
    }
}

fn refuse_lone_shard(source: &Source, path: &Path) -> Result<()> {
    let index = source.settings(INDEX_FILE)?.unwrap_or_default();
    let homes: BTreeMap<String, String> = index.get("weight_map")?.unwrap_or_default();
    let shards: BTreeSet<_> = homes.values().collect();
    if shards.len() > 1 && shards.iter().any(|shard| path.ends_with(shard)) {
        let path = path.display();
        return Err(Error::Input(format!("{path} is only one shard of a model; name its folder")));
    }
    Ok(())
}

fn read_shards(source: &Source, index: &Settings) -> Result<BTreeMap<String, Tensor>> {
    let homes: BTreeMap<String, String> = index.require("weight_map")?;
    let shards: BTreeSet<_> = homes.values().collect();
    if let Some(shard) = shards.iter().find(|shard| !stays_inside(shard)) {
        let problem = format!("the shard {shard:?} is outside the folder; do not trust this model");
        return Err(Error::malformed(&index.path, problem));
    }
    let mut tensors = BTreeMap::new();
    for shard in shards {
        let path = source.require(shard, "its index lists that shard, so download it again")?;
        for (name, tensor) in read_header(&path)? {
            if homes.get(&name) != Some(shard) {
                return Err(Error::damaged(&path, format!("the index does not put `{name}` here")));
            }
            tensors.insert(name, tensor);
        }
    }
    match homes.iter().find(|(name, _)| !tensors.contains_key(*name)) {
        Some((name, shard)) => {
            Err(Error::damaged(&index.path, format!("`{name}` is listed, but is not in {shard}")))
        }
        None => Ok(tensors),
    }
}

fn read_header(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let mut file = File::open(path).reading(path)?;
    let size = file.metadata().reading(path)?.len();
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
    let shard = Arc::new(Shard { path: path.into(), file: Mutex::new(file) });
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
