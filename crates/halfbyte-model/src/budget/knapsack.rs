//! Picks one choice for each unit, so that their cost is low and their bytes fit.

#[derive(Debug, Clone, Copy)]
pub(super) struct Choice {
    pub(super) bytes: u64,
    pub(super) cost: f64,
}

pub(super) fn total(units: &[Vec<Choice>], picks: &[usize]) -> Choice {
    let picked = || units.iter().zip(picks).map(|(choices, &pick)| choices[pick]);
    Choice {
        bytes: picked().map(|choice| choice.bytes).sum(),
        cost: picked().map(|choice| choice.cost).sum(),
    }
}

/// The changes that are forced, one at a time, after they did not fit.
const RETRIES: usize = 12;

/// Another choice for a unit.
#[derive(Clone, Copy)]
struct Change {
    unit: usize,
    pick: usize,
    more_bytes: u64,
    gain_per_byte: f64,
}

/// Greedy. A large change that comes too late to fit may be worth more than many small ones, so
/// the best of those are also tried first.
pub(super) fn solve(units: &[Vec<Choice>], room: u64) -> Vec<usize> {
    let smallest = Vec::from_iter(units.iter().map(|choices| smallest(choices)));
    let greedy = fill(units, smallest.clone(), room);
    let mut left_out = Vec::from_iter(changes(units, &greedy));
    left_out.sort_by(|a, b| b.gain_per_byte.total_cmp(&a.gain_per_byte));
    let starts = left_out.into_iter().map(|change| {
        let mut picks = smallest.clone();
        picks[change.unit] = change.pick;
        picks
    });
    let fitting = starts.filter(|picks| total(units, picks).bytes <= room);
    let retried = fitting.take(RETRIES).map(|picks| fill(units, picks, room));
    let cost = |picks: &[usize]| total(units, picks).cost;
    retried.fold(greedy, |best, picks| if cost(&picks) < cost(&best) { picks } else { best })
}

fn smallest(choices: &[Choice]) -> usize {
    let order = |&a: &usize, &b: &usize| {
        let (a, b) = (choices[a], choices[b]);
        a.bytes.cmp(&b.bytes).then(a.cost.total_cmp(&b.cost))
    };
    (0..choices.len()).min_by(order).expect("a unit has a choice")
}

/// Makes the change that gains most for its bytes, while one fits.
fn fill(units: &[Vec<Choice>], mut picks: Vec<usize>, room: u64) -> Vec<usize> {
    let mut left = room.saturating_sub(total(units, &picks).bytes);
    loop {
        let fitting = changes(units, &picks).filter(|change| change.more_bytes <= left);
        let Some(best) = fitting.max_by(|a, b| a.gain_per_byte.total_cmp(&b.gain_per_byte)) else {
            return picks;
        };
        picks[best.unit] = best.pick;
        left -= best.more_bytes;
    }
}

/// All changes to a choice that costs less and is no smaller.
fn changes(units: &[Vec<Choice>], picks: &[usize]) -> impl Iterator<Item = Change> {
    units.iter().zip(picks).enumerate().flat_map(|(unit, (choices, &pick))| {
        let present = choices[pick];
        choices.iter().enumerate().filter_map(move |(pick, choice)| {
            let more_bytes = choice.bytes.checked_sub(present.bytes)?;
            let gain_per_byte = (present.cost - choice.cost) / more_bytes as f64;
            (gain_per_byte > 0.0).then_some(Change { unit, pick, more_bytes, gain_per_byte })
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_change_displaces_small_ones_that_gain_less_together() {
        let unit = |bytes, cost| vec![Choice { bytes: 0, cost }, Choice { bytes, cost: 0.0 }];
        assert_eq!(solve(&[unit(1, 2.0), unit(10, 10.0)], 10), [0, 1]);
    }

    #[test]
    fn the_picks_fit_and_come_close_to_the_best() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..50 {
            let units = Vec::from_iter((0..7).map(|_| {
                let size = rng.u64(10..30);
                let weight = rng.f64() + 0.1;
                let choice =
                    |bits| Choice { bytes: size * bits, cost: weight / 4f64.powi(bits as i32) };
                Vec::from([5, 3, 4].map(choice))
            }));
            let room = total(&units, &[2; 7]).bytes;
            let every = (0..3usize.pow(7))
                .map(|code| Vec::from_iter((0..7).map(|unit| code / 3usize.pow(unit) % 3)));
            let fitting = every.map(|picks| total(&units, &picks)).filter(|sum| sum.bytes <= room);
            let best = fitting.map(|sum| sum.cost).fold(f64::MAX, f64::min);
            let found = total(&units, &solve(&units, room));
            assert!(found.bytes <= room && found.cost <= 1.08 * best, "{found:?}, not {best}");
        }
    }
}
