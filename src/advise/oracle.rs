//! Answers the search's questions with the real planner.

use std::time::Instant;

use advisor::Index;
use advisor::search::{Advice, Answer, CandidateId, Measurement, Plan, Planner};
use itertools::Itertools;
use pgrx::pg_sys::Oid;

use super::existing::Inventory;
use super::workload::{Workload, is_past};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::whatif::{Definition, Hypothetical, Purpose, Scenario, Workshop};

pub struct Oracle<'a> {
    workshop: &'a mut Workshop,
    workload: &'a Workload,
    inventory: &'a Inventory,
    deadline: Option<Instant>,
    candidates: Vec<Hypothetical>,
    /// Places in the workload's sources, with the reason.
    failures: Vec<(usize, Message)>,
}

impl<'a> Oracle<'a> {
    pub fn new(
        workshop: &'a mut Workshop,
        workload: &'a Workload,
        inventory: &'a Inventory,
        deadline: Option<Instant>,
    ) -> Self {
        Self { workshop, workload, inventory, deadline, candidates: Vec::new(), failures: Vec::new() }
    }

    /// The index behind each of the advice's choices, and the statements that stopped planning on the way.
    pub fn finish(self, advice: &Advice) -> (Vec<Hypothetical>, Vec<(usize, Message)>) {
        let mut candidates = self.candidates.into_iter().map(Some).collect_vec();
        (advice.choices.iter().filter_map(|choice| candidates[choice.id].take()).collect(), self.failures)
    }

    /// Through its SQL, so that what is priced is what would be printed.
    fn make(&mut self, index: &Index, role: Oid) -> Outcome<(Hypothetical, Measurement)> {
        let (table, workshop) = (Oid::from(index.table), &mut *self.workshop);
        let sql = format!("CREATE INDEX ON candidate {}", index.definition());
        let definition =
            sandbox::neutral(role, || Definition::resolve(&sql, Some(table), &workshop.classes, &workshop.memory))?;
        let mut made = workshop.make(definition, role, "candidate", Purpose::Advice)?;
        made.extents.retain(|&member, _| !self.inventory.has_attachable(member, &made.definition.index));
        let table_bytes = workshop.family(table)?.bytes();
        let measurement = Measurement { bytes: made.bytes(), table_bytes, entries_per_row: made.entries_per_row };
        Ok((made, measurement))
    }
}

impl Planner for Oracle<'_> {
    fn admit(&mut self, index: &Index, proposer: usize) -> Option<Measurement> {
        let made = self.make(index, self.workload.plannable(proposer).role());
        let (made, measurement) = made.ok()?;
        self.candidates.push(made);
        Some(measurement)
    }

    fn plan(&mut self, statement: usize, offered: &[CandidateId]) -> Option<Answer> {
        let indexes = offered.iter().map(|&id| &self.candidates[id]).collect_vec();
        let outcome = self.workload.plannable(statement).plan(Scenario::new(&indexes, &[]), |planned| {
            let used = planned.indexes();
            let uses = offered.iter().copied().filter(|&id| used.contains(&self.candidates[id].oid)).collect();
            Ok(Answer { plan: Plan { price: planned.price(), uses }, work: planned.work })
        });
        outcome.map_err(|cause| self.failures.push((self.workload.origins[statement].source, cause))).ok()
    }

    fn out_of_time(&mut self) -> bool {
        is_past(self.deadline)
    }
}
