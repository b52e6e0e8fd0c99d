//! Carries a step through a tensor group: its members work on each branch at once, and the host sums what they give.

use std::ops::Range;
use std::sync::Mutex;

use vkinfer_cpu::{Join, Pool};
use vkinfer_gguf::Gguf;
use vkinfer_model::program::Program;
use vkinfer_model::tensor::Trays;
use vkinfer_model::{Fault, Model, Shortlist, Step};

use crate::lock;
use crate::pipeline::{OpenStage, Pass};
use crate::sampling::shorten;

/// Which of the pipeline's stages failed, and how.
pub(crate) type StageFault = (usize, Fault);

pub(crate) struct Member {
    /// Among the pipeline's.
    pub stage: usize,
    pub program: Program,
    pub trays: Trays,
}

/// One branch, with the members that have a share of it and their segments for that.
struct Round {
    join: Join,
    shares: Vec<(usize, usize)>,
}

pub(crate) struct Group {
    members: Vec<Member>,
    rounds: Vec<Round>,
    /// As a round's shares, in order of their tokens. Empty unless the group has the head.
    heads: Vec<(usize, usize)>,
    /// A thread for each member.
    pool: Mutex<Pool>,
}

impl Group {
    pub fn new(file: &Gguf, model: &Model, units: Range<usize>, members: Vec<Member>) -> Result<Group, Fault> {
        let shares = |unit: usize, kind| {
            let segment = |member: &Member| {
                member.program.segments.iter().position(|own| (own.units.start, own.branch) == (unit, kind))
            };
            Vec::from_iter(members.iter().enumerate().filter_map(|(index, member)| Some((index, segment(member)?))))
        };
        let branches = units.flat_map(|unit| model.branches(unit).into_iter().map(move |branch| (unit, branch)));
        let rounds = branches
            .map(|(unit, branch)| Round {
                join: Join::new(file, model, branch),
                shares: shares(unit, Some(branch.kind)),
            })
            .collect();
        let pool =
            Pool::new(members.len()).map_err(|error| Fault::Device(format!("cannot start a thread: {error}")))?;
        Ok(Group { rounds, heads: shares(model.unit_count() - 1, None), members, pool: pool.into() })
    }

    /// Results come in the members' order.
    fn on_each<T: Send>(
        &self,
        pool: &Pool,
        shares: &[(usize, usize)],
        work: impl Fn(&Member, usize) -> Result<T, Fault> + Sync,
    ) -> Result<Vec<T>, StageFault> {
        let mut results = Vec::from_iter(shares.iter().map(|_| None));
        pool.for_each(shares.iter().zip(&mut results), |(&(index, segment), result)| {
            let member = &self.members[index];
            *result = Some(work(member, segment).map_err(|fault| (member.stage, fault)));
        });
        results.into_iter().flatten().collect()
    }

    /// As one [`Stage`](vkinfer_model::Stage) would.
    pub fn run(
        &self,
        stages: &[OpenStage],
        Pass { step, values, shortlists, .. }: &mut Pass,
    ) -> Result<(), StageFault> {
        let (pool, len, step) = (&*lock(&self.pool), values.len(), &*step);
        let mut waiting = vec![0.0; len];
        for Round { join, shares } in &self.rounds {
            self.members[0].trays.input.put(values);
            self.on_each(pool, shares, |member, segment| {
                stages[member.stage].work(step, |stage| stage.contribute(segment, step, &member.trays, len))
            })?;
            let trays = Vec::from_iter(shares.iter().map(|&(index, _)| self.members[index].trays.output.read()));
            join.apply(
                pool,
                &Vec::from_iter(trays.iter().map(|tray| bytemuck::cast_slice(tray))),
                &mut waiting,
                values,
            );
        }
        if self.heads.is_empty() {
            return Ok(());
        }
        let (picking, heads) =
            (&Step { keeps_states: false, ..step.clone() }, if step.picks.is_empty() { &[][..] } else { &self.heads });
        let parts = self.on_each(pool, heads, |member, segment| {
            let mut logits = values.clone();
            let lists = stages[member.stage].work(step, |stage| stage.run(segment, picking, &mut logits))?;
            let vocabulary = member.program.vocabulary;
            Ok((vocabulary, shorten(picking, lists, &mut logits, vocabulary), logits))
        })?;
        values.truncate(if step.keeps_states { len } else { 0 });
        for pick in 0..step.picks.len() {
            let (mut list, mut first) = (Shortlist::new(), 0);
            for (vocabulary, lists, logits) in &parts {
                list.extend(lists.get(pick).into_iter().flatten().map(|&(token, logit)| (first + token, logit)));
                values.extend(logits.chunks(*vocabulary).nth(pick).unwrap_or_default());
                first += *vocabulary as u32;
            }
            shortlists.extend(step.top.map(|_| list));
        }
        Ok(())
    }
}
