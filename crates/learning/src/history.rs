//! A model keeps the plans of the statements that it was trained on, and their times under those plans.
//!
//! A database's owner can read a stored model, so statements and indexes are known here only by digests. No OID goes
//! into a digest, since digests must outlive a dump.

use std::collections::BTreeMap;

use advisor::search::{CandidateId, Plan, Problem, TrainingSet};
use advisor::workload::{Price, Statement};
use advisor::{Index, Scan, TableId, candidates};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// A statement matches a record of the same shape whose cost and selectivity are within these two factors.
const NEAR: [f32; 2] = [1.5, 3.0];
/// A statement keeps this many plans. Plans with at most one index that no search chose are kept first.
const MOST_PLANS: usize = 120;
/// A statement keeps this many of its newest timings.
const MOST_TIMINGS: usize = 32;
/// The timings of a statement outlast this many trainings without it.
const LONGEST_ABSENCE: u8 = 20;
/// A sequential scan in memory takes about this long for each unit of its cost.
pub(crate) const MS_PER_COST: f64 = 0.003;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlanHistory {
    by_shape: BTreeMap<u32, Vec<Record>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    place: [f32; 2],
    /// The statement has been absent from this many trainings in a row.
    absence: u8,
    /// `offer` and `plans` come from the last training. `offer` is `None` if that training could not plan the
    /// statement, or its first search ran out of time.
    offer: Option<u32>,
    plans: Vec<Outline>,
    /// This ratio of the measured to the predicted time is that without new indexes.
    pace: Option<f32>,
    pub timings: Vec<Timing>,
}

/// Describes a plan relative to the statement's plan without new indexes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    /// The digests of the plan's new indexes are sorted.
    pub uses: Vec<u32>,
    /// The first ratio is of cost, and the second of predicted time.
    pub ratios: [f32; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub plan: Outline,
    /// The latency is a ratio to the time without new indexes.
    pub latency: f32,
}

/// Identifies a statement in the history. Computing a signature generates the candidates of every scan, so callers
/// should keep it.
pub struct Signature {
    pub shape: u32,
    /// The coordinates are the logarithms of the statement's cost and of its selectivity.
    place: [f32; 2],
    pub(crate) price: Price,
    /// Each table has the digest of its scans, which tells apart indexes that differ only by their table.
    tables: Vec<(TableId, u32)>,
}

fn digest(parts: impl Iterator<Item = u32>) -> u32 {
    crc32fast::hash(&parts.sorted().flat_map(u32::to_le_bytes).collect_vec())
}

impl Signature {
    /// Statements of one shape propose the same indexes.
    pub fn of(statement: &Statement) -> Self {
        let of_scan = |scan: &Scan| {
            let mentions =
                scan.mentions.iter().map(|(clause, column)| crc32fast::hash(column.as_bytes()) ^ *clause as u32);
            (scan.table, digest(candidates::for_scan(scan).iter().map(Index::digest).chain(mentions)))
        };
        let by_table = statement.scans.iter().map(of_scan).into_group_map();
        let tables = by_table.into_iter().map(|(table, scans)| (digest(scans.into_iter()), table)).sorted();
        // Tables that the statement reads alike are told apart by the order of their OIDs, which is their age.
        let tables = (0..).zip(tables).map(|(rank, (scans, table))| (table, scans.wrapping_add(rank))).collect_vec();
        let selectivity: f64 = statement.scans.iter().map(|scan| scan.selectivity.max(1e-12).ln()).sum();
        Self {
            shape: digest(tables.iter().map(|table| table.1)),
            place: [statement.price.cost.max(1e-3).ln() as f32, selectivity as f32],
            price: statement.price,
            tables,
        }
    }

    /// `uses` are tables, each with the digest of an index on it.
    pub fn outline(&self, uses: impl Iterator<Item = (TableId, u32)>, price: Price) -> Outline {
        let of_table = |table| self.tables.iter().find(|it| it.0 == table).map_or(0, |it| it.1);
        Outline {
            uses: uses.map(|(table, index)| of_table(table) ^ index).sorted().collect(),
            ratios: price.ratios_to(self.price).map(|ratio| ratio as f32),
        }
    }

    pub fn outline_in(&self, problem: &Problem, plan: &Plan) -> Outline {
        let uses = plan.uses.iter().map(|&id| &problem.candidates[id]);
        self.outline(uses.map(|it| (it.index.table, it.digest)), plan.price)
    }

    /// The distance is scaled so that 1 is the limit of `NEAR`.
    fn distance(&self, record: &Record) -> f32 {
        (0..2).map(|axis| (self.place[axis] - record.place[axis]).abs() / NEAR[axis].ln()).fold(0.0, f32::max)
    }

    fn nearest(&self, records: &[Record], is_free: impl Fn(&Record) -> bool) -> Option<usize> {
        let distances = records.iter().enumerate().filter(|it| is_free(it.1)).map(|(at, it)| (at, self.distance(it)));
        distances.filter(|it| it.1 <= 1.0).min_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0)
    }
}

impl Record {
    /// Returns the recorded plans whose indexes are all among the problem's candidates.
    pub fn plans_in(&self, problem: &Problem, signature: &Signature) -> Vec<Plan> {
        let on_table = |&(table, of_table): &(TableId, u32)| {
            problem.candidates_on(table).iter().map(move |&id| (of_table ^ problem.candidates[id].digest, id))
        };
        let ids: rustc_hash::FxHashMap<u32, CandidateId> = signature.tables.iter().flat_map(on_table).collect();
        let plan = |outline: &Outline| {
            let uses: Vec<_> = outline.uses.iter().map(|digest| ids.get(digest).copied()).collect::<Option<_>>()?;
            Some(Plan { price: signature.price.scaled(outline.ratios), uses: uses.into_iter().sorted().collect() })
        };
        self.plans.iter().filter_map(plan).collect()
    }

    pub fn was_offered(&self, offer: u32) -> bool {
        self.offer == Some(offer)
    }

    pub fn has_timed(&self, plan: &Outline) -> bool {
        self.timings.iter().any(|it| it.plan.uses == plan.uses)
    }
}

impl PlanHistory {
    pub fn of(&self, signature: &Signature) -> Option<&Record> {
        let records = self.by_shape.get(&signature.shape)?;
        signature.nearest(records, |_| true).map(|at| &records[at])
    }

    /// Version 1 valued plans by a corrected cost. Its timings stay, and its plans are looked for again.
    pub(crate) fn convert_from_costs(&mut self) {
        for record in self.by_shape.values_mut().flatten() {
            record.pace = record.pace.map(|ms_per_cost| ms_per_cost / MS_PER_COST as f32);
            (record.offer, record.plans) = (None, Vec::new());
        }
    }

    /// A pace holds only for the weights that predicted the time.
    pub(crate) fn forget_paces(&mut self) {
        self.by_shape.values_mut().flatten().for_each(|record| record.pace = None);
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.by_shape.values().flatten()
    }

    pub fn timings(&self) -> usize {
        self.records().map(|record| record.timings.len()).sum()
    }

    /// Gives each statement a record of its own, which takes over the timings of the nearest old record. Forgets all
    /// plans.
    pub fn register(&mut self, statements: &[Statement]) {
        for record in self.by_shape.values_mut().flatten() {
            (record.offer, record.plans, record.absence) = (None, Vec::new(), record.absence + 1);
        }
        for signature in statements.iter().filter(|it| !it.scans.is_empty()).map(Signature::of) {
            let records = self.by_shape.entry(signature.shape).or_default();
            let earlier = signature.nearest(records, |it| it.absence > 0 || it.place == signature.place);
            let earlier = earlier.map(|at| records.swap_remove(at)).unwrap_or_default();
            records.push(Record { place: signature.place, absence: 0, ..earlier });
        }
        self.by_shape.retain(|_, records| {
            records.retain(|it| it.absence == 0 || !it.timings.is_empty() && it.absence <= LONGEST_ABSENCE);
            !records.is_empty()
        });
    }

    /// Stores the plans that the training set found. `signatures` has one for each of the problem's statements. This
    /// method and the next two ignore a statement that has not been registered.
    pub fn store_plans(&mut self, problem: &Problem, training_set: &TrainingSet, signatures: &[Signature]) {
        let chosen: rustc_hash::FxHashSet<_> = training_set.sets.iter().flatten().collect();
        let mut samples = training_set.samples.iter().into_group_map_by(|sample| sample.statement);
        for (number, signature) in signatures.iter().enumerate() {
            let plans = samples.remove(&number).into_iter().flatten().map(|sample| &sample.plan);
            let plans = plans.filter(|it| !it.uses.is_empty()).unique_by(|it| &it.uses);
            let unchosen = |plan: &&Plan| plan.uses.iter().filter(|id| !chosen.contains(id)).count();
            let likeliest = plans.sorted_by_key(|plan| unchosen(plan) >= 2).take(MOST_PLANS);
            let outlines = likeliest.map(|plan| signature.outline_in(problem, plan)).collect();
            self.change(signature, |record| (record.offer, record.plans) = (training_set.offers[number], outlines));
        }
    }

    /// Stores the statement's time without new indexes. Earlier timings are dropped, since the data or the machine may
    /// have changed.
    pub fn start_timing(&mut self, signature: &Signature, milliseconds: f64) {
        let rate = milliseconds / signature.price.time.max(1e-6);
        self.change(signature, |record| (record.pace, record.timings) = (Some(rate as f32), Vec::new()));
    }

    pub fn note_timing(&mut self, signature: &Signature, timing: Timing) {
        self.change(signature, |record| {
            record.timings.retain(|known| known.plan.uses != timing.plan.uses);
            record.timings.insert(0, timing);
            record.timings.truncate(MOST_TIMINGS);
        });
    }

    /// Gives each statement its measured time, unless it has a time already.
    /// The statements' signatures stay the same.
    pub fn annotate(&self, statements: &mut [Statement], signatures: &[Signature]) {
        for (statement, signature) in statements.iter_mut().zip(signatures) {
            let Some(record) = self.of(signature) else { continue };
            let measured = record.pace.map(|rate| f64::from(rate) * statement.price.time);
            statement.milliseconds = statement.milliseconds.or(measured);
        }
    }

    fn change(&mut self, signature: &Signature, edit: impl FnOnce(&mut Record)) {
        if let Some(records) = self.by_shape.get_mut(&signature.shape)
            && let Some(at) = signature.nearest(records, |_| true)
        {
            edit(&mut records[at]);
        }
    }
}
