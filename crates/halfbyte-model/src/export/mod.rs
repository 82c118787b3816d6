//! Writes a model in any layout, a tensor at a time. The output appears whole or not at all.

mod card;
mod companions;
mod fit;
mod folder;
mod front_matter;
mod gguf;
mod output;
mod placement;
mod report;
mod sink;

pub(crate) use fit::{check_scheme, fits, objection};
pub(crate) use gguf::check_family;
pub use output::{Budget, Output};
pub use report::Report;

use crate::architecture::WeightId;
use crate::checkpoint::Quantized;
use crate::listing::Listing;
use crate::plan::{Decision, Plan};
use crate::staging::Staging;
use crate::work::lasting_folder;
use crate::{Layout, Quality, Recipe, Result, Scheme, Source};
use card::Card;
use halfbyte::Cpu;
use sink::{Piece, Sink};
use std::path::Path;

/// An output that is being written.
pub(crate) struct Export<'a> {
    source: &'a Source,
    output: &'a Output,
    plan: &'a Plan<'a>,
    // Dropped before the folder that holds its files.
    sink: Box<dyn Sink + 'a>,
    staging: Staging,
    /// A GGUF file has none.
    card: Option<Card>,
}

impl<'a> Export<'a> {
    /// Writes the headers. `scheme` is the one that the output's config names. A conversion
    /// has no recipe.
    pub(crate) fn start(
        source: &'a Source,
        output: &'a Output,
        plan: &'a Plan,
        scheme: Scheme,
        recipe: Option<&Recipe>,
    ) -> Result<Self> {
        fit::check(plan)?;
        fit::caveat(plan).inspect(|caveat| source.observer.notice(caveat));
        let target = output.resolve(source)?;
        let staging = match lasting_folder(&target) {
            work if output.resume && work.is_dir() => Staging::inside(&work, &target)?,
            _ => Staging::new(&target)?,
        };
        let sink: Box<dyn Sink> = match plan.target.layout() {
            Layout::Gguf => {
                Box::new(gguf::File::create(source, &staging.path(), output, plan, scheme)?)
            }
            _ => Box::new(folder::Folder::create(source, staging.path(), output, plan, scheme)?),
        };
        let is_folder = plan.target.layout() != Layout::Gguf;
        let card =
            is_folder.then(|| Card::new(source, output, recipe, &staging.path())).transpose()?;
        let export = Self { source, output, plan, sink, staging, card };
        if let Some(card) = &export.card {
            card.write(&export.staging.path(), &export.preview(), &output.path)?;
        }
        Ok(export)
    }

    /// The report that finishing would give.
    pub(crate) fn preview(&self) -> Report {
        let taken =
            Vec::from_iter((0..self.plan.decisions.len()).filter(|&id| self.sink.takes(id)));
        let writer = self.sink.writer();
        let mut report = Report::new(self.plan, &taken, writer.tensor_bytes());
        let spare =
            self.card.as_ref().and(self.output.evaluate.as_ref()).map_or(0, |_| card::SPARE_BYTES);
        report.file_bytes = size_on_disk(&self.staging.path()) + writer.pending_bytes() + spare;
        report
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
            let mut matrix = plan.matrix(cpu, id, member)?.expect("the item is quantized");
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

    /// Moves the output into place. Before that, `evaluate` may measure what lies at its path.
    pub(crate) fn finish(self, evaluate: impl FnOnce(&Path) -> Option<Quality>) -> Result<Report> {
        let (mut report, path) = (self.preview(), self.staging.path());
        self.sink.finish()?;
        report.quality = evaluate(&path);
        if let Some(card) = self.card.filter(|_| report.quality.is_some()) {
            card.write(&path, &report, &self.output.path)?;
        }
        report.file_bytes = size_on_disk(&path);
        // Something may have appeared there in the meantime.
        self.output.resolve(self.source)?;
        self.staging.commit()?;
        Ok(report)
    }
}

fn size_on_disk(path: &Path) -> u64 {
    match path.metadata() {
        Ok(file) if file.is_file() => file.len(),
        _ => Listing::of_folder(path, |_| None).files.values().sum(),
    }
}
