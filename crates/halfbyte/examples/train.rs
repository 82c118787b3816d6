//! Trains a small network to fit sin(3x)·cos(2y), with Avalanche4Bit on plain slices.

use halfbyte::optim::{Avalanche, Outcome, Parameter, Shape, State, Update, step};
use halfbyte::{Cpu, Result};

const HIDDEN: usize = 256;
/// x, y and a constant 1 that serves as the bias.
const INPUTS: usize = 3;
const BATCH: usize = 64;
const STEPS: usize = 2000;

struct Layer {
    shape: Shape,
    weights: Vec<f32>,
    gradient: Vec<f32>,
    state: State,
}

impl Layer {
    fn new(rows: usize, columns: usize, rng: &mut fastrand::Rng) -> Result<Self> {
        let shape = Shape::matrix(rows, columns);
        let weights =
            (0..rows * columns).map(|_| (2.0 * rng.f32() - 1.0) / (columns as f32).sqrt());
        let state = State::new(Avalanche::default(), shape)?;
        Ok(Self { shape, weights: weights.collect(), gradient: vec![0.0; rows * columns], state })
    }

    fn update(&mut self, id: u64, settings: Avalanche) -> Result<Update<'_>> {
        let parameter = Parameter::new(id, self.shape, &mut self.weights[..], &self.gradient[..]);
        Update::new(settings, parameter, self.state.as_mut())
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds one example's share of the gradient, and returns its squared error.
fn backpropagate(first: &mut Layer, second: &mut Layer, input: [f32; INPUTS]) -> f32 {
    let hidden: Vec<_> =
        first.weights.chunks(INPUTS).map(|row| dot(row, &input).max(0.0)).collect();
    let error = dot(&second.weights, &hidden) - (3.0 * input[0]).sin() * (2.0 * input[1]).cos();
    let slope = 2.0 * error / BATCH as f32;
    for (unit, &activation) in
        hidden.iter().enumerate().filter(|(_, activation)| **activation > 0.0)
    {
        second.gradient[unit] += slope * activation;
        for (gradient, x) in first.gradient[unit * INPUTS..].iter_mut().zip(input) {
            *gradient += slope * second.weights[unit] * x;
        }
    }
    error * error
}

fn main() -> Result<()> {
    let (cpu, mut rng) = (Cpu::from_env(None)?, fastrand::Rng::with_seed(0));
    let mut first = Layer::new(HIDDEN, INPUTS, &mut rng)?;
    let mut second = Layer::new(1, HIDDEN, &mut rng)?;
    let mut settings = Avalanche::default();
    for number in 0..=STEPS {
        first.gradient.fill(0.0);
        second.gradient.fill(0.0);
        let inputs = (0..BATCH).map(|_| [2.0 * rng.f32() - 1.0, 2.0 * rng.f32() - 1.0, 1.0]);
        let loss: f32 = inputs.map(|input| backpropagate(&mut first, &mut second, input)).sum();
        if number % 500 == 0 {
            println!("step {number}: loss {:.5}", loss / BATCH as f32);
        }
        settings.lr = 0.02 * (1.0 - number as f64 / STEPS as f64);
        let updates = vec![first.update(0, settings)?, second.update(1, settings)?];
        if step(&cpu, updates).contains(&Outcome::BadGradient) {
            eprintln!("step {number} met a gradient that is not finite");
        }
    }
    Ok(())
}
