use crate::to_python;
use pyo3::prelude::*;

/// Threads and kernels.
#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Cpu(pub(crate) halfbyte::Cpu);

#[pymethods]
impl Cpu {
    #[new]
    fn new(threads: Option<usize>) -> PyResult<Self> {
        halfbyte::Cpu::from_env(threads).map(Self).map_err(to_python)
    }

    #[getter]
    fn kernels(&self) -> &'static str {
        self.0.kernels().name()
    }
}
