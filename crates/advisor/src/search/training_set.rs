//! Draws the what-if samples that a model learns from.

use fastrand::Rng;
use itertools::Itertools;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::explore::Explorer;
use super::plans::KnownPlans;
use super::{CandidateId, Measurement, Plan, Planner, Problem, Request, choose, problem};
use crate::index::Index;

/// The walks take about this many samples for all statements together, and at most `MOST_SAMPLES` for one.
const TOTAL_SAMPLES: usize = 20_000;
const MOST_SAMPLES: usize = 400;
const LEAST_SAMPLES: usize = 4;
/// The unit is that of `Answer::work`.
const WORK_PER_SAMPLE: u64 = 2000;
const LARGEST_SET: usize = 10;
/// Each search on another mix gets this share of the budget or, if that is less, of the bytes that the first search
/// took.
const OTHER_BUDGETS: [f64; 5] = [1.0, 0.5, 2.0, 0.2, 0.8];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingSet {
    /// Each candidate comes with the statement that proposed it.
    pub candidates: Vec<(Index, usize, Measurement)>,
    pub samples: Vec<WhatIfSample>,
    /// The search chose these sets, first for the request and then for other mixes. There are none if the first search
    /// ran out of time.
    pub sets: Vec<Vec<CandidateId>>,
    /// A statement has an offer if it could be planned and the first search finished; see `Guide::knows`.
    pub offers: Vec<Option<u32>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WhatIfSample {
    pub statement: usize,
    /// The offered candidates are sorted.
    pub offered: Vec<CandidateId>,
    pub plan: Plan,
}

impl TrainingSet {
    /// Picks a random plan for one statement after another, and takes the plan's indexes if they still fit the budget.
    pub fn random_set(&self, budget_bytes: u64, random: &mut Rng) -> Vec<CandidateId> {
        let by_statement =
            self.samples.iter().filter(|it| !it.plan.uses.is_empty()).into_group_map_by(|it| it.statement);
        let mut statements = by_statement.keys().sorted().collect_vec();
        random.shuffle(&mut statements);
        let mut set = Vec::new();
        for sample in statements.into_iter().filter_map(|statement| random.choice(&by_statement[statement])) {
            let larger = set.iter().chain(&sample.plan.uses).copied().sorted().dedup().collect_vec();
            if larger.iter().map(|&id| self.candidates[id].2.bytes).sum::<u64>() <= budget_bytes {
                set = larger;
            }
        }
        set
    }

    /// `request` must be the one that the samples were drawn for.
    pub fn problem<'a>(&self, request: Request<'a>) -> Problem<'a> {
        let mut problem = Problem::new(request);
        for (index, proposer, measured) in &self.candidates {
            problem.add(index.clone(), *proposer, *measured);
        }
        problem
    }
}

pub fn training_set(request: Request, planner: &mut dyn Planner, seed: u64) -> TrainingSet {
    let mut explorer = Explorer::new(request, planner);
    let mut random = Rng::with_seed(seed);
    let (sets, mut samples) = searches(&mut explorer, &mut random);
    let offers =
        (0..request.statements.len()).map(|it| if sets.is_empty() { None } else { explorer.offer(it) }).collect();
    samples.extend(walks(&mut explorer, &mut random));
    let candidates = explorer.problem.candidates.into_iter().map(|it| (it.index, it.proposer, it.measured)).collect();
    TrainingSet {
        candidates,
        samples: samples.into_iter().unique_by(|it| (it.statement, it.offered.clone())).collect(),
        sets,
        offers,
    }
}

/// Returns the set that each search chose, and the planner's answers to all the searches.
fn searches(explorer: &mut Explorer, random: &mut Rng) -> (Vec<Vec<CandidateId>>, Vec<WhatIfSample>) {
    let incumbents = explorer.admit_incumbents();
    let request = explorer.problem.request;
    let mut samples = Vec::new();
    let mut answer_random = random.fork();
    let mut search = |explorer: &mut Explorer, start: &[CandidateId]| {
        let mut chosen = choose::by_search(explorer, start);
        explorer.settle(&mut chosen);
        samples.extend(answers(explorer, &mut answer_random));
        // The time to choose grows with the square of the known plans, so each search starts without any.
        explorer.plans = request.statements.iter().map(|it| KnownPlans::new(it.price)).collect();
        (!explorer.planner.out_of_time()).then_some(chosen)
    };
    let Some(first) = search(explorer, &incumbents) else { return (Vec::new(), samples) };
    let spent: u64 = first.iter().map(|&id| explorer.problem.candidates[id].bytes).sum();
    let budget = if spent == 0 { request.budget_bytes } else { request.budget_bytes.min(spent) };
    let others = OTHER_BUDGETS.into_iter().map_while(|share| {
        let mut mix = request.statements.to_vec();
        mix.iter_mut().for_each(|it| it.calls *= (random.f64() * 10.0 - 5.0).exp2());
        explorer.problem.weights = problem::weigh(&mix, explorer.problem.calibration);
        explorer.problem.request.budget_bytes = (budget as f64 * share) as u64;
        search(explorer, &[])
    });
    ([first].into_iter().chain(others).collect(), samples)
}

/// Returns each plan that a search met, with a few of the indexes that the planner turned down for it.
fn answers(explorer: &Explorer, random: &mut Rng) -> Vec<WhatIfSample> {
    let mut samples = Vec::new();
    for (statement, known) in explorer.plans.iter().enumerate() {
        for (offered, plan) in known.answers.iter().filter(|it| !it.1.uses.is_empty()).unique_by(|it| &it.1.uses) {
            let others = (0..random.usize(..3)).filter_map(|_| random.choice(offered));
            let offered = others.chain(&plan.uses).copied().sorted().dedup().collect();
            samples.push(WhatIfSample { statement, offered, plan: plan.clone() });
        }
    }
    samples
}

/// Plans each statement with its candidates one at a time, and then along random walks such as a policy takes: the
/// indexes that it uses, and another one or two.
fn walks(explorer: &mut Explorer, random: &mut Rng) -> Vec<WhatIfSample> {
    let request = explorer.problem.request;
    let mut samples = Vec::new();
    let usable = explorer.usable_by_each(&(0..explorer.problem.candidates.len()).collect_vec());
    let most = (TOTAL_SAMPLES / usable.len().max(1)).clamp(LEAST_SAMPLES, MOST_SAMPLES);
    for (statement, mut usable) in usable.into_iter().enumerate().filter(|(_, usable)| !usable.is_empty()) {
        let own = explorer.admit_for(statement);
        random.shuffle(&mut usable);
        let mut singles = own.into_iter().chain(usable.clone()).unique();
        let mut seen = FxHashSet::default();
        let (mut useful, mut used) = (Vec::new(), Vec::new());
        let mut work = 0;
        for turn in 0..2 * most {
            if seen.len() >= most || work > WORK_PER_SAMPLE * most as u64 || explorer.planner.out_of_time() {
                break;
            }
            let single = if turn % 2 == 0 { singles.next() } else { None };
            if random.usize(..6) == 0 || used.len() >= LARGEST_SET {
                used.clear();
            }
            let count = 1 + random.usize(..5) / 3;
            let from = if useful.is_empty() || random.usize(..4) == 0 { &usable } else { &useful };
            let step =
                || (0..count).filter_map(|_| random.choice(from)).chain(&used).copied().sorted().dedup().collect_vec();
            let offered = single.map(|id| vec![id]).unwrap_or_else(step);
            if !seen.insert(offered.clone()) {
                continue;
            }
            let Some(mut answer) = explorer.planner.plan(statement, &offered) else { break };
            if answer.plan.uses.is_empty() {
                answer.plan.price = request.statements[statement].price;
            }
            work += answer.work;
            useful.extend(answer.plan.uses.iter().filter(|id| !useful.contains(id)).copied().collect_vec());
            if single.is_none() {
                used = answer.plan.uses.clone();
            }
            samples.push(WhatIfSample { statement, offered, plan: answer.plan });
        }
    }
    samples
}
