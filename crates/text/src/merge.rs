//! The merge loop that both kinds of tokenizer share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

const NONE: u32 = u32::MAX;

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

struct Node {
    symbol: Symbol,
    previous: u32,
    next: u32,
}

/// Keeps its buffers from one word to the next.
#[derive(Default)]
pub(crate) struct Merger {
    nodes: Vec<Node>,
    queue: BinaryHeap<Reverse<Candidate>>,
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

        while let Some(Reverse(Candidate { left, end, token, .. })) = self.queue.pop() {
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
            self.queue.push(Reverse(Candidate { rank, left, end: second.symbol.end, token }));
        }
    }
}
