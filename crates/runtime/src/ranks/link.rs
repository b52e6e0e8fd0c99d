//! Messages between rank 0 and the others, and the heartbeats that tell a slow rank from a lost one.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use vkinfer_common::{Error, MakeError, Result};

use super::mpi;

const HEARTBEATS: u16 = 0;
/// Each request on it names the channel of its answer.
pub(super) const REQUESTS: u16 = 1;
const BEAT: Duration = Duration::from_millis(250);
const SILENCE: Duration = Duration::from_secs(15);
/// MPI's own wait would take a whole core. This one polls for so long, and then naps for a share of its time so far.
const EAGER: Duration = Duration::from_micros(300);
const NAP_SHARE: u32 = 64;
const LONGEST_NAP: Duration = Duration::from_millis(10);

pub(super) struct Link {
    pub rank: usize,
    pub size: usize,
    /// Each rank that this one talks to, and when it was last heard from.
    peers: Vec<(usize, Mutex<Instant>)>,
    channels: Mutex<BTreeSet<u16>>,
    is_stopping: AtomicBool,
}

/// A channel that nothing else uses while this lives.
pub(super) struct Channel {
    pub link: &'static Link,
    pub id: u16,
}

impl Link {
    pub fn new(rank: usize, size: usize) -> Link {
        let peers = if rank == 0 { 1..size } else { 0..1 }.map(|peer| (peer, Instant::now().into())).collect();
        Link { rank, size, peers, channels: BTreeSet::from([HEARTBEATS, REQUESTS]).into(), is_stopping: false.into() }
    }

    pub fn channel(&'static self) -> Channel {
        let mut taken = self.channels.lock();
        Channel { link: self, id: (0..=u16::MAX).find(|&id| taken.insert(id)).expect("each channel has a thread") }
    }

    pub fn send(&self, to: usize, channel: u16, bytes: &[u8]) {
        mpi::send(to, channel, bytes);
    }

    pub fn receive(&self, from: usize, channel: u16) -> Vec<u8> {
        let start = Instant::now();
        loop {
            // A poll that advances a request does not always report that.
            if let Some(bytes) = mpi::poll(from, channel).or_else(|| mpi::poll(from, channel)) {
                return bytes;
            }
            match start.elapsed() {
                waited if waited < EAGER => std::thread::yield_now(),
                waited => std::thread::sleep(LONGEST_NAP.min(waited / NAP_SHARE)),
            }
        }
    }

    /// Returns the thread that sends heartbeats. The one that checks for them never blocks in a call, and never ends.
    pub fn watch(&'static self, on_loss: fn(&str) -> !) -> Result<JoinHandle<()>> {
        let listen = move || loop {
            std::thread::sleep(BEAT);
            let silences = self.peers.iter().map(|(peer, heard)| (heard.lock().elapsed(), peer));
            if let Some((_, peer)) = silences.max().filter(|(silence, _)| *silence > SILENCE) {
                on_loss(&format!(
                    "rank {peer} has been silent for {} s; it was stopped, or the network to it is down",
                    SILENCE.as_secs()
                ));
            }
        };
        let beat = move || {
            while !self.is_stopping.load(Relaxed) {
                for (peer, heard) in &self.peers {
                    while mpi::poll(*peer, HEARTBEATS).is_some() {
                        *heard.lock() = Instant::now();
                    }
                    self.send(*peer, HEARTBEATS, &[0]);
                }
                std::thread::sleep(BEAT);
            }
        };
        let named = |name: &str| std::thread::Builder::new().name(name.into());
        named("vkinfer-watch")
            .spawn(listen)
            .and_then(|_: JoinHandle<()>| named("vkinfer-beat").spawn(beat))
            .map_err(Error::no_thread)
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.link.channels.lock().remove(&self.id);
    }
}
