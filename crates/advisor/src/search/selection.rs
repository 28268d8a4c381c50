//! Prices a set of candidates from known plans, and changes it step by step.

use itertools::Itertools;

use super::plans::KnownPlans;
use super::problem::{Problem, is_clearly_slower};
use super::{CandidateId, Plan};

/// A score compares a set with building nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The search maximises this value, which is the weighted time saved less upkeep.
    pub value: f64,
    /// This much time is saved, without weights.
    pub milliseconds: f64,
    pub upkeep: f64,
    /// The surplus is the sum of the logarithms of the speed-ups, less the members' minimum benefits.
    pub surplus: f64,
    pub bytes: i64,
}

impl Score {
    pub fn add(&mut self, other: Self, times: f64) {
        self.value += other.value * times;
        self.milliseconds += other.milliseconds * times;
        self.upkeep += other.upkeep * times;
        self.surplus += other.surplus * times;
        self.bytes += (other.bytes as f64 * times) as i64;
    }

    pub fn since(mut self, earlier: Self) -> Self {
        self.add(earlier, -1.0);
        self
    }

    /// Given a difference of scores, returns whether the change is a gain that exceeds its minimum benefit and, without
    /// any bonus, repays its upkeep.
    pub fn pays(self) -> bool {
        self.value > 0.0 && self.surplus > 0.0 && self.upkeep <= self.milliseconds.max(0.0)
    }

    pub fn density(self) -> f64 {
        self.value / self.bytes.max(1) as f64
    }
}

enum Edit {
    Toggled(CandidateId),
    Replanned { statement: usize, from: usize },
}

#[derive(Clone, Copy)]
struct Appearance {
    statement: u32,
    place: u32,
    /// The partner is the plan's largest other index. It is seldom a member, which spares a look at the rest.
    partner: u32,
}

#[derive(Clone, Copy)]
pub struct Mark {
    edits: usize,
    score: Score,
}

/// No member covers another, and every member is used by some statement's plan.
pub struct Selection<'a> {
    pub problem: &'a Problem<'a>,
    pub plans: &'a [KnownPlans],
    pub score: Score,
    /// Each statement gets the plan at this position in its `by_cost`.
    pub current: Vec<usize>,
    /// Holds the score of each plan in each statement's `by_cost`.
    plan_scores: Vec<Vec<Score>>,
    is_member: Vec<bool>,
    by_table: Vec<Vec<CandidateId>>,
    /// Lists, for each candidate, the plans that use it.
    appearances: Vec<Vec<Appearance>>,
    user_counts: Vec<u32>,
    maybe_unused: Vec<CandidateId>,
    journal: Vec<Edit>,
}

impl<'a> Selection<'a> {
    pub fn of(problem: &'a Problem<'a>, plans: &'a [KnownPlans], members: &[CandidateId]) -> Self {
        let count = problem.candidates.len();
        let mut appearances = vec![Vec::new(); count];
        for (statement, known) in plans.iter().enumerate() {
            for (place, plan) in known.by_cost.iter().enumerate() {
                for &id in &plan.uses {
                    let others = plan.uses.iter().copied().filter(|&other| other != id);
                    let partner = others.max_by_key(|&other| problem.candidates[other].bytes).unwrap_or(id) as u32;
                    appearances[id].push(Appearance { statement: statement as u32, place: place as u32, partner });
                }
            }
        }
        let scores = |(statement, known): (usize, &KnownPlans)| {
            known.by_cost.iter().map(|plan| problem.score_of_plan(statement, plan.price.time)).collect()
        };
        let mut selection = Self {
            problem,
            plans,
            score: Score::default(),
            current: plans.iter().map(|known| known.by_cost.len() - 1).collect(),
            plan_scores: plans.iter().enumerate().map(scores).collect(),
            is_member: vec![false; count],
            by_table: vec![Vec::new(); problem.tables.len()],
            appearances,
            user_counts: vec![0; count],
            maybe_unused: Vec::new(),
            journal: Vec::new(),
        };
        selection.add(members);
        selection
    }

    pub fn members(&self) -> Vec<CandidateId> {
        let mut members = self.by_table.concat();
        members.sort_unstable();
        members
    }

    pub fn contains(&self, id: CandidateId) -> bool {
        self.is_member[id]
    }

    /// Returns the statements that the members make clearly slower.
    pub fn slowed(&self) -> impl Iterator<Item = usize> {
        let statements = self.problem.request.statements;
        (0..statements.len()).filter(move |&it| is_clearly_slower(self.plan_of(it).price, statements[it].price))
    }

    /// Returns the members in those statements' plans.
    pub fn misused(&self) -> Vec<CandidateId> {
        self.slowed().flat_map(|statement| &self.plan_of(statement).uses).copied().unique().collect()
    }

    fn plan_of(&self, statement: usize) -> &Plan {
        &self.plans[statement].by_cost[self.current[statement]]
    }

    pub fn overspent(&self) -> bool {
        self.score.bytes > self.problem.request.budget_bytes.min(i64::MAX as u64) as i64
    }

    /// Adds indexes that may help only together. They replace the members that they cover or leave unused.
    pub fn add(&mut self, bundle: &[CandidateId]) {
        let candidates = &self.problem.candidates;
        for &id in bundle {
            let (index, table) = (&candidates[id].index, candidates[id].table);
            if self.is_member[id] || self.by_table[table].iter().any(|&member| candidates[member].index.covers(index)) {
                continue;
            }
            while let Some(&covered) = self.by_table[table].iter().find(|&&it| index.covers(&candidates[it].index)) {
                self.toggle(covered);
            }
            self.toggle(id);
            self.maybe_unused.push(id);
        }
        self.sweep();
    }

    pub fn remove(&mut self, id: CandidateId) {
        if self.is_member[id] {
            self.toggle(id);
            self.sweep();
        }
    }

    pub fn mark(&self) -> Mark {
        Mark { edits: self.journal.len(), score: self.score }
    }

    pub fn roll_back(&mut self, mark: Mark) {
        while self.journal.len() > mark.edits {
            match self.journal.pop() {
                Some(Edit::Toggled(id)) => self.flip(id),
                Some(Edit::Replanned { statement, from }) => self.switch_plan(statement, from),
                None => {}
            }
        }
        self.maybe_unused.clear();
        self.score = mark.score;
    }

    /// Returns what a change would do to the score, and rolls the change back.
    pub fn trial(&mut self, change: impl FnOnce(&mut Self)) -> Score {
        let mark = self.mark();
        change(self);
        let difference = self.score.since(mark.score);
        self.roll_back(mark);
        difference
    }

    /// Returns what a member adds to the score of the rest.
    pub fn contribution(&mut self, id: CandidateId) -> Score {
        Score::default().since(self.trial(|selection| selection.remove(id)))
    }

    fn toggle(&mut self, id: CandidateId) {
        let candidate = &self.problem.candidates[id];
        let upkeep_before = self.problem.upkeep(candidate.table, &self.by_table[candidate.table]);
        self.flip(id);
        self.journal.push(Edit::Toggled(id));
        let upkeep = self.problem.upkeep(candidate.table, &self.by_table[candidate.table]) - upkeep_before;
        let joined = self.is_member[id];
        let sign = if joined { 1 } else { -1 };
        self.score.value -= upkeep;
        self.score.upkeep += upkeep;
        self.score.surplus -= self.problem.min_benefit(id, &self.by_table[candidate.table]) * sign as f64;
        self.score.bytes += candidate.bytes as i64 * sign;

        for appearance in 0..self.appearances[id].len() {
            let Appearance { statement, place, partner } = self.appearances[id][appearance];
            let (statement, place) = (statement as usize, place as usize);
            if joined
                && self.is_member[partner as usize]
                && place < self.current[statement]
                && self.allows(statement, place)
            {
                self.replan(statement, place);
            } else if !joined && place == self.current[statement] {
                let last = self.plans[statement].by_cost.len() - 1;
                self.replan(statement, (place..last).find(|&next| self.allows(statement, next)).unwrap_or(last));
            }
        }
    }

    fn flip(&mut self, id: CandidateId) {
        self.is_member[id] ^= true;
        let neighbours = &mut self.by_table[self.problem.candidates[id].table];
        if self.is_member[id] { neighbours.push(id) } else { neighbours.retain(|&member| member != id) }
    }

    fn allows(&self, statement: usize, place: usize) -> bool {
        self.plans[statement].by_cost[place].uses.iter().all(|&id| self.is_member[id])
    }

    fn replan(&mut self, statement: usize, place: usize) {
        let from = self.current[statement];
        let [before, after] = [from, place].map(|place| self.plan_scores[statement][place]);
        self.score.add(after.since(before), 1.0);
        self.journal.push(Edit::Replanned { statement, from });
        self.switch_plan(statement, place);
    }

    fn switch_plan(&mut self, statement: usize, place: usize) {
        let by_cost = &self.plans[statement].by_cost;
        by_cost[place].uses.iter().for_each(|&id| self.user_counts[id] += 1);
        for &id in &by_cost[std::mem::replace(&mut self.current[statement], place)].uses {
            self.user_counts[id] -= 1;
            if self.user_counts[id] == 0 {
                self.maybe_unused.push(id);
            }
        }
    }

    fn sweep(&mut self) {
        while let Some(id) = self.maybe_unused.pop() {
            if self.is_member[id] && self.user_counts[id] == 0 {
                self.toggle(id);
            }
        }
    }
}
