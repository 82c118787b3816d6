//! Small buffers that start on a cache line, so that no vector load straddles two.

use super::CACHE_LINE;
use bytemuck::Pod;
use std::ops::{Deref, DerefMut};

/// It skips the start of a plain allocation, which is several times faster than an aligned one.
#[derive(Debug)]
pub(crate) struct Aligned<T> {
    values: Vec<T>,
    start: usize,
}

impl<T: Pod> Aligned<T> {
    pub(crate) fn zeroed(len: usize) -> Self {
        const { assert!(size_of::<T>() == align_of::<T>()) };
        let mut values = Vec::<T>::with_capacity(len + CACHE_LINE / size_of::<T>() - 1);
        let start = values.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        values.resize(start + len, T::zeroed());
        Self { values, start }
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
