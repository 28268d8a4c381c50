//! Every plan that the planner has given for a statement.

use rustc_hash::FxHashSet;

use super::{CandidateId, Plan};
use crate::workload::Price;

pub struct KnownPlans {
    /// Cheapest first. The last uses no candidate, so every set allows at least that one.
    pub by_cost: Vec<Plan>,
    /// What was offered, and the plan that came back.
    pub answers: Vec<(Vec<CandidateId>, Plan)>,
    /// The `uses` of those in `by_cost` that the planner has not confirmed.
    guessed: FxHashSet<Vec<CandidateId>>,
}

impl KnownPlans {
    pub fn new(present: Price) -> Self {
        let plan = Plan { price: present, uses: Vec::new() };
        Self { by_cost: vec![plan.clone()], answers: vec![(Vec::new(), plan)], guessed: FxHashSet::default() }
    }

    /// Taking away indexes that a plan does not use leaves it the best. `offered` is sorted.
    pub fn recall(&self, offered: &[CandidateId]) -> Option<&Plan> {
        let applies = |(then, plan): &&(Vec<_>, Plan)| is_subset(&plan.uses, offered) && is_subset(offered, then);
        let is_open = self.guessed.contains(&self.best_within(offered).uses);
        self.answers.iter().rev().find(applies).filter(|_| !is_open).map(|answer| &answer.1)
    }

    /// The cheapest known plan that the sorted `offered` allows.
    pub fn best_within(&self, offered: &[CandidateId]) -> &Plan {
        self.by_cost.iter().find(|plan| is_subset(&plan.uses, offered)).unwrap_or(self.present())
    }

    /// Returns the plan as kept, and whether it was new.
    pub fn record(&mut self, offered: Vec<CandidateId>, mut plan: Plan) -> (Plan, bool) {
        if plan.uses.is_empty() {
            // Statistics on an offered expression can move the estimates, but the time stays.
            plan = self.present().clone();
        }
        // A guess that costs more stays, as what the statement falls back on.
        let is_refuted = |known: &Plan| {
            is_subset(&known.uses, &offered) && (known.price.cost <= plan.price.cost || known.uses == plan.uses)
        };
        self.by_cost.retain(|known| !(is_refuted(known) && self.guessed.remove(&known.uses)));
        let new = self.insert(plan.clone());
        self.answers.push((offered, plan.clone()));
        (plan, new)
    }

    /// Keeps a plan that the planner has not given, until an answer refutes it. Returns whether it was new.
    pub fn guess(&mut self, plan: Plan) -> bool {
        let new = self.insert(plan.clone());
        self.guessed.extend(new.then_some(plan.uses));
        new
    }

    pub fn drop_guesses(&mut self) {
        self.by_cost.retain(|known| !self.guessed.remove(&known.uses));
    }

    fn insert(&mut self, plan: Plan) -> bool {
        // Statistics on an expression can raise the cost of a plan that the planner really prefers.
        let rank = |plan: &Plan| plan.price.cost.min(self.present().price.cost.next_down());
        let place = self.by_cost[..self.by_cost.len() - 1].partition_point(|known| rank(known) <= rank(&plan));
        let new = !self.by_cost.iter().any(|known| known.uses == plan.uses);
        if new {
            self.by_cost.insert(place, plan);
        }
        new
    }

    fn present(&self) -> &Plan {
        &self.by_cost[self.by_cost.len() - 1]
    }
}

fn is_subset(part: &[CandidateId], whole: &[CandidateId]) -> bool {
    part.len() <= whole.len() && part.iter().all(|id| whole.binary_search(id).is_ok())
}
