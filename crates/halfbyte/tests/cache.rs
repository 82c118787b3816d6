//! What the cache stores, what each operation does to it, and what it reports.

mod common;

use common::{cpus, normal, random_options, read_all, tokens_of};
use fastrand::Rng;
use half::f16;
use halfbyte::Cpu;
use halfbyte::format::Matrix;
use halfbyte::kv::{LayerCache, Options, Per, Quantized, Scales, Scheme, Shape, estimate};

const SHAPE: Shape = Shape { batch: 2, heads: 2, head_size: 24 };
const WIDTH: usize = 2 * 24;

fn filled(cpu: &Cpu, options: &Options, data: &[f32]) -> LayerCache {
    let mut cache = LayerCache::new(SHAPE, options).unwrap();
    cache.append(cpu, data, data).unwrap();
    cache
}

fn random_tokens(seed: u64, len: usize) -> Vec<f32> {
    normal(&mut Rng::with_seed(seed), 2 * len * WIDTH)
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error = actual.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2));
    let size: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    (error.sum::<f64>() / size.max(f64::MIN_POSITIVE)).sqrt()
}

#[test]
fn appends_keep_sealed_pages_and_take_the_estimated_memory() {
    let (cpus, mut rng, len) = (cpus(), Rng::with_seed(1), 330);
    let data = random_tokens(1, len);
    for (case, cpu) in cpus.iter().cycle().take(42).enumerate() {
        let options = random_options(&mut rng, SHAPE.head_size, case);
        let mut cache = LayerCache::new(SHAPE, &options).unwrap();
        while cache.len() < len {
            let end = len.min(cache.len() + [0, 1, 1, 15, 31, 100][rng.usize(..6)]);
            let new = tokens_of(&data, 2, len, cache.len()..end);
            cache.append(cpu, &new, &new).unwrap();
            assert_eq!(
                cache.memory(),
                estimate(SHAPE, &options, end).unwrap(),
                "{options:?}, {end}"
            );
        }
        let read = read_all(cpu, cache.view());
        assert!(read == read_all(cpu, filled(cpu, &options, &data).view()));
        let expected = tokens_of(&data, 2, len, cache.view().positions());
        let scalar = read_all(&cpus[0], filled(&cpus[0], &options, &data).view());
        for ((read, scalar), scheme) in
            read.iter().zip(scalar).zip([&options.keys, &options.values])
        {
            let limit = [0.19, 0.012, 3e-4][scheme.bits as usize / 8];
            assert!(relative_error(read, &expected) < limit, "{scheme:?}");
            assert!(relative_error(read, &scalar) < limit / 10.0, "{scheme:?}");
        }
    }
}

#[test]
fn the_first_and_the_latest_tokens_are_plain_half_precision() {
    let (cpu, data) = (Cpu::from_env(None).unwrap(), random_tokens(2, 223));
    let rounded = Vec::from_iter(data.iter().map(|&value| f16::from_f32(value).to_f32()));
    for read in read_all(&cpu, filled(&cpu, &Options::new(4, 4), &data).view()) {
        for (positions, is_exact) in
            [(0..16, true), (16..17, false), (127..128, false), (128..223, true)]
        {
            let [read, rounded] =
                [&read, &rounded].map(|all| tokens_of(all, 2, 223, positions.clone()));
            assert_eq!(read == rounded, is_exact, "{positions:?}");
        }
    }
}

#[test]
fn awkward_data_round_trips() {
    let noise = random_tokens(3, 200);
    type Reshape = fn(f32) -> f32;
    let cases: [(&str, Reshape, f64); 8] = [
        ("zero", |_| 0.0, 0.0),
        ("constant", |_| 3.7, 5e-4),
        ("one-signed", |x| 10.0 + x, 0.01),
        ("negative", |x| -1000.0 - x.abs(), 1e-3),
        ("tiny", |x| x * 1e-6, 0.09),
        ("minute", |x| x * 1e-30, 0.09),
        ("beyond f16", |x| x * 1e6, 0.09),
        ("extreme", |x| f32::MAX.copysign(x), 0.09),
    ];
    for cpu in cpus() {
        for (name, shape, limit) in cases {
            let data = Vec::from_iter(noise.iter().copied().map(shape));
            for read in read_all(&cpu, filled(&cpu, &Options::new(4, 4), &data).view()) {
                assert!(relative_error(&read, &data) <= limit, "{name}");
            }
        }
    }
}

#[test]
fn a_sequence_that_grows_beyond_half_precision_keeps_its_earlier_tokens() {
    let (cpu, data) = (Cpu::from_env(None).unwrap(), random_tokens(4, 1));
    let mut cache =
        filled(&cpu, &Options::new(16, 16), &Vec::from_iter(data.iter().map(|x| x * 50.0)));
    let huge = Vec::from_iter(data.iter().map(|x| x * 1e5));
    cache.append(&cpu, &huge, &huge).unwrap();
    let [keys, _] = read_all(&cpu, cache.view());
    let first = Vec::from_iter(tokens_of(&keys, 2, 2, 0..1).iter().map(|x| x / 50.0));
    assert!(relative_error(&first, &data) < 1e-3);
    assert!(relative_error(&tokens_of(&keys, 2, 2, 1..2), &huge) < 1e-3);
}

#[test]
fn overwriting_changes_only_its_own_pages() {
    let (cpu, old, new) =
        (Cpu::from_env(None).unwrap(), random_tokens(5, 300), random_tokens(6, 20));
    for start in [0, 10, 120, 250, 290, 300] {
        let mut cache = filled(&cpu, &Options::new(4, 8), &old);
        let before = read_all(&cpu, cache.view());
        cache.overwrite(&cpu, start, &new, &new).unwrap();
        let len = 300.max(start + 20);
        assert_eq!(cache.memory(), estimate(SHAPE, &Options::new(4, 8), len).unwrap());
        for (before, after) in before.iter().zip(read_all(&cpu, cache.view())) {
            assert!(relative_error(&tokens_of(&after, 2, len, start..start + 20), &new) < 0.1);
            for position in (0..300).filter(|position| !(start..start + 20).contains(position)) {
                let token = position..position + 1;
                let moved = relative_error(
                    &tokens_of(&after, 2, len, token.clone()),
                    &tokens_of(before, 2, 300, token),
                );
                let shares_a_page = (start / 64..=(start + 19) / 64).contains(&(position / 64));
                assert!(moved <= if shares_a_page { 0.15 } else { 0.0 }, "{position} from {start}");
            }
        }
    }
}

#[test]
fn cropping_keeps_what_remains_and_an_expected_crop_leaves_no_trace() {
    let (cpu, data) = (Cpu::from_env(None).unwrap(), random_tokens(7, 400));
    let (part, noise) = (|range| tokens_of(&data, 2, 400, range), random_tokens(8, 128));
    for len in [0, 1, 63, 64, 95, 96, 130, 160, 250, 399] {
        let mut cache = filled(&cpu, &Options::new(4, 4), &data);
        let before = read_all(&cpu, cache.view());
        cache.crop(&cpu, len).unwrap();
        for (before, after) in before.iter().zip(read_all(&cpu, cache.view())) {
            assert!(relative_error(&after, &tokens_of(before, 2, 400, 0..len)) < 3e-4, "{len}");
        }
        cache.append(&cpu, &part(len..400), &part(len..400)).unwrap();
        assert!(relative_error(&read_all(&cpu, cache.view())[0], &data) < 0.09);

        for window in [None, Some(50)] {
            let mut options = Options::new(4, 4);
            options.window = window;
            let mut cache = filled(&cpu, &options, &part(0..len));
            cache.expect_crops(true);
            cache.append(&cpu, &noise, &noise).unwrap();
            cache.crop(&cpu, len).unwrap();
            assert_eq!(cache.memory(), estimate(SHAPE, &options, len).unwrap());
            cache.append(&cpu, &part(len..400), &part(len..400)).unwrap();
            cache.expect_crops(false);
            assert!(
                read_all(&cpu, cache.view())
                    == read_all(&cpu, filled(&cpu, &options, &data).view())
            );
        }
    }
}

#[test]
fn reordered_sequences_share_pages_until_they_differ() {
    let (cpu, data) = (Cpu::from_env(None).unwrap(), random_tokens(9, 200));
    let mut cache = filled(&cpu, &Options::new(4, 4), &data);
    let ([before, _], bytes) = (read_all(&cpu, cache.view()), cache.memory().bytes);
    cache.reorder(&[1, 1, 0]).unwrap();
    assert_eq!(cache.memory().bytes, bytes);
    let new = normal(&mut Rng::with_seed(1), 3 * WIDTH);
    cache.append(&cpu, &new, &new).unwrap();
    let ([after, _], (first, second)) =
        (read_all(&cpu, cache.view()), before.split_at(200 * WIDTH));
    assert!(tokens_of(&after, 3, 201, 0..200) == [second, second, first].concat());
    assert!(relative_error(&tokens_of(&after, 3, 201, 200..201), &new) < 1e-3);
}

#[test]
fn padding_takes_no_part_in_the_ranges() {
    let (cpu, data) = (Cpu::from_env(None).unwrap(), random_tokens(10, 200));
    let read_with = |filler: f32| {
        let (mut cache, mut data) =
            (LayerCache::new(SHAPE, &Options::new(4, 4)).unwrap(), data.clone());
        data[..70 * WIDTH].fill(filler);
        cache.set_padding(&[70, 0]).unwrap();
        cache.append(&cpu, &data, &data).unwrap();
        read_all(&cpu, cache.view())
    };
    let [keys, values] = read_with(1000.0);
    assert!(relative_error(&keys[70 * WIDTH..86 * WIDTH], &data[70 * WIDTH..86 * WIDTH]) < 1e-3);
    assert!([keys, values] == read_with(0.0));
}

#[test]
fn a_refused_operation_changes_nothing() {
    let (cpu, good) = (Cpu::from_env(None).unwrap(), random_tokens(11, 2));
    let mut options = Options::new(4, 4);
    (options.window, options.capacity) = (Some(100), Some(302));
    let mut cache = filled(&cpu, &options, &random_tokens(12, 300));
    let (before, mut bad) = (read_all(&cpu, cache.view()), good.clone());
    bad[3 * WIDTH + 30] = f32::INFINITY;
    let refusals = [
        (cache.append(&cpu, &bad, &good).map(drop), "key at position 301 of sequence 1, head 1"),
        (cache.overwrite(&cpu, 200, &good, &bad), "value at position 201"),
        (cache.overwrite(&cpu, 301, &good, &good), "gap"),
        (cache.overwrite(&cpu, 100, &good, &good), "freed"),
        (cache.append(&cpu, &good.repeat(2), &good.repeat(2)).map(drop), "capacity of 302"),
        (cache.append(&cpu, &good[1..], &good[1..]).map(drop), "whole rows"),
        (cache.append(&cpu, &good, &good.repeat(2)).map(drop), "values has"),
        (cache.crop(&cpu, 200), "freed"),
        (cache.reorder(&[0, 2]), "no sequence 2"),
        (cache.reorder(&[]), "batch is 0"),
        (cache.set_padding(&[0, 3]), "sequence 1"),
    ];
    for (result, expected) in refusals {
        assert!(result.clone().unwrap_err().to_string().contains(expected), "{result:?}");
    }
    assert!(cache.len() == 300 && read_all(&cpu, cache.view()) == before);
    cache.crop(&cpu, 300 - 32).unwrap();
}

#[test]
fn options_without_a_meaning_are_refused() {
    fn fixed(scales: &[f32], zero_points: Option<Vec<f32>>) -> Option<Scales> {
        Some(Scales { scales: scales.into(), zero_points })
    }
    type Change = fn(&mut Options);
    let cases: [(Change, &str); 9] = [
        (|options| options.keys.bits = 3, "4, 8 or 16"),
        (|options| (options.keys.bits, options.keys.symmetric) = (16, true), "no scales"),
        (|options| options.values.fixed = fixed(&[1.0], Some(vec![0.0])), "per token"),
        (|options| options.keys.fixed = fixed(&[1.0], None), "needs a `zero_point`"),
        (|options| options.keys.fixed = fixed(&[1.0; 3], Some(vec![0.0])), "there are 24"),
        (|options| options.keys.fixed = fixed(&[0.0], Some(vec![0.0])), "positive"),
        (|options| options.keys.fixed = fixed(&[1e38], Some(vec![0.0])), "smaller"),
        (|options| options.window = Some(0), "window"),
        (|options| options.capacity = Some(0), "capacity"),
    ];
    for (change, expected) in cases {
        let mut options = Options::new(4, 4);
        change(&mut options);
        let error = LayerCache::new(SHAPE, &options).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(estimate(SHAPE, &Options::new(4, 4), usize::MAX / 8).is_err());
}

#[test]
fn the_quantizer_is_within_half_a_step_and_the_same_everywhere() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(13));
    for (case, (rows, columns)) in
        [(0, 3), (3, 0), (1, 1), (5, 7), (1001, 67)].repeat(12).into_iter().enumerate()
    {
        let mut scheme =
            Scheme::new([4, 8][case % 2], [Per::Channel, Per::Token, Per::Tensor][case % 3]);
        scheme.symmetric = case % 4 < 2;
        let (size, offset) = [(1.0, 0.0), (1e-6, 0.0), (1.0, 50.0), (0.0, -3.0)][rng.usize(..4)];
        let values =
            Vec::from_iter(normal(&mut rng, rows * columns).iter().map(|x| x * size + offset));
        let encode = |cpu| {
            Quantized::encode(cpu, Matrix::new(&values[..], rows, columns).unwrap(), &scheme)
                .unwrap()
        };
        for cpu in &cpus {
            let (encoded, mut decoded) = (encode(cpu), vec![0.0; values.len()]);
            assert!(encoded == encode(&cpus[0]));
            encoded.decode(cpu, &mut decoded).unwrap();
            for (index, (decoded, value)) in decoded.iter().zip(&values).enumerate() {
                let step = encoded.scales()[[index % columns, index / columns, 0][case % 3]];
                assert!((decoded - value).abs() <= 0.501 * step + 1e-6 * value.abs(), "{scheme:?}");
            }
        }
    }
}
