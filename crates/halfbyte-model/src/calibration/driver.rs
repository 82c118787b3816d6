//! Passes the sample through the decoder a layer at a time. Each product is quantized just before
//! it runs, so every layer sees what the quantized layers before it make.

use super::guide::Guide;
use super::journal::Journal;
use super::study;
use super::tap::{Consumer, Quantizer};
use crate::decoder::{Forward, Loader, Model, Pass, Recorder, Rows, Sequence, Span, explain};
use crate::observer::summarize;
use crate::work::Work;
use crate::{Effort, Result, Scheme};
use halfbyte::calibrate::Moments;
use halfbyte::linear::Scratch;

/// A sample, and all that has been learned from it before any weight is rounded.
pub(crate) struct Calibrator<'a> {
    pub(crate) windows: Vec<Vec<u32>>,
    pub(crate) effort: Effort,
    work: &'a Work,
}

/// One pass over the layers.
struct Run<'a> {
    windows: &'a [Vec<u32>],
    /// Whether layers make up for the errors of those before them.
    follows_original: bool,
    journal: Journal<'a>,
    task: String,
}

impl<'a> Calibrator<'a> {
    /// At high effort, this folds scales into the inventory's tensors.
    pub(crate) fn new(
        loader: Loader,
        windows: Vec<Vec<u32>>,
        effort: Effort,
        work: &'a Work,
    ) -> Result<Self> {
        if effort == Effort::High {
            study::run(loader, &windows, work)?;
        }
        Ok(Self { windows, effort, work })
    }

    /// Returns the model without its tables, and leaves the head's feedback in the plan. With a
    /// `consumer`, it keeps no product either, so that memory holds one layer at a time.
    pub(crate) fn calibrate(
        &self,
        loader: Loader,
        task: String,
        consumer: Option<Consumer>,
    ) -> Result<Model> {
        let follows_original = self.effort == Effort::High;
        let journal = Journal { work: self.work, name: "final" };
        self.run(loader, Run { windows: &self.windows, follows_original, journal, task }, consumer)
    }

    /// A quicker pass on half of the sample, whose weights differ by their rounding errors alone.
    pub(crate) fn try_out(&self, loader: Loader, task: String, consumer: Consumer) -> Result<()> {
        let windows = &self.windows[..self.windows.len().div_ceil(2)];
        let journal = Journal { work: self.work, name: "trial" };
        self.run(loader, Run { windows, follows_original: false, journal, task }, Some(consumer))
            .map(drop)
    }

    fn run(&self, loader: Loader, run: Run, consumer: Option<Consumer>) -> Result<Model> {
        let Run { windows, follows_original, journal, task } = run;
        let cpu = loader.cpu;
        let spec = &**loader.spec;
        let scratch = &mut Scratch::default();
        let (mut model, mut original) = (loader.skeleton()?, loader.skeleton()?);
        windows.iter().try_for_each(|tokens| model.check_tokens(tokens))?;
        let keeps_products = consumer.is_none();
        let mut quantizer = Quantizer::new(loader, journal, task, consumer);
        let reference = loader.reference_plan()?;
        let reference = Loader { plan: &reference, ..loader };

        let mut sequences = Sequence::for_windows(spec, windows)?;
        let mut rows = Rows::default();
        let forward = &mut Forward { cpu, model: &model, scratch, tap: Some(&mut quantizer) };
        let mut pass = Pass::start(forward, Span::whole(spec, &mut sequences, windows), &mut rows)?;
        let mut sequences = Sequence::for_windows(spec, windows)?;
        let mut rows = Rows::default();
        let tap = &mut Recorder { loader: reference, recording: None };
        let forward = &mut Forward { cpu, model: &original, scratch, tap: Some(tap) };
        let spans = Span::whole(spec, &mut sequences, windows);
        let mut leader =
            follows_original.then(|| Pass::start(forward, spans, &mut rows)).transpose()?;

        let (first_layer, finished) =
            journal.restore([&mut pass].into_iter().chain(&mut leader))?;
        finished.into_iter().try_for_each(|id| quantizer.replay(id))?;
        for layer in first_layer..spec.layers.len() {
            let guide =
                (self.effort == Effort::High).then(|| Guide::read(self.work, layer)).transpose()?;
            quantizer.begin_layer(layer, guide);
            if let Some(leader) = &mut leader {
                let tap =
                    &mut Recorder { loader: reference, recording: Some(&mut quantizer.original) };
                leader.layer_once(
                    &mut Forward { cpu, model: &original, scratch, tap: Some(tap) },
                    layer,
                )?;
                original.unload_products();
            }
            pass.layer_once(
                &mut Forward { cpu, model: &model, scratch, tap: Some(&mut quantizer) },
                layer,
            )?;
            if !keeps_products {
                model.unload_products();
            }
            if spec.can_start_at(layer + 1) {
                journal.save(layer + 1, &quantizer.finished, [&pass].into_iter().chain(&leader))?;
            }
        }
        let input = pass.head_input(&mut Forward { cpu, model: &model, scratch, tap: None })?;
        quantizer.remarks.extend(prepare_head(loader, input)?);
        summarize(loader.observer, "", quantizer.remarks);
        Ok(model)
    }
}

/// Leaves the head's feedback in the plan, and returns any remark on it.
fn prepare_head(loader: Loader, input: &[f32]) -> Result<Option<(String, String)>> {
    let spec = loader.spec;
    let head = spec.head.table.unwrap_or(spec.embedding.table);
    // At eight bits, feedback has nothing to gain.
    let Some(encoding) =
        loader.plan.encoding(head).filter(|encoding| encoding.scheme != Scheme::Q8_0)
    else {
        return Ok(None);
    };
    let mut moments = Moments::new(spec.hidden)?;
    moments.add(loader.cpu, input).map_err(explain)?;
    let feedback = encoding.feedback(loader.cpu, &moments)?;
    let remark = feedback.shortfall().map(|why| (spec.weights[head].stem.clone(), why.to_string()));
    loader.plan.head_feedback.get_or_init(|| (head, feedback));
    Ok(remark)
}
