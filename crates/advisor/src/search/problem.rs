//! Weighs each statement, and records what each candidate costs in space and writes.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{CandidateId, Measurement, Request, Score};
use crate::index::{Index, TableId};
use crate::upkeep::{self, Kept, Write};
use crate::workload::{OVERHEAD_MS, Price, Statement, TimeCalibration};

/// A statement counts for its time and, so that the heaviest do not starve the rest, for as much again as a typical
/// statement. That bonus is at most this many times its own time.
const MOST_BONUS: f64 = 30.0;
/// The bonus shrinks with this power of the statement's time, so that a tenfold speed-up is still worth having after
/// another.
const BONUS_POWER: f64 = 1.0 / 3.0;
/// An index must bring a minimum benefit in speed-ups, summed over statements as logarithms: 0.1 is one statement made
/// a tenth faster. An index as large as its table must bring `MIN_BENEFIT_PER_TABLE` more.
const BASE_MIN_BENEFIT: f64 = 0.15;
const MIN_BENEFIT_PER_TABLE: f64 = 0.5;
/// Each new index on a table raises the minimum benefit of the next by this much, since every index slows the planning
/// and the vacuuming of its table, and is one more to understand.
const MIN_BENEFIT_PER_NEIGHBOUR: f64 = 0.1;
/// Beside earlier advice the minimum benefit is this many times higher, so that estimates near the threshold do not
/// bring new advice on every call.
const MIN_BENEFIT_BESIDE_ADVICE: f64 = 2.0;

/// A saving of a page or so does not count toward the minimum benefit, however many statements have it.
const NEGLIGIBLE_MS: f64 = 0.02;
/// Time lost by a statement counts for more than time gained.
const SLOWDOWN_WEIGHT: f64 = 2.0;
/// A small predicted loss may be the model's error, and a large one is not. So the weight grows by this much with each
/// multiple of the statement's time that is lost, and by `MOST_GROWTH` at most.
const SLOWDOWN_GROWTH: f64 = 5.0;
const MOST_GROWTH: f64 = 30.0;
pub const CLEAR_SLOWDOWN: f64 = 1.2;

pub struct Problem<'a> {
    pub request: Request<'a>,
    pub calibration: TimeCalibration,
    pub weights: Vec<Weight>,
    pub candidates: Vec<Candidate>,
    pub tables: Vec<TableCosts<'a>>,
    table_numbers: FxHashMap<TableId, usize>,
}

#[derive(Clone, Copy)]
pub struct Weight {
    /// One millisecond of the statement's predicted time takes this many of the workload's.
    pub milliseconds: f64,
    /// See `MOST_BONUS`.
    bonus: f64,
}

pub struct Candidate {
    pub index: Index,
    /// Caches `index.digest()`.
    pub digest: u32,
    /// The table is given by its position in `Problem::tables`.
    pub table: usize,
    pub bytes: u64,
    pub min_benefit: f64,
    pub proposer: usize,
    pub measured: Measurement,
    insertion: f64,
}

#[derive(Default)]
pub struct TableCosts<'a> {
    /// These statements scan the table.
    pub readers: Vec<usize>,
    candidates: Vec<CandidateId>,
    writes: Vec<Write>,
    existing: Vec<Kept<'a>>,
    advised_before: bool,
}

impl<'a> Problem<'a> {
    pub fn new(request: Request<'a>) -> Self {
        let mut tables = BTreeMap::<TableId, TableCosts>::new();
        let mut written = BTreeMap::new();
        for (number, statement) in request.statements.iter().enumerate() {
            for table in statement.scans.iter().map(|scan| scan.table).unique() {
                tables.entry(table).or_default().readers.push(number);
            }
            for write in &statement.writes {
                *written.entry((write.table, write.change.clone())).or_insert(0.0) += write.rows * statement.calls;
            }
        }
        for ((table, change), rows) in written {
            tables.entry(table).or_default().writes.push(Write { table, change, rows });
        }
        for existing in request.existing {
            let table = tables.entry(existing.index.table).or_default();
            table.existing.push((&existing.index, upkeep::insertion(existing.index.method, 1.0)));
            table.advised_before |= existing.advised;
        }
        let calibration = TimeCalibration::calibrated_on(request.statements.iter());
        Self {
            request,
            calibration,
            weights: weigh(request.statements, calibration),
            candidates: Vec::new(),
            table_numbers: tables.keys().copied().zip(0..).collect(),
            tables: tables.into_values().collect(),
        }
    }

    pub fn add(&mut self, index: Index, proposer: usize, measured: Measurement) -> CandidateId {
        let table = self.table_numbers[&index.table];
        let min_benefit = BASE_MIN_BENEFIT
            + MIN_BENEFIT_PER_TABLE * (measured.bytes as f64 / measured.table_bytes.max(1) as f64).min(2.0);
        let min_benefit = if self.request.incumbents.contains(&index) { 0.0 } else { min_benefit };
        self.tables[table].candidates.push(self.candidates.len());
        self.candidates.push(Candidate {
            digest: index.digest(),
            table,
            bytes: measured.bytes,
            min_benefit: if self.tables[table].advised_before {
                min_benefit * MIN_BENEFIT_BESIDE_ADVICE
            } else {
                min_benefit
            },
            proposer,
            measured,
            insertion: upkeep::insertion(index.method, measured.entries_per_row),
            index,
        });
        self.candidates.len() - 1
    }

    /// Returns what a statement counts for when its plan has this predicted time. The search minimises the sum.
    pub fn weighted_time(&self, statement: usize, time: f64) -> f64 {
        let (Weight { milliseconds, bonus }, present) =
            (self.weights[statement], self.request.statements[statement].price.time);
        let slowdown = (time - present).max(0.0);
        let lost =
            slowdown * (SLOWDOWN_WEIGHT + (SLOWDOWN_GROWTH * slowdown / (present + OVERHEAD_MS)).min(MOST_GROWTH));
        let left = (time.min(present) + OVERHEAD_MS) / (present + OVERHEAD_MS);
        milliseconds * (time.min(present) + lost) + bonus * (left.powf(BONUS_POWER) + lost / (present + OVERHEAD_MS))
    }

    /// Returns the statement's weighted time without new indexes.
    pub fn present_value(&self, statement: usize) -> f64 {
        self.weighted_time(statement, self.request.statements[statement].price.time)
    }

    /// Scores a statement's move from its present plan to one with this predicted time.
    pub fn score_of_plan(&self, statement: usize, time: f64) -> Score {
        let Statement { price, share, .. } = &self.request.statements[statement];
        let with_loss = time + (SLOWDOWN_WEIGHT - 1.0) * (time - price.time).max(0.0);
        let effective_time = OVERHEAD_MS + with_loss.max((time + NEGLIGIBLE_MS).min(price.time));
        Score {
            value: self.present_value(statement) - self.weighted_time(statement, time),
            milliseconds: self.weights[statement].milliseconds * (price.time - with_loss),
            surplus: share * ((OVERHEAD_MS + price.time) / effective_time).ln(),
            ..Score::default()
        }
    }

    /// Returns the minimum benefit of a candidate beside these other members on its table.
    pub fn min_benefit(&self, id: CandidateId, members: &[CandidateId]) -> f64 {
        let is_new = |id: CandidateId| self.candidates[id].min_benefit > 0.0;
        let neighbours = members.iter().filter(|&&other| other != id && is_new(other) && is_new(id)).count();
        self.candidates[id].min_benefit + MIN_BENEFIT_PER_NEIGHBOUR * neighbours as f64
    }

    /// Returns the workload's weighted time without new indexes.
    pub fn whole_value(&self) -> f64 {
        (0..self.weights.len()).map(|statement| self.present_value(statement)).sum()
    }

    pub fn candidates_on(&self, table: TableId) -> &[CandidateId] {
        self.table_numbers.get(&table).map_or(&[], |&number| &self.tables[number].candidates)
    }

    pub fn readers_of(&self, table: TableId) -> &[usize] {
        self.table_numbers.get(&table).map_or(&[], |&number| &self.tables[number].readers)
    }

    /// Returns the milliseconds that the workload spends on a table's indexes, with `added` beside those that exist.
    pub fn upkeep(&self, table: usize, added: &[CandidateId]) -> f64 {
        let table = &self.tables[table];
        if table.writes.is_empty() {
            return 0.0;
        }
        let added = added.iter().map(|&id| (&self.candidates[id].index, self.candidates[id].insertion));
        upkeep::total(&table.writes, table.existing.iter().copied().chain(added)) * self.calibration.pace
    }

    /// Returns the time of the whole workload without new indexes.
    pub fn milliseconds(&self) -> f64 {
        self.request
            .statements
            .iter()
            .map(|it| it.calls * self.calibration.predict(it, it.price))
            .sum::<f64>()
            .max(1e-9)
    }
}

pub(super) fn is_clearly_slower(price: Price, than: Price) -> bool {
    price.time + OVERHEAD_MS > (than.time + OVERHEAD_MS) * CLEAR_SLOWDOWN
}

pub(super) fn weigh(statements: &[Statement], calibration: TimeCalibration) -> Vec<Weight> {
    let whole_time = |it: &Statement| it.calls / it.share * calibration.rate(it) * it.price.time;
    let times =
        statements.iter().filter(|it| !it.scans.is_empty()).map(whole_time).sorted_by(f64::total_cmp).collect_vec();
    let cap = times.get(times.len() * 3 / 4).copied().unwrap_or(0.0);
    let typical = times.iter().map(|time| time.min(cap)).sum::<f64>() / times.len().max(1) as f64;
    let weight = |statement: &Statement| Weight {
        milliseconds: statement.calls * calibration.rate(statement),
        bonus: statement.share * typical.min(MOST_BONUS * whole_time(statement)),
    };
    statements.iter().map(weight).collect()
}
