//! Keeps every plan that the planner has given for a statement.

use rustc_hash::FxHashSet;

use super::{CandidateId, Plan};
use crate::workload::Price;

pub struct KnownPlans {
    /// The cheapest plan comes first. The last uses no candidate, so every set allows at least that one.
    pub by_cost: Vec<Plan>,
    /// Each answer pairs the offered candidates with the plan that came back.
    pub answers: Vec<(Vec<CandidateId>, Plan)>,
    /// Holds the `uses` of the plans in `by_cost` that the planner has not confirmed.
    guessed: FxHashSet<Vec<CandidateId>>,
}

impl KnownPlans {
    pub fn new(present: Price) -> Self {
        let plan = Plan { price: present, uses: Vec::new() };
        Self { by_cost: vec![plan.clone()], answers: vec![(Vec::new(), plan)], guessed: FxHashSet::default() }
    }

    /// Returns the planner's answer for the sorted `offered`, if an earlier answer implies it. A plan stays the best
    /// when indexes that it does not use are taken away.
    pub fn recall(&self, offered: &[CandidateId]) -> Option<&Plan> {
        let applies = |(then, plan): &&(Vec<_>, Plan)| is_subset(&plan.uses, offered) && is_subset(offered, then);
        if self.guessed.contains(&self.best_within(offered).uses) {
            return None;
        }
        self.answers.iter().rev().find(applies).map(|answer| &answer.1)
    }

    /// Returns the cheapest known plan that the sorted `offered` allows.
    pub fn best_within(&self, offered: &[CandidateId]) -> &Plan {
        self.by_cost.iter().find(|plan| is_subset(&plan.uses, offered)).unwrap_or(self.present())
    }

    pub fn least_time(&self) -> f64 {
        self.by_cost.iter().map(|plan| plan.price.time).fold(f64::INFINITY, f64::min)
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
        // The planner takes costs within a hundredth as equal, and then goes by order. If it has once passed over a
        // plan for a slower one, it is expected to do so again.
        let (expected, mut ranked) = (self.best_within(&offered).price, plan.clone());
        if !plan.uses.is_empty() && expected.cost <= plan.price.cost && expected.time < plan.price.time {
            ranked.price.cost = expected.cost.next_down();
            self.by_cost.retain(|known| known.uses != plan.uses);
        }
        let new = self.insert(ranked);
        self.answers.push((offered, plan.clone()));
        (plan, new)
    }

    /// Keeps a plan that the planner has not given, until an answer refutes it. Returns whether it was new.
    pub fn guess(&mut self, plan: Plan) -> bool {
        let new = self.insert(plan.clone());
        if new {
            self.guessed.insert(plan.uses);
        }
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
