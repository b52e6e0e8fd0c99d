//! How the ranks of a group sum their results.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::MmapMut;
use parking_lot::RwLock;

use crate::Fault;

/// One rank's end of the all-reduce.
pub trait Transport: Send + Sync {
    fn buffers(&self) -> &ExchangeBuffers;

    /// Adds this rank's partial sums to the other ranks', if it `has_share` of the branch. Returns once the next branch's
    /// input is ready. Every rank calls it for every branch, in the same order.
    fn all_reduce(&self, has_share: bool) -> Result<(), Fault>;
}

/// Each holds `[rows, hidden]` floats.
#[derive(Clone)]
pub struct ExchangeBuffers {
    /// What the next branch reads. The ranks on one machine share it.
    pub input: Arc<ExchangeBuffer>,
    /// This rank's part of the branch's result.
    pub partial_sums: Arc<ExchangeBuffer>,
}

/// Whole pages of host memory that never move, so that a card can import them.
pub struct ExchangeBuffer(RwLock<MmapMut>);

impl ExchangeBuffer {
    /// It is as long as any allocation that a program makes for so many floats.
    pub fn new(floats: usize) -> Result<Arc<ExchangeBuffer>, Fault> {
        let pages = MmapMut::map_anon((4 * floats).next_multiple_of(2 << 20));
        pages.map(|pages| Arc::new(ExchangeBuffer(pages.into()))).map_err(|_| Fault::OutOfMemory("allocating".into()))
    }

    pub fn read(&self) -> impl Deref<Target = MmapMut> {
        self.0.read()
    }

    pub fn write(&self) -> impl DerefMut<Target = MmapMut> {
        self.0.write()
    }

    pub fn put(&self, values: &[f32]) {
        self.write()[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
    }

    /// Fills `values` from its start.
    pub fn get(&self, values: &mut [f32]) {
        values.copy_from_slice(bytemuck::cast_slice(&self.read()[..size_of_val(values)]));
    }
}
