//! Layers whose tiles lie in someone else's memory, such as a PyTorch tensor.
//!
//! The bytes are the layer's factor and then its buffers, each starting on a cache line. They are
//! no stored format, and may change with any release.
#![allow(unsafe_code)]

use super::{Compute, Linear, Weights};
use crate::cpu::CACHE_LINE;
use crate::format::Blockwise;
use crate::{Error, Result};
use std::marker::PhantomData;
use std::ops::{Deref, Range};

/// Given a buffer's bytes, says where the copy of its owner finds them.
pub(super) type Locate<'a> = dyn FnMut(&[u8]) -> &'static [u8] + 'a;

/// All of a quantized layer but its bytes. Layers of one format and shape share it.
#[derive(Debug)]
pub struct Blueprint {
    /// Its buffers are empty.
    layer: Linear,
    buffers: Vec<Range<usize>>,
    len: usize,
    weight_bytes: usize,
}

/// A layer that reads borrowed bytes.
#[derive(Debug)]
pub struct BorrowedLinear<'a>(Linear, PhantomData<&'a [u8]>);

impl Deref for BorrowedLinear<'_> {
    type Target = Linear;

    fn deref(&self) -> &Linear {
        &self.0
    }
}

impl Blueprint {
    /// Describes `layer`, without its bias.
    pub fn of(layer: &Linear) -> Result<Self> {
        let mut buffers = Vec::new();
        let mut len = CACHE_LINE;
        let empty = layer.relocated(&mut |bytes| {
            buffers.push(len..len + bytes.len());
            len += bytes.len().next_multiple_of(CACHE_LINE);
            &[]
        })?;
        Ok(Self { layer: empty, buffers, len, weight_bytes: layer.weight_bytes() })
    }

    /// The bytes that a layer takes, padding included.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The layer's [`Linear::weight_bytes`].
    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// Copies `layer` to `bytes`, which must be as long as its blueprint says.
    pub fn store(layer: &Linear, bytes: &mut [u8]) -> Result<()> {
        let blueprint = Self::of(layer)?;
        blueprint.check_len(bytes)?;
        bytes[..size_of::<f32>()].copy_from_slice(&layer.factor.to_ne_bytes());
        let mut places = blueprint.buffers.into_iter();
        let copied = layer.relocated(&mut |buffer| {
            bytes[places.next().unwrap_or_default()].copy_from_slice(buffer);
            &[]
        });
        copied.map(drop)
    }

    /// The layer that was stored in `bytes`, which must start on a cache line.
    pub fn borrow<'a>(&self, bytes: &'a [u8], compute: Compute) -> Result<BorrowedLinear<'a>> {
        self.check_len(bytes)?;
        if !bytes.as_ptr().addr().is_multiple_of(CACHE_LINE) {
            return Err(Error::Shape("a layer's bytes must start on a cache line".into()));
        }
        // SAFETY: only the layer keeps these references. It cannot be cloned or moved out of the
        // result, which lives no longer than `bytes`.
        let bytes: &'static [u8] = unsafe { &*std::ptr::from_ref(bytes) };
        let mut places = self.buffers.iter().cloned();
        let mut layer = self.layer.relocated(&mut |_| &bytes[places.next().unwrap_or_default()])?;
        layer.factor = bytemuck::pod_read_unaligned(&bytes[..size_of::<f32>()]);
        Ok(BorrowedLinear(layer.with_compute(compute)?, PhantomData))
    }

    fn check_len(&self, bytes: &[u8]) -> Result<()> {
        crate::error::check_len("the layer's storage", bytes.len(), 1, self.len)
    }
}

impl Linear {
    fn relocated(&self, locate: &mut Locate) -> Result<Self> {
        let weights = match &self.weights {
            Weights::Nvfp4(tiles) => Weights::Nvfp4(tiles.relocated(locate)),
            Weights::Mxfp4(tiles) => Weights::Mxfp4(tiles.relocated(locate)),
            Weights::Bytes(tiles) => Weights::Bytes(tiles.relocated(locate)),
            Weights::Planes(tiles) => Weights::Planes(tiles.relocated(locate)),
            // These decode value by value, beside which a copy costs little.
            Weights::Ragged(matrix) => Weights::Ragged(Blockwise {
                codes: locate(&matrix.codes).into(),
                lows: locate(&matrix.lows).into(),
                highs: locate(&matrix.highs).into(),
                ..*matrix
            }),
            Weights::Split(_) | Weights::F32(_) | Weights::F16(_) | Weights::Bf16(_) => {
                return Err(Error::Setting(
                    "only layers from packed weights have a blueprint".into(),
                ));
            }
        };
        Ok(Self { weights, bias: Vec::new(), ..*self })
    }
}
