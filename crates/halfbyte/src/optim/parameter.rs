//! A parameter and its gradient, as a step sees them.

use super::gradient::Gradient;
use super::noise::Noise;
use super::require;
use super::span::Cuts;
use super::strides::Strides;
use super::weights::{Descent, Weights};
use crate::format::{Floats, FloatsMut};
use crate::{Cpu, Error, Result};

/// How a parameter's values are grouped.
///
/// ```
/// # use halfbyte::optim::Shape;
/// assert_eq!(Shape::matrix(2, 3), Shape::Matrices { count: 1, rows: 2, columns: 3 });
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// Values that share no statistics, such as a bias.
    Vector(usize),
    /// Row-major matrices, one after another, each with statistics of its own.
    Matrices {
        /// 1, or the number of experts in a stack.
        count: usize,
        /// A layer's outputs.
        rows: usize,
        /// A layer's inputs; for a convolution, the input channels times the kernel's size.
        columns: usize,
    },
}

impl Shape {
    /// A single matrix.
    pub fn matrix(rows: usize, columns: usize) -> Self {
        Self::Matrices { count: 1, rows, columns }
    }

    pub(super) fn len(self) -> usize {
        match self {
            Self::Vector(len) => len,
            Self::Matrices { count, rows, columns } => count * rows * columns,
        }
    }

    /// Refuses a shape for which sizes would overflow.
    pub(super) fn check(self) -> Result<()> {
        let sides = match self {
            Self::Vector(len) => [len, 1, 1],
            Self::Matrices { count, rows, columns } => [count, rows, columns],
        };
        let bound =
            sides.iter().try_fold(8usize, |product, &side| product.checked_mul(side.max(1)));
        bound.map(drop).ok_or_else(|| Error::Shape(format!("{self:?} is too large")))
    }
}

/// Weights to update, and their gradient. The two may differ in type and in layout.
///
/// ```
/// # use halfbyte::optim::{Parameter, Shape};
/// let (shape, mut weights, transposed) = (Shape::matrix(2, 3), [0f32; 6], [1024f32; 6]);
/// let parameter = Parameter::new(0, shape, &mut weights[..], &transposed[..])
///     .with_strides(&[2, 3], &[3, 1], &[1, 2])?
///     .with_gradient_scale(1024.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Parameter<'a> {
    pub(super) id: u64,
    pub(super) shape: Shape,
    pub(super) weights: FloatsMut<'a>,
    pub(super) weight_strides: Strides,
    pub(super) gradient: Gradient<'a>,
    pub(super) gradient_scale: f64,
}

impl<'a> Parameter<'a> {
    /// A contiguous parameter. `id` selects its random numbers: give each parameter its own, and
    /// keep it from step to step.
    pub fn new(
        id: u64,
        shape: Shape,
        weights: impl Into<FloatsMut<'a>>,
        gradient: impl Into<Floats<'a>>,
    ) -> Self {
        let strides = Strides::Contiguous;
        let gradient = Gradient { values: gradient.into(), strides: strides.clone() };
        Self {
            id,
            shape,
            weights: weights.into(),
            weight_strides: strides,
            gradient,
            gradient_scale: 1.0,
        }
    }

    /// Describes slices that are not row-major: a tensor of these `sizes`, with each axis's
    /// distance in elements. The step's result is that of a contiguous copy.
    pub fn with_strides(
        mut self,
        sizes: &[usize],
        weights: &[usize],
        gradient: &[usize],
    ) -> Result<Self> {
        self.shape.check()?;
        self.weight_strides = Strides::new(self.shape.len(), sizes, weights)?;
        self.gradient.strides = Strides::new(self.shape.len(), sizes, gradient)?;
        Ok(self)
    }

    /// Divides the gradient by `scale` as it is read, which undoes loss scaling.
    pub fn with_gradient_scale(mut self, scale: f64) -> Self {
        self.gradient_scale = scale;
        self
    }

    /// Cuts the parameter up for step `number`, in which the weights lose the share `decay`.
    pub(super) fn prepare(self, block: usize, decay: f64, seed: u64, number: u64) -> Prepared<'a> {
        let Self { id, shape, weights, weight_strides, gradient, gradient_scale } = self;
        let (cuts, [momentum_noise, noise]) =
            (Cuts::new(shape.len(), block), Noise::for_step(seed, id, number));
        let weights =
            Weights::new(weights, weight_strides, cuts, Descent { decay: decay as f32, noise });
        Prepared { cuts, gradient, gradient_scale, weights, momentum_noise }
    }

    pub(super) fn check(&self) -> Result<()> {
        let len = self.shape.len();
        let scale = self.gradient_scale;
        require((1e-30..=1e30).contains(&scale), "scale", scale, "from 1e-30 to 1e30")?;
        self.weight_strides.check("the weights", self.weights.len(), len)?;
        self.gradient.strides.check("the gradient", self.gradient.values.len(), len)?;
        if self.weight_strides.repeats() {
            return Err(Error::Shape(
                "several weights share one place in memory; clone them".into(),
            ));
        }
        Ok(())
    }
}

/// A parameter that threads can work on.
pub(super) struct Prepared<'a> {
    pub(super) cuts: Cuts,
    pub(super) gradient: Gradient<'a>,
    pub(super) gradient_scale: f64,
    pub(super) weights: Weights<'a>,
    pub(super) momentum_noise: Noise,
}

impl Prepared<'_> {
    pub(super) fn has_usable_gradient(&self, cpu: &Cpu) -> bool {
        self.gradient.is_usable(cpu, self.cuts, self.gradient_scale)
    }
}
