//! Binds a model to one workload, and answers questions about that workload's statements.

use std::cell::{Cell, RefCell};

use advisor::Index;
use advisor::search::{CandidateId, Guide, Plan, Planner, Problem, Recipe};
use advisor::workload::{Price, Statement};
use itertools::Itertools;

use crate::episode::{Phase, Task, World};
use crate::estimator::{Estimator, PlanQuestion};
use crate::history::{Outline, Record, Signature};
use crate::{Loaded, Model, latency};

/// Names the part of a model that an ablation benchmark leaves out.
#[derive(Clone, Copy, PartialEq)]
pub enum Ablation {
    Nothing,
    /// The planner prices the policy's actions, and nothing is corrected.
    Network,
    Policy,
    PolicyTraining,
    /// The search is not given the plans that the model recalls.
    Plans,
}

pub struct BoundModel {
    pub(crate) loaded: Loaded,
    signatures: Vec<Signature>,
    left_out: Ablation,
}

impl BoundModel {
    /// Binds the model, and also gives the statements the times that were measured for them.
    pub fn new(loaded: Loaded, statements: &mut [Statement], left_out: Ablation) -> Self {
        let signatures = statements.iter().map(Signature::of).collect_vec();
        if left_out != Ablation::Network {
            loaded.model.history.annotate(statements, &signatures);
        }
        Self::with_signatures(loaded, signatures, left_out)
    }

    /// Binds the model to statements that already have their times, given the signature of each.
    pub(crate) fn with_signatures(mut loaded: Loaded, signatures: Vec<Signature>, left_out: Ablation) -> Self {
        if left_out == Ablation::PolicyTraining {
            // Any seed that differs between models will do.
            loaded.policy =
                Model::untrained(loaded.model.accuracy.cost_error.to_bits()).load().expect("the weights fit").policy;
        }
        Self { loaded, signatures, left_out }
    }

    /// Returns the price of a plan that uses these new indexes, with its predicted time set by the predicted latency.
    pub fn corrected<'a>(&self, statement: usize, uses: impl Iterator<Item = &'a Index>, mut price: Price) -> Price {
        if self.timed(statement).is_some() {
            let outline = self.signatures[statement].outline(uses.map(|it| (it.table, it.digest())), price);
            self.correct(statement, &[outline], [&mut price].into_iter());
        }
        price
    }

    fn record(&self, statement: usize) -> Option<&Record> {
        self.loaded.model.history.of(&self.signatures[statement])
    }

    fn timed(&self, statement: usize) -> Option<&Record> {
        self.record(statement).filter(|it| !it.timings.is_empty() && self.left_out != Ablation::Network)
    }

    fn correct<'a>(&self, statement: usize, plans: &[Outline], prices: impl Iterator<Item = &'a mut Price>) {
        let timings = self.timed(statement).map_or(&[][..], |record| &record.timings);
        let latencies = latency::predict(self.loaded.head.as_ref(), timings, plans);
        for ((plan, price), latency) in plans.iter().zip(prices).zip(latencies) {
            if let Some(latency) = latency
                && !plan.uses.is_empty()
            {
                price.time = self.signatures[statement].price.time * f64::from(latency);
            }
        }
    }

    pub(crate) fn correct_plans(&self, problem: &Problem, statement: usize, mut plans: Vec<&mut Plan>) {
        if self.timed(statement).is_some() {
            let outlines = plans.iter().map(|plan| self.signatures[statement].outline_in(problem, plan)).collect_vec();
            self.correct(statement, &outlines, plans.iter_mut().map(|plan| &mut plan.price));
        }
    }
}

impl Guide for BoundModel {
    fn knows(&self, statement: usize, offer: u32) -> bool {
        self.record(statement).is_some_and(|it| it.was_offered(offer)) && self.left_out != Ablation::Plans
    }

    fn recall(&self, problem: &Problem, statement: usize) -> Vec<Plan> {
        let mut plans =
            self.record(statement).map_or(Vec::new(), |it| it.plans_in(problem, &self.signatures[statement]));
        self.correct_plans(problem, statement, plans.iter_mut().collect());
        plans
    }

    fn tried(&self) -> Option<&Recipe> {
        if self.left_out == Ablation::Network { None } else { self.loaded.model.tried.as_ref() }
    }

    fn propose(&self, problem: &Problem, planner: &mut dyn Planner) -> (Vec<CandidateId>, usize) {
        if self.left_out == Ablation::Policy || planner.out_of_time() {
            return (Vec::new(), 0);
        }
        let Some(estimator) = Estimator::new(self, problem) else { return (Vec::new(), 0) };
        let (planner, calls) = (RefCell::new(planner), Cell::new(0));
        let ask = |(statement, offered): &&PlanQuestion| {
            calls.update(|calls| calls + 1);
            planner.borrow_mut().plan(*statement, offered).map(|answer| answer.plan)
        };
        let price = |questions: &[PlanQuestion]| match self.left_out {
            // Default predictions show no gain, which ends the episode.
            _ if planner.borrow_mut().out_of_time() => vec![Default::default(); questions.len()],
            Ablation::Network => estimator.memoized(questions, |open| open.iter().map(ask).collect()),
            _ => estimator.predict(questions),
        };
        let emphasis = vec![1.0; problem.request.statements.len()];
        let task = Task { phase: Phase::Latency, budget_bytes: problem.request.budget_bytes, emphasis };
        let world = World::new(problem, &estimator.inputs.pairs, &price);
        (world.play(&task, |state| self.loaded.policy.act(state)).members, calls.get())
    }
}
