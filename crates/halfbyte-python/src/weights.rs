//! Encoding, storing and rearranging quantized matrices.

use crate::calibrate::{Feedback, Moments};
use crate::cpu::Cpu;
use crate::tensor::{Borrows, Capsule};
use crate::{to_python, with_keywords};
use halfbyte::format::{self, BlockSize, FloatType, Matrix, NibbleOrder, Range, serving};
use halfbyte::{Clip, ScaleRule};
use halfbyte_model::{Format, Recipe};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

/// Finds `given` among named choices.
pub(crate) fn choose<T: Copy>(argument: &str, given: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|choice| choice.0 == given).map(|choice| choice.1).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|choice| choice.0)).join(", ");
        PyValueError::new_err(format!("{argument} is {given:?}, but must be one of {names}"))
    })
}

pub(crate) fn format_names() -> Vec<(&'static str, Format)> {
    Format::ALL.iter().map(|&format| (format.name(), format)).collect()
}

/// The options of `halfbyte.quantize`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Options {
    /// Zero stands for the whole tensor.
    block_size: Option<usize>,
    clip: Option<(String, f64)>,
    scale_shift: bool,
    range: Option<String>,
    scale: Option<String>,
}

impl Options {
    pub(crate) fn recipe(self, format: &str) -> PyResult<Recipe> {
        let mut formats = format_names();
        formats.retain(|&(_, format)| format != Format::None);
        let mut recipe = Recipe::default();
        recipe.format = Some(choose("format", format, &formats)?);
        recipe.block_size = self
            .block_size
            .map(|size| if size == 0 { BlockSize::Tensor } else { BlockSize::Values(size) });
        let clip = self.clip.map(|(method, setting)| Clip::new(&method, setting));
        recipe.clip = clip.transpose().map_err(to_python)?;
        recipe.scale_shift = self.scale_shift;
        let ranges = [("absmax", Range::Absmax), ("minmax", Range::MinMax)];
        recipe.range = self.range.map(|name| choose("range", &name, &ranges)).transpose()?;
        let rules = [("search", ScaleRule::Search), ("max", ScaleRule::Max)];
        recipe.scale = self.scale.map(|name| choose("scale", &name, &rules)).transpose()?;
        Ok(recipe)
    }

    /// The options that `recipe` sets.
    pub(crate) fn names_in(recipe: &Recipe) -> Vec<&'static str> {
        let options = [
            ("block_size", recipe.block_size.is_some()),
            ("clip", recipe.clip.is_some()),
            ("scale_shift", recipe.scale_shift),
            ("range", recipe.range.is_some()),
            ("scale", recipe.scale.is_some()),
        ];
        options.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
    }
}

/// A part's suffix, type and shape.
type Part = (&'static str, String, Vec<usize>);

fn describe(part: halfbyte_model::Part) -> Part {
    (part.suffix, part.dtype.to_string(), part.shape)
}

fn float_type(name: &str) -> PyResult<FloatType> {
    choose(
        "the ranges' type",
        name,
        &[("F32", FloatType::F32), ("F16", FloatType::F16), ("BF16", FloatType::Bf16)],
    )
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Encoding(pub(crate) halfbyte_model::Encoding);

#[pymethods]
impl Encoding {
    #[new]
    fn new(format: &str, options: Options) -> PyResult<Self> {
        options.recipe(format)?.encoding().map(Self).map_err(with_keywords)
    }

    fn tag(&self) -> Vec<u8> {
        self.0.scheme().tag()
    }

    fn config(&self) -> String {
        self.0.scheme().config().to_string()
    }

    fn width_multiple(&self) -> usize {
        self.0.scheme().format().width_multiple()
    }

    fn encode(
        &self,
        py: Python,
        cpu: &Cpu,
        values: Capsule,
        shape: (usize, usize),
        group_max: f32,
        feedback: Option<&Feedback>,
    ) -> PyResult<(Packed, usize)> {
        let feedback = feedback.map(|feedback| &feedback.0);
        let matrix = Matrix::new(Borrows::default().input_floats(&values)?, shape.0, shape.1);
        let (packed, outliers) =
            py.detach(|| self.0.encode(&cpu.0, matrix?, group_max, feedback)).map_err(to_python)?;
        Ok((Packed(packed), outliers))
    }

    fn feedback(&self, py: Python, cpu: &Cpu, moments: &Moments) -> PyResult<Feedback> {
        py.detach(|| self.0.feedback(&cpu.0, &moments.0)).map(Feedback).map_err(to_python)
    }

    fn parts(&self, shape: (usize, usize), end_type: &str) -> PyResult<Vec<Part>> {
        Ok(self.0.scheme().parts(shape, float_type(end_type)?).into_iter().map(describe).collect())
    }

    fn split<'py>(&self, py: Python<'py>, matrix: &Packed) -> Vec<(Part, Bound<'py, PyByteArray>)> {
        let parts = self.0.scheme().split(&matrix.0).into_iter();
        parts.map(|(part, bytes)| (describe(part), PyByteArray::new(py, &bytes))).collect()
    }

    fn join(&self, shape: (usize, usize), end_type: &str, parts: Vec<Capsule>) -> PyResult<Packed> {
        let copy = |part| Borrows::default().input::<u8>(part).map(Vec::from);
        let data = parts.iter().map(copy).collect::<PyResult<_>>()?;
        self.0.scheme().join(shape, float_type(end_type)?, data).map(Packed).map_err(to_python)
    }
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Packed(pub(crate) format::Packed);

impl Packed {
    pub(crate) fn nvfp4(&self) -> PyResult<&format::Nvfp4> {
        match &self.0 {
            format::Packed::Nvfp4(matrix) => Ok(matrix),
            _ => Err(PyValueError::new_err("this needs the format nvfp4")),
        }
    }
}

#[pymethods]
impl Packed {
    #[staticmethod]
    fn encode_input(
        cpu: &Cpu,
        values: Capsule,
        shape: (usize, usize),
        input_scale: f32,
    ) -> PyResult<Self> {
        let matrix = Matrix::new(Borrows::default().input_floats(&values)?, shape.0, shape.1)
            .map_err(to_python)?;
        let encoded =
            format::Nvfp4::encode_input(&cpu.0, matrix, input_scale).map_err(to_python)?;
        Ok(Self(format::Packed::Nvfp4(encoded)))
    }

    /// The type of its blocks' ends, if it has any.
    fn end_type(&self) -> &'static str {
        match &self.0 {
            format::Packed::Blockwise(matrix) if matrix.ends().0 == FloatType::F16 => "F16",
            format::Packed::Blockwise(matrix) if matrix.ends().0 == FloatType::Bf16 => "BF16",
            _ => "F32",
        }
    }

    fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn decode<'py>(&self, py: Python<'py>, cpu: &Cpu) -> Bound<'py, PyByteArray> {
        PyByteArray::new(py, bytemuck::cast_slice(&py.detach(|| self.0.decode(&cpu.0))))
    }

    fn slice(&self, rows: (usize, usize), columns: (usize, usize)) -> PyResult<Self> {
        let part = self.nvfp4()?.slice(rows.0..rows.1, columns.0..columns.1).map_err(to_python)?;
        Ok(Self(format::Packed::Nvfp4(part)))
    }
}

fn fill(target: &mut [u8], bytes: halfbyte::Result<Vec<u8>>) -> PyResult<()> {
    let bytes = bytes.map_err(to_python)?;
    if bytes.len() != target.len() {
        return Err(PyValueError::new_err("the output has the wrong size"));
    }
    target.copy_from_slice(&bytes);
    Ok(())
}

#[pyfunction]
pub(crate) fn pack(
    source: Capsule,
    target: Capsule,
    columns: usize,
    order: &str,
    inverse: bool,
) -> PyResult<()> {
    let order = choose(
        "order",
        order,
        &[("low-first", NibbleOrder::LowFirst), ("high-first", NibbleOrder::HighFirst)],
    )?;
    let convert = if inverse { NibbleOrder::unpack } else { NibbleOrder::pack };
    let mut borrows = Borrows::default();
    fill(borrows.output(&target)?, convert(order, borrows.input(&source)?, columns))
}

#[pyfunction]
pub(crate) fn swizzle(
    source: Capsule,
    target: Capsule,
    shape: (usize, usize),
    inverse: bool,
) -> PyResult<()> {
    let convert = if inverse { serving::unswizzle_scales } else { serving::swizzle_scales };
    let mut borrows = Borrows::default();
    fill(borrows.output(&target)?, convert(borrows.input(&source)?, shape.0, shape.1))
}

#[pyfunction]
pub(crate) fn swizzled_shape(rows: usize, columns: usize) -> (usize, usize) {
    serving::swizzled_shape(rows, columns)
}

#[pyfunction]
pub(crate) fn interleaved_rows(rows: usize, group: usize) -> PyResult<Vec<usize>> {
    serving::interleaved_rows(rows, group).map_err(to_python)
}

#[pyfunction]
pub(crate) fn is_near_grid(values: Capsule) -> PyResult<bool> {
    Ok(format::is_near_grid(Borrows::default().input(&values)?))
}
