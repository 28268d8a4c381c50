//! Implements a multilayer perceptron, whose linear layers have ReLU between them.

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

    /// Returns, for each row, the gradient of the network's single output by the input. Burn has no second derivative,
    /// so the gradient is written as forward operations, through which a penalty on it can be trained.
    pub fn slope(&self, input: Tensor<B, 2>) -> Tensor<B, 2> {
        let (last, hidden) = self.layers.split_last().expect("a layer");
        let active = hidden.iter().scan(input.clone(), |values, layer| {
            *values = relu(layer.forward(values.clone())).detach();
            Some(values.clone().sign())
        });
        let start = last.weight.val().transpose().repeat_dim(0, input.dims()[0]);
        let steps = hidden.iter().zip(active.collect::<Vec<_>>()).rev();
        steps.fold(start, |slope, (layer, active)| (slope * active).matmul(layer.weight.val().transpose()))
    }
}
