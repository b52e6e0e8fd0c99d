//! Submits command buffers, and waits for them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk;
use vkinfer_model::{Fault, Span};

use crate::commands::Commands;
use crate::device::{Device, fault};
use crate::{CardKind, Counters, timer};

/// A submit holds at most about a second of work, so one that takes this long never will finish.
const HANG_AFTER: Duration = Duration::from_secs(60);
const SOFTWARE_HANG_AFTER: Duration = Duration::from_secs(3600);
const REHEARSED_HANG_AFTER: Duration = Duration::from_secs(2);
/// Waking from a sleep takes tens of microseconds, so the wait polls for this long around the expected end.
const POLL_WINDOW: Duration = Duration::from_micros(600);

/// The device's one queue. It never waits on the host, so no failure elsewhere can leave it stuck.
pub(crate) struct Queue {
    device: Arc<Device>,
    raw: vk::Queue,
    /// Submits take them in turn.
    fences: [vk::Fence; 2],
    /// Once set, nothing more is submitted.
    failure: Option<Fault>,
    pub counters: Counters,
    /// From the commands that were timed.
    pub spans: Vec<Span>,
}

impl Queue {
    pub fn new(device: &Arc<Device>) -> Result<Queue, Fault> {
        // SAFETY: the device was opened with one queue in this family, and its stage makes one `Queue`.
        let raw = unsafe { device.raw.get_device_queue(device.card.queue_family, 0) };
        let (fences, counters) = Default::default();
        let mut queue = Queue { device: device.clone(), raw, fences, failure: None, counters, spans: Vec::new() };
        for fence in &mut queue.fences {
            // SAFETY: the device is open.
            *fence = unsafe { device.raw.create_fence(&Default::default(), None) }.map_err(fault("starting"))?;
        }
        Ok(queue)
    }

    /// Makes one submit, does `meanwhile`, and waits. `expected` is how long the submit should take, if known.
    pub fn run(
        &mut self,
        commands: &[&Commands],
        expected: Option<Duration>,
        meanwhile: impl FnOnce(),
    ) -> Result<(), Fault> {
        self.run_in_turn(&[commands], expected, meanwhile)
    }

    /// As [`Queue::run`], for several submits. Each is made while the one before it runs, so the device never idles
    /// between them.
    pub fn run_in_turn(
        &mut self,
        submits: &[&[&Commands]],
        expected: Option<Duration>,
        meanwhile: impl FnOnce(),
    ) -> Result<(), Fault> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let start = Instant::now();
        let result = self.submit_all(submits).and_then(|last| {
            // Even a panic must not free what the device is using.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
            let finished = last.map_or(Ok(()), |fence| self.wait(fence, expected.filter(|_| submits.len() == 1)));
            outcome.map_or_else(|panic| std::panic::resume_unwind(panic), |()| finished)
        });
        self.failure = result.clone().err();
        result?;
        let timers = submits.iter().copied().flatten().filter_map(|commands| commands.timer.as_ref());
        self.spans.extend(timer::read(timers, start)?);
        Ok(())
    }

    /// Returns the fence of the last submit, which is the only one still running. After a failure none is.
    fn submit_all(&mut self, submits: &[&[&Commands]]) -> Result<Option<vk::Fence>, Fault> {
        let mut running = None;
        for (commands, fence) in submits.iter().zip(self.fences.into_iter().cycle()) {
            let submitted = self.submit(commands, fence);
            if let Some(Err(fault)) = running.map(|earlier| self.wait(earlier, None)) {
                // The later submit cannot be waited for either, so nothing that it uses may be freed.
                self.device.mark_hung();
                return Err(fault);
            }
            submitted?;
            running = Some(fence);
        }
        Ok(running)
    }

    fn submit(&mut self, commands: &[&Commands], fence: vk::Fence) -> Result<(), Fault> {
        let buffers: Vec<_> = commands.iter().map(|commands| commands.buffer).collect();
        let (raw, submit) = (&self.device.raw, vk::SubmitInfo::default().command_buffers(&buffers));
        self.counters.submits += 1;
        let signalled = if self.rehearses_hang() { vk::Fence::null() } else { fence };
        // SAFETY: the last submit with this fence has finished, and no command buffer is in two submits of one run.
        let submitted =
            unsafe { raw.reset_fences(&[fence]).and_then(|()| raw.queue_submit(self.raw, &[submit], signalled)) };
        submitted.map_err(fault("submitting work"))
    }

    fn rehearses_hang(&self) -> bool {
        self.device.card.rehearses_hang(self.counters.submits)
    }

    fn wait(&self, fence: vk::Fence, expected: Option<Duration>) -> Result<(), Fault> {
        // A software driver needs the core that polling would take.
        let software = self.device.card.kind == CardKind::Software;
        if let Some(expected) = expected.filter(|_| !software) {
            let mut done = self.finished_within(fence, expected.saturating_sub(POLL_WINDOW / 2))?;
            let start = Instant::now();
            while !done && start.elapsed() < POLL_WINDOW {
                done = self.finished_within(fence, Duration::ZERO)?;
            }
        }
        let usual = if software { SOFTWARE_HANG_AFTER } else { HANG_AFTER };
        let patience = if self.rehearses_hang() { REHEARSED_HANG_AFTER } else { usual };
        if self.finished_within(fence, patience)? {
            return Ok(());
        }
        self.device.mark_hung();
        Err(Fault::Device(format!("it hung: submitted work did not finish in {} s", patience.as_secs())))
    }

    fn finished_within(&self, fence: vk::Fence, time: Duration) -> Result<bool, Fault> {
        // SAFETY: the fence is this device's.
        match unsafe { self.device.raw.wait_for_fences(&[fence], true, time.as_nanos() as u64) } {
            Ok(()) => Ok(true),
            Err(vk::Result::TIMEOUT) => Ok(false),
            Err(other) => Err(fault("running")(other)),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: no submit is pending, as in `Commands`. Null handles are ignored.
        self.device.release(|raw| unsafe { self.fences.iter().for_each(|&fence| raw.destroy_fence(fence, None)) });
    }
}
