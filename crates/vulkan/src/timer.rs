//! Timestamps between the commands of one command buffer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use vkinfer_model::{Activity, Fault, Span};
use vulkano::query::{QueryPool, QueryPoolCreateInfo, QueryResultFlags, QueryType};

use crate::device::{Device, Doing};

pub(crate) struct Timer {
    pub pool: Arc<QueryPool>,
    /// What ran between timestamps `i` and `i + 1`.
    pub labels: Vec<(Activity, String)>,
    /// As [`Card::clock`](crate::Card::clock).
    clock: (f32, u32),
}

/// The device's clock is not the host's, so the first tick after the queue was idle is taken for the time of its submit.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub instant: Instant,
    pub tick: Option<u64>,
}

impl Timer {
    /// For up to `room` commands. Gives `None` where the queue has no timestamps.
    pub fn new(device: &Device, room: usize) -> Result<Option<Timer>, Fault> {
        let Some(clock) = device.card.clock else { return Ok(None) };
        let info = QueryPoolCreateInfo {
            query_count: room as u32 + 1,
            ..QueryPoolCreateInfo::query_type(QueryType::Timestamp)
        };
        let pool = QueryPool::new(device.inner.clone(), info).doing("starting a trace")?;
        Ok(Some(Timer { pool, labels: Vec::new(), clock }))
    }

    /// The spans of its command buffer's last run, which has finished.
    pub fn read(&self, origin: &mut Origin) -> Result<Vec<Span>, Fault> {
        let ((period, bits), mut ticks) = (self.clock, vec![0u64; self.labels.len() + 1]);
        self.pool.get_results(0..ticks.len() as u32, &mut ticks, QueryResultFlags::empty()).doing("reading a trace")?;
        let first = *origin.tick.get_or_insert(ticks[0]);
        let since = |from: u64, to: u64| {
            Duration::from_nanos(((to.wrapping_sub(from) & u64::MAX >> (64 - bits)) as f64 * f64::from(period)) as u64)
        };
        let span = |((activity, name), ticks): (&(Activity, String), &[u64])| Span {
            name: name.clone(),
            activity: *activity,
            start: origin.instant + since(first, ticks[0]),
            duration: since(ticks[0], ticks[1]),
        };
        Ok(self.labels.iter().zip(ticks.windows(2)).map(span).collect())
    }
}
