//! Requests weights before the kernels reach them.

use crate::cpu::CACHE_LINE;
use crate::cpu::simd::Simd;

/// How far ahead codes are requested. The hardware prefetcher alone leaves bandwidth unused, and a
/// Zen 5 core needs this much in flight to cover the latency of its memory.
const CODES_AHEAD: usize = 6144;
/// Scales pass more slowly. Any further, and those of a small matrix would mostly be skipped.
const SCALES_AHEAD: usize = 2048;

#[inline(always)]
pub(super) fn prefetch_codes<T>(simd: impl Simd, codes: &T) {
    prefetch_beyond(simd, codes, CODES_AHEAD);
}

#[inline(always)]
pub(super) fn prefetch_scales<T>(simd: impl Simd, scales: &T) {
    prefetch_beyond(simd, scales, SCALES_AHEAD);
}

#[inline(always)]
fn prefetch_beyond<T>(simd: impl Simd, item: &T, distance: usize) {
    for line in (0..size_of::<T>()).step_by(CACHE_LINE) {
        simd.prefetch(std::ptr::from_ref(item).addr() + distance + line);
    }
}
