//! One model's folder in the hub cache.
//!
//! `refs/REVISION` holds a commit, `snapshots/COMMIT/NAME` links to `blobs/ETAG`,
//! `.no_exist/COMMIT/NAME` records that the commit has no such file, and `trees/COMMIT.json` lists
//! those that it has. A download grows in `blobs/ETAG.incomplete`, under a lock.

use super::client::RemoteFile;
use super::lock::lock;
use super::tree::Tree;
use super::{environment, is_commit};
use crate::error::IoContext;
use crate::listing::Listing;
use crate::staging::Staging;
use crate::{Error, Observer, Result};
use std::fs;
use std::path::{Path, PathBuf};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(id: &str) -> Result<Self> {
        let root = environment::cache()
            .ok_or_else(|| Error::Input("there is no home folder; set HF_HOME".into()))?;
        let name = format!("models--{}", id.replace('/', "--"));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.write(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn tree(&self, commit: &str) -> Option<Tree> {
        Tree::from_json(&fs::read(self.tree_path(commit)).ok()?)
    }

    pub(super) fn set_tree(&self, commit: &str, tree: &Tree) {
        // A read-only cache only costs the same request next time.
        let _ = self.write(&self.tree_path(commit), &tree.to_json());
    }

    pub(super) fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absences(commit).join(name).is_file()
    }

    pub(super) fn mark_absent(&self, commit: &str, name: &str) {
        // As for the tree.
        let _ = self.write(&self.absences(commit).join(name), b"");
    }

    /// The files that any client has asked a commit for, whether it had them or not.
    pub(super) fn requested(&self, commit: &str) -> impl Iterator<Item = String> {
        let folders = [self.snapshot(commit), self.absences(commit)];
        folders
            .into_iter()
            .flat_map(|folder| Listing::of_folder(&folder, |_| None).files.into_keys())
    }

    pub(super) fn has_content(&self, remote: &RemoteFile) -> bool {
        remote.etag.as_ref().is_some_and(|etag| self.blob(etag).is_file())
    }

    /// Adds a file to a snapshot, calling `download` unless another commit has the same content.
    pub(super) fn store(
        &self,
        commit: &str,
        remote: &RemoteFile,
        observer: &dyn Observer,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let path = self.snapshot(commit).join(&remote.name);
        // Python believes a mark even if the file is there.
        let _ = fs::remove_file(self.absences(commit).join(&remote.name));
        let Some(etag) = &remote.etag else { return self.create(&path, download) };
        let announce = || {
            observer.notice(&format!("waiting for another program's download of {}", remote.name))
        };
        let lock = lock(&self.locks.join(format!("{etag}.lock")), announce);
        if path.is_file() {
            return Ok(());
        }
        let blob = self.blob(etag);
        let is_new = !blob.is_file();
        if is_new && lock.is_ok() {
            let partial = blob.with_extension("incomplete");
            self.prepare()?;
            download(&partial)?;
            fs::rename(partial, &blob).writing(&blob)?;
        } else if is_new {
            // On a file system without locks, a partial file cannot be shared.
            self.create(&blob, download)?;
        }
        let up = "../".repeat(remote.name.split('/').count() + 1);
        self.create(&path, |staged| {
            // Where links are not allowed, the snapshot holds the file itself.
            let place = |_| match is_new {
                true => fs::rename(&blob, staged),
                false => fs::copy(&blob, staged).map(drop),
            };
            symlink(&Path::new(&up).join("blobs").join(etag), staged).or_else(place).writing(&path)
        })
    }

    fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    fn absences(&self, commit: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit)
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    /// Python takes a model's folder without `snapshots` for corrupt.
    fn prepare(&self) -> Result<()> {
        let folders = ["snapshots", "blobs"].map(|name| self.folder.join(name));
        folders.iter().try_for_each(|folder| fs::create_dir_all(folder).writing(folder))
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.create(path, |staged| fs::write(staged, bytes).writing(path))
    }

    /// The file is staged outside `refs` and `snapshots`, where Python reads every entry.
    fn create(&self, path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.prepare()?;
        let staging = Staging::inside(&self.folder, path)?;
        make(&staging.path())?;
        staging.commit()
    }
}

fn symlink(original: &Path, link: &Path) -> std::io::Result<()> {
    #[cfg(unix)]
    if !environment::is_on("HF_HUB_DISABLE_SYMLINKS") {
        return std::os::unix::fs::symlink(original, link);
    }
    let _ = (original, link);
    Err(std::io::ErrorKind::Unsupported.into())
}
