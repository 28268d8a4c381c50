//! Decides which of the worker's indexes go after a review, and why.

use advisor::Index;
use itertools::Itertools;
use rustc_hash::FxHashSet;
use tuning::drift::Drift;
use tuning::room::{self, Spare};

use super::ledger::{IndexState, LedgerRow};
use super::owned::Owned;
use super::plan::{ChangePlan, PlannedBuild};
use super::review::Review;

pub struct Retirement {
    pub index: Owned,
    pub reason: String,
    pub is_for_room: bool,
    /// This is set if the index's statements need it until a build of this plan has taken over.
    pub awaits_successor: bool,
    /// This is set if another index can do all that this one does.
    pub is_covered: bool,
}

impl Retirement {
    pub fn new(index: &Owned, reason: String) -> Self {
        Self { index: index.clone(), reason, is_for_room: false, awaits_successor: false, is_covered: false }
    }
}

impl Review<'_> {
    pub fn retire(&self, plan: &mut ChangePlan, rows: &[LedgerRow], displaces: bool, drift: Drift) {
        let scope = &self.scope;
        let chosen = self.chosen.iter().flat_map(|index| {
            index
                .extents
                .keys()
                .filter_map(|&table| Some((scope.incumbent(table, &index.definition.index)?, &index.definition.index)))
        });
        let chosen = chosen.collect_vec();
        let is_spare = |it: &&Owned| {
            self.workload.hidden.contains(&it.oid)
                && !scope.protected.contains(&it.oid)
                && chosen.iter().all(|(kept, _)| kept.oid != it.oid)
        };
        let row = |index: &Owned| rows.iter().find(|row| row.name == index.name);
        let is_in_use = |index: &Owned| plan.users.contains_key(&index.oid);
        let needless = |index: &Owned| {
            let served = &scope.state.indexes.get(&index.name)?.serves;
            let definition = &scope.incumbents_on(index.table).find(|it| it.1.oid == index.oid)?.0;
            let are_all_reviewed = !served.is_empty() && served.iter().all(|id| self.ids.contains(id));
            let successors = chosen.iter().filter(|(it, _)| {
                it.table == index.table && row(it).is_some_and(|row| row.state == IndexState::Active)
            });
            let covering = successors
                .clone()
                .find(|(_, wider)| Index { table: definition.table, ..(*wider).clone() }.covers(definition));
            let has_its_statements = |(other, _): &&(&Owned, _)| {
                other.oid.to_u32() > index.oid.to_u32()
                    && plan.users.get(&other.oid).is_some_and(|users| served.is_subset(users))
            };
            let replacement =
                if are_all_reviewed && !is_in_use(index) { successors.clone().find(has_its_statements) } else { None };
            let reason = match covering.or(replacement) {
                Some((other, _)) => format!("{} has taken over its statements.", other.name),
                None if displaces && are_all_reviewed && is_in_use(index) => "It costs more than it saves.".into(),
                None => return None,
            };
            Some(Retirement { is_covered: covering.is_some(), ..Retirement::new(index, reason) })
        };
        // A predecessor waits for the review after its successor's trial.
        let is_quiet = plan.builds.is_empty() && (displaces || !drift.may_be_noise());
        let (mut retirements, mut spares) = (Vec::new(), Vec::new());
        for index in scope.snapshot.own.iter().filter(is_spare) {
            match needless(index) {
                Some(retirement) if is_quiet => retirements.push(retirement),
                _ => spares.push(index),
            }
        }

        let freed: u64 = retirements.iter().map(|it| it.index.bytes).sum();
        let needed = plan.builds.iter().map(PlannedBuild::bytes).sum::<u64>() as i64 - plan.free_bytes - freed as i64;
        let describe = |index: &&Owned| {
            let worth = row(index).map_or(0.0, |row| row.predicted_ms_per_hour);
            Spare { bytes: index.bytes, is_in_use: is_in_use(index), worth }
        };
        let reason =
            if plan.builds.is_empty() { "The indexes are over the budget." } else { "The budget has a better use." };
        let helped: FxHashSet<_> = plan.builds.iter().flat_map(|build| &build.decision.statements).collect();
        let awaits_successor =
            |it: &Owned| plan.users.get(&it.oid).is_some_and(|users| users.iter().any(|id| helped.contains(id)));
        let victims = room::victims(&spares.iter().map(describe).collect_vec(), needed.max(0) as u64)
            .into_iter()
            .map(|it| spares[it]);
        retirements.extend(victims.map(|it| Retirement {
            is_for_room: true,
            awaits_successor: awaits_successor(it),
            ..Retirement::new(it, reason.into())
        }));
        for users in retirements.iter().filter_map(|it| plan.users.get(&it.index.oid)) {
            plan.builds.iter_mut().flat_map(|build| &mut build.trial).for_each(|trial| trial.excuse(users));
        }
        plan.retirements = retirements;
    }
}
