//! Ends an answer's text before a stop string, no part of which is ever shown.

pub(super) struct Transcript {
    stops: Vec<String>,
    shown: String,
    /// Text that may turn out to begin a stop string.
    held_back: String,
    pub(super) is_stopped: bool,
}

impl Transcript {
    pub(super) fn new(stops: Vec<String>) -> Self {
        Self { stops, shown: String::new(), held_back: String::new(), is_stopped: false }
    }

    /// Returns what may be shown now. After the last piece, nothing is held back.
    pub(super) fn push(&mut self, piece: &str, is_last: bool) -> &str {
        let text = std::mem::take(&mut self.held_back) + piece;
        let stop = self.stops.iter().filter_map(|stop| text.find(stop)).min();
        let begins_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[start..]));
        let opening = text.char_indices().map(|(start, _)| start).find(begins_stop);
        let end = stop.or(opening.filter(|_| !is_last)).unwrap_or(text.len());
        self.is_stopped = stop.is_some();
        self.held_back = text[end..].into();
        self.shown.push_str(&text[..end]);
        &self.shown[self.shown.len() - end..]
    }

    pub(super) fn into_shown(self) -> String {
        self.shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_ends_before_the_stop_however_it_is_cut() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let mut draw =
                |len| String::from_iter((0..len).map(|_| ['a', 'é', '🦀'][rng.usize(..3)]));
            let stop = draw(3);
            let pieces = [1, 2, 1, 4, 1, 1, 3].map(&mut draw);
            let whole = pieces.concat();
            let mut transcript = Transcript::new(vec![stop.clone()]);
            let mut streamed = String::new();
            for (index, piece) in pieces.iter().enumerate() {
                streamed += transcript.push(piece, index + 1 == pieces.len());
                if transcript.is_stopped {
                    break;
                }
            }
            assert_eq!(transcript.is_stopped, whole.contains(&stop));
            assert_eq!(whole.split(&stop).next(), Some(&*streamed));
            assert_eq!(transcript.into_shown(), streamed);
        }
    }
}
