//! Gradients through the mixers that keep a state of fixed size.

use super::layer::Backward;
use super::{columns, join, sigmoid, times};
use crate::Result;
use crate::architecture::{DeltaNet, GatedConvolution};
use crate::decoder::recurrent::softplus;
use halfbyte::ops::{Activation, ShortConv, Strided, gate_backward};

impl Backward<'_> {
    pub(super) fn convolution(
        &mut self,
        mixer: &GatedConvolution,
        gradient: Vec<f32>,
    ) -> Result<Vec<f32>> {
        let width = self.model.spec.hidden;
        let convolution = &self.model.convolutions[mixer.convolution.0];
        let of_mixed = self.product(mixer.output, gradient)?;
        let projected = self.outputs(mixer.input)?;
        let mut of_projected = Vec::with_capacity(projected.len());
        for (sequence, of_mixed) in
            self.sequences(&projected).into_iter().zip(self.sequences(&of_mixed))
        {
            let [b, c, x] = [0, 1, 2]
                .map(|third| columns(sequence, 3 * width, third * width..(third + 1) * width));
            let gated = Strided { values: &times(&b, &x), stride: width };
            let of_c = times(of_mixed, &self.filter(convolution, gated)?);
            let of_gated = convolution.backward(self.cpu, gated, &times(of_mixed, &c))?;
            of_projected.extend(join(
                &[&times(&of_gated, &x), &of_c, &times(&of_gated, &b)],
                b.len() / width,
            ));
        }
        self.product(mixer.input, of_projected)
    }

    pub(super) fn delta_net(&mut self, mixer: &DeltaNet, gradient: Vec<f32>) -> Result<Vec<f32>> {
        let of_mixed = self.product(mixer.output, gradient)?;
        let projected = self.outputs(mixer.input)?;
        let mut of_projected = Vec::with_capacity(projected.len());
        for (sequence, of_mixed) in
            self.sequences(&projected).into_iter().zip(self.sequences(&of_mixed))
        {
            of_projected.extend(self.delta_sequence(mixer, sequence, of_mixed)?);
        }
        self.product(mixer.input, of_projected)
    }

    fn delta_sequence(
        &self,
        mixer: &DeltaNet,
        projected: &[f32],
        of_mixed: &[f32],
    ) -> Result<Vec<f32>> {
        let (cpu, model, rule) = (self.cpu, self.model, mixer.rule);
        let convolution = &model.convolutions[mixer.convolution.0];
        let norm = model.norm(mixer.norm);
        let heads = rule.value_heads;
        let width = rule.value_heads * rule.value_size;
        let stride = model.spec.products[mixer.input.0].outputs;
        let edges = [0, stride - width - 2 * heads, stride - 2 * heads, stride - heads, stride];
        let [unfiltered, mut gates, strengths, mut steps] =
            [0, 1, 2, 3].map(|part| columns(projected, stride, edges[part]..edges[part + 1]));

        let unfiltered = Strided { values: &unfiltered, stride: edges[1] };
        let qkv = self.filter(convolution, unfiltered)?;
        let beta = Vec::from_iter(strengths.into_iter().map(sigmoid));
        let rates = model.vectors[&mixer.log_rates].iter().cycle().map(|log_rate| -log_rate.exp());
        let biases = model.vectors[&mixer.step_biases].iter().cycle();
        steps.iter_mut().zip(biases).for_each(|(step, bias)| *step += bias);
        let log_decay = Vec::from_iter(
            steps.iter().zip(rates.clone()).map(|(&step, rate)| rate * softplus(step)),
        );
        let mut output = vec![0.0; of_mixed.len()];
        rule.apply(cpu, &mut vec![0.0; rule.state_len()], &qkv, &log_decay, &beta, &mut output)?;
        let mut of_output = output.clone();
        norm.apply(cpu, &mut of_output)?;

        gate_backward(cpu, Activation::Silu, [&mut gates, &mut of_output], of_mixed)?;
        norm.backward(cpu, &output, &mut of_output)?;
        let [of_qkv, of_decay, of_beta] =
            rule.backward(cpu, [&qkv, &log_decay, &beta], &of_output)?;
        let of_strengths =
            times(&of_beta, &Vec::from_iter(beta.iter().map(|beta| beta * (1.0 - beta))));
        let slopes =
            Vec::from_iter(steps.iter().zip(rates).map(|(&step, rate)| rate * sigmoid(step)));
        let of_unfiltered = convolution.backward(cpu, unfiltered, &of_qkv)?;
        Ok(join(
            &[&of_unfiltered, &gates, &of_strengths, &times(&of_decay, &slopes)],
            of_mixed.len() / width,
        ))
    }

    /// A whole sequence, whose rows are as long as their stride.
    fn filter(&self, convolution: &ShortConv, input: Strided) -> Result<Vec<f32>> {
        let mut output = vec![0.0; input.values.len()];
        convolution.apply(self.cpu, &mut vec![0.0; convolution.state_len()], input, &mut output)?;
        Ok(output)
    }
}
