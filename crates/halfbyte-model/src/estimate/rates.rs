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
/// Each kind of work is timed in every round, so that no pause of the machine spoils all its tries.
const LEAST_ROUNDS: usize = 4;
const LEAST_TIME: Duration = Duration::from_secs(1);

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
        let rows = ROWS_PER_THREAD * cpu.threads();
        let mut rng = fastrand::Rng::with_seed(0);
        let mut draw =
            |rows: usize| Vec::from_iter((0..rows * COLUMNS).map(|_| rng.f32() - rng.f32()));
        let (weights, input) = (draw(rows), draw(TOKENS));
        let matrix = Matrix::new(&weights[..], rows, COLUMNS)?;
        let count = weights.len() as f64;
        let mut moments = Moments::new(COLUMNS)?;
        moments.add(cpu, &input)?;
        let trial = Encoding {
            scheme: Scheme::absmax(Levels::Int(4), 32),
            rule: ScaleRule::Max,
            clip: None,
        };
        let linear = Linear::from_packed(cpu, &encoding.encode(cpu, matrix, 0.0, None)?.0)?;
        let rough = RoughMatrix::new(cpu, &input, COLUMNS)?;
        let scratch = &mut Scratch::default();
        let mut output = vec![0.0; TOKENS * rows];
        let feedback = encoding.feedback(cpu, &moments)?;
        let trial_feedback = trial.feedback(cpu, &moments)?;
        let [forward, rough, factor, plain, steered, trial] = least_seconds([
            &mut || linear.forward(cpu, &input, &mut output, scratch),
            &mut || rough.multiply(cpu, &input).map(keep),
            &mut || encoding.feedback(cpu, &moments).map(keep),
            &mut || encoding.encode(cpu, matrix, 0.0, None).map(keep),
            &mut || encoding.encode(cpu, matrix, 0.0, Some(&feedback)).map(keep),
            &mut || trial.encode(cpu, matrix, 0.0, Some(&trial_feedback)).map(keep),
        ])?;
        Ok(Self {
            forward: forward / count / TOKENS as f64,
            rough: rough / (input.len() * TOKENS) as f64,
            factor: factor / (COLUMNS.pow(3) / 6) as f64,
            plain: plain / count,
            steered: steered / count,
            trial: trial / count,
        })
    }
}

/// Keeps the compiler from skipping the work.
fn keep<T>(result: T) {
    std::hint::black_box(result);
}

/// Each job's shortest time. Disturbances only ever add to it.
fn least_seconds<const JOBS: usize>(
    mut jobs: [&mut dyn FnMut() -> halfbyte::Result<()>; JOBS],
) -> Result<[f64; JOBS]> {
    let begun = Instant::now();
    let mut least = [f64::INFINITY; JOBS];
    let mut rounds = 0;
    while rounds < LEAST_ROUNDS || begun.elapsed() < LEAST_TIME {
        for (job, least) in jobs.iter_mut().zip(&mut least) {
            let start = Instant::now();
            job()?;
            *least = least.min(start.elapsed().as_secs_f64());
        }
        rounds += 1;
    }
    Ok(least)
}
