//! Optimizer steps on plain slices.
//!
//! ```
//! use halfbyte::Cpu;
//! use halfbyte::optim::{Avalanche, Outcome, Parameter, Shape, State, Update, step};
//!
//! let cpu = Cpu::from_env(None)?;
//! let (method, shape) = (Avalanche::default(), Shape::matrix(4, 8));
//! let (mut weights, gradient) = ([1.0f32; 32], [0.5f32; 32]);
//! let mut state = State::new(method, shape)?;
//!
//! let parameter = Parameter::new(0, shape, &mut weights[..], &gradient[..]);
//! let outcomes = step(&cpu, vec![Update::new(method, parameter, state.as_mut())?]);
//! assert_eq!(outcomes, [Outcome::Stepped]);
//! assert!((weights[0] - 0.99899).abs() < 1e-6);
//! # Ok::<(), halfbyte::Error>(())
//! ```
//!
//! A step works through a parameter in spans that stay in the L1 cache. Each span's gradient and
//! momentum are widened to `f32`, so a rule is written once for every type and layout. Every
//! operation rounds alike everywhere, so a step gives the same bits on every instruction set.

mod adamw;
mod avalanche;
mod gradient;
mod momentum;
mod muon;
mod noise;
mod parameter;
mod span;
mod state;
mod strides;
mod transpose;
mod weights;

pub use adamw::AdamW;
pub use avalanche::{Avalanche, Rule};
pub use muon::{Coefficients, Muon, RateAdjustment, newton_schulz};
pub use parameter::{Parameter, Shape};
pub use state::{State, StateMut, StateSizes};

use crate::{Cpu, Error, Result};
use muon::Workspaces;

/// An update rule with its settings.
///
/// ```
/// # use halfbyte::optim::{Avalanche, Method};
/// let mut settings = Avalanche::default();
/// settings.lr = -1.0;
/// assert!(Method::from(settings).check().is_err());
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Method {
    /// A factored second moment and 4-bit momentum.
    Avalanche(Avalanche),
    /// Orthogonalized momentum, for matrices.
    Muon(Muon),
    /// Both moments in full.
    AdamW(AdamW),
}

macro_rules! into_method {
    ($($name:ident),+) => {$(
        impl From<$name> for Method {
            fn from(settings: $name) -> Self {
                Self::$name(settings)
            }
        }
    )+};
}
into_method!(Avalanche, Muon, AdamW);

impl Method {
    /// Refuses settings that are out of range.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Avalanche(settings) => settings.check(),
            Self::Muon(settings) => settings.check(),
            Self::AdamW(settings) => settings.check(),
        }
    }

    /// The buffers that a parameter of this shape needs.
    pub fn state_sizes(&self, shape: Shape) -> Result<StateSizes> {
        self.check()?;
        shape.check()?;
        Ok(match self {
            Self::Avalanche(settings) => settings.state_sizes(shape),
            Self::Muon(settings) => settings.state_sizes(shape)?,
            Self::AdamW(_) => AdamW::state_sizes(shape),
        })
    }
}

/// One parameter's step, checked and ready to take.
///
/// ```
/// # use halfbyte::optim::{Avalanche, Parameter, Shape, State, Update};
/// let (method, shape) = (Avalanche::default(), Shape::Vector(2));
/// let (mut weights, mut state) = ([1f32; 2], State::new(method, shape)?);
/// let too_short = Parameter::new(0, shape, &mut weights[..], &[0.5f32][..]);
/// assert!(Update::new(method, too_short, state.as_mut()).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Update<'a> {
    method: Method,
    parameter: Parameter<'a>,
    state: StateMut<'a>,
}

impl<'a> Update<'a> {
    /// Checks the settings and every size. Nothing changes until [`step`].
    pub fn new(
        method: impl Into<Method>,
        parameter: Parameter<'a>,
        state: StateMut<'a>,
    ) -> Result<Self> {
        let method = method.into();
        state.check(method.state_sizes(parameter.shape)?)?;
        parameter.check()?;
        Ok(Self { method, parameter, state })
    }

    fn take(self, cpu: &Cpu, workspaces: &Workspaces) -> Outcome {
        let Self { method, parameter, mut state } = self;
        let number = state.steps.saturating_add(1);
        let outcome = match method {
            _ if parameter.shape.len() == 0 => Outcome::Stepped,
            Method::Avalanche(rule) => rule.step(cpu, parameter, number, &mut state),
            Method::Muon(rule) => rule.step(cpu, parameter, number, &mut state, workspaces),
            Method::AdamW(rule) => rule.step(cpu, parameter, number, &mut state),
        };
        if outcome == Outcome::Stepped {
            *state.steps = number;
        }
        outcome
    }
}

/// What a step did to one parameter.
///
/// ```
/// # use halfbyte::optim::{Avalanche, Outcome, Parameter, Shape, State, Update, step};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let (method, shape) = (Avalanche::default(), Shape::Vector(2));
/// let (mut weights, mut state) = ([1f32; 2], State::new(method, shape)?);
/// let parameter = Parameter::new(0, shape, &mut weights[..], &[0.5, f32::NAN][..]);
/// let outcomes = step(&cpu, vec![Update::new(method, parameter, state.as_mut())?]);
/// assert_eq!((outcomes[0], weights), (Outcome::BadGradient, [1.0; 2]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The weights and the state moved on.
    Stepped,
    /// Neither changed, because the gradient holds a NaN, an infinity, or values too large to
    /// square.
    BadGradient,
}

/// Takes every update, and returns their outcomes in order.
///
/// ```
/// # use halfbyte::optim::{AdamW, Outcome, Parameter, Shape, State, Update, step};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let (method, shape) = (AdamW::default(), Shape::Vector(2));
/// let (mut weights, mut state) = ([0f32; 2], State::new(method, shape)?);
/// let parameter = Parameter::new(0, shape, &mut weights[..], &[0.5f32, -0.5][..]);
/// let outcomes = step(&cpu, vec![Update::new(method, parameter, state.as_mut())?]);
/// assert!(outcomes == [Outcome::Stepped] && weights[0] < 0.0 && weights[1] > 0.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a bad gradient is skipped, and the user should hear of it"]
pub fn step(cpu: &Cpu, updates: Vec<Update>) -> Vec<Outcome> {
    // A parameter is fastest on one thread, in whose cache it stays between passes. Only one that
    // would keep the other threads waiting is shared out.
    let len = |update: &Update| update.parameter.shape.len();
    let limit = updates.iter().map(len).sum::<usize>() / (16 * cpu.threads());
    let mut outcomes = vec![Outcome::Stepped; updates.len()];
    let (large, small): (Vec<_>, Vec<_>) =
        updates.into_iter().zip(&mut outcomes).partition(|(update, _)| len(update) > limit);
    let workspaces = Workspaces::default();
    let take = |(update, outcome): (Update, &mut Outcome)| *outcome = update.take(cpu, &workspaces);
    large.into_iter().for_each(take);
    cpu.pool.map(small, take);
    outcomes
}

fn require(valid: bool, name: &str, value: impl std::fmt::Debug, range: &str) -> Result<()> {
    if valid {
        return Ok(());
    }
    Err(Error::Setting(format!("{name} is {value:?}, but must be {range}")))
}

fn check_rate(name: &str, value: f64) -> Result<()> {
    require((0.0..=f32::MAX.into()).contains(&value), name, value, "finite and at least 0")
}

fn check_epsilon(eps: f64) -> Result<()> {
    require(eps > 0.0 && eps <= f32::MAX.into(), "eps", eps, "finite and above 0")
}

fn check_decay(name: &str, value: f64) -> Result<()> {
    require((0.0..1.0).contains(&value), name, value, "at least 0 and below 1")
}

/// Turns a moving average of `steps` values that started at zero into a mean, as a divisor.
fn bias_correction(decay: f64, steps: u64) -> f64 {
    1.0 - decay.powf(steps as f64)
}
