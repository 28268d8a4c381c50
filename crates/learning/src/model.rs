//! Defines a trained index model and its stored format.

use advisor::search::Recipe;
use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use envelope::{Format, Unreadable};
use neural::ddpg::{Policy, Saved};
use neural::{Cpu, Weights};
use prediction::LocalTimes;
use serde::{Deserialize, Serialize};

use crate::benefit::Network;
use crate::episode::SIZES;
use crate::history::PlanHistory;
use crate::latency::{self, LatencyHead, ValidationError};

/// A change to `Model`, to the networks' layers or to their features needs a new version.
const FORMAT: Format = Format { mark: b"STISINDX", version: 2 };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub(crate) benefit: Weights,
    pub(crate) latency: Weights,
    pub(crate) policy: Saved,
    pub history: PlanHistory,
    pub accuracy: Accuracy,
    pub validation: ValidationError,
    /// Holds the last advice that turned out to have a slower plan when it was built and timed.
    pub tried: Option<Recipe>,
    pub curves: Curves,
    /// Version 2 stores these after the rest, which is laid out as in version 1.
    #[serde(skip)]
    pub local_times: LocalTimes,
}

/// Each curve has a point for each of its rounds in the last training.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Curves {
    /// Each point is the benefit network's mean loss over a round.
    pub losses: Vec<f64>,
    /// Each point is the policy's mean reward on its test tasks.
    pub rewards: Vec<f64>,
}

/// Compares the benefit network with the planner, on samples that the network was not trained on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Accuracy {
    pub samples: usize,
    /// The error is the mean absolute error of the cost ratio.
    pub cost_error: f64,
    /// The F1 score is for predicting whether a plan uses any index of the set.
    pub hit_f1: f64,
}

/// Holds a model together with the networks that its weights were loaded into.
pub struct Loaded {
    pub model: Model,
    pub(crate) network: Network<Cpu>,
    /// The head is present only if it has proved better than the planner.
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
            local_times: LocalTimes::default(),
        }
    }

    /// Trains the latency head on the timings in the model's history, and tunes the time model.
    pub fn learn_latency<B: AutodiffBackend>(&mut self, random: &mut fastrand::Rng, device: &B::Device) {
        B::seed(device, random.u64(..));
        (self.latency, self.validation) = latency::train::<B>(&self.history, random, device);
        let was_tuned = self.local_times.is_tuned();
        self.local_times.tune::<B>(random, device);
        if was_tuned || self.local_times.is_tuned() {
            self.history.forget_paces();
        }
    }

    /// Returns whether this database's timings change the predicted times of plans that were not timed.
    pub fn corrects(&self) -> bool {
        self.validation.holds() || self.local_times.is_tuned()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.encode(&(self, &self.local_times))
    }

    /// Returns `None` if the weights do not fit the networks, or have diverged.
    pub fn load(self) -> Option<Loaded> {
        let device = Default::default();
        let network = self.benefit.load(Network::new(&device))?;
        let head = self.latency.load(LatencyHead::new(&device))?;
        Some(Loaded {
            network,
            head: self.validation.holds().then_some(head),
            policy: Policy::new(SIZES, &self.policy)?,
            model: self,
        })
    }
}

impl Loaded {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Unreadable> {
        let model = match FORMAT.decode::<(Model, LocalTimes)>(bytes) {
            Err(Unreadable::UnknownVersion(1)) => {
                let mut model: Model = Format { version: 1, ..FORMAT }.decode(bytes)?;
                model.history.convert_from_costs();
                model
            }
            other => other.map(|(model, local_times)| Model { local_times, ..model })?,
        };
        model.load().ok_or(Unreadable::Damaged)
    }
}
