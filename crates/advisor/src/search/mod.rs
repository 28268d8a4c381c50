//! The choice of indexes under a budget.
//!
//! Planner calls are the scarce thing, so the search keeps every plan that it has seen (`plans`). The cheapest known
//! plan that a set of indexes allows stands in for the planner's answer, which lets it try many sets at no charge
//! (`selection`, `optimize`). It then asks the planner about the best set and its neighbours (`explore`), and repeats
//! with what it learned.

mod explore;
mod lessons;
mod optimize;
mod plans;
mod problem;
mod selection;

use itertools::Itertools;

use serde::{Deserialize, Serialize};

use crate::index::Index;
use crate::workload::{Clock, Price, Statement};
use explore::Explorer;
pub use lessons::{Lessons, Sample, lessons};
pub use problem::{Candidate, Problem};
pub use selection::Score;
use selection::Selection;

/// Of asking the planner about the best set so far.
const MOST_ROUNDS: usize = 3;
/// The share of the workload's time that a change must save before incumbents in use are given up for it.
pub const WORTH_A_CHANGE: f64 = 0.1;

/// Numbers the indexes that `Planner::admit` accepted, in order.
pub type CandidateId = usize;

/// What the search needs from the server.
pub trait Planner {
    /// Makes an index that a statement proposed available to `plan`. `None` if it cannot or must not be built.
    fn admit(&mut self, index: &Index, proposer: usize) -> Option<Measurement>;

    /// Plans a statement as if these indexes existed, beside the real ones. `None` if it can no longer be planned.
    fn plan(&mut self, statement: usize, offered: &[CandidateId]) -> Option<Answer>;

    /// Called often, so it is also the place to act on a cancel.
    fn out_of_time(&mut self) -> bool;
}

/// A learned model, which chooses among the problem's candidates without the planner.
pub trait Proposer {
    fn propose(&self, problem: &Problem) -> Vec<CandidateId>;
}

#[derive(Clone, Copy)]
pub enum Strategy<'a> {
    Search,
    /// The planner only checks the proposal, and strikes out what it would not use.
    Proposal(&'a dyn Proposer),
    /// The search, with the proposal as one more set to start from.
    Both(&'a dyn Proposer),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub bytes: u64,
    pub table_bytes: u64,
    /// Entries for each row of the table: below one with a predicate, often above one for GIN.
    pub entries_per_row: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub price: Price,
    /// Of those offered; sorted.
    pub uses: Vec<CandidateId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub plan: Plan,
    /// What the planning took, in units of about a microsecond. It is counted, not timed, so that the same input gives
    /// the same advice.
    pub work: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Existing {
    pub index: Index,
    /// Whether it came from earlier advice.
    pub advised: bool,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub statements: &'a [Statement],
    pub existing: &'a [Existing],
    /// Built, but hidden from the planner, so that they compete for the budget as candidates.
    pub incumbents: &'a [Index],
    pub budget_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub id: CandidateId,
    pub index: Index,
    pub bytes: u64,
    /// Its part of the time that the set saves, as a share of the workload's time. A statement's saving is split
    /// evenly among the new indexes that it uses.
    pub time_saved: f64,
    /// What it adds to writes, as a share of the workload's time.
    pub upkeep: f64,
    /// The greatest saving first.
    pub helps: Vec<Help>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Help {
    pub statement: usize,
    pub ms_before: f64,
    pub ms_after: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Advice {
    /// The greatest saving first.
    pub choices: Vec<Choice>,
    /// Each statement's price with all of them built.
    pub prices: Vec<Price>,
    /// The size of the smallest index that was worth building but did not fit.
    pub smallest_left_out: Option<u64>,
    /// Whether incumbents that would be used were given up for a better set.
    pub displaces: bool,
    pub planner_calls: usize,
    pub timed_out: bool,
}

pub fn search(request: Request, strategy: Strategy, planner: &mut dyn Planner) -> Advice {
    let mut explorer = Explorer::new(request, planner);
    let incumbents = explorer.admit_incumbents();
    let proposal = |proposer: &dyn Proposer, explorer: &Explorer| {
        proposer.propose(&explorer.problem).into_iter().sorted().collect_vec()
    };
    let mut chosen = match strategy {
        Strategy::Search => best_found(&mut explorer, &incumbents),
        Strategy::Proposal(proposer) => {
            explorer.admit_all();
            proposal(proposer, &explorer)
        }
        Strategy::Both(proposer) => {
            let found = best_found(&mut explorer, &incumbents);
            let proposed = if explorer.planner.out_of_time() { found.clone() } else { proposal(proposer, &explorer) };
            better_of(&mut explorer, found, &proposed)
        }
    };
    let smallest_left_out = optimize::smallest_left_out(Selection::of(&explorer.problem, &explorer.plans, &chosen));
    let modest = (!incumbents.is_empty()).then(|| modest_change(&mut explorer, &incumbents, &chosen));
    let displaces = modest == Some(None);
    chosen = modest.flatten().unwrap_or(chosen);
    let plans = explorer.settle(&mut chosen);
    let selection = Selection::of(&explorer.problem, &explorer.plans, &chosen);
    Advice {
        choices: describe(request, &explorer, &chosen, &plans),
        prices: plans.iter().map(|plan| plan.price).collect(),
        smallest_left_out: optimize::smallest_left_out(selection).or(smallest_left_out),
        displaces,
        planner_calls: explorer.calls,
        timed_out: explorer.planner.out_of_time(),
    }
}

fn best_set(explorer: &mut Explorer, start: &[CandidateId]) -> Vec<CandidateId> {
    optimize::best_set(&explorer.problem, &explorer.plans, start, &mut || explorer.planner.out_of_time())
}

fn best_found(explorer: &mut Explorer, start: &[CandidateId]) -> Vec<CandidateId> {
    explorer.survey();
    if !start.is_empty() {
        explorer.probe_around(start);
    }
    let mut chosen = best_set(explorer, start);
    for _ in 0..MOST_ROUNDS {
        if !explorer.probe_around(&chosen) {
            break;
        }
        chosen = best_set(explorer, &chosen);
    }
    if explorer.probe_merges(&chosen) {
        chosen = best_set(explorer, &chosen);
    }
    chosen
}

/// Improves on `proposed`, and takes that only if the planner's own plans for it beat those for `found`.
fn better_of(explorer: &mut Explorer, mut found: Vec<CandidateId>, proposed: &[CandidateId]) -> Vec<CandidateId> {
    explorer.settle(&mut found);
    explorer.probe_around(proposed);
    let mut improved = best_set(explorer, proposed);
    explorer.settle(&mut improved);
    let value = |set| Selection::of(&explorer.problem, &explorer.plans, set).score.value;
    if value(&improved) > value(&found) { improved } else { found }
}

/// The incumbents with what fits beside them, unless `best` is so much faster that it is worth the churn.
fn modest_change(
    explorer: &mut Explorer,
    incumbents: &[CandidateId],
    best: &[CandidateId],
) -> Option<Vec<CandidateId>> {
    let grown = |explorer: &Explorer| optimize::grown(&explorer.problem, &explorer.plans, incumbents);
    let mut modest = grown(explorer);
    if modest != incumbents && explorer.probe_around(&modest) {
        modest = grown(explorer);
    }
    let problem = &explorer.problem;
    let [kept, best] = [&modest, best].map(|set| Selection::of(problem, &explorer.plans, set).score);
    let gain = best.since(kept);
    let unaided: f64 = problem.request.statements.iter().map(|it| it.calls * problem.clock.predict(it, it.price)).sum();
    (gain.milliseconds - gain.upkeep <= WORTH_A_CHANGE * (unaided - kept.milliseconds).max(0.0)).then_some(modest)
}

fn describe(request: Request, explorer: &Explorer, chosen: &[CandidateId], plans: &[Plan]) -> Vec<Choice> {
    let problem = &explorer.problem;
    let clock: Clock = problem.clock;
    let statements = request.statements;
    let total: f64 = statements.iter().map(|it| it.calls * clock.predict(it, it.price)).sum::<f64>().max(1e-9);
    let saved = |help: &Help| statements[help.statement].calls * (help.ms_before - help.ms_after);
    let help = |statement: usize| Help {
        statement,
        ms_before: clock.predict(&statements[statement], statements[statement].price),
        ms_after: clock.predict(&statements[statement], plans[statement].price),
    };
    let mut users = (0..plans.len()).flat_map(|it| plans[it].uses.iter().map(move |&id| (id, it))).into_group_map();
    let by_table = chosen.iter().copied().into_group_map_by(|&id| problem.candidates[id].table);
    let choice = |&id: &CandidateId| {
        let candidate = &problem.candidates[id];
        let helps = users.remove(&id).unwrap_or_default().into_iter().map(help);
        let helps = helps.sorted_by(|a, b| saved(b).total_cmp(&saved(a))).collect_vec();
        let neighbours = &by_table[&candidate.table];
        let others = neighbours.iter().copied().filter(|&other| other != id).collect_vec();
        Choice {
            id,
            index: candidate.index.clone(),
            bytes: candidate.bytes,
            time_saved: helps.iter().map(|it| saved(it) / plans[it.statement].uses.len() as f64).sum::<f64>() / total,
            upkeep: (problem.upkeep(candidate.table, neighbours) - problem.upkeep(candidate.table, &others)) / total,
            helps: helps.into_iter().filter(|help| saved(help) > 0.0).collect(),
        }
    };
    chosen.iter().map(choice).sorted_by(|a, b| b.time_saved.total_cmp(&a.time_saved)).collect()
}
