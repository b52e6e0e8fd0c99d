//! The merge loop that both kinds of tokenizer share.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

const NONE: u32 = u32::MAX;
/// Up to here a heap stays in the processor's cache.
const SMALL_HEAP: usize = 256;

/// A run of the text.
#[derive(Clone, Copy)]
pub(crate) struct Symbol {
    pub start: u32,
    pub end: u32,
    pub token: Option<u32>,
}

/// Lower ranks merge first, and of equal ranks the leftmost. The field order is that priority.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    left: u32,
    /// Where the right symbol ended when this was queued. If it has grown since, the candidate is stale.
    end: u32,
    token: u32,
}

/// Gives candidates out best first. A long word would make one heap slow, so there they wait in a list for each rank,
/// which is sorted once, when its turn comes. Merges run from left to right, so the lists arrive nearly in order.
#[derive(Default)]
struct Queue {
    heap: BinaryHeap<Reverse<Candidate>>,
    /// With whether the list has been sorted, worst first.
    by_rank: BTreeMap<u32, (Vec<Candidate>, bool)>,
}

impl Queue {
    fn push(&mut self, candidate: Candidate) {
        if (self.heap.len() >= SMALL_HEAP || !self.by_rank.is_empty())
            && let (list, false) = self.by_rank.entry(candidate.rank).or_default()
        {
            return list.push(candidate);
        }
        self.heap.push(Reverse(candidate));
    }

    fn pop(&mut self) -> Option<Candidate> {
        if let Some(mut first) = self.by_rank.first_entry()
            && self.heap.peek().is_none_or(|Reverse(top)| top.rank >= *first.key())
        {
            let (list, sorted) = first.get_mut();
            if !std::mem::replace(sorted, true) {
                list.sort_by(|a, b| b.cmp(a));
            }
            if let Some(best) = list.pop_if(|best| self.heap.peek().is_none_or(|Reverse(top)| *best < *top)) {
                if list.is_empty() {
                    first.remove();
                }
                return Some(best);
            }
        }
        self.heap.pop().map(|Reverse(best)| best)
    }
}

struct Node {
    symbol: Symbol,
    previous: u32,
    next: u32,
}

/// Keeps its buffers from one word to the next.
#[derive(Default)]
pub(crate) struct Merger {
    nodes: Vec<Node>,
    queue: Queue,
}

impl Merger {
    /// Joins neighbours for as long as `join` gives a rank and a token for any, then emits what is left.
    pub fn run(
        &mut self,
        symbols: impl Iterator<Item = Symbol>,
        join: impl Fn(Symbol, Symbol) -> Option<(u32, u32)>,
        mut emit: impl FnMut(Symbol),
    ) {
        self.nodes.clear();
        let node = |(symbol, index): (Symbol, u32)| Node { symbol, previous: index.wrapping_sub(1), next: index + 1 };
        self.nodes.extend(symbols.zip(0..).map(node));
        (0..self.nodes.len() as u32).for_each(|left| self.offer(left, &join));

        while let Some(Candidate { left, end, token, .. }) = self.queue.pop() {
            let right = self.nodes[left as usize].next as usize;
            let Some(&Node { next, .. }) = self.nodes.get(right).filter(|node| node.symbol.end == end) else {
                continue;
            };
            self.nodes[right].next = NONE;
            if let Some(after) = self.nodes.get_mut(next as usize) {
                after.previous = left;
            }
            let node = &mut self.nodes[left as usize];
            (node.symbol.end, node.symbol.token, node.next) = (end, Some(token), next);
            let previous = node.previous;
            self.offer(previous, &join);
            self.offer(left, &join);
        }
        let mut index = 0;
        while let Some(node) = self.nodes.get(index) {
            emit(node.symbol);
            index = node.next as usize;
        }
    }

    fn offer(&mut self, left: u32, join: &impl Fn(Symbol, Symbol) -> Option<(u32, u32)>) {
        if let Some(first) = self.nodes.get(left as usize)
            && let Some(second) = self.nodes.get(first.next as usize)
            && let Some((rank, token)) = join(first.symbol, second.symbol)
        {
            self.queue.push(Candidate { rank, left, end: second.symbol.end, token });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_gives_what_a_plain_heap_gives() {
        let (mut rng, mut queue, mut heap) = (fastrand::Rng::with_seed(1), Queue::default(), BinaryHeap::new());
        for round in 0..40_000 {
            if rng.usize(..40_000) > round {
                let (rank, left) = (rng.u32(..30), rng.u32(..1000));
                queue.push(Candidate { rank, left, end: 0, token: 0 });
                heap.push(Reverse((rank, left)));
            } else {
                assert_eq!(queue.pop().map(|best| Reverse((best.rank, best.left))), heap.pop());
            }
        }
    }
}
