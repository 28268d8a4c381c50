//! Describes the weighted statements of a workload, and converts the planner's cost to time.

use itertools::Itertools;

use serde::{Deserialize, Serialize};

use crate::index::{Index, Operand};
use crate::shape::Scan;
use crate::upkeep::Write;

/// This rate applies until a time has been observed. It is that of a sequential scan in memory, on current hardware.
const USUAL_MS_PER_COST: f64 = 0.003;
/// Parsing, planning and starting a statement cost this much, and no index saves any of it.
pub(crate) const OVERHEAD_COST: f64 = 10.0;
/// Below this adjusted cost, an observed time is mostly overhead and says little about the machine.
const LEAST_CALIBRATING_COST: f64 = 300.0;

/// A price is the planner's estimate for one statement under one set of indexes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Price {
    /// The planner picks the plan with the least cost.
    pub cost: f64,
    /// The cost is corrected here where it is known to mislead about time.
    pub adjusted_cost: f64,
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
    /// A model holds the statement's times under other indexes.
    pub is_timed: bool,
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
    /// Returns the ratio of the costs, then that of the adjusted costs.
    pub fn ratios_to(self, before: Self) -> [f64; 2] {
        [(self.cost, before.cost), (self.adjusted_cost, before.adjusted_cost)]
            .map(|(now, before)| now.max(1e-3) / before.max(1e-3))
    }

    pub fn scaled(self, [cost, adjusted_cost]: [f32; 2]) -> Self {
        Self { cost: self.cost * f64::from(cost), adjusted_cost: self.adjusted_cost * f64::from(adjusted_cost) }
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

/// Turns adjusted cost into time on this machine.
#[derive(Clone, Copy, Debug)]
pub struct CostCalibration {
    pub ms_per_cost: f64,
}

impl CostCalibration {
    pub fn calibrated_on<'a>(statements: impl Iterator<Item = &'a Statement>) -> Self {
        let informative =
            statements.filter(|it| it.writes.is_empty() && it.price.adjusted_cost >= LEAST_CALIBRATING_COST);
        let rates = informative.filter_map(|it| Some(it.milliseconds? / it.price.adjusted_cost));
        let rates = rates.sorted_by(f64::total_cmp).collect_vec();
        Self { ms_per_cost: rates.get(rates.len() / 2).copied().unwrap_or(USUAL_MS_PER_COST) }
    }

    /// Returns a statement's milliseconds per unit of adjusted cost, from its own observed time if it has one.
    pub fn rate(self, statement: &Statement) -> f64 {
        let Some(milliseconds) = statement.milliseconds else { return self.ms_per_cost };
        let own = milliseconds / statement.price.adjusted_cost.max(1e-3);
        // The time of a write includes the writing and its lock waits, which no index shortens.
        if statement.writes.is_empty() { own } else { own.min(2.0 * self.ms_per_cost) }
    }

    /// Predicts the time of one call under another price.
    pub fn predict(self, statement: &Statement, price: Price) -> f64 {
        let rate = self.rate(statement);
        let now = statement.milliseconds.unwrap_or(rate * statement.price.adjusted_cost);
        (now + rate * (price.adjusted_cost - statement.price.adjusted_cost)).max(0.0)
    }
}

/// Given one statement's scans under several sets of values, keeps only the filters and expressions that occur under
/// every set. The others hold a value that changes from call to call.
pub fn keep_what_recurs(variants: &mut [&mut Vec<Scan>]) {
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
