//! Alternates between asking the planner and choosing a set.

use itertools::Itertools;

use super::explore::Explorer;
use super::plans::KnownPlans;
use super::selection::Selection;
use super::{CandidateId, Guide, Problem, WORTH_A_CHANGE, optimize};

/// The planner is asked about the best set so far in at most this many rounds.
const MOST_ROUNDS: usize = 3;
/// The planner checks the set that was chosen on known plans at most this many times.
const MOST_CHECKS: usize = 5;
const MOST_REPAIRS: usize = 4;
/// Another check must promise this share of the weighted time that is still at stake.
const WORTH_A_CHECK: f64 = 0.02;
/// At most this share of the weighted time that is left is given up, in all, so that incumbents need not be rebuilt.
const WORTH_FEWER_BUILDS: f64 = 0.02;

pub fn by_search(explorer: &mut Explorer, start: &[CandidateId]) -> Vec<CandidateId> {
    let chosen = explored(explorer, start);
    checked(explorer, chosen, (f64::MIN, Vec::new())).1
}

/// Under a new set, the planner may pick a plan that no one has seen, and a slower one. So it is asked about each
/// choice, which is then made again. `best` is the value and the members of the best set that has been checked.
fn checked(
    explorer: &mut Explorer,
    mut chosen: Vec<CandidateId>,
    mut best: (f64, Vec<CandidateId>),
) -> (f64, Vec<CandidateId>) {
    for _ in 0..MOST_CHECKS {
        let recalled = explorer.recalled_count();
        chosen = without_surprises(explorer, chosen);
        explorer.settle(&mut chosen);
        let reached = value(explorer, &chosen);
        if reached > best.0 {
            best = (reached, chosen.clone());
        }
        if explorer.planner.out_of_time() {
            break;
        }
        explorer.probe_last_gains(&chosen);
        let is_outdated = explorer.recalled_count() < recalled;
        let least = best.0 + WORTH_A_CHECK * time_at_stake(explorer, best.0);
        chosen = if is_outdated { explored(explorer, &chosen) } else { best_set(explorer, &chosen) };
        if value(explorer, &chosen) <= least {
            break;
        }
    }
    best
}

/// Plans the statements under a set, and repairs it, until their plans are as good as the known ones promised.
fn without_surprises(explorer: &mut Explorer, mut set: Vec<CandidateId>) -> Vec<CandidateId> {
    for _ in 0..MOST_REPAIRS {
        let promised = value(explorer, &set);
        explorer.plans_under(&set);
        if value(explorer, &set) >= promised - WORTH_A_CHECK * time_at_stake(explorer, promised) {
            break;
        }
        set = optimize::repaired(&explorer.problem, &explorer.plans, &set);
    }
    set
}

fn explored(explorer: &mut Explorer, start: &[CandidateId]) -> Vec<CandidateId> {
    explorer.probe_each_statement();
    if !start.is_empty() {
        explorer.plans_under(start);
        explorer.probe_around(start);
    }
    let mut chosen = best_set(explorer, start);
    for _ in 0..MOST_ROUNDS {
        // Recalled statements are spared the planner until the end.
        if explorer.recalled_count() == 0 {
            chosen = without_surprises(explorer, chosen);
        }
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

pub fn with_guide<'a>(
    explorer: &mut Explorer<'a>,
    guide: &'a dyn Guide,
    incumbents: &[CandidateId],
) -> Vec<CandidateId> {
    explorer.follow(guide);
    let mut found = explored(explorer, incumbents);
    if explorer.planner.out_of_time() {
        return found;
    }
    let mut best = (f64::MIN, Vec::new());
    if explorer.recalled_count() == 0 {
        explorer.settle(&mut found);
        best = (value(explorer, &found), found.clone());
    }
    let proposal = explorer.proposal_of(guide);
    explorer.probe_around(&proposal);
    let improved = best_set(explorer, &proposal);
    let chosen = if value(explorer, &improved) > value(explorer, &found) { improved } else { found };
    let best = checked(explorer, chosen, best);
    let tried = guide.tried().map(|recipe| recipe.follow(explorer)).unwrap_or_default();
    // A set that was timed is worth more than one that only looks a little better.
    let least = best.0 - WORTH_A_CHANGE * time_left(&explorer.problem, best.0);
    if tried.is_empty() {
        return best.1;
    }
    let mended = mend(explorer, tried);
    if value(explorer, &mended) >= least { mended } else { best.1 }
}

fn mend(explorer: &mut Explorer, mut set: Vec<CandidateId>) -> Vec<CandidateId> {
    for _ in 0..MOST_ROUNDS {
        explorer.plans_under(&set);
        set = optimize::mended(&explorer.problem, &explorer.plans, &set).members();
    }
    explorer.settle(&mut set);
    set
}

/// Returns the incumbents with what fits beside them, or `None` if `best` is so much faster that it is worth the churn.
pub fn modest_change(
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

    (gain.milliseconds - gain.upkeep <= WORTH_A_CHANGE * (problem.milliseconds() - kept.milliseconds).max(0.0))
        .then_some(modest)
}

/// Returns `best`, with an incumbent back in the place of each new index on its table that is hardly better.
pub fn with_fewer_builds(explorer: &Explorer, incumbents: &[CandidateId], best: &[CandidateId]) -> Vec<CandidateId> {
    let problem = &explorer.problem;
    let table = |id: CandidateId| problem.candidates[id].table;
    let mut selection = Selection::of(problem, &explorer.plans, best);
    let least = selection.score.value - WORTH_FEWER_BUILDS * time_left(problem, selection.score.value);
    let newcomers = best.iter().copied().filter(|id| !incumbents.contains(id)).into_group_map_by(|&id| table(id));
    for &held in incumbents {
        for &new in newcomers.get(&table(held)).into_iter().flatten() {
            if selection.contains(held) || !selection.contains(new) {
                continue;
            }
            // The others are added again, since some may have been of use only with the one that goes.
            let swapped = selection.members().into_iter().map(|id| if id == new { held } else { id }).collect_vec();
            let mark = selection.mark();
            selection.remove(new);
            selection.add(&swapped);
            if !selection.contains(held) || selection.overspent() || selection.score.value < least {
                selection.roll_back(mark);
            }
        }
    }
    selection.members()
}

fn best_set(explorer: &mut Explorer, start: &[CandidateId]) -> Vec<CandidateId> {
    optimize::best_set(&explorer.problem, &explorer.plans, start, &mut || explorer.planner.out_of_time())
}

fn value(explorer: &Explorer, set: &[CandidateId]) -> f64 {
    Selection::of(&explorer.problem, &explorer.plans, set).score.value
}

/// Returns the weighted time that a set of this value leaves.
fn time_left(problem: &Problem, value: f64) -> f64 {
    (problem.whole_value() - value).max(0.0)
}

/// Returns what a set of this value leaves to gain. A slow statement that no index helps has no part in it.
fn time_at_stake(explorer: &Explorer, value: f64) -> f64 {
    let most = |(number, known): (usize, &KnownPlans)| explorer.problem.score_of_plan(number, known.least_time()).value;
    (explorer.plans.iter().enumerate().map(most).sum::<f64>() - value).max(0.0)
}
