//! Products with packed weights.

use crate::cpu::Cpu;
use crate::tensor::{Borrows, Capsule};
use crate::to_python;
use crate::weights::Packed;
use halfbyte::linear::{self, Compute, Inputs, Scratch, forward_stacked, forward_swiglu};
use pyo3::prelude::*;
use std::cell::RefCell;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Linear(linear::Linear);

#[pymethods]
impl Linear {
    #[new]
    fn new(
        py: Python,
        cpu: &Cpu,
        weights: &Packed,
        rounds: bool,
        input_scale: Option<f32>,
    ) -> PyResult<Self> {
        let plain = if rounds { Compute::Int8 } else { Compute::Float };
        let compute = input_scale.map_or(plain, |input_scale| Compute::Nvfp4 { input_scale });
        let layer =
            py.detach(|| linear::Linear::from_packed(&cpu.0, &weights.0)?.with_compute(compute));
        layer.map(Self).map_err(to_python)
    }

    fn bytes(&self) -> usize {
        self.0.weight_bytes()
    }

    fn packed(&self, py: Python, cpu: &Cpu) -> PyResult<Packed> {
        py.detach(|| self.0.to_packed(&cpu.0)).map(Packed).map_err(to_python)
    }

    fn read_rows(
        &self,
        py: Python,
        cpu: &Cpu,
        start: usize,
        end: usize,
        rows: Capsule,
    ) -> PyResult<()> {
        let rows = Borrows::default().output(&rows)?;
        py.detach(|| self.0.read_rows(&cpu.0, start..end, rows)).map_err(to_python)
    }

    fn gather_rows(&self, py: Python, indices: Capsule, rows: Capsule) -> PyResult<()> {
        let mut borrows = Borrows::default();
        let (indices, rows) = (borrows.input::<u64>(&indices)?, borrows.output::<f32>(&rows)?);
        let mut pairs = indices.iter().zip(rows.chunks_mut(self.0.shape().1));
        py.detach(|| pairs.try_for_each(|(&index, row)| self.0.read_row(index as usize, row)))
            .map_err(to_python)
    }
}

#[derive(FromPyObject)]
pub(crate) enum Given<'py> {
    Floats(Capsule<'py>),
    Encoded(Bound<'py, Packed>),
}

/// The layers' outputs side by side, or with `swiglu` those of a gate and an up projection joined.
#[pyfunction]
pub(crate) fn forward(
    py: Python,
    cpu: &Cpu,
    layers: Vec<Bound<Linear>>,
    given: Given,
    result: Capsule,
    swiglu: bool,
) -> PyResult<()> {
    let mut borrows = Borrows::default();
    let inputs = match &given {
        Given::Floats(capsule) => Inputs::Floats(borrows.input(capsule)?),
        Given::Encoded(encoded) => Inputs::Encoded(encoded.get().nvfp4()?),
    };
    let result = borrows.output(&result)?;
    let layers = Vec::from_iter(layers.iter().map(|layer| &layer.get().0));
    let run = |scratch: &mut Scratch| match layers[..] {
        [gate, up] if swiglu => forward_swiglu(&cpu.0, gate, up, inputs, result, scratch),
        _ => forward_stacked(&cpu.0, &layers, inputs, result, scratch),
    };
    py.detach(|| SCRATCH.with_borrow_mut(run)).map_err(to_python)
}
