//! Drafts what followed the longest earlier match of the text's end.

use std::collections::HashMap;

use super::stats::DraftToken;

/// The latest places of the last two tokens that are tried.
const MAX_CANDIDATES: usize = 32;
/// A draft token's cue is how many of these the match before it reaches.
const MATCH_LENGTHS: [usize; 5] = [3, 4, 6, 9, 16];

#[derive(Default)]
pub(super) struct Index {
    /// For each pair of tokens, the latest length at which the text ended with it.
    latest: HashMap<[u32; 2], usize>,
    /// For each such length, the one before it with the same pair, or 0.
    earlier: Vec<usize>,
}

impl Index {
    /// `text` starts with the one that it was last given.
    pub fn draft(&mut self, text: &[u32], most: usize) -> Vec<DraftToken> {
        for length in self.earlier.len()..=text.len() {
            self.earlier
                .push(text[..length].last_chunk().and_then(|&pair| self.latest.insert(pair, length)).unwrap_or(0));
        }
        let places =
            std::iter::successors(Some(text.len()), |&place| Some(self.earlier[place]).filter(|&place| place > 0));
        let matched = |place: usize| {
            text[..place].iter().rev().zip(text.iter().rev()).take(64).take_while(|(a, b)| a == b).count()
        };
        let Some((length, place)) = places.skip(1).take(MAX_CANDIDATES).map(|place| (matched(place), place)).max()
        else {
            return Vec::new();
        };
        let draft = |(&token, length)| DraftToken {
            token,
            cue: MATCH_LENGTHS.partition_point(|&least| least <= length),
            is_predicted: false,
        };
        text[place..].iter().cycle().zip(length..).take(most).map(draft).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let draft = |text: &[u32]| Vec::from_iter(Index::default().draft(text, 3).iter().map(|draft| draft.token));
        assert_eq!(draft(&[1, 2, 3, 4, 5, 6, 2, 3, 7, 1, 2, 3]), [4, 5, 6]);
        assert_eq!(draft(&[2, 3, 4, 2, 3, 5, 9, 2, 3]), [5, 9, 2]);
        assert_eq!([draft(&[1, 2, 1, 2]), draft(&[1, 2, 2]), draft(&[1])], [vec![1, 2, 1], vec![], vec![]]);
    }
}
