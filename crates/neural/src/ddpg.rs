//! Implements deep deterministic policy gradient, with an actor, a critic, a target network for each, and replay.
//!
//! Nothing is read back from the device while the agent learns. Episodes are played on the CPU with a copy of the
//! actor, and arrive in batches.

use burn::module::AutodiffModule;
use burn::optim::adaptor::OptimizerAdaptor;
use burn::optim::{Adam, AdamConfig, GradientsParams, Optimizer};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use serde::{Deserialize, Serialize};

use crate::weights::{parameters, with_parameters};
use crate::{Cpu, Mlp, Weights};

/// At each step a target network moves this share of the way to the trained network.
const SOFT_UPDATE: f64 = 0.01;
const ACTOR_RATE: f64 = 3e-4;
const CRITIC_RATE: f64 = 1e-3;
/// This penalty applies to the actor's output before its tanh, which would otherwise saturate and stop learning.
const SATURATION_PENALTY: f64 = 1e-3;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub state: usize,
    /// Each part of an action is between -1 and 1.
    pub action: usize,
    pub hidden: usize,
}

#[derive(Clone, Debug)]
pub struct Transition {
    pub state: Vec<f32>,
    pub action: Vec<f32>,
    pub reward: f32,
    /// The last transition of an episode has no next state.
    pub next: Option<Vec<f32>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    actor: Weights,
    critic: Weights,
}

/// Runs the actor alone, on the CPU.
pub struct Policy(Mlp<Cpu>);

pub struct Agent<B: AutodiffBackend> {
    sizes: Sizes,
    discount: f64,
    actor: Learner<B>,
    critic: Learner<B>,
    replay: Replay<B::InnerBackend>,
}

struct Learner<B: AutodiffBackend> {
    network: Mlp<B>,
    target: Mlp<B::InnerBackend>,
    optimizer: OptimizerAdaptor<Adam, Mlp<B>, B>,
}

/// Keeps the newest transitions. Each row holds a state, an action, the next state, the reward, and whether the episode
/// goes on.
struct Replay<B: Backend> {
    rows: Option<Tensor<B, 2>>,
    capacity: usize,
    device: B::Device,
}

impl Sizes {
    fn actor<B: Backend>(self, device: &B::Device) -> Mlp<B> {
        Mlp::new(&[self.state, self.hidden, self.hidden, self.action], device)
    }

    fn critic<B: Backend>(self, device: &B::Device) -> Mlp<B> {
        Mlp::new(&[self.state + self.action, self.hidden, self.hidden, 1], device)
    }

    /// Returns initial weights, which depend on the Burn backend's seed.
    pub fn untrained(self) -> Saved {
        let device = Default::default();
        Saved { actor: Weights::of(&self.actor::<Cpu>(&device)), critic: Weights::of(&self.critic::<Cpu>(&device)) }
    }
}

impl Policy {
    /// Returns `None` if the weights do not fit these sizes.
    pub fn new(sizes: Sizes, saved: &Saved) -> Option<Self> {
        saved.actor.load(sizes.actor(&Default::default())).map(Self)
    }

    pub fn act(&self, state: &[f32]) -> Vec<f32> {
        crate::read(self.0.forward(crate::tensor(state.to_vec(), [1, state.len()], &Default::default())).tanh())
    }
}

impl<B: AutodiffBackend> Learner<B> {
    fn new(network: Mlp<B>) -> Self {
        Self { target: network.valid(), network, optimizer: AdamConfig::new().init() }
    }

    fn descend(&mut self, loss: Tensor<B, 1>, rate: f64) {
        let gradients = GradientsParams::from_grads(loss.backward(), &self.network);
        self.network = self.optimizer.step(rate, self.network.clone(), gradients);
        let pairs = parameters(&self.target).into_iter().zip(parameters(&self.network.valid()));
        let blended = pairs.map(|(target, own)| target * (1.0 - SOFT_UPDATE) + own * SOFT_UPDATE);
        self.target = with_parameters(self.target.clone(), blended);
    }
}

impl<B: AutodiffBackend> Agent<B> {
    /// Returns `None` if the weights do not fit these sizes.
    pub fn new(sizes: Sizes, saved: &Saved, discount: f64, capacity: usize, device: &B::Device) -> Option<Self> {
        Some(Self {
            sizes,
            discount,
            actor: Learner::new(saved.actor.load(sizes.actor(device))?),
            critic: Learner::new(saved.critic.load(sizes.critic(device))?),
            replay: Replay { rows: None, capacity, device: device.clone() },
        })
    }

    pub fn save(&self) -> Saved {
        Saved { actor: Weights::of(&self.actor.network), critic: Weights::of(&self.critic.network) }
    }

    pub fn remember(&mut self, transitions: &[Transition]) {
        let row = |it: &Transition| {
            let ending = [it.reward, f32::from(it.next.is_some())];
            [&it.state[..], &it.action, it.next.as_ref().unwrap_or(&it.state), &ending].concat()
        };
        if !transitions.is_empty() {
            let shape = [transitions.len(), 2 * self.sizes.state + self.sizes.action + 2];
            let new = crate::tensor(transitions.iter().flat_map(row).collect(), shape, &self.replay.device);
            let all = Tensor::cat([new].into_iter().chain(self.replay.rows.take()).collect(), 0);
            self.replay.rows = Some(all.clone().narrow(0, 0, all.dims()[0].min(self.replay.capacity)));
        }
    }

    /// Trains each network for one step. Returns the critic's loss, still on the device, or `None` if there is nothing
    /// to replay.
    pub fn learn(&mut self, batch: usize, random: &mut fastrand::Rng) -> Option<Tensor<B::InnerBackend, 1>> {
        let Sizes { state, action, .. } = self.sizes;
        let all = self.replay.rows.clone()?;
        let count = all.dims()[0];
        let rows = all.select(0, crate::rows((0..batch).map(|_| random.usize(..count)), &self.replay.device));
        let part = |start, width| rows.clone().narrow(1, start, width);
        let (next, reward, goes_on) =
            (part(state + action, state), part(2 * state + action, 1), part(2 * state + action + 1, 1));

        let next_action = self.actor.target.forward(next.clone()).tanh();
        let q_value =
            reward + goes_on * self.critic.target.forward(Tensor::cat(vec![next, next_action], 1)) * self.discount;
        let estimate = self.critic.network.forward(Tensor::from_inner(part(0, state + action)));
        let loss = (estimate - Tensor::from_inner(q_value)).square().mean();
        self.critic.descend(loss.clone(), CRITIC_RATE);

        let states = Tensor::from_inner(part(0, state));
        let raw_action = self.actor.network.forward(states.clone());
        let q_value =
            self.critic.network.clone().no_grad().forward(Tensor::cat(vec![states, raw_action.clone().tanh()], 1));
        self.actor.descend(raw_action.square().mean() * SATURATION_PENALTY - q_value.mean(), ACTOR_RATE);
        Some(loss.inner())
    }
}
