//! The KV cache's pages: who holds each, and which tokens are in it, so that prompts which start alike share them.
//!
//! Passes keep their order at every stage. So a page may be shared, or given to another sequence, as soon as the pass
//! that last touches it has been composed.

use std::collections::BTreeMap;

use vkinfer_common::Profile;
use vkinfer_model::PAGE_TOKENS;

/// KV cache in host memory costs only once written, so there old texts are kept up to this many tokens, or a context.
const HOST_IDLE_TOKENS: usize = 32768;

/// Stands for all the tokens up to the end of a page. No two texts ever get the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Prefix(u64);

/// What comes before a page, and what is in it.
type Content = (Prefix, Vec<u32>);

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    /// Only if others can find it.
    published: Option<(Content, Prefix)>,
    idle_since: u64,
}

pub(super) struct Pages {
    pages: Vec<Page>,
    /// The last is used first, which keeps the memory that a host has touched small.
    free: Vec<u32>,
    /// Published pages that nobody holds, oldest first.
    idle: BTreeMap<u64, u32>,
    most_idle: usize,
    index: BTreeMap<Content, u32>,
    clock: u64,
}

impl Pages {
    pub fn new(count: usize, most_idle: usize) -> Pages {
        let (pages, free) = (vec![Page::default(); count], (0..count as u32).rev().collect());
        Pages { pages, free, idle: BTreeMap::new(), most_idle, index: BTreeMap::new(), clock: 0 }
    }

    pub fn of(&Profile { capacity, has_cache_on_host, .. }: &Profile) -> Pages {
        let most_idle =
            if has_cache_on_host { HOST_IDLE_TOKENS.max(capacity.context).div_ceil(PAGE_TOKENS) } else { usize::MAX };
        Pages::new(capacity.pages(), most_idle)
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.idle.len()
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// There is always one, since no sequence holds more than its context.
    pub fn allocate(&mut self) -> u32 {
        if self.free.is_empty() {
            self.evict();
        }
        let page = self.free.pop().expect("the cache has a context of pages for each sequence");
        self.pages[page as usize].holders = 1;
        page
    }

    fn evict(&mut self) {
        if let Some((_, page)) = self.idle.pop_first() {
            self.withdraw(page);
            self.free.push(page);
        }
    }

    fn withdraw(&mut self, page: u32) {
        self.pages[page as usize].published.take().map(|(content, _)| self.index.remove(&content));
    }

    fn hold(&mut self, page: u32) {
        let Page { holders, idle_since, .. } = &mut self.pages[page as usize];
        if *holders == 0 {
            self.idle.remove(idle_since);
        }
        *holders += 1;
    }

    /// A sequence gives its pages back from the last to the first, so that they are evicted in that order.
    pub fn release(&mut self, page: u32) {
        let (now, entry) = (self.tick(), &mut self.pages[page as usize]);
        entry.holders -= 1;
        match entry {
            Page { holders: 1.., .. } => {}
            Page { published: None, .. } => self.free.push(page),
            Page { idle_since, .. } => {
                *idle_since = now;
                self.idle.insert(now, page);
            }
        }
        if self.idle.len() > self.most_idle {
            self.evict();
        }
    }

    /// Lets others find a page, which must not be written again, unless one like it is known already.
    pub fn publish(&mut self, page: u32, before: Prefix, tokens: &[u32]) -> Prefix {
        let content = (before, tokens.to_vec());
        self.find(&content).map(|(_, prefix)| prefix).unwrap_or_else(|| {
            let prefix = Prefix(self.tick());
            self.index.insert(content.clone(), page);
            self.pages[page as usize].published = Some((content, prefix));
            prefix
        })
    }

    fn find(&self, content: &Content) -> Option<(u32, Prefix)> {
        let page = *self.index.get(content)?;
        Some((page, self.pages[page as usize].published.as_ref()?.1))
    }

    /// Holds the page that has exactly these tokens, if there is one.
    pub fn share(&mut self, before: Prefix, tokens: &[u32]) -> Option<(u32, Prefix)> {
        let found = self.find(&(before, tokens.into())).filter(|_| tokens.len() == PAGE_TOKENS)?;
        self.hold(found.0);
        Some(found)
    }

    /// Takes for oneself an idle page that starts with some of these tokens, and says how many.
    ///
    /// Its other tokens are lost. So it must end its text, and at least half of it must be kept.
    pub fn take_over(&mut self, before: Prefix, tokens: &[u32]) -> Option<(u32, usize)> {
        let wanted = (before, tokens.to_vec());
        let neighbours = self.index.range(..wanted.clone()).rev().take(2).chain(self.index.range(wanted..).take(2));
        let offer = |((other, held), &page): (&Content, &u32)| {
            let Page { holders, published, .. } = &self.pages[page as usize];
            let (prefix, kept) = (published.as_ref()?.1, held.iter().zip(tokens).take_while(|(a, b)| a == b).count());
            let goes_on = self.index.range((prefix, Vec::new())..).next().is_some_and(|((next, _), _)| *next == prefix);
            (*other == before && *holders == 0 && !goes_on && 2 * kept >= held.len()).then_some((page, kept))
        };
        let (page, kept) = neighbours.filter_map(offer).max_by_key(|(_, kept)| *kept)?;
        self.hold(page);
        self.withdraw(page);
        Some((page, kept))
    }

    /// For when what they hold may be wrong. Their holders keep them.
    pub fn forget_all(&mut self) {
        self.index.clear();
        self.pages.iter_mut().for_each(|page| page.published = None);
        self.free.extend(std::mem::take(&mut self.idle).into_values());
    }
}
