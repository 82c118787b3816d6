//! Products with packed weights.

use crate::cpu::Cpu;
use crate::tensor::{Borrows, Capsule};
use crate::to_python;
use crate::weights::Packed;
use halfbyte::linear::{
    self, BorrowedLinear, Compute, Inputs, Scratch, forward_stacked, forward_swiglu,
};
use pyo3::prelude::*;
use std::cell::RefCell;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// How a format and a shape are tiled. The tiles themselves lie in a tensor of bytes.
#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Blueprint(linear::Blueprint);

/// Weights that have been tiled, on their way into a tensor.
#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Tiles(linear::Linear);

#[pymethods]
impl Tiles {
    #[new]
    fn new(py: Python, cpu: &Cpu, weights: &Packed) -> PyResult<Self> {
        py.detach(|| linear::Linear::from_packed(&cpu.0, &weights.0)).map(Self).map_err(to_python)
    }

    fn blueprint(&self) -> PyResult<Blueprint> {
        linear::Blueprint::of(&self.0).map(Blueprint).map_err(to_python)
    }

    fn store(&self, py: Python, bytes: Capsule) -> PyResult<()> {
        let bytes = Borrows::default().output(&bytes)?;
        py.detach(|| linear::Blueprint::store(&self.0, bytes)).map_err(to_python)
    }
}

#[pymethods]
impl Blueprint {
    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn weight_bytes(&self) -> usize {
        self.0.weight_bytes()
    }

    fn packed(&self, py: Python, cpu: &Cpu, bytes: Capsule) -> PyResult<Packed> {
        let layer = self.layer(&mut Borrows::default(), &bytes, Compute::Float)?;
        py.detach(|| layer.to_packed(&cpu.0)).map(Packed).map_err(to_python)
    }

    fn read_rows(
        &self,
        py: Python,
        cpu: &Cpu,
        bytes: Capsule,
        span: (usize, usize),
        rows: Capsule,
    ) -> PyResult<()> {
        let mut borrows = Borrows::default();
        let layer = self.layer(&mut borrows, &bytes, Compute::Float)?;
        let rows = borrows.output(&rows)?;
        py.detach(|| layer.read_rows(&cpu.0, span.0..span.1, rows)).map_err(to_python)
    }

    fn multiply_transposed(
        &self,
        py: Python,
        cpu: &Cpu,
        bytes: Capsule,
        input: Capsule,
        output: Capsule,
    ) -> PyResult<()> {
        let mut borrows = Borrows::default();
        let layer = self.layer(&mut borrows, &bytes, Compute::Float)?;
        let input = borrows.input(&input)?;
        let output = borrows.output(&output)?;
        py.detach(|| layer.multiply_transposed(&cpu.0, input, output)).map_err(to_python)
    }

    fn gather_rows(
        &self,
        py: Python,
        bytes: Capsule,
        indices: Capsule,
        rows: Capsule,
    ) -> PyResult<()> {
        let mut borrows = Borrows::default();
        let layer = self.layer(&mut borrows, &bytes, Compute::Float)?;
        let (indices, rows) = (borrows.input::<u64>(&indices)?, borrows.output::<f32>(&rows)?);
        let mut pairs = indices.iter().zip(rows.chunks_mut(layer.shape().1));
        py.detach(|| pairs.try_for_each(|(&index, row)| layer.read_row(index as usize, row)))
            .map_err(to_python)
    }
}

impl Blueprint {
    fn layer<'a>(
        &self,
        borrows: &mut Borrows,
        bytes: &'a Capsule,
        compute: Compute,
    ) -> PyResult<BorrowedLinear<'a>> {
        self.0.borrow(borrows.input(bytes)?, compute).map_err(to_python)
    }
}

/// A blueprint, its bytes, whether the input is rounded, and any input scale.
type Layer<'py> = (Bound<'py, Blueprint>, Capsule<'py>, bool, Option<f32>);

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
    layers: Vec<Layer>,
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
    let mut borrowed = Vec::with_capacity(layers.len());
    for (blueprint, bytes, rounds, input_scale) in &layers {
        let plain = if *rounds { Compute::Int8 } else { Compute::Float };
        let compute = input_scale.map_or(plain, |input_scale| Compute::Nvfp4 { input_scale });
        borrowed.push(blueprint.get().layer(&mut borrows, bytes, compute)?);
    }
    let layers = Vec::from_iter(borrowed.iter().map(|layer| &**layer));
    let run = |scratch: &mut Scratch| match layers[..] {
        [gate, up] if swiglu => forward_swiglu(&cpu.0, gate, up, inputs, result, scratch),
        _ => forward_stacked(&cpu.0, &layers, inputs, result, scratch),
    };
    py.detach(|| SCRATCH.with_borrow_mut(run)).map_err(to_python)
}
