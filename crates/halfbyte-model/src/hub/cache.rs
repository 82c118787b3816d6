//! One model's folder in the hub cache.
//!
//! `refs/REVISION` holds a commit, `snapshots/COMMIT/NAME` links to `blobs/ETAG`, and
//! `.no_exist/COMMIT/NAME` records that the commit has no such file.

use super::{home, is_commit, path_variable};
use crate::error::IoContext;
use crate::staging::Staging;
use crate::{Error, Result};
use std::fs;
use std::path::{Path, PathBuf};

pub(super) struct Cache(PathBuf);

impl Cache {
    pub(super) fn new(id: &str) -> Result<Self> {
        let root = path_variable("HF_HUB_CACHE")
            .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home()?.join("hub")))
            .ok_or_else(|| Error::Input("there is no home folder; set HF_HOME".into()))?;
        Ok(Self(root.join(format!("models--{}", id.replace('/', "--")))))
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.0.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.0.join("refs").join(revision);
        create(&path, |staged| fs::write(staged, commit).writing(&path))
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(name)
    }

    pub(super) fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    pub(super) fn mark_absent(&self, commit: &str, name: &str) {
        // The mark only saves a request next time.
        let path = self.absence(commit, name);
        let _ = create(&path, |staged| fs::write(staged, "").writing(&path));
    }

    /// Adds a file to a snapshot, calling `download` unless another commit has the same content.
    pub(super) fn store(
        &self,
        commit: &str,
        name: &str,
        etag: Option<&str>,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        let Some(etag) = etag else { return create(&path, download) };
        let blob = self.0.join("blobs").join(etag);
        if !blob.exists() {
            create(&blob, download)?;
        }
        let relative = Path::new(&"../".repeat(name.split('/').count() + 1)).join("blobs");
        create(&path, |staged| {
            // Where links are not allowed, the snapshot holds the file itself.
            symlink(&relative.join(etag), staged)
                .or_else(|_| fs::rename(&blob, staged))
                .writing(&path)
        })
    }
}

fn create(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let staging = Staging::new(path)?;
    make(&staging.path())?;
    staging.commit()
}

#[cfg(unix)]
fn symlink(original: &Path, link: &Path) -> std::io::Result<()> {
    std::os::unix::fs::symlink(original, link)
}

#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
