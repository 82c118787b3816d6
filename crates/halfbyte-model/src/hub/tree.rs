//! A commit's list of files, as the hub sends it and as `huggingface_hub` keeps it.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const FORMAT_VERSION: u32 = 1;

/// The contents of `trees/COMMIT.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct Tree {
    format_version: u32,
    pub(super) files: BTreeMap<String, TreeFile>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TreeFile {
    pub(super) size: u64,
    blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<String>,
}

/// A file or a folder on a page of the hub's listing.
#[derive(Deserialize)]
pub(super) struct ListedEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<LargeFile>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
    size: u64,
}

impl Tree {
    pub(super) fn new(entries: Vec<ListedEntry>) -> Self {
        let files = entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| {
            let (lfs_sha256, lfs_size) = entry.lfs.map(|large| (large.oid, large.size)).unzip();
            let ListedEntry { path, size, oid: blob_id, xet_hash, .. } = entry;
            (path, TreeFile { size, blob_id, lfs_sha256, lfs_size, xet_hash })
        });
        Self { format_version: FORMAT_VERSION, files: files.collect() }
    }

    pub(super) fn from_json(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes)
            .ok()
            .filter(|tree: &Self| tree.format_version == FORMAT_VERSION)
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("the keys are strings")
    }
}
