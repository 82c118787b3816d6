//! Memory for weights, on huge pages where the system has them.
//!
//! Decoding reads every weight once per token, so with small pages it misses the TLB every 4 KiB.
//! Most matrices of a small model are less than one huge page, hence buffers share regions.
#![allow(unsafe_code)]

use super::CACHE_LINE;
use crate::{Error, Result};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Only the pages that are written become resident.
const REGION_BYTES: usize = 64 << 20;

/// The region being filled and the bytes of it handed out. Its last buffer frees it.
static OPEN_REGION: Mutex<(Weak<MmapRaw>, usize)> = Mutex::new((Weak::new(), 0));

/// A slice that starts zeroed and on a cache line.
#[derive(Debug)]
pub(crate) struct Buffer<T> {
    region: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    values: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        let bytes = len.saturating_mul(size_of::<T>());
        let mut open = OPEN_REGION.lock().unwrap_or_else(PoisonError::into_inner);
        let (region, offset) = match open.0.upgrade() {
            Some(region) if bytes <= region.len().saturating_sub(open.1) => (region, open.1),
            _ => (Arc::new(map_region(bytes.max(REGION_BYTES))?), 0),
        };
        *open = (Arc::downgrade(&region), (offset + bytes).next_multiple_of(CACHE_LINE));
        Ok(Self { offset: offset.min(region.len()), region, len, values: PhantomData })
    }

    fn start(&self) -> *mut T {
        self.region.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

fn map_region(bytes: usize) -> Result<MmapRaw> {
    let region = MmapMut::map_anon(bytes.checked_next_multiple_of(2 << 20).unwrap_or(bytes));
    let region = region.map_err(|error| {
        Error::Resource(format!("cannot allocate {bytes} bytes for weights: {error}"))
    })?;
    // Only a hint: small pages are slower, not wrong.
    #[cfg(target_os = "linux")]
    let _ = region.advise(memmap2::Advice::HugePage);
    Ok(region.into())
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` gave this aligned range of a live, zero-filled mapping to this buffer
        // alone, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_zeroed_aligned_and_disjoint() {
        let lens = [1, 0, 63, 4097, REGION_BYTES / 4 + 1, 5];
        let mut buffers = lens.map(|len| Buffer::<u32>::zeroed(len).unwrap());
        for (mark, buffer) in (1..).zip(&mut buffers) {
            assert!(buffer.iter().all(|&value| value == 0));
            assert_eq!(buffer.as_ptr().addr() % CACHE_LINE, 0);
            buffer.fill(mark);
        }
        assert!((1..).zip(&buffers).all(|(mark, buffer)| buffer.iter().all(|&v| v == mark)));
    }

    #[test]
    fn an_absurd_size_is_an_error() {
        assert!(matches!(Buffer::<u32>::zeroed(usize::MAX / 2), Err(Error::Resource(_))));
    }
}
