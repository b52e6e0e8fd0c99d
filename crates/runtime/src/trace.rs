//! Timelines in the Trace Event format, which ui.perfetto.dev opens.

use std::io::{self, Write};
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::json;
use vkinfer_model::{Activity, Span};

/// About 100 MB of JSON, near the most that a browser opens with ease. Later spans are dropped.
const MAX_SPANS: usize = 1_000_000;

pub(crate) struct Trace {
    origin: Instant,
    stage_names: Mutex<Vec<String>>,
    /// With the index of each one's stage.
    spans: Mutex<Vec<(usize, Span)>>,
}

impl Trace {
    pub fn new() -> Trace {
        Trace { origin: Instant::now(), stage_names: Mutex::default(), spans: Mutex::default() }
    }

    /// Returns the new stage's index.
    pub fn add_stage(&self, name: String) -> usize {
        let mut names = self.stage_names.lock();
        names.push(name);
        names.len() - 1
    }

    pub fn add(&self, stage: usize, spans: impl IntoIterator<Item = Span>) {
        let mut all = self.spans.lock();
        let room = MAX_SPANS - all.len();
        all.extend(spans.into_iter().take(room).map(|span| (stage, span)));
    }

    /// Each stage is a process, with a track for its passes, one for kernels and one for transfers.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        const TRACKS: [&str; 3] = ["stage", "kernel", "transfer"];
        let ids = |stage: usize, track: usize| (stage + 1, 10 * (stage + 1) + track);
        let stage_names = self.stage_names.lock().clone();
        let names = stage_names.iter().enumerate().flat_map(|(stage, name)| {
            let label = |kind, (pid, tid), name: &str| json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}});
            let tracks = TRACKS.iter().enumerate().map(move |(track, name)| label("thread_name", ids(stage, track), name));
            tracks.chain([label("process_name", ids(stage, 0), name)])
        });
        let spans = self.spans.lock();
        let events = spans.iter().map(|(stage, span)| {
            let track = match span.activity {
                Activity::Pass => 0,
                Activity::Kernel => 1,
                Activity::Transfer => 2,
            };
            let [start, duration] = [span.start - self.origin, span.duration].map(|time| time.as_nanos() as f64 / 1e3);
            let (pid, tid) = ids(*stage, track);
            json!({"ph": "X", "name": span.name, "cat": TRACKS[track], "pid": pid, "tid": tid, "ts": start, "dur": duration})
        });
        write!(out, r#"{{"truncated": {}, "traceEvents": ["#, spans.len() == MAX_SPANS)?;
        for (index, event) in names.chain(events).enumerate() {
            write!(out, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        writeln!(out, "]}}")
    }
}
