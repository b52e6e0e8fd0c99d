//! All that is asked of MPI. Any thread may call it.

use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, MatchedReceiveVec, Source};
use vkinfer_common::{Error, ErrorKind, MakeError, Result};

/// Dropping it waits for every rank to do the same.
pub(super) type Session = mpi::environment::Universe;

/// With this process's rank, and the number of ranks.
pub(super) fn start() -> Result<(Session, usize, usize)> {
    let started =
        mpi::initialize_with_threading(Threading::Multiple).filter(|(_, offered)| *offered == Threading::Multiple);
    let (session, _) = started
        .ok_or_else(|| Error::new(ErrorKind::Network, "this MPI library cannot be used from several threads"))?;
    let world = session.world();
    Ok((session, world.rank() as usize, world.size() as usize))
}

pub(super) fn send(to: usize, channel: u16, bytes: &[u8]) {
    SimpleCommunicator::world().process_at_rank(to as i32).send_with_tag(bytes, channel.into());
}

/// A message, if one has begun to arrive.
pub(super) fn poll(from: usize, channel: u16) -> Option<Vec<u8>> {
    let found =
        SimpleCommunicator::world().process_at_rank(from as i32).immediate_matched_probe_with_tag(channel.into());
    found.map(|message| message.matched_receive_vec().0)
}
