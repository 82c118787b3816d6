//! Buffers that start on a cache line, so that no vector load straddles two.

use super::CACHE_LINE;
use bytemuck::Pod;
use std::ops::{Deref, DerefMut};

/// It skips the start of a plain allocation, which is several times faster than an aligned one.
#[derive(Debug, Default)]
pub(crate) struct Aligned<T> {
    values: Vec<T>,
    start: usize,
}

impl<T: Pod> Aligned<T> {
    const SLACK: usize = CACHE_LINE / size_of::<T>() - 1;

    pub(crate) fn zeroed(len: usize) -> Self {
        Self::within(Vec::with_capacity(len + Self::SLACK), len)
    }

    pub(crate) fn try_zeroed(len: usize) -> Option<Self> {
        let mut values = Vec::new();
        values.try_reserve_exact(len.saturating_add(Self::SLACK)).ok()?;
        Some(Self::within(values, len))
    }

    fn within(mut values: Vec<T>, len: usize) -> Self {
        const { assert!(size_of::<T>() == align_of::<T>()) };
        let start = values.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        values.resize(start + len, T::zeroed());
        Self { values, start }
    }

    /// Changes the length. New values are zero and the others arbitrary. No memory is given back.
    pub(crate) fn resize(&mut self, len: usize) {
        if self.start + len > self.values.capacity() {
            self.values = Vec::new();
            *self = Self::zeroed(len);
        }
        self.values.resize(self.start + len, T::zeroed());
    }
}

impl<T: Pod> Clone for Aligned<T> {
    fn clone(&self) -> Self {
        let mut copy = Self::zeroed(self.len());
        copy.copy_from_slice(self);
        copy
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.values[self.start..]
    }
}

impl<T> DerefMut for Aligned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.values[self.start..]
    }
}
