//! Measures how fast this machine reads memory and multiplies floats. Prints one JSON object.
#![allow(unsafe_code)]

use halfbyte::Cpu;
use std::hint::black_box;
use std::time::Instant;

const BYTES: usize = 1 << 30;
const ROUNDS: usize = 20_000_000;

/// The highest rate of several tries. `work` takes its thread's number and returns its amount.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let once = |_| {
        let (start, work) = (Instant::now(), &work);
        let amount: usize = std::thread::scope(|scope| {
            let all = Vec::from_iter((0..threads).map(|thread| scope.spawn(move || work(thread))));
            all.into_iter().flat_map(|thread| thread.join()).sum()
        });
        amount as f64 / start.elapsed().as_secs_f64()
    };
    (0..9).map(once).fold(0.0, f64::max)
}

/// Reads a word of every cache line, from several places in turn.
fn read(bytes: &[u8], streams: usize) -> usize {
    let lines = bytes.as_chunks::<64>().0;
    let (len, mut sum) = (lines.len() / streams, 0);
    for line in 0..len {
        (0..streams).for_each(|stream| sum ^= lines[stream * len + line][0]);
    }
    black_box(sum);
    64 * len * streams
}

/// `LANES` fills twelve registers, which hides the operations' latency.
#[inline(always)]
fn multiply_add<const LANES: usize>() -> usize {
    let (mut sums, [factor, addend]) = black_box(([1f32; LANES], [0.5, 1.0]));
    for _ in 0..ROUNDS {
        sums.iter_mut().for_each(|sum| *sum = sum.mul_add(factor, addend));
    }
    black_box(sums);
    2 * LANES * ROUNDS
}

fn widest_multiply_add() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512() -> usize {
            multiply_add::<192>()
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2() -> usize {
            multiply_add::<96>()
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the feature was just detected.
            return unsafe { avx512() };
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the features were just detected.
            return unsafe { avx2() };
        }
    }
    multiply_add::<96>()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let cpu = Cpu::from_env(None)?;
    let (threads, mut memory) = (cpu.threads(), memmap2::MmapMut::map_anon(BYTES)?);
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let share = |thread: usize| &memory[thread * (BYTES / threads)..][..BYTES / threads];
    let rates =
        [1, 2, 4, 8].map(|streams| best_rate(threads, |thread| read(share(thread), streams)));
    let bytes = rates.into_iter().fold(0.0, f64::max);
    let (flops, kernels) = (best_rate(threads, |_| widest_multiply_add()), cpu.kernels().name());
    println!(r#"{{"kernels":"{kernels}","bytes_per_s":{bytes:.0},"flops":{flops:.0}}}"#);
    Ok(())
}
