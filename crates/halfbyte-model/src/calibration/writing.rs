//! Calibration text that the model writes itself, after Williams, Chrysostomou and Aletras
//! (<https://arxiv.org/abs/2410.17170>).

use super::memory::sequences_at_once;
use super::sample::SampleSize;
use crate::Result;
use crate::decoder::{Batch, Loader, Logits, Model};
use crate::generate::{Sampler, Sampling};
use crate::observer::Task;
use crate::work::Work;
use halfbyte::{Cpu, kv};

/// Windows that are saved together, and the most that are written at once. More would gain little.
const SEQUENCES: usize = 32;

/// Continues each of the `openings` to a window.
pub(super) fn windows(
    loader: Loader,
    openings: &[Vec<u32>],
    size: SampleSize,
    work: &Work,
) -> Result<Vec<Vec<u32>>> {
    let mut writer = None;
    let mut windows = Vec::new();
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
            let mut rng =
                fastrand::Rng::with_seed(size.seed.wrapping_add((index as u64 + 1) << 32));
            let mut written = group.to_vec();
            for batch in written.chunks_mut(sequences_at_once(loader.spec, group.len(), size.len)) {
                write(loader.cpu, model, batch, size.len, &mut rng, task)?;
            }
            Ok(written)
        })?);
    }
    writer.iter_mut().for_each(|(_, task)| task.set(total));
    Ok(windows)
}

fn write(
    cpu: &Cpu,
    model: &Model,
    windows: &mut [Vec<u32>],
    len: usize,
    rng: &mut fastrand::Rng,
    task: &mut Task,
) -> Result<()> {
    let samplers = windows.iter().map(|_| Sampler::new(Sampling::unshaped(rng.u64(..))));
    let mut samplers = samplers.collect::<Result<Vec<_>>>()?;
    let mut batch = Batch::new(cpu, model, windows.len(), &kv::Options::new(4, 4))?;
    for position in 0..len - 1 {
        let latest = Vec::from_iter(windows.iter().map(|window| &window[position..=position]));
        let logits = batch.step(&latest, Logits::All)?.chunks_mut(model.vocabulary());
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
    Ok(())
}
