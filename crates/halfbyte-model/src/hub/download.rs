//! Downloads a file, through any number of breaks, and verifies it.

use super::client::{Client, RemoteFile};
use super::headers::range_start;
use super::http::{Http, header};
use super::retry::{Attempt, Backoff, Failure};
use crate::error::IoContext;
use crate::observer::Task;
use crate::{Error, Observer, Result};
use ring::digest::{Context, SHA256};
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;

const BUFFER_BYTES: usize = 1 << 18;

/// Fills `path`. What an earlier run left there is continued if a checksum will vouch for it, and
/// only such a beginning is left behind after a failure.
pub(super) fn download(
    client: &Client,
    remote: &RemoteFile,
    path: &Path,
    observer: &dyn Observer,
) -> Result<()> {
    let mut transfer = Transfer::open(remote, path, observer)?;
    let label = client.label(&remote.name);
    let outcome = loop {
        let is_continued = transfer.done > 0;
        match transfer.complete(&client.http, observer) {
            Err(failure) => break Err(failure.into_error(&label)),
            Ok(()) if transfer.is_intact() => return transfer.file.sync_all().writing(path),
            Ok(()) => transfer.restart()?,
        }
        if !is_continued {
            let fault = if remote.sha256.is_some() { "checksum" } else { "size" };
            break Err(Error::Unavailable(format!("{label} has a wrong {fault}; try again")));
        }
    };
    let is_full_disk = matches!(outcome, Err(Error::Write { .. }));
    if transfer.done == 0 || remote.sha256.is_none() || is_full_disk {
        drop(transfer);
        let _ = fs::remove_file(path);
    }
    outcome
}

struct Transfer<'a> {
    remote: &'a RemoteFile,
    path: &'a Path,
    file: File,
    /// The bytes in the file, and their digest.
    done: u64,
    digest: Context,
    task: Task<'a>,
}

impl<'a> Transfer<'a> {
    fn open(remote: &'a RemoteFile, path: &'a Path, observer: &'a dyn Observer) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(remote.sha256.is_none());
        let file = options.open(path).writing(path)?;
        let name = format!("downloading {}", remote.name);
        let task = Task::start(observer, name, remote.size.unwrap_or(0));
        let mut transfer =
            Self { remote, path, file, done: 0, digest: Context::new(&SHA256), task };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let len @ 1.. = transfer.file.read(&mut buffer).reading(path)? {
            transfer.count(&buffer[..len]);
        }
        Ok(transfer)
    }

    fn complete(&mut self, http: &Http, observer: &dyn Observer) -> Attempt<()> {
        let mut backoff = Backoff::new(observer);
        let mut furthest = self.done;
        while let Err(failure) = self.receive(http) {
            if self.done > furthest {
                furthest = self.done;
                backoff.reset();
            }
            backoff.pause(failure)?;
        }
        Ok(())
    }

    /// Asks once for the rest.
    fn receive(&mut self, http: &Http) -> Attempt<()> {
        let size = self.remote.size;
        if size.is_some_and(|size| self.done >= size) {
            return Ok(());
        }
        let response = http.get(&self.remote.url, self.done)?;
        let start = match response.status().as_u16() {
            206 => header(&response, "content-range").map_or(Some(self.done), range_start),
            416 => None,
            _ => Some(0),
        };
        // A server may send bytes that are here already, but must leave no gap.
        let Some(repeated) = start.and_then(|start| self.done.checked_sub(start)) else {
            self.restart().map_err(Failure::Local)?;
            return Err(Failure::transient("the download cannot be resumed; try again".into()));
        };
        let mut body = http.check(response)?.into_body().into_reader();
        let broken = |error: std::io::Error| http.failure(error.into());
        std::io::copy(&mut (&mut body).take(repeated), &mut std::io::sink()).map_err(broken)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while let len @ 1.. = body.read(&mut buffer).map_err(broken)? {
            self.file.write_all(&buffer[..len]).writing(self.path).map_err(Failure::Local)?;
            self.count(&buffer[..len]);
            if size.is_some_and(|size| self.done > size) {
                break;
            }
        }
        match size.filter(|&size| self.done < size) {
            Some(size) => {
                Err(Failure::transient(format!("{} of {size} bytes arrived; try again", self.done)))
            }
            None => Ok(()),
        }
    }

    fn count(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
        self.done += bytes.len() as u64;
        self.task.set(self.done);
    }

    fn restart(&mut self) -> Result<()> {
        self.done = 0;
        self.digest = Context::new(&SHA256);
        self.file.set_len(0).and_then(|()| self.file.rewind()).writing(self.path)
    }

    fn is_intact(&self) -> bool {
        let digest = self.digest.clone().finish();
        let sha256: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        self.remote.size.is_none_or(|size| size == self.done)
            && self.remote.sha256.as_ref().is_none_or(|sum| sum.eq_ignore_ascii_case(&sha256))
    }
}
