//! The pool of the KV cache's pages: who holds each, and which tokens are in it, so that prompts which start alike
//! share them.
//!
//! Batches keep their order at every stage. So a page may be shared, or given to another sequence, as soon as the batch
//! that last touches it has been composed.

use std::collections::{BTreeMap, HashMap};

use vkinfer_common::Profile;
use vkinfer_model::PAGE_TOKENS;

use crate::prompt_cache::{Entry, Key};

/// KV cache in host memory costs only once written, so there old texts are kept up to this many tokens, or a context.
const HOST_IDLE_TOKENS: usize = 32768;

/// What comes before a page, and what is in it.
type Content = (Key, Vec<u32>);

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    /// Only if others can find it.
    published: Option<(Entry, Vec<u32>)>,
    idle_since: u64,
}

pub(super) struct Pages {
    pages: Vec<Page>,
    /// The last is used first, which keeps the memory that a host has touched small.
    free: Vec<u32>,
    /// Published pages that nobody holds, oldest first.
    idle: BTreeMap<u64, u32>,
    most_idle: usize,
    by_key: HashMap<Key, u32>,
    /// In order, so that pages which start alike are neighbours.
    by_content: BTreeMap<Content, u32>,
    clock: u64,
}

impl Pages {
    pub fn of(&Profile { capacity, has_cache_on_host, .. }: &Profile) -> Pages {
        let most_idle =
            if has_cache_on_host { HOST_IDLE_TOKENS.max(capacity.context).div_ceil(PAGE_TOKENS) } else { usize::MAX };
        let (pages, free) = (vec![Page::default(); capacity.pages()], (0..capacity.pages() as u32).rev().collect());
        let (idle, by_key, by_content) = Default::default();
        Pages { pages, free, idle, most_idle, by_key, by_content, clock: 0 }
    }

    /// The pages that nobody holds.
    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn holders(&self, page: u32) -> usize {
        self.pages[page as usize].holders
    }

    /// The page whose content the next [`Pages::allocate`] will drop, with that content.
    pub fn next_evicted(&self) -> Option<(u32, Entry)> {
        let must_evict = self.free.is_empty() || self.idle.len() > self.most_idle;
        let page = *self.idle.values().next().filter(|_| must_evict)?;
        Some((page, self.pages[page as usize].published.as_ref()?.0))
    }

    pub fn allocate(&mut self) -> Option<u32> {
        self.next_evicted().into_iter().for_each(|(page, _)| self.withdraw(page));
        self.free.pop().inspect(|&page| self.pages[page as usize].holders = 1)
    }

    /// Others no longer find it. Its holders keep it.
    pub fn withdraw(&mut self, page: u32) {
        let Page { holders, published, idle_since } = &mut self.pages[page as usize];
        let Some((entry, tokens)) = published.take() else { return };
        self.by_key.remove(&entry.key);
        self.by_content.remove(&(entry.parent, tokens));
        if *holders == 0 {
            self.free.extend(self.idle.remove(idle_since));
        }
    }

    pub fn hold(&mut self, page: u32) {
        let Page { holders, idle_since, .. } = &mut self.pages[page as usize];
        if *holders == 0 {
            self.idle.remove(idle_since);
        }
        *holders += 1;
    }

    /// A sequence gives its pages back from the last to the first, so that they are evicted in that order.
    pub fn release(&mut self, page: u32) {
        let entry = &mut self.pages[page as usize];
        entry.holders -= 1;
        match entry {
            Page { holders: 1.., .. } => {}
            Page { published: None, .. } => self.free.push(page),
            Page { idle_since, .. } => {
                self.clock += 1;
                *idle_since = self.clock;
                self.idle.insert(self.clock, page);
            }
        }
    }

    /// Lets others find a page, which must not be written again, unless one like it is known already.
    pub fn publish(&mut self, page: u32, entry: Entry, tokens: &[u32]) {
        if self.find(entry).is_none() {
            self.by_key.insert(entry.key, page);
            self.by_content.insert((entry.parent, tokens.into()), page);
            self.pages[page as usize].published = Some((entry, tokens.into()));
        }
    }

    pub fn find(&self, entry: Entry) -> Option<u32> {
        self.by_key.get(&entry.key).copied()
    }

    /// The page that starts with most of these tokens.
    pub fn find_similar(&self, parent: Key, tokens: &[u32]) -> Option<Similar> {
        let (index, wanted) = (&self.by_content, (parent, tokens.to_vec()));
        let neighbours = index.range(..wanted.clone()).rev().take(2).chain(index.range(wanted..).take(2));
        let offer = |((_, held), &page): (&Content, &u32)| {
            let Page { holders, published, .. } = &self.pages[page as usize];
            let (entry, shared) = (published.as_ref()?.0, common_prefix(held, tokens));
            let is_spare = *holders == 0 && entry.tail < PAGE_TOKENS && 2 * shared >= held.len();
            Some(Similar { page, shared, is_spare })
        };
        let alike = neighbours.filter(|((other, _), _)| *other == parent).filter_map(offer);
        alike.max_by_key(|similar| (similar.shared, similar.is_spare))
    }
}

pub(super) struct Similar {
    pub page: u32,
    /// Tokens.
    pub shared: usize,
    /// Whether it can be taken over: it is idle, its text ends in it, and at least half of that end would be kept.
    pub is_spare: bool,
}

pub(super) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
