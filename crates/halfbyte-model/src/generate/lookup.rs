//! Prompt lookup, after Saxena (<https://github.com/apoorvumang/prompt-lookup-decoding>): the text
//! goes on as it did when it last ended in the same way.

/// Longer matches predict no better.
const LONGEST_MATCH: usize = 32;

/// The tokens that followed the longest earlier copy of the end of `tokens`, each with the length
/// of the match before it. Among equal copies, the latest counts.
pub(super) fn continuation(tokens: &[u32]) -> impl Iterator<Item = (u32, usize)> {
    let mut end = tokens.len();
    let mut matched = 0;
    for candidate in (1..tokens.len()).rev() {
        let pairs = tokens[..candidate].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
        if len > matched {
            (end, matched) = (candidate, len);
        }
        if matched == LONGEST_MATCH {
            break;
        }
    }
    // A copy that reaches the present goes on to copy itself.
    tokens[end..].iter().copied().cycle().zip(matched..)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(tokens: &[u32]) -> Vec<(u32, usize)> {
        continuation(tokens).take(3).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guess(&[1, 2, 7, 8, 2, 9, 1, 2]), [(7, 2), (8, 3), (2, 4)]);
        assert_eq!(guess(&[2, 7, 2, 9, 5, 2]), [(9, 1), (5, 2), (2, 3)]);
    }

    #[test]
    fn a_loop_goes_on() {
        assert_eq!(guess(&[4, 5, 4, 5]), [(4, 2), (5, 3), (4, 4)]);
    }

    #[test]
    fn a_new_token_predicts_nothing() {
        assert_eq!((guess(&[]), guess(&[1]), guess(&[1, 1, 2])), (vec![], vec![], vec![]));
    }
}
