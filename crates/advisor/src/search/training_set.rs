//! What-if samples for a model to learn from.

use fastrand::Rng;
use itertools::Itertools;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::explore::Explorer;
use super::plans::KnownPlans;
use super::{CandidateId, Measurement, Plan, Planner, Problem, Request, choose, problem};
use crate::index::Index;

/// For all statements together, and for one.
const SAMPLES: [usize; 2] = [20_000, 400];
const LEAST_SAMPLES: usize = 4;
/// See `Answer::work`.
const WORK_PER_SAMPLE: u64 = 2000;
const LARGEST_SET: usize = 10;
/// Searches on other mixes, each under this share of the budget or, if that is less, of what the first search took.
const OTHER_BUDGETS: [f64; 5] = [1.0, 0.5, 2.0, 0.2, 0.8];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingSet {
    /// Each with the statement that proposed it.
    pub candidates: Vec<(Index, usize, Measurement)>,
    pub samples: Vec<WhatIfSample>,
    /// What the search chose: for the request, and then for other mixes. Empty if the first ran out of time.
    pub sets: Vec<Vec<CandidateId>>,
    /// For each statement that the first saw through; see `Guide::knows`.
    pub offers: Vec<Option<u32>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WhatIfSample {
    pub statement: usize,
    /// Sorted.
    pub offered: Vec<CandidateId>,
    pub plan: Plan,
}

impl TrainingSet {
    /// As much as fits the budget of the indexes of plans that are picked at random, a statement at a time.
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

    /// `request` is the one that they were drawn for.
    pub fn problem<'a>(&self, request: Request<'a>) -> Problem<'a> {
        let mut problem = Problem::new(request);
        for (index, proposer, measured) in &self.candidates {
            problem.add(index.clone(), *proposer, *measured);
        }
        problem
    }
}

pub fn training_set(request: Request, planner: &mut dyn Planner, seed: u64) -> TrainingSet {
    let (mut explorer, mut random) = (Explorer::new(request, planner), Rng::with_seed(seed));
    let (sets, mut samples) = searches(&mut explorer, &mut random);
    let offers = (0..request.statements.len()).map(|it| explorer.offer(it).filter(|_| !sets.is_empty())).collect();
    samples.extend(walks(&mut explorer, &mut random));
    let candidates = explorer.problem.candidates.into_iter().map(|it| (it.index, it.proposer, it.measured)).collect();
    TrainingSet {
        candidates,
        samples: samples.into_iter().unique_by(|it| (it.statement, it.offered.clone())).collect(),
        sets,
        offers,
    }
}

/// Returns what each chose, and the answers that they got.
fn searches(explorer: &mut Explorer, random: &mut Rng) -> (Vec<Vec<CandidateId>>, Vec<WhatIfSample>) {
    let (incumbents, request, mut samples) = (explorer.admit_incumbents(), explorer.problem.request, Vec::new());
    let mut dice = random.fork();
    let mut search = |explorer: &mut Explorer, start: &[CandidateId]| {
        let mut chosen = choose::by_search(explorer, start);
        explorer.settle(&mut chosen);
        samples.extend(answers(explorer, &mut dice));
        // Choosing takes time by the square of the known plans.
        explorer.plans = request.statements.iter().map(|it| KnownPlans::new(it.price)).collect();
        (!explorer.planner.out_of_time()).then_some(chosen)
    };
    let Some(first) = search(explorer, &incumbents) else { return (Vec::new(), samples) };
    let spent: u64 = first.iter().map(|&id| explorer.problem.candidates[id].bytes).sum();
    let budget = if spent == 0 { request.budget_bytes } else { request.budget_bytes.min(spent) };
    let others = OTHER_BUDGETS.into_iter().map_while(|share| {
        let mut mix = request.statements.to_vec();
        mix.iter_mut().for_each(|it| it.calls *= (random.f64() * 10.0 - 5.0).exp2());
        explorer.problem.weights = problem::weigh(&mix, explorer.problem.clock);
        explorer.problem.request.budget_bytes = (budget as f64 * share) as u64;
        search(explorer, &[])
    });
    ([first].into_iter().chain(others).collect(), samples)
}

/// Each plan that a search met, with a few of the indexes that it turned down.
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
    let (request, mut samples) = (explorer.problem.request, Vec::new());
    let usable = explorer.usable_by_each(&(0..explorer.problem.candidates.len()).collect_vec());
    let most = (SAMPLES[0] / usable.len().max(1)).clamp(LEAST_SAMPLES, SAMPLES[1]);
    for (statement, mut usable) in usable.into_iter().enumerate().filter(|(_, usable)| !usable.is_empty()) {
        let own = explorer.admit_for(statement);
        random.shuffle(&mut usable);
        let mut singles = own.into_iter().chain(usable.clone()).unique();
        let (mut seen, mut useful, mut used, mut work) = (FxHashSet::default(), Vec::new(), Vec::new(), 0);
        for turn in 0..2 * most {
            if seen.len() >= most || work > WORK_PER_SAMPLE * most as u64 || explorer.planner.out_of_time() {
                break;
            }
            let single = (turn % 2 == 0).then(|| singles.next()).flatten();
            if random.usize(..6) == 0 || used.len() >= LARGEST_SET {
                used.clear();
            }
            let (count, from) = (
                1 + random.usize(..5) / 3,
                if useful.is_empty() || random.usize(..4) == 0 { &usable } else { &useful },
            );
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
            used = if single.is_some() { used } else { answer.plan.uses.clone() };
            samples.push(WhatIfSample { statement, offered, plan: answer.plan });
        }
    }
    samples
}
