//! Packing codes of a few bits.

use crate::error::count_rows;
use crate::{Error, Result};

/// Which half of a byte holds the first of two 4-bit codes.
///
/// ```
/// # use halfbyte::format::NibbleOrder;
/// assert_eq!(NibbleOrder::LowFirst.pack(&[1, 2], 2)?, [0x21]);
/// assert_eq!(NibbleOrder::HighFirst.unpack(&[0x21], 2)?, [2, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NibbleOrder {
    /// As in NVFP4 and halfbyte's own formats.
    LowFirst,
    /// As in bitsandbytes.
    HighFirst,
}

impl NibbleOrder {
    fn shifts(self) -> [u32; 2] {
        if self == Self::LowFirst { [0, 4] } else { [4, 0] }
    }

    /// Packs rows of `columns` codes. A row of odd length ends with a zero nibble.
    pub fn pack(self, codes: &[u8], columns: usize) -> Result<Vec<u8>> {
        let rows = count_rows("`codes`", codes.len(), columns.max(1))?;
        if let Some(largest @ 16..) = codes.iter().copied().max() {
            return Err(Error::Shape(format!("a code is {largest}, but must be from 0 to 15")));
        }
        let ([first, second], mut packed) = (self.shifts(), Vec::with_capacity(rows * columns / 2));
        for (pairs, last) in codes.chunks(columns.max(1)).map(<[u8]>::as_chunks) {
            packed.extend(pairs.iter().map(|[a, b]| a << first | b << second));
            packed.extend(last.iter().map(|code| code << first));
        }
        Ok(packed)
    }

    /// The inverse of [`pack`](Self::pack).
    pub fn unpack(self, packed: &[u8], columns: usize) -> Result<Vec<u8>> {
        let width = columns.div_ceil(2).max(1);
        let mut codes =
            Vec::with_capacity(count_rows("`packed`", packed.len(), width)? * 2 * width);
        for row in packed.chunks(width) {
            let end = codes.len() + columns;
            codes.extend(row.iter().flat_map(|byte| self.shifts().map(|shift| byte >> shift & 15)));
            codes.truncate(end);
        }
        Ok(codes)
    }
}

/// Packs codes into a little-endian stream of bits.
pub(crate) fn pack(codes: &[u8], bits: u32, stream: &mut [u8]) {
    for (codes, bytes) in codes.chunks(8).zip(stream.chunks_mut(bits as usize)) {
        let word = codes.iter().rev().fold(0u64, |word, &code| word << bits | u64::from(code));
        bytes.iter_mut().zip(word.to_le_bytes()).for_each(|(target, byte)| *target = byte);
    }
}

/// Reads codes from number `start` on.
pub(crate) fn unpack(stream: &[u8], bits: u32, start: usize, codes: &mut [u8]) {
    let eight_from = |index: usize| {
        let rest = &stream[index * bits as usize / 8..];
        let skip = index * bits as usize % 8;
        let word = rest.first_chunk().map_or_else(
            || rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
            |&bytes| u64::from_le_bytes(bytes),
        );
        // Each round moves the upper half of every field's codes to the middle of the field.
        let spread = |word: u64, count: u32, ones: u64| {
            let mask = ((1u64 << (count * bits)) - 1) * ones;
            word & mask | (word >> (count * bits) & mask) << (8 * count)
        };
        spread(spread(spread(word >> skip, 4, 1), 2, 1 | 1 << 32), 1, 0x0001_0001_0001_0001)
            .to_le_bytes()
    };
    let (eights, tail) = codes.as_chunks_mut();
    for (index, codes) in (start..).step_by(8).zip(&mut *eights) {
        *codes = eight_from(index);
    }
    if !tail.is_empty() {
        tail.copy_from_slice(&eight_from(start + 8 * eights.len())[..tail.len()]);
    }
}
