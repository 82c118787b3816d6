//! Calibration on a layer's inputs, or on their statistics.

use crate::cpu::Cpu;
use crate::tensor::{Borrows, Capsule};
use crate::weights::{Encoding, Packed};
use crate::{to_python, with_keywords};
use halfbyte::calibrate;
use halfbyte_model::{Calibrated, Observed};
use pyo3::prelude::*;

#[pyclass(module = "halfbyte._native")]
pub(crate) struct Moments(pub(crate) calibrate::Moments);

#[pymethods]
impl Moments {
    #[new]
    fn new(columns: usize) -> PyResult<Self> {
        calibrate::Moments::new(columns).map(Self).map_err(to_python)
    }

    fn add(&mut self, py: Python, cpu: &Cpu, inputs: Capsule) -> PyResult<()> {
        let inputs = Borrows::default().input(&inputs)?;
        py.detach(|| self.0.add(&cpu.0, inputs)).map_err(to_python)
    }
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Feedback(pub(crate) calibrate::Feedback);

#[pymethods]
impl Feedback {
    fn shortfall(&self) -> Option<String> {
        self.0.shortfall().map(|why| why.to_string())
    }
}

/// `weights` are the values, their shape and their group's largest magnitude.
#[pyfunction(name = "calibrate")]
pub(crate) fn calibrate_matrix(
    py: Python,
    cpu: &Cpu,
    encoding: &Encoding,
    weights: (Capsule, (usize, usize), f32),
    observed: [Capsule; 3],
    rounds_inputs: bool,
) -> PyResult<(Packed, usize, Option<f32>, Option<String>)> {
    let ((values, shape, group_max), [inputs, original, gradients]) = (&weights, &observed);
    let mut borrows = Borrows::default();
    let values = borrows.input_floats(values)?;
    let observed = Observed {
        inputs: borrows.input(inputs)?,
        original: borrows.input(original)?,
        gradients: borrows.input(gradients)?,
        rounds_inputs,
    };
    let Calibrated { packed, outliers, input_scale, shortfall } = py
        .detach(|| observed.calibrate(&cpu.0, &encoding.0, values, *shape, *group_max))
        .map_err(with_keywords)?;
    Ok((Packed(packed), outliers, input_scale, shortfall.map(|why| why.to_string())))
}
