//! The statistics of a layer's inputs, for calibration.

use crate::cpu::Cpu;
use crate::tensor::{Borrows, Capsule};
use crate::to_python;
use halfbyte::calibrate;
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

    fn input_scale(&self) -> Option<f32> {
        self.0.input_scale()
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
