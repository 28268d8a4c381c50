//! Describes the weighted statements of a workload, and fits predicted times to the observed ones.

use itertools::Itertools;

use serde::{Deserialize, Serialize};

use crate::index::{Index, Operand};
use crate::shape::{Filter, Scan};
use crate::upkeep::Write;

/// Parsing, planning and starting a statement take this long, and no index saves any of it.
pub(crate) const OVERHEAD_MS: f64 = 0.03;
/// Below this predicted time, an observed one is mostly overhead and says little about the machine.
const LEAST_CALIBRATING_MS: f64 = 1.0;
/// A constant counts as fixed if values drawn from its column would match it in every sample at most this often.
const MOST_CHANCE: f64 = 0.02;

/// A price holds the estimates for one statement under one set of indexes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Price {
    /// The planner picks the plan with the least cost.
    pub cost: f64,
    /// The time model expects the plan to take this many milliseconds.
    pub time: f64,
}

/// Both fields are means over the calls that finished.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Observation {
    pub milliseconds: f64,
    pub cost: f64,
}

/// A statement has one set of values here, so a captured statement may yield several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    pub calls: f64,
    /// These values stand for this share of the captured statement's calls.
    pub share: f64,
    /// The price is that under the existing indexes.
    pub price: Price,
    /// One call takes this long under the existing indexes, if that is known.
    pub milliseconds: Option<f64>,
    pub scans: Vec<Scan>,
    /// The row counts are those of one call.
    pub writes: Vec<Write>,
}

impl Statement {
    /// Returns whether the planner could have any use for `index` in one of the statement's scans.
    pub fn may_use(&self, index: &Index) -> bool {
        self.scans.iter().any(|scan| scan.may_use(index))
    }
}

impl Price {
    /// Returns the ratio of the costs, then that of the predicted times.
    pub fn ratios_to(self, before: Self) -> [f64; 2] {
        [(self.cost, before.cost), (self.time, before.time)].map(|(now, before)| now.max(1e-6) / before.max(1e-6))
    }

    pub fn scaled(self, [cost, time]: [f32; 2]) -> Self {
        Self { cost: self.cost * f64::from(cost), time: self.time * f64::from(time) }
    }
}

impl Observation {
    /// Returns the time of each of a statement's value sets, given their present costs. Returns `None` once the costs
    /// have moved so far that the observed times were those of other plans.
    pub fn spread_over(self, costs: &[f64]) -> Option<Vec<f64>> {
        let (least, most) = costs.iter().copied().minmax().into_option()?;
        let current = self.cost > 0.0 && (least / 2.0..=most * 2.0).contains(&self.cost);
        current.then(|| costs.iter().map(|cost| self.milliseconds * cost / self.cost).collect())
    }
}

/// Turns predicted time into time on this machine.
#[derive(Clone, Copy, Debug)]
pub struct TimeCalibration {
    /// A predicted millisecond takes this many here.
    pub pace: f64,
}

impl TimeCalibration {
    pub fn calibrated_on<'a>(statements: impl Iterator<Item = &'a Statement>) -> Self {
        let informative = statements.filter(|it| it.writes.is_empty() && it.price.time >= LEAST_CALIBRATING_MS);
        let rates = informative.filter_map(|it| Some(it.milliseconds? / it.price.time));
        let rates = rates.sorted_by(f64::total_cmp).collect_vec();
        Self { pace: rates.get(rates.len() / 2).copied().unwrap_or(1.0) }
    }

    /// Returns a statement's pace, from its own observed time if it has one.
    pub fn rate(self, statement: &Statement) -> f64 {
        let Some(milliseconds) = statement.milliseconds else { return self.pace };
        let own = milliseconds / statement.price.time.max(1e-6);
        // The time of a write includes the writing and its lock waits, which no index shortens.
        if statement.writes.is_empty() { own } else { own.min(2.0 * self.pace) }
    }

    /// Predicts the time of one call under another price.
    pub fn predict(self, statement: &Statement, price: Price) -> f64 {
        let rate = self.rate(statement);
        let now = statement.milliseconds.unwrap_or(rate * statement.price.time);
        (now + rate * (price.time - statement.price.time)).max(0.0)
    }
}

/// Given one statement's scans under several sets of values, keeps only the filters and expressions that occur under
/// every set. The others hold a value that changes from call to call. The sets were seen in so many
/// `samples`, and `has_parameters` says that the statement's text leaves other values open.
pub fn keep_what_recurs(variants: &mut [&mut Vec<Scan>], samples: usize, has_parameters: bool) {
    // A value that is written out beside a parameter is part of the application's text.
    let is_fixed = |filter: &Filter| has_parameters || filter.selectivity.powi(samples as i32) <= MOST_CHANCE;
    let mentioned = |scans: &[Scan]| -> Vec<Operand> {
        let conditions = scans.iter().flat_map(Scan::all_conditions);
        let keys = scans.iter().flat_map(|scan| &scan.order).map(|key| &key.operand);
        let filters = scans.iter().flat_map(|scan| &scan.filters).map(|filter| &filter.condition);
        conditions.map(|it| &it.operand).chain(keys).chain(filters).unique().cloned().collect()
    };
    let counts = variants.iter().flat_map(|scans| mentioned(scans)).counts();
    let everywhere = variants.len();
    let recurs = |operand: &Operand| operand.is_column() || counts.get(operand) == Some(&everywhere);
    for scan in variants.iter_mut().flat_map(|scans| scans.iter_mut()) {
        scan.filters.retain(|filter| recurs(&filter.condition));
        scan.filters.iter_mut().for_each(|filter| filter.is_fixed |= is_fixed(filter));
        scan.order.truncate(scan.order.iter().take_while(|key| recurs(&key.operand)).count());
        for conditions in scan.alternatives.iter_mut().chain([&mut scan.conditions]) {
            conditions.retain(|condition| recurs(&condition.operand));
        }
    }
}

/// Returns whether two sets of values are near enough to be priced as one.
pub fn alike(a: &Statement, b: &Statement) -> bool {
    let near = |a: f64, b: f64, factor: f64| a <= b * factor && b <= a * factor;
    let conditions = |it: &Statement| it.scans.iter().flat_map(|scan| scan.conditions.clone()).collect_vec();
    let (first, second) = (conditions(a), conditions(b));
    near(a.price.cost, b.price.cost, 1.5)
        && first.len() == second.len()
        && first.iter().zip(&second).all(|(a, b)| a.ways == b.ways && near(a.selectivity, b.selectivity, 3.0))
}
