//! Matrices in the layout that their products read, so that no product packs its operands.

use crate::cpu::aligned::Aligned;
use crate::cpu::simd::{FloatVector, LANES, Simd, load_partial};
use crate::{Error, Result};

/// Columns in a panel. Both tile heights divide it.
pub(crate) const PANEL: usize = 48;
pub(crate) const PANEL_VECTORS: usize = PANEL / LANES;
/// One row of a panel.
pub(crate) type Row = [[f32; LANES]; PANEL_VECTORS];
pub(crate) const ZERO_ROW: Row = [[0.0; LANES]; PANEL_VECTORS];

/// A matrix as `[panel][row][column in the panel]`, padded with zeros to whole panels both ways.
#[derive(Default)]
pub(crate) struct Panels {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    values: Aligned<f32>,
}

/// A rectangle of a row-major matrix.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Region {
    pub(crate) start: usize,
    pub(crate) stride: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Region {
    pub(crate) fn whole(rows: usize, columns: usize) -> Self {
        Self { start: 0, stride: columns, rows, columns }
    }

    pub(crate) fn row(self, row: usize) -> std::ops::Range<usize> {
        let start = self.start + row * self.stride;
        start..start + self.columns
    }

    /// The corners of its 16 × 16 squares.
    fn squares(self) -> impl Iterator<Item = (usize, usize)> {
        let lefts = (0..self.columns).step_by(LANES);
        (0..self.rows)
            .step_by(LANES)
            .flat_map(move |top| lefts.clone().map(move |left| (top, left)))
    }
}

impl Panels {
    pub(crate) fn zeroed(rows: usize, columns: usize) -> Result<Self> {
        let padded = |side: usize| side.saturating_add(PANEL - 1) / PANEL * PANEL;
        let values = Aligned::try_zeroed(padded(rows).saturating_mul(padded(columns)));
        let no_memory = || Error::Resource(format!("no memory for a {rows} × {columns} matrix"));
        Ok(Self { rows, columns, values: values.ok_or_else(no_memory)? })
    }

    #[inline(always)]
    pub(crate) fn at(&self, row: usize, column: usize) -> f32 {
        self.values[(column / PANEL * self.height() + row) * PANEL + column % PANEL]
    }

    pub(crate) fn set_row(&mut self, row: usize, values: &[f32]) {
        let height = self.height();
        let targets = self.all_mut()[row..].iter_mut().step_by(height);
        for (target, values) in targets.zip(values.chunks(PANEL)) {
            target.as_flattened_mut()[..values.len()].copy_from_slice(values);
        }
    }

    /// Copies the matrix to row-major `values`.
    pub(crate) fn copy_rows(&self, values: &mut [f32]) {
        for (row, values) in values.chunks_mut(self.columns).enumerate() {
            for (panel, values) in values.chunks_mut(PANEL).enumerate() {
                values.copy_from_slice(&self.panel(panel)[row].as_flattened()[..values.len()]);
            }
        }
    }

    /// Makes room for a matrix, whose values are left for the caller to set.
    pub(crate) fn reshape(&mut self, rows: usize, columns: usize) {
        if (rows, columns) == (self.rows, self.columns) {
            return;
        }
        (self.rows, self.columns) = (rows, columns);
        self.values.resize(self.height() * columns.next_multiple_of(PANEL));
        if !rows.is_multiple_of(PANEL) || !columns.is_multiple_of(PANEL) {
            self.values.fill(0.0);
        }
    }

    /// The rows of a panel, padding included.
    pub(crate) fn height(&self) -> usize {
        self.rows.next_multiple_of(PANEL)
    }

    #[inline(always)]
    pub(crate) fn panel(&self, panel: usize) -> &[Row] {
        &self.values.as_chunks().0.as_chunks().0[panel * self.height()..][..self.height()]
    }

    pub(crate) fn all_mut(&mut self) -> &mut [Row] {
        self.values.as_chunks_mut().0.as_chunks_mut().0
    }

    #[inline(always)]
    fn square<S: Simd>(&self, simd: S, top: usize, left: usize) -> [S::F32; LANES] {
        let mut square = [simd.splat(0.0); LANES];
        for (lanes, row) in square.iter_mut().zip(&self.panel(left / PANEL)[top..][..LANES]) {
            *lanes = simd.load(&row[left % PANEL / LANES]);
        }
        square
    }

    #[inline(always)]
    pub(crate) fn set_square<V: FloatVector>(
        &mut self,
        top: usize,
        left: usize,
        square: [V; LANES],
    ) {
        let start = left / PANEL * self.height() + top;
        for (row, lanes) in self.all_mut()[start..][..LANES].iter_mut().zip(square) {
            row[left % PANEL / LANES] = lanes.to_array();
        }
    }

    /// Becomes `factor` times a region of `source`, transposed if that makes it tall.
    #[inline(always)]
    pub(crate) fn read<S: Simd>(&mut self, simd: S, source: &[f32], region: Region, factor: f32) {
        self.read_as(simd, source, region, factor, region.rows < region.columns);
    }

    #[inline(always)]
    pub(crate) fn read_as<S: Simd>(
        &mut self,
        simd: S,
        source: &[f32],
        region: Region,
        factor: f32,
        transposed: bool,
    ) {
        let Region { rows, columns, .. } = region;
        let (height, width) = if transposed { (columns, rows) } else { (rows, columns) };
        self.reshape(height, width);
        for (top, left) in region.squares() {
            let mut square = [simd.splat(0.0); LANES];
            for (lanes, row) in square.iter_mut().zip(top..rows) {
                let values = &source[region.row(row)][left..];
                *lanes = simd.splat(factor)
                    * match values.first_chunk() {
                        Some(values) => simd.load(values),
                        None => load_partial(simd, values, 0.0),
                    };
            }
            if transposed {
                self.set_square(left, top, S::F32::transpose(square));
            } else {
                self.set_square(top, left, square);
            }
        }
    }

    /// The inverse of [`read`](Self::read).
    #[inline(always)]
    pub(crate) fn write<S: Simd>(&self, simd: S, target: &mut [f32], region: Region, factor: f32) {
        for (top, left) in region.squares() {
            let square = if region.rows < region.columns {
                S::F32::transpose(self.square(simd, left, top))
            } else {
                self.square(simd, top, left)
            };
            for (lanes, row) in square.into_iter().zip(top..region.rows) {
                let values = (lanes * simd.splat(factor)).to_array();
                let target = &mut target[region.row(row)][left..];
                match target.first_chunk_mut() {
                    Some(whole) => *whole = values,
                    None => target.copy_from_slice(&values[..region.columns - left]),
                }
            }
        }
    }

    pub(crate) fn values(&self) -> &[f32] {
        &self.values
    }

    /// Completes a symmetric matrix of which the squares on and above the diagonal are set. Given
    /// `x` and `[a, b, c]`, the matrix is x², and becomes a + bx + cx².
    #[inline(always)]
    pub(crate) fn mirror<S: Simd>(&mut self, simd: S, polynomial: Option<(&Self, [f32; 3])>) {
        for left in (0..self.columns).step_by(LANES) {
            for top in (0..=left).step_by(LANES) {
                let mut square = self.square(simd, top, left);
                if let Some((x, [_, b, c])) = polynomial {
                    for (lanes, x) in square.iter_mut().zip(x.square(simd, top, left)) {
                        *lanes = *lanes * simd.splat(c) + x * simd.splat(b);
                    }
                    self.set_square(top, left, square);
                }
                if top < left {
                    self.set_square(left, top, S::F32::transpose(square));
                }
            }
        }
        if let Some((_, [a, ..])) = polynomial {
            for i in 0..self.rows {
                let row = i / PANEL * self.height() + i;
                self.all_mut()[row].as_flattened_mut()[i % PANEL] += a;
            }
        }
    }
}
