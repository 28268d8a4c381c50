//! Implements a conditional Wasserstein GAN with a gradient penalty.

use burn::module::AutodiffModule;
use burn::optim::adaptor::OptimizerAdaptor;
use burn::optim::{GradientsParams, Optimizer, RmsProp, RmsPropConfig};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use fastrand::Rng;
use neural::{Mlp, Weights};

pub const BATCH: usize = 128;
const NOISE: usize = 24;
/// The paper's layers are four times as wide. On a few columns these do as well, in a sixteenth of the time.
const GENERATOR: [usize; 3] = [128, 64, 64];
const CRITIC: [usize; 3] = [128, 64, 32];
const RMS_DECAY: f32 = 0.95;
const PENALTY: f64 = 0.3;

pub struct Gan<B: AutodiffBackend> {
    generator: GanTrainer<B>,
    critic: GanTrainer<B>,
    width: usize,
    bits: usize,
    device: B::Device,
}

struct GanTrainer<B: AutodiffBackend> {
    network: Mlp<B>,
    optimizer: OptimizerAdaptor<RmsProp, Mlp<B>, B>,
}

impl<B: AutodiffBackend> GanTrainer<B> {
    fn new(widths: [&[usize]; 3], weights: Option<&Weights>, device: &B::Device) -> Option<Self> {
        let network = Mlp::new(&widths.concat(), device);
        let network = weights.map_or(Some(network.clone()), |weights| weights.load(network))?;
        Some(Self { network, optimizer: RmsPropConfig::new().with_alpha(RMS_DECAY).with_momentum(0.0).init() })
    }

    fn descend(&mut self, loss: Tensor<B, 1>, rate: f64) {
        let gradients = GradientsParams::from_grads(loss.backward(), &self.network);
        self.network = self.optimizer.step(rate, self.network.clone(), gradients);
    }
}

impl<B: AutodiffBackend> Gan<B> {
    /// Makes a GAN for rows of `width` numbers, conditioned on one of `labels` labels. Returns `None` if the weights do
    /// not fit.
    pub fn new(width: usize, labels: usize, weights: Option<&[Weights; 2]>, device: &B::Device) -> Option<Self> {
        let bits = labels.next_power_of_two().ilog2().max(1) as usize;
        Some(Self {
            generator: GanTrainer::new([&[NOISE + bits], &GENERATOR, &[width]], weights.map(|it| &it[0]), device)?,
            critic: GanTrainer::new([&[width + bits], &CRITIC, &[1]], weights.map(|it| &it[1]), device)?,
            width,
            bits,
            device: device.clone(),
        })
    }

    pub fn weights(&self) -> [Weights; 2] {
        [&self.generator, &self.critic].map(|it| Weights::of(&it.network))
    }

    /// `real` has a row for each label.
    pub fn train_critic(&mut self, real: Vec<f32>, labels: &[usize], rate: f64, random: &mut Rng) {
        let (count, bits) = (labels.len(), self.binary(labels));
        let real = neural::tensor(real, [count, self.width], &self.device);
        let fake = self.generator.network.valid().forward(self.seeds(labels, random));
        let share = neural::tensor((0..count).map(|_| random.f32()).collect(), [count, 1], &self.device);
        let between = fake.clone() + (real.clone() - fake.clone()) * share;
        let [real, fake, between] =
            [real, fake, between].map(|rows| Tensor::from_inner(Tensor::cat(vec![rows, bits.clone()], 1)));

        let critic = &self.critic.network;
        let steepness = (critic.slope(between).narrow(1, 0, self.width).square().sum_dim(1) + 1e-8).sqrt();
        let loss =
            critic.forward(fake).mean() - critic.forward(real).mean() + (steepness - 1.0).square().mean() * PENALTY;
        self.critic.descend(loss, rate);
    }

    pub fn train_generator(&mut self, labels: &[usize], rate: f64, random: &mut Rng) {
        let fake = self.generator.network.forward(Tensor::from_inner(self.seeds(labels, random)));
        let labelled = Tensor::cat(vec![fake, Tensor::from_inner(self.binary(labels))], 1);
        self.generator.descend(-self.critic.network.clone().no_grad().forward(labelled).mean(), rate);
    }

    /// Generates one row for each label.
    pub fn generate(&self, labels: &[usize], random: &mut Rng) -> Vec<f32> {
        neural::read(self.generator.network.valid().forward(self.seeds(labels, random)))
    }

    fn seeds(&self, labels: &[usize], random: &mut Rng) -> Tensor<B::InnerBackend, 2> {
        let noise = (0..labels.len() * NOISE).map(|_| 2.0 * random.f32() - 1.0).collect();
        Tensor::cat(vec![neural::tensor(noise, [labels.len(), NOISE], &self.device), self.binary(labels)], 1)
    }

    fn binary(&self, labels: &[usize]) -> Tensor<B::InnerBackend, 2> {
        let digits =
            labels.iter().flat_map(|label| (0..self.bits).map(move |bit| (label >> bit & 1) as f32 * 2.0 - 1.0));
        neural::tensor(digits.collect(), [labels.len(), self.bits], &self.device)
    }
}
