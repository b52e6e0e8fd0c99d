//! What is cached for each card: its variants' times, the kernels that proved right, and the driver's pipeline cache.
//!
//! A file is a checksum, a line of JSON, and the driver's bytes. The checksum also covers the driver and the shaders,
//! so a file that is damaged or out of date counts as empty, and its bytes never reach the driver.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vkinfer_common::Reporter;
use vkinfer_hub::write_atomically;
use vkinfer_vulkan::kernels::Kernel;
use vkinfer_vulkan::{CacheData, Card};

use vkinfer_common::files::read_bounded;

/// Bounds the number of lock files.
const TURNS: u64 = 32;

/// Seconds for each multiply-add, by variant. One that has not been tried is left out.
pub(super) type Times = BTreeMap<String, f64>;
/// The time of a variant that does not compile, repeats another's kernels, or is for a job that the model never does.
pub(super) const NEVER: f64 = 1e30;

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Record {
    /// By the shapes of the layers and the job.
    pub times: BTreeMap<String, Times>,
    pub fragment_order: Option<String>,
    pub proven: BTreeSet<String>,
    #[serde(skip)]
    pub pipelines: CacheData,
}

/// A card's file, locked so that two openings neither disturb each other's timings nor lose each other's results.
pub(super) struct RecordFile {
    path: PathBuf,
    fingerprint: u64,
    _lock: Option<File>,
}

/// If the standard library ever changes this hash, cards are only tuned once more.
pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl RecordFile {
    /// For what equal cards share.
    pub fn of_kind(card: &Card, purpose: &str) -> RecordFile {
        RecordFile::open(card, purpose, None)
    }

    /// For proofs and pipelines: one of several equal cards may be the faulty one.
    pub fn of_card(card: &Card) -> RecordFile {
        RecordFile::open(card, "proofs", card.pci_address.as_deref())
    }

    /// Openings that would check the same kernels take turns, so that the later ones find them proven. Others go on at
    /// the same time.
    pub fn turn_to_check(card: &Card, kernels: &BTreeSet<Kernel>) -> RecordFile {
        RecordFile::open(card, &format!("turn{}", hash(kernels) % TURNS), card.pci_address.as_deref())
    }

    fn open(card: &Card, purpose: &str, address: Option<&str>) -> RecordFile {
        let folder = vkinfer_hub::cache_folder().join("kernels");
        let name =
            hash((&card.name, card.product, address, format!("{:?}", card.features), &card.rehearsal, card.unrolls));
        let path = folder.join(format!("{purpose}-{name:016x}.bin"));
        // Where nothing can be written, there is nothing to guard either.
        let lock = std::fs::create_dir_all(&folder).and_then(|()| File::create(path.with_extension("lock")));
        let fingerprint = hash((env!("CARGO_PKG_VERSION"), vkinfer_vulkan::SHADERS, &card.driver, card.compiler));
        RecordFile { path, fingerprint, _lock: lock.ok().filter(|lock| lock.lock().is_ok()) }
    }

    pub fn read(&self) -> Record {
        let read = || {
            let bytes = read_bounded(File::open(&self.path).ok()?, &self.path).ok()?;
            let (checksum, body) = bytes.split_first_chunk()?;
            let line = body.iter().position(|&byte| byte == b'\n').filter(|_| *checksum == self.checksum(body))?;
            // SAFETY: the checksum shows that these are the bytes which `write` had from this card's driver.
            let pipelines = unsafe { CacheData::from_bytes(body[line + 1..].into()) };
            Some(Record { pipelines, ..serde_json::from_slice(&body[..line]).ok()? })
        };
        read().unwrap_or_default()
    }

    pub fn write(&self, record: &Record, reporter: &Reporter) {
        let written = write_atomically(&self.path, |out| {
            let body = [&serde_json::to_vec(record)?[..], b"\n", record.pipelines.bytes()].concat();
            out.write_all(&self.checksum(&body))?;
            out.write_all(&body)
        });
        if let Err(error) = written {
            reporter.note(format!("the result could not be kept in {}: {error}", self.path.display()));
        }
    }

    fn checksum(&self, body: &[u8]) -> [u8; 8] {
        hash((self.fingerprint, body)).to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_outdated_file_counts_as_empty() {
        let folder = tempfile::tempdir().unwrap();
        let file = |fingerprint| RecordFile { path: folder.path().join("card"), fingerprint, _lock: None };
        // SAFETY: no driver is given these bytes.
        let pipelines = unsafe { CacheData::from_bytes(b"\n\xff\0".into()) };
        let record = Record { proven: ["kernel".into()].into(), pipelines, ..Record::default() };
        file(1).write(&record, &Reporter::default());
        assert_eq!(
            (file(1).read().proven, file(1).read().pipelines.bytes()),
            (record.proven, record.pipelines.bytes())
        );
        let is_empty = |record: Record| record.proven.is_empty() && record.pipelines.bytes().is_empty();
        assert!(is_empty(file(2).read()));

        let whole = std::fs::read(&file(1).path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &whole[..at]] {
                std::fs::write(&file(1).path, damaged).unwrap();
                assert!(is_empty(file(1).read()), "{at}");
            }
        }
    }
}
