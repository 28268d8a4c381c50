//! The benefit network's last part predicts a plan's latency ratio from its ratios of cost and predicted time.
//!
//! A statement has only a handful of timings, too few to learn from alone. So the network attends to the timed plans
//! that are most like the given plan, and learns across all statements how to extrapolate from them.

use advisor::search::CLEAR_SLOWDOWN;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::backend::AutodiffBackend;
use fastrand::Rng;
use itertools::Itertools;
use neural::{Cpu, Mlp, Weights};
use serde::{Deserialize, Serialize};

use crate::benefit::{self, WORST_RATIO};
use crate::history::{Outline, PlanHistory, Timing};

/// The network attends to this many of the statement's most similar timed plans, counting the plan without new indexes
/// as one. A fixed number gives every case the same width, so that cases can be batched.
const NEIGHBOURS: usize = 8;
const FEATURES: usize = 12;
/// There are five ways to extrapolate from a neighbour, and these are their logits before training. The third is
/// safest, because it keeps the time that the planner missed.
const WAYS: [f32; 5] = [0.0, 0.0, 2.0, 0.0, 0.0];
const HIDDEN: usize = 24;

const STEPS: usize = 400;
const BATCH: usize = 128;
const RATE: f64 = 1e-2;
const DECAY: f32 = 1e-3;
/// The error is measured by cross-validation with this many folds, since timings are too few to set some aside for
/// good. Each fold costs one more fit.
const FOLDS: usize = 5;

/// The network is used once it has this many timings, and its error is under `CLEARLY_BETTER` times the planner's.
const LEAST_TIMINGS: usize = 8;
const CLEARLY_BETTER: f64 = 0.9;

#[derive(Module, Debug)]
pub struct LatencyHead<B: Backend> {
    logits: Mlp<B>,
}

/// Holds mean absolute errors of the latency ratio. Each timing was predicted by a network that had not seen it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ValidationError {
    pub timings: usize,
    pub error: f64,
    /// These errors come from predicting latency by the ratio of cost, and by the ratio of predicted time.
    pub planner_errors: [f64; 2],
}

/// Describes a plan relative to its statement's nearest timed plans.
#[derive(Clone, Default)]
struct Case {
    features: Vec<f32>,
    priors: Vec<f32>,
    /// Each way of extrapolating from each neighbour gives one logarithm of a latency ratio.
    guesses: Vec<f32>,
}

impl ValidationError {
    pub fn holds(self) -> bool {
        self.timings >= LEAST_TIMINGS && self.planner_errors.iter().all(|planner| self.error < CLEARLY_BETTER * planner)
    }
}

impl Case {
    fn new<'a>(plan: &Outline, timings: impl Iterator<Item = &'a Timing>) -> Self {
        let unaided = Timing { plan: Outline { uses: Vec::new(), ratios: [1.0; 2] }, latency: 1.0 };
        let [cost, predicted] = plan.ratios;
        let beside = |other: &Timing| {
            let (latency, [other_cost, other_predicted]) = (other.latency, other.plan.ratios);
            let shared = plan.uses.iter().filter(|it| other.plan.uses.contains(it)).count() as f32;
            let [own, theirs] = [plan, &other.plan].map(|it| it.uses.len() as f32);
            let overlap = shared / (own + theirs - shared).max(1.0);
            let (in_cost, in_predicted) = ((cost / other_cost).ln(), (predicted / other_predicted).ln());
            let logarithms = [
                in_cost,
                in_predicted,
                in_predicted.abs(),
                predicted.ln(),
                latency.ln(),
                (latency / other_predicted).ln(),
            ];
            let others = [overlap, shared / own.max(1.0), shared / theirs.max(1.0), (own - theirs) / 4.0];
            let numbers = logarithms.map(|it| it.asinh()).into_iter().chain(others);
            let features = numbers.chain([f32::from(theirs == 0.0), (cost / predicted).ln().asinh()]).collect();
            let likeness = 3.0 * overlap - 2.0 * (2.0 * in_predicted.abs()).ln_1p() - in_cost.abs().ln_1p();
            let shifted = (latency + predicted - other_predicted)
                .max(latency.min(predicted))
                .max(latency * predicted / other_predicted / 2.0);
            let guesses =
                [latency, latency * predicted / other_predicted, shifted, latency * cost / other_cost, predicted];
            (
                likeness,
                Self { features, priors: WAYS.map(|way| way + likeness).into(), guesses: guesses.map(f32::ln).into() },
            )
        };
        let nearest =
            timings.map(beside).chain([beside(&unaided)]).k_largest_by(NEIGHBOURS, |a, b| a.0.total_cmp(&b.0));
        let mut case = Self::joined(nearest.collect_vec().iter().map(|it| &it.1));
        case.features.resize(NEIGHBOURS * FEATURES, 0.0);
        case.priors.resize(NEIGHBOURS * WAYS.len(), -1e4);
        case.guesses.resize(NEIGHBOURS * WAYS.len(), 0.0);
        case
    }

    fn joined<'a>(cases: impl Iterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        for case in cases {
            all.features.extend(&case.features);
            all.priors.extend(&case.priors);
            all.guesses.extend(&case.guesses);
        }
        all
    }
}

impl<B: Backend> LatencyHead<B> {
    pub fn new(device: &B::Device) -> Self {
        Self { logits: Mlp::new(&[FEATURES, HIDDEN, WAYS.len()], device) }
    }

    /// Returns a column with the logarithm of each case's latency ratio.
    fn forward<'a>(&self, cases: impl Iterator<Item = &'a Case>, device: &B::Device) -> Tensor<B, 2> {
        let Case { features, priors, guesses } = Case::joined(cases);
        let (rows, width) = (features.len() / FEATURES, NEIGHBOURS * WAYS.len());
        let shape = [rows / NEIGHBOURS, width];
        let logits = self.logits.forward(neural::tensor(features, [rows, FEATURES], device)).reshape(shape);
        (softmax(logits + neural::tensor(priors, shape, device), 1) * neural::tensor(guesses, shape, device)).sum_dim(1)
    }
}

/// Returns the latency ratio of each of a statement's plans, where it is known better than by the ratio of predicted
/// time. `head` is `None` until it has proved itself. Until then only a timed slowdown counts, or any untimed plan
/// would beat a timed one.
pub fn predict(head: Option<&LatencyHead<Cpu>>, timings: &[Timing], plans: &[Outline]) -> Vec<Option<f32>> {
    let timed = plans.iter().map(|plan| timings.iter().find(|it| it.plan.uses == plan.uses).map(|it| it.latency));
    if let Some(head) = head
        && !timings.is_empty()
        && !plans.is_empty()
    {
        let cases = plans.iter().map(|plan| Case::new(plan, timings.iter())).collect_vec();
        let predicted = neural::read(head.forward(cases.iter(), &Default::default()).exp());
        timed.zip(predicted).map(|(timed, predicted)| timed.or(Some(predicted))).collect()
    } else {
        timed.map(|it| it.filter(|&latency| f64::from(latency) > CLEAR_SLOWDOWN)).collect()
    }
}

/// Trains from new weights, since the last ones have seen the timings that are to be held out.
pub fn train<B: AutodiffBackend>(
    history: &PlanHistory,
    random: &mut Rng,
    device: &B::Device,
) -> (Weights, ValidationError) {
    let statements = history.records().filter(|it| !it.timings.is_empty());
    let with_folds = statements
        .map(|it| it.timings.iter().map(|timing| (timing, random.usize(..FOLDS))).collect_vec())
        .collect_vec();
    // No timing is its own neighbour, and a timing in the held-out fold is the neighbour of no other.
    let cases = |held_out: usize, is_for_test: bool| {
        let wanted = with_folds.iter().flat_map(|all| all.iter().map(move |one| (one, all)));
        let cases = wanted.filter(|(one, _)| (one.1 == held_out) == is_for_test).map(|(&(timing, _), all)| {
            let others = all.iter().filter(|other| other.1 != held_out && other.0 != timing);
            (Case::new(&timing.plan, others.map(|other| other.0)), timing)
        });
        cases.collect_vec()
    };
    let (mut timings, mut errors) = (0, [0.0; 3]);
    for fold in 0..FOLDS {
        let tests = cases(fold, true);
        if !tests.is_empty() {
            let head = fit(LatencyHead::<B>::new(device), &cases(fold, false), random, device);
            let predicted = neural::read(head.forward(tests.iter().map(|it| &it.0), device).exp());
            for ((_, Timing { plan, latency }), predicted) in tests.iter().zip(predicted) {
                let error =
                    |ratio: f32| (f64::from(ratio).min(WORST_RATIO) - f64::from(*latency).min(WORST_RATIO)).abs();
                let own = [predicted, plan.ratios[0], plan.ratios[1]].map(error);
                timings += 1;
                errors = std::array::from_fn(|at| errors[at] + own[at]);
            }
        }
    }
    let [error, planner_errors @ ..] = errors.map(|sum| sum / timings.max(1) as f64);
    let head = fit(LatencyHead::<B>::new(device), &cases(FOLDS, false), random, device);
    (Weights::of(&head), ValidationError { timings, error, planner_errors })
}

fn fit<B: AutodiffBackend>(
    mut head: LatencyHead<B>,
    cases: &[(Case, &Timing)],
    random: &mut Rng,
    device: &B::Device,
) -> LatencyHead<B> {
    let mut optimizer = AdamConfig::new().with_weight_decay(Some(WeightDecayConfig::new(DECAY))).init();
    // A few timings should move the network only a little from where it starts.
    let steps = STEPS.min(2 * cases.len());
    for step in 0..steps {
        let batch = (0..BATCH).filter_map(|_| random.choice(cases)).collect_vec();
        let timed = neural::tensor(batch.iter().map(|it| it.1.latency.ln()).collect(), [BATCH, 1], device);
        let loss = benefit::error_in_ratios(head.forward(batch.iter().map(|it| &it.0), device), timed);
        let gradients = GradientsParams::from_grads(loss.backward(), &head);
        head = optimizer.step(RATE * (1.0 - step as f64 / steps as f64), head, gradients);
    }
    head
}
