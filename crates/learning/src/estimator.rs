//! Runs the benefit network for one workload and its candidates.

use std::cell::RefCell;

use advisor::search::{CandidateId, Plan, Problem};
use burn::prelude::*;
use itertools::Itertools;
use neural::Cpu;
use rustc_hash::FxHashMap;

use crate::BoundModel;
use crate::features::{self, PAIR_WIDTH, TOKEN_WIDTH, TOKENS};

/// The batch size bounds the memory of one pass.
const BATCH: usize = 2048;
/// This limit bounds the memory of the inputs. Each candidate gets an equal share.
const MOST_PAIRS: usize = 300_000;
const MOST_MEMOIZED: usize = 200_000;

/// Holds a statement's number, and a sorted list of candidates that the statement could use.
pub type PlanQuestion = (usize, Vec<CandidateId>);

#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// The first ratio is of cost, and the second of latency.
    pub ratios: [f64; 2],
    pub uses: Vec<CandidateId>,
}

impl Default for Prediction {
    fn default() -> Self {
        Self { ratios: [1.0; 2], uses: Vec::new() }
    }
}

/// Holds every statement, and every candidate that each could use, in the form that the network takes.
pub struct Inputs<B: Backend> {
    pub tokens: Tensor<B, 2>,
    pub features: Tensor<B, 2>,
    /// Each row of `features` describes the statement and the candidate at the same position here.
    pub pairs: Vec<(usize, CandidateId)>,
    rows: FxHashMap<(usize, CandidateId), usize>,
}

impl<B: Backend> Inputs<B> {
    /// Returns `None` if no statement could use any candidate.
    pub fn of(problem: &Problem, device: &B::Device) -> Option<Self> {
        let statements = problem.request.statements;
        let (mut pairs, mut values) = (Vec::new(), Vec::new());
        for (id, candidate) in problem.candidates.iter().enumerate().sorted_by_key(|(_, it)| it.table) {
            let others = problem.readers_of(candidate.index.table).iter().filter(|&&it| it != candidate.proposer);
            let readers = [&candidate.proposer].into_iter().chain(others);
            let users = readers.filter_map(|&it| Some((it, features::pair(&statements[it], candidate)?)));
            for (statement, features) in users.take(1 + MOST_PAIRS / problem.candidates.len()) {
                pairs.push((statement, id));
                values.extend(features);
            }
        }
        let tokens = statements.iter().flat_map(features::tokens).collect();
        (!pairs.is_empty()).then(|| Self {
            tokens: neural::tensor(tokens, [statements.len(), TOKENS * TOKEN_WIDTH], device),
            features: neural::tensor(values, [pairs.len(), PAIR_WIDTH], device),
            rows: pairs.iter().copied().zip(0..).collect(),
            pairs,
        })
    }

    /// Returns the rows of `features` for the set's members that the statement could use, in the order of their tables.
    pub fn rows(&self, statement: usize, set: &[CandidateId]) -> Vec<usize> {
        set.iter().filter_map(|&id| self.rows.get(&(statement, id)).copied()).sorted().collect()
    }
}

pub struct Estimator<'a> {
    bound_model: &'a BoundModel,
    problem: &'a Problem<'a>,
    pub inputs: Inputs<Cpu>,
    encoded: Tensor<Cpu, 2>,
    answers: RefCell<FxHashMap<PlanQuestion, Prediction>>,
}

impl<'a> Estimator<'a> {
    pub fn new(bound_model: &'a BoundModel, problem: &'a Problem<'a>) -> Option<Self> {
        let (network, device) = (&bound_model.loaded.network, Default::default());
        let inputs = Inputs::of(problem, &device)?;
        let statements = network.statements(inputs.tokens.clone());
        let encode = |(number, pairs): (usize, &[(usize, CandidateId)])| {
            let own = statements.clone().select(0, neural::rows(pairs.iter().map(|pair| pair.0), &device));
            network.pairs(inputs.features.clone().narrow(0, number * BATCH, pairs.len()), own)
        };
        let encoded = Tensor::cat(inputs.pairs.chunks(BATCH).enumerate().map(encode).collect(), 0);
        Some(Self { bound_model, problem, inputs, encoded, answers: RefCell::default() })
    }

    pub fn predict(&self, questions: &[PlanQuestion]) -> Vec<Prediction> {
        self.memoized(questions, |open| {
            let mut plans = self.plans(open);
            let made = open.iter().zip(&mut plans).filter_map(|(question, plan)| Some((question.0, plan.as_mut()?)));
            for (statement, plans) in made.into_group_map() {
                self.bound_model.correct_plans(self.problem, statement, plans);
            }
            plans
        })
    }

    /// Answers from the cache, and calls `answer` to plan the questions that are not in it.
    pub fn memoized(
        &self,
        questions: &[PlanQuestion],
        answer: impl FnOnce(&[&PlanQuestion]) -> Vec<Option<Plan>>,
    ) -> Vec<Prediction> {
        let mut answers = self.answers.borrow_mut();
        if answers.len() > MOST_MEMOIZED {
            answers.clear();
        }
        let open = questions.iter().filter(|it| !answers.contains_key(it)).collect_vec();
        for (&question, plan) in open.iter().zip(answer(&open)) {
            let before = self.problem.request.statements[question.0].price;
            let hit = plan
                .filter(|it| !it.uses.is_empty())
                .map(|it| Prediction { ratios: it.price.ratios_to(before), uses: it.uses });
            answers.insert(question.clone(), hit.unwrap_or_default());
        }
        questions.iter().map(|question| answers[question].clone()).collect()
    }

    /// Predicts the planner's answers. A plan is `None` where the statement could use none of the candidates.
    fn plans(&self, questions: &[&PlanQuestion]) -> Vec<Option<Plan>> {
        let mut plans = vec![None; questions.len()];
        let with_rows = questions.iter().map(|it| self.inputs.rows(it.0, &it.1)).enumerate();
        for (length, alike) in
            with_rows.into_group_map_by(|(_, rows)| rows.len()).into_iter().filter(|group| group.0 > 0)
        {
            for batch in alike.chunks(BATCH) {
                let rows = neural::rows(batch.iter().flat_map(|(_, rows)| rows.iter().copied()), &Default::default());
                let output = self.bound_model.loaded.network.sets(self.encoded.clone().select(0, rows), length);
                let (ratios, hits) = (neural::read(output.log_ratios.exp()), neural::read(output.hits));
                for ((at, rows), (ratios, hits)) in batch.iter().zip(ratios.chunks(2).zip(hits.chunks(length))) {
                    let used =
                        rows.iter().zip(hits).filter(|(_, hit)| **hit > 0.0).map(|(&row, _)| self.inputs.pairs[row].1);
                    let price = self.problem.request.statements[questions[*at].0].price.scaled([ratios[0], ratios[1]]);
                    plans[*at] = Some(Plan { price, uses: used.sorted().collect() });
                }
            }
        }
        plans
    }
}
