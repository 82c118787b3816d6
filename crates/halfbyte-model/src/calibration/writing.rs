//! Calibration text that the model writes itself, after Williams, Chrysostomou and Aletras
//! (<https://arxiv.org/abs/2410.17170>).

use super::sample::SampleSize;
use crate::Result;
use crate::decoder::{Batch, Loader, Model};
use crate::generate::{Sampler, Sampling};
use crate::observer::Task;
use crate::work::Work;
use halfbyte::{Cpu, kv};

/// Sequences that are written at once. More would cost cache memory and gain little.
const SEQUENCES: usize = 32;

/// Continues each of the `openings` to a window.
pub(super) fn windows(
    loader: Loader,
    openings: &[Vec<u32>],
    size: SampleSize,
    work: &Work,
) -> Result<Vec<Vec<u32>>> {
    let (mut writer, mut windows) = (None, Vec::new());
    let total = openings.len().saturating_mul(size.len) as u64;
    for (index, group) in openings.chunks(SEQUENCES).enumerate() {
        windows.extend(work.recall(&format!("sample-{index}"), || {
            let (model, task) = match &mut writer {
                Some(writer) => writer,
                None => writer.insert((
                    Loader { cpu: &work.paging(loader.cpu)?, ..loader }.load_stand_in()?,
                    Task::start(loader.observer, "writing calibration text", total),
                )),
            };
            task.set((index * SEQUENCES * size.len) as u64);
            let seed = size.seed.wrapping_add((index as u64 + 1) << 32);
            write(loader.cpu, model, group.to_vec(), (size.len, seed), task)
        })?);
    }
    writer.iter_mut().for_each(|(_, task)| task.set(total));
    Ok(windows)
}

fn write(
    cpu: &Cpu,
    model: &Model,
    mut windows: Vec<Vec<u32>>,
    (len, seed): (usize, u64),
    task: &mut Task,
) -> Result<Vec<Vec<u32>>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let samplers = windows.iter().map(|_| Sampler::new(Sampling::unshaped(rng.u64(..))));
    let mut samplers = samplers.collect::<Result<Vec<_>>>()?;
    let mut batch = Batch::new(model, windows.len(), len, &kv::Options::new(4, 4))?;
    for position in 0..len - 1 {
        let latest = Vec::from_iter(windows.iter().map(|window| &window[position..=position]));
        let logits = batch.feed(cpu, &latest)?.chunks_mut(model.vocabulary());
        let sequences = windows.iter_mut().zip(&mut samplers).zip(logits);
        let drawn = cpu.map(sequences, |((window, sampler), logits)| {
            if window.len() == position + 1 {
                window.push(sampler.draw(cpu, logits, &[])?);
            }
            Ok(())
        });
        drawn.into_iter().collect::<Result<()>>()?;
        task.advance(windows.len());
    }
    windows.iter_mut().for_each(|window| window.truncate(len));
    Ok(windows)
}
