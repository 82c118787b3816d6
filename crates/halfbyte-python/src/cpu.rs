use crate::{openmp, to_python};
use pyo3::prelude::*;
use std::env::var_os;
use std::ffi::OsString;

/// Threads and kernels.
#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Cpu(pub(crate) halfbyte::Cpu);

#[pymethods]
impl Cpu {
    /// `lender` is the path of a loaded library whose OpenMP threads are to be used.
    #[new]
    fn new(threads: Option<usize>, lender: Option<&str>) -> PyResult<Self> {
        let cpu = halfbyte::Cpu::from_env(threads).map_err(to_python)?;
        Ok(Self(match lender.and_then(openmp::team) {
            Some(team) => cpu.on_team(team),
            None => cpu,
        }))
    }

    #[getter]
    fn kernels(&self) -> &'static str {
        self.0.kernels().name()
    }
}

/// `HALFBYTE_THREADS`, `HALFBYTE_KERNELS` and the process's id. Every layer's call asks, and Python's
/// own lookup is ten times slower.
#[pyfunction]
pub(crate) fn surroundings() -> (Option<OsString>, Option<OsString>, u32) {
    (var_os("HALFBYTE_THREADS"), var_os("HALFBYTE_KERNELS"), std::process::id())
}
