//! Finds which lane holds which element of a cooperative matrix, since Vulkan leaves that to the driver.

use vkinfer_model::Fault;

use super::VulkanStage;
use crate::kernels::{Dispatch, Features, FragmentOrder};

const SIDE: usize = 16;
const CELLS: usize = SIDE * SIDE;

/// The major lines and then the minor lines. They are small whole numbers, so the product is exact, and they have no
/// pattern that a wrong order could preserve.
fn terms() -> Vec<f32> {
    (0..2 * CELLS).map(|index| (index * index * index % 1009 % 31) as f32 - 15.0).collect()
}

fn product(terms: &[f32]) -> Vec<f32> {
    let (majors, minors) = terms.split_at(CELLS);
    let pairs = majors.chunks(SIDE).flat_map(|major| minors.chunks(SIDE).map(move |minor| (major, minor)));
    pairs.map(|(major, minor)| major.iter().zip(minor).map(|(a, b)| a * b).sum()).collect()
}

impl VulkanStage {
    /// The first known order in which the device multiplies two matrices rightly. It uses only scratch memory.
    pub fn probe_fragments(&mut self) -> Result<Option<FragmentOrder>, Fault> {
        let (features, terms) = (self.tuning.features, terms());
        for order in features.possible_orders() {
            match self.multiply_as(Features { fragments: Some(order), ..features }, &terms) {
                Ok(found) if found == product(&terms) => return Ok(Some(order)),
                Ok(_) | Err(Fault::Compile(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(None)
    }

    fn multiply_as(&mut self, features: Features, terms: &[f32]) -> Result<Vec<f32>, Fault> {
        let matrices = [terms, &[f32::NAN; CELLS]].concat();
        let host = self.take_transfer_buffer()?.part(0, size_of_val(&matrices[..]) as u64);
        self.queue.write(host, &matrices)?;
        let (dispatch, mut recorder) = (Dispatch::probe(&self.program, &features), self.queue.recorder(0)?);
        let card = dispatch.bindings()[0].part(0, host.bytes);
        recorder.copy(&[(host, card)]);
        recorder.dispatch(&mut self.pipelines, &dispatch)?;
        recorder.copy(&[(card, host)]);
        self.queue.run(recorder.finish()?)?;
        Ok(self.queue.mapped(host)?[terms.len()..].to_vec())
    }
}
