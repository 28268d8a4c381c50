//! What training leaves, and its use.

use advisor::search::{CandidateId, Problem, Proposer};
use burn::prelude::Backend;
use neural::ddpg::{Policy, Saved};
use neural::{Cpu, Weights};
use serde::{Deserialize, Serialize};
use traffic::file::{Format, Unreadable};

use crate::benefit::Network;
use crate::episode::{Phase, SIZES, Task, World};
use crate::estimator::Estimator;

/// A change to `Model`, to the networks' layers or to their features needs a new version.
const FORMAT: Format = Format { mark: b"STISINDX", version: 1 };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub(crate) benefit: Weights,
    pub(crate) policy: Saved,
    pub accuracy: Accuracy,
}

/// Of the benefit network, against the planner, on samples that it was not trained on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Accuracy {
    pub samples: usize,
    /// The mean absolute error of the cost ratio, each capped at two.
    pub cost_error: f64,
    /// Of whether a set is hit.
    pub hit_f1: f64,
}

/// A model, ready to propose.
pub struct Guide {
    pub(crate) network: Network<Cpu>,
    pub(crate) policy: Policy,
}

impl Model {
    pub fn untrained(seed: u64) -> Self {
        let device = Default::default();
        Cpu::seed(&device, seed);
        Self {
            benefit: Weights::of(&Network::<Cpu>::new(&device)),
            policy: SIZES.untrained(),
            accuracy: Accuracy::default(),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Unreadable> {
        FORMAT.decode(bytes).and_then(|model: Self| model.guide().map(|_| model).ok_or(Unreadable::Damaged))
    }

    /// `None` if the weights do not fit the networks, or have diverged.
    pub fn guide(&self) -> Option<Guide> {
        Some(Guide {
            network: self.benefit.load(Network::new(&Default::default()))?,
            policy: Policy::new(SIZES, &self.policy)?,
        })
    }
}

impl Proposer for Guide {
    fn propose(&self, problem: &Problem) -> Vec<CandidateId> {
        let Some(estimator) = Estimator::new(&self.network, problem) else { return Vec::new() };
        let emphasis = vec![1.0; problem.request.statements.len()];
        let task = Task { phase: Phase::Latency, budget_bytes: problem.request.budget_bytes, emphasis };
        World::new(problem, &estimator).play(&task, |state| self.policy.act(state)).members
    }
}
