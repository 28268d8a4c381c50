//! What training leaves.

use advisor::search::Recipe;
use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use envelope::{Format, Unreadable};
use neural::ddpg::{Policy, Saved};
use neural::{Cpu, Weights};
use serde::{Deserialize, Serialize};

use crate::benefit::Network;
use crate::episode::SIZES;
use crate::history::PlanHistory;
use crate::latency::{self, LatencyHead, ValidationError};

/// A change to `Model`, to the networks' layers or to their features needs a new version.
const FORMAT: Format = Format { mark: b"STISINDX", version: 1 };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub(crate) benefit: Weights,
    pub(crate) latency: Weights,
    pub(crate) policy: Saved,
    pub history: PlanHistory,
    pub accuracy: Accuracy,
    pub validation: ValidationError,
    /// The last advice that was built and timed, and had a slower plan.
    pub tried: Option<Recipe>,
    pub curves: Curves,
}

/// For each round of the last training.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Curves {
    /// The benefit network's mean.
    pub losses: Vec<f64>,
    /// The policy's mean, on its test tasks.
    pub rewards: Vec<f64>,
}

/// Of the benefit network, against the planner, on samples that it was not trained on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Accuracy {
    pub samples: usize,
    /// The mean absolute error of the cost ratio.
    pub cost_error: f64,
    /// Of whether a set is hit.
    pub hit_f1: f64,
}

/// A model whose weights are in its networks.
pub struct Loaded {
    pub model: Model,
    pub(crate) network: Network<Cpu>,
    /// If it has proved better than the planner.
    pub(crate) head: Option<LatencyHead<Cpu>>,
    pub(crate) policy: Policy,
}

impl Model {
    pub fn untrained(seed: u64) -> Self {
        let device = Default::default();
        Cpu::seed(&device, seed);
        Self {
            benefit: Weights::of(&Network::<Cpu>::new(&device)),
            latency: Weights::of(&LatencyHead::<Cpu>::new(&device)),
            policy: SIZES.untrained(),
            history: PlanHistory::default(),
            accuracy: Accuracy::default(),
            validation: ValidationError::default(),
            tried: None,
            curves: Curves::default(),
        }
    }

    /// From the timings in its history.
    pub fn learn_latency<B: AutodiffBackend>(&mut self, random: &mut fastrand::Rng, device: &B::Device) {
        B::seed(device, random.u64(..));
        (self.latency, self.validation) = latency::train::<B>(&self.history, random, device);
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    /// `None` if the weights do not fit the networks, or have diverged.
    pub fn load(self) -> Option<Loaded> {
        let device = Default::default();
        Some(Loaded {
            network: self.benefit.load(Network::new(&device))?,
            head: Some(self.latency.load(LatencyHead::new(&device))?).filter(|_| self.validation.holds()),
            policy: Policy::new(SIZES, &self.policy)?,
            model: self,
        })
    }
}

impl Loaded {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Unreadable> {
        FORMAT.decode::<Model>(bytes)?.load().ok_or(Unreadable::Damaged)
    }
}
