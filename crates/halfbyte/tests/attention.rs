//! Attention on packed pages against `f64` arithmetic on the tokens that the cache reads back.

mod common;

use common::{assert_close, cpus, normal, random_options, read_all, tokens_of, widen};
use fastrand::Rng;
use halfbyte::Cpu;
use halfbyte::kv::{Attention, LayerCache, Options, Shape, View, invariant_run};

/// The last token's output in each sequence, from the positions that `sees` allows.
fn attend_plainly(
    cpu: &Cpu,
    view: &View,
    attention: &Attention,
    queries: &[f32],
    sees: impl Fn(usize, usize) -> bool,
) -> Vec<f64> {
    let (Shape { heads, head_size, .. }, held) = (view.shape(), view.positions());
    let [keys, values] = read_all(cpu, view);
    let mut output = Vec::new();
    for (row, query) in queries.chunks(head_size).enumerate() {
        let (sequence, head) = (row / attention.heads, row % attention.heads);
        let start = |position: usize| {
            let token = sequence * held.len() + position - held.start;
            (token * heads + head / (attention.heads / heads)) * head_size
        };
        let weight = |position| {
            let products =
                query.iter().zip(&keys[start(position)..]).map(|(q, k)| f64::from(q * k));
            let score = products.sum::<f64>() * f64::from(attention.scale);
            attention.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp()
        };
        let seen = held.clone().filter(|&position| sees(sequence, position));
        let weights = Vec::from_iter(seen.map(|position| (start(position), weight(position))));
        let sink = attention.sink_scores.map_or(0.0, |scores| f64::from(scores[head]).exp());
        let total = weights.iter().map(|(_, weight)| weight).sum::<f64>() + sink;
        output.extend((0..head_size).map(|channel| {
            weights
                .iter()
                .map(|(start, weight)| weight / total * f64::from(values[start + channel]))
                .sum::<f64>()
        }));
    }
    output
}

#[test]
fn every_scheme_matches_its_read_back_however_the_prompt_is_chunked() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    let sizes = [64, 80, 96, 128, 256, 2, 10, 24, 16, 48, 16, 32];
    for (case, head_size) in sizes.into_iter().chain([16, 24].repeat(8)).enumerate() {
        let (batch, heads) =
            if head_size > 48 { (1, 1) } else { (rng.usize(1..3), rng.usize(1..3)) };
        let (shape, len) = (Shape { batch, heads, head_size }, rng.usize(100..230));
        let options = random_options(&mut rng, head_size, case);
        let padding = Vec::from_iter((0..batch).map(|_| [0, 0, 5, 60, 70][rng.usize(..5)]));
        let mut attention = Attention::new(heads * (1 + case % 8), 2.0 / (head_size as f32).sqrt());
        let sinks = normal(&mut rng, attention.heads);
        attention.softcap = (case % 5 == 4).then_some(2.0);
        attention.sink_scores = (case % 7 == 6).then_some(&sinks);
        let [q, k, v] = [attention.heads, heads, heads]
            .map(|heads| normal(&mut rng, batch * len * heads * head_size));
        let part = |data: &[f32], positions| tokens_of(data, batch, len, positions);

        for cpu in &cpus {
            let mut cache = LayerCache::new(shape, &options).unwrap();
            cache.set_padding(&padding).unwrap();
            let mut run = |cache: &mut LayerCache, end: usize| {
                let new = cache.len()..end;
                let view =
                    cache.append(cpu, &part(&k, new.clone()), &part(&v, new.clone())).unwrap();
                let queries = part(&q, new);
                let mut output = vec![rng.f32(); queries.len()];
                view.attend(cpu, &attention, &queries, &mut output).unwrap();
                (view, output)
            };
            let (_, whole) = run(&mut cache.clone(), len);
            for end in [1, 2, 40, 94, 95, 96, 97, 99, 158, 160, 161, len - 1, len] {
                if !(cache.len() + 1..=len).contains(&end) {
                    continue;
                }
                let (start, what) = (cache.len(), format!("{shape:?} {options:?} at {end}"));
                let (view, output) = run(&mut cache, end);
                let expected = Vec::from_iter(part(&whole, start..end).into_iter().map(f64::from));
                assert_close(&output, &expected, 3e-5, &what);
                if end == start + 1 {
                    let first = end.saturating_sub(options.window.unwrap_or(end));
                    let sees = |sequence: usize, position| position >= first.max(padding[sequence]);
                    let expected =
                        attend_plainly(cpu, &view, &attention, &part(&q, start..end), sees);
                    assert_close(&output, &expected, 3e-5, &what);
                }
            }
        }
    }
}

#[test]
fn long_contexts_and_masks_match_on_any_number_of_threads() {
    let (shape, len) = (Shape { batch: 2, heads: 2, head_size: 16 }, 2500);
    let mut rng = Rng::with_seed(2);
    let [q, k, v] = [3, len, len].map(|rows| normal(&mut rng, rows * 2 * 2 * 16));
    let masked = len - 77;
    let mask = Vec::from_iter(
        (0..2 * masked).map(|i| [0, 1, 128][rng.usize(..3)] * u8::from(i % 900 > 200)),
    );
    for (bits, mask) in [(4, None), (8, Some(&mask[..])), (16, Some(&mask[..]))] {
        let mut attention = Attention::new(6, 0.7);
        attention.mask = mask;
        let sees = |sequence: usize, position: usize| {
            mask.is_none_or(|mask| position >= 77 && mask[sequence * masked + position - 77] > 0)
        };
        let outputs = Vec::from_iter(cpus().iter().map(|cpu| {
            let mut cache = LayerCache::new(shape, &Options::new(bits, bits)).unwrap();
            cache.append(cpu, &k, &v).unwrap();
            let mut output = vec![0.0; q.len()];
            cache.view().attend(cpu, &attention, &q, &mut output).unwrap();
            assert_close(
                &output,
                &attend_plainly(cpu, cache.view(), &attention, &q, sees),
                3e-5,
                "split",
            );
            output
        }));
        assert!(outputs.chunks(2).all(|threads| threads[0] == threads[1]));
    }
}

#[test]
fn integer_products_are_near_float_ones_and_alike_on_every_set() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(7));
    let sizes = [64, 80, 96, 128, 256, 2, 10, 24, 16, 48, 32, 16, 64, 80, 10];
    for (case, head_size) in sizes.into_iter().enumerate() {
        let (shape, len) = (Shape { batch: 1, heads: 1, head_size }, 300);
        let mut options = random_options(&mut rng, head_size, case);
        if case >= 12 {
            options = Options::new(8, [4, 8][case % 2]);
        }
        options.window = None;
        let has_bytes = options.keys.bits == 8 || options.values.bits == 8;
        let float = Attention::new(1 + case % 6, (head_size as f32).sqrt().recip());
        let mut integer = float;
        integer.in_integers = true;
        let [k, v] = [0; 2].map(|_| normal(&mut rng, len * head_size));
        // A token alone, and a block of them. Equal queries give the largest sums of codes.
        for tokens in [1, 9] {
            let mut queries = normal(&mut rng, tokens * float.heads * head_size);
            queries[..head_size].fill(1.0);
            let attend = |cpu: &Cpu, attention: &Attention, queries: &[f32]| {
                let mut cache = LayerCache::new(shape, &options).unwrap();
                let mut output = vec![0.0; queries.len()];
                let view = cache.append(cpu, &k, &v).unwrap();
                view.attend(cpu, attention, queries, &mut output).unwrap();
                output
            };
            let what = format!("{shape:?} {options:?}, {tokens} tokens");
            let [reference, exact] = [integer, float].map(|how| attend(&cpus[0], &how, &queries));
            assert_close(&reference, &widen(&exact), 0.02, &what);
            let is_default = !(5..12).contains(&case);
            assert!(!is_default || reference != exact, "{what}: nothing was rounded");
            for cpu in cpus.iter().filter(|_| is_default || tokens == 1) {
                let found = attend(cpu, &integer, &queries);
                let name = cpu.kernels().name();
                if has_bytes && name != "scalar" && !name.ends_with("vnni") {
                    assert_close(&found, &widen(&exact), 0.02, &what);
                } else {
                    assert!(found == reference, "{what}");
                }
            }
            queries[0] = f32::NAN;
            assert!(attend(&cpus[cpus.len() - 1], &integer, &queries)[0].is_nan(), "{what}");
        }
    }
}

/// The relative error of attention at 4 bits, and the keys' width. Keys get `offset` in `channels`,
/// and then RoPE.
fn loss_with_offset(cpu: &Cpu, offset: f32, channels: &[usize], base: f32) -> (f64, u32) {
    let (len, size, mut rng) = (512, 64, Rng::with_seed(3));
    let [q, mut k, v] = [0; 3].map(|_| normal(&mut rng, len * size));
    for (position, key) in k.chunks_mut(size).enumerate() {
        channels.iter().for_each(|&c| key[c] += offset / (channels.len() as f32).sqrt());
        for pair in 0..size / 2 {
            let (sin, cos) = (position as f32 * base.powf(pair as f32 / -32.0)).sin_cos();
            let (x, y) = (key[pair], key[pair + 32]);
            (key[pair], key[pair + 32]) = (x * cos - y * sin, y * cos + x * sin);
        }
    }
    let shape = Shape { batch: 1, heads: 1, head_size: size };
    let (mut cache, mut output) = (LayerCache::new(shape, &Options::new(4, 4)).unwrap(), q.clone());
    cache
        .append(cpu, &k, &v)
        .unwrap()
        .attend(cpu, &Attention::new(1, 0.125), &q, &mut output)
        .unwrap();
    let (mut error, mut total) = (0.0, 0.0);
    for position in 128..len {
        let query = &q[position * size..][..size];
        let score = |key: &[f32]| {
            key.iter().zip(query).map(|(&k, &q)| f64::from(k) * f64::from(q) / 8.0).sum()
        };
        let scores: Vec<f64> = k.chunks(size).take(position + 1).map(score).collect();
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights = Vec::from_iter(scores.iter().map(|score| (score - peak).exp()));
        for channel in 0..size {
            let terms = weights
                .iter()
                .zip(v[channel..].iter().step_by(size))
                .map(|(w, &v)| w * f64::from(v));
            let expected = terms.sum::<f64>() / weights.iter().sum::<f64>();
            error += (f64::from(output[position * size + channel]) - expected).powi(2);
            total += expected * expected;
        }
    }
    ((error / total).sqrt(), cache.key_bits())
}

#[test]
fn a_key_offset_before_rope_costs_at_most_double() {
    let cpu = Cpu::from_env(None).unwrap();
    let mut widths = Vec::new();
    for base in [1e4, 1e6] {
        let (plain, bits) = loss_with_offset(&cpu, 0.0, &[], base);
        assert_eq!(bits, 4);
        let spreads: [&[usize]; 3] = [&[0, 1, 2, 3], &[3, 17, 40, 62], &[28, 29, 62, 63]];
        for channels in spreads.into_iter().chain([0, 10, 14, 16, 18, 20, 24, 28, 31].chunks(1)) {
            let (loss, bits) = loss_with_offset(&cpu, 600.0, channels, base);
            assert!(loss <= 2.0 * plain, "{channels:?}, base {base}: {loss} against {plain}");
            widths.push(bits);
        }
    }
    assert!([4, 8, 16].iter().all(|bits| widths.contains(bits)), "{widths:?}");
}

#[test]
fn wrong_queries_are_refused() {
    let (cpu, shape) = (Cpu::from_env(None).unwrap(), Shape { batch: 1, heads: 2, head_size: 2 });
    let mut options = Options::new(4, 4);
    options.window = Some(8);
    let mut cache = LayerCache::new(shape, &options).unwrap();
    cache.append(&cpu, &[1.0; 4 * 200], &[1.0; 4 * 200]).unwrap();
    let refusal = |heads, scale, mask, len| {
        let mut attention = Attention::new(heads, scale);
        attention.mask = mask;
        let result = cache.view().attend(&cpu, &attention, &vec![0.0; len], &mut vec![0.0; len]);
        result.unwrap_err().to_string()
    };
    assert!(refusal(3, 1.0, None, 6).contains("3 query heads"));
    assert!(refusal(2, 1.0, None, 5).contains("whole rows"));
    assert!(refusal(2, 1.0, None, 4 * 201).contains("append"));
    assert!(refusal(2, 1.0, None, 4 * 100).contains("holds 128..200"));
    assert!(refusal(2, f32::NAN, None, 4).contains("finite"));
    assert!(refusal(2, 1.0, Some(&[1; 201]), 4).contains("201 positions"));
    assert!(refusal(2, 1.0, Some(&[1; 100]), 4).contains("holds 128..200"));
}

#[test]
fn invariant_runs_give_the_bits_of_single_tokens_and_a_crop_leaves_no_trace() {
    let mut rng = Rng::with_seed(9);
    for (case, cpu) in cpus().iter().cycle().skip(2).take(14).enumerate() {
        let (shape, group) =
            (Shape { batch: 1, heads: 1, head_size: 16 }, [1, 1, 2, 3, 9][case % 5]);
        let options = random_options(&mut rng, 16, case);
        let mut attention = Attention::new(group, 0.5);
        attention.in_integers = case % 3 != 1;
        // Beyond 16 pages, a context is divided among tasks.
        let (start, end) = if case == 0 { (1000, 1100) } else { (1, 200) };
        let [keys, values, queries] =
            [1, 1, group].map(|heads| normal(&mut rng, (end + 40) * heads * 16));
        let feed = |cache: &mut LayerCache, tokens: usize| {
            let (from, to) = (cache.len() * 16, (cache.len() + tokens) * 16);
            let view = cache.append(cpu, &keys[from..to], &values[from..to]).unwrap();
            let mut output = vec![0.0; tokens * group * 16];
            view.attend(cpu, &attention, &queries[from * group..to * group], &mut output).unwrap();
            output
        };
        let mut plain = LayerCache::new(shape, &options).unwrap();
        feed(&mut plain, start);
        let (mut drafting, mut longest_run) = (plain.clone(), 0);
        while plain.len() < end {
            let (kept, mut found) = (rng.usize(1..12), vec![]);
            drafting.expect_crops(true);
            while drafting.len() < plain.len() + 12 {
                let run = invariant_run(cpu, drafting.len(), group, options.window);
                longest_run = longest_run.max(run);
                found.extend(feed(&mut drafting, run));
            }
            let expected = Vec::from_iter((0..kept).flat_map(|_| feed(&mut plain, 1)));
            assert_eq!(found[..expected.len()], expected, "case {case} at {}", plain.len());
            drafting.crop(cpu, plain.len()).unwrap();
            drafting.expect_crops(false);
            assert_eq!(drafting.memory(), plain.memory(), "case {case} at {}", plain.len());
        }
        assert_eq!(longest_run > 1, group < 9);
    }
}
