//! Every plan that the planner has given for a statement.

use super::{CandidateId, Plan};
use crate::workload::Price;

pub struct KnownPlans {
    /// Cheapest first. The last uses no candidate, so every set allows at least that one.
    pub by_cost: Vec<Plan>,
    /// What was offered, and the plan that came back.
    answers: Vec<(Vec<CandidateId>, Plan)>,
}

impl KnownPlans {
    pub fn new(present: Price) -> Self {
        let plan = Plan { price: present, uses: Vec::new() };
        Self { by_cost: vec![plan.clone()], answers: vec![(Vec::new(), plan)] }
    }

    /// Taking away indexes that a plan does not use leaves it the best. `offered` is sorted.
    pub fn recall(&self, offered: &[CandidateId]) -> Option<&Plan> {
        let applies = |(then, plan): &&(Vec<_>, Plan)| is_subset(&plan.uses, offered) && is_subset(offered, then);
        self.answers.iter().rev().find(applies).map(|answer| &answer.1)
    }

    /// The cheapest known plan that the sorted `offered` allows.
    pub fn best_within(&self, offered: &[CandidateId]) -> &Plan {
        self.by_cost.iter().find(|plan| is_subset(&plan.uses, offered)).unwrap_or(self.present())
    }

    /// Returns the plan as kept, and whether it was new.
    pub fn record(&mut self, offered: Vec<CandidateId>, mut plan: Plan) -> (Plan, bool) {
        let present = self.present();
        if plan.uses.is_empty() {
            // Statistics on an offered expression can move the estimates, but the time stays.
            plan = present.clone();
        }
        // They can also raise the cost of a plan that the planner really prefers.
        let rank = |plan: &Plan| plan.price.cost.min(present.price.cost.next_down());
        let place = self.by_cost[..self.by_cost.len() - 1].partition_point(|known| rank(known) <= rank(&plan));
        let new = !self.by_cost.iter().any(|known| known.uses == plan.uses);
        if new {
            self.by_cost.insert(place, plan.clone());
        }
        self.answers.push((offered, plan.clone()));
        (plan, new)
    }

    fn present(&self) -> &Plan {
        &self.by_cost[self.by_cost.len() - 1]
    }
}

fn is_subset(part: &[CandidateId], whole: &[CandidateId]) -> bool {
    part.len() <= whole.len() && part.iter().all(|id| whole.binary_search(id).is_ok())
}
