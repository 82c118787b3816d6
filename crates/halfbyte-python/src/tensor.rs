//! Borrows tensors from DLPack capsules, without copies.
//!
//! Type, alignment, contiguity and overlap are checked here. One rule is left to Python code, as with
//! torch's own operations: no other thread may write a call's tensors, or read those that it writes.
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
        let element_bytes = usize::from(header.bits / 8);
        let extent = extent(&sizes, &strides)
            .filter(|extent| isize::try_from(extent.saturating_mul(element_bytes)).is_ok())
            .ok_or_else(|| refuse("is larger than memory"))?;
        if header.device_type != CPU || header.lanes != 1 || extent > 0 && header.data.is_null() {
            return Err(refuse("is not plain data on the CPU"));
        }
        let start = header.data.wrapping_add(header.byte_offset as usize);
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

    /// Refuses a tensor whose elements do not follow each other in row-major order.
    pub(crate) fn contiguous(self) -> Result<Self> {
        let mut next_stride = 1;
        let mut axes = self.sizes.iter().zip(&self.strides).rev().filter(|&(&size, _)| size != 1);
        let is_packed = |(&size, &stride): (&usize, &usize)| {
            std::mem::replace(&mut next_stride, size.saturating_mul(stride)) == stride
        };
        if self.extent == 0 || axes.all(is_packed) {
            return Ok(self);
        }
        let Self { sizes, strides, .. } = self;
        Err(Error::Shape(format!(
            "a tensor of shape {sizes:?} has the strides {strides:?}; make it contiguous"
        )))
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

/// The elements from the first to the last, unless their count overflows.
fn extent(sizes: &[usize], strides: &[usize]) -> Option<usize> {
    if sizes.contains(&0) {
        return Some(0);
    }
    let mut axes = sizes.iter().zip(strides);
    axes.try_fold(1, |extent, (size, &stride)| (size - 1).checked_mul(stride)?.checked_add(extent))
}

/// The contiguous tensors of one call. An output shares memory with none of the others.
#[derive(Default)]
pub(crate) struct Borrows {
    read: Vec<Range<usize>>,
    written: Vec<Range<usize>>,
}

impl Borrows {
    pub(crate) fn input<'a, T: Element>(&mut self, capsule: &'a Capsule) -> PyResult<&'a [T]> {
        // SAFETY: no output of this call overlaps the tensor, and see the module's rule.
        self.claim(capsule, false).and_then(|tensor| unsafe { tensor.slice() }).map_err(to_python)
    }

    pub(crate) fn input_floats<'a>(&mut self, capsule: &'a Capsule) -> PyResult<Floats<'a>> {
        // SAFETY: as in `input`.
        self.claim(capsule, false).and_then(|tensor| unsafe { tensor.floats() }).map_err(to_python)
    }

    #[allow(clippy::mut_from_ref, reason = "the capsule only keeps the memory alive")]
    pub(crate) fn output<'a, T: Element>(&mut self, capsule: &'a Capsule) -> PyResult<&'a mut [T]> {
        let tensor = self.claim(capsule, true);
        // SAFETY: no other tensor of this call overlaps this one, and see the module's rule.
        tensor.and_then(|tensor| unsafe { tensor.slice_mut() }).map_err(to_python)
    }

    fn claim<'a>(&mut self, capsule: &'a Capsule, writes: bool) -> Result<Tensor<'a>> {
        let tensor = Tensor::new(capsule)?.contiguous()?;
        let range = tensor.addresses();
        let overlaps =
            |other: &Range<usize>| range.start.max(other.start) < range.end.min(other.end);
        if self.written.iter().any(overlaps) || writes && self.read.iter().any(overlaps) {
            return Err(Error::Shape(
                "an output shares memory with another tensor; clone it".into(),
            ));
        }
        if writes { &mut self.written } else { &mut self.read }.push(range);
        Ok(tensor)
    }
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
