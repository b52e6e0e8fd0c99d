//! Bytes and times add up along a range of blocks, so they are kept as prefix sums.

/// For each index, and for the end, the total of all values before it.
pub(crate) fn prefix_sums(values: impl ExactSizeIterator<Item = u64>) -> Vec<u64> {
    let mut total = 0;
    let totals = values.map(|value| {
        total += value;
        total
    });
    [0].into_iter().chain(totals).collect()
}

/// For each end up to `blocks`, the first start from which the range is not too large, or else the end itself.
///
/// A range that is too large must stay so when it grows at either side. Then the starts only move on.
pub(crate) fn earliest_starts(blocks: usize, too_large: impl Fn(usize, usize) -> bool) -> Vec<usize> {
    let mut start = 0;
    let earliest = |end| {
        start = (start..end).find(|&start| !too_large(start, end)).unwrap_or(end);
        start
    };
    (0..blocks + 1).map(earliest).collect()
}
