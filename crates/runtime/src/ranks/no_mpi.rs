//! Stands in for `mpi.rs` in a build without the feature.

use vkinfer_common::{Error, MakeError, Result};

pub(super) enum Session {}

pub(super) fn start() -> Result<(Session, usize, usize)> {
    Err(Error::invalid("mpirun started several ranks, and this vkinfer has no MPI; build it with `--features mpi`"))
}

pub(super) fn send(_: usize, _: u16, _: &[u8]) {
    unreachable!("no link is made without a session")
}

pub(super) fn poll(_: usize, _: u16) -> Option<Vec<u8>> {
    unreachable!("no link is made without a session")
}
