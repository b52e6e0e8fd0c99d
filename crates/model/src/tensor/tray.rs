//! The host memory in which a group's members meet.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, PoisonError, RwLock};

use memmap2::MmapMut;

use crate::Fault;

/// Whole pages that never move, so that a card can import them.
pub struct Tray(RwLock<MmapMut>);

/// A member's: the residual, which all of them read, and its own part of the sum.
#[derive(Clone)]
pub struct Trays {
    pub input: Arc<Tray>,
    pub output: Arc<Tray>,
}

impl Tray {
    /// It is as long as any allocation that a program makes for so many floats.
    pub fn new(floats: usize) -> Result<Arc<Tray>, Fault> {
        let pages = MmapMut::map_anon((4 * floats).next_multiple_of(2 << 20));
        pages.map(|pages| Arc::new(Tray(pages.into()))).map_err(|_| Fault::OutOfMemory { doing: "allocating" })
    }

    pub fn read(&self) -> impl Deref<Target = MmapMut> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> impl DerefMut<Target = MmapMut> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn put(&self, values: &[f32]) {
        self.write()[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
    }

    pub fn get(&self, len: usize) -> Vec<f32> {
        bytemuck::cast_slice(&self.read()[..4 * len]).to_vec()
    }
}
