//! The NVFP4 and Q8_0 codecs against plain definitions of the formats.

mod common;

use common::{cpus, normal};
use fastrand::Rng;
use half::{bf16, f16};
use halfbyte::format::{Floats, Matrix, Nvfp4, Q8_0};
use halfbyte::{Cpu, Error, ScaleRule};

const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const RULES: [ScaleRule; 2] = [ScaleRule::Max, ScaleRule::Search];

fn e4m3(code: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(code >> 3), f64::from(code & 7) / 8.0);
    if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f64.powi(exponent - 7) }
}

/// The least squared error that any codes reach with this step.
fn least_error(block: &[f32], step: f64) -> f64 {
    let miss = |x: f32| E2M1.map(|level| (f64::from(x.abs()) - level * step).powi(2));
    block.iter().map(|&x| miss(x).into_iter().fold(f64::MAX, f64::min)).sum()
}

fn error(values: &[f32], decoded: &[f32]) -> f64 {
    values.iter().zip(decoded).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum()
}

fn encode(cpu: &Cpu, values: &[f32], rule: ScaleRule) -> Nvfp4 {
    Nvfp4::encode(cpu, Matrix::new(values, 1, values.len()).unwrap(), rule).unwrap()
}

/// Blocks whose sizes spread over `decades`, some of them zero.
fn spread(rng: &mut Rng, blocks: usize, decades: f32) -> Vec<f32> {
    let mut values = normal(rng, blocks * 16);
    for block in values.chunks_mut(16) {
        let size = if rng.u8(..10) == 0 { 0.0 } else { 10f32.powf(-decades * rng.f32()) };
        block.iter_mut().for_each(|value| *value *= size);
    }
    values
}

#[test]
fn every_kernel_set_encodes_the_same_bytes() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    for case in 0..40 {
        let (rows, columns) =
            (rng.usize(0..if case == 0 { 900 } else { 40 }), 32 * rng.usize(1..9));
        let single = spread(&mut rng, rows * columns / 16, [0.0, 2.0, 8.0][case % 3]);
        let half: Vec<_> = single.iter().copied().map(f16::from_f32).collect();
        let brain: Vec<_> = single.iter().copied().map(bf16::from_f32).collect();
        for values in [Floats::F32(&single), Floats::F16(&half), Floats::Bf16(&brain)] {
            let matrix = Matrix::new(values, rows, columns).unwrap();
            let results = |cpu| {
                let nvfp4 = RULES.map(|rule| Nvfp4::encode(cpu, matrix, rule).unwrap());
                let q8_0 = Q8_0::encode(cpu, matrix).unwrap();
                (nvfp4[1].decode(cpu), q8_0.decode(cpu), nvfp4, q8_0)
            };
            let reference = results(&cpus[0]);
            assert!(cpus[1..].iter().all(|cpu| results(cpu) == reference), "case {case}");
        }
    }
}

#[test]
fn codes_are_the_nearest_under_the_stored_scale() {
    let (cpu, mut rng) = (Cpu::from_env(None).unwrap(), Rng::with_seed(2));
    let values = spread(&mut rng, 2000, 8.0);
    for rule in RULES {
        let encoded = encode(&cpu, &values, rule);
        let decoded = encoded.decode(&cpu);
        for ((block, decoded), &scale) in
            values.chunks(16).zip(decoded.chunks(16)).zip(encoded.scales())
        {
            assert!((1..=126).contains(&scale));
            let least = least_error(block, e4m3(scale) * f64::from(encoded.global_scale()));
            assert!((error(block, decoded) - least).abs() <= 1e-4 * least);
        }
    }
}

#[test]
fn the_search_matches_trying_every_scale() {
    let (cpu, mut rng) = (Cpu::from_env(None).unwrap(), Rng::with_seed(3));
    let bell = normal(&mut rng, 16 * 1500);
    let heavy_tails: Vec<_> = bell.iter().map(|x| x.powi(3)).collect();
    let flat: Vec<_> = bell.iter().map(|_| rng.f32() - 0.5).collect();
    for values in [bell, heavy_tails, flat] {
        let [max, search] = RULES.map(|rule| encode(&cpu, &values, rule));
        let steps = (1..=126).map(|code| e4m3(code) * f64::from(search.global_scale()));
        let best =
            |block| steps.clone().map(|step| least_error(block, step)).fold(f64::MAX, f64::min);
        let found = error(&values, &search.decode(&cpu));
        assert!(found < 1.0005 * values.chunks(16).map(best).sum::<f64>());
        assert!(found < 0.85 * error(&values, &max.decode(&cpu)));
    }
}

#[test]
fn extreme_tensors_stay_finite() {
    for cpu in cpus() {
        for size in [0.0, -0.0, 1e-45, 1e-38, 1e-20, 1e20, f32::MAX] {
            for rule in RULES {
                let encoded = encode(&cpu, &[size; 16 * 17], rule);
                assert!(encoded.scales().iter().all(|&scale| scale <= 126));
                assert!(
                    encoded.global_scale().is_normal()
                        && encoded.global_scale().recip().is_normal()
                );
                for value in encoded.decode(&cpu) {
                    assert!(
                        (value - size).abs() <= (size * 1e-6).max(1e-37),
                        "{size} became {value}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_group_shares_its_global_scale() {
    let cpu = Cpu::from_env(None).unwrap();
    let matrix = Matrix::new(&[0.5f32; 16][..], 1, 16).unwrap();
    let scale = |largest| Nvfp4::encode_in_group(&cpu, matrix, ScaleRule::Max, largest);
    assert_eq!(scale(2688.0).unwrap().global_scale(), 1.0);
    assert_eq!(scale(0.1).unwrap().global_scale(), 0.5 / 2688.0);
    assert!(scale(f32::NAN).is_err());
}

#[test]
fn q8_0_rounds_halves_away_from_zero() {
    let mut values = [0.0; 32];
    values[..5].copy_from_slice(&[127.0, 0.5, -0.5, 2.5, 0.49999997]);
    for cpu in cpus() {
        let encoded = Q8_0::encode(&cpu, Matrix::new(&values[..], 1, 32).unwrap()).unwrap();
        assert_eq!(encoded.as_bytes()[..7], [0x00, 0x3c, 127, 1, 255, 3, 0]);
        assert_eq!(Q8_0::from_bytes(1, 32, encoded.as_bytes()).unwrap(), encoded);
    }
}

#[test]
fn bad_input_is_refused() {
    for cpu in cpus() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut values = [1.0; 96];
            values[69] = bad;
            let matrix = Matrix::new(&values[..], 3, 32).unwrap();
            let place = Error::NonFinite { row: 2, column: 5 };
            assert_eq!(Nvfp4::encode(&cpu, matrix, ScaleRule::Max).unwrap_err(), place);
            assert_eq!(Q8_0::encode(&cpu, matrix).unwrap_err(), place);
        }
        let ragged = Matrix::new(&[0f32; 24][..], 1, 24).unwrap();
        assert!(matches!(Nvfp4::encode(&cpu, ragged, ScaleRule::Max), Err(Error::Shape(_))));
        assert!(Q8_0::encode(&cpu, Matrix::new(&[1e10f32; 32][..], 1, 32).unwrap()).is_err());
    }
    let parts = |scale, global| Nvfp4::from_parts(1, 16, vec![0; 8], vec![scale], global);
    assert!(parts(126, 1.0).is_ok());
    assert!(
        [parts(127, 1.0), parts(200, 1.0), parts(1, 0.0), parts(1, f32::NAN)]
            .iter()
            .all(Result::is_err)
    );
    assert!(Matrix::new(&[0f32; 4][..], usize::MAX, 2).is_err());
}
