//! Decides whose tokens go into the next pass.

use std::sync::atomic::Ordering::Relaxed;

use vkinfer_model::Step;

use super::drafter::Asker;
use super::{Active, Rider, Scheduler, Seat};
use crate::draft::MAX_DRAFT_TOKENS;
use crate::job::Goal;

impl Seat {
    fn is_decoding(&self) -> bool {
        self.active.as_ref().is_some_and(|active| !active.job.completion.tokens.is_empty())
    }

    /// Tokens that no pass has taken yet.
    fn pending(&self) -> usize {
        self.active.as_ref().map_or(0, |active| active.job.tokens.len().saturating_sub(self.sequence.len()))
    }
}

impl Scheduler {
    /// Answers go first, in groups that keep the stations busy. Prompts fill what is left, in chunks small enough not
    /// to stall the answers. The pass is then in flight.
    pub(super) fn compose(&mut self) -> Option<Step> {
        let (answers, stations) =
            (self.seats.iter().filter(|seat| seat.is_decoding()).count(), self.pipeline.stations());
        // A spare pass keeps the first station busy, at the price of a wait that only prompts can afford.
        if self.flights.len() >= stations + usize::from(stations > 1 && answers == 0) {
            return None;
        }
        let ready = (0..self.seats.len()).filter(|&seat| self.seats[seat].pending() > 0);
        let (mut decoders, mut prompts): (Vec<_>, Vec<_>) = ready.partition(|&seat| self.seats[seat].is_decoding());
        let (rows, groups) = (self.capacity.rows, self.pace.rounds(answers).0);
        let under_way = self.flights.iter().filter(|riders| riders.iter().any(|rider| rider.is_decoding)).count();
        let room = if prompts.is_empty() { rows } else { rows - rows / 4 };
        decoders.sort_by_key(|&seat| self.seats[seat].active.as_ref().map(|active| active.last_served));
        decoders.truncate(if under_way < groups { answers.div_ceil(groups).min(room) } else { 0 });
        // Turn about, so that a long prompt neither holds up short ones nor starves.
        let shortest_first = self.passes % 2 == 1;
        prompts.sort_by_key(|&seat| (shortest_first.then(|| self.seats[seat].pending()), self.seats[seat].admitted));

        let (mut step, mut riders) = (Step { top: Some(1), ..Step::default() }, Vec::new());
        let mut drafts = if prompts.is_empty() { self.drafts(&decoders) } else { Vec::new() }.into_iter();
        riders.extend(
            decoders
                .into_iter()
                .filter_map(|seat| self.board(seat, drafts.next().unwrap_or_default(), rows, &mut step)),
        );
        let most_rows =
            if answers > 0 { rows.min(step.rows.len().saturating_add(self.pace.polite_rows())) } else { rows };
        riders.extend(prompts.into_iter().filter_map(|seat| self.board(seat, Vec::new(), most_rows, &mut step)));
        (!riders.is_empty()).then(|| {
            self.passes += 1;
            self.flights.push_back(riders);
            step
        })
    }

    /// Guesses for these seats, in the rows that the head can take beside theirs at once.
    fn drafts(&mut self, decoders: &[usize]) -> Vec<Vec<u32>> {
        let Some(drafter) = &mut self.drafter else { return Vec::new() };
        let asker = |&seat: &usize| {
            let (job, pending) = (&self.seats[seat].active.as_ref()?.job, self.seats[seat].pending());
            let left =
                (job.ticket.limit - job.completion.tokens.len()).min(self.capacity.context + 1 - job.tokens.len());
            Some(Asker {
                seat,
                text: &job.tokens,
                left,
                most: (left - 1).min((MAX_DRAFT_TOKENS + 1).saturating_sub(pending)),
            })
        };
        let rows = decoders.iter().map(|&seat| self.seats[seat].pending()).sum();
        drafter.propose(
            &mut Vec::from_iter(decoders.iter().filter_map(asker)),
            rows,
            self.capacity.picks().saturating_sub(rows),
        )
    }

    /// Adds a seat's next tokens, as long as the step stays within `most_rows`. A draft is sure to have room.
    fn board(&mut self, seat: usize, draft: Vec<u32>, most_rows: usize, step: &mut Step) -> Option<Rider> {
        let (is_decoding, first_row) = (self.seats[seat].is_decoding(), step.rows.len());
        let Seat { sequence, active, admitted } = &mut self.seats[seat];
        let Active { job, last_served, .. } = active.as_mut().filter(|_| first_row < most_rows)?;
        if !is_decoding {
            let skipped = sequence.catch_up(&job.tokens[..job.first_needed()], &mut self.pages);
            job.completion.cached_tokens += skipped;
            self.tokens.cached += skipped as u64;
        }
        let start = sequence.len();
        let end = sequence.stop_before(job.tokens.len().min(start + most_rows - first_row));
        let embeds = matches!(job.goal, Goal::Embed(_));
        let picks = if embeds { 0 } else { end.saturating_sub(job.first_needed().max(start)) + draft.len() };
        sequence.extend(step, &[&job.tokens[start..end], &draft].concat(), picks, end, &mut self.pages);
        step.keeps_states |= embeds;
        if picks > 0 {
            step.top = step.top.zip(job.top()).map(|(others, own)| others.max(own));
        }
        if !is_decoding {
            self.tokens.read += (end - start) as u64;
            job.ticket.unread.store(job.tokens.len() - end, Relaxed);
        }
        self.clock += 1;
        *last_served = self.clock;
        Some(Rider {
            seat,
            admitted: *admitted,
            rows: first_row..step.rows.len(),
            positions: start..end,
            draft,
            picks,
            is_decoding,
        })
    }
}
