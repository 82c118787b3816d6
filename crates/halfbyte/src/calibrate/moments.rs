//! What calibration needs to know of a layer's inputs.

use crate::dense::integer::{Lines, RUN, Right, add_product};
use crate::dense::panels::{PANEL, Panels};
use crate::error::{check_len, count_rows};
use crate::format::{Matrix, TASK_VALUES, nvfp4};
use crate::{Cpu, Error, Result};

/// Tokens that are added at once. Their products are read and written once for all of them.
pub(super) const CHUNK_TOKENS: usize = 4 * RUN;

/// The sum over tokens of the product of every two inputs, which is the Hessian of a layer's
/// squared error. It takes four bytes for each pair of inputs. The inputs are rounded to seven bits
/// first, which changes it by less than its damping does.
///
/// ```
/// # use halfbyte::calibrate::Moments;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let mut moments = Moments::new(2)?;
/// moments.add(&cpu, &[1.0, -2688.0, 3.0, 4.0])?;
/// assert_eq!((moments.columns(), moments.input_scale()), (2, Some(1.0)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Moments {
    /// Only the upper triangle is kept.
    pub(super) products: Panels,
    pub(super) tokens: usize,
    largest: f32,
}

impl Moments {
    /// No tokens yet, for a layer with `columns` inputs.
    pub fn new(columns: usize) -> Result<Self> {
        if columns == 0 {
            return Err(Error::Shape("a layer cannot have no inputs".into()));
        }
        Ok(Self { products: Panels::zeroed(columns, columns)?, tokens: 0, largest: 0.0 })
    }

    /// Adds inputs, with a row per token. They must be finite.
    pub fn add(&mut self, cpu: &Cpu, inputs: &[f32]) -> Result<()> {
        self.add_weighted(cpu, inputs, &[])
    }

    /// Adds inputs, each token's times its factor. With no factors, all count alike.
    #[doc(hidden)]
    pub fn add_weighted(&mut self, cpu: &Cpu, inputs: &[f32], factors: &[f32]) -> Result<()> {
        let columns = self.products.columns;
        let tokens = count_rows("the input", inputs.len(), columns)?;
        check_factors(factors, tokens)?;
        self.largest = self.largest.max(Matrix::new(inputs, tokens, columns)?.max_magnitude(cpu)?);
        self.tokens += tokens;
        for (index, chunk) in inputs.chunks(CHUNK_TOKENS * columns).enumerate() {
            let factors = factors.get(index * CHUNK_TOKENS..).unwrap_or_default();
            let right = Right::new(cpu, Lines::columns(chunk, columns, factors));
            add_product(cpu, &right.to_left(cpu), &right, true, &mut self.products);
        }
        Ok(())
    }

    /// The products on and above the diagonal, a row after another.
    #[doc(hidden)]
    pub fn to_triangle(&self) -> Vec<f32> {
        let columns = self.columns();
        let row = |row: usize| (row..columns).map(move |column| self.products.at(row, column));
        (0..columns).flat_map(row).collect()
    }

    /// The inverse of [`to_triangle`](Self::to_triangle), with each input times its factor. The
    /// fewer the `tokens` that it stands for, the more it is damped.
    #[doc(hidden)]
    pub fn from_triangle(triangle: &[f32], factors: &[f32], tokens: usize) -> Result<Self> {
        let columns = factors.len();
        let mut moments = Self { tokens, ..Self::new(columns)? };
        check_len("the triangle", triangle.len(), 1, columns * (columns + 1) / 2)?;
        let mut products = triangle.iter();
        let mut values = vec![0.0; columns.next_multiple_of(PANEL)];
        for (row, factor) in factors.iter().enumerate() {
            values[..row].fill(0.0);
            for ((other, value), product) in
                factors[row..].iter().zip(&mut values[row..]).zip(&mut products)
            {
                *value = product * factor * other;
            }
            moments.products.set_row(row, &values);
        }
        Ok(moments)
    }

    /// Adds the tokens that `other` has seen.
    #[doc(hidden)]
    pub fn merge(&mut self, cpu: &Cpu, other: &Self) -> Result<()> {
        self.add_scaled(cpu, other, 1.0, other.tokens)
    }

    /// Adds `prior` as though it had seen `tokens` tokens, so that an expert which saw few leans on
    /// its layer's statistics. A fraction of a token counts as a whole one, and the input scale
    /// covers the prior's inputs too. A prior without tokens adds nothing.
    #[doc(hidden)]
    pub fn add_prior(&mut self, cpu: &Cpu, prior: &Self, tokens: f32) -> Result<()> {
        if !(tokens.is_finite() && tokens >= 0.0) {
            return Err(Error::Setting(format!(
                "the prior counts as {tokens} tokens, but that must be finite and not negative"
            )));
        }
        let counted = if prior.tokens == 0 { 0 } else { tokens.ceil() as usize };
        self.add_scaled(cpu, prior, tokens / prior.tokens as f32, counted)
    }

    fn add_scaled(&mut self, cpu: &Cpu, other: &Self, factor: f32, tokens: usize) -> Result<()> {
        check_len("a row of the added moments", other.columns(), 1, self.columns())?;
        if tokens == 0 {
            return Ok(());
        }
        let sums = self.products.all_mut().as_flattened_mut().as_flattened_mut();
        cpu.pool.for_each_chunk(sums, TASK_VALUES, |start, sums| {
            for (sum, product) in sums.iter_mut().zip(&other.products.values()[start..]) {
                *sum += product * factor;
            }
        });
        self.tokens = self.tokens.saturating_add(tokens);
        self.largest = self.largest.max(other.largest);
        Ok(())
    }

    /// The number of tokens seen.
    #[doc(hidden)]
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.products.columns
    }

    /// The static global scale that W4A4 needs to hold every input seen, unless all were zero.
    pub fn input_scale(&self) -> Option<f32> {
        (self.largest > 0.0).then(|| nvfp4::global_scale(self.largest))
    }
}

pub(super) fn check_factors(factors: &[f32], tokens: usize) -> Result<()> {
    if factors.is_empty() {
        Ok(())
    } else {
        check_len("the list of factors", factors.len(), 1, tokens)
    }
}
