//! Optimizer steps on borrowed tensors.
#![allow(unsafe_code)]

use crate::cpu::Cpu;
use crate::method::{Method, coefficients, shape};
use crate::tensor::{Borrows, Tensor, are_separate};
use crate::to_python;
use halfbyte::optim::{self, Outcome, Parameter, Shape, StateMut, Update};
use halfbyte::{Error, Result};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// One parameter's part of a step, as Python passes it.
#[derive(FromPyObject)]
pub(crate) struct Request<'py> {
    name: String,
    id: u64,
    method: Bound<'py, Method>,
    #[pyo3(from_py_with = shape)]
    shape: Shape,
    weights: Bound<'py, PyCapsule>,
    gradient: Bound<'py, PyCapsule>,
    keys: Vec<String>,
    buffers: Vec<Bound<'py, PyCapsule>>,
}

struct Borrowed<'a> {
    request: &'a Request<'a>,
    weights: Tensor<'a>,
    gradient: Tensor<'a>,
    state: Vec<(&'a str, Tensor<'a>)>,
}

/// Steps every parameter, or raises before any changes. Returns which ones moved.
#[pyfunction]
pub(crate) fn step(
    py: Python,
    cpu: &Cpu,
    requests: Vec<Request>,
    scale: f64,
) -> PyResult<Vec<bool>> {
    let borrowed =
        requests.iter().map(|request| Borrowed::new(request).map_err(|error| request.blame(error)));
    let borrowed = borrowed.collect::<PyResult<Vec<_>>>()?;
    let run = |batch| {
        let updates = prepare(batch, scale)?;
        let outcomes = py.detach(|| optim::step(&cpu.0, updates));
        Ok(outcomes.into_iter().map(|outcome| outcome == Outcome::Stepped).collect())
    };
    if is_unshared(&borrowed) {
        return run(&borrowed);
    }
    // Parameters that share memory take turns.
    borrowed.chunks(1).try_for_each(|parameter| prepare(parameter, scale).map(drop))?;
    Ok(borrowed.chunks(1).map(run).collect::<PyResult<Vec<Vec<_>>>>()?.concat())
}

/// Orthogonalizes contiguous `f32` matrices in place.
#[pyfunction]
pub(crate) fn newton_schulz(
    py: Python,
    cpu: &Cpu,
    matrices: Bound<PyCapsule>,
    #[pyo3(from_py_with = shape)] shape: Shape,
    steps: usize,
    #[pyo3(from_py_with = coefficients)] coefficients: optim::Coefficients,
) -> PyResult<()> {
    let values = Borrows::default().output(&matrices)?;
    py.detach(|| optim::newton_schulz(&cpu.0, values, shape, steps, coefficients))
        .map_err(to_python)
}

/// Each step's coefficients.
#[pyfunction]
pub(crate) fn polynomials(
    #[pyo3(from_py_with = coefficients)] coefficients: optim::Coefficients,
    steps: u8,
) -> Vec<[f32; 3]> {
    (0..steps.into()).map(|step| coefficients.at(step)).collect()
}

fn is_unshared(batch: &[Borrowed]) -> bool {
    let written = batch.iter().flat_map(|parameter| {
        parameter.state.iter().map(|(_, tensor)| tensor).chain([&parameter.weights])
    });
    are_separate(written, batch.iter().map(|parameter| &parameter.gradient))
}

/// The updates must be gone before this is called again on the same tensors.
fn prepare<'a>(batch: &'a [Borrowed], scale: f64) -> PyResult<Vec<Update<'a>>> {
    let is_safe = is_unshared(batch);
    let update = |parameter: &'a Borrowed| {
        if !is_safe {
            return Err(Error::Shape(
                "it shares memory with its gradient or state; clone it".into(),
            ));
        }
        // SAFETY: no two of these tensors overlap. As with torch's own operations, Python code must
        // not touch them from another thread during the step.
        unsafe { parameter.update(scale) }
    };
    batch
        .iter()
        .map(|parameter| update(parameter).map_err(|error| parameter.request.blame(error)))
        .collect()
}

impl Request<'_> {
    fn blame(&self, error: Error) -> PyErr {
        PyValueError::new_err(format!("cannot step {}: {error}", self.name))
    }
}

impl<'a> Borrowed<'a> {
    fn new(request: &'a Request) -> Result<Self> {
        let state = request
            .keys
            .iter()
            .zip(&request.buffers)
            .map(|(key, capsule)| Ok((key.as_str(), Tensor::new(capsule)?.contiguous()?)));
        let (weights, gradient) = (Tensor::new(&request.weights)?, Tensor::new(&request.gradient)?);
        if weights.sizes != gradient.sizes {
            return Err(Error::Shape(format!("its gradient has shape {:?}", gradient.sizes)));
        }
        Ok(Self { request, weights, gradient, state: state.collect::<Result<_>>()? })
    }

    /// # Safety
    /// While the update lives, nothing else may use the weights or state or write the gradient.
    unsafe fn update(&self, scale: f64) -> Result<Update<'a>> {
        let Self { request, weights, gradient, .. } = self;
        // SAFETY: the caller's promise covers every tensor, and each is borrowed once.
        let (parameter, state) = unsafe {
            let parameter = Parameter::new(
                request.id,
                request.shape,
                weights.floats_mut()?,
                gradient.floats()?,
            );
            (parameter, self.state()?)
        };
        let parameter =
            parameter.with_strides(&weights.sizes, &weights.strides, &gradient.strides)?;
        Update::new(request.method.get().0.clone(), parameter.with_gradient_scale(scale), state)
    }

    /// # Safety
    /// Nothing else may use the state's tensors while the result lives.
    unsafe fn state(&self) -> Result<StateMut<'a>> {
        let no_count = || Error::Shape("its state has no `step`".into());
        let (_, steps) = self.state.iter().find(|(key, _)| *key == "step").ok_or_else(no_count)?;
        // SAFETY: the caller's promise covers every tensor, and each is borrowed once.
        unsafe {
            let mut state = StateMut::new(steps.slice_mut()?.first_mut().ok_or_else(no_count)?);
            for (key, tensor) in &self.state {
                match *key {
                    "momentum" => state.momentum = tensor.slice_mut()?,
                    "codes" => state.codes = tensor.slice_mut()?,
                    "scales" | "relative_scales" => state.scales = tensor.slice_mut()?,
                    "residual" => state.residual = tensor.slice_mut()?,
                    "rows" => state.rows = tensor.slice_mut()?,
                    "columns" => state.columns = tensor.slice_mut()?,
                    "variance" => state.variance = tensor.slice_mut()?,
                    "left_codes" => state.left_codes = tensor.slice_mut()?,
                    "left_scales" => state.left_scales = tensor.slice_mut()?,
                    "right_codes" => state.right_codes = tensor.slice_mut()?,
                    "right_scales" => state.right_scales = tensor.slice_mut()?,
                    _ => {}
                }
            }
            Ok(state)
        }
    }
}
