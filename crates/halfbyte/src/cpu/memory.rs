//! Memory for weights, on huge pages where the system has them.
//!
//! Decoding reads every weight once per token, so with small pages it misses the TLB every 4 KiB.
//! Most matrices of a small model are less than one huge page, hence buffers share regions.
//!
//! Regions can also lie in files, so that a model need not fit in memory.
#![allow(unsafe_code)]

use super::CACHE_LINE;
use crate::{Cpu, Error, Result};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Only the pages that are written become resident.
const REGION_BYTES: usize = 64 << 20;

static IN_MEMORY: Mutex<Regions> = Mutex::new(Regions::new(None));

/// Makes an empty file that nothing else uses.
pub(super) type NewFile = Box<dyn Fn() -> io::Result<File> + Send>;

/// Hands out zeroed ranges of regions.
pub(crate) struct Regions {
    /// The region being filled. Its last buffer frees it.
    open: Weak<MmapRaw>,
    used: usize,
    new_file: Option<NewFile>,
    /// The file behind the open region.
    file: Option<File>,
}

impl Regions {
    pub(super) const fn new(new_file: Option<NewFile>) -> Self {
        Self { open: Weak::new(), used: 0, new_file, file: None }
    }

    /// A region, and where in it the range starts.
    fn take(&mut self, bytes: usize) -> io::Result<(Arc<MmapRaw>, usize)> {
        let (region, offset) = match self.open.upgrade() {
            Some(region) if bytes <= region.len().saturating_sub(self.used) => (region, self.used),
            _ => (Arc::new(self.map(bytes.max(REGION_BYTES))?), 0),
        };
        self.open = Arc::downgrade(&region);
        self.used = (offset + bytes).next_multiple_of(CACHE_LINE);
        // A full disk must fail here. In the mapping, it would kill the process.
        if let Some(file) = &mut self.file {
            file.seek(SeekFrom::Start(offset as u64))?;
            io::copy(&mut io::repeat(0).take(bytes as u64), file)?;
        }
        Ok((region, offset))
    }

    fn map(&mut self, bytes: usize) -> io::Result<MmapRaw> {
        let bytes = bytes.checked_next_multiple_of(2 << 20).unwrap_or(bytes);
        if let Some(new_file) = &self.new_file {
            let file = new_file()?;
            file.set_len(bytes as u64)?;
            let region = MmapRaw::map_raw(&file)?;
            self.file = Some(file);
            return Ok(region);
        }
        let region = MmapMut::map_anon(bytes)?;
        // Only a hint: small pages are slower, not wrong.
        #[cfg(target_os = "linux")]
        let _ = region.advise(memmap2::Advice::HugePage);
        Ok(region.into())
    }
}

impl std::fmt::Debug for Regions {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Regions").field("file", &self.file).finish_non_exhaustive()
    }
}

/// A slice on a cache line. It starts zeroed, unless it is borrowed.
#[derive(Debug)]
pub(crate) struct Buffer<T> {
    /// What keeps the memory alive. A borrowed buffer has none, and cannot be written.
    region: Option<Arc<MmapRaw>>,
    address: usize,
    len: usize,
    values: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn zeroed(cpu: &Cpu, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        let bytes = len.saturating_mul(size_of::<T>());
        let regions = cpu.in_files.as_ref().unwrap_or(&IN_MEMORY);
        let taken = regions.lock().unwrap_or_else(PoisonError::into_inner).take(bytes);
        let (region, offset) = taken.map_err(|error| {
            let place = if cpu.in_files.is_some() { " in a work file" } else { "" };
            Error::Resource(format!("cannot allocate {bytes} bytes for weights{place}: {error}"))
        })?;
        let address =
            region.as_mut_ptr().wrapping_add(offset.min(region.len())).expose_provenance();
        Ok(Self { region: Some(region), address, len, values: PhantomData })
    }

    /// `bytes` must be aligned for `T`, unless there are none.
    pub(crate) fn borrowing(bytes: &'static [u8]) -> Self {
        let values: &[T] = if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) };
        let address = values.as_ptr().expose_provenance();
        Self { region: None, address, len: values.len(), values: PhantomData }
    }

    fn start(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` gave this aligned range of a live, zero-filled mapping to this buffer
        // alone, or `borrowing` had it for good. Any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        assert!(self.region.is_some(), "a borrowed buffer is read-only");
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_memory() -> Cpu {
        Cpu::from_env(Some(1)).unwrap()
    }

    #[test]
    fn buffers_are_zeroed_aligned_and_disjoint() {
        for cpu in [in_memory(), in_memory().with_weights_in_files(tempfile::tempfile)] {
            let lens = [1, 0, 63, 4097, REGION_BYTES / 4 + 1, 5];
            let mut buffers = lens.map(|len| Buffer::<u32>::zeroed(&cpu, len).unwrap());
            drop(cpu);
            for (mark, buffer) in (1..).zip(&mut buffers) {
                assert!(buffer.iter().all(|&value| value == 0));
                assert_eq!(buffer.as_ptr().addr() % CACHE_LINE, 0);
                buffer.fill(mark);
            }
            assert!((1..).zip(&buffers).all(|(mark, buffer)| buffer.iter().all(|&v| v == mark)));
        }
    }

    #[test]
    fn an_absurd_size_is_an_error() {
        let buffer = Buffer::<u32>::zeroed(&in_memory(), usize::MAX / 2);
        assert!(matches!(buffer, Err(Error::Resource(_))));
    }

    #[test]
    fn a_file_that_cannot_be_made_is_an_error() {
        let cpu = in_memory().with_weights_in_files(|| Err(io::ErrorKind::StorageFull.into()));
        let error = Buffer::<u32>::zeroed(&cpu, 1).unwrap_err();
        assert!(error.to_string().contains("work file"), "{error}");
    }
}
