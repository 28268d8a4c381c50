//! Finds the best set that the known plans allow. It chooses greedily by value per byte, then perturbs and refills the
//! set.

use std::collections::BinaryHeap;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::CandidateId;
use super::plans::KnownPlans;
use super::problem::Problem;
use super::selection::{Mark, Score, Selection};

const PERTURBATIONS: usize = 24;

/// The indexes of a bundle are added in one step, because a plan needs them all.
pub type Bundle = Vec<CandidateId>;

pub fn best_set(
    problem: &Problem,
    plans: &[KnownPlans],
    start: &[CandidateId],
    out_of_time: &mut dyn FnMut() -> bool,
) -> Vec<CandidateId> {
    let starts = [start, &[]].into_iter().dedup();
    let mut selection = starts
        .map(|members| mended(problem, plans, members))
        .reduce(|kept, fresh| if fresh.score.value > kept.score.value { fresh } else { kept })
        .unwrap_or_else(|| Selection::of(problem, plans, &[]));

    let mut random = fastrand::Rng::with_seed(selection.members().len() as u64);
    let mut wanted = left_out(&mut selection);
    for round in (0..PERTURBATIONS).take_while(|_| !out_of_time()) {
        let (before, mark, members) = (selection.score, selection.mark(), selection.members());
        // Greedy choice misses a large index that is worth several small ones, and the other way round.
        let excluded = if let Some(bundle) = wanted.pop_if(|_| round % 4 != 3) {
            selection.add(&bundle);
            shrink(&mut selection, &bundle);
            Vec::new()
        } else {
            let count = 1 + random.usize(..3);
            let removed = random.choose_multiple(members.iter().copied(), count);
            removed.iter().for_each(|&id| selection.remove(id));
            removed
        };
        refill_or_undo(&mut selection, &excluded, mark, before);
    }
    selection.members()
}

/// Works like `mended`, and also tries to do without each index that some statement misuses.
pub fn repaired(problem: &Problem, plans: &[KnownPlans], start: &[CandidateId]) -> Vec<CandidateId> {
    let mut selection = mended(problem, plans, start);
    // The other users of a misused index may do nearly as well with others, which no single step shows.
    for id in selection.misused() {
        let (before, mark, index) = (selection.score, selection.mark(), &problem.candidates[id].index);
        let alike = problem
            .candidates_on(index.table)
            .iter()
            .filter(|&&it| problem.candidates[it].index.keys[0] == index.keys[0]);
        let alike = alike.copied().collect_vec();
        alike.iter().for_each(|&id| selection.remove(id));
        refill_or_undo(&mut selection, &alike, mark, before);
    }
    selection.members()
}

fn refill_or_undo(selection: &mut Selection, excluded: &[CandidateId], mark: Mark, before: Score) {
    improve(selection, excluded);
    if selection.overspent() || selection.score.value <= before.value * (1.0 + 1e-12) {
        selection.roll_back(mark);
    } else {
        improve(selection, &[]);
    }
}

/// Works like `grown`, and also drops the members that do not pay.
pub fn mended<'a>(problem: &'a Problem, plans: &'a [KnownPlans], start: &[CandidateId]) -> Selection<'a> {
    let mut selection = Selection::of(problem, plans, start);
    shrink(&mut selection, &[]);
    improve(&mut selection, &[]);
    selection
}

/// Returns `start` with whatever pays and fits beside it. A member goes only if it is left unused or the budget is too
/// small.
pub fn grown(problem: &Problem, plans: &[KnownPlans], start: &[CandidateId]) -> Vec<CandidateId> {
    let mut selection = Selection::of(problem, plans, start);
    shrink(&mut selection, &[]);
    fill(&mut selection, &[]);
    selection.members()
}

pub fn smallest_left_out(mut selection: Selection) -> Option<u64> {
    gains(&mut selection).iter().filter(|(_, gain)| gain.pays()).map(|(_, gain)| gain.bytes.max(0) as u64).min()
}

/// Returns what each bundle would add to the selection, whether or not the bundle fits.
fn gains(selection: &mut Selection) -> Vec<(Bundle, Score)> {
    let priced = bundles(selection).into_iter().map(|bundle| (selection.trial(|it| it.add(&bundle)), bundle));
    priced.map(|(gain, bundle)| (bundle, gain)).collect()
}

/// Drops the members that do not pay.
pub fn prune(selection: &mut Selection) {
    loop {
        let before = selection.members();
        for &id in &before {
            if selection.contains(id) && !selection.contribution(id).pays() {
                selection.remove(id);
            }
        }
        if selection.members() == before {
            return;
        }
    }
}

fn bundles(selection: &Selection) -> Vec<Bundle> {
    let mut seen = FxHashSet::default();
    let mut bundles = Vec::new();
    let mut missing = Bundle::new();
    for (known, &current) in selection.plans.iter().zip(&selection.current) {
        for plan in &known.by_cost[..current] {
            missing.clear();
            missing.extend(plan.uses.iter().filter(|&&id| !selection.contains(id)));
            if !seen.contains(&missing) {
                seen.insert(missing.clone());
                bundles.push(missing.clone());
            }
        }
    }
    bundles
}

/// Returns the bundles that pay and would fit the budget alone. Read from the end, they are by turns the best for their
/// size and the best outright. Each ranking keeps only the first of the bundles that share their largest index.
fn left_out(selection: &mut Selection) -> Vec<Bundle> {
    let problem = selection.problem;
    let mut paying = gains(selection);
    paying.retain(|(_, gain)| gain.pays() && gain.bytes.max(0) as u64 <= problem.request.budget_bytes);
    let ranked = |merit: fn(Score) -> f64| {
        let sorted = paying.iter().sorted_by(|a, b| merit(b.1).total_cmp(&merit(a.1))).map(|(bundle, _)| bundle);
        sorted.unique_by(|bundle| bundle.iter().copied().max_by_key(|&id| problem.candidates[id].bytes))
    };
    let mut wanted = ranked(Score::density)
        .interleave(ranked(|gain| gain.value))
        .unique()
        .take(PERTURBATIONS)
        .cloned()
        .collect_vec();
    wanted.reverse();
    wanted
}

fn improve(selection: &mut Selection, excluded: &[CandidateId]) {
    // A second pass spends what the pruning freed, and tries the bundles that the first made smaller.
    for _ in 0..2 {
        prune(selection);
        if !fill(selection, excluded) {
            return;
        }
    }
    prune(selection);
}

/// Returns whether anything was added. Gains mostly shrink as the set grows, so only the leader is priced again.
fn fill(selection: &mut Selection, excluded: &[CandidateId]) -> bool {
    // The bits of positive floats order as the floats do.
    let rank = |selection: &mut Selection, bundle: &[CandidateId]| {
        let mut fits = false;
        let gain = selection.trial(|selection| {
            selection.add(bundle);
            fits = !selection.overspent();
        });
        (fits && gain.pays()).then(|| gain.density().to_bits())
    };
    let allowed = bundles(selection).into_iter().filter(|bundle| !bundle.iter().any(|id| excluded.contains(id)));
    let mut queue: BinaryHeap<_> = allowed.filter_map(|bundle| Some((rank(selection, &bundle)?, bundle))).collect();
    let mut added = false;
    while let Some((_, bundle)) = queue.pop() {
        match rank(selection, &bundle) {
            Some(now) if queue.peek().is_some_and(|next| next.0 > now) => queue.push((now, bundle)),
            Some(_) => {
                selection.add(&bundle);
                added = true;
            }
            None => {}
        }
    }
    added
}

/// Removes the members with the least value per byte until the set fits.
fn shrink(selection: &mut Selection, kept: &[CandidateId]) {
    while selection.overspent() {
        let others = selection.members().into_iter().filter(|id| !kept.contains(id));
        let densities = others.map(|id| (selection.contribution(id).density(), id));
        match densities.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, weakest)) => selection.remove(weakest),
            None => return,
        }
    }
}
