//! A uniform sample of a stream, within a budget of bytes.

use fastrand::Rng;
use std::collections::BTreeMap;

/// What the map and the allocator spend on an item, roughly.
const ITEM_BYTES: usize = 160;

/// Keeps the items with the lowest random keys that fit its budget.
pub(super) struct Reservoir<T> {
    /// Each item with its size.
    items: BTreeMap<Ticket, (usize, T)>,
    bytes: usize,
    budget: usize,
    /// The lowest key that was evicted. No higher one can be in the sample.
    threshold: u64,
    seen: u64,
    rng: Rng,
}

/// An item's right to a place.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    key: u64,
    position: u64,
}

impl<T> Reservoir<T> {
    pub(super) fn new(budget: usize, seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        Self { items: BTreeMap::new(), bytes: 0, budget, threshold: u64::MAX, seen: 0, rng }
    }

    /// Decides on the stream's next item before the work of making it is done.
    pub(super) fn draw(&mut self) -> Option<Ticket> {
        self.seen += 1;
        let key = self.rng.u64(..);
        (key < self.threshold).then_some(Ticket { key, position: self.seen })
    }

    pub(super) fn insert(&mut self, ticket: Ticket, bytes: usize, item: T) {
        self.bytes += bytes + ITEM_BYTES;
        self.items.insert(ticket, (bytes + ITEM_BYTES, item));
        while self.bytes > self.budget
            && let Some((evicted, (bytes, _))) = self.items.pop_last()
        {
            self.bytes -= bytes;
            self.threshold = evicted.key;
        }
    }

    /// The sample, in the stream's order.
    pub(super) fn into_items(self) -> Vec<T> {
        let mut items = Vec::from_iter(self.items);
        items.sort_by_key(|(ticket, _)| ticket.position);
        items.into_iter().map(|(_, (_, item))| item).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(stream_len: usize, places: usize, seed: u64) -> Vec<usize> {
        let mut reservoir = Reservoir::new(places * (40 + ITEM_BYTES), seed);
        for item in 0..stream_len {
            if let Some(ticket) = reservoir.draw() {
                reservoir.insert(ticket, 40, item);
            }
        }
        reservoir.into_items()
    }

    #[test]
    fn a_short_stream_is_kept_whole() {
        assert_eq!(sample(50, 50, 1), Vec::from_iter(0..50));
    }

    #[test]
    fn a_long_stream_is_sampled_evenly() {
        for seed in 0..4 {
            let kept = sample(50_000, 2000, seed);
            assert!(kept.len() == 2000 && kept.is_sorted());
            for tenth in 0..10 {
                let count = kept.iter().filter(|&&item| item / 5000 == tenth).count();
                assert!((150..250).contains(&count), "{count} in tenth {tenth}");
            }
        }
    }
}
