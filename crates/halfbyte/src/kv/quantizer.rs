//! The cache's rounding rule on a whole matrix, with `f32` scales and whole zero points.

use super::{Per, Scheme};
use crate::cpu::dispatch;
use crate::error::check_len;
use crate::format::{Matrix, TASK_VALUES};
use crate::{Cpu, Error, Result};

/// The scale of a group of zeros.
const ZERO_SCALE: f32 = 1e-8;
/// No scale is less than this share of its group's magnitude, so that `f32` holds the zero point.
const LEAST_SHARE: f32 = 1.0 / (1 << 22) as f32;

/// A matrix with a row per token and a column per channel, in packed codes.
///
/// ```
/// # use halfbyte::format::Matrix;
/// # use halfbyte::kv::{Per, Quantized, Scheme};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let tokens = Matrix::new(&[0f32, 3.0, 9.0, 15.0][..], 1, 4)?;
/// let quantized = Quantized::encode(&cpu, tokens, &Scheme::new(4, Per::Token))?;
/// let mut decoded = [0.0; 4];
/// quantized.decode(&cpu, &mut decoded)?;
/// assert_eq!(decoded, [0.0, 3.0, 9.0, 15.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Quantized {
    /// Each code above the lowest, the low nibble first.
    packed: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Option<Vec<f32>>,
    bits: u32,
    per: Per,
    rows: usize,
    columns: usize,
}

impl Quantized {
    /// Rounds to nearest. Zero points that are not given put each group's minimum at code 0.
    pub fn encode(cpu: &Cpu, matrix: Matrix, scheme: &Scheme) -> Result<Self> {
        let (&Scheme { bits, per, .. }, Matrix { rows, columns, .. }) = (scheme, matrix);
        if bits != 4 && bits != 8 {
            return Err(Error::Setting(format!("`bits` is {bits}, but must be 4 or 8")));
        }
        let groups = match per {
            Per::Channel => columns,
            Per::Token => rows,
            Per::Tensor => 1,
        };
        scheme.check_scales(groups)?;
        matrix.max_magnitude(cpu)?;
        let values = matrix.values.as_f32();
        let mut ranges = ranges(cpu, &values, columns, per);
        ranges.resize(groups, (0.0, 0.0));

        let spread = |given: &Vec<f32>| given.iter().copied().cycle().take(groups).collect();
        let scales: Vec<_> = match &scheme.fixed {
            Some(fixed) => spread(&fixed.scales),
            None => ranges.iter().map(|&range| scale_for(range, scheme)).collect(),
        };
        let zero_point = |(&(low, _), scale): (&(f32, f32), &f32)| {
            (-low / scale).round_ties_even().clamp(f32::MIN, f32::MAX)
        };
        let zero_points = match scheme.fixed.as_ref().and_then(|fixed| fixed.zero_points.as_ref()) {
            Some(given) => Some(spread(given)),
            None => {
                (!scheme.symmetric).then(|| ranges.iter().zip(&scales).map(zero_point).collect())
            }
        };
        let mut encoded = Self { packed: vec![], scales, zero_points, bits, per, rows, columns };
        encoded.packed = encoded.pack(cpu, &values, scheme.steps());
        Ok(encoded)
    }

    /// One for each channel or token, or one for all.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// One for each scale, unless the scheme is symmetric.
    pub fn zero_points(&self) -> Option<&[f32]> {
        self.zero_points.as_deref()
    }

    /// The bytes of the codes, scales and zero points.
    pub fn bytes(&self) -> usize {
        self.packed.len() + size_of_val(self.scales()) + self.zero_points().map_or(0, size_of_val)
    }

    /// Writes the codes: within ±7 or ±127 if symmetric, and else from 0 to 15 or 255.
    pub fn codes(&self, output: &mut [i16]) -> Result<()> {
        check_len("the output", output.len(), self.rows, self.columns)?;
        self.unpack(0, output);
        Ok(())
    }

    /// Writes `(code − zero point) × scale`.
    pub fn decode(&self, cpu: &Cpu, output: &mut [f32]) -> Result<()> {
        check_len("the output", output.len(), self.rows, self.columns)?;
        cpu.pool.for_each_chunk(output, self.task_len(), |start, output| {
            let mut codes = vec![0; output.len()];
            let mut grid = self.row_grid();
            dispatch!(cpu.kernels(), |_| {
                self.unpack(start, &mut codes);
                let rows = output.chunks_mut(self.columns).zip(codes.chunks(self.columns));
                for (row, (output, codes)) in (start / self.columns..).zip(rows) {
                    for ((output, &code), (scale, zero)) in
                        output.iter_mut().zip(codes).zip(self.grid_of(row, &mut grid))
                    {
                        *output = ((f32::from(code) - zero) * scale).clamp(f32::MIN, f32::MAX);
                    }
                }
            });
        });
        Ok(())
    }

    fn pack(&self, cpu: &Cpu, values: &[f32], steps: f32) -> Vec<u8> {
        // Adding this to a whole number leaves it in the low bits.
        const ROUNDER: f32 = (1 << 23) as f32;
        let per_byte = 8 / self.bits as usize;
        let lowest = f32::from(self.lowest_code());
        let mut packed = vec![0; values.len().div_ceil(per_byte)];
        cpu.pool.for_each_chunk(&mut packed, self.task_len() / per_byte, |start, packed| {
            let start = start * per_byte;
            let mut grid = self.row_grid();
            let mut codes = vec![0u8; packed.len() * per_byte];
            dispatch!(cpu.kernels(), |_| {
                let rows = codes.chunks_mut(self.columns).zip(values[start..].chunks(self.columns));
                for (row, (codes, values)) in (start / self.columns..).zip(rows) {
                    for ((code, value), (scale, zero)) in
                        codes.iter_mut().zip(values).zip(self.grid_of(row, &mut grid))
                    {
                        let above = (value / scale + zero).round_ties_even() - lowest;
                        *code = (above.max(0.0).min(steps) + ROUNDER).to_bits() as u8;
                    }
                }
                if per_byte == 1 {
                    packed.copy_from_slice(&codes);
                } else {
                    for (byte, [low, high]) in packed.iter_mut().zip(codes.as_chunks().0) {
                        *byte = low | high << 4;
                    }
                }
            });
        });
        packed
    }

    /// Writes the codes from the even index `start` on.
    #[inline(always)]
    fn unpack(&self, start: usize, codes: &mut [i16]) {
        let lowest = self.lowest_code();
        let level = |above: u8| i16::from(above) + lowest;
        if self.bits == 8 {
            codes
                .iter_mut()
                .zip(&self.packed[start..])
                .for_each(|(code, &byte)| *code = level(byte));
            return;
        }
        let ((pairs, last), packed) = (codes.as_chunks_mut(), &self.packed[start / 2..]);
        for (pair, byte) in pairs.iter_mut().zip(packed) {
            *pair = [level(byte & 15), level(byte >> 4)];
        }
        last.iter_mut().for_each(|code| *code = level(packed[pairs.len()] & 15));
    }

    fn lowest_code(&self) -> i16 {
        if self.zero_points.is_some() { 0 } else { 1 - (1 << (self.bits - 1)) }
    }

    /// An even number of whole rows, so that every task starts on a byte.
    fn task_len(&self) -> usize {
        TASK_VALUES.next_multiple_of(2 * self.columns.max(1))
    }

    /// The scale and the zero point of each column of the first row.
    fn row_grid(&self) -> [Vec<f32>; 2] {
        let row = |groups: &[f32]| match self.per {
            Per::Channel if !groups.is_empty() => groups.to_vec(),
            _ => vec![groups.first().copied().unwrap_or(0.0); self.columns],
        };
        [row(&self.scales), row(self.zero_points().unwrap_or_default())]
    }

    /// Moves a [`row_grid`](Self::row_grid) to `row`, and goes through it.
    #[inline(always)]
    fn grid_of<'a>(
        &self,
        row: usize,
        [scales, zeros]: &'a mut [Vec<f32>; 2],
    ) -> impl Iterator<Item = (&'a f32, &'a f32)> {
        if self.per == Per::Token {
            scales.fill(self.scales[row]);
            zeros.fill(self.zero_points().map_or(0.0, |zeros| zeros[row]));
        }
        scales.iter().zip(&*zeros)
    }
}

fn scale_for((low, high): (f32, f32), scheme: &Scheme) -> f32 {
    let magnitude = high.max(-low);
    if magnitude == 0.0 {
        return ZERO_SCALE;
    }
    // Halving is exact, and keeps the widest range finite.
    let half_range = if scheme.symmetric { magnitude } else { high / 2.0 - low / 2.0 };
    (half_range / (scheme.steps() / 2.0)).max(magnitude * LEAST_SHARE).max(f32::MIN_POSITIVE)
}

/// The least and the greatest value of each group that has any.
fn ranges(cpu: &Cpu, values: &[f32], columns: usize, per: Per) -> Vec<(f32, f32)> {
    if values.is_empty() {
        return vec![];
    }
    let join = |a: (f32, f32), b: (f32, f32)| (a.0.min(b.0), a.1.max(b.1));
    let parts = cpu.pool.map(values.chunks(TASK_VALUES.next_multiple_of(columns)), |part| {
        dispatch!(cpu.kernels(), |_| {
            let mut ranges = Vec::new();
            if per == Per::Channel {
                let (mut lows, mut highs) = (part[..columns].to_vec(), part[..columns].to_vec());
                for row in part.chunks(columns) {
                    for ((low, high), &value) in lows.iter_mut().zip(&mut highs).zip(row) {
                        (*low, *high) = (low.min(value), high.max(value));
                    }
                }
                ranges.extend(lows.into_iter().zip(highs));
            } else {
                for group in part.chunks(if per == Per::Token { columns } else { part.len() }) {
                    ranges.push(range_of(group));
                }
            }
            ranges
        })
    });
    if per == Per::Token {
        return parts.concat();
    }
    let join_all = |a: Vec<_>, b| a.into_iter().zip(b).map(|(a, b)| join(a, b)).collect();
    parts.into_iter().reduce(join_all).unwrap_or_default()
}

#[inline(always)]
fn range_of(values: &[f32]) -> (f32, f32) {
    // This maps floats to integers of the same order and back, and integer extremes vectorize.
    let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let (mut low, mut high) = (i32::MAX, i32::MIN);
    for value in values {
        let ordered = flip(value.to_bits() as i32);
        (low, high) = (low.min(ordered), high.max(ordered));
    }
    (f32::from_bits(flip(low) as u32), f32::from_bits(flip(high) as u32))
}
