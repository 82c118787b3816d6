//! Update rules from dictionaries. Python has already refused unknown names.

use crate::to_python;
use halfbyte::optim::{self, AdamW, Avalanche, Coefficients, Muon, RateAdjustment, Rule, Shape};
use pyo3::prelude::*;
use pyo3::types::PyInt;
use std::collections::BTreeMap;

/// An update rule with checked settings.
#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Method(pub(crate) optim::Method);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct AvalancheSettings {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    lossless: bool,
    stochastic_rounding: bool,
    block_size: usize,
    rule: String,
    seed: u64,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct MuonSettings {
    lr: f64,
    momentum: f64,
    nesterov: bool,
    ns_steps: usize,
    #[pyo3(from_py_with = coefficients)]
    coefficients: Coefficients,
    adjust_lr: String,
    weight_decay: f64,
    momentum_bits: u32,
    transposed: bool,
    split: Vec<usize>,
    match_joint_norm: bool,
    seed: u64,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct AdamWSettings {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    seed: u64,
}

/// The default `$type`, with these fields taken from `$given`.
macro_rules! adopt {
    ($type:ty, $given:ident: $($field:ident),+) => {{
        let mut settings = <$type>::default();
        $(settings.$field = $given.$field;)+
        settings
    }};
}

#[pymethods]
impl Method {
    #[staticmethod]
    fn avalanche(given: AvalancheSettings) -> PyResult<Self> {
        let mut settings = adopt!(Avalanche, given:
            lr, betas, eps, weight_decay, lossless, stochastic_rounding, block_size, seed);
        if given.rule == "original" {
            settings.rule = Rule::Original;
        }
        Self::checked(settings.into())
    }

    #[staticmethod]
    fn muon(given: MuonSettings) -> PyResult<Self> {
        let mut settings = adopt!(Muon, given:
            lr, momentum, nesterov, ns_steps, coefficients, weight_decay, momentum_bits, transposed,
            split, match_joint_norm, seed);
        settings.outlier_aware = true;
        if given.adjust_lr == "match_rms_adamw" {
            settings.adjust_lr = RateAdjustment::MatchRmsAdamw;
        }
        Self::checked(settings.into())
    }

    #[staticmethod]
    fn adamw(given: AdamWSettings) -> PyResult<Self> {
        Self::checked(adopt!(AdamW, given: lr, betas, eps, weight_decay, seed).into())
    }

    /// The key, torch type and length of each buffer in a parameter's state.
    fn buffers(
        &self,
        #[pyo3(from_py_with = shape)] shape: Shape,
    ) -> PyResult<BTreeMap<&'static str, (&'static str, usize)>> {
        let sizes = self.0.state_sizes(shape).map_err(to_python)?;
        // Scales that mean different things have different keys, so they cannot be confused.
        let is_relative =
            matches!(&self.0, optim::Method::Avalanche(a) if a.rule == Rule::Corrected);
        let buffers = [
            ("momentum", ("float32", sizes.momentum)),
            ("codes", ("uint8", sizes.codes)),
            (if is_relative { "relative_scales" } else { "scales" }, ("float32", sizes.scales)),
            ("residual", ("int16", sizes.residual)),
            ("rows", ("float32", sizes.rows)),
            ("columns", ("float32", sizes.columns)),
            ("variance", ("float32", sizes.variance)),
            ("left_codes", ("uint8", sizes.left_codes)),
            ("left_scales", ("float32", sizes.left_scales)),
            ("right_codes", ("uint8", sizes.right_codes)),
            ("right_scales", ("float32", sizes.right_scales)),
        ];
        Ok(buffers.into_iter().filter(|(_, (_, len))| *len > 0).collect())
    }
}

impl Method {
    fn checked(method: optim::Method) -> PyResult<Self> {
        method.check().map(|()| Self(method)).map_err(to_python)
    }
}

/// A vector's length, or the count, rows and columns of some matrices.
pub(crate) fn shape(sides: &Bound<PyAny>) -> PyResult<Shape> {
    if sides.is_instance_of::<PyInt>() {
        return sides.extract().map(Shape::Vector);
    }
    let (count, rows, columns) = sides.extract()?;
    Ok(Shape::Matrices { count, rows, columns })
}

pub(crate) fn coefficients(name: &Bound<PyAny>) -> PyResult<Coefficients> {
    Ok(if name.eq("polar_express")? { Coefficients::PolarExpress } else { Coefficients::Jordan })
}
