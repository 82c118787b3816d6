//! Writes a model in any layout, a tensor at a time. The output appears whole or not at all.

mod companions;
mod fit;
mod folder;
mod gguf;
mod output;
mod placement;
mod report;
mod sink;

pub(crate) use fit::{check_scheme, fits, objection};
pub(crate) use gguf::check_family;
pub use output::Output;
pub use report::Report;

use crate::architecture::WeightId;
use crate::checkpoint::Quantized;
use crate::plan::{Decision, Plan};
use crate::staging::Staging;
use crate::{Layout, Result, Scheme, Source};
use halfbyte::Cpu;
use sink::{Piece, Sink};

/// An output that is being written.
pub(crate) struct Export<'a> {
    source: &'a Source,
    output: &'a Output,
    plan: &'a Plan<'a>,
    // Dropped before the folder that holds its files.
    sink: Box<dyn Sink + 'a>,
    staging: Staging,
}

impl<'a> Export<'a> {
    /// Writes the headers. `scheme` is the one that the output's config names.
    pub(crate) fn start(
        source: &'a Source,
        output: &'a Output,
        plan: &'a Plan,
        scheme: Scheme,
    ) -> Result<Self> {
        fit::check(plan)?;
        fit::caveat(plan).inspect(|caveat| source.observer.notice(caveat));
        let staging = Staging::new(&output.resolve(source)?)?;
        let sink: Box<dyn Sink> = match plan.target.layout() {
            Layout::Gguf => {
                Box::new(gguf::File::create(source, &staging.path(), output, plan, scheme)?)
            }
            _ => Box::new(folder::Folder::create(source, staging.path(), output, plan, scheme)?),
        };
        Ok(Self { source, output, plan, sink, staging })
    }

    /// Writes all of an item without calibration. Under W4A4, it needs an `input_scale`.
    pub(crate) fn put_item(
        &mut self,
        cpu: &Cpu,
        id: WeightId,
        input_scale: Option<f32>,
    ) -> Result<()> {
        let plan = self.plan;
        if !self.sink.takes(id) {
            return Ok(());
        } else if let Decision::Keep(_) = plan.decisions[id] {
            return self.sink.put_unquantized(cpu, id);
        }
        // Other libraries' layouts have tensors that describe a whole matrix.
        if let Some(slabs) = plan.slabs(id).filter(|_| !plan.target.layout().is_linear_only()) {
            return slabs.into_iter().try_for_each(|rows| {
                let piece = Piece { weight: id, member: 0, first_row: rows.start };
                let packed = plan.slab(cpu, id, rows)?.1.expect("the table is quantized");
                self.sink.put(cpu, piece, &Quantized { packed, input_scale: None })
            });
        }
        for member in 0..plan.item(id).weight.members() {
            let mut matrix = plan.matrix(cpu, id, member, None)?.expect("the item is quantized");
            matrix.input_scale = matrix.input_scale.or(input_scale);
            self.put_matrix(cpu, id, member, &matrix)?;
        }
        Ok(())
    }

    pub(crate) fn put_matrix(
        &mut self,
        cpu: &Cpu,
        weight: WeightId,
        member: usize,
        matrix: &Quantized,
    ) -> Result<()> {
        self.sink.put(cpu, Piece { weight, member, first_row: 0 }, matrix)
    }

    /// Moves the output into place.
    pub(crate) fn finish(self) -> Result<Report> {
        let taken =
            Vec::from_iter((0..self.plan.decisions.len()).filter(|&id| self.sink.takes(id)));
        let bytes = self.sink.finish()?;
        // Something may have appeared there in the meantime.
        self.output.resolve(self.source)?;
        self.staging.commit()?;
        Ok(Report::new(self.plan, &taken, bytes))
    }
}
