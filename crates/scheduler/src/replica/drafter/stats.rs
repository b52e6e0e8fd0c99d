//! How often draft tokens are accepted, and what checking them costs. Pure, so it is tested without a clock.

/// How often draft tokens are expected to be right, by cue, until some have been seen.
const PRIOR_ODDS: [f64; 6] = [0.3, 0.45, 0.6, 0.75, 0.85, 0.95];
/// The prior weighs as much as the first number of draft tokens, and the history at most as much as the second.
const MEMORY: (f64, f64) = (4.0, 32.0);
/// What a row is taken to add to a pass, as a share of it, until a pass of that size has been timed.
const ROW_SHARE: f64 = 0.1;
/// The first passes also record commands and touch memory.
const WARM_UP_PASSES: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct DraftToken {
    pub token: u32,
    /// Confidence, from 0 to 5.
    pub cue: usize,
    /// By a draft model or head, and not copied from the text.
    pub is_predicted: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Odds {
    pub chance: f64,
    weight: f64,
}

impl Odds {
    pub fn new(chance: f64) -> Odds {
        Odds { chance, weight: MEMORY.0 }
    }

    pub fn learn(&mut self, is_right: bool) {
        self.weight = MEMORY.1.min(self.weight + 1.0);
        self.chance += (f64::from(u8::from(is_right)) - self.chance) / self.weight;
    }
}

pub(super) struct DraftStats {
    /// By whether a token is predicted, then by its cue.
    odds: [[Odds; 6]; 2],
    /// The time of a decoding pass, by its number of rows.
    seconds: Vec<Option<f64>>,
    passes: usize,
}

impl DraftStats {
    pub fn new(most_rows: usize) -> DraftStats {
        DraftStats { odds: [PRIOR_ODDS.map(Odds::new); 2], seconds: vec![None; most_rows + 1], passes: 0 }
    }

    pub fn chance(&self, draft: &DraftToken) -> f64 {
        self.odds[usize::from(draft.is_predicted)][draft.cue].chance
    }

    pub fn learn(&mut self, draft: DraftToken, is_right: bool) {
        self.odds[usize::from(draft.is_predicted)][draft.cue].learn(is_right);
    }

    fn extrapolated((known, seconds): (usize, f64), rows: usize) -> f64 {
        seconds * (1.0 + ROW_SHARE * (rows - known) as f64)
    }

    /// `None` until a pass of at most so many rows has been timed.
    pub fn seconds(&self, rows: usize) -> Option<f64> {
        let known =
            self.seconds.get(..=rows)?.iter().enumerate().rev().find_map(|(known, seconds)| Some((known, (*seconds)?)));
        known.filter(|_| self.passes >= WARM_UP_PASSES).map(|known| DraftStats::extrapolated(known, rows))
    }

    pub fn learn_pass(&mut self, rows: usize, seconds: f64) {
        let Some(estimate) = self.seconds.get_mut(rows) else { return };
        // A pass that was interrupted says little about the next.
        let seconds = *estimate
            .insert(estimate.map_or(seconds, |old| (old + 0.25 * (seconds - old).min(0.3 * old)).min(1.3 * seconds)));
        self.passes += 1;
        for (other, time) in self.seconds.iter_mut().enumerate() {
            // A size that once looked slow is eventually tried again.
            let revised = |time: f64| match other > rows {
                true => time + 0.005 * (DraftStats::extrapolated((rows, seconds), other) - time),
                false => time.min(seconds),
            };
            *time = time.map(revised);
        }
    }

    /// How many draft tokens of each answer to check, for the most tokens a second. Without any the pass has `rows`.
    pub fn worth_checking(&self, drafts: &[Vec<DraftToken>], rows: usize, spare_rows: usize) -> Vec<usize> {
        let mut offers = Vec::new();
        for (answer, draft) in drafts.iter().enumerate() {
            let mut chance = 1.0;
            for drafted in draft {
                chance *= self.chance(drafted);
                offers.push((answer, chance));
            }
        }
        offers.sort_by(|a, b| b.1.total_cmp(&a.1));
        let rate = |count: usize| {
            let tokens = drafts.len() as f64 + offers[..count].iter().map(|(_, chance)| chance).sum::<f64>();
            self.seconds(rows).and(self.seconds(rows + count)).map_or(0.0, |seconds| tokens / seconds)
        };
        let best = (0..=offers.len().min(spare_rows))
            .reduce(|best, count| if rate(count) > rate(best) { count } else { best });
        (0..drafts.len())
            .map(|answer| offers[..best.unwrap_or(0)].iter().filter(|offer| offer.0 == answer).count())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens in the time of one plain pass, given a draft token's chance of being right and a row's relative cost.
    fn speed(chance: f64, row_cost: f64) -> f64 {
        let mut stats = DraftStats::new(8);
        let mut rng = fastrand::Rng::with_seed(1);
        let (token, mut tokens, mut time) = (DraftToken { token: 0, cue: 5, is_predicted: false }, 0, 0.0);
        while tokens < 500 {
            let count = stats.worth_checking(&[vec![token; 7]], 1, 7)[0];
            let right = (0..=count).take_while(|_| rng.f64() < chance).count();
            (0..=right.min(count)).for_each(|index| stats.learn(token, index < right));
            let seconds = 1.0 + row_cost * count as f64;
            stats.learn_pass(1 + count, seconds);
            (tokens, time) = (tokens + 1 + right.min(count), time + seconds);
        }
        tokens as f64 / time
    }

    #[test]
    fn draft_tokens_are_checked_only_while_they_pay() {
        assert!(speed(0.95, 0.1) > 3.3 && speed(0.6, 0.1) > 1.5);
        for (chance, row_cost) in [(0.0, 0.1), (0.1, 0.3), (0.5, 1.0)] {
            assert!(speed(chance, row_cost) > 0.95, "{chance} {row_cost}: {}", speed(chance, row_cost));
        }
    }
}
