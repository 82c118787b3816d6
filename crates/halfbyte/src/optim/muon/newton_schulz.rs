//! The Newton-Schulz iteration, which moves a matrix's singular values toward 1.
//!
//! For a tall Y, a step is Y ← Y·Z with Z = a + bR + cR² and R = YᵀY. All the small matrices are
//! symmetric and commute, so only one triangle of their products is computed. Consecutive steps can
//! also stay among them, as R ← ZRZ, and meet Y once with the product of their Zs. That is the Gram
//! form. In units of n³ for an rn × n matrix, five steps cost 15r + 5 without it and 6r + 14 with it.

use crate::cpu::dispatch;
use crate::dense::panels::{Panels, Region};
use crate::dense::product::{Form, multiply};
use crate::error::check_len;
use crate::format::Matrix;
use crate::optim::span::Aligned;
use crate::optim::{Shape, require};
use crate::{Cpu, Error, Result};
use std::mem::swap;
use std::sync::{Mutex, PoisonError};

const MAX_STEPS: usize = 100;
const NORM_EPSILON: f64 = 1e-7;

/// The odd polynomials that the steps apply to the singular values.
///
/// ```
/// # use halfbyte::optim::{Coefficients, Muon};
/// let mut method = Muon::default();
/// assert_eq!(method.coefficients, Coefficients::Jordan);
/// method.coefficients = Coefficients::PolarExpress;
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coefficients {
    /// Muon's own. It raises small values fast, and leaves all between about 0.7 and 1.2.
    #[default]
    Jordan,
    /// Amsel, Persson, Musco and Gower's, which differ from step to step and converge to 1.
    PolarExpress,
}

impl Coefficients {
    /// The a, b and c of ax + bx³ + cx⁵, for a step counted from 0.
    #[doc(hidden)]
    pub fn at(self, step: usize) -> [f32; 3] {
        const POLAR_EXPRESS: [[f32; 3]; 7] = [
            [8.287212, -23.595886, 17.300387],
            [4.107059, -2.94785, 0.5448431],
            [3.948691, -2.908902, 0.55181915],
            [3.3184197, -2.488488, 0.5100489],
            [2.300652, -1.668904, 0.4188073],
            [1.8913014, -1.2679958, 0.37680408],
            [1.8750015, -1.2500017, 0.37500016],
        ];
        // Evaluating at x/1.01 keeps a value that rounding pushed too high from diverging.
        const SAFETY: f32 = 1.01;
        const SQUARE: f32 = SAFETY * SAFETY;
        match (self, POLAR_EXPRESS.get(step)) {
            (Self::Jordan, _) => [3.4445, -4.7750, 2.0315],
            (_, Some([a, b, c])) => {
                [a / SAFETY, b / (SAFETY * SQUARE), c / (SAFETY * SQUARE * SQUARE)]
            }
            (_, None) => [1.875, -1.25, 0.375],
        }
    }
}

pub(super) fn check_steps(name: &str, steps: usize) -> Result<()> {
    require((1..=MAX_STEPS).contains(&steps), name, steps, "from 1 to 100")
}

/// Replaces each matrix of `values` with an approximately orthogonal one, as Muon does.
///
/// ```
/// # use halfbyte::optim::{Coefficients, Shape, newton_schulz};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let mut values = [10.0, 0.0, 0.0, 1.0];
/// newton_schulz(&cpu, &mut values, Shape::matrix(2, 2), 5, Coefficients::Jordan)?;
/// assert!([values[0], values[3]].iter().all(|value| (0.6..1.3).contains(value)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn newton_schulz(
    cpu: &Cpu,
    values: &mut [f32],
    shape: Shape,
    steps: usize,
    coefficients: Coefficients,
) -> Result<()> {
    let Shape::Matrices { count, rows, columns } = shape else {
        return Err(Error::Shape("Newton-Schulz needs matrices, not a vector".into()));
    };
    shape.check()?;
    check_steps("steps", steps)?;
    check_len("the matrices", values.len(), count * rows, columns)?;
    Matrix::new(&*values, count * rows, columns)?.max_magnitude(cpu)?;
    let region = Region::whole(rows, columns);
    let workspaces = Workspaces::default();
    workspaces.for_each(cpu, values.chunks_mut((rows * columns).max(1)), |work, matrix| {
        work.iteration.run(cpu, matrix, region, steps, coefficients);
        dispatch!(cpu.kernels(), |simd| work.iteration.y.write(simd, matrix, region, 1.0));
    });
    Ok(())
}

/// Working memory that passes from matrix to matrix. There is at most one for each thread.
#[derive(Default)]
pub(in crate::optim) struct Workspaces(Mutex<Vec<Workspace>>);

#[derive(Default)]
pub(super) struct Workspace {
    pub(super) direction: Aligned,
    pub(super) iteration: Iteration,
    pub(super) unpacked: super::outliers::Scratch,
}

impl Workspaces {
    /// Visits equal matrices: each on one thread if they keep all busy, else each on all threads.
    pub(super) fn for_each<T: Send>(
        &self,
        cpu: &Cpu,
        matrices: impl Iterator<Item = T>,
        visit: impl Fn(&mut Workspace, T) + Sync,
    ) {
        let spare = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let visit = |matrix| {
            let mut workspace = spare().pop().unwrap_or_default();
            visit(&mut workspace, matrix);
            spare().push(workspace);
        };
        let mut matrices: Vec<_> = matrices.collect();
        let odd_ones = matrices.split_off(matrices.len() / cpu.threads() * cpu.threads());
        cpu.pool.map(matrices, visit);
        odd_ones.into_iter().for_each(visit);
    }
}

#[derive(Default)]
pub(super) struct Iteration {
    /// The result, in its tall orientation.
    pub(super) y: Panels,
    next_y: Panels,
    r: Panels,
    z: Panels,
    /// The product of the Zs that `y` has yet to meet.
    pending: Panels,
    spare: Panels,
}

impl Iteration {
    /// Iterates on a region of `source`, which must be finite.
    pub(super) fn run(
        &mut self,
        cpu: &Cpu,
        source: &[f32],
        region: Region,
        steps: usize,
        coefficients: Coefficients,
    ) {
        let norm =
            (0..region.rows).map(|row| energy(cpu, &source[region.row(row)])).sum::<f64>().sqrt();
        let factor = (norm + NORM_EPSILON).recip();
        // So far below the epsilon only the linear terms count, and the others would be subnormal.
        let growth: f64 = (0..steps).map(|step| f64::from(coefficients.at(step)[0])).product();
        let (factor, steps) = if norm * factor * growth < 5e-4 {
            ((factor * growth).min(1e38), 0)
        } else {
            (factor, steps)
        };
        dispatch!(cpu.kernels(), |simd| self.y.read(simd, source, region, factor as f32));

        let is_oblong = 4 * self.y.rows >= 5 * self.y.columns;
        let mut done = 0;
        while done < steps {
            // Each step magnifies the rounding errors in R, so it is soon computed afresh.
            let stretch = if !is_oblong {
                1
            } else if done == 0 {
                2
            } else {
                3
            };
            let end = steps.min(done + stretch);
            self.stretch(cpu, (done..end).map(|step| coefficients.at(step)));
            done = end;
        }
    }

    fn stretch(&mut self, cpu: &Cpu, polynomials: impl ExactSizeIterator<Item = [f32; 3]>) {
        let Self { y, next_y, r, z, pending, spare } = self;
        let symmetric = |form, a: &Panels, b: &Panels, result: &mut Panels, polynomial| {
            multiply(cpu, form, a, b, result);
            dispatch!(cpu.kernels(), |simd| result
                .mirror(simd, Option::map(polynomial, |p| (a, p))));
        };
        symmetric(Form::UpperOfTransposed, y, y, r, None);
        let last = polynomials.len() - 1;
        for (step, polynomial) in polynomials.enumerate() {
            symmetric(Form::Upper, r, r, z, Some(polynomial));
            if step < last {
                symmetric(Form::Upper, r, z, spare, None);
                symmetric(Form::Upper, z, spare, r, None);
            }
            if step > 0 {
                symmetric(Form::Upper, pending, z, spare, None);
            }
            swap(pending, if step > 0 { &mut *spare } else { &mut *z });
        }
        multiply(cpu, Form::Full, y, pending, next_y);
        swap(y, next_y);
    }
}

/// The sum of the squares, which may be beyond `f32`'s range.
pub(super) fn energy(cpu: &Cpu, values: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value) * f64::from(value);
    let ((body, tail), mut sums) = (values.as_chunks::<16>(), [0.0; 16]);
    dispatch!(cpu.kernels(), |_| {
        for values in body {
            sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += square(value));
        }
    });
    sums.into_iter().chain(tail.iter().copied().map(square)).sum()
}
