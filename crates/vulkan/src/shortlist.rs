//! Reads what `shaders/ops/shortlist.comp` writes.

use vkinfer_model::Shortlist;
use vkinfer_model::layout::{SHORTLIST_ROOM, SHORTLIST_WORDS};

/// One for each pick, or `None` if a part overflowed, as when most logits are equal.
pub(crate) fn read(words: &[u32], vocabulary: usize) -> Option<Vec<Shortlist>> {
    let pick = |words: &[u32]| {
        let mut list = Shortlist::new();
        for part in words.as_chunks::<2>().0.chunks(SHORTLIST_ROOM) {
            list.extend(
                part[1..].get(..part[0][0] as usize)?.iter().map(|&[token, bits]| (token, f32::from_bits(bits))),
            );
        }
        // Only a faulty card fails this, but its tokens would go on to index the embeddings.
        (!list.is_empty() && list.iter().all(|&(token, _)| (token as usize) < vocabulary)).then_some(list)
    };
    words.chunks(SHORTLIST_WORDS).map(pick).collect()
}
