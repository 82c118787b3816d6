//! A fused NVFP4 layer, such as q/k/v, that is loaded one shard at a time.

use super::{Compute, Linear};
use crate::format::Nvfp4;
use crate::{Cpu, Error, Result};

/// The shards of a fused layer. Each keeps its own weight scale.
///
/// ```
/// # use halfbyte::linear::Shards;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// let mut shards = Shards::new(32, &[2, 2]);
/// shards.load(&cpu, 1, &nvfp4, None)?;
/// shards.load(&cpu, 0, &nvfp4, None)?;
/// assert_eq!(shards.finish()?.len(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Shards {
    columns: usize,
    widths: Vec<usize>,
    loaded: Vec<Option<(Linear, Option<f32>)>>,
}

impl Shards {
    /// Expects a shard with `columns` inputs for each number of outputs in `widths`.
    pub fn new(columns: usize, widths: &[usize]) -> Self {
        Self { columns, widths: widths.into(), loaded: widths.iter().map(|_| None).collect() }
    }

    /// Sets one shard. An `input_scale` asks for W4A4.
    pub fn load(
        &mut self,
        cpu: &Cpu,
        index: usize,
        weights: &Nvfp4,
        input_scale: Option<f32>,
    ) -> Result<()> {
        let Some(&width) = self.widths.get(index) else {
            return Err(Error::Shape(format!(
                "there is no shard {index} among {}",
                self.widths.len()
            )));
        };
        if weights.shape() != (width, self.columns) {
            let given = weights.shape();
            let wanted = (width, self.columns);
            return Err(Error::Shape(format!("shard {index} has shape {given:?}, not {wanted:?}")));
        }
        input_scale.map(Nvfp4::check_global_scale).transpose()?;
        self.loaded[index] = Some((Linear::from_nvfp4(cpu, weights)?, input_scale));
        Ok(())
    }

    /// The layers to pass to [`forward_stacked`](super::forward_stacked) or
    /// [`forward_swiglu`](super::forward_swiglu). They share the largest input scale.
    pub fn finish(self) -> Result<Vec<Linear>> {
        if let Some(index) = self.loaded.iter().position(Option::is_none) {
            return Err(Error::Shape(format!("shard {index} was never loaded; load every shard")));
        }
        let (layers, scales): (Vec<_>, Vec<_>) = self.loaded.into_iter().flatten().unzip();
        let largest = scales.iter().flatten().copied().reduce(f32::max);
        if let Some(index) = scales.iter().position(Option::is_none).filter(|_| largest.is_some()) {
            let problem = format!("shard {index} has no input scale; give one to all or to none");
            return Err(Error::Scale(problem));
        }
        let compute = largest.map_or(Compute::Int8, |input_scale| Compute::Nvfp4 { input_scale });
        layers.into_iter().map(|layer| layer.with_compute(compute)).collect()
    }
}
