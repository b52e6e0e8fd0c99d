//! Several machines, under `mpirun`. Rank 0 plans and schedules as ever, and the others lend it their devices.

mod leader;
mod link;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
mod wire;
mod worker;

use std::sync::OnceLock;

use vkinfer_common::Result;

pub use leader::Leader;
pub(crate) use leader::RemoteStage;
use link::Link;
pub use worker::Offered;

/// What Open MPI and MPICH set to the number of ranks.
const SIZE_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

static LINK: OnceLock<Link> = OnceLock::new();

/// This process's part in a job. While rank 0 holds one, every engine that it plans may use the others' devices.
pub struct Ranks {
    link: &'static Link,
    heartbeat: Option<std::thread::JoinHandle<()>>,
    _session: mpi::Session,
}

/// Set in rank 0 of a job.
pub fn leader() -> Option<Leader> {
    LINK.get().filter(|link| link.rank == 0).map(Leader)
}

impl Ranks {
    /// `None` unless `mpirun` started this process as one of several. MPI cannot go on without a rank, so `on_loss` must
    /// end the process.
    pub fn join(on_loss: fn(&str) -> !) -> Result<Option<Ranks>> {
        if !SIZE_VARIABLES.iter().any(|name| std::env::var(name).is_ok_and(|size| size != "1")) {
            return Ok(None);
        }
        let (session, rank, size) = mpi::start()?;
        let link = LINK.get_or_init(|| Link::new(rank, size));
        Ok(Some(Ranks { link, heartbeat: Some(link.watch(on_loss)?), _session: session }))
    }

    /// Whether this is rank 0, which runs the command. The others call [`Ranks::work`].
    pub fn is_leader(&self) -> bool {
        self.link.rank == 0
    }

    /// Runs stages of these models for rank 0, until that leaves. A failure to open them is told to rank 0 when
    /// that asks, so that the job ends with one clear error.
    pub fn work(&self, models: Result<Vec<Offered>>) -> Result<()> {
        worker::work(self.link, models)
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        leader().into_iter().for_each(Leader::dismiss);
        self.link.stop();
        self.heartbeat.take().map(std::thread::JoinHandle::join);
    }
}

impl std::fmt::Debug for Ranks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.link.rank, self.link.size)
    }
}
