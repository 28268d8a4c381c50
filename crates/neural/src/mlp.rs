//! Linear layers with ReLU between them.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;

#[derive(Module, Debug)]
pub struct Mlp<B: Backend> {
    layers: Vec<Linear<B>>,
}

impl<B: Backend> Mlp<B> {
    /// `widths` run from the input to the output.
    pub fn new(widths: &[usize], device: &B::Device) -> Self {
        Self { layers: widths.windows(2).map(|pair| LinearConfig::new(pair[0], pair[1]).init(device)).collect() }
    }

    pub fn forward(&self, input: Tensor<B, 2>) -> Tensor<B, 2> {
        let apply =
            |values, (depth, layer): (usize, &Linear<B>)| layer.forward(if depth > 0 { relu(values) } else { values });
        self.layers.iter().enumerate().fold(input, apply)
    }
}
