//! Borrows tensors from DLPack capsules, without copies.
//!
//! As with torch's own operations, Python code must not write a tensor from another thread during a
//! call. Outputs are fresh tensors that nothing else can reach yet.
#![allow(unsafe_code)]

use crate::to_python;
use bytemuck::Pod;
use half::{bf16, f16};
use halfbyte::format::{Floats, FloatsMut};
use halfbyte::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

/// DLPack's `DLTensor`, with which an unconsumed `dltensor` capsule starts.
#[repr(C)]
struct Header {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

const CPU: i32 = 1;

/// A type that a tensor may hold, by DLPack's code for its kind.
pub(crate) trait Element: Pod {
    const KIND: u8;
}

macro_rules! elements {
    ($($type:ty = $kind:literal),+) => {$(impl Element for $type { const KIND: u8 = $kind; })+};
}
// Torch's int64 serves as `u64`: a count is the same in both.
elements!(i16 = 0, u64 = 0, u8 = 1, f16 = 2, f32 = 2, bf16 = 4);

/// A CPU tensor, which the borrowed capsule keeps alive.
pub(crate) struct Tensor<'a> {
    start: *mut u8,
    kind: u8,
    element_bytes: usize,
    /// Elements from the first to the last, with any gaps.
    extent: usize,
    pub(crate) sizes: Vec<usize>,
    pub(crate) strides: Vec<usize>,
    capsule: PhantomData<&'a PyCapsule>,
}

impl<'a> Tensor<'a> {
    pub(crate) fn new(capsule: &'a Bound<PyCapsule>) -> Result<Self> {
        let refuse = |why: &str| Error::Shape(format!("a tensor {why}"));
        let header =
            capsule.pointer_checked(Some(c"dltensor")).map_err(|_| refuse("is not DLPack"))?;
        // SAFETY: a capsule of this name points to a `DLTensor` for as long as it lives.
        let header = unsafe { header.cast::<Header>().as_ref() };
        let numbers = |list: *const i64| -> Option<Vec<usize>> {
            let list = match header.ndim {
                ..=0 => &[],
                // SAFETY: a list that is not null has `ndim` entries.
                ndim => unsafe {
                    slice::from_raw_parts(NonNull::new(list.cast_mut())?.as_ptr(), ndim as usize)
                },
            };
            list.iter().map(|&number| number.try_into().ok()).collect()
        };
        let (Some(sizes), Some(strides)) = (numbers(header.shape), numbers(header.strides)) else {
            return Err(refuse("has missing or negative strides"));
        };
        let last = sizes.iter().zip(&strides).map(|(size, stride)| size.saturating_sub(1) * stride);
        let extent = if sizes.contains(&0) { 0 } else { last.sum::<usize>() + 1 };
        if header.device_type != CPU || header.lanes != 1 || extent > 0 && header.data.is_null() {
            return Err(refuse("is not plain data on the CPU"));
        }
        let (start, element_bytes) =
            (header.data.wrapping_add(header.byte_offset as usize), usize::from(header.bits / 8));
        Ok(Self {
            start,
            kind: header.kind,
            element_bytes,
            extent,
            sizes,
            strides,
            capsule: PhantomData,
        })
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.extent * self.element_bytes
    }

    fn holds<T: Element>(&self) -> bool {
        (self.kind, self.element_bytes) == (T::KIND, size_of::<T>())
    }

    fn pointer<T: Element>(&self) -> Result<*mut T> {
        let pointer =
            if self.extent == 0 { std::ptr::dangling_mut() } else { self.start.cast::<T>() };
        if self.holds::<T>() && pointer.is_aligned() {
            return Ok(pointer);
        }
        Err(Error::Shape(format!("a tensor is not aligned {}", std::any::type_name::<T>())))
    }

    /// # Safety
    /// Nothing may write the tensor's [`addresses`](Self::addresses) while the slice lives.
    unsafe fn slice<T: Element>(&self) -> Result<&'a [T]> {
        // SAFETY: the capsule owns these elements, and the caller rules out writers.
        Ok(unsafe { slice::from_raw_parts(self.pointer()?, self.extent) })
    }

    /// # Safety
    /// Nothing else may use the tensor's [`addresses`](Self::addresses) while the slice lives.
    pub(crate) unsafe fn slice_mut<T: Element>(&self) -> Result<&'a mut [T]> {
        // SAFETY: the capsule owns these elements, and the caller rules out other users.
        Ok(unsafe { slice::from_raw_parts_mut(self.pointer()?, self.extent) })
    }

    /// # Safety
    /// As for [`slice`](Self::slice).
    pub(crate) unsafe fn floats(&self) -> Result<Floats<'a>> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match () {
                () if self.holds::<f16>() => self.slice().map(Floats::F16),
                () if self.holds::<bf16>() => self.slice().map(Floats::Bf16),
                () => self.slice().map(Floats::F32),
            }
        }
    }

    /// # Safety
    /// As for [`slice_mut`](Self::slice_mut).
    pub(crate) unsafe fn floats_mut(&self) -> Result<FloatsMut<'a>> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match () {
                () if self.holds::<f16>() => self.slice_mut().map(FloatsMut::F16),
                () if self.holds::<bf16>() => self.slice_mut().map(FloatsMut::Bf16),
                () => self.slice_mut().map(FloatsMut::F32),
            }
        }
    }
}

pub(crate) type Capsule<'py> = Bound<'py, PyCapsule>;

/// A contiguous tensor to read.
pub(crate) fn input<'a, T: Element>(capsule: &'a Capsule) -> PyResult<&'a [T]> {
    // SAFETY: no call writes its inputs, and see the module's rule.
    Tensor::new(capsule).and_then(|tensor| unsafe { tensor.slice() }).map_err(to_python)
}

pub(crate) fn input_floats<'a>(capsule: &'a Capsule) -> PyResult<Floats<'a>> {
    // SAFETY: as in `input`.
    Tensor::new(capsule).and_then(|tensor| unsafe { tensor.floats() }).map_err(to_python)
}

/// A contiguous tensor to fill.
#[allow(clippy::mut_from_ref, reason = "the capsule only keeps the memory alive")]
pub(crate) fn output<'a, T: Element>(capsule: &'a Capsule) -> PyResult<&'a mut [T]> {
    // SAFETY: by the module's rule nothing else uses an output, and each is borrowed once.
    Tensor::new(capsule).and_then(|tensor| unsafe { tensor.slice_mut() }).map_err(to_python)
}

/// Whether each of `written` is clear of the others, and of all that is `read`.
pub(crate) fn are_separate<'a>(
    written: impl Iterator<Item = &'a Tensor<'a>>,
    read: impl Iterator<Item = &'a Tensor<'a>>,
) -> bool {
    let written = written.map(|tensor| (tensor.addresses(), true));
    let mut ranges: Vec<_> =
        written.chain(read.map(|tensor| (tensor.addresses(), false))).collect();
    ranges.sort_by_key(|(range, _)| range.start);
    let (mut used_until, mut written_until) = (0, 0);
    ranges.into_iter().filter(|(range, _)| !range.is_empty()).all(|(range, writes)| {
        let is_clear = range.start >= if writes { used_until } else { written_until };
        used_until = used_until.max(range.end);
        written_until = if writes { range.end } else { written_until };
        is_clear
    })
}
