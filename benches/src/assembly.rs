//! Finds the hot loop in AMD machine code, as RADV prints it.

/// Counts of one trip round a loop, the loops inside it counted once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HotLoop {
    /// Of every kind, scalar ones and waits included.
    pub instructions: usize,
    pub vector: usize,
    /// Dot products and multiply-adds.
    pub multiplying: usize,
    /// Dot products of four bytes.
    pub dots: usize,
}

const MULTIPLYING: [&str; 9] =
    ["v_wmma", "v_dot", "v_mac_f", "v_mad_f", "v_mad_mix", "v_madak", "v_madmk", "v_fma", "v_pk_fma"];

fn count(code: &[&str]) -> HotLoop {
    let starting =
        |prefixes: &[&str]| code.iter().filter(|line| prefixes.iter().any(|prefix| line.starts_with(prefix))).count();
    HotLoop {
        instructions: starting(&["v_", "s_", "buffer_", "global_", "scratch_", "ds_"]),
        vector: starting(&["v_"]),
        multiplying: starting(&MULTIPLYING),
        dots: starting(&["v_dot4"]),
    }
}

/// The loop that multiplies most; of two that do so equally, the inner. A loop runs from a label to the last branch back.
pub fn hot_loop(assembly: &str) -> Option<HotLoop> {
    let lines: Vec<_> = assembly.lines().map(|line| line.split(';').next().unwrap_or_default().trim()).collect();
    let loops = lines.iter().enumerate().filter_map(|(start, line)| {
        let label = line.strip_suffix(':')?;
        let is_back = |line: &&str| line.contains("branch") && line.split_whitespace().last() == Some(label);
        Some(count(&lines[start..=start + lines[start..].iter().rposition(is_back)?]))
    });
    loops
        .filter(|counts| counts.multiplying > 0)
        .max_by_key(|counts| (counts.dots, counts.multiplying, std::cmp::Reverse(counts.instructions)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inner_loop_with_the_dots_is_found() {
        let code = "BB0:\n v_mac_f32 v0 ; 1\nBB1:\n s_nop\nBB2:\n buffer_load_dword v1\n s_waitcnt\n v_dot4_i32_i8 v2\n \
                    v_and_b32 v3\n s_cbranch_scc1 BB2\n s_branch BB1\nBB21:\n v_fma_f32 v0\n v_fma_f32 v0\n s_branch BB21\n";
        assert_eq!(hot_loop(code), Some(HotLoop { instructions: 5, vector: 2, multiplying: 1, dots: 1 }));
        assert_eq!(hot_loop("BB0:\n v_mac_f32 v0\n s_branch BB1\nBB1:\n s_endpgm"), None);
    }
}
