//! Answers the search's questions with the real planner.

use std::time::Instant;

use advisor::Index;
use advisor::search::{Advice, Answer, CandidateId, Measurement, Plan, Planner};
use itertools::Itertools;
use pgrx::pg_sys::Oid;

use super::workload::{Workload, is_past};
use crate::pg::report::Message;
use crate::pg::{catalog, sandbox};
use crate::whatif::{Definition, Hypothetical, Purpose, Scenario, WhatIfContext};

/// Decides which candidates may be built, and where.
pub trait CandidateFilter {
    /// Returns `None` to turn the candidate down.
    fn purpose(&self, definition: &Definition) -> Option<Purpose>;

    /// Leaves in `index` the tables that would get it, and returns the bytes that it takes of the budget.
    fn fit(&self, index: &mut Hypothetical) -> Option<u64>;
}

pub struct WhatIfPlanner<'a> {
    context: &'a mut WhatIfContext,
    pub workload: &'a Workload,
    filter: &'a dyn CandidateFilter,
    deadline: Option<Instant>,
    candidates: Vec<Hypothetical>,
    /// Holds each of `candidates` as the search gave it.
    indexes: Vec<Index>,
    /// Each failure is a position in the workload's sources, with the reason.
    failures: Vec<(usize, Message)>,
}

impl<'a> WhatIfPlanner<'a> {
    pub fn new(
        context: &'a mut WhatIfContext,
        workload: &'a Workload,
        filter: &'a dyn CandidateFilter,
        deadline: Option<Instant>,
    ) -> Self {
        Self { context, workload, filter, deadline, candidates: Vec::new(), indexes: Vec::new(), failures: Vec::new() }
    }

    /// Returns the index behind each of the advice's choices, and the statements that failed to plan on the way.
    pub fn finish(self, advice: &Advice) -> (Vec<Hypothetical>, Vec<(usize, Message)>) {
        let mut candidates = self.candidates.into_iter().map(Some).collect_vec();
        (advice.choices.iter().filter_map(|choice| candidates[choice.id].take()).collect(), self.failures)
    }

    pub fn index(&self, id: CandidateId) -> &Index {
        &self.indexes[id]
    }

    pub fn plan_uncorrected(&mut self, statement: usize, offered: &[CandidateId]) -> Option<Answer> {
        let indexes = offered.iter().map(|&id| &self.candidates[id]).collect_vec();
        let outcome = self.workload.plan(statement, Scenario::new(&indexes, &self.workload.hidden)).map(|plan| {
            let uses = offered.iter().copied().filter(|&id| plan.indexes.contains(&self.candidates[id].oid)).collect();
            Answer { plan: Plan { price: plan.price, uses }, work: plan.work }
        });
        outcome.map_err(|cause| self.failures.push((self.workload.origins[statement].source, cause))).ok()
    }

    /// Makes the candidate from its SQL, so that what is priced is what would be printed.
    fn make(&mut self, index: &Index, role: Oid) -> Option<(Hypothetical, Measurement)> {
        let table = Oid::from(index.table);
        let context = &mut *self.context;
        if catalog::relation(table).is_some_and(|row| catalog::is_own_schema(row.relnamespace)) {
            return None;
        }
        let resolve = || {
            let definition = Definition::of(index, table, &context.classes, &context.memory)?;
            Ok(self.filter.purpose(&definition).map(|purpose| (definition, purpose)))
        };
        let (definition, purpose) = sandbox::neutral(role, resolve).ok()??;
        let mut made = context.make(definition, role, "candidate", purpose).ok()?;
        let bytes = self.filter.fit(&mut made)?;
        let table_bytes = context.family(table).ok()?.bytes();
        let measurement = Measurement { bytes, table_bytes, entries_per_row: made.entries_per_row };
        Some((made, measurement))
    }
}

impl Planner for WhatIfPlanner<'_> {
    fn admit(&mut self, index: &Index, proposer: usize) -> Option<Measurement> {
        let (made, measurement) = self.make(index, self.workload.plannable(proposer).role())?;
        self.candidates.push(made);
        self.indexes.push(index.clone());
        Some(measurement)
    }

    fn plan(&mut self, statement: usize, offered: &[CandidateId]) -> Option<Answer> {
        let mut answer = self.plan_uncorrected(statement, offered)?;
        let uses = answer.plan.uses.iter().map(|&id| self.index(id));
        answer.plan.price = self.workload.corrected(statement, uses, answer.plan.price);
        Some(answer)
    }

    fn out_of_time(&mut self) -> bool {
        is_past(self.deadline)
    }
}
