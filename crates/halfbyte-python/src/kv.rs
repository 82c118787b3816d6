//! The key-value cache on borrowed tensors, which are contiguous `f32` unless they are masks.

use crate::cpu::Cpu;
use crate::tensor::{Borrows, Capsule};
use crate::to_python;
use halfbyte::format::Matrix;
use halfbyte::kv::{self, Per, Scales, Shape};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Bits, grouping, symmetry, and any fixed scales and zero points.
#[derive(FromPyObject)]
struct SchemeArguments(u32, String, bool, Option<Vec<f32>>, Option<Vec<f32>>);

impl SchemeArguments {
    fn build(self) -> PyResult<kv::Scheme> {
        let Self(bits, per, symmetric, scales, zero_points) = self;
        let per = match per.as_str() {
            "channel" => Per::Channel,
            "token" => Per::Token,
            "tensor" => Per::Tensor,
            _ => {
                let problem =
                    format!("`per` is {per:?}, but must be \"channel\", \"token\" or \"tensor\"");
                return Err(PyValueError::new_err(problem));
            }
        };
        if scales.is_none() && zero_points.is_some() {
            return Err(PyValueError::new_err(
                "`zero_point` needs a `scale`; give both or neither",
            ));
        }
        let mut scheme = kv::Scheme::new(bits, per);
        (scheme.symmetric, scheme.fixed) =
            (symmetric, scales.map(|scales| Scales { scales, zero_points }));
        Ok(scheme)
    }
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Quantized(kv::Quantized);

#[pymethods]
impl Quantized {
    #[new]
    fn new(
        py: Python,
        cpu: &Cpu,
        values: Capsule,
        rows: usize,
        columns: usize,
        scheme: SchemeArguments,
    ) -> PyResult<Self> {
        let matrix = Matrix::new(Borrows::default().input::<f32>(&values)?, rows, columns);
        let scheme = scheme.build()?;
        py.detach(|| kv::Quantized::encode(&cpu.0, matrix?, &scheme)).map(Self).map_err(to_python)
    }

    fn scales(&self) -> Vec<f32> {
        self.0.scales().into()
    }

    fn zero_points(&self) -> Option<Vec<f32>> {
        self.0.zero_points().map(Vec::from)
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn codes(&self, codes: Capsule) -> PyResult<()> {
        self.0.codes(Borrows::default().output(&codes)?).map_err(to_python)
    }

    fn decode(&self, py: Python, cpu: &Cpu, values: Capsule) -> PyResult<()> {
        let values = Borrows::default().output(&values)?;
        py.detach(|| self.0.decode(&cpu.0, values)).map_err(to_python)
    }
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct CacheOptions(kv::Options);

#[pymethods]
impl CacheOptions {
    #[new]
    fn new(
        keys: SchemeArguments,
        values: SchemeArguments,
        widen_keys: bool,
        window: Option<usize>,
        capacity: Option<usize>,
    ) -> PyResult<Self> {
        let mut options = kv::Options::new(16, 16);
        (options.keys, options.values) = (keys.build()?, values.build()?);
        (options.widen_keys, options.window, options.capacity) = (widen_keys, window, capacity);
        Ok(Self(options))
    }

    fn estimate(&self, shape: [usize; 3], tokens: usize) -> PyResult<(usize, usize)> {
        let [batch, heads, head_size] = shape;
        let memory =
            kv::estimate(Shape { batch, heads, head_size }, &self.0, tokens).map_err(to_python)?;
        Ok((memory.bytes, memory.fp16_bytes))
    }
}

#[pyclass(module = "halfbyte._native")]
pub(crate) struct LayerCache(kv::LayerCache);

#[pymethods]
impl LayerCache {
    #[new]
    fn new(shape: [usize; 3], options: &CacheOptions) -> PyResult<Self> {
        let [batch, heads, head_size] = shape;
        kv::LayerCache::new(Shape { batch, heads, head_size }, &options.0)
            .map(Self)
            .map_err(to_python)
    }

    fn copy(&self) -> Self {
        Self(self.0.clone())
    }

    fn shape(&self) -> (usize, usize, usize) {
        let Shape { batch, heads, head_size } = self.0.view().shape();
        (batch, heads, head_size)
    }

    fn length(&self) -> usize {
        self.0.len()
    }

    fn view(&self) -> View {
        View(self.0.view().clone())
    }

    fn key_bits(&self) -> u32 {
        self.0.key_bits()
    }

    fn memory(&self) -> (usize, usize) {
        let memory = self.0.memory();
        (memory.bytes, memory.fp16_bytes)
    }

    fn append(&mut self, py: Python, cpu: &Cpu, keys: Capsule, values: Capsule) -> PyResult<View> {
        let mut borrows = Borrows::default();
        let (keys, values) = (borrows.input(&keys)?, borrows.input(&values)?);
        py.detach(|| self.0.append(&cpu.0, keys, values)).map(View).map_err(to_python)
    }

    fn overwrite(
        &mut self,
        py: Python,
        cpu: &Cpu,
        start: usize,
        keys: Capsule,
        values: Capsule,
    ) -> PyResult<()> {
        let mut borrows = Borrows::default();
        let (keys, values) = (borrows.input(&keys)?, borrows.input(&values)?);
        py.detach(|| self.0.overwrite(&cpu.0, start, keys, values)).map_err(to_python)
    }

    fn crop(&mut self, cpu: &Cpu, len: usize) -> PyResult<()> {
        self.0.crop(&cpu.0, len).map_err(to_python)
    }

    fn expect_crops(&mut self, on: bool) {
        self.0.expect_crops(on);
    }

    fn reorder(&mut self, sources: Vec<usize>) -> PyResult<()> {
        self.0.reorder(&sources).map_err(to_python)
    }

    fn padding(&self) -> Vec<usize> {
        self.0.padding()
    }

    fn set_padding(&mut self, padding: Vec<usize>) -> PyResult<()> {
        self.0.set_padding(&padding).map_err(to_python)
    }
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct View(kv::View);

/// Query heads, scale, soft cap, sink scores and mask.
#[derive(FromPyObject)]
struct Attention<'py>(usize, f32, Option<f32>, Option<Vec<f32>>, Option<Capsule<'py>>);

#[pymethods]
impl View {
    fn positions(&self) -> (usize, usize) {
        (self.0.positions().start, self.0.positions().end)
    }

    fn read(
        &self,
        py: Python,
        cpu: &Cpu,
        start: usize,
        keys: Capsule,
        values: Capsule,
    ) -> PyResult<()> {
        let mut borrows = Borrows::default();
        let (keys, values) = (borrows.output(&keys)?, borrows.output(&values)?);
        let positions = start..self.0.positions().end;
        py.detach(|| self.0.read(&cpu.0, positions, keys, values)).map_err(to_python)
    }

    fn attend(
        &self,
        py: Python,
        cpu: &Cpu,
        given: Attention,
        queries: Capsule,
        result: Capsule,
    ) -> PyResult<()> {
        let Attention(heads, scale, softcap, sink_scores, mask) = &given;
        let mut attention = kv::Attention::new(*heads, *scale);
        (attention.softcap, attention.sink_scores) = (*softcap, sink_scores.as_deref());
        let mut borrows = Borrows::default();
        attention.mask = mask.as_ref().map(|mask| borrows.input(mask)).transpose()?;
        let (queries, result) = (borrows.input(&queries)?, borrows.output(&result)?);
        py.detach(|| self.0.attend(&cpu.0, &attention, queries, result)).map_err(to_python)
    }
}
