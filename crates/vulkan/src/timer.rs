//! Timestamps between the commands of one command buffer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk;
use vkinfer_model::{Activity, Fault, Span};

use crate::device::{Device, fault};

pub(crate) struct Timer {
    device: Arc<Device>,
    pool: vk::QueryPool,
    room: usize,
    /// What ran between timestamps `i` and `i + 1`.
    labels: Vec<(Activity, String)>,
}

impl Timer {
    /// Gives `None` where the queue has no timestamps.
    ///
    /// # Safety
    /// `buffer` is recording, and is not submitted after the timer is dropped.
    pub unsafe fn start(device: &Arc<Device>, buffer: vk::CommandBuffer, room: usize) -> Result<Option<Timer>, Fault> {
        if device.card.clock.is_none() {
            return Ok(None);
        }
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(room as u32 + 1);
        // SAFETY: the caller's contract; the queue has timestamps, and each replay resets the queries first.
        let pool = unsafe {
            let pool = device.raw.create_query_pool(&info, None).map_err(fault("starting a trace"))?;
            device.raw.cmd_reset_query_pool(buffer, pool, 0, info.query_count);
            device.raw.cmd_write_timestamp(buffer, vk::PipelineStageFlags::BOTTOM_OF_PIPE, pool, 0);
            pool
        };
        Ok(Some(Timer { device: device.clone(), pool, room, labels: Vec::new() }))
    }

    /// Names the command just recorded.
    ///
    /// # Safety
    /// `buffer` is the one given to [`Timer::start`], and is still recording.
    pub unsafe fn mark(&mut self, buffer: vk::CommandBuffer, activity: Activity, name: &str) {
        assert!(self.labels.len() < self.room);
        self.labels.push((activity, name.into()));
        let (stage, query) = (vk::PipelineStageFlags::BOTTOM_OF_PIPE, self.labels.len() as u32);
        // SAFETY: the caller's contract, and the query exists.
        unsafe { self.device.raw.cmd_write_timestamp(buffer, stage, self.pool, query) }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: its command buffer is not pending, and is never submitted again.
        self.device.release(|raw| unsafe { raw.destroy_query_pool(self.pool, None) });
    }
}

/// The spans of a finished submit. The device's clock is not the host's, so its first tick is taken for `start`.
pub(crate) fn read<'a>(timers: impl Iterator<Item = &'a Timer>, start: Instant) -> Result<Vec<Span>, Fault> {
    let (mut spans, mut origin) = (Vec::new(), None);
    for timer in timers {
        let (period, bits) = timer.device.card.clock.unwrap_or((1.0, 64));
        let mut ticks = vec![0u64; timer.labels.len() + 1];
        // SAFETY: the submit that wrote these queries has finished.
        unsafe { timer.device.raw.get_query_pool_results(timer.pool, 0, &mut ticks, vk::QueryResultFlags::TYPE_64) }
            .map_err(fault("reading a trace"))?;
        let origin = *origin.get_or_insert(ticks[0]);
        let since = |from: u64, to: u64| {
            Duration::from_nanos(((to.wrapping_sub(from) & u64::MAX >> (64 - bits)) as f64 * f64::from(period)) as u64)
        };
        spans.extend(timer.labels.iter().zip(ticks.windows(2)).map(|((activity, name), ticks)| Span {
            name: name.clone(),
            activity: *activity,
            start: start + since(origin, ticks[0]),
            duration: since(ticks[0], ticks[1]),
        }));
    }
    Ok(spans)
}
