//! Turns a layer's input moments into the order and the weights of its error feedback.
//!
//! GPTQ (<https://arxiv.org/abs/2210.17323>), in the form of QuIP (<https://arxiv.org/abs/2307.13304>).
//!
//! With the Hessian as RᵀR, the output's squared error is the sum over columns i of
//! (Rᵢᵢ eᵢ + Σ Rᵢⱼ eⱼ)², where j > i and e is a row's rounding error. Rounding from the last
//! column to the first, each term can be made as small as one rounding allows.

use super::Moments;
use super::grids::Grids;
use super::rounding::Rounder;
use crate::dense::cholesky::factor;
use crate::dense::panels::{PANEL, Panels};
use crate::error::check_len;
use crate::format::float::with_floats;
use crate::format::{Floats, Matrix, Packed};
use crate::{Cpu, Error, Result, ScaleRule};
use std::fmt;

/// Added to the diagonal, as a share of each entry and of the typical one. The mean would not do:
/// a few channels of some layers are a million times stronger than the rest.
const DAMPING: f32 = 0.01;
/// Also added, as a share of the strongest entry. Without it, other weights would be bent out of all
/// range to make up for that channel's.
const STRONGEST_SHARE: f32 = 1e-6;
/// A pivot this far below its damping shows that rounding errors have taken over.
const PIVOT_FLOOR: f32 = 0.25;

/// Why calibration could not use its inputs in full.
///
/// ```
/// # use halfbyte::calibrate::{Feedback, Moments, Shortfall};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let feedback = Feedback::new(&cpu, &Moments::new(16)?, Some(16))?;
/// assert_eq!(feedback.shortfall(), Some(Shortfall::NoInputs));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Shortfall {
    /// There were none, or only zeros. The weights are rounded plainly.
    NoInputs,
    /// Their products overflow or cannot be factored. The weights are rounded plainly.
    Unusable,
    /// There were fewer tokens than columns. The damping is higher.
    FewTokens,
    /// Some inputs were always zero. Their weights are rounded plainly.
    DeadChannels,
    /// Some inputs repeat others. Damping alone tells them apart.
    RepeatedChannels,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::NoInputs => "no calibration token reached it, so it is rounded plainly",
            Self::Unusable => "its inputs are too extreme to use, so it is rounded plainly",
            Self::FewTokens => "it saw fewer tokens than it has inputs, so it is damped more",
            Self::DeadChannels => "some inputs were always zero, so those are rounded plainly",
            Self::RepeatedChannels => "some inputs repeat others, so damping tells them apart",
        })
    }
}

/// How each weight's rounding error is passed on to those that are still unrounded. Layers that
/// read the same input can share one.
///
/// ```
/// # use halfbyte::ScaleRule;
/// # use halfbyte::calibrate::{Feedback, Moments};
/// # use halfbyte::format::{Nvfp4, Packed};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// let mut moments = Moments::new(32)?;
/// moments.add(&cpu, &Vec::from_iter((0..3200).map(|i| (i as f32).sin())))?;
/// let feedback = Feedback::new(&cpu, &moments, Some(Nvfp4::BLOCK))?;
/// let refined = feedback.refine(&cpu, matrix, &Packed::Nvfp4(nvfp4), ScaleRule::Search)?;
/// assert_eq!(refined.shape(), (2, 32));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Feedback {
    pub(super) block: Option<usize>,
    /// The column at each place. Rounding goes from the last place to the first.
    pub(super) order: Vec<usize>,
    /// R, with each row divided by its diagonal entry. It is empty if the inputs are of no use.
    pub(super) shares: Panels,
    /// R's diagonal: what an error at each place costs.
    pub(super) costs: Vec<f32>,
    /// The costs are given as shares of this.
    pub(super) highest_cost: f32,
    shortfall: Option<Shortfall>,
}

impl Feedback {
    /// The longest block whose scale can be searched. The work per weight grows with it.
    #[doc(hidden)]
    pub const LONGEST_BLOCK: usize = 256;

    /// Columns with strong inputs are rounded first, so that the others can make up for them. With
    /// a format's `block`, its columns stay together, which lets its scale be chosen anew.
    pub fn new(cpu: &Cpu, moments: &Moments, block: Option<usize>) -> Result<Self> {
        let run = block.unwrap_or(1);
        let (products, columns) = (&moments.products, moments.products.columns);
        if !(1..=Self::LONGEST_BLOCK).contains(&run) || !columns.is_multiple_of(run) {
            return Err(Error::Shape(format!(
                "the block is {run}, but must divide {columns} and be at most {}",
                Self::LONGEST_BLOCK
            )));
        }
        let powers = Vec::from_iter((0..columns).map(|column| products.at(column, column)));
        let mut alive = Vec::from_iter(powers.iter().copied().filter(|power| power.is_normal()));
        alive.sort_by(f32::total_cmp);
        let order = weakest_first(&powers, run);
        let shares = Panels::default();
        let mut feedback =
            Self { block, order, shares, costs: vec![], highest_cost: 0.0, shortfall: None };
        let is_finite = powers.iter().all(|power| power.is_finite());
        let Some(&typical) = alive.get(alive.len() / 2).filter(|_| is_finite) else {
            let shortfall = if is_finite { Shortfall::NoInputs } else { Shortfall::Unusable };
            return Ok(Self { shortfall: Some(shortfall), ..feedback });
        };
        // The smaller the sample, the more of its correlations are only chance.
        let chance = (columns as f32 / moments.tokens as f32).min(10.0);
        let floor = DAMPING * typical + STRONGEST_SHARE * alive[alive.len() - 1];
        let sizes = feedback.order.iter().map(|&column| (powers[column] + floor).sqrt());
        let sizes = Vec::from_iter(sizes);
        let mut matrix = Panels::zeroed(columns, columns)?;
        for damping in [1.0, 10.0, 100.0].map(|more| more * (DAMPING + chance)) {
            let repeats = feedback.correlations(cpu, products, &sizes, damping, &mut matrix);
            if factor(cpu, &mut matrix, PIVOT_FLOOR * damping) {
                feedback.take_factor(cpu, matrix, &sizes);
                let findings = [
                    (moments.tokens < columns, Shortfall::FewTokens),
                    (alive.len() < columns, Shortfall::DeadChannels),
                    (repeats, Shortfall::RepeatedChannels),
                ];
                let shortfall = findings.iter().find(|pair| pair.0).map(|pair| pair.1);
                return Ok(Self { shortfall, ..feedback });
            }
        }
        Ok(Self { shortfall: Some(Shortfall::Unusable), ..feedback })
    }

    /// What the caller should be told about the inputs.
    pub fn shortfall(&self) -> Option<Shortfall> {
        self.shortfall
    }

    /// Rounds `matrix` again, into the format of `plain`, which is its ordinary encoding. If the
    /// format's blocks are those given to [`new`](Self::new), `rule` chooses their scales anew;
    /// otherwise they stay. The bytes are the same for every instruction set and thread count.
    pub fn refine(
        &self,
        cpu: &Cpu,
        matrix: Matrix,
        plain: &Packed,
        rule: ScaleRule,
    ) -> Result<Packed> {
        let Matrix { values, rows, columns } = matrix;
        let largest = self.check(cpu, matrix, plain)?;
        if self.costs.is_empty() || !largest.is_normal() {
            return Ok(plain.clone());
        }
        let grids = Grids::new(plain, rule, largest);
        let bands = with_floats!(values, |values| {
            cpu.pool.map(values.chunks(PANEL * columns).enumerate(), |(band, values)| {
                let band_rows = Vec::from_iter((band * PANEL..rows).take(PANEL));
                let rounder = Rounder::new(self, &grids, &band_rows, 1.0 / largest);
                let rounded = rounder.round(cpu.kernels(), &Floats::from(values).as_f32());
                (rounded.codes, rounded.ends)
            })
        });
        let (codes, ends): (Vec<_>, Vec<_>) = bands.into_iter().unzip();
        grids.assemble(&codes.concat(), &ends.concat())
    }

    /// What an error in each column costs after feedback, as a share of the most that any does.
    #[doc(hidden)]
    pub fn column_costs(&self) -> Vec<f32> {
        let mut costs = vec![1.0; self.order.len()];
        self.order.iter().zip(&self.costs).for_each(|(&column, cost)| costs[column] = cost * cost);
        costs
    }

    /// Checks the shapes, and returns the largest magnitude in `matrix`.
    pub(super) fn check(&self, cpu: &Cpu, matrix: Matrix, plain: &Packed) -> Result<f32> {
        let Matrix { rows, columns, .. } = matrix;
        check_len("a row of the weights", columns, 1, self.order.len())?;
        if plain.shape() != (rows, columns) {
            let given = plain.shape();
            return Err(Error::Shape(format!("the encoding is {given:?}, not {rows} × {columns}")));
        }
        matrix.max_magnitude(cpu)
    }

    /// Sets the upper triangle of `matrix` to the reordered products over their `sizes`, which
    /// keeps every entry near 1. Returns whether two inputs are as good as equal.
    fn correlations(
        &self,
        cpu: &Cpu,
        products: &Panels,
        sizes: &[f32],
        damping: f32,
        matrix: &mut Panels,
    ) -> bool {
        let height = matrix.height();
        let order = &self.order;
        let roots = Vec::from_iter(order.iter().map(|&column| products.at(column, column).sqrt()));
        let repeats =
            cpu.pool.map(matrix.all_mut().chunks_mut(height).enumerate(), |(panel, rows)| {
                let places = panel * PANEL..order.len().min((panel + 1) * PANEL);
                let mut repeats = false;
                for (i, row) in rows[..places.end].iter_mut().enumerate() {
                    for (j, value) in places.clone().zip(row.as_flattened_mut()) {
                        let product = products.at(order[i].min(order[j]), order[i].max(order[j]));
                        repeats |= i != j && product.abs() > 0.99999 * roots[i] * roots[j];
                        *value = if i == j { 1.0 + damping } else { product / sizes[i] / sizes[j] };
                    }
                }
                repeats
            });
        repeats.contains(&true)
    }

    fn take_factor(&mut self, cpu: &Cpu, mut factor: Panels, sizes: &[f32]) {
        let costs =
            Vec::from_iter(sizes.iter().enumerate().map(|(i, size)| factor.at(i, i) * size));
        let height = factor.height();
        cpu.pool.for_each_chunk(factor.all_mut(), height, |start, rows| {
            let left = start / height * PANEL;
            for (row, cost) in rows.iter_mut().zip(&costs).take(left + PANEL) {
                for (value, size) in row.as_flattened_mut().iter_mut().zip(&sizes[left..]) {
                    *value *= size / cost;
                }
            }
        });
        self.highest_cost = costs.iter().copied().fold(0.0, f32::max);
        self.costs = costs.iter().map(|cost| cost / self.highest_cost).collect();
        self.shares = factor;
    }
}

fn weakest_first(powers: &[f32], block: usize) -> Vec<usize> {
    let totals = Vec::from_iter(powers.chunks(block).map(|block| block.iter().sum::<f32>()));
    let mut order = Vec::from_iter(0..powers.len());
    order.sort_by(|&a, &b| {
        let blocks = totals[a / block].total_cmp(&totals[b / block]);
        blocks.then((a / block).cmp(&(b / block))).then(powers[a].total_cmp(&powers[b]))
    });
    order
}
