//! Fine-tunes the shipped model on the plans that one server has really run.

use std::collections::VecDeque;

use burn::tensor::backend::AutodiffBackend;
use fastrand::Rng;
use neural::Weights;
use serde::{Deserialize, Serialize};

use crate::TimeModel;
use crate::training::{self, TimedPlan};

const MOST_PLANS_PER_STATEMENT: usize = 8;
/// This limit keeps the stored plans to about three megabytes.
const MOST_NODES: usize = 10_000;
const FOLDS: usize = 3;
const LEAST_STATEMENTS: usize = 3 * FOLDS;
/// The tuned weights are used if their error, on statements left out, is under this share of the shipped ones'.
const CLEARLY_BETTER: f64 = 0.9;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LocalTimes {
    /// Each statement has a key of the caller's. The one that was timed last comes first.
    statements: VecDeque<(u32, Vec<TimedPlan>)>,
    weights: Option<Weights>,
}

impl LocalTimes {
    pub fn note(&mut self, statement: u32, plan: TimedPlan) {
        let earlier = self.statements.iter().position(|it| it.0 == statement).and_then(|at| self.statements.remove(at));
        let mut plans = earlier.map_or(Vec::new(), |it| it.1);
        plans.retain(|known| known.tree != plan.tree);
        plans.insert(0, plan);
        plans.truncate(MOST_PLANS_PER_STATEMENT);
        self.statements.push_front((statement, plans));
    }

    pub fn is_tuned(&self) -> bool {
        self.weights.is_some()
    }

    /// Returns the tuned model where it has proved better, and otherwise the shipped one.
    pub fn model(&self) -> TimeModel {
        let tuned = self.weights.as_ref().and_then(|weights| TimeModel::with(weights, &Default::default()));
        tuned.unwrap_or_else(TimeModel::shipped)
    }

    /// Forgets the oldest statements beyond the limit, and tunes on the rest.
    pub fn tune<B: AutodiffBackend>(&mut self, random: &mut Rng, device: &B::Device) {
        let mut nodes = 0;
        self.statements.retain(|(_, plans)| {
            nodes += plans.iter().map(|plan| plan.tree.root.nodes().len()).sum::<usize>();
            nodes <= MOST_NODES
        });
        let all = || self.statements.iter().map(|it| &it.1);
        let part = |fold: usize, is_left_out: bool| {
            all().enumerate().filter(move |it| (it.0 % FOLDS == fold) == is_left_out).map(|it| it.1)
        };
        let error_in = |fold| {
            let weights = training::fine_tune::<B>(part(fold, false), random, device)?;
            Some(training::error(&TimeModel::with(&weights, &Default::default())?, part(fold, true)))
        };
        let is_better = self.statements.len() >= LEAST_STATEMENTS
            && (0..FOLDS)
                .map(error_in)
                .sum::<Option<f64>>()
                .is_some_and(|error| error < CLEARLY_BETTER * training::error(&TimeModel::shipped(), all()));
        self.weights = if is_better { training::fine_tune::<B>(all(), random, device) } else { None };
    }
}
