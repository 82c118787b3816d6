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

/// From the smallest choices, makes the change that gains most for its bytes while one fits.
pub(super) fn solve(units: &[Vec<Choice>], room: u64) -> Vec<usize> {
    let smallest = |choices: &Vec<Choice>| {
        let order = |&a: &usize, &b: &usize| {
            let (a, b) = (choices[a], choices[b]);
            a.bytes.cmp(&b.bytes).then(a.cost.total_cmp(&b.cost))
        };
        (0..choices.len()).min_by(order).expect("a unit has a choice")
    };
    let mut picks = Vec::from_iter(units.iter().map(smallest));
    let mut left = room.saturating_sub(total(units, &picks).bytes);
    loop {
        let changes = units.iter().zip(&picks).enumerate().flat_map(|(unit, (choices, &pick))| {
            let present = choices[pick];
            choices.iter().enumerate().filter_map(move |(index, choice)| {
                let more = choice.bytes.checked_sub(present.bytes).filter(|&more| more <= left)?;
                let gain = (present.cost - choice.cost) / more as f64;
                (gain > 0.0).then_some((gain, unit, index, more))
            })
        });
        let Some((_, unit, index, more)) = changes.max_by(|a, b| a.0.total_cmp(&b.0)) else {
            return picks;
        };
        picks[unit] = index;
        left -= more;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_picks_fit_and_come_close_to_the_best() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..50 {
            let units = Vec::from_iter((0..7).map(|_| {
                let (size, weight) = (rng.u64(10..30), rng.f64() + 0.1);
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
            assert!(found.bytes <= room && found.cost <= 1.25 * best, "{found:?}, not {best}");
        }
    }
}
