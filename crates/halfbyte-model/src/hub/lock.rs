//! The lock that `huggingface_hub` holds while it downloads a blob.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

/// Locks `path` until the file is dropped. `before_waiting` is called if another process has it.
pub(super) fn lock(path: &Path, before_waiting: impl Fn()) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    loop {
        let file = File::options().append(true).create(true).open(path)?;
        share_with_group(&file);
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => {
                before_waiting();
                file.lock()?;
            }
        }
        // Some versions of Python's filelock delete the file as they release it.
        if !is_deleted(&file)? {
            return Ok(file);
        }
    }
}

/// Others who use the cache must be able to open the file. Only its owner can see to that.
#[cfg(unix)]
fn share_with_group(file: &File) {
    use std::os::unix::fs::PermissionsExt;
    let _ = file.set_permissions(fs::Permissions::from_mode(0o664));
}

#[cfg(unix)]
fn is_deleted(file: &File) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    Ok(file.metadata()?.nlink() == 0)
}

#[cfg(not(unix))]
fn share_with_group(_: &File) {}

#[cfg(not(unix))]
fn is_deleted(_: &File) -> io::Result<bool> {
    Ok(false)
}
