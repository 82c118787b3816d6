//! Scales input channels, and folds the inverse into the norm or the rows that make them. The model
//! computes what it did, and the channels that matter get finer steps. The idea is that of AWQ
//! (<https://arxiv.org/abs/2306.00978>).

use super::channels::ChannelCosts;
use crate::Result;
use crate::architecture::guess::is_cache_scale;
use crate::architecture::{
    Attention, Epilogue, FeedForward, GateRows, KeysAndValues, MatrixRef, Mixer, Mlp, NormId,
    ProductId, Role, SharedExpert, Spec, WeightId,
};
use crate::checkpoint::Factors;
use crate::decoder::Loader;
use crate::plan::{Decision, Reason};
use halfbyte::ops::Activation;
use std::collections::BTreeMap;

/// No factor is further from 1 than this, which keeps block scales and half precision in range.
const LIMIT: f32 = 8.0;

pub(super) struct Fold {
    /// The product, and any expert, whose input has the channels.
    pub(super) input: (ProductId, Option<usize>),
    /// All that reads them.
    readers: Vec<MatrixRef>,
    /// The channel that each of their columns reads.
    channels: Vec<usize>,
    source: Source,
    /// Whether the channels are an MLP's hidden ones, which hardly correlate.
    pub(super) is_hidden: bool,
}

enum Source {
    Norm(NormId),
    /// A row for each channel.
    Rows(MatrixRef, Vec<usize>),
}

/// All that a layer's structure and tensors allow.
pub(super) fn list(loader: Loader, index: usize) -> Vec<Fold> {
    let spec = &**loader.spec;
    let layer = &loader.spec.layers[index];
    let (before_mixer, before_mlp) = (layer.norms.before_mixer, layer.norms.before_feed_forward);
    let mut folds = match &layer.mixer {
        Mixer::Attention(mixer) => {
            // A checkpoint's scale for cached values would no longer fit them.
            let mut extras = loader.plan.inventory.extras().iter();
            let has_cache_scales = extras.any(|item| is_cache_scale(&item.weight.name));
            let values = into_values(spec, mixer)
                .filter(|_| !spec.shares_cache_of(index) && !has_cache_scales);
            [into_norm(spec, before_mixer, &[mixer.input])].into_iter().chain(values).collect()
        }
        Mixer::Convolution(mixer) => {
            let gates = rows_of(spec, mixer.input, spec.hidden..2 * spec.hidden);
            let output = Fold { source: gates, ..into_norm(spec, before_mixer, &[mixer.output]) };
            vec![into_norm(spec, before_mixer, &[mixer.input]), output]
        }
        Mixer::DeltaNet(mixer) => {
            vec![
                into_norm(spec, before_mixer, &[mixer.input]),
                into_norm(spec, mixer.norm, &[mixer.output]),
            ]
        }
    };
    let (readers, mlps) = match &layer.feed_forward {
        FeedForward::Dense(mlp) => (vec![mlp.up], vec![(*mlp, false)]),
        FeedForward::Experts(experts) => match experts.shared {
            None => (vec![experts.mlp.up, experts.router], vec![(experts.mlp, true)]),
            Some(SharedExpert::Gated { mlp, gate }) => (
                vec![experts.mlp.up, experts.router, mlp.up, gate],
                vec![(experts.mlp, true), (mlp, false)],
            ),
            Some(SharedExpert::Normalized { mlp, before_experts, .. }) => {
                folds.push(into_norm(spec, before_experts, &[experts.mlp.up]));
                (vec![mlp.up], vec![(experts.mlp, true), (mlp, false)])
            }
        },
    };
    folds.push(into_norm(spec, before_mlp, &readers));
    for (mlp, is_routed) in mlps {
        let experts = 0..spec.products[mlp.up.0].experts;
        folds.extend(experts.filter_map(|expert| into_up(spec, mlp, is_routed.then_some(expert))));
    }
    folds.retain(|fold| fold.is_possible(loader));
    folds
}

fn into_norm(spec: &Spec, norm: NormId, products: &[ProductId]) -> Fold {
    let readers = products.iter().flat_map(|id| &spec.products[id.0].matrices).copied();
    let channels =
        (0..spec.products[products[0].0].inputs).map(|column| column % spec.norms[norm.0].width);
    Fold {
        input: (products[0], None),
        readers: readers.collect(),
        channels: channels.collect(),
        source: Source::Norm(norm),
        is_hidden: false,
    }
}

fn into_values(spec: &Spec, attention: &Attention) -> Option<Fold> {
    if attention.keys_and_values != KeysAndValues::Projected || attention.value_norm.is_some() {
        return None;
    }
    let heads = attention.heads;
    let end = spec.products[attention.input.0].outputs;
    let group = heads.queries / heads.keys * heads.size;
    let channels = (0..heads.queries * heads.size)
        .map(|column| column / group * heads.size + column % heads.size);
    Some(Fold {
        input: (attention.output, None),
        readers: spec.products[attention.output.0].matrices.clone(),
        channels: channels.collect(),
        source: rows_of(spec, attention.input, end - heads.keys * heads.size..end),
        is_hidden: false,
    })
}

fn into_up(spec: &Spec, mlp: Mlp, expert: Option<usize>) -> Option<Fold> {
    let up = &spec.products[mlp.up.0];
    let index = expert.unwrap_or(0);
    let rows = match up.epilogue {
        Epilogue::None | Epilogue::Gelu | Epilogue::Gated(_, Activation::ClampedSwiglu { .. }) => {
            return None;
        }
        Epilogue::Gated(GateRows::Apart, _) => (0..up.outputs).step_by(1),
        Epilogue::Gated(GateRows::FirstHalf, _) => (up.outputs..2 * up.outputs).step_by(1),
        Epilogue::Gated(GateRows::Even, _) => (1..2 * up.outputs).step_by(2),
    };
    let matrix = up.matrices[(index + 1) * (up.matrices.len() / up.experts) - 1];
    Some(Fold {
        input: (mlp.down, expert),
        readers: vec![spec.products[mlp.down.0].matrices[index]],
        channels: (0..up.outputs).collect(),
        source: Source::Rows(matrix, rows.collect()),
        is_hidden: true,
    })
}

/// The rows that give some of a product's outputs. They lie in one matrix.
fn rows_of(spec: &Spec, id: ProductId, outputs: std::ops::Range<usize>) -> Source {
    let mut first = 0;
    for &matrix in &spec.products[id.0].matrices {
        let rows = spec.weights[matrix.weight].matrix_shape().0;
        if outputs.start < first + rows {
            return Source::Rows(matrix, outputs.map(|output| output - first).collect());
        }
        first += rows;
    }
    unreachable!("a product has a row for each output")
}

impl Fold {
    /// Stored codes cannot be scaled, and a layer that was skipped stays as it is.
    fn is_possible(&self, loader: Loader) -> bool {
        let plan = loader.plan;
        let has_floats =
            |id: WeightId| plan.item(id).dense().is_some_and(|tensor| tensor.is_float());
        let may_change = |matrix: &MatrixRef| {
            let is_skipped = plan.item(matrix.weight).weight.role == Role::Linear
                && matches!(&plan.decisions[matrix.weight], Decision::Keep(reason) if *reason != Reason::Affordable);
            has_floats(matrix.weight) && !is_skipped
        };
        let has_source = match &self.source {
            Source::Norm(norm) => loader.spec.norms[norm.0].gain.is_some_and(has_floats),
            Source::Rows(matrix, _) => may_change(matrix),
        };
        has_source && self.readers.iter().all(may_change)
    }

    /// The factor on each channel's weights. All are 1 unless the held-out tokens gain too.
    pub(super) fn choose(&self, loader: Loader, costs: &ChannelCosts) -> Result<Vec<f32>> {
        let mut powers = vec![0.0; self.channels.len()];
        for matrix in
            self.readers.iter().filter(|matrix| loader.plan.encoding(matrix.weight).is_some())
        {
            let weights = loader.plan.item(matrix.weight).values(loader.cpu, matrix.member)?;
            for row in weights.floats().to_f32().chunks(powers.len()) {
                powers.iter_mut().zip(row).for_each(|(power, weight)| *power += weight * weight);
            }
        }
        let [training, held_out, powers] =
            [&costs.training, &costs.held_out, &powers].map(|columns| self.by_channel(columns));
        let factors = judged(&training, &held_out, &powers, costs.confidence);
        self.representable(loader, factors)
    }

    fn by_channel(&self, columns: &[f32]) -> Vec<f32> {
        let mut sums = vec![0.0; self.channels.iter().max().map_or(0, |last| last + 1)];
        self.channels.iter().zip(columns).for_each(|(&channel, value)| sums[channel] += value);
        sums
    }

    /// Moves the factors so that a norm's new gains are exact in their type.
    fn representable(&self, loader: Loader, mut factors: Vec<f32>) -> Result<Vec<f32>> {
        let Source::Norm(norm) = self.source else { return Ok(factors) };
        let norm = &loader.spec.norms[norm.0];
        let tensor = loader.plan.item(norm.gain.expect("the fold is possible")).tensor();
        let stored = tensor.values(0..tensor.len())?;
        let gains =
            Vec::from_iter(stored.floats().to_f32().iter().map(|stored| stored + norm.offset));
        let wanted = gains.iter().zip(&factors).map(|(gain, factor)| gain / factor - norm.offset);
        let rounded = stored.in_own_type(wanted.collect()).floats().to_f32();
        for ((factor, gain), rounded) in factors.iter_mut().zip(gains).zip(rounded) {
            *factor = Some(gain / (rounded + norm.offset))
                .filter(|exact| exact.is_normal())
                .unwrap_or(1.0);
        }
        Ok(factors)
    }

    /// Multiplies the gradients of a matrix's rows as folding `factors` into them does.
    pub(super) fn scale_gradients(
        &self,
        factors: &[f32],
        matrix: MatrixRef,
        gradients: &mut [f32],
    ) {
        if let Source::Rows(producer, rows) = &self.source
            && (producer.weight, producer.member) == (matrix.weight, matrix.member)
        {
            rows.iter().zip(factors).for_each(|(&row, factor)| gradients[row] *= factor);
        }
    }
}

fn judged(training: &[f32], held_out: &[f32], powers: &[f32], confidence: f32) -> Vec<f32> {
    let factors = balance(training, powers, confidence);
    let plain = vec![1.0; powers.len()];
    let is_worse = loss(held_out, powers, &factors) > loss(held_out, powers, &plain);
    if is_worse { plain } else { factors }
}

/// What rounding costs: the errors grow with the scaled weights, and meet the scaled inputs.
fn loss(costs: &[f32], powers: &[f32], factors: &[f32]) -> f64 {
    let sum = |values: &[f32], exponent: i32| -> f64 {
        let scaled = values.iter().zip(factors);
        scaled.map(|(&value, &factor)| f64::from(value) * f64::from(factor).powi(exponent)).sum()
    };
    sum(costs, -2) * sum(powers, 2)
}

/// The factors with the least [`loss`]. With a `confidence` below 1, they stay nearer to 1.
fn balance(costs: &[f32], powers: &[f32], confidence: f32) -> Vec<f32> {
    let ratios = Vec::from_iter(costs.iter().zip(powers).map(|(cost, power)| cost / power));
    let mut usable = Vec::from_iter(ratios.iter().copied().filter(|ratio| ratio.is_normal()));
    usable.sort_by(f32::total_cmp);
    let factor = |ratio: &f32| match usable.get(usable.len() / 2) {
        Some(median) if ratio.is_normal() => {
            (ratio / median).powf(0.25 * confidence).clamp(LIMIT.recip(), LIMIT)
        }
        _ => 1.0,
    };
    ratios.iter().map(factor).collect()
}

/// From now on, the inventory gives the layer's tensors with these factors in them.
pub(super) fn apply(loader: Loader, folds: &[Fold], factors: &[Vec<f32>]) {
    let weights = &loader.spec.weights;
    let mut all = BTreeMap::new();
    for (fold, factors) in folds.iter().zip(factors) {
        for reader in &fold.readers {
            let scaled = all
                .entry(reader.weight)
                .or_insert_with(|| Factors::of_matrix(&weights[reader.weight]));
            let columns = scaled.columns[reader.member * fold.channels.len()..].iter_mut();
            columns.zip(&fold.channels).for_each(|(column, &channel)| *column *= factors[channel]);
        }
        let (matrix, vectors, rows) = match &fold.source {
            Source::Norm(norm) => {
                let norm = &loader.spec.norms[norm.0];
                (
                    None,
                    [norm.gain.map(|id| (id, norm.offset)), norm.bias.map(|id| (id, 0.0))],
                    (0..norm.width).collect(),
                )
            }
            Source::Rows(matrix, rows) => {
                let first = matrix.member * weights[matrix.weight].matrix_shape().0;
                (
                    Some(matrix.weight),
                    [matrix.bias.map(|id| (id, 0.0)), None],
                    Vec::from_iter(rows.iter().map(|row| first + row)),
                )
            }
        };
        let divide = |scaled: &mut Factors| {
            rows.iter().zip(factors).for_each(|(&row, factor)| scaled.rows[row] /= factor)
        };
        matrix.inspect(|&id| {
            divide(all.entry(id).or_insert_with(|| Factors::of_matrix(&weights[id])))
        });
        for (id, offset) in vectors.into_iter().flatten() {
            let scaled = all.entry(id).or_insert_with(|| Factors::of_vector(&weights[id]));
            scaled.offset = offset;
            divide(scaled);
        }
    }
    all.into_iter().for_each(|(id, factors)| loader.plan.item(id).rescale(factors));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_give_way_where_held_out_tokens_disagree() {
        let training = [16.0, 1.0, 1.0];
        let powers = [1.0; 3];
        assert_eq!(judged(&training, &[9.0, 1.0, 2.0], &powers, 1.0), [2.0, 1.0, 1.0]);
        assert_eq!(judged(&training, &[1.0, 16.0, 1.0], &powers, 1.0), [1.0; 3]);
    }
}
