//! Chooses indexes under a budget.
//!
//! Planner calls are the scarce thing, so the search keeps every plan that it has seen (`plans`). The cheapest known
//! plan that a set of indexes allows stands in for the planner's answer, which lets it try many sets at no charge
//! (`selection`, `optimize`). It then asks the planner about the best set and its neighbours (`explore`), and repeats
//! with what it learned.

mod choose;
mod explore;
mod optimize;
mod plans;
mod problem;
mod recipe;
mod selection;
mod training_set;

use itertools::Itertools;

use serde::{Deserialize, Serialize};

use crate::index::Index;
use crate::workload::{Price, Statement};
use explore::Explorer;
pub use problem::{CLEAR_SLOWDOWN, Candidate, Problem};
pub use recipe::Recipe;
pub use selection::Score;
use selection::Selection;
pub use training_set::{TrainingSet, WhatIfSample, training_set};

/// A change must save this share of the workload's time before incumbents in use are given up for it.
pub const WORTH_A_CHANGE: f64 = 0.1;

/// Numbers the indexes that `Planner::admit` accepted, in order.
pub type CandidateId = usize;

/// The search reaches the server only through this trait.
pub trait Planner {
    /// Makes an index that a statement proposed available to `plan`. Returns `None` if the index cannot or must not be
    /// built.
    fn admit(&mut self, index: &Index, proposer: usize) -> Option<Measurement>;

    /// Plans a statement as if these indexes existed beside the real ones. Returns `None` if the statement can no
    /// longer be planned.
    fn plan(&mut self, statement: usize, offered: &[CandidateId]) -> Option<Answer>;

    /// The search calls this often, so it is also the place to act on a cancel.
    fn out_of_time(&mut self) -> bool;
}

/// A guide is a trained model that has been bound to the request's statements.
pub trait Guide {
    /// Returns whether the model was trained on such a statement with the same `offer`, which is the digest of the
    /// statement's admitted candidates.
    fn knows(&self, statement: usize, offer: u32) -> bool;

    /// Returns the plans that a known statement had in training, as far as the problem's candidates allow them.
    fn recall(&self, problem: &Problem, statement: usize) -> Vec<Plan>;

    /// Returns the last set that was really built and timed, and that made some plan slower.
    fn tried(&self) -> Option<&Recipe>;

    /// Chooses among the problem's candidates. Also returns the planner calls that it made, which as a rule are none.
    fn propose(&self, problem: &Problem, planner: &mut dyn Planner) -> (Vec<CandidateId>, usize);
}

#[derive(Clone, Copy)]
pub enum Strategy<'a> {
    Search,
    /// The planner only checks the proposal, and the indexes that it would not use are dropped.
    Proposal(&'a dyn Guide),
    /// The search starts from the proposal and uses the plans that the guide recalls. The planner checks the result.
    Both(&'a dyn Guide),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub bytes: u64,
    pub table_bytes: u64,
    /// The ratio is below one with a predicate, and often above one for GIN.
    pub entries_per_row: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub price: Price,
    /// The plan uses these of the offered candidates. They are sorted.
    pub uses: Vec<CandidateId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub plan: Plan,
    /// The planning took this much work, in units of about a microsecond. Work is counted, not timed, so that the same
    /// input gives the same advice.
    pub work: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Existing {
    pub index: Index,
    /// The index came from earlier advice.
    pub advised: bool,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub statements: &'a [Statement],
    pub existing: &'a [Existing],
    /// These indexes are built but hidden from the planner, so that they compete for the budget as candidates.
    pub incumbents: &'a [Index],
    pub budget_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub id: CandidateId,
    pub index: Index,
    pub bytes: u64,
    /// The index saves this share of the workload's time. A statement's saving is split evenly among the new indexes
    /// that it uses.
    pub time_saved: f64,
    /// The index adds this share of the workload's time to writes.
    pub upkeep: f64,
    /// The statement with the greatest saving comes first.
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
    /// The index with the greatest saving comes first.
    pub choices: Vec<Choice>,
    pub recipe: Recipe,
    /// Each statement has this price once all the choices are built.
    pub prices: Vec<Price>,
    /// Each statement's best known plan has this predicted time, however much of the budget that plan would take.
    pub least_times: Vec<f64>,
    /// The smallest index that was worth building but did not fit has this many bytes.
    pub smallest_left_out: Option<u64>,
    /// Incumbents that would be used were given up for a better set.
    pub displaces: bool,
    /// This share of the weighted time, which the search minimises, is left.
    pub weighted_time_left: f64,
    /// A statement is known if a guide recalled its plans and the planner did not contradict them.
    pub is_known: Vec<bool>,
    pub planner_calls: usize,
    pub timed_out: bool,
}

pub fn search(request: Request, strategy: Strategy, planner: &mut dyn Planner) -> Advice {
    advise(&mut Explorer::new(request, planner), strategy)
}

/// Searches, and also returns the bytes and the share of time saved, less upkeep, of good sets from nothing to well
/// past the budget. Those points come from the plans that the search has seen, and cost no planner call.
pub fn search_with_gains(request: Request, strategy: Strategy, planner: &mut dyn Planner) -> (Advice, Vec<(u64, f64)>) {
    let mut explorer = Explorer::new(request, planner);
    let advice = advise(&mut explorer, strategy);
    let total = explorer.problem.milliseconds();
    let point = |score: Score| (score.bytes as u64, (score.milliseconds - score.upkeep) / total);
    let chosen = advice.choices.iter().map(|choice| choice.id).collect_vec();
    let mut points = vec![(0, 0.0), point(Selection::of(&explorer.problem, &explorer.plans, &chosen).score)];
    let mut under = |budget_bytes: u64| {
        explorer.problem.request.budget_bytes = budget_bytes;
        point(optimize::mended(&explorer.problem, &explorer.plans, &chosen).score)
    };
    let most = under(request.budget_bytes.saturating_mul(4).max(advice.smallest_left_out.unwrap_or(0)));
    points.extend([1, 2, 4, 6, 8, 11, 14].map(|sixteenths| under(most.0 / 16 * sixteenths)).into_iter().chain([most]));
    points.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
    points.dedup_by(|later, earlier| later.1 <= earlier.1);
    (advice, points)
}

fn advise<'a>(explorer: &mut Explorer<'a>, strategy: Strategy<'a>) -> Advice {
    let request = explorer.problem.request;
    let incumbents = explorer.admit_incumbents();
    let mut chosen = match strategy {
        Strategy::Search => choose::by_search(explorer, &incumbents),
        Strategy::Proposal(guide) => explorer.proposal_of(guide),
        Strategy::Both(guide) => choose::with_guide(explorer, guide, &incumbents),
    };
    let smallest_left_out = optimize::smallest_left_out(Selection::of(&explorer.problem, &explorer.plans, &chosen));
    let mut displaces = false;
    if !incumbents.is_empty() {
        let modest = choose::modest_change(explorer, &incumbents, &chosen);
        displaces = modest.is_none();
        chosen = modest.unwrap_or_else(|| choose::with_fewer_builds(explorer, &incumbents, &chosen));
    }
    let plans = explorer.settle(&mut chosen);
    let selection = Selection::of(&explorer.problem, &explorer.plans, &chosen);
    Advice {
        choices: describe(request, explorer, &chosen, &plans),
        recipe: Recipe::of(explorer, &chosen),
        prices: plans.iter().map(|plan| plan.price).collect(),
        least_times: explorer.plans.iter().map(plans::KnownPlans::least_time).collect(),
        weighted_time_left: 1.0 - selection.score.value / explorer.problem.whole_value().max(1e-9),
        smallest_left_out: optimize::smallest_left_out(selection).or(smallest_left_out),
        displaces,
        is_known: explorer.is_recalled.clone(),
        planner_calls: explorer.calls,
        timed_out: explorer.planner.out_of_time(),
    }
}

fn describe(request: Request, explorer: &Explorer, chosen: &[CandidateId], plans: &[Plan]) -> Vec<Choice> {
    let problem = &explorer.problem;
    let calibration = problem.calibration;
    let statements = request.statements;
    let total = problem.milliseconds();
    let saved = |help: &Help| statements[help.statement].calls * (help.ms_before - help.ms_after);
    let help = |statement: usize| Help {
        statement,
        ms_before: calibration.predict(&statements[statement], statements[statement].price),
        ms_after: calibration.predict(&statements[statement], plans[statement].price),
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
