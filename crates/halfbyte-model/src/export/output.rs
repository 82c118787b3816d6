//! Where an output goes.

use crate::error::IoContext;
use crate::{Error, Layout, Result, Source};
use std::path::{Path, PathBuf};

const SHARD_BYTES: u64 = 5_000_000_000;

/// Where and how a checkpoint is written.
///
/// ```
/// # use halfbyte_model::{Layout, Output};
/// let mut output = Output::new("small-model");
/// (output.layout, output.force) = (Some(Layout::Halfbyte), true);
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The folder to create, or the file if its name ends in `.gguf`.
    pub path: PathBuf,
    /// By default the format's usual one, or halfbyte's own where that cannot hold the model.
    pub layout: Option<Layout>,
    /// Whether to replace what is at `path`.
    pub force: bool,
    /// The size above which the weights are divided among several files.
    pub shard_bytes: u64,
    /// For [`quantize`](crate::quantize): the size within which it chooses a mix of formats.
    pub budget: Option<Budget>,
    /// For [`quantize`](crate::quantize): a text on which the output is compared with the original.
    pub evaluate: Option<PathBuf>,
    /// Whether to report what would be written, and leave it at that.
    pub dry_run: bool,
    /// For [`quantize`](crate::quantize) with calibration: whether finished work is kept beside
    /// `path` until the output is whole, and whether work that is found there is continued.
    pub resume: bool,
}

/// The most that an output may take.
///
/// ```
/// # use halfbyte_model::{Budget, Output};
/// let mut output = Output::new("small.gguf");
/// output.budget = Some(Budget::Bytes(940_000_000));
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Budget {
    /// The size of the file, or of all files in the folder.
    Bytes(u64),
    /// The bits of a weight, averaged over all tensors.
    Bits(f64),
}

impl Budget {
    pub(crate) fn flag(self) -> &'static str {
        match self {
            Self::Bytes(_) => "--size",
            Self::Bits(_) => "--bits",
        }
    }
}

impl Output {
    /// A new folder in the default layout, with shards of up to 5 GB.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            layout: None,
            force: false,
            shard_bytes: SHARD_BYTES,
            budget: None,
            evaluate: None,
            dry_run: false,
            resume: false,
        }
    }

    /// The layout that was named, or that the path implies.
    pub(crate) fn asked_layout(&self) -> Result<Option<Layout>> {
        let refuse = |why: &str| Err(Error::Input(format!("{} {why}", self.path.display())));
        let extension = self.path.extension().unwrap_or_default().to_ascii_lowercase();
        match (extension.to_str(), self.layout) {
            (Some("gguf"), None | Some(Layout::Gguf)) if self.shard_bytes != SHARD_BYTES => {
                refuse("is a single file, so drop --max-shard-size")
            }
            (Some("gguf"), None | Some(Layout::Gguf)) => Ok(Some(Layout::Gguf)),
            (_, Some(Layout::Gguf)) => refuse("does not end in .gguf; choose a name that does"),
            (Some("gguf" | "safetensors"), _) => {
                refuse("names a single file, but the output is a folder; choose another name")
            }
            (_, layout) => Ok(layout),
        }
    }

    /// The real path to write, once it is clear that nothing is lost by doing so.
    pub(crate) fn resolve(&self, source: &Source) -> Result<PathBuf> {
        let refuse = |why: &str| Err(Error::Input(format!("{} {why}", self.path.display())));
        let given = std::path::absolute(&self.path).writing(&self.path)?;
        let Ok(path) = given.canonicalize() else {
            let mut missing = given.ancestors().take_while(|path| !path.exists());
            // Once the missing folders were made, `..` could lead to something that exists.
            if missing.any(|path| path.ends_with("..")) {
                return refuse("goes through a folder that does not exist; choose another output");
            }
            if given.ancestors().any(Path::is_file) {
                return refuse("lies inside a file; choose another output");
            }
            return Ok(given);
        };
        let holds = |inner: &Path| inner.canonicalize().is_ok_and(|inner| inner.starts_with(&path));
        // The source's files may be links to somewhere else.
        let names = source.listing().into_iter().filter(|name| !name.ends_with(".gguf"));
        let parts = source.gguf().into_iter().flat_map(|file| file.parts.iter().cloned());
        let mut files = names.map(|name| source.folder().join(name)).chain(parts);
        if holds(source.folder()) || files.any(|file| file.is_file() && holds(&file)) {
            return refuse("holds the source model; choose another output");
        }
        if holds(Path::new(".")) {
            return refuse("holds the current folder; choose another output");
        }
        let is_empty = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if !is_empty && !self.force {
            return refuse("already exists; pass --force to replace it");
        }
        Ok(path)
    }
}
