//! One ggml block, between its bytes and its numbers.

use super::types::{Description, Field};
use half::f16;

/// The most groups in a block, and the most multipliers.
pub(crate) const MAX_GROUPS: usize = 16;

/// All of a block but its codes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scales {
    /// Of the steps, and of the offsets.
    pub(crate) scales: [f16; 2],
    /// Each group's for its step, and then any for the offsets.
    pub(crate) multipliers: [i8; MAX_GROUPS],
}

impl Description {
    /// [`Scales::scales`] alone.
    pub(crate) fn read_outer_scales(&self, block: &[u8]) -> [f16; 2] {
        let stored = block[self.scale_at..].as_chunks().0;
        let second = if self.has_offsets() { stored[1] } else { [0; 2] };
        [stored[0], second].map(f16::from_le_bytes)
    }

    pub(crate) fn read_scales(&self, block: &[u8]) -> Scales {
        let scales = self.read_outer_scales(block);
        let mut found = Scales { scales, multipliers: [1; MAX_GROUPS] };
        if let Some(multipliers) = &self.multipliers {
            let mut numbers = [0; MAX_GROUPS];
            read(multipliers.fields, block, &mut numbers);
            found.multipliers = numbers.map(|number| number.wrapping_sub(multipliers.bias) as i8);
        }
        found
    }

    pub(crate) fn read_codes(&self, block: &[u8], codes: &mut [u8]) {
        codes.fill(0);
        read(self.codes, block, codes);
    }

    /// Fills a block of zeros.
    pub(crate) fn write(&self, scales: &Scales, codes: &[u8], block: &mut [u8]) {
        let stored = block[self.scale_at..].as_chunks_mut().0;
        for (bytes, scale) in stored.iter_mut().zip(&scales.scales[..self.scale_count()]) {
            *bytes = scale.to_le_bytes();
        }
        if let Some(multipliers) = &self.multipliers {
            let numbers = scales
                .multipliers
                .map(|multiplier| (multiplier as u8).wrapping_add(multipliers.bias));
            write(multipliers.fields, &numbers, block);
        }
        write(self.codes, codes, block);
    }

    /// A group's step and offset.
    pub(crate) fn grid(&self, block: &Scales, group: usize) -> [f32; 2] {
        let part = |side: usize| {
            let multiplier = block.multipliers[side * self.groups() + group];
            block.scales[side].to_f32() * f32::from(multiplier)
        };
        [part(0), if self.has_offsets() { self.offset_sign() * part(1) } else { 0.0 }]
    }

    #[inline(always)]
    pub(crate) fn scale_count(&self) -> usize {
        1 + usize::from(self.has_offsets())
    }
}

impl Field {
    /// For each run: its first number, its first byte, and its first bit in that.
    #[inline(always)]
    fn runs(self) -> impl Iterator<Item = (usize, usize, u32)> {
        let (mut byte, mut bit) = (self.byte, self.stored_at);
        (self.first..self.first + self.count).step_by(self.run).map(move |first| {
            if bit + self.width > 8 {
                (byte, bit) = (byte + self.run, 0);
            }
            bit += self.width;
            (first, byte, bit - self.width)
        })
    }

    fn mask(self) -> u8 {
        u8::MAX >> (8 - self.width)
    }
}

fn read(fields: &[Field], block: &[u8], numbers: &mut [u8]) {
    for &field in fields {
        for (first, byte, bit) in field.runs() {
            for (number, stored) in numbers[first..][..field.run].iter_mut().zip(&block[byte..]) {
                *number |= (stored >> bit & field.mask()) << field.number_bit;
            }
        }
    }
}

fn write(fields: &[Field], numbers: &[u8], block: &mut [u8]) {
    for &field in fields {
        for (first, byte, bit) in field.runs() {
            for (stored, number) in block[byte..][..field.run].iter_mut().zip(&numbers[first..]) {
                *stored |= (number >> field.number_bit & field.mask()) << bit;
            }
        }
    }
}
