//! Recognizes weights that were decoded from a few levels and then changed a little.

/// So many neighbours share a scale in every format.
const RUN: usize = 16;
/// A share of a run's mean magnitude. Four-bit levels are at least five of these apart.
const BIN: f32 = 0.04;
/// Continuous weights give about 1.
const LEAST_CONTRAST: usize = 3;
const LEAST_PAIRS: usize = 100;

/// Whether rows that are whole runs of 16 lie near a 4-bit grid, but not on it.
///
/// Neighbours on one level then differ by a little, and few differ by half a level's distance.
pub fn is_near_grid(values: &[f32]) -> bool {
    let (mut pairs, mut near, mut between) = (0, 0, 0);
    for run in values.as_chunks::<RUN>().0 {
        let bin = BIN * run.iter().map(|value| value.abs()).sum::<f32>() / RUN as f32;
        for (index, a) in run.iter().enumerate() {
            // Pruned weights, and those beside an outlier, crowd around zero without any grid.
            for b in run[..index].iter().filter(|b| a.abs().min(b.abs()) > 5.0 * bin) {
                let distance = (a - b).abs();
                pairs += 1;
                near += usize::from(distance > 0.0 && distance < bin);
                between += usize::from((2.0 * bin..3.0 * bin).contains(&distance));
            }
        }
    }
    near > LEAST_PAIRS.max(pairs / 50).max(LEAST_CONTRAST * between)
}
