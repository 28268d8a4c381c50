//! Decides which questions to put to the planner.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::plans::KnownPlans;
use super::problem::{Problem, is_clearly_slower};
use super::selection::Selection;
use super::{CandidateId, Guide, Plan, Planner, Request, optimize};
use crate::candidates;
use crate::index::{Index, Method};
use crate::trie::IndexSet;
use crate::workload::Price;

/// Each step of `probe_smaller` offers only indexes of at most this share of the largest that the last plan picked.
const SHRINK_FACTOR: f64 = 0.6;
const MOST_SHRINK_STEPS: usize = 6;
/// A round has this many planner calls for each statement to try wider indexes in the place of members.
const REPLACING_CALLS: usize = 2;
/// A plan is guessed to cost this many times as much on a wider index.
const WIDER: f64 = 1.02;
const LEAST_NEAR_MISSES: usize = 10;

/// One statement may take this much of the planner's work in a round, so that a few large joins do not take most of the
/// time.
const WORK_PER_ROUND: u64 = 30_000;
const WORK_FOR_FIRST_ROUND: u64 = 80_000;
/// A statement is allowed this many planner calls in a round, however large its join.
const LEAST_CALLS: usize = 5;
/// A statement this near its best known plan is not offered more.
const NEAR_BEST: f64 = 1.05;

/// A plan that costs so many times what was recalled shows that the guide no longer knows the statement.
const OUTDATED: f64 = 3.0;

/// An allowance is what one statement may still spend in this round.
#[derive(Clone, Copy)]
struct Allowance {
    calls: usize,
    work: u64,
}

pub struct Explorer<'a> {
    pub problem: Problem<'a>,
    pub plans: Vec<KnownPlans>,
    pub planner: &'a mut dyn Planner,
    pub calls: usize,
    existing: IndexSet,
    /// An index that was turned down maps to `None`.
    ids: FxHashMap<Index, Option<CandidateId>>,
    /// Each statement proposed these candidates itself.
    proposed: Vec<Vec<CandidateId>>,
    unplannable: Vec<bool>,
    allowances: Vec<Allowance>,
    learned: bool,
    guide: Option<&'a dyn Guide>,
    /// A recalled statement takes its plans from the guide. Only `plans_under` asks the planner about it.
    pub is_recalled: Vec<bool>,
    first_unrecalled: CandidateId,
    /// Maps each candidate that first came from a merge to the pair that was merged.
    pub parents: FxHashMap<CandidateId, [CandidateId; 2]>,
}

impl<'a> Explorer<'a> {
    pub fn new(request: Request<'a>, planner: &'a mut dyn Planner) -> Self {
        Self {
            problem: Problem::new(request),
            plans: request.statements.iter().map(|statement| KnownPlans::new(statement.price)).collect(),
            planner,
            calls: 0,
            existing: request.existing.iter().map(|existing| existing.index.clone()).collect(),
            ids: FxHashMap::default(),
            proposed: vec![Vec::new(); request.statements.len()],
            unplannable: vec![false; request.statements.len()],
            allowances: Vec::new(),
            learned: false,
            guide: None,
            first_unrecalled: 0,
            parents: FxHashMap::default(),
            is_recalled: vec![false; request.statements.len()],
        }
    }

    pub fn follow(&mut self, guide: &'a dyn Guide) {
        self.guide = Some(guide);
        self.is_recalled = self.problem.request.statements.iter().map(|it| !it.scans.is_empty()).collect();
    }

    /// Returns the digest of the statement's own candidates, or `None` if the statement could not be planned.
    pub fn offer(&self, statement: usize) -> Option<u32> {
        if self.unplannable[statement] {
            return None;
        }
        let digests = self.proposed[statement].iter().map(|&id| self.problem.candidates[id].digest);
        Some(digests.fold(0, u32::wrapping_add))
    }

    pub fn recalled_count(&self) -> usize {
        self.is_recalled.iter().filter(|&&it| it).count()
    }

    /// Takes in the guide's plans that the newest candidates allow.
    pub fn recall(&mut self) {
        let first = std::mem::replace(&mut self.first_unrecalled, self.problem.candidates.len());
        let Some(guide) = self.guide else { return };
        if first >= self.problem.candidates.len() {
            return;
        }
        for statement in self.is_recalled.iter().positions(|&it| it) {
            // This call only acts on a cancel. Past a time limit, the recalled plans are still the best to choose by.
            self.planner.out_of_time();
            for plan in guide.recall(&self.problem, statement).into_iter().filter(|it| it.uses.last() >= Some(&first)) {
                self.learned |= self.plans[statement].guess(plan);
            }
        }
    }

    /// Returns the guide's proposal, sorted.
    pub fn proposal_of(&mut self, guide: &dyn Guide) -> Vec<CandidateId> {
        self.admit_all();
        let (members, calls) = guide.propose(&self.problem, self.planner);
        self.calls += calls;
        members.into_iter().sorted().collect()
    }

    /// Admits a statement's own candidates.
    pub fn admit_for(&mut self, statement: usize) -> Vec<CandidateId> {
        let scans = &self.problem.request.statements[statement].scans;
        let indexes = scans.iter().flat_map(candidates::for_scan).unique().collect_vec();
        self.proposed[statement] = indexes.into_iter().filter_map(|index| self.admit(index, statement)).collect();
        self.proposed[statement].clone()
    }

    /// Admits every statement's candidates without planning anything.
    pub fn admit_all(&mut self) {
        for statement in self.heaviest_tables_first() {
            self.admit_for(statement);
        }
    }

    /// Finds each statement's best plans, from the fastest to the leanest.
    pub fn probe_each_statement(&mut self) {
        self.allowances = vec![Allowance { calls: 2 * LEAST_CALLS, work: WORK_FOR_FIRST_ROUND }; self.plans.len()];
        for number in self.heaviest_tables_first() {
            let own = self.admit_for(number);
            self.is_recalled[number] &=
                self.guide.zip(self.offer(number)).is_some_and(|(it, offer)| it.knows(number, offer));
            if self.is_recalled[number] {
                continue;
            }
            let matching = |wanted: fn(&Index) -> bool| {
                own.iter().copied().filter(|&id| wanted(&self.problem.candidates[id].index)).collect_vec()
            };
            // Plain indexes are slower for one statement, but more often serve another too.
            let plain = matching(|index| index.include.is_empty() && index.predicate.is_empty());
            let single = matching(|index| index.stored().count() == 1 && index.predicate.is_empty());
            for offered in [&own, &plain, &single] {
                self.ask(number, offered.clone());
            }
            for offered in [single, plain, own] {
                self.probe_smaller(number, &[], offered);
            }
        }
        self.recall();
    }

    /// Admits the incumbents that some statement could use, and returns them sorted.
    pub fn admit_incumbents(&mut self) -> Vec<CandidateId> {
        let request = self.problem.request;
        let admitted = request.incumbents.iter().filter_map(|index| {
            let may_use = |&it: &usize| request.statements[it].may_use(index);
            let proposer = self.problem.readers_of(index.table).iter().copied().find(may_use)?;
            self.admit(index.clone(), proposer)
        });
        admitted.sorted().dedup().collect()
    }

    /// Asks about `chosen` and the sets next to it. Returns whether any answer was new.
    pub fn probe_around(&mut self, chosen: &[CandidateId]) -> bool {
        self.learned = false;
        let bases = self.usable_by_each(chosen);
        self.allow(LEAST_CALLS, WORK_PER_ROUND);
        for (number, base) in bases.iter().enumerate() {
            self.ask(number, base.clone());
        }
        let mut near_misses = self.near_misses(chosen);
        near_misses.truncate(2 * chosen.len().max(LEAST_NEAR_MISSES));
        for (number, (base, mut others)) in bases.iter().zip(self.usable_by_each(&near_misses)).enumerate() {
            if self.has_more_to_gain(number, base) {
                others.retain(|id| !self.proposed[number].contains(id));
                self.probe_smaller(number, base, self.proposed[number].clone());
                self.probe_smaller(number, base, others);
            }
            if let Some(plan) = self.ask(number, base.clone()) {
                for used in plan.uses {
                    self.ask(number, base.iter().copied().filter(|&id| id != used).collect());
                }
            }
        }
        let merges = self.merges(chosen, &near_misses[..near_misses.len() / 4]);
        self.try_as_replacements(&bases, merges.into_iter().interleave(near_misses));
        self.learned
    }

    /// Where a statement misuses a member, asks what it would do with a companion, and what that member's users would
    /// do without it. Asks the others what they would make of the budget that is left.
    pub fn probe_last_gains(&mut self, chosen: &[CandidateId]) {
        self.allow(LEAST_CALLS, WORK_PER_ROUND);
        let selection = Selection::of(&self.problem, &self.plans, chosen);
        let (misused, slowed) = (selection.misused(), selection.slowed().collect_vec());
        let room = self.problem.request.budget_bytes.saturating_sub(selection.score.bytes as u64);
        for (number, base) in self.usable_by_each(chosen).iter().enumerate() {
            let Plan { price, uses } = self.plans[number].best_within(base).clone();
            for &doubtful in uses.iter().filter(|id| misused.contains(id)) {
                let candidates = &self.problem.candidates;
                let start = |id: CandidateId| (candidates[id].table, &candidates[id].index.keys[0]);
                let others = self.proposed[number]
                    .iter()
                    .filter(|&&id| start(id) != start(doubtful) && candidates[id].index.include.is_empty());
                let without = base.iter().copied().filter(|&id| id != doubtful).collect_vec();
                let with_others = without.iter().chain(others).copied().collect();
                if self.ask(number, without).is_some_and(|plan| is_clearly_slower(plan.price, price)) {
                    self.ask(number, with_others);
                }
            }
            if slowed.contains(&number) {
                self.probe_smaller(number, base, self.proposed[number].clone());
            } else if self.has_more_to_gain(number, base) {
                let fitting = self.proposed[number].iter().filter(|&&id| self.problem.candidates[id].bytes <= room);
                self.ask(number, base.iter().chain(fitting).copied().collect());
            }
        }
    }

    /// Asks only whether one index could stand in for two of `chosen`. Returns whether any answer was new.
    pub fn probe_merges(&mut self, chosen: &[CandidateId]) -> bool {
        self.learned = false;
        self.allow(LEAST_CALLS, WORK_PER_ROUND);
        let merges = self.merges(chosen, &[]);
        self.try_as_replacements(&self.usable_by_each(chosen), merges.into_iter());
        self.learned
    }

    /// Tries each of `indexes` in place of the members that it covers. Once the calls for that are spent, it guesses
    /// that a statement keeps its plan on the wider index; otherwise one statement left unasked would rule that out.
    fn try_as_replacements(&mut self, bases: &[Vec<CandidateId>], indexes: impl Iterator<Item = CandidateId>) {
        let last_call = self.calls + REPLACING_CALLS * bases.len();
        for id in indexes {
            for number in self.possible_users(id) {
                let Plan { price, uses } = self.plans[number].best_within(&bases[number]).clone();
                let moved = self.extended(&uses, id);
                if moved.len() > uses.len() {
                    continue;
                }
                let extended = self.extended(&bases[number], id).into_iter().sorted().collect_vec();
                let is_known = self.plans[number].recall(&extended).is_some();
                if !is_known && (self.calls >= last_call || self.ask(number, extended).is_none()) {
                    let price = Price { cost: price.cost * WIDER, time: price.time * WIDER };
                    self.learned |=
                        self.plans[number].guess(Plan { price, uses: moved.into_iter().sorted().collect() });
                }
            }
        }
    }

    /// Returns each statement's plan under `chosen`: the planner's own while there is time, and then the best known.
    pub fn plans_under(&mut self, chosen: &[CandidateId]) -> Vec<Plan> {
        let bases = self.usable_by_each(chosen);
        self.allowances = vec![Allowance { calls: 1, work: 0 }; self.plans.len()];
        let plan = |(number, base): (usize, Vec<CandidateId>)| {
            self.ask(number, base.clone()).unwrap_or_else(|| self.plans[number].best_within(&base).clone())
        };
        bases.into_iter().enumerate().map(plan).collect()
    }

    /// Drops from `chosen` what the planner's own plans for it do not use or repay, and returns those plans.
    pub fn settle(&mut self, chosen: &mut Vec<CandidateId>) -> Vec<Plan> {
        loop {
            let plans = self.plans_under(chosen);
            let used = plans.iter().flat_map(|plan| plan.uses.iter().copied()).sorted().dedup().collect_vec();
            let mut selection = Selection::of(&self.problem, &self.plans, &used);
            optimize::prune(&mut selection);
            if selection.members() == *chosen {
                return plans;
            }
            *chosen = selection.members();
        }
    }

    /// Orders the statements so that the heavy ones have had their turn when time runs out. Those of one table come
    /// together, so that its sample is read once.
    fn heaviest_tables_first(&self) -> Vec<usize> {
        let problem = &self.problem;
        let time = |&it: &usize| problem.present_value(it);
        let tables = problem.tables.iter().map(|table| (table.readers.iter().map(time).sum::<f64>(), &table.readers));
        let tables = tables.sorted_by(|a, b| b.0.total_cmp(&a.0));
        let readers = tables.flat_map(|(_, readers)| readers.iter().sorted_by(|a, b| time(b).total_cmp(&time(a))));
        readers.copied().unique().collect()
    }

    fn has_more_to_gain(&self, statement: usize, base: &[CandidateId]) -> bool {
        let known = &self.plans[statement];
        known.best_within(base).price.time > known.least_time() * NEAR_BEST
    }

    fn allow(&mut self, calls: usize, work: u64) {
        let allowance =
            |&is_recalled| if is_recalled { Allowance { calls: 0, work: 0 } } else { Allowance { calls, work } };
        self.allowances = self.is_recalled.iter().map(allowance).collect();
    }

    fn admit(&mut self, index: Index, proposer: usize) -> Option<CandidateId> {
        if let Some(&id) = self.ids.get(&index) {
            return id;
        }
        if self.existing.covering(&index).is_some() || self.planner.out_of_time() {
            return None;
        }
        let id = match self.planner.admit(&index, proposer) {
            Some(measured) => Some(self.problem.add(index.clone(), proposer, measured)),
            None => self.substitute(&index, proposer),
        };
        self.ids.insert(index, id);
        id
    }

    /// Where values may be too long for a btree, equality can still go by a hash or a radix tree.
    fn substitute(&mut self, refused: &Index, proposer: usize) -> Option<CandidateId> {
        let ([key], Method::Btree) = (&refused.keys[..], refused.method) else { return None };
        let scans = self.problem.request.statements[proposer].scans.iter().filter(|scan| scan.table == refused.table);
        let mut conditions = scans.flat_map(|scan| scan.all_conditions());
        let equality = conditions.find(|it| it.operand == key.operand && it.key(Method::Hash).is_some())?;
        [Method::Hash, Method::SpGist].into_iter().find_map(|method| {
            let index = Index::new(refused.table, method, std::slice::from_ref(equality.key(method)?));
            self.admit(index.restricted_to(refused.predicate.clone()), proposer)
        })
    }

    fn ask(&mut self, statement: usize, mut offered: Vec<CandidateId>) -> Option<Plan> {
        offered.sort_unstable();
        offered.dedup();
        if let Some(plan) = self.plans[statement].recall(&offered) {
            return Some(plan.clone());
        }
        let Allowance { calls, work } = self.allowances[statement];
        // What was recalled is checked even when time is up.
        let is_late = self.planner.out_of_time() && !self.is_recalled[statement];
        if self.unplannable[statement] || (calls, work) == (0, 0) || is_late {
            return None;
        }
        self.calls += 1;
        let answer = self.planner.plan(statement, &offered);
        self.unplannable[statement] = answer.is_none();
        let expected = self.plans[statement].best_within(&offered).price.cost;
        if self.is_recalled[statement] && answer.as_ref().is_none_or(|it| it.plan.price.cost > expected * OUTDATED) {
            self.is_recalled[statement] = false;
            self.plans[statement].drop_guesses();
        }
        let answer = answer?;
        self.allowances[statement] =
            Allowance { calls: calls.saturating_sub(1), work: work.saturating_sub(answer.work) };
        let (plan, new) = self.plans[statement].record(offered, answer.plan);
        self.learned |= new;
        Some(plan)
    }

    /// Offers `extra` beside `base`, then ever smaller parts of it, and prices each index that was picked by itself.
    fn probe_smaller(&mut self, statement: usize, base: &[CandidateId], mut extra: Vec<CandidateId>) {
        let candidates = &self.problem.candidates;
        extra.retain(|&id| !base.iter().any(|&member| candidates[member].index.covers(&candidates[id].index)));
        for _ in 0..MOST_SHRINK_STEPS {
            let Some(plan) = self.ask(statement, [base, &extra].concat()) else { return };
            let picked = plan.uses.into_iter().filter(|id| !base.contains(id)).collect_vec();
            for &id in &picked {
                self.ask(statement, self.extended(base, id));
            }
            let bytes = |id: &CandidateId| self.problem.candidates[*id].bytes;
            let Some(largest) = picked.iter().map(bytes).max() else { return };
            let cap = ((largest as f64 * SHRINK_FACTOR) as u64).min(self.problem.request.budget_bytes);
            extra.retain(|id| bytes(id) <= cap);
        }
    }

    /// Returns `base` with one more index, in place of the members that the new one covers.
    fn extended(&self, base: &[CandidateId], id: CandidateId) -> Vec<CandidateId> {
        let index = |id: CandidateId| &self.problem.candidates[id].index;
        base.iter().copied().filter(|&member| !index(id).covers(index(member))).chain([id]).collect()
    }

    fn possible_users(&self, id: CandidateId) -> Vec<usize> {
        let candidate = &self.problem.candidates[id];
        let statements = self.problem.request.statements;
        let readers = self.problem.tables[candidate.table].readers.iter().copied();
        readers.filter(|&it| statements[it].may_use(&candidate.index)).collect()
    }

    pub fn usable_by_each(&self, chosen: &[CandidateId]) -> Vec<Vec<CandidateId>> {
        let mut usable = vec![Vec::new(); self.plans.len()];
        for &id in chosen {
            self.possible_users(id).into_iter().for_each(|statement| usable[statement].push(id));
        }
        usable
    }

    /// Returns the candidates outside `chosen` that promise the most for their size.
    fn near_misses(&self, chosen: &[CandidateId]) -> Vec<CandidateId> {
        let candidates = &self.problem.candidates;
        // Size does not keep a tiny index out, so being tinier still is no promise.
        let floor = 1 + chosen.iter().map(|&id| candidates[id].bytes).sum::<u64>() / 20;
        let mut best = FxHashMap::<CandidateId, f64>::default();
        for (statement, known) in self.plans.iter().enumerate() {
            let now = known.best_within(chosen).price.time;
            let mut own = FxHashMap::<CandidateId, f64>::default();
            for plan in known.by_cost.iter().filter(|plan| plan.price.time < now) {
                let missing = plan.uses.iter().filter(|id| chosen.binary_search(id).is_err()).collect_vec();
                let bytes: u64 = missing.iter().map(|&&id| candidates[id].bytes).sum();
                let [before, after] = [now, plan.price.time].map(|time| self.problem.weighted_time(statement, time));
                let density = (before - after) / (bytes + floor) as f64;
                for &id in missing {
                    own.entry(id).and_modify(|most| *most = most.max(density)).or_insert(density);
                }
            }
            own.into_iter().for_each(|(id, density)| *best.entry(id).or_default() += density);
        }
        let affordable = best.into_iter().filter(|(id, _)| candidates[*id].bytes <= self.problem.request.budget_bytes);
        affordable.sorted_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))).map(|(id, _)| id).collect()
    }

    /// Returns wider indexes that could each replace a member and either another member or one of `others`. The
    /// greatest saving of space comes first.
    fn merges(&mut self, chosen: &[CandidateId], others: &[CandidateId]) -> Vec<CandidateId> {
        let candidates = &self.problem.candidates;
        let by_table = chosen.iter().chain(others).copied().sorted_by_key(|&id| candidates[id].table);
        let by_table = by_table.chunk_by(|&id| candidates[id].table);
        let pairs =
            by_table.into_iter().flat_map(|(_, neighbours)| neighbours.collect_vec().into_iter().array_combinations());
        let pairs = pairs.filter(|[a, _]| chosen.binary_search(a).is_ok()).collect_vec();
        let saving = |[a, b]: [CandidateId; 2]| {
            let id = self.admit_merged([a, b])?;
            let [a, b, both] = [a, b, id].map(|id| self.problem.candidates[id].bytes);
            Some((Reverse((a + b).checked_sub(both)?), id))
        };
        let merged = pairs.into_iter().filter_map(saving).sorted().map(|(_, id)| id).unique().collect();
        self.recall();
        merged
    }

    pub fn admit_merged(&mut self, pair: [CandidateId; 2]) -> Option<CandidateId> {
        let candidates = &self.problem.candidates;
        let count = candidates.len();
        let both = candidates::merged(&candidates[pair[0]].index, &candidates[pair[1]].index)?;
        let id = self.admit(both, candidates[pair[0]].proposer)?;
        if id >= count {
            self.parents.insert(id, pair);
        }
        Some(id)
    }
}
