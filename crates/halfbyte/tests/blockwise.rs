//! Blockwise formats and W4A4: the same bytes everywhere, and products that follow the decoding.

mod common;

use common::{assert_close, cpus, normal};
use fastrand::Rng;
use halfbyte::format::serving::{deinterleave_linear_and_gate, interleave_linear_and_gate};
use halfbyte::format::{BlockSize, Blocks, Blockwise, Levels, Matrix, Nvfp4, Packed, Q8_0, Range};
use halfbyte::linear::{Compute, Inputs, Linear, Scratch, Shards, forward_stacked};
use halfbyte::{Clip, Cpu, ScaleRule};

fn formats(rng: &mut Rng) -> Vec<Blocks> {
    let mut all = vec![Blocks::new(Levels::Q4_0)];
    for levels in (2..=8).map(Levels::Int).chain([Levels::Nf3, Levels::Nf4]) {
        for range in [Range::Absmax, Range::MinMax] {
            let mut blocks = Blocks::new(levels);
            let size = [1, 7, 16, 48, 64, 64, 64, 1024, 0][rng.usize(..9)];
            blocks.size = if size == 0 { BlockSize::Tensor } else { BlockSize::Values(size) };
            (blocks.range, blocks.scale_shift) = (range, rng.bool());
            blocks.scale_shift &= blocks.check().is_ok();
            all.push(blocks);
        }
    }
    all
}

fn encode(cpu: &Cpu, values: &[f32], columns: usize, blocks: Blocks, rule: ScaleRule) -> Blockwise {
    let matrix = Matrix::new(values, values.len() / columns, columns).unwrap();
    Blockwise::encode(cpu, matrix, blocks, rule, None).unwrap().0
}

fn multiply_plainly(weights: &[f32], input: &[f32], columns: usize) -> Vec<f64> {
    let dot =
        |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
    input.chunks(columns).flat_map(|x| weights.chunks(columns).map(|w| dot(x, w))).collect()
}

#[test]
fn encoding_is_the_same_everywhere_and_search_lowers_the_error() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    for blocks in formats(&mut rng) {
        let columns = if blocks.levels == Levels::Q4_0 { 64 } else { 67 };
        let values = normal(&mut rng, if blocks.bits() == 3 { 600 } else { 40 } * columns);
        let [plain, searched] = [ScaleRule::Max, ScaleRule::Search].map(|rule| {
            let encoded = encode(&cpus[0], &values, columns, blocks, rule);
            assert!(
                cpus[1..].iter().all(|cpu| encode(cpu, &values, columns, blocks, rule) == encoded)
            );
            let decoded = encoded.decode(&cpus[1]);
            decoded.iter().zip(&values).map(|(a, b)| (a - b).powi(2)).sum::<f32>()
                / values.len() as f32
        });
        assert!(plain.sqrt() < 3.2 / (1 << blocks.bits()) as f32 * 1.5, "{blocks:?}: {plain}");
        // Searched ranges are rounded to 16 bits, which adds a little.
        assert!(searched < plain + 4e-6, "{blocks:?}: {searched} against {plain}");
    }
}

#[test]
fn layers_hold_and_multiply_what_was_encoded() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(2));
    let all = [formats(&mut rng), formats(&mut rng)].concat();
    for blocks in all.into_iter().map(Some).chain([None, None]) {
        let is_free = blocks.is_some_and(|blocks| blocks.levels != Levels::Q4_0);
        let columns = if is_free { [16, 48, 64, 67, 96, 320][rng.usize(..6)] } else { 320 };
        let (rows, tokens) = (rng.usize(1..40), [1, 2, 7, 65][rng.usize(..4)]);
        let (cpu, weights) = (&cpus[0], normal(&mut rng, rows * columns));
        let matrix = Matrix::new(&weights[..], rows, columns).unwrap();
        let clip = rng.bool().then_some(Clip::ZScore(1.0));
        let packs = match blocks {
            Some(blocks) => vec![Packed::Blockwise(
                Blockwise::encode(cpu, matrix, blocks, ScaleRule::Max, clip).unwrap().0,
            )],
            None => vec![
                Packed::Nvfp4(Nvfp4::encode(cpu, matrix, ScaleRule::Max).unwrap()),
                Packed::Q8_0(Q8_0::encode(cpu, matrix).unwrap()),
            ],
        };
        // Whole numbers up to ±127 pass the rounding unchanged, and the extremes test saturation.
        let level = |index: usize| {
            if index.is_multiple_of(16) || index < columns { 127 } else { rng.i8(-127..) }
        };
        let input = Vec::from_iter((0..tokens * columns).map(level).map(|x| f32::from(x) / 128.0));
        for (packed, cpu) in
            packs.iter().flat_map(|packed| cpus.iter().map(move |cpu| (packed, cpu)))
        {
            let (decoded, what) = (packed.decode(cpu), format!("{blocks:?}, {rows} × {columns}"));
            let expected = multiply_plainly(&decoded, &input, columns);
            let is_table =
                blocks.is_some_and(|blocks| matches!(blocks.levels, Levels::Nf3 | Levels::Nf4));
            // NormalFloat's levels are rounded to seven bits.
            let rounded = if is_table { 0.008 * columns as f64 } else { 1e-3 };
            for (compute, tolerance) in [(Compute::Float, 1e-4), (Compute::Int8, rounded)] {
                let layer =
                    Linear::from_packed(cpu, packed).unwrap().with_compute(compute).unwrap();
                let (mut output, mut alone) = (vec![0.0; tokens * rows], vec![0.0; rows]);
                layer.forward(cpu, &input, &mut output, &mut Scratch::default()).unwrap();
                assert_close(&output, &expected, tolerance, &what);
                let mut scalar = output.clone();
                layer.forward(&cpus[0], &input, &mut scalar, &mut Scratch::default()).unwrap();
                // NEON's products are signed, so it counts 8-bit codes from the middle.
                let has_bytes = blocks.is_some_and(|blocks| blocks.levels == Levels::Int(8));
                if !(has_bytes && cpu.kernels().name().starts_with("neon")) {
                    assert_eq!(output, scalar, "{what}");
                }
                layer.forward(cpu, &input[..columns], &mut alone, &mut Scratch::default()).unwrap();
                assert!(
                    alone == output[..rows] && layer.to_packed(cpu).unwrap() == *packed,
                    "{what}"
                );
                let (first, mut read) = (rows / 3, vec![0.0; (rows - rows / 3) * columns]);
                layer.read_rows(cpu, first..rows, &mut read).unwrap();
                let mut row = vec![f32::NAN; columns];
                layer.read_row(rows - 1, &mut row).unwrap();
                assert!(read.is_empty() || read.ends_with(&row));
                assert_close(
                    &read,
                    &Vec::from_iter(decoded[first * columns..].iter().map(|&w| w.into())),
                    1e-6,
                    &what,
                );
            }
        }
    }
}

#[test]
fn the_top_codes_never_saturate_and_give_the_same_bits_on_every_set() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(3));
    let weights = Vec::from_iter((0..64).map(|column| if column == 63 { -1.0 } else { 1.0 }));
    for mut blocks in formats(&mut rng).into_iter().skip(1) {
        blocks.size = BlockSize::Values(64);
        let packed = Packed::Blockwise(encode(&cpus[0], &weights, 64, blocks, ScaleRule::Max));
        let expected = multiply_plainly(&packed.decode(&cpus[0]), &[-1.0; 64], 64);
        let outputs = Vec::from_iter(cpus.iter().map(|cpu| {
            let (layer, mut output) = (Linear::from_packed(cpu, &packed).unwrap(), [0.0]);
            layer.forward(cpu, &[-1.0; 64], &mut output, &mut Scratch::default()).unwrap();
            assert_close(&output, &expected, 0.6, &format!("{blocks:?}"));
            output
        }));
        assert!(outputs.windows(2).all(|pair| pair[0] == pair[1]));
    }
}

#[test]
fn shards_keep_their_own_scales_and_share_the_largest_input_scale() {
    let (widths, columns, tokens, mut rng) = ([20, 5, 16], 48, 70, Rng::with_seed(4));
    let input = normal(&mut rng, tokens * columns);
    for cpu in cpus() {
        let (mut shards, mut decoded) = (Shards::new(columns, &widths), Vec::new());
        for (index, size) in [1.0, 0.125, 8.0].into_iter().enumerate() {
            let values =
                Vec::from_iter(normal(&mut rng, widths[index] * 96).iter().map(|w| w * size));
            let whole = Nvfp4::encode(
                &cpu,
                Matrix::new(&values[..], widths[index], 96).unwrap(),
                ScaleRule::Max,
            )
            .unwrap();
            let part = whole.slice(0..widths[index], 32..80).unwrap();
            assert!(
                whole.slice(0..1, 8..56).is_err()
                    && shards.load(&cpu, index, &whole, None).is_err()
            );
            shards.load(&cpu, index, &part, Some(2e-4 * size)).unwrap();
            decoded.extend(whole.decode(&cpu).chunks(96).flat_map(|row| &row[32..80]));
        }
        let encoded =
            Nvfp4::encode_input(&cpu, Matrix::new(&input[..], tokens, columns).unwrap(), 16e-4)
                .unwrap();
        let (layers, expected) =
            (shards.finish().unwrap(), multiply_plainly(&decoded, &encoded.decode(&cpu), columns));
        for inputs in [Inputs::Floats(&input), Inputs::Encoded(&encoded)] {
            let mut output = vec![0.0; expected.len()];
            forward_stacked(&cpu, &layers, inputs, &mut output, &mut Scratch::default()).unwrap();
            assert_close(&output, &expected, 1e-4, "W4A4");
        }
    }
    let error = Shards::new(columns, &widths).finish().unwrap_err();
    assert!(error.to_string().contains("shard 0 was never loaded"));
}

#[test]
fn interleaving_alternates_the_halves() {
    let mixed = interleave_linear_and_gate(b"aabbccddAABBCCDD", 8, 2).unwrap();
    assert_eq!(mixed, b"aabbAABBccddCCDD");
    assert_eq!(deinterleave_linear_and_gate(&mixed, 8, 2).unwrap(), b"aabbccddAABBCCDD");
    assert!(interleave_linear_and_gate(&mixed, 8, 3).is_err());
}
