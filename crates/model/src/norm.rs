use vkinfer_gguf::{Gguf, Tensor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NormKind {
    /// RMSNorm: divides by the root mean square.
    #[default]
    Rms,
    /// LayerNorm: subtracts the mean first.
    Layer,
}

/// Any norm can come before a block. Those after a block, and those of single heads, must be plain RMSNorms.
#[derive(Clone, Debug)]
pub struct Norm {
    pub kind: NormKind,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f32,
}

/// A [`Norm`] with its weights read, for the little that the host normalises outside any stage.
#[derive(Clone, Debug)]
pub struct LoadedNorm {
    kind: NormKind,
    weights: Vec<f32>,
    biases: Vec<f32>,
    epsilon: f32,
}

impl Norm {
    pub fn rms(weight: Tensor, epsilon: f32) -> Norm {
        Norm { kind: NormKind::Rms, weight, bias: None, epsilon }
    }

    pub fn is_plain_rms(&self) -> bool {
        self.kind == NormKind::Rms && self.bias.is_none()
    }

    pub fn load(&self, file: &Gguf) -> LoadedNorm {
        let biases = self.bias.as_ref().map_or_else(Vec::new, |bias| file.decode(bias));
        LoadedNorm { kind: self.kind, weights: file.decode(&self.weight), biases, epsilon: self.epsilon }
    }
}

impl LoadedNorm {
    pub fn apply(&self, row: &mut [f32]) {
        let len = row.len() as f64;
        let sum = || row.iter().map(|&value| f64::from(value)).sum::<f64>();
        let mean = if self.kind == NormKind::Layer { sum() / len } else { 0.0 };
        let variance = row.iter().map(|&value| (f64::from(value) - mean).powi(2)).sum::<f64>() / len;
        let scale = (variance + f64::from(self.epsilon)).sqrt().recip();
        for (value, weight) in row.iter_mut().zip(&self.weights) {
            *value = ((f64::from(*value) - mean) * scale) as f32 * weight;
        }
        row.iter_mut().zip(&self.biases).for_each(|(value, bias)| *value += bias);
    }
}
