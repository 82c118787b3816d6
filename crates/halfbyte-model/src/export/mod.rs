//! Writes a model in any layout, a tensor at a time. The output appears whole or not at all.

mod companions;
mod folder;
mod gguf;
mod output;

pub use output::Output;

use crate::checkpoint::{Quantized, Sketch, Tensor};
use crate::quantize::names::is_transposed;
use crate::staging::Staging;
use crate::{Error, Layout, Result, Scheme, Source};
use halfbyte::Cpu;

/// All that an output will hold.
pub(crate) struct Manifest {
    pub(crate) layout: Layout,
    pub(crate) scheme: Scheme,
    pub(crate) layers: Vec<Sketch>,
    /// The tensors that are not quantized.
    pub(crate) others: Vec<Tensor>,
}

/// A file or folder whose headers are written, and whose tensors may come in any order.
trait Sink {
    fn put_layer(&mut self, cpu: &Cpu, layer: &Sketch, weights: &Quantized) -> Result<()>;
    fn put_tensor(&mut self, cpu: &Cpu, tensor: &Tensor) -> Result<()>;
    /// Returns the bytes of the tensors.
    fn finish(self: Box<Self>) -> Result<u64>;
}

/// An output that is being written.
pub(crate) struct Export<'a> {
    source: &'a Source,
    output: &'a Output,
    manifest: &'a Manifest,
    // Dropped before the folder that holds its files.
    sink: Box<dyn Sink + 'a>,
    staging: Staging,
}

impl<'a> Export<'a> {
    pub(crate) fn start(
        source: &'a Source,
        output: &'a Output,
        manifest: &'a Manifest,
    ) -> Result<Self> {
        manifest.check(source)?;
        manifest.objection(source).inspect(|why| source.observer.notice(why));
        let staging = Staging::new(&output.resolve(source)?)?;
        let sink: Box<dyn Sink> = match manifest.layout {
            Layout::Gguf => {
                Box::new(gguf::File::create(source, &staging.path(), output, manifest)?)
            }
            _ => Box::new(folder::Folder::create(source, staging.path(), output, manifest)?),
        };
        Ok(Self { source, output, manifest, sink, staging })
    }

    pub(crate) fn put_layer(&mut self, cpu: &Cpu, module: &str, weights: &Quantized) -> Result<()> {
        let layer = self.manifest.layers.iter().find(|layer| layer.module == module);
        self.sink.put_layer(cpu, layer.expect("the layer was declared"), weights)
    }

    pub(crate) fn put_tensor(&mut self, cpu: &Cpu, tensor: &Tensor) -> Result<()> {
        self.sink.put_tensor(cpu, tensor)
    }

    /// Moves the output into place, and returns the bytes of its tensors.
    pub(crate) fn finish(self) -> Result<u64> {
        let bytes = self.sink.finish()?;
        // Something may have appeared there in the meantime.
        self.output.resolve(self.source)?;
        self.staging.commit().map(|()| bytes)
    }
}

impl Manifest {
    /// Why the layout, if it was not asked for, should give way to halfbyte's own.
    pub(crate) fn objection(&self, source: &Source) -> Option<String> {
        if self.has_conv1d(source) && !self.layout.holds_conv1d() {
            return Some(format!("{} cannot hold Conv1D layers", self.layout.name()));
        }
        let block = self
            .scheme
            .blocks
            .filter(|_| self.layout == Layout::Bitsandbytes)?
            .block_len(usize::MAX);
        let Sketch { module, .. } =
            self.layers.iter().find(|layer| !layer.shape.1.is_multiple_of(block))?;
        Some(format!(
            "on a CPU, bitsandbytes 0.50 misreads {module}, whose width does not divide by {block}"
        ))
    }

    fn has_conv1d(&self, source: &Source) -> bool {
        self.layers.iter().any(|layer| is_transposed(&source.config.values, &layer.module))
    }

    fn has_input_scales(&self) -> bool {
        self.layers.iter().any(|layer| layer.has_input_scale)
    }

    fn check(&self, source: &Source) -> Result<()> {
        let (layout, multiple) = (self.layout, self.layout.width_multiple(self.scheme));
        check_scheme(layout, self.scheme)?;
        let ragged = self.layers.iter().find(|layer| !layer.shape.1.is_multiple_of(multiple));
        let plain = self.layers.iter().find(|layer| !layer.has_input_scale);
        let misfit = if self.has_conv1d(source) && !layout.holds_conv1d() {
            "Conv1D layers".into()
        } else if let Some(Sketch { module, shape, .. }) = ragged {
            format!("{module}, whose width {} does not divide by {multiple}", shape.1)
        } else if let Some(layer) = plain.filter(|_| layout.fuses() && self.has_input_scales()) {
            format!("{}, which has no input scale although others do", layer.module)
        } else {
            return Ok(());
        };
        let name = layout.name();
        Err(Error::Unsupported(format!("{name} cannot hold {misfit}; use --layout halfbyte")))
    }
}

pub(crate) fn check_scheme(layout: Layout, scheme: Scheme) -> Result<()> {
    if layout.holds(scheme) {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "{} cannot hold these {} codes, but only {}; quantize the original to that, or use \
         --layout halfbyte",
        layout.name(),
        scheme.format.name(),
        layout.repertoire()
    )))
}
