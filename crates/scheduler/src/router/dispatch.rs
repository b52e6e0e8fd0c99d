//! Which replica would finish a job first. Pure, so it is tested without devices.

use crate::replica::Pace;

/// The tokens that a job has left to read, and is expected to write.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub unread: usize,
    pub unwritten: f64,
}

/// A replica's near future.
pub(super) struct Outlook {
    pace: Pace,
    slots: usize,
    /// For each slot that is taken or promised, in how many seconds it is free.
    taken: Vec<f64>,
    unread: usize,
}

impl Outlook {
    pub fn new(pace: Pace, slots: usize, running: &[Work]) -> Outlook {
        let (unread, token) = (running.iter().map(|work| work.unread).sum(), pace.rounds(running.len()).1);
        let taken = running.iter().map(|work| pace.reading(unread) + work.unwritten * token).collect();
        Outlook { pace, slots, taken, unread }
    }

    fn has_free_slot(&self) -> bool {
        self.taken.len() < self.slots
    }

    fn first_free(&self) -> Option<usize> {
        (0..self.taken.len()).min_by(|&a, &b| self.taken[a].total_cmp(&self.taken[b])).filter(|_| !self.has_free_slot())
    }

    fn finish(&self, work: Work) -> f64 {
        let start = self.first_free().map_or(self.pace.reading(self.unread), |slot| self.taken[slot]);
        let token = self.pace.rounds(self.slots.min(self.taken.len() + 1)).1;
        start + self.pace.reading(work.unread) + work.unwritten.max(1.0) * token
    }
}

/// Takes a job's work on each replica, which differs with what they have cached, and books it where it ends first.
/// Returns that replica if the job can start there now. Otherwise the job does better to wait.
pub(super) fn book(outlooks: &mut [Outlook], work: impl Fn(usize) -> Work) -> Option<usize> {
    let offers = outlooks.iter().enumerate().map(|(replica, outlook)| (replica, outlook.finish(work(replica))));
    let (replica, finish) = offers.min_by(|a, b| a.1.total_cmp(&b.1))?;
    let outlook = &mut outlooks[replica];
    if let Some(slot) = outlook.first_free() {
        outlook.taken[slot] = finish;
        return None;
    }
    outlook.taken.push(finish);
    outlook.unread += work(replica).unread;
    Some(replica)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORK: Work = Work { unread: 100, unwritten: 100.0 };

    /// How many of the jobs start on each of two replicas, of which the first is so many times slower.
    fn shares(slowness: f64, slots: usize, jobs: usize) -> [usize; 2] {
        let pace =
            |factor| Pace { base: 0.01 * factor, per_row: 0.001 * factor, overlap: 1.0, sections: 1, most_rows: 64 };
        let (mut outlooks, mut shares) = ([slowness, 1.0].map(|factor| Outlook::new(pace(factor), slots, &[])), [0; 2]);
        (0..jobs).filter_map(|_| book(&mut outlooks, |_| WORK)).for_each(|replica| shares[replica] += 1);
        shares
    }

    #[test]
    fn a_slow_replica_is_passed_over_until_it_helps() {
        assert_eq!(shares(5.0, 4, 1), [0, 1]);
        // Waiting for the fast one's second round still beats starting on the slow one.
        assert_eq!(shares(5.0, 4, 8), [0, 4]);
        assert_eq!(shares(5.0, 4, 64), [4, 4]);
        assert_eq!(shares(500.0, 4, 64), [0, 4]);
        assert_eq!(shares(1.0, 16, 10), [5, 5]);
    }

    #[test]
    fn a_long_prompt_goes_where_it_is_cached() {
        let pace = Pace { base: 0.01, per_row: 0.001, overlap: 1.0, sections: 1, most_rows: 64 };
        let mut outlooks = [Outlook::new(pace, 4, &[]), Outlook::new(pace, 4, &[WORK])];
        assert_eq!(book(&mut outlooks, |replica| Work { unread: [4000, 20][replica], ..WORK }), Some(1));
    }
}
