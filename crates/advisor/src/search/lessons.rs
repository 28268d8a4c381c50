//! What-if samples for a model to learn from.

use itertools::Itertools;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::explore::Explorer;
use super::{CandidateId, Measurement, Plan, Planner, Problem, Request};
use crate::index::Index;

/// For all statements together, and for one.
const SAMPLES: [usize; 2] = [40_000, 400];
const LEAST_SAMPLES: usize = 4;
/// See `Answer::work`.
const WORK_PER_SAMPLE: u64 = 2000;
const LARGEST_SET: usize = 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lessons {
    /// Each with the statement that proposed it.
    candidates: Vec<(Index, usize, Measurement)>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub statement: usize,
    /// Sorted.
    pub offered: Vec<CandidateId>,
    pub plan: Plan,
}

impl Lessons {
    /// `request` is the one that they were drawn for.
    pub fn problem<'a>(&self, request: Request<'a>) -> Problem<'a> {
        let mut problem = Problem::new(request);
        for (index, proposer, measured) in &self.candidates {
            problem.add(index.clone(), *proposer, *measured);
        }
        problem
    }
}

/// Plans each statement with its candidates one at a time, and then along random walks such as a policy takes: the
/// indexes that it uses, and another one or two.
pub fn lessons(request: Request, planner: &mut dyn Planner, seed: u64) -> Lessons {
    let (mut explorer, mut random, mut samples) =
        (Explorer::new(request, planner), fastrand::Rng::with_seed(seed), Vec::new());
    explorer.admit_all();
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
            samples.push(Sample { statement, offered, plan: answer.plan });
        }
    }
    let candidates = explorer.problem.candidates.into_iter().map(|it| (it.index, it.proposer, it.measured)).collect();
    Lessons { candidates, samples }
}
