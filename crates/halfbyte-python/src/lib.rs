//! `halfbyte._native`: the glue between Python and the core. It is private to the package.

mod calibrate;
mod cpu;
mod engine;
mod kv;
mod linear;
mod method;
mod openmp;
mod optim;
mod plan;
mod tensor;
mod weights;

use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use std::ffi::OsString;

fn to_python(error: halfbyte::Error) -> PyErr {
    match error {
        halfbyte::Error::Resource(message) => PyMemoryError::new_err(message),
        other => PyValueError::new_err(other.to_string()),
    }
}

fn with_keywords(error: halfbyte_model::Error) -> PyErr {
    PyValueError::new_err(error.with_keywords())
}

/// Runs the command line and returns its exit code.
#[pyfunction]
fn run_command(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| halfbyte_cli::main(arguments))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<calibrate::Feedback>()?;
    module.add_class::<calibrate::Moments>()?;
    module.add_class::<cpu::Cpu>()?;
    module.add_class::<engine::Answers>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<kv::CacheOptions>()?;
    module.add_class::<kv::LayerCache>()?;
    module.add_class::<kv::Quantized>()?;
    module.add_class::<kv::View>()?;
    module.add_class::<method::Method>()?;
    module.add_class::<linear::Blueprint>()?;
    module.add_class::<linear::Tiles>()?;
    module.add_class::<plan::Keep>()?;
    module.add_class::<plan::Quantize>()?;
    module.add_class::<plan::Recipe>()?;
    module.add_class::<weights::Encoding>()?;
    module.add_class::<weights::Packed>()?;
    module.add_function(wrap_pyfunction!(calibrate::calibrate_matrix, module)?)?;
    module.add_function(wrap_pyfunction!(cpu::surroundings, module)?)?;
    module.add_function(wrap_pyfunction!(linear::forward, module)?)?;
    module.add_function(wrap_pyfunction!(weights::interleaved_rows, module)?)?;
    module.add_function(wrap_pyfunction!(weights::is_near_grid, module)?)?;
    module.add_function(wrap_pyfunction!(weights::pack, module)?)?;
    module.add_function(wrap_pyfunction!(weights::swizzle, module)?)?;
    module.add_function(wrap_pyfunction!(weights::swizzled_shape, module)?)?;
    module.add_function(wrap_pyfunction!(optim::polynomials, module)?)?;
    module.add_function(wrap_pyfunction!(optim::step, module)?)?;
    module.add_function(wrap_pyfunction!(optim::newton_schulz, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
