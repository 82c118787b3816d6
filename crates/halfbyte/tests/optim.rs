//! Optimizer steps: every kernel set, thread count and layout gives the same bits.

mod common;

use common::{assert_close, cpus, normal};
use fastrand::Rng;
use half::{bf16, f16};
use halfbyte::format::{Floats, FloatsMut};
use halfbyte::optim::{
    AdamW, Avalanche, Coefficients, Method, Muon, Outcome, Parameter, Rule, Shape, State, Update,
    newton_schulz, step,
};
use halfbyte::{Cpu, Error};

/// Values in one of the three types.
#[derive(Debug, Clone, PartialEq)]
enum Values {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
}

impl Values {
    fn new(kind: usize, values: &[f32]) -> Self {
        match kind {
            0 => Self::F32(values.into()),
            1 => Self::F16(values.iter().copied().map(f16::from_f32).collect()),
            _ => Self::Bf16(values.iter().copied().map(bf16::from_f32).collect()),
        }
    }

    fn view(&self) -> Floats<'_> {
        match self {
            Self::F32(values) => values[..].into(),
            Self::F16(values) => values[..].into(),
            Self::Bf16(values) => values[..].into(),
        }
    }

    fn view_mut(&mut self) -> FloatsMut<'_> {
        match self {
            Self::F32(values) => (&mut values[..]).into(),
            Self::F16(values) => (&mut values[..]).into(),
            Self::Bf16(values) => (&mut values[..]).into(),
        }
    }
}

fn random_method(rng: &mut Rng, shape: Shape) -> Method {
    match (rng.usize(..8), shape) {
        (0, _) => AdamW::default().into(),
        (1 | 2, Shape::Matrices { rows, columns, .. }) if rows.max(columns) < 200 => {
            random_muon(rng, rows, columns)
        }
        _ => random_avalanche(rng),
    }
}

fn random_muon(rng: &mut Rng, rows: usize, columns: usize) -> Method {
    let mut settings = Muon::default();
    settings.momentum_bits = [32, 8, 4][rng.usize(..3)];
    settings.outlier_aware = rng.bool();
    (settings.nesterov, settings.transposed) = (rng.bool(), rng.bool());
    let outputs = if settings.transposed { columns } else { rows };
    if outputs > 1 && rng.bool() {
        let first = rng.usize(1..outputs);
        settings.split = vec![first, outputs - first];
    }
    settings.into()
}

fn random_avalanche(rng: &mut Rng) -> Method {
    let mut settings = Avalanche::default();
    (settings.lr, settings.seed) = (0.05, rng.u64(..));
    if rng.usize(..3) == 0 {
        return settings.into();
    }
    settings.betas.0 = [0.9, 0.9, 0.5, 0.0][rng.usize(..4)];
    settings.eps = [1e-30, 1e-3][rng.usize(..2)];
    settings.block_size = [32, 32, 32, 16, 2, 6, 48, 4096][rng.usize(..8)];
    settings.rule = [Rule::Corrected, Rule::Original][rng.usize(..2)];
    (settings.lossless, settings.stochastic_rounding) = (rng.bool(), rng.bool());
    settings.into()
}

fn take(cpu: &Cpu, method: &Method, parameter: Parameter, state: &mut State) -> Outcome {
    step(cpu, vec![Update::new(method.clone(), parameter, state.as_mut()).unwrap()])[0]
}

#[test]
fn kernels_and_threads_change_no_bit() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    for case in 0..200 {
        let limit = if case % 10 == 0 { 330 } else { 40 };
        let [count, rows, columns] = [4, limit, limit].map(|limit| rng.usize(1..limit));
        // Rows of whole blocks take the fused form.
        let columns = if case % 2 == 0 { columns.next_multiple_of(32) } else { columns };
        let len = count * rows * columns;
        let shape = if case % 3 == 0 {
            Shape::Vector(len)
        } else {
            Shape::Matrices { count, rows, columns }
        };
        let method = random_method(&mut rng, shape);
        let kind = rng.usize(..3);
        let start = Values::new(kind, &normal(&mut rng, len));
        let gradients =
            [kind, rng.usize(..3), kind].map(|kind| Values::new(kind, &normal(&mut rng, len)));
        let run = |cpu| {
            let (mut weights, mut state) =
                (start.clone(), State::new(method.clone(), shape).unwrap());
            for gradient in &gradients {
                let parameter = Parameter::new(7, shape, weights.view_mut(), gradient.view());
                assert_eq!(take(cpu, &method, parameter, &mut state), Outcome::Stepped);
            }
            (weights, state)
        };
        let expected = run(&cpus[0]);
        assert!(expected.0 != start && expected.1.steps == 3);
        for cpu in &cpus[1..] {
            assert!(run(cpu) == expected, "{shape:?}, {method:?}, {:?}", cpu.kernels());
        }
    }
}

#[test]
fn strides_change_no_bit() {
    let (cpu, mut rng) = (cpus().pop().unwrap(), Rng::with_seed(2));
    for case in 0..40 {
        let limit = if case == 0 { 70 } else { 12 };
        let sizes = [(); 3].map(|()| rng.usize(limit / 2..limit));
        let (len, shape) = (sizes.iter().product(), Shape::matrix(sizes[0], sizes[1] * sizes[2]));
        // The axes lie in reverse order, with a gap after every value.
        let strides = [2, 2 * sizes[0], 2 * sizes[0] * sizes[1]];
        let spread = |values: &[f32]| {
            let mut spread = vec![-1.0; 2 * len];
            for (i, &value) in values.iter().enumerate() {
                let index = [i / sizes[2] / sizes[1], i / sizes[2] % sizes[1], i % sizes[2]];
                spread[index.iter().zip(strides).map(|(i, stride)| i * stride).sum::<usize>()] =
                    value;
            }
            spread
        };
        let (method, kind) = (random_method(&mut rng, shape), rng.usize(..3));
        let (start, gradient) = (normal(&mut rng, len), normal(&mut rng, len));
        let (mut plain, mut strided) =
            (Values::new(kind, &start), Values::new(kind, &spread(&start)));
        let [mut plain_state, mut state] =
            [(); 2].map(|()| State::new(method.clone(), shape).unwrap());
        take(
            &cpu,
            &method,
            Parameter::new(0, shape, plain.view_mut(), &gradient[..]),
            &mut plain_state,
        );
        let gradient = spread(&gradient);
        let parameter = Parameter::new(0, shape, strided.view_mut(), &gradient[..]);
        take(
            &cpu,
            &method,
            parameter.with_strides(&sizes, &strides, &strides).unwrap(),
            &mut state,
        );
        assert!(state == plain_state && strided.view().to_f32() == spread(&plain.view().to_f32()));
    }
}

/// Lays out row-major `values` of `sizes` by `strides`, which leave no gap.
fn permuted(values: &[f32], sizes: [usize; 3], strides: [usize; 3]) -> Vec<f32> {
    let mut permuted = vec![0.0; values.len()];
    for (i, &value) in values.iter().enumerate() {
        let index = [i / sizes[2] / sizes[1], i / sizes[2] % sizes[1], i % sizes[2]];
        permuted[index.iter().zip(strides).map(|(i, stride)| i * stride).sum::<usize>()] = value;
    }
    permuted
}

#[test]
fn transposed_and_channels_last_tensors_take_the_same_step() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(4));
    let method = Method::from(Avalanche::default());
    for case in 0..36 {
        let rows = rng.usize(1..if case < 6 { 400 } else { 50 });
        let channels = 32 * rng.usize(1..8);
        let (sizes, other) = match case % 2 {
            0 => ([rows, channels, 1], [1, rows, 1]),
            _ => {
                let taps = [2, 3, 9, 25][rng.usize(..4)];
                ([rows, channels, taps], [channels * taps, 1, channels])
            }
        };
        let row_major = [sizes[1] * sizes[2], sizes[2], 1];
        let shape = Shape::matrix(rows, row_major[0]);
        let [start, gradient] = [(); 2].map(|()| normal(&mut rng, rows * row_major[0]));
        let kind = case % 3;
        let run = |cpu, weight_strides, gradient_strides| {
            let mut weights = Values::new(kind, &permuted(&start, sizes, weight_strides));
            let gradient = Values::new(kind, &permuted(&gradient, sizes, gradient_strides));
            let mut state = State::new(method.clone(), shape).unwrap();
            for _ in 0..2 {
                let parameter = Parameter::new(0, shape, weights.view_mut(), gradient.view());
                let strided = parameter.with_strides(&sizes, &weight_strides, &gradient_strides);
                take(cpu, &method, strided.unwrap(), &mut state);
            }
            (weights.view().to_f32(), state)
        };
        let (weights, state) = run(&cpus[0], row_major, row_major);
        for cpu in &cpus {
            for (of_weights, of_gradient) in
                [(other, other), (other, row_major), (row_major, other)]
            {
                let expected = (permuted(&weights, sizes, of_weights), state.clone());
                let found = run(cpu, of_weights, of_gradient);
                assert!(found == expected, "{sizes:?}, {of_weights:?}, {:?}", cpu.kernels());
            }
        }
    }
}

#[test]
fn low_rank_momentum_has_the_same_bits_on_every_kernel() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(5));
    let mut settings = Muon::default();
    settings.momentum_bits = 4;
    settings.outlier_aware = true;
    let method = Method::from(settings);
    // Their ranks are 16, 16 and 8.
    for (rows, columns) in [(200, 210), (130, 400), (257, 60)] {
        let shape = Shape::matrix(rows, columns);
        let gradients = [(); 2].map(|()| normal(&mut rng, rows * columns));
        let run = |cpu| {
            let mut weights = vec![0f32; rows * columns];
            let mut state = State::new(method.clone(), shape).unwrap();
            for gradient in &gradients {
                let parameter = Parameter::new(0, shape, &mut weights[..], &gradient[..]);
                take(cpu, &method, parameter, &mut state);
            }
            (weights, state)
        };
        let expected = run(&cpus[0]);
        assert!(expected.1.right_scales.iter().any(|&scale| scale > 0.0));
        for cpu in &cpus[1..] {
            assert!(run(cpu) == expected, "{shape:?}, {:?}", cpu.kernels());
        }
    }
}

#[test]
fn sixteen_bit_weights_move_by_the_right_amount_on_average() {
    const LEN: usize = 20_000;
    let cpu = cpus().pop().unwrap();
    // The last two are f16 subnormals.
    for (start, lr) in [(1.0, 1e-4), (-1.0, 1e-4), (300.0, 0.03), (0.0, 1e-8), (-4e-5, 2e-8)] {
        for kind in [1, 2] {
            let mut settings = Avalanche::default();
            (settings.lr, settings.weight_decay) = (lr, 0.0);
            let (shape, mut weights) = (Shape::Vector(LEN), Values::new(kind, &[start; LEN]));
            let before = f64::from(weights.view().to_f32()[0]);
            let mut state = State::new(settings, shape).unwrap();
            for _ in 0..100 {
                let parameter = Parameter::new(0, shape, weights.view_mut(), &[1.0f32; LEN][..]);
                take(&cpu, &settings.into(), parameter, &mut state);
            }
            let after =
                weights.view().to_f32().into_iter().map(f64::from).sum::<f64>() / LEN as f64;
            assert!(((before - after) / (100.0 * lr) - 1.0).abs() < 0.03, "{start} became {after}");
        }
    }
}

#[test]
fn a_bad_gradient_changes_nothing() {
    let cases: [(Method, _); 4] = [
        (Avalanche::default().into(), Shape::Vector(70)),
        (Avalanche::default().into(), Shape::matrix(2, 35)),
        (AdamW::default().into(), Shape::Vector(70)),
        (Muon::default().into(), Shape::Matrices { count: 2, rows: 5, columns: 7 }),
    ];
    for cpu in cpus() {
        for (method, shape) in cases.clone() {
            for (place, bad) in [(0, f32::NAN), (69, f32::NEG_INFINITY), (40, 1e25)] {
                let (mut weights, mut gradient) = ([1.0f32; 70], [0.5; 70]);
                let mut state = State::new(method.clone(), shape).unwrap();
                take(
                    &cpu,
                    &method,
                    Parameter::new(0, shape, &mut weights[..], &gradient[..]),
                    &mut state,
                );
                let before = (weights, state.clone());
                gradient[place] = bad;
                let parameter = Parameter::new(0, shape, &mut weights[..], &gradient[..]);
                assert_eq!(take(&cpu, &method, parameter, &mut state), Outcome::BadGradient);
                assert_eq!((weights, state), before);
            }
        }
    }
}

#[test]
fn sizes_that_do_not_fit_are_refused() {
    let (method, shape) = (Avalanche::default(), Shape::matrix(4, 6));
    let refused = |state_shape, len: usize, strides: [usize; 2]| {
        let (mut weights, mut state) = (vec![0f32; len], State::new(method, state_shape).unwrap());
        let parameter = Parameter::new(0, shape, &mut weights[..], &[0f32; 24][..]);
        let parameter = parameter.with_strides(&[4, 6], &strides, &[6, 1]).unwrap();
        matches!(Update::new(method, parameter, state.as_mut()), Err(Error::Shape(_)))
    };
    assert!(!refused(shape, 24, [1, 4]));
    assert!(refused(Shape::matrix(6, 4), 24, [6, 1]));
    assert!(refused(shape, 23, [6, 1]));
    assert!(refused(shape, 24, [1, 5]));
    assert!(refused(shape, 24, [0, 1]));
    assert!(State::new(method, Shape::matrix(usize::MAX, 3)).is_err());
}

/// Five steps in `f64`, straight from the definition.
fn reference_newton_schulz(values: &[f32], columns: usize) -> Vec<f64> {
    type Rows = Vec<Vec<f64>>;
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    let transpose =
        |x: &Rows| (0..x[0].len()).map(|j| x.iter().map(|row| row[j]).collect()).collect();
    let times_transposed = |a: &Rows, b: &Rows| {
        a.iter().map(|a| b.iter().map(|b| dot(a, b)).collect()).collect::<Rows>()
    };
    let norm = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() + 1e-7;
    let mut x: Rows = values
        .chunks(columns)
        .map(|row| row.iter().map(|&v| f64::from(v) / norm).collect())
        .collect();
    for _ in 0..5 {
        let a = times_transposed(&x, &x);
        let cubic = times_transposed(&a, &transpose(&x));
        let quintic = times_transposed(&a, &transpose(&cubic));
        let higher = cubic.iter().flatten().zip(quintic.iter().flatten());
        for (x, (cubic, quintic)) in x.iter_mut().flatten().zip(higher) {
            *x = 3.4445 * *x - 4.7750 * cubic + 2.0315 * quintic;
        }
    }
    x.concat()
}

#[test]
fn newton_schulz_matches_f64_for_any_shape() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(3));
    let edges = [(1, 1), (1, 50), (48, 48), (49, 17), (96, 144), (203, 197), (100, 260)];
    for (rows, columns) in
        edges.into_iter().chain([(); 25].map(|()| (rng.usize(1..70), rng.usize(1..70))))
    {
        let values = normal(&mut rng, rows * columns);
        let results = cpus.iter().map(|cpu| {
            let mut result = values.clone();
            newton_schulz(cpu, &mut result, Shape::matrix(rows, columns), 5, Coefficients::Jordan)
                .unwrap();
            result
        });
        let (results, case) = (results.collect::<Vec<_>>(), format!("{rows} × {columns}"));
        assert_close(&results[0], &reference_newton_schulz(&values, columns), 5e-5, &case);
        assert!(results.iter().all(|result| *result == results[0]), "{case}");
    }
}
