use crate::{Block, BranchKind, FeedForward, Mixer, Mlp, Model, Norm, Vector};

/// What each rank can sum before an all-reduce. Norms are not linear, so they wait for the whole sum.
#[derive(Clone, Copy, Debug)]
pub struct Branch<'a> {
    pub kind: BranchKind,
    pub norm: Option<&'a Norm>,
    /// Without one, its result waits for the next branch's.
    pub ending: Option<Ending<'a>>,
}

/// `residual = factor * (residual + residual_scale * norm(the results since the last ending))`
#[derive(Clone, Copy, Debug)]
pub struct Ending<'a> {
    pub norm: Option<&'a Norm>,
    pub factor: Option<&'a Vector>,
}

impl FeedForward {
    /// Whether it has experts, and nothing but adding joins them to any dense part.
    pub fn is_one_sum(&self) -> bool {
        self.experts.is_some() && self.mlps().all(|mlp| mlp.post_norm.is_none())
    }

    fn branches(&self) -> Vec<Branch<'_>> {
        fn of(kind: BranchKind, mlp: &Mlp) -> Branch<'_> {
            Branch { kind, norm: mlp.post_norm.as_ref(), ending: None }
        }
        let dense = self.dense.iter().filter(|_| !self.is_one_sum()).map(|mlp| of(BranchKind::Dense, mlp));
        let mut all =
            Vec::from_iter(dense.chain(self.experts.iter().map(|experts| of(BranchKind::Experts, &experts.mlp))));
        if let Some(last) = all.last_mut() {
            let factor = self.scale.as_ref().filter(|_| self.layer_input.is_none());
            last.ending = Some(Ending { norm: self.post_norm.as_ref(), factor });
        }
        all.extend(self.layer_input.iter().map(|input| Branch {
            kind: BranchKind::LayerInput,
            norm: None,
            ending: Some(Ending { norm: Some(&input.post_norm), factor: self.scale.as_ref() }),
        }));
        all
    }
}

impl Model {
    /// Whether each branch's sum only has to be scaled and added to the residual, which the next branch then reads.
    pub fn has_plain_branches(&self) -> bool {
        let is_plain = |branch: &Branch| {
            branch.norm.is_none() && matches!(branch.ending, Some(Ending { norm: None, factor: None }))
        };
        (0..self.block_count()).all(|block| self.planes(block) == 1 && self.branches(block).iter().all(is_plain))
    }

    /// In a shard, only those that it has a share of.
    pub fn branches(&self, block: usize) -> Vec<Branch<'_>> {
        let mixing =
            |norm| vec![Branch { kind: BranchKind::Mixer, norm: None, ending: Some(Ending { norm, factor: None }) }];
        match self.block(block) {
            Block::Mixer(Mixer::None) | Block::Output(_) => Vec::new(),
            Block::Mixer(mixer) => mixing(mixer.post_norm()),
            Block::FeedForward(feed_forward) => feed_forward.branches(),
        }
    }
}
