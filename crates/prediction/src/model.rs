//! Prices the work of a plan's nodes.
//!
//! A node's time is the sum of its amounts of work, each at a learned rate. A small network scales that sum for the
//! node's setting, and says how far off it may be. Since the sum carries the orders of magnitude, the model holds for
//! plans far larger than any that it was trained on.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::activation::sigmoid;
use envelope::Format;
use itertools::Itertools;
use neural::{Cpu, Mlp, Weights};

use crate::End;
use crate::plan::PlanTree;
use crate::work::{self, AMOUNTS, FEATURES, NodeWork};

/// A change to the amounts, the features or the layers needs a new version.
const FORMAT: Format = Format { mark: b"STISTIME", version: 1 };
const HIDDEN: usize = 24;
/// The network scales a node's time by at most e to this power, either way.
const MOST_SCALING: f64 = 1.0;
const LEAST_ERROR: f64 = 0.05;

#[derive(Module, Debug)]
pub struct TimeModel<B: Backend = Cpu> {
    pub(crate) log_rates: Param<Tensor<B, 2>>,
    network: Mlp<B>,
}

/// Each tensor is a column, with a row for each node.
pub(crate) struct NodeTimes<B: Backend> {
    pub milliseconds: Tensor<B, 2>,
    /// The error is the mean absolute one of the time's logarithm.
    pub errors: Tensor<B, 2>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forecast {
    /// The plan takes this many milliseconds with the likely row counts.
    pub likely: f64,
    /// This mean over the range of the row counts and the model's own error is what the search minimises. A plan that
    /// is ruinous at one end of the range has a high one.
    pub expected: f64,
}

impl<B: Backend> TimeModel<B> {
    pub fn untrained(device: &B::Device) -> Self {
        Self {
            log_rates: Param::from_tensor(Tensor::zeros([AMOUNTS, 1], device)),
            network: Mlp::new(&[FEATURES, HIDDEN, HIDDEN, 2], device),
        }
    }

    /// Returns `None` unless the weights fit.
    pub(crate) fn with(weights: &Weights, device: &B::Device) -> Option<Self> {
        weights.load(Self::untrained(device))
    }

    /// With `is_linear`, the network is left out.
    pub(crate) fn forward(&self, nodes: &[&NodeWork], is_linear: bool) -> NodeTimes<B> {
        let device = self.log_rates.device();
        let amounts = neural::tensor(nodes.iter().flat_map(|it| it.amounts).collect(), [nodes.len(), AMOUNTS], &device);
        let sums = amounts.matmul(self.log_rates.val().exp());
        if is_linear {
            return NodeTimes { errors: sums.zeros_like().detach() + LEAST_ERROR, milliseconds: sums };
        }
        let features = nodes.iter().flat_map(|it| it.features).collect();
        let output = self.network.forward(neural::tensor(features, [nodes.len(), FEATURES], &device));
        let scale = (output.clone().narrow(1, 0, 1).tanh() * MOST_SCALING).exp();
        NodeTimes { milliseconds: sums * scale, errors: sigmoid(output.narrow(1, 1, 1)) + LEAST_ERROR }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.encode(&Weights::of(self))
    }
}

impl TimeModel {
    /// Returns the model that `make weights` trained on generated databases.
    pub fn shipped() -> Self {
        let weights = FORMAT.decode(include_bytes!("shipped.weights")).ok();
        // After a change of the layers, the library that times plans must work without weights.
        weights
            .and_then(|it| Self::with(&it, &Default::default()))
            .unwrap_or_else(|| Self::untrained(&Default::default()))
    }

    pub fn forecast(&self, tree: &PlanTree) -> Forecast {
        self.forecast_by(tree, false)
    }

    pub(crate) fn forecast_by(&self, tree: &PlanTree, is_linear: bool) -> Forecast {
        let nodes = End::WEIGHTED.map(|(end, _)| work::of(tree, end));
        let NodeTimes { milliseconds, errors } = self.forward(&nodes.iter().flatten().collect_vec(), is_linear);
        let both = neural::read(milliseconds).into_iter().map(f64::from).zip(neural::read(errors)).collect_vec();
        let mut forecast = Forecast { likely: 0.0, expected: 0.0 };
        for ((end, weight), nodes) in End::WEIGHTED.into_iter().zip(both.chunks(nodes[0].len())) {
            // The mean of a time whose logarithm has a normal error lies this far above its median.
            let mean =
                |&(time, error): &(f64, f32)| time * (f64::from(error).powi(2) * std::f64::consts::FRAC_PI_4).exp();
            forecast.expected += weight * nodes.iter().map(mean).sum::<f64>();
            if end == End::Likely {
                forecast.likely = nodes.iter().map(|node| node.0).sum();
            }
        }
        forecast
    }
}
