//! Runs the search for the worker: on the expected traffic, among safe indexes, and with the worker's own indexes
//! hidden so that they compete with new ones for the budget.

use std::time::{Duration, Instant};

use advisor::Index;
use advisor::search::Advice;
use advisor::workload::TimeCalibration;
use itertools::Itertools;
use learning::Loaded;
use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};
use tuning::StatementId;
use tuning::state::{Findings, TunerState};
use tuning::tables::SMALL_PAGES;

use super::ledger::Blocklist;
use super::owned::Owned;
use super::snapshot::DatabaseSnapshot;
use crate::advise::{self, AdviceMethod, AdvisorSession, CandidateFilter, Inventory, Observed, Source, Workload};
use crate::learn::models;
use crate::pg::catalog;
use crate::pg::sandbox::PgResult;
use crate::settings;
use crate::whatif::{Definition, Hypothetical, Pricer, Purpose, WhatIfContext};

const TIME_LIMIT: Duration = Duration::from_secs(300);

pub struct Review<'a> {
    pub scope: Scope<'a>,
    pub workload: Workload,
    /// There is one id for each of the workload's sources.
    pub ids: Vec<StatementId>,
    pub advice: Advice,
    /// There is one index for each of the advice's choices.
    pub chosen: Vec<Hypothetical>,
    skipped: usize,
}

/// Describes what the worker may build, and which indexes it has.
pub struct Scope<'a> {
    pub snapshot: &'a DatabaseSnapshot,
    pub state: &'a TunerState,
    pub blocklist: &'a Blocklist,
    pub budget_bytes: u64,
    /// These roles asked for the review. If there are none, the worker acts by itself.
    requesters: &'a [Oid],
    inventory: Inventory,
    /// Maps each table to those of the worker's indexes that compete for the budget.
    incumbents: FxHashMap<Oid, Vec<(Index, &'a Owned)>>,
    /// Maps each of those indexes to its definition on the table that statements name.
    pub as_named: FxHashMap<Oid, Index>,
    /// These indexes serve expected statements that could not be planned. They stay, and their size has been taken off
    /// the budget already.
    pub protected: FxHashSet<Oid>,
}

/// Pairs a session with the statement behind each of its workload's sources, and the model that priced them.
pub type PreparedReview<'a> = (AdvisorSession<Scope<'a>>, Vec<StatementId>, Option<Loaded>);

impl<'a> Review<'a> {
    /// The caller must be in a transaction.
    pub fn run((mut session, ids, model): PreparedReview<'a>) -> PgResult<Self> {
        session.workload.consult(model);
        let (advice, planner) = session.search(AdviceMethod::Auto);
        let (chosen, failures) = planner.finish(&advice);
        let AdvisorSession { workload, filter: scope, .. } = session;
        let skipped = workload.skipped.iter().chain(&failures).map(|(source, _)| source).unique().count();
        Ok(Self { scope, workload, ids, advice, chosen, skipped })
    }

    /// Returns the findings that do not depend on what the worker does about the advice.
    pub fn findings(&self) -> Findings {
        let statements = &self.workload.statements;
        let calibration = TimeCalibration::calibrated_on(statements.iter());
        let time = |it: usize| statements[it].calls * calibration.predict(&statements[it], statements[it].price);
        let readers = (0..statements.len()).filter(|&it| !statements[it].scans.is_empty());
        let unknown: f64 = readers.clone().filter(|&it| !self.advice.is_known[it]).map(time).sum();
        Findings {
            is_short_of_space: self.advice.smallest_left_out.is_some(),
            skipped_statements: self.skipped,
            unknown_share: unknown / readers.map(time).sum::<f64>().max(1e-9),
            ..Findings::default()
        }
    }
}

/// The caller must be in a transaction.
pub fn prepare<'a>(
    snapshot: &'a DatabaseSnapshot,
    state: &'a TunerState,
    blocklist: &'a Blocklist,
    requesters: &'a [Oid],
    budget_bytes: u64,
) -> PgResult<PreparedReview<'a>> {
    let deadline = Some(Instant::now() + TIME_LIMIT);
    let mut context = WhatIfContext::new()?;
    let competing =
        snapshot.own.iter().filter(|it| it.is_valid && !it.is_relied_on && may_change(snapshot, requesters, it.table));
    let competing: FxHashMap<Oid, &Owned> = competing.map(|it| (it.oid, it)).collect();
    let (ids, sources): (Vec<_>, _) = sources(snapshot, state, !requesters.is_empty()).into_iter().unzip();
    let model = models::load()?;
    let mut workload =
        Workload::load(sources, competing.keys().copied().collect(), &context, Pricer::new(model.as_ref()), deadline);
    let (inventory, hidden, existing) = Inventory::under(&mut workload, &mut context, false)?;
    let incumbents =
        hidden.into_iter().filter_map(|(table, it)| Some((table, (it.index?, competing[&it.oid])))).into_group_map();

    let planned: FxHashSet<_> = workload.origins.iter().map(|origin| ids[origin.source]).collect();
    let is_unplanned = |id: &StatementId| state.tracker.is_expected(*id) && !planned.contains(id);
    let is_protected = |it: &&&Owned| state.indexes.get(&it.name).is_some_and(|it| it.serves.iter().any(is_unplanned));
    let protected: FxHashSet<Oid> = competing.values().filter(is_protected).map(|it| it.oid).collect();
    let at_stake: u64 = competing.values().filter(|it| !protected.contains(&it.oid)).map(|it| it.bytes).sum();
    let mut scope = Scope {
        as_named: FxHashMap::default(),
        snapshot,
        state,
        blocklist,
        budget_bytes,
        requesters,
        inventory,
        incumbents: incumbents.into_iter().collect(),
        protected,
    };

    let mut incumbents = Vec::new();
    for (table, family) in workload.tables().into_iter().filter_map(|table| Some((table, context.family(table).ok()?)))
    {
        let held = family.members.iter().filter_map(|member| scope.incumbents.get(&member.oid)).flatten();
        let named = held.map(|(index, own)| (own.oid, Index { table: table.to_u32(), ..index.clone() })).collect_vec();
        incumbents.extend(named.iter().map(|it| it.1.clone()).unique());
        scope.as_named.extend(named);
    }
    let budget_bytes = budget_bytes.saturating_sub(snapshot.used_bytes - at_stake);
    Ok((AdvisorSession { context, workload, filter: scope, existing, incumbents, budget_bytes, deadline }, ids, model))
}

/// Returns the likely statements, with the calls of an hour. On request, it returns all the captured traffic, as
/// `stis_recommend()` takes it.
fn sources(snapshot: &DatabaseSnapshot, state: &TunerState, is_requested: bool) -> Vec<(StatementId, Source)> {
    let wanted = snapshot.entries.iter().filter(|(id, _)| is_requested || state.tracker.is_likely(**id));
    let served: FxHashSet<_> =
        snapshot.own.iter().filter_map(|it| state.indexes.get(&it.name)).flat_map(|it| &it.serves).collect();
    let source = |(&id, entry): (&StatementId, &traffic::Entry)| {
        let mut source = advise::captured_source(entry.clone());
        if let Some(stats) = state.tracker.stats(id) {
            source.observed = Observed::of(stats.recent.usage).or(source.observed);
            source.unaided = Observed::of(stats.unaided.usage);
            if !is_requested {
                let rate =
                    if served.contains(&id) { stats.calls_per_second_at_peak() } else { stats.calls_per_second() };
                source.calls = rate * 3600.0;
            }
        }
        (id, source)
    };
    let time = |(_, it): &(_, Source)| it.calls * it.unaided.or(it.observed).map_or(0.0, |it| it.milliseconds);
    wanted.map(source).sorted_by(|a, b| time(b).total_cmp(&time(a))).collect()
}

fn may_change(snapshot: &DatabaseSnapshot, requesters: &[Oid], table: Oid) -> bool {
    let is_theirs =
        |&role: &Oid| catalog::relation(table).is_some_and(|row| catalog::has_rights_of(role, row.relowner));
    !snapshot.off_limits.contains(&table) && (requesters.is_empty() || requesters.iter().any(is_theirs))
}

impl<'a> Scope<'a> {
    pub fn is_requested(&self) -> bool {
        !self.requesters.is_empty()
    }

    pub fn incumbents_on(&self, table: Oid) -> impl Iterator<Item = &(Index, &'a Owned)> {
        self.incumbents.get(&table).into_iter().flatten()
    }

    pub fn incumbent(&self, table: Oid, index: &Index) -> Option<&'a Owned> {
        self.incumbents_on(table).find(|(held, _)| held.same_but_for_table(index)).map(|it| it.1)
    }

    /// Returns the tables that lack the index and should get it, each with the index's size there. A partition should
    /// get it if it is scanned or small, since a new partition is best indexed before it fills.
    pub fn missing(&self, index: &Hypothetical) -> Vec<(Oid, u64)> {
        let Definition { table: family, index: wanted, .. } = &index.definition;
        let is_needed = |table: Oid| {
            table == *family
                || self.state.tables.was_scanned_within(table.to_u32(), settings::expiry().as_secs_f64())
                || catalog::pages_if_free(table).is_some_and(|pages| pages < SMALL_PAGES)
        };
        let is_served = |table: Oid| {
            let there = Index { table: table.to_u32(), ..wanted.clone() };
            let covers = |real: &advise::RealIndex| real.index.as_ref().is_some_and(|it| it.covers(&there));
            self.incumbent(table, wanted).is_some() || self.inventory.valid_on(table).any(covers)
        };
        let lacking = index.extents.iter().filter(|&(&table, _)| !is_served(table) && is_needed(table));
        let lacking = lacking.map(|(&table, extent)| (table, extent.size.bytes())).sorted_by_key(|it| it.0.to_u32());
        if self.blocklist.is_blocked(*family, wanted) { Vec::new() } else { lacking.collect() }
    }
}

impl CandidateFilter for Scope<'_> {
    fn purpose(&self, definition: &Definition) -> Option<Purpose> {
        let purpose = if self.incumbent(definition.table, &definition.index).is_some() {
            Purpose::Incumbent
        } else {
            Purpose::Advice
        };
        definition.hazards.is_empty().then_some(purpose)
    }

    fn fit(&self, index: &mut Hypothetical) -> Option<u64> {
        index.extents.retain(|&table, _| may_change(self.snapshot, self.requesters, table));
        let held = index.extents.keys().filter_map(|&table| self.incumbent(table, &index.definition.index));
        let held = held.map(|it| if self.protected.contains(&it.oid) { 0 } else { it.bytes });
        held.chain(self.missing(index).into_iter().map(|(_, bytes)| bytes)).sum1()
    }
}
