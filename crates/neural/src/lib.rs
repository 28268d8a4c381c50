//! Holds what stis's learned parts share. The same model code runs on every Burn backend.

pub mod ddpg;
pub mod device;
pub mod job;
mod mlp;
mod weights;

use burn::prelude::*;
pub use mlp::Mlp;
pub use weights::Weights;

/// This Burn backend starts no thread, so a PostgreSQL backend can use it.
pub type Cpu = burn::backend::Flex;

pub fn tensor<B: Backend, const D: usize>(values: Vec<f32>, shape: [usize; D], device: &B::Device) -> Tensor<B, D> {
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// Makes a tensor of row numbers for `Tensor::select`.
pub fn rows<B: Backend>(numbers: impl IntoIterator<Item = usize>, device: &B::Device) -> Tensor<B, 1, Int> {
    let numbers: Vec<i32> = numbers.into_iter().map(|number| number as i32).collect();
    let count = numbers.len();
    Tensor::from_data(TensorData::new(numbers, [count]), device)
}

/// On a GPU, reading a tensor waits for all earlier work.
pub fn read<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Vec<f32> {
    tensor.into_data().into_vec().expect("every tensor holds f32")
}
