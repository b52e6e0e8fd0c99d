//! Kernels that do one thing only, to measure the most that a device can do.

use vkinfer_model::program::{Content, Program};

use super::{Dispatch, Family, Features, Kernel, grid, words};

/// Reads all of a program's matrices. Each dispatch's `work` is its bytes.
pub(crate) fn stream(program: &Program, threads: usize, together: usize) -> Vec<Dispatch> {
    const ROUNDS: usize = 8;
    let group_bytes = (16 * threads * together * ROUNDS) as u64;
    let matrices =
        program.buffers.iter().enumerate().filter(|(_, buffer)| matches!(buffer.content, Content::Matrix(_)));
    let dispatches = matrices.map(|(index, buffer)| {
        let groups = (buffer.bytes / group_bytes).min(u16::MAX.into());
        Dispatch {
            kernel: Kernel::new("stream", [threads, together]),
            buffers: vec![vkinfer_model::program::BufferId(index), program.scratch.wide],
            push: words([ROUNDS]),
            groups: grid([groups as usize, 1, 1]),
            work: groups * group_bytes,
            matrix_name: None,
        }
    });
    dispatches.collect()
}

pub(crate) fn peak(program: &Program, features: &Features, family: Family) -> Dispatch {
    let (groups, rounds) = if features.software { (64, 16) } else { (8192, 128) };
    let ([m, n, k], subgroup) = features.matrices.zip(features.full_subgroups).unwrap_or(([1; 3], 1));
    let (threads, cooperative) = (128, family == Family::Coopmat);
    let multiply_adds = if cooperative { m * n * k / subgroup } else { family.form() };
    Dispatch {
        kernel: Kernel { full_subgroups: cooperative, ..Kernel::new(format!("peak.{family}"), [threads, m, n, k]) },
        buffers: vec![program.scratch.wide, program.scratch.prepared],
        push: vec![rounds as u32, 0f32.to_bits()],
        groups: grid([groups, 1, 1]),
        work: (groups * threads * rounds) as u64 * 64 * multiply_adds as u64,
        matrix_name: None,
    }
}
