//! Output that appears whole or not at all.

use crate::Result;
use crate::error::IoContext;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How the name of every staging folder starts.
pub(crate) const PREFIX: &str = ".halfbyte-";

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes every unfinished download and output, for a process that was told to stop.
///
/// The caller must then exit: any thread that is writing blocks for good.
#[doc(hidden)]
pub fn discard_unfinished() {
    let paths = unfinished();
    for path in paths.iter() {
        // A writer may add a file while its folder is being emptied.
        let _ = (0..10).find(|_| fs::remove_dir_all(path).is_ok());
    }
    std::mem::forget(paths);
}

/// Writes a file that appears whole or not at all, replacing any file that is there.
#[doc(hidden)]
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    if path.is_dir() {
        return Err(std::io::Error::from(std::io::ErrorKind::IsADirectory)).writing(path);
    }
    let staging = Staging::new(path)?;
    fs::write(staging.path(), bytes).writing(path)?;
    staging.commit()
}

/// A hidden folder on the same file system as a target. It is deleted when dropped.
#[derive(Debug)]
pub(crate) struct Staging {
    folder: PathBuf,
    target: PathBuf,
}

impl Staging {
    pub(crate) fn new(target: &Path) -> Result<Self> {
        let target = std::path::absolute(target).writing(target)?;
        let parent = target.ancestors().skip(1).find(|path| path.exists()).unwrap_or(&target);
        Self::inside(parent, &target)
    }

    /// Stages in `parent`, which must be on the target's file system.
    pub(crate) fn inside(parent: &Path, target: &Path) -> Result<Self> {
        let folder = parent.join(format!("{PREFIX}{:08x}.partial", fastrand::u32(..)));
        let mut paths = unfinished();
        fs::create_dir(&folder).writing(target)?;
        paths.push(folder.clone());
        Ok(Self { folder, target: target.into() })
    }

    /// Where to create the file or folder that will become the target.
    pub(crate) fn path(&self) -> PathBuf {
        // The extension tells a reader what a finished file is.
        self.folder.join("new").with_extension(self.target.extension().unwrap_or_default())
    }

    /// Moves the output into place. Whatever stood there is kept unless that succeeds.
    pub(crate) fn commit(self) -> Result<()> {
        let new = self.path();
        let old = self.folder.join("old");
        let target = &self.target;
        let _no_discarding = unfinished();
        fs::create_dir_all(target.parent().unwrap_or(target)).writing(target)?;
        // A rename replaces a file with a file in one step, but nothing else.
        let displaces = target.is_dir() || new.is_dir() && target.symlink_metadata().is_ok();
        if displaces {
            fs::rename(target, &old).writing(target)?;
        }
        let moved = fs::rename(new, target).writing(target);
        if moved.is_err() && displaces {
            fs::rename(old, target).writing(target)?;
        }
        moved
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let mut paths = unfinished();
        let _ = fs::remove_dir_all(&self.folder);
        paths.retain(|path| *path != self.folder);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_commit_changes_the_target() {
        let parent = tempfile::tempdir().unwrap();
        let target = parent.path().join("a/out");
        let stage = |name: &str| {
            let staging = Staging::new(&target).unwrap();
            fs::create_dir(staging.path()).unwrap();
            fs::write(staging.path().join(name), "").unwrap();
            staging
        };
        let names = |folder: &Path| -> Vec<_> {
            fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect()
        };
        drop(stage("dropped"));
        assert!(names(parent.path()).is_empty());
        stage("first").commit().unwrap();
        drop(stage("dropped"));
        assert!(Staging::new(&target).unwrap().commit().is_err());
        assert_eq!(names(&target), ["first"]);
        stage("second").commit().unwrap();
        assert_eq!(names(&target), ["second"]);
        assert_eq!(names(&parent.path().join("a")), ["out"]);
    }
}
