//! Calibrated rounding against the plain kind, measured on the layer's output in `f64`.

mod common;

use common::{cpus, normal};
use fastrand::Rng;
use halfbyte::calibrate::{Feedback, Moments, Regression, Shortfall};
use halfbyte::format::{
    BlockSize, Blocks, Blockwise, Levels, Matrix, Mxfp4, Nvfp4, Packed, Q8_0, Range,
};
use halfbyte::{Cpu, ScaleRule};

/// A plain encoding in every kind of format, with the block whose scale can be searched.
fn encodings(cpu: &Cpu, matrix: Matrix) -> Vec<(Packed, Option<usize>)> {
    let blockwise = |levels, change: fn(&mut Blocks)| {
        let mut blocks = Blocks::new(levels);
        change(&mut blocks);
        let encoded = Blockwise::encode(cpu, matrix, blocks, ScaleRule::Search, None);
        encoded.map(|(encoded, _)| Packed::Blockwise(encoded))
    };
    let all = [
        (Nvfp4::encode(cpu, matrix, ScaleRule::Search).map(Packed::Nvfp4), Some(16)),
        (Mxfp4::encode(cpu, matrix, ScaleRule::Search).map(Packed::Mxfp4), Some(32)),
        (Q8_0::encode(cpu, matrix).map(Packed::Q8_0), Some(32)),
        (blockwise(Levels::Q4_0, |_| ()), Some(32)),
        (blockwise(Levels::Nf4, |_| ()), Some(64)),
        (blockwise(Levels::Int(3), |_| ()), Some(64)),
        (blockwise(Levels::Int(4), |blocks| blocks.range = Range::Absmax), Some(64)),
        (blockwise(Levels::Int(5), |blocks| blocks.size = BlockSize::Values(4)), Some(4)),
        (blockwise(Levels::Int(4), |blocks| blocks.size = BlockSize::Values(50)), None),
        (blockwise(Levels::Int(6), |blocks| blocks.size = BlockSize::Tensor), None),
    ];
    all.into_iter().filter_map(|(packed, block)| Some((packed.ok()?, block))).collect()
}

/// Inputs that lean on a few shared factors, with some strong channels.
fn correlated(rng: &mut Rng, tokens: usize, columns: usize) -> Vec<f32> {
    let (mixes, mut inputs) = (normal(rng, 8 * columns), normal(rng, tokens * columns));
    for row in inputs.chunks_mut(columns) {
        let factors = normal(rng, 8);
        for (column, (value, mix)) in row.iter_mut().zip(mixes.chunks(8)).enumerate() {
            *value += mix.iter().zip(&factors).map(|(a, b)| a * b).sum::<f32>();
            *value *= if column % 37 == 5 { 4.0 } else { 1.0 };
        }
    }
    inputs
}

fn output_error(cpu: &Cpu, weights: &[f32], packed: &Packed, inputs: &[f32]) -> f64 {
    let columns = packed.shape().1;
    let errors =
        Vec::from_iter(packed.decode(cpu).iter().zip(weights).map(|(a, b)| f64::from(a - b)));
    let square = |row: &[f64], x: &[f32]| {
        row.iter().zip(x).map(|(e, &x)| e * f64::from(x)).sum::<f64>().powi(2)
    };
    errors.chunks(columns).flat_map(|row| inputs.chunks(columns).map(move |x| square(row, x))).sum()
}

fn feedback(cpu: &Cpu, inputs: &[f32], columns: usize, block: Option<usize>) -> Feedback {
    let mut moments = Moments::new(columns).unwrap();
    inputs.chunks(333 * columns).for_each(|part| moments.add(cpu, part).unwrap());
    Feedback::new(cpu, &moments, block).unwrap()
}

#[test]
fn the_error_on_new_inputs_falls_and_the_bytes_are_the_same_everywhere() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(7));
    let fast = cpus.last().unwrap();
    for (rows, columns) in [(53, 64), (7, 192)] {
        let (weights, inputs) =
            (normal(&mut rng, rows * columns), correlated(&mut rng, 900, columns));
        let (seen, unseen) = inputs.split_at(700 * columns);
        let matrix = Matrix::new(&weights[..], rows, columns).unwrap();
        for (case, (plain, block)) in encodings(fast, matrix).into_iter().enumerate() {
            let refine = |cpu, rule| {
                feedback(cpu, seen, columns, block).refine(cpu, matrix, &plain, rule).unwrap()
            };
            let (better, unsearched) =
                (refine(fast, ScaleRule::Search), refine(fast, ScaleRule::Max));
            let [before, after, between] = [&plain, &better, &unsearched]
                .map(|packed| output_error(fast, &weights, packed, unseen));
            assert!(after < 0.6 * before, "case {case}: {after} after {before}");
            assert!(after <= between, "case {case}: the search gives {after}, not {between}");
            assert_eq!(better.bytes(), plain.bytes());
            assert!(cpus.iter().all(|cpu| refine(cpu, ScaleRule::Search) == better), "case {case}");
        }
    }
}

#[test]
fn merged_moments_and_priors_stand_for_their_tokens() {
    const COLUMNS: usize = 64;
    let (cpu, mut rng) = (Cpu::from_env(None).unwrap(), Rng::with_seed(9));
    // Integers up to 63 keep their values in seven bits, which makes every sum exact.
    let mut inputs = Vec::from_iter(correlated(&mut rng, 100, COLUMNS).iter().map(|x| x.round()));
    inputs[19 * COLUMNS..21 * COLUMNS].fill(63.0);
    let (few, many) = inputs.split_at(20 * COLUMNS);
    let moments_of = |parts: &[&[f32]]| {
        let mut moments = Moments::new(COLUMNS).unwrap();
        moments.add(&cpu, &parts.concat()).unwrap();
        moments
    };
    let weights = normal(&mut rng, 5 * COLUMNS);
    let matrix = Matrix::new(&weights[..], 5, COLUMNS).unwrap();
    let (plain, block) = encodings(&cpu, matrix).swap_remove(0);
    let outcome = |moments: &Moments| {
        let feedback = Feedback::new(&cpu, moments, block).unwrap();
        let refined = feedback.refine(&cpu, matrix, &plain, ScaleRule::Search).unwrap();
        (moments.tokens(), moments.input_scale(), refined)
    };
    let expected = outcome(&moments_of(&[few, many]));

    let mut merged = moments_of(&[few]);
    merged.merge(&cpu, &moments_of(&[many])).unwrap();
    assert_eq!(outcome(&merged), expected);

    let mut expert = moments_of(&[few]);
    expert.add_prior(&cpu, &moments_of(&[many, many]), 80.0).unwrap();
    expert.add_prior(&cpu, &moments_of(&[]), 80.0).unwrap();
    expert.add_prior(&cpu, &merged, 0.0).unwrap();
    assert!(expert.add_prior(&cpu, &merged, -1.0).is_err());
    assert!(expert.merge(&cpu, &Moments::new(COLUMNS + 1).unwrap()).is_err());
    assert_eq!(outcome(&expert), expected);
}

#[test]
fn poor_inputs_and_extreme_weights_give_a_remark_and_sound_weights() {
    const COLUMNS: usize = 64;
    let (cpu, mut rng) = (Cpu::from_env(None).unwrap(), Rng::with_seed(8));
    let mut changed = |change: fn(&mut [f32])| {
        let mut inputs = correlated(&mut rng, 300, COLUMNS);
        inputs.chunks_mut(COLUMNS).for_each(change);
        inputs
    };
    let cases = [
        (changed(|_| ()), None),
        (vec![], Some(Shortfall::NoInputs)),
        (changed(|row| row.fill(0.0)), Some(Shortfall::NoInputs)),
        (changed(|_| ())[..3 * COLUMNS].to_vec(), Some(Shortfall::FewTokens)),
        (changed(|row| row[10..50].fill(0.0)), Some(Shortfall::DeadChannels)),
        (changed(|row| row.copy_within(..32, 32)), Some(Shortfall::RepeatedChannels)),
        (changed(|row| row.fill(row[0])), Some(Shortfall::RepeatedChannels)),
        (changed(|row| row[3] *= 1e25), Some(Shortfall::Unusable)),
        (changed(|row| row[3] *= 1e12), None),
        (changed(|row| row.iter_mut().for_each(|value| *value *= 1e-15)), None),
    ];
    for (inputs, shortfall) in &cases {
        for size in [1.0, 0.0, 1e-25, 1e4, 1e30] {
            let weights = Vec::from_iter(normal(&mut rng, 5 * COLUMNS).iter().map(|w| w * size));
            let matrix = Matrix::new(&weights[..], 5, COLUMNS).unwrap();
            for (plain, block) in encodings(&cpu, matrix) {
                let feedback = feedback(&cpu, inputs, COLUMNS, block);
                assert_eq!(feedback.shortfall(), *shortfall);
                let refined = feedback.refine(&cpu, matrix, &plain, ScaleRule::Search).unwrap();
                let mut misses =
                    refined.decode(&cpu).into_iter().zip(&weights).map(|(a, b)| (a - b).abs());
                assert!(
                    misses.all(|miss| miss <= 5.0 * size + 1e-7),
                    "{shortfall:?} at {size}: {block:?}"
                );
            }
        }
    }
    assert!(Moments::new(4).unwrap().add(&cpu, &[0.0, f32::NAN, 0.0, 0.0]).is_err());
    assert!(Moments::new(1 << 30).is_err());
}

#[test]
fn regression_finds_a_planted_change() {
    let (tokens, columns, outputs) = (3000, 100, 50);
    let mut rng = Rng::with_seed(3);
    let (inputs, planted) =
        (correlated(&mut rng, tokens, columns), normal(&mut rng, outputs * columns));
    let factors = Vec::from_iter((0..tokens).map(|_| 0.5 + rng.f32()));
    let apply = |weights: &[f32]| {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        Vec::from_iter(
            inputs
                .chunks(columns)
                .flat_map(|x| weights.chunks(columns).map(move |row| dot(row, x))),
        )
    };
    let (wanted, mut first) = (apply(&planted), None);
    for cpu in cpus() {
        let (mut moments, mut regression) =
            (Moments::new(columns).unwrap(), Regression::new(columns, outputs).unwrap());
        moments.add_weighted(&cpu, &inputs, &factors).unwrap();
        regression.add(&cpu, &inputs, &wanted, &factors).unwrap();
        let found =
            regression.solve(&cpu, &Feedback::new(&cpu, &moments, Some(4)).unwrap()).unwrap();
        assert_eq!(&found, first.get_or_insert(found.clone()));
    }
    let misses: f32 =
        apply(&first.unwrap()).iter().zip(&wanted).map(|(a, b)| (a - b).powi(2)).sum();
    assert!(misses < 0.02 * wanted.iter().map(|value| value * value).sum::<f32>());
}

#[test]
fn feedback_between_rows_lowers_the_loss_that_gradients_see() {
    let (mut rng, all_cpus) = (Rng::with_seed(4), cpus());
    for (rows, columns) in [(130, 64), (410, 128)] {
        let (weights, inputs) =
            (normal(&mut rng, rows * columns), correlated(&mut rng, 400, columns));
        let (gradients, cpu) = (correlated(&mut rng, 2000, rows), &all_cpus[all_cpus.len() - 1]);
        let (training, held_out) = gradients.split_at(1980 * rows);
        let across = feedback(cpu, training, rows, None);
        assert!(across.remaining_loss(cpu, held_out).unwrap() < 0.3);
        assert!(across.remaining_loss(cpu, &normal(&mut rng, 20 * rows)).unwrap() > 1.0);
        let loss = |packed: &Packed| {
            let (decoded, mut total) = (packed.decode(cpu), 0.0);
            for gradient in held_out.chunks(rows) {
                let mut errors = vec![0.0; columns];
                for (index, (rounded, exact)) in decoded.iter().zip(&weights).enumerate() {
                    errors[index % columns] += gradient[index / columns] * (rounded - exact);
                }
                let change = |x: &[f32]| x.iter().zip(&errors).map(|(x, e)| x * e).sum::<f32>();
                total += inputs.chunks(columns).map(|x| change(x).powi(2)).sum::<f32>();
            }
            total
        };
        let matrix = Matrix::new(&weights[..], rows, columns).unwrap();
        for (plain, block) in encodings(cpu, matrix) {
            let by_column = feedback(cpu, &inputs, columns, block);
            let refine = |cpu| {
                by_column.refine_coupled(cpu, matrix, &plain, ScaleRule::Search, &across).unwrap()
            };
            let (apart, coupled) =
                (by_column.refine(cpu, matrix, &plain, ScaleRule::Search).unwrap(), refine(cpu));
            assert!(loss(&coupled) < 0.7 * loss(&apart), "{rows} rows in blocks of {block:?}");
            assert_eq!(coupled, refine(&all_cpus[0]));
        }
    }
}
