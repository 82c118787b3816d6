//! Finds a checkpoint's shards, as transformers does.

use super::shard::read_header;
use super::{INDEX_FILE, SINGLE_FILE, Tensors};
use crate::files::{WEIGHTS_KEY, stays_inside};
use crate::observer::summarize;
use crate::settings::Settings;
use crate::{Error, Result, Source};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The tensors of a model. Their values stay on disk until they are read.
pub(crate) struct Checkpoint {
    /// The only shard, or the index.
    pub(crate) path: PathBuf,
    pub(crate) tensors: Tensors,
    /// Their size in the files.
    pub(crate) bytes: u64,
}

impl Checkpoint {
    pub(crate) fn open(source: &Source) -> Result<Self> {
        if let Some(path) = &source.weights {
            refuse_lone_shard(source, path)?;
            return Self::single(path.clone());
        }
        if let Some(name) = source.config.get::<String>(WEIGHTS_KEY)? {
            let remedy = format!("correct `{WEIGHTS_KEY}` in config.json");
            let path = source.require(without_dot(&name), &remedy)?;
            return match name.ends_with(".index.json") {
                true => Self::sharded(source, Settings::read(&path)?),
                false => Self::single(path),
            };
        }
        if let Some(path) = source.file(SINGLE_FILE)? {
            return Self::single(path);
        }
        let remedy = "name its .safetensors file, or save it again with transformers";
        let index = source.settings(INDEX_FILE)?;
        Self::sharded(source, index.ok_or_else(|| source.lacks(SINGLE_FILE, remedy))?)
    }

    fn new(path: PathBuf, tensors: Tensors) -> Self {
        Self { path, bytes: tensors.values().map(|tensor| tensor.bytes as u64).sum(), tensors }
    }

    fn single(path: PathBuf) -> Result<Self> {
        let tensors = read_header(&path)?;
        Ok(Self::new(path, tensors))
    }

    /// Takes every tensor in the shards that the index names, whether it lists that tensor or not.
    fn sharded(source: &Source, index: Settings) -> Result<Self> {
        let mut homes: BTreeMap<String, String> = index.require("weight_map")?;
        homes.values_mut().for_each(|shard| *shard = without_dot(shard).into());
        let shards: BTreeSet<_> = homes.values().collect();
        if let Some(shard) = shards.iter().find(|shard| !stays_inside(shard)) {
            let problem =
                format!("the shard {shard:?} is outside the folder; do not trust this model");
            return Err(Error::malformed(&index.path, problem));
        }
        let mut tensors = Tensors::new();
        let mut at_home = BTreeSet::new();
        let mut remarks = BTreeMap::new();
        for shard in shards {
            let path = source.require(shard, "its index lists that shard, so download it again")?;
            for (name, tensor) in read_header(&path)? {
                if at_home.contains(&name) {
                    remarks.insert(name, STORED_TWICE);
                    continue;
                }
                let is_at_home = homes.get(&name) == Some(shard);
                if is_at_home {
                    at_home.insert(name.clone());
                }
                if tensors.insert(name.clone(), tensor).is_some() {
                    remarks.insert(name, if is_at_home { STORED_TWICE } else { UNDECIDED });
                }
            }
        }
        let absent = homes.into_keys().filter(|name| !tensors.contains_key(name));
        remarks.extend(absent.map(|name| (name, ONLY_LISTED)));
        let remarks = remarks.into_iter().map(|(name, remark)| (name, remark.into()));
        summarize(&*source.observer, "", remarks);
        Ok(Self::new(index.path, tensors))
    }
}

const STORED_TWICE: &str = "it is in several shards, so the index decides";
const UNDECIDED: &str = "it is in several shards and the index names none, so the last counts";
const ONLY_LISTED: &str = "the index lists it, but no shard holds it";

fn without_dot(name: &str) -> &str {
    name.trim_start_matches("./")
}

fn refuse_lone_shard(source: &Source, path: &Path) -> Result<()> {
    let index = source.settings(INDEX_FILE)?.unwrap_or_default();
    let homes: BTreeMap<String, String> = index.get("weight_map")?.unwrap_or_default();
    let shards: BTreeSet<_> = homes.values().map(|shard| without_dot(shard)).collect();
    if shards.len() > 1 && shards.iter().any(|shard| path.ends_with(shard)) {
        let path = path.display();
        return Err(Error::Input(format!("{path} is only one shard of a model; name its folder")));
    }
    Ok(())
}
