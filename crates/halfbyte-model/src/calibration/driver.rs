//! Passes the sample through the decoder a layer at a time. At each tap it quantizes the product
//! that is about to run, so every layer sees what the quantized layers before it make.

use super::experts::ExpertInputs;
use crate::architecture::{MatrixRef, Product, ProductId};
use crate::checkpoint::Quantized;
use crate::decoder::{
    Forward, Loader, Model, Pass, Rows, Sequence, Span, Tap, explain, stored_bytes,
};
use crate::observer::{Task, summarize};
use crate::{Result, Scheme};
use halfbyte::calibrate::{Feedback, Moments};
use halfbyte::format::{Matrix, Nvfp4};
use halfbyte::kv;
use halfbyte::linear::{Linear, Routing, Scratch};

/// Experts with up to so many inputs take a thread each. Wider ones would take too much memory.
const MAX_PARALLEL_WIDTH: usize = 4096;
/// Experts that are in memory at once, for each thread.
const EXPERTS_PER_THREAD: usize = 4;
const NEVER_ROUTED: &str =
    "no calibration token was routed to it, so it leans on its layer's inputs";

/// Takes each quantized matrix as soon as it is ready.
type Consumer<'a> = &'a mut dyn FnMut(MatrixRef, &Quantized) -> Result<()>;

/// Returns the model without its tables, and leaves the head's feedback in the plan. With a `consumer`, it keeps no product either, so that
/// memory holds one layer at a time.
pub(crate) fn calibrate(
    loader: Loader,
    windows: &[Vec<u32>],
    task: String,
    consumer: Option<Consumer>,
) -> Result<Model> {
    let (cpu, spec) = (loader.cpu, &**loader.spec);
    let mut model = loader.skeleton()?;
    let start_sequence = |tokens: &Vec<u32>| {
        model.check_tokens(tokens)?;
        let mut sequence = Sequence::new(spec, &kv::Options::new(16, 16))?;
        sequence.aim_at(spec, tokens.len());
        Ok(sequence)
    };
    let mut sequences = windows.iter().map(start_sequence).collect::<Result<Vec<_>>>()?;
    let pairs = sequences.iter_mut().zip(windows);
    let spans = pairs.map(|(sequence, tokens)| Span::new(spec, sequence, tokens, tokens.len()));

    let keeps_products = consumer.is_none();
    let consumer = match consumer {
        Some(consumer) => consumer,
        None => &mut |_, _: &Quantized| Ok(()),
    };
    let total = stored_bytes(loader.plan, &spec.products) as u64;
    let task = Task::start(loader.observer, task, total);
    let mut tap = Calibrator { loader, consumer, task, remarks: vec![], expert_inputs: None };
    let (rows, scratch) = (&mut Rows::default(), &mut Scratch::default());
    let forward = &mut Forward { cpu, model: &model, scratch, tap: Some(&mut tap) };
    let mut pass = Pass::start(forward, spans.collect(), rows)?;
    for layer in 0..spec.layers.len() {
        pass.layer(&mut Forward { cpu, model: &model, scratch, tap: Some(&mut tap) }, layer)?;
        pass.spans.iter_mut().for_each(|span| span.sequence.release(layer));
        if !keeps_products {
            model.products.iter_mut().for_each(|product| drop(product.take()));
        }
    }
    // At eight bits, feedback has nothing to gain.
    let head = spec.head.table.unwrap_or(spec.embedding.table);
    if let Some(encoding) = loader.plan.encoding(head).filter(|own| own.scheme != Scheme::Q8_0) {
        let mut moments = Moments::new(spec.hidden)?;
        let input = pass.head_input(&Forward { cpu, model: &model, scratch, tap: None })?;
        moments.add(cpu, input).map_err(explain)?;
        let feedback = encoding.feedback(cpu, &moments)?;
        let remark = feedback.shortfall().map(|shortfall| shortfall.to_string());
        tap.remarks.extend(remark.map(|remark| (spec.weights[head].stem.clone(), remark)));
        loader.plan.head_feedback.get_or_init(|| (head, feedback));
    }
    summarize(loader.observer, "", tap.remarks);
    Ok(model)
}

struct Calibrator<'a, 'b> {
    loader: Loader<'a>,
    consumer: Consumer<'b>,
    task: Task<'a>,
    /// Modules, each with something that the user should know about it.
    remarks: Vec<(String, String)>,
    /// What the current mixture's first product has left for its second.
    expert_inputs: Option<ExpertInputs>,
}

/// A matrix that is ready to run.
struct Rounded {
    matrix: MatrixRef,
    quantized: Option<Quantized>,
    linear: Linear,
    remark: Option<String>,
}

impl Tap for Calibrator<'_, '_> {
    fn before(
        &mut self,
        model: &Model,
        id: ProductId,
        input: &[f32],
        routing: Option<&Routing>,
    ) -> Result<()> {
        let loader = self.loader;
        let product = &loader.spec.products[id.0];
        let linears = match routing {
            None => self.round_dense(product, input)?,
            Some(routing) => self.round_experts(model, id, input, routing)?,
        };
        let layers = loader.layers(product, linears, &mut self.remarks)?;
        model.products[id.0].get_or_init(|| layers);
        self.task.advance(stored_bytes(loader.plan, std::slice::from_ref(product)));
        Ok(())
    }
}

impl Calibrator<'_, '_> {
    fn round_dense(&mut self, product: &Product, input: &[f32]) -> Result<Vec<Linear>> {
        let loader = self.loader;
        let moments = || {
            let mut moments = Moments::new(product.inputs)?;
            moments.add(loader.cpu, input).map_err(explain)?;
            Ok(moments)
        };
        let input_scale = input_scale(loader, product, input)?;
        let mut linears = Vec::new();
        self.deliver(round(loader, &product.matrices, moments, input_scale)?, &mut linears)?;
        Ok(linears)
    }

    fn round_experts(
        &mut self,
        model: &Model,
        id: ProductId,
        input: &[f32],
        routing: &Routing,
    ) -> Result<Vec<Linear>> {
        let (loader, cpu) = (self.loader, self.loader.cpu);
        let product = &loader.spec.products[id.0];
        let input_scale = input_scale(loader, product, input)?;
        let inputs = match self.expert_inputs.take() {
            None => ExpertInputs::first(cpu, id, product, input)?,
            Some(inputs) => inputs.second(),
        };
        let round_expert = |(expert, matrices): (usize, &[MatrixRef])| {
            let moments = || inputs.moments(cpu, model, routing, expert, input);
            let mut rounded = round(loader, matrices, moments, input_scale)?;
            if routing.rows(expert).is_empty() && rounded[0].quantized.is_some() {
                rounded[0].remark = Some(NEVER_ROUTED.into());
            }
            Result::Ok(rounded)
        };
        let experts = product.matrices.chunks(product.matrices.len() / product.experts);
        let is_parallel = product.inputs <= MAX_PARALLEL_WIDTH;
        let at_once = if is_parallel { EXPERTS_PER_THREAD * cpu.threads() } else { 1 };
        let mut linears = Vec::new();
        for group in Vec::from_iter(experts.enumerate()).chunks(at_once) {
            let results = match group {
                &[expert] => vec![round_expert(expert)],
                _ => cpu.map(group.iter().copied(), round_expert),
            };
            results.into_iter().try_for_each(|rounded| self.deliver(rounded?, &mut linears))?;
        }
        self.expert_inputs = inputs.is_first().then_some(inputs);
        Ok(linears)
    }

    fn deliver(&mut self, rounded: Vec<Rounded>, linears: &mut Vec<Linear>) -> Result<()> {
        for Rounded { matrix, quantized, linear, remark } in rounded {
            let module = || self.loader.spec.weights[matrix.weight].module(matrix.member);
            self.remarks.extend(remark.map(|remark| (module(), remark)));
            if let Some(quantized) = quantized {
                (self.consumer)(matrix, &quantized)?;
            }
            linears.push(linear);
        }
        Ok(())
    }
}

/// The global scale of a product's input under W4A4. All experts of a layer share it.
fn input_scale(loader: Loader, product: &Product, input: &[f32]) -> Result<Option<f32>> {
    if !product.matrices.iter().any(|matrix| loader.plan.gets_input_scale(matrix.weight)) {
        return Ok(None);
    }
    let input = Matrix::new(input, input.len() / product.inputs, product.inputs)?;
    let largest = input.max_magnitude(loader.cpu).map_err(explain)?;
    Ok(Some(if largest > 0.0 { Nvfp4::global_scale_for(largest) } else { 1.0 }))
}

/// Quantizes matrices that read one input, whose `moments` are computed only if needed.
fn round(
    loader: Loader,
    matrices: &[MatrixRef],
    moments: impl FnOnce() -> Result<Moments>,
    input_scale: Option<f32>,
) -> Result<Vec<Rounded>> {
    let (cpu, plan) = (loader.cpu, loader.plan);
    let is_encoded = matrices.iter().any(|matrix| plan.encoding(matrix.weight).is_some());
    let moments = is_encoded.then(moments).transpose()?;
    // Formats with the same blocks share their feedback.
    let mut latest: Option<(Option<usize>, Feedback)> = None;
    let mut rounded = Vec::new();
    for &matrix in matrices {
        let mut remark = None;
        if let Some((encoding, moments)) = plan.encoding(matrix.weight).zip(moments.as_ref()) {
            let block = encoding.searched_block(moments.columns());
            latest.take_if(|(known, _)| *known != block);
            if latest.is_none() {
                let feedback = encoding.feedback(cpu, moments)?;
                remark = feedback.shortfall().map(|shortfall| shortfall.to_string());
                latest = Some((block, feedback));
            }
        }
        let feedback = latest.as_ref().map(|(_, feedback)| feedback);
        let mut quantized = plan.matrix(cpu, matrix.weight, matrix.member, feedback)?;
        if let Some(quantized) = quantized.as_mut().filter(|_| plan.gets_input_scale(matrix.weight))
        {
            quantized.input_scale = input_scale;
        }
        let linear = loader.linear(matrix, quantized.as_ref())?;
        rounded.push(Rounded { matrix, quantized, linear, remark });
    }
    Ok(rounded)
}
