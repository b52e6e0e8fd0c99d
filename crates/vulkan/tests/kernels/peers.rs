//! The peer-to-peer all-reduce, among ranks that each open the same card.

use std::sync::Arc;

use vkinfer_cpu::conformance::CAPACITY;
use vkinfer_gguf::Format;
use vkinfer_model::program::Blueprint;
use vkinfer_model::synthetic::Shape;
use vkinfer_model::tensor_parallel::Division;
use vkinfer_model::{Batch, Heads, Logits, Need, Stage, Wanted};
use vkinfer_vulkan::{Card, VulkanStage};

use crate::setup::{open, usual};

/// Returns the ranks' logits, the last residual, and whether the host had to add anything.
fn run(ranks: &mut [VulkanStage], batch: &Arc<Batch>, input: &[f32], scale: f32) -> (Vec<Vec<Logits>>, Vec<f32>, bool) {
    let tickets = Vec::from_iter(ranks.iter_mut().map(|rank| rank.submit(0, batch, input).unwrap()));
    let (mut residual, mut host_adds) = (input.to_vec(), false);
    while let Some(mut pauses) = ranks.iter_mut().map(|rank| rank.pause().unwrap()).collect::<Option<Vec<_>>>() {
        if pauses[0].need != Need::Peers {
            host_adds = true;
            for (index, value) in residual.iter_mut().enumerate() {
                let shares = pauses.iter().filter(|pause| pause.need == Need::AllReduce { has_share: true });
                *value += scale * shares.map(|pause| pause.values[index]).sum::<f32>();
            }
            pauses.iter_mut().for_each(|pause| pause.values[..residual.len()].copy_from_slice(&residual));
        }
        ranks.iter_mut().for_each(|rank| rank.resume().unwrap());
    }
    let outputs = Vec::from_iter(ranks.iter_mut().zip(tickets).map(|(rank, ticket)| rank.wait(ticket).unwrap()));
    if !host_adds {
        assert!(outputs.iter().all(|output| output.activations == outputs[0].activations));
        residual = outputs[0].activations.to_vec();
    }
    (outputs.into_iter().map(|output| output.logits).collect(), residual, host_adds)
}

/// Two KV heads leave one of three ranks without a share of attention. Three ranks have ten rows each of an inbox.
pub fn peers_get_the_bits_that_the_host_would(card: &Card) {
    let card = &card.clone().sharing_memory();
    let heads = Heads { query: 4, kv: 2, size: 32 };
    let shape = Shape { layers: 2, heads, rope_dimensions: 32, ..Shape::awkward(Format::F16) };
    let (file, mut whole) = shape.build(1).unwrap();
    whole.residual_scale = 0.3;
    let group = || {
        Vec::from_iter((0..3).map(|rank| {
            let model = Division::new(&whole, &[1; 3]).shard(&whole, rank);
            let program = Blueprint::new(&model, CAPACITY, card.target()).program(std::slice::from_ref(&(0..5)));
            open(card, &file, &program.unwrap(), usual(card))
        }))
    };
    let (mut peers, mut strangers, mut position) = (group(), group(), 0);
    VulkanStage::connect(&mut Vec::from_iter(&mut peers)).unwrap();
    for rows in [1, 10, 11, 1] {
        let mut batch = Batch::default();
        batch.push(&Vec::from_iter(0..rows as u32), position, &[0]);
        batch.request(1, Wanted::AllLogits);
        let (input, batch, submits) = (whole.embed(&file, &mut batch), Arc::new(batch), peers[0].counters().submits);
        let [found, expected] = [&mut peers, &mut strangers].map(|ranks| run(ranks, &batch, &input, 0.3));
        assert!(found.0 == expected.0 && found.1 == expected.1, "{rows} rows");
        assert_eq!((found.2, expected.2), (rows > 10, true));
        assert!(!card.has_timeline_semaphores() || peers[0].counters().submits == submits + 1);
        position += rows;
    }

    // A rank that outlives the others still has their memory to write to.
    let mut batch = Batch::default();
    batch.push(&[0], position, &[0]);
    let (input, mut last) = (whole.embed(&file, &mut batch), peers.remove(0));
    let _unanswered = last.submit(0, &Arc::new(batch), &input).unwrap();
    drop(peers);
    assert_eq!(last.pause().unwrap().map(|pause| pause.need), Some(Need::Peers));
}
