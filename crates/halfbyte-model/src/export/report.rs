//! What an export did.

use crate::architecture::WeightId;
use crate::plan::{Decision, Plan, Reason};
use crate::{Format, Layout, Quality};
use std::cmp::Reverse;

/// What [`quantize`](crate::quantize) or [`convert`](crate::convert) did. Sizes count the tensors' data.
///
/// ```
/// # use halfbyte_model::{Layout, Output, Report, convert};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/halfbyte-v1-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let folder = tempfile::tempdir()?;
/// let mut output = Output::new(folder.path().join("decoded"));
/// output.layout = Some(Layout::Dense);
/// let report: Report = convert(&cpu, &source, &output)?;
/// assert!(report.bytes_after > report.bytes_before);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The format of the quantized layers, apart from any that were overridden.
    pub format: Format,
    /// The layout that was written.
    pub layout: Layout,
    /// The size of the source.
    pub bytes_before: u64,
    /// The size of the output.
    pub bytes_after: u64,
    /// The part of `bytes_before` that was quantized.
    pub bytes_quantized: u64,
    /// The number of layers that were quantized. Each expert's matrices count.
    pub layers: usize,
    /// How many of those have each format, the commonest first.
    pub formats: Vec<(Format, usize)>,
    /// The number of weights that were clipped.
    pub outliers: usize,
    /// The name of each tensor that was copied unchanged, and the reason.
    pub skipped: Vec<(String, String)>,
    /// The name and format of each quantized embedding table and head.
    pub tables: Vec<(String, Format)>,
    /// The number of values in the output's tensors.
    pub weights: u64,
    /// The size of all the output's files.
    pub file_bytes: u64,
    /// Under a [`Budget`](crate::Budget): the KL that the mix was expected to have.
    pub estimated_kl: Option<f64>,
    /// The same for the best single format within the budget.
    pub uniform: Option<(Format, f64)>,
    /// What was measured on [`Output::evaluate`](crate::Output::evaluate).
    pub quality: Option<Quality>,
    /// For a dry run with calibration: the seconds that the real one would take on this machine.
    pub estimated_seconds: Option<f64>,
    /// The same for its peak memory, in bytes.
    pub estimated_memory: Option<u64>,
}

impl Report {
    /// `taken` are the items that the output holds.
    pub(super) fn new(plan: &Plan, taken: &[WeightId], bytes_after: u64) -> Self {
        let mut report = Self {
            format: plan.format,
            layout: plan.target.layout(),
            bytes_before: plan.inventory.bytes,
            bytes_after,
            bytes_quantized: 0,
            layers: 0,
            formats: vec![],
            outliers: plan.outliers(),
            skipped: vec![],
            tables: vec![],
            weights: 0,
            file_bytes: 0,
            estimated_kl: None,
            uniform: None,
            quality: None,
            estimated_seconds: None,
            estimated_memory: None,
        };
        for &id in taken {
            let item = plan.item(id);
            report.weights += item.weight.shape.iter().product::<usize>() as u64;
            match (&plan.decisions[id], plan.scheme(id)) {
                (Decision::Keep(Reason::NotAsked), _) => {}
                (Decision::Keep(reason), _) => {
                    report.skipped.push((item.weight.name.clone(), reason.to_string()))
                }
                (_, scheme) => {
                    report.bytes_quantized += item.bytes() as u64;
                    match scheme.map(|scheme| scheme.format()) {
                        Some(format) if item.weight.is_table() => {
                            report.tables.push((item.weight.name.clone(), format))
                        }
                        Some(format) => report.count(format, item.weight.members()),
                        None => {}
                    }
                }
            }
        }
        report.formats.sort_by_key(|&(_, count)| Reverse(count));
        report.skipped.sort();
        report
    }

    fn count(&mut self, format: Format, layers: usize) {
        self.layers += layers;
        match self.formats.iter_mut().find(|(known, _)| *known == format) {
            Some((_, count)) => *count += layers,
            None => self.formats.push((format, layers)),
        }
    }
}
