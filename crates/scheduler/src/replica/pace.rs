//! How long a replica's passes take: first as planned, then as seen.

use vkinfer_common::Profile;

/// The share of each error that is corrected.
const LEARNING_RATE: f64 = 0.25;
/// A prompt may delay each token of other answers by this many seconds, or by two passes if that is longer.
const TOLERABLE_DELAY: f64 = 0.1;
/// Fewer rows of a prompt than this waste most of a pass.
const LEAST_PROMPT_ROWS: usize = 32;

/// A pass through all sections takes `base + per_row * rows` seconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    pub base: f64,
    pub per_row: f64,
    /// A pass's time over that of its slowest section: how many passes the pipeline holds without their waiting.
    pub overlap: f64,
    pub sections: usize,
    pub most_rows: usize,
}

fn overlap(seconds: impl Iterator<Item = f64> + Clone) -> f64 {
    (seconds.clone().sum::<f64>() / seconds.fold(f64::MIN_POSITIVE, f64::max)).max(1.0)
}

impl Pace {
    pub fn planned(profile: &Profile) -> Pace {
        Pace {
            base: profile.decode_seconds.iter().sum::<f64>().max(1e-9),
            per_row: profile.prefill_seconds.max(1e-12),
            overlap: overlap(profile.decode_seconds.iter().copied()).min(profile.sections as f64),
            sections: profile.sections,
            most_rows: profile.capacity.rows,
        }
    }

    pub fn pass(&self, rows: usize) -> f64 {
        self.base + self.per_row * rows as f64
    }

    /// Each term takes its share of the error, as a factor, so that neither can turn negative.
    pub fn learn(&mut self, rows: usize, seconds: &[f64]) {
        let expected = self.pass(rows);
        // A pass that compiled kernels says little about the next.
        let error = LEARNING_RATE * (seconds.iter().sum::<f64>() / expected).ln().clamp(-2.0, 0.5);
        let share = self.base / expected;
        (self.base, self.per_row) = (self.base * (error * share).exp(), self.per_row * (error * (1.0 - share)).exp());
        self.overlap += LEARNING_RATE * (overlap(seconds.iter().copied()) - self.overlap);
    }

    /// How many batches to split these answers into, and the resulting seconds between two tokens of one answer.
    pub fn rounds(&self, answers: usize) -> (usize, f64) {
        let fewest = answers.div_ceil(self.most_rows).max(1);
        let round =
            |groups: usize| (groups, self.pass(answers.div_ceil(groups)) * (groups as f64 / self.overlap).max(1.0));
        let more = (fewest + 1..=self.sections.min(answers)).map(round);
        more.fold(round(fewest), |best, other| if other.1 < best.1 { other } else { best })
    }

    /// The seconds that these tokens of prompts add.
    pub fn reading(&self, tokens: usize) -> f64 {
        tokens as f64 * self.per_row / self.overlap
    }

    /// The rows that prompts may have of a pass while answers are being written.
    pub fn polite_rows(&self) -> usize {
        ((TOLERABLE_DELAY.max(2.0 * self.base) / self.per_row) as usize).max(LEAST_PROMPT_ROWS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACE: Pace = Pace { base: 0.02, per_row: 0.001, overlap: 1.0, sections: 2, most_rows: 16 };

    #[test]
    fn both_terms_are_learnt_from_a_guess_a_hundred_times_off() {
        let mut pace = Pace { base: 2.0, per_row: 0.00001, ..PACE };
        for rows in [1, 8, 300].repeat(200) {
            pace.learn(rows, &[0.4, 0.6].map(|share| share * PACE.pass(rows)));
        }
        let errors = [pace.base / PACE.base, pace.per_row / PACE.per_row, pace.overlap * 0.6];
        assert!(errors.iter().all(|error| (error - 1.0).abs() < 0.02), "{pace:?}");
    }

    #[test]
    fn answers_are_parted_only_where_that_keeps_stages_busy() {
        let groups = |overlap, answers| Pace { overlap, ..PACE }.rounds(answers).0;
        assert_eq!([groups(2.0, 1), groups(2.0, 8), groups(1.1, 8), groups(1.1, 33)], [1, 2, 1, 3]);
    }
}
