//! Fits the time model to timed plans. Only a whole plan's time is known, so the nodes learn through their sum.

use burn::module::Param;
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::backend::AutodiffBackend;
use fastrand::Rng;
use itertools::Itertools;
use neural::Weights;
use serde::{Deserialize, Serialize};

use crate::model::NodeTimes;
use crate::plan::PlanTree;
use crate::work::{self, AMOUNTS, NodeWork};
use crate::{End, Forecast, TimeModel};

const STATEMENTS_IN_BATCH: usize = 24;
/// From nothing, the rates are fitted first, and then the network joins in.
const STAGES: [Stage; 2] =
    [Stage { steps: 2000, rate: 0.03, is_linear: true }, Stage { steps: 2000, rate: 0.004, is_linear: false }];
const FINE_TUNING: Stage = Stage { steps: 120, rate: 0.02, is_linear: false };
/// The loss draws each rate this strongly to where it started, which settles those that few plans bear on.
const PULL: f64 = 2e-4;
const ERROR_WEIGHT: f64 = 0.1;

#[derive(Clone, Copy)]
struct Stage {
    steps: usize,
    rate: f64,
    is_linear: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimedPlan {
    pub tree: PlanTree,
    pub milliseconds: f64,
    /// The run was stopped, so the plan takes longer than `milliseconds`.
    pub was_stopped: bool,
}

/// Holds a timed plan with what the model's rivals would go by.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StudiedPlan {
    pub timed: TimedPlan,
    /// This is the same plan without row counts from samples.
    pub uncounted: PlanTree,
    pub cost: f64,
    /// Fixed rules have corrected this cost.
    pub adjusted_cost: f64,
}

/// Holds the model after each stage of its training.
pub struct Fitted {
    linear: TimeModel,
    pub network: TimeModel,
}

impl Fitted {
    pub fn linear_forecast(&self, tree: &PlanTree) -> Forecast {
        self.linear.forecast_by(tree, true)
    }
}

/// Trains a model from nothing. Each element of `statements` holds the plans of one statement. Returns `None` if
/// training diverged.
pub fn fit<B: AutodiffBackend>(statements: &[Vec<TimedPlan>], seed: u64, device: &B::Device) -> Option<Fitted> {
    let (statements, mut random) = (examples(statements.iter()), Rng::with_seed(seed));
    B::seed(device, seed);
    let mut model = TimeModel::<B>::untrained(device);
    model.log_rates = Param::from_tensor(neural::tensor(first_log_rates(&statements), [AMOUNTS, 1], device));
    let linear = descend(model, &statements, STAGES[0], &mut random);
    let network = descend(linear.clone(), &statements, STAGES[1], &mut random);
    let [linear, network] = [linear, network].map(|model| TimeModel::with(&Weights::of(&model), &Default::default()));
    Some(Fitted { linear: linear?, network: network? })
}

/// Moves the shipped model toward these plans' times.
pub(crate) fn fine_tune<'a, B: AutodiffBackend>(
    statements: impl Iterator<Item = &'a Vec<TimedPlan>>,
    random: &mut Rng,
    device: &B::Device,
) -> Option<Weights> {
    let shipped = TimeModel::<B>::with(&Weights::of(&TimeModel::shipped()), device)?;
    Some(Weights::of(&descend(shipped, &examples(statements), FINE_TUNING, random)))
}

/// Returns the sum of the plans' errors, by the measure that training lowers.
pub(crate) fn error<'a>(model: &TimeModel, statements: impl Iterator<Item = &'a Vec<TimedPlan>>) -> f64 {
    let of_statement = |plans: &Vec<Example>| f64::from(neural::read(losses(model, &[plans], false).0.sum())[0]);
    examples(statements).iter().map(of_statement).sum()
}

/// A plan comes with its time, and whether its run was stopped.
type Example = (Vec<NodeWork>, f64, bool);

fn examples<'a>(statements: impl Iterator<Item = &'a Vec<TimedPlan>>) -> Vec<Vec<Example>> {
    let with_work =
        |plan: &TimedPlan| (work::of(&plan.tree, End::Likely), plan.milliseconds.max(1e-3), plan.was_stopped);
    statements.map(|plans| plans.iter().map(with_work).collect()).collect()
}

fn descend<B: AutodiffBackend>(
    mut model: TimeModel<B>,
    statements: &[Vec<Example>],
    stage: Stage,
    random: &mut Rng,
) -> TimeModel<B> {
    let (start, mut optimizer) = (model.log_rates.val().detach(), AdamConfig::new().init());
    for step in 0..stage.steps {
        let (in_time, in_error) =
            losses(&model, &random.choose_multiple(statements, STATEMENTS_IN_BATCH), stage.is_linear);
        let loss = (in_time + in_error * ERROR_WEIGHT).mean();
        let pull = (model.log_rates.val() - start.clone()).abs().sum() * PULL;
        let gradients = GradientsParams::from_grads((loss + pull).backward(), &model);
        model = optimizer.step(stage.rate * (1.0 - step as f64 / stage.steps as f64), model, gradients);
    }
    model
}

/// No unit takes longer than the plans that do it allow, so each rate starts at a part of that bound.
fn first_log_rates(statements: &[Vec<Example>]) -> Vec<f32> {
    /// A unit that no plan did is taken to last about as long as the handling of a row.
    const UNSEEN_MS: f32 = 5e-5;
    let rate = |unit: usize| {
        let bound = |plan: &Example| plan.1 as f32 / plan.0.iter().map(|node| node.amounts[unit]).sum::<f32>();
        let bounds =
            statements.iter().flatten().map(bound).filter(|it| it.is_finite()).sorted_by(f32::total_cmp).collect_vec();
        bounds.get(bounds.len() / 5).map_or(UNSEEN_MS, |bound| bound / 8.0).ln()
    };
    (0..AMOUNTS).map(rate).collect()
}

/// Returns, for each plan, the loss in its predicted time and that in its predicted error.
fn losses<B: Backend>(model: &TimeModel<B>, batch: &[&Vec<Example>], is_linear: bool) -> (Tensor<B, 2>, Tensor<B, 2>) {
    let device = &model.log_rates.device();
    let plans = batch.iter().copied().flatten().collect_vec();
    let column =
        |of: fn(&Example) -> f32| neural::tensor(plans.iter().copied().map(of).collect(), [plans.len(), 1], device);
    let owners = |counts: Vec<usize>| {
        neural::rows::<B>(
            counts.iter().enumerate().flat_map(|(owner, &count)| std::iter::repeat_n(owner, count)),
            device,
        )
    };
    let sum_by = |owners: &Tensor<B, 1, Int>, count: usize, values: Tensor<B, 2>| {
        Tensor::zeros([count, 1], device).select_assign(0, owners.clone(), values, IndexingUpdateOp::Add)
    };
    let plan_of = owners(plans.iter().map(|plan| plan.0.len()).collect());
    let statement_of = owners(batch.iter().map(|plans| plans.len()).collect());

    let NodeTimes { milliseconds, errors } = model.forward(&plans.iter().flat_map(|it| &it.0).collect_vec(), is_linear);
    let times = sum_by(&plan_of, plans.len(), milliseconds.clone());
    let error = sum_by(&plan_of, plans.len(), milliseconds.detach() * errors) / times.clone().detach();
    // No prediction is too long for a run that was stopped.
    let residuals = times.log() - column(|plan| plan.1.ln() as f32);
    let residuals = residuals.clone() - residuals.clamp_min(0.0) * column(|plan| f32::from(plan.2));
    // Advice rests on how one statement's plans differ, so that counts once more.
    let counts = sum_by(&statement_of, batch.len(), residuals.ones_like());
    let means = (sum_by(&statement_of, batch.len(), residuals.clone()) / counts).select(0, statement_of);
    let likelihood = residuals.clone().detach().abs() / error.clone() + error.log();
    // Plans whose rows were misjudged say little about rates, so a large residual counts less and less.
    let robust = |residuals: Tensor<B, 2>| residuals.abs().log1p();
    (robust(residuals.clone()) + robust(residuals - means), likelihood)
}
