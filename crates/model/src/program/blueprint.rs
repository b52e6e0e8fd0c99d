//! From a model and the ranges of it that a device holds, to that device's program and its bytes.

use std::ops::Range;

use super::lower::Lowering;
use super::memory::Table;
use super::scratch::Duties;
use super::{BufferId, Op, OutputOps, Program, Segment, Streaming, Target, Transfer};
use crate::error::{Error, Result};
use crate::{Block, Capacity, Model};

/// Everything that a program depends on apart from its ranges.
#[derive(Clone, Copy, Debug)]
pub struct Blueprint<'a> {
    pub model: &'a Model,
    pub capacity: Capacity,
    pub target: Target,
    /// Whether the device also serves as a [`MatmulOffload`](crate::MatmulOffload).
    pub streams: bool,
    /// Unless it is 0, the device also holds the blocks between its ranges, with room for so many experts in each.
    pub cached_experts: usize,
}

/// A program's bytes are its scratch bytes plus those of each of its blocks.
pub struct Sizes {
    /// Weights and state. Each block has allocations of its own, so these add up exactly. With cached experts,
    /// every block that has experts is counted as if it lay between two ranges.
    pub blocks: Vec<u64>,
    /// By whether the device streams, then by whether it has the output layer.
    pub scratch: [[u64; 2]; 2],
}

/// The arena's bytes for any range of layers, and for one that ends with the output layer.
type ArenaBytes = [u64; 2];

impl<'a> Blueprint<'a> {
    pub fn new(model: &'a Model, capacity: Capacity, target: Target) -> Self {
        Blueprint { model, capacity, target, streams: false, cached_experts: 0 }
    }

    pub fn program(self, ranges: &[Range<usize>]) -> Result<Program> {
        let (model, last) = (self.model, self.model.block_count() - 1);
        let holds = |block: usize| ranges.iter().any(|range| range.contains(&block));
        let mut lowering = Lowering::new(self)?;
        let arena_bytes = self.measure()?.1[usize::from(holds(last))];
        let streaming = self.streams.then(|| self.streaming_bytes());
        let duties = Duties { has_output: holds(last), streaming, staging: self.staging_bytes() };
        let mut segments = Vec::new();
        let shared = lowering.table.open.clone();
        for blocks in ranges {
            let planes = [lowering.scratch.residual].into_iter().chain(lowering.scratch.layer_input);
            let count = |block| if model.is_shard() { usize::from(block == blocks.start) } else { model.planes(block) };
            let [inputs, results] = [blocks.start, blocks.end].map(|block| planes.clone().take(count(block)).collect());
            let (extras_width, layers) = (model.extras_width(), Vec::new());
            let mut segment = Segment { blocks: blocks.clone(), inputs, results, extras_width, layers, output: None };
            for block in blocks.clone() {
                self.check_source(block, holds)?;
                let ops = lowering.block(block, 0)?;
                match ops.last().and_then(Op::as_matmul).map(|matmul| matmul.output).filter(|_| block == last) {
                    Some(logits) => segment.output = Some(OutputOps { ops, logits, top_k: None }),
                    None => segment.layers.extend(ops),
                }
            }
            segments.push(segment);
        }
        let output = segments.last().and_then(|last| last.output.as_ref());
        let head = model.draft_head.as_ref().zip(output).map(|(head, output)| lowering.draft_head(head, &output.ops));
        let joined = (self.cached_experts > 0 && segments.len() > 1).then(|| self.joined(&mut lowering, &segments));
        segments.extend(head.transpose()?.into_iter().chain(joined.transpose()?));
        let Lowering { mut table, scratch, states, .. } = lowering;
        table.open = shared;
        let ending = self.end(&mut table, duties, arena_bytes)?;
        segments.iter_mut().flat_map(|segment| &mut segment.output).for_each(|output| output.top_k = ending.top_k);
        let (buffers, allocations) = table.finish();
        Ok(Program {
            capacity: self.capacity,
            hidden: model.hidden,
            vocabulary: model.logit_count(),
            is_shard: model.is_shard(),
            segments,
            states,
            scratch,
            transfer: ending.transfer,
            streaming: ending.streaming,
            buffers,
            allocations,
        })
    }

    /// One segment that runs all of these, and the blocks between them with an expert cache.
    fn joined(self, lowering: &mut Lowering, segments: &[Segment]) -> Result<Segment> {
        let mut whole = segments[0].clone();
        for next in &segments[1..] {
            for block in whole.blocks.end..next.blocks.start {
                whole.layers.extend(lowering.block(block, self.cached_experts)?);
            }
            whole.layers.extend_from_slice(&next.layers);
            (whole.blocks.end, whole.results, whole.output) =
                (next.blocks.end, next.results.clone(), next.output.clone());
        }
        Ok(whole)
    }

    pub fn sizes(self) -> Result<Sizes> {
        let ((blocks, arena_bytes), streaming_bytes) = (self.measure()?, self.streaming_bytes());
        let (mut shared, staging) = (Table::new(self.target), self.staging_bytes());
        self.scratch(&mut shared)?;
        let scratch = |streams: bool, has_output: bool| -> Result<u64> {
            let (mut table, streaming) = (shared.clone(), streams.then_some(streaming_bytes));
            self.end(&mut table, Duties { has_output, streaming, staging }, arena_bytes[usize::from(has_output)])?;
            Ok(table.open_bytes())
        };
        let scratch = [[scratch(false, false)?, scratch(false, true)?], [scratch(true, false)?, scratch(true, true)?]];
        Ok(Sizes { blocks, scratch })
    }

    /// The operations of each block, for costing. Their buffers mean nothing.
    pub fn block_ops(self) -> Result<Vec<Vec<Op>>> {
        let mut lowering = Lowering::new(self)?;
        (0..self.model.block_count()).map(|block| lowering.block(block, 0)).collect()
    }

    /// The bytes of each block. The arena is sized for the most demanding of them, whichever a device holds.
    fn measure(self) -> Result<(Vec<u64>, ArenaBytes)> {
        let (mut lowering, mut blocks, mut for_layers) = (Lowering::new(self)?, Vec::new(), 0);
        for block in 0..self.model.block_count() {
            for_layers = lowering.table.arena_bytes;
            let ops = lowering.block(block, self.cached_experts)?;
            if let Some(head) = self.model.draft_head.as_ref().filter(|_| block + 1 == self.model.block_count()) {
                lowering.draft_head(head, &ops)?;
            }
            blocks.push(lowering.table.open_bytes());
        }
        Ok((blocks, [for_layers, lowering.table.arena_bytes]))
    }

    fn check_source(self, block: usize, holds: impl Fn(usize) -> bool) -> Result<()> {
        let layers = match self.model.block(block) {
            Block::Mixer(_) => 1,
            Block::FeedForward(_) => 0,
            Block::Output(_) => usize::MAX,
        };
        let mut sources = self.model.all_layers().skip(block / 2).take(layers).filter_map(|layer| layer.mixer.shares());
        sources.find(|source| !holds(2 * source)).map_or(Ok(()), |source| {
            let layer = block / 2;
            Err(Error::Unsupported(format!(
                "layer {layer} cannot be parted from layer {source}, whose KV cache it reads"
            )))
        })
    }

    /// Adds the shared buffers that depend on what else the device does.
    fn end(self, table: &mut Table, duties: Duties, arena_bytes: u64) -> Result<Ending> {
        let transfer = self.transfer(table, duties);
        let top_k =
            self.top_k_bytes().filter(|_| duties.has_output).map(|bytes| table.add_scratch(bytes)).transpose()?;
        let streaming = duties.streaming.map(|[piece, floats, quantized]| -> Result<Streaming> {
            let pieces = [table.add_scratch(piece)?, table.add_scratch(piece)?];
            let [floats, quantized] = table.add_values_together([floats, quantized])?;
            Ok(Streaming { pieces, floats, quantized })
        });
        let streaming = streaming.transpose()?;
        table.add_arena(arena_bytes.max(table.arena_bytes))?;
        Ok(Ending { transfer, top_k, streaming })
    }
}

struct Ending {
    transfer: Option<Transfer>,
    top_k: Option<BufferId>,
    streaming: Option<Streaming>,
}
