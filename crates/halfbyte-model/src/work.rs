//! Files that hold what a long job has computed so far.

use crate::error::IoContext;
use crate::staging::{PREFIX, Staging};
use crate::{Error, Observer, Result};
use flate2::Crc;
use halfbyte::Cpu;
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const EXTENSION: &str = "work";
/// The entry that tells which job the others belong to.
const JOB: &str = "job";

/// Named entries, each a list of byte strings under a checksum.
pub(crate) enum Work {
    /// Its folder is made beside this path when first needed, and goes with the process.
    Temporary(PathBuf, OnceLock<Staging>),
    /// Its folder stays until the job is finished.
    Lasting(PathBuf),
}

impl Work {
    pub(crate) fn temporary(beside: &Path) -> Self {
        Self::Temporary(beside.into(), OnceLock::new())
    }

    /// For a job that has no output to work beside.
    pub(crate) fn in_temporary_folder() -> Self {
        Self::temporary(&std::env::temp_dir().join("halfbyte"))
    }

    /// Opens the work toward `output`. `job` must differ whenever the result could.
    pub(crate) fn resume(output: &Path, job: &[u8], observer: &dyn Observer) -> Result<Self> {
        let folder = lasting_folder(output);
        fs::create_dir_all(&folder).writing(&folder)?;
        let work = Self::Lasting(folder.clone());
        let shown = folder.display();
        let paths = fs::read_dir(&folder).reading(&folder)?.flatten().map(|entry| entry.path());
        let (entries, unfinished): (Vec<_>, Vec<_>) =
            paths.partition(|path| path.extension() == Some(EXTENSION.as_ref()));
        let known = work.get(JOB).ok().flatten();
        let has_work = entries.len() > 1;
        if has_work && known.as_ref().is_some_and(|known| *known != [job]) {
            return Err(work.for_another_job());
        }
        // A run that was killed has left its output here.
        for path in unfinished {
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
        if has_work
            && known.is_some()
            && entries.iter().all(|path| matches!(read(path), Ok(Some(_))))
        {
            observer.notice(&format!("continuing from {shown}"));
            return Ok(work);
        }
        let opening = if has_work {
            "starting again, as a file is damaged in"
        } else {
            "keeping finished work in"
        };
        observer.notice(&format!("{opening} {shown}"));
        entries.iter().try_for_each(|path| fs::remove_file(path).writing(path))?;
        work.put(JOB, &[job])?;
        Ok(work)
    }

    pub(crate) fn for_another_job(&self) -> Error {
        let (Self::Lasting(path) | Self::Temporary(path, _)) = self;
        Error::Input(format!(
            "{} holds work for another source, recipe or sample; repeat the command that began it, \
             or delete it",
            path.display()
        ))
    }

    pub(crate) fn is_lasting(&self) -> bool {
        matches!(self, Self::Lasting(_))
    }

    /// The entry appears whole or not at all.
    pub(crate) fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        let path = self.path(name)?;
        let unfinished = path.with_extension(std::process::id().to_string());
        let mut file = fs::File::create(&unfinished).writing(&path)?;
        let mut checksum = start_checksum(&path);
        for part in parts {
            for bytes in [&(part.len() as u64).to_le_bytes(), *part] {
                checksum.update(bytes);
                file.write_all(bytes).writing(&path)?;
            }
        }
        file.write_all(&checksum.sum().to_le_bytes()).writing(&path)?;
        if self.is_lasting() {
            file.sync_data().writing(&path)?;
        }
        fs::rename(unfinished, &path).writing(&path)
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<Vec<Vec<u8>>>> {
        read(&self.path(name)?)
    }

    /// An entry that later ones show to have been written.
    pub(crate) fn require(&self, name: &str) -> Result<Vec<Vec<u8>>> {
        let path = self.path(name)?;
        read(&path)?.ok_or_else(|| unusable(&path, "missing"))
    }

    pub(crate) fn has(&self, name: &str) -> Result<bool> {
        Ok(self.path(name)?.exists())
    }

    pub(crate) fn remove(&self, name: &str) {
        // What stays only takes room until the folder goes.
        let _ = self.path(name).map(fs::remove_file);
    }

    /// Rows of numbers, which are computed unless lasting work has them.
    pub(crate) fn recall<T: bytemuck::Pod>(
        &self,
        name: &str,
        compute: impl FnOnce() -> Result<Vec<Vec<T>>>,
    ) -> Result<Vec<Vec<T>>> {
        if !self.is_lasting() {
            return compute();
        }
        if let Some(parts) = self.get(name)? {
            return Ok(parts.iter().map(|part| bytemuck::pod_collect_to_vec(part)).collect());
        }
        let rows = compute()?;
        self.put(name, &Vec::from_iter(rows.iter().map(|row| bytemuck::cast_slice(row))))?;
        Ok(rows)
    }

    /// Threads like `cpu`'s, whose layers lie in nameless files among the work.
    pub(crate) fn paging(&self, cpu: &Cpu) -> Result<Cpu> {
        let folder = self.path(JOB)?.with_file_name("");
        let new_file = move || tempfile::tempfile_in(&folder);
        Ok(Cpu::new(cpu.threads(), cpu.kernels())?.with_weights_in_files(new_file))
    }

    pub(crate) fn finish(self) {
        if let Self::Lasting(folder) = self {
            let _ = fs::remove_dir_all(folder);
        }
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let file = format!("{name}.{EXTENSION}");
        match self {
            Self::Lasting(folder) => Ok(folder.join(file)),
            Self::Temporary(beside, staging) => {
                let made = staging.get().is_none().then(|| Staging::new(beside)).transpose()?;
                let staging = staging.get_or_init(|| made.expect("it was made above"));
                Ok(staging.path().with_file_name(file))
            }
        }
    }
}

/// Where lasting work toward `output` lies.
pub(crate) fn lasting_folder(output: &Path) -> PathBuf {
    let name = output.file_name().unwrap_or_default().to_string_lossy();
    output.with_file_name(format!("{PREFIX}{name}.resume"))
}

/// The name counts, so that no entry passes for another.
fn start_checksum(path: &Path) -> Crc {
    let mut checksum = Crc::new();
    checksum.update(path.file_name().unwrap_or_default().as_encoded_bytes());
    checksum
}

fn read(path: &Path) -> Result<Option<Vec<Vec<u8>>>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.reading(path)?,
    };
    let split = || {
        let ((mut rest, sum), mut checksum) = (bytes.split_last_chunk()?, start_checksum(path));
        checksum.update(rest);
        let mut parts = Vec::new();
        while let Some((len, after)) = rest.split_first_chunk() {
            let part;
            (part, rest) = after.split_at_checked(u64::from_le_bytes(*len) as usize)?;
            parts.push(part.to_vec());
        }
        (checksum.sum() == u32::from_le_bytes(*sum)).then_some(parts)
    };
    split().map(Some).ok_or_else(|| unusable(path, "damaged"))
}

fn unusable(path: &Path, state: &str) -> Error {
    Error::malformed(path, format!("this work file is {state}; delete its folder to start again"))
}
