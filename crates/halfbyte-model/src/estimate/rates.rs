//! How fast this machine does each kind of calibration's work, timed on a small made-up layer.

use crate::{Encoding, Result, Scheme};
use halfbyte::calibrate::{Moments, RoughMatrix};
use halfbyte::format::{Levels, Matrix};
use halfbyte::linear::{Linear, Scratch};
use halfbyte::{Cpu, ScaleRule};
use std::time::{Duration, Instant};

/// Wide enough for every format's blocks, and for the kernels to reach their speed.
const COLUMNS: usize = 1024;
const ROWS_PER_THREAD: usize = 192;
const TOKENS: usize = 1024;
const LEAST_TIME: Duration = Duration::from_millis(60);

/// Seconds for a unit of each.
pub(super) struct Rates {
    /// A multiplication in a quantized layer.
    pub(super) forward: f64,
    /// A multiplication in seven bits.
    pub(super) rough: f64,
    /// A multiplication in a Cholesky factorization.
    pub(super) factor: f64,
    /// A weight that is rounded plainly, and one that is rounded under feedback.
    pub(super) plain: f64,
    pub(super) steered: f64,
    /// The same for the integers in which a mix is tried out.
    pub(super) trial: f64,
}

impl Rates {
    pub(super) fn measure(cpu: &Cpu, encoding: &Encoding) -> Result<Self> {
        let (rows, mut rng) = (ROWS_PER_THREAD * cpu.threads(), fastrand::Rng::with_seed(0));
        let mut draw =
            |rows: usize| Vec::from_iter((0..rows * COLUMNS).map(|_| rng.f32() - rng.f32()));
        let (weights, input) = (draw(rows), draw(TOKENS));
        let (matrix, count) = (Matrix::new(&weights[..], rows, COLUMNS)?, weights.len() as f64);
        let mut moments = Moments::new(COLUMNS)?;
        moments.add(cpu, &input)?;
        let under_feedback = |encoding: &Encoding| {
            let feedback = encoding.feedback(cpu, &moments)?;
            Result::Ok(time(|| encoding.encode(cpu, matrix, 0.0, Some(&feedback)))? / count)
        };
        let trial = Encoding {
            scheme: Scheme::absmax(Levels::Int(4), 32),
            rule: ScaleRule::Max,
            clip: None,
        };
        let linear = Linear::from_packed(cpu, &encoding.encode(cpu, matrix, 0.0, None)?.0)?;
        let (rough, scratch) = (RoughMatrix::new(cpu, &input, COLUMNS)?, &mut Scratch::default());
        let mut output = vec![0.0; TOKENS * rows];
        Ok(Self {
            forward: time(|| linear.forward(cpu, &input, &mut output, scratch))?
                / count
                / TOKENS as f64,
            rough: time(|| rough.multiply(cpu, &input))? / (input.len() * TOKENS) as f64,
            factor: time(|| encoding.feedback(cpu, &moments))? / (COLUMNS.pow(3) / 6) as f64,
            plain: time(|| encoding.encode(cpu, matrix, 0.0, None))? / count,
            steered: under_feedback(encoding)?,
            trial: under_feedback(&trial)?,
        })
    }
}

/// The median of several runs.
fn time<T>(mut run: impl FnMut() -> halfbyte::Result<T>) -> Result<f64> {
    let (begun, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || begun.elapsed() < LEAST_TIME {
        let start = Instant::now();
        std::hint::black_box(run()?);
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64())
}
