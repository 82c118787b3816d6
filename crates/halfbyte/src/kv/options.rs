//! What a cache holds, and how it rounds it.

use crate::cpu::simd::LANES;
use crate::{Error, Result};

/// The sizes of one layer's keys and values.
///
/// ```
/// # use halfbyte::kv::{LayerCache, Options, Shape};
/// let shape = Shape { batch: 4, heads: 8, head_size: 128 };
/// assert_eq!(LayerCache::new(shape, &Options::new(4, 4))?.view().shape(), shape);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// Sequences, which all have the same length.
    pub batch: usize,
    /// Key-value heads.
    pub heads: usize,
    /// Channels in a head.
    pub head_size: usize,
}

impl Shape {
    pub(super) fn check(self) -> Result<()> {
        let limits = [
            ("batch", self.batch, 1 << 20),
            ("number of heads", self.heads, 1 << 16),
            ("head size", self.head_size, 1 << 12),
        ];
        match limits.into_iter().find(|&(_, size, limit)| !(1..=limit).contains(&size)) {
            Some((name, size, limit)) => Err(Error::Shape(format!(
                "the cache's {name} is {size}, but must be from 1 to {limit}"
            ))),
            None => Ok(()),
        }
    }

    /// The values of one token of one sequence.
    pub(super) fn token_len(self) -> usize {
        self.heads * self.head_size
    }

    /// The head size as stored, in whole vectors.
    pub(super) fn channels(self) -> usize {
        self.head_size.next_multiple_of(LANES)
    }
}

/// Which values share a scale. In a cache, computed scales are also per page and head.
///
/// ```
/// # use halfbyte::kv::{Options, Per};
/// let options = Options::new(4, 4);
/// assert_eq!((options.keys.per, options.values.per), (Per::Channel, Per::Token));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Per {
    /// One scale for each channel, across tokens.
    Channel,
    /// One scale for each token, across channels.
    Token,
    /// One scale for all.
    Tensor,
}

/// Scales chosen in advance: a value is `(code − zero point) × scale`.
///
/// ```
/// # use halfbyte::kv::{Per, Quantized, Scales, Scheme};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// let mut scheme = Scheme::new(8, Per::Tensor);
/// scheme.symmetric = true;
/// scheme.fixed = Some(Scales { scales: vec![0.5], zero_points: None });
/// assert_eq!(Quantized::encode(&cpu, matrix, &scheme)?.scales(), [0.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Scales {
    /// One for each group that [`Per`] names, or one for all.
    pub scales: Vec<f32>,
    /// Likewise. Only asymmetric schemes have them.
    pub zero_points: Option<Vec<f32>>,
}

impl Scales {
    fn overflows(&self) -> bool {
        let largest = |values: &[f32]| values.iter().fold(0.0, |most, value| value.abs().max(most));
        let farthest = largest(self.zero_points.as_deref().unwrap_or_default()) + 255.0;
        (farthest * largest(&self.scales)).is_infinite()
    }
}

/// How keys or values are rounded.
///
/// ```
/// # use halfbyte::kv::{LayerCache, Options, Per, Scheme, Shape};
/// let mut options = Options::new(4, 4);
/// options.keys = Scheme::new(8, Per::Token);
/// let cache = LayerCache::new(Shape { batch: 1, heads: 1, head_size: 16 }, &options)?;
/// assert_eq!(cache.key_bits(), 8);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Scheme {
    /// 4 or 8. A cache also takes 16, which is half precision without scales.
    pub bits: u32,
    /// Which values share a scale.
    pub per: Per,
    /// Whether codes lie evenly around zero. Otherwise they span the values' own range.
    pub symmetric: bool,
    /// `None` computes the scales from the values.
    pub fixed: Option<Scales>,
}

impl Scheme {
    /// Asymmetric, with computed scales.
    pub fn new(bits: u32, per: Per) -> Self {
        Self { bits, per, symmetric: false, fixed: None }
    }

    /// The steps from the lowest code to the highest.
    pub(super) fn steps(&self) -> f32 {
        ((1 << self.bits) - 1 - i32::from(self.symmetric)) as f32
    }

    /// Checks the fixed scales against the number of groups.
    pub(super) fn check_scales(&self, groups: usize) -> Result<()> {
        let Some(Scales { scales, zero_points }) = &self.fixed else { return Ok(()) };
        if self.symmetric && zero_points.is_some() {
            return Err(Error::Setting(
                "a symmetric scheme has no zero point; drop it, or turn `symmetric` off".into(),
            ));
        }
        for (name, given) in [("scale", Some(scales)), ("zero_point", zero_points.as_ref())] {
            if let Some(len) = given.map(Vec::len).filter(|&len| len != 1 && len != groups) {
                let per = format!("{:?}", self.per).to_lowercase();
                return Err(Error::Shape(format!(
                    "`{name}` has {len} values, but per {per} there are {groups}; \
                     give that many, or one for all"
                )));
            }
        }
        if let Some(scale) = scales.iter().find(|scale| !(scale.is_normal() && **scale > 0.0)) {
            return Err(Error::Scale(format!("`scale` must be positive and finite, not {scale}")));
        }
        match zero_points.iter().flatten().find(|zero| !zero.is_finite()) {
            Some(zero) => Err(Error::Scale(format!("`zero_point` must be finite, not {zero}"))),
            None => Ok(()),
        }
    }

    fn check_for_cache(&self, default: Per, head_size: usize) -> Result<()> {
        let refuse = |problem: &str| Err(Error::Setting(problem.into()));
        match (self.bits, &self.fixed) {
            (16, _) if *self != Self::new(16, default) => {
                refuse("16 bits have no scales; drop their options, or use 4 or 8 bits")
            }
            (4 | 8, Some(_)) if self.per == Per::Token => {
                refuse("scales per token cannot be fixed in advance; use one per channel or tensor")
            }
            (4 | 8, Some(Scales { zero_points: None, .. })) if !self.symmetric => refuse(
                "a fixed asymmetric scale needs a `zero_point`; give one, or set `symmetric`",
            ),
            (4 | 8, Some(fixed)) if fixed.overflows() => {
                refuse("the fixed scale gives values beyond the range of f32; use a smaller one")
            }
            (4 | 8 | 16, _) => {
                self.check_scales(if self.per == Per::Channel { head_size } else { 1 })
            }
            (bits, _) => refuse(&format!("`bits` is {bits}, but must be 4, 8 or 16")),
        }
    }
}

/// The settings of a cache.
///
/// ```
/// # use halfbyte::kv::{Options, Shape, estimate};
/// let (shape, mut options) = (Shape { batch: 1, heads: 1, head_size: 64 }, Options::new(8, 4));
/// let whole = estimate(shape, &options, 8192)?;
/// options.window = Some(1024);
/// assert!(estimate(shape, &options, 8192)?.bytes < whole.bytes / 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Per channel by default, since a few key channels are much larger than the rest.
    pub keys: Scheme,
    /// Per token by default. Asymmetric values per token are rotated where that shrinks their ranges.
    pub values: Scheme,
    /// Whether keys of the default scheme get more bits if a large rotating offset would drown
    /// them. See [`LayerCache::key_bits`](super::LayerCache::key_bits).
    pub widen_keys: bool,
    /// How many of the latest tokens a query sees, itself included. Older pages are freed.
    pub window: Option<usize>,
    /// The most tokens that a sequence may reach.
    pub capacity: Option<usize>,
}

impl Options {
    /// The default schemes at these widths, without a window or a capacity.
    pub fn new(key_bits: u32, value_bits: u32) -> Self {
        Self {
            keys: Scheme::new(key_bits, Per::Channel),
            values: Scheme::new(value_bits, Per::Token),
            widen_keys: true,
            window: None,
            capacity: None,
        }
    }

    pub(super) fn check(&self, shape: Shape) -> Result<()> {
        shape.check()?;
        let sides = [("keys", &self.keys, Per::Channel), ("values", &self.values, Per::Token)];
        for (name, scheme, default) in sides {
            let checked = scheme.check_for_cache(default, shape.head_size);
            checked.map_err(|error| Error::Setting(format!("for the cache's {name}, {error}")))?;
        }
        for (name, limit) in [("window", self.window), ("capacity", self.capacity)] {
            if limit == Some(0) {
                return Err(Error::Setting(format!("the cache's {name} must be at least 1")));
            }
        }
        Ok(())
    }

    pub(super) fn check_capacity(&self, tokens: usize) -> Result<()> {
        match self.capacity.filter(|&capacity| tokens > capacity) {
            Some(capacity) => Err(Error::Shape(format!(
                "{tokens} tokens exceed the cache's capacity of {capacity}; raise it or crop first"
            ))),
            None => Ok(()),
        }
    }
}
