//! Kernels that do one thing only, to measure the most that a device can do.

use vkinfer_model::program::{BufferId, Content, Program};

use super::{Dispatch, Family, Features, Kernel, arguments, regions, workspaces};

/// Reads all of a program's matrices. Each dispatch's `work` is its bytes.
pub(crate) fn stream(program: &Program, threads: usize, together: usize) -> Vec<Dispatch> {
    const ROUNDS: usize = 8;
    let group_bytes = (16 * threads * together * ROUNDS) as u64;
    let matrices =
        program.buffers.iter().enumerate().filter(|(_, buffer)| matches!(buffer.content, Content::Matrix(_)));
    let dispatches = matrices.map(|(index, buffer)| {
        let groups = (buffer.bytes / group_bytes).min(u16::MAX.into());
        let (kernel, buffers) =
            (Kernel::new("stream", [threads, together]), regions(program, &[BufferId(index), workspaces(program)[0]]));
        Dispatch::new(
            kernel,
            buffers,
            arguments::Stream { rounds: ROUNDS as u32 },
            [groups as usize, 1, 1],
            (groups * group_bytes) as usize,
        )
    });
    dispatches.collect()
}

pub(crate) fn peak(program: &Program, features: &Features, family: Family) -> Dispatch {
    let (groups, rounds) = if features.software { (64, 16) } else { (8192, 128) };
    let ([m, n, k], subgroup) = features.matrices.zip(features.full_subgroups).unwrap_or(([1; 3], 1));
    let (threads, cooperative) = (128, family == Family::Coopmat);
    let multiply_adds = if cooperative { m * n * k / subgroup } else { family.form() };
    Dispatch::new(
        Kernel { full_subgroups: cooperative, ..Kernel::new(format!("peak.{family}"), [threads, m, n, k]) },
        regions(program, &workspaces(program)),
        arguments::Peak { rounds: rounds as u32, seed: 0.0 },
        [groups, 1, 1],
        groups * threads * rounds * 64 * multiply_adds,
    )
}
