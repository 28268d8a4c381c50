//! Corrects a plan's cost by fixed rules. It is the baseline that the time model must beat, so only the benchmarks'
//! build has it.

use pgrx::pg_sys::{self, NodeTag, Plan, PlannedStmt};

use crate::pg::catalog;
use crate::pg::node::{Node, Ptr};

/// A filter is charged at most what the planner charges for a function in a procedural language. PostGIS declares up to
/// a hundred times as much, to be evaluated last, though most of its calls end at a bounding box.
const HIGHEST_FILTER_COST: f64 = 0.25;
/// The planner charges every filter for every row, but a costly filter sees only the rows that the cheap ones passed.
const PASSING_CHEAP_FILTERS: f64 = 0.1;
/// Beside its filters, a row costs `ROW_COST` in a sequential scan, and `USUAL_FETCH_COST` more through an index.
const ROW_COST: f64 = 0.025;
const USUAL_FETCH_COST: f64 = 0.475;

/// In a nested loop the planner takes an index and its table to be cached, and charges next to nothing. Even then a
/// descent, and a row from a page of its own, miss the processor's caches.
const LEAST_DESCENT_COST: f64 = 0.5;
const LEAST_FETCH_COST: f64 = 0.1;
/// Estimates for a join assume independent columns, and are mostly too low. A loop over a join is charged for this many
/// times the rows, for each of its first `MOST_PENALIZED_JOINS` joins.
const JOIN_PENALTY: f64 = 1.5;
const MOST_PENALIZED_JOINS: usize = 2;

/// A LIMIT over a filtered scan assumes that the rows that pass are spread evenly. It is charged for this many times
/// the reading.
const LIMIT_PENALTY: f64 = 10.0;

pub fn of(plan: Ptr<PlannedStmt>) -> f64 {
    let cost = plan.at(|it| it.planTree).map_or(0.0, |tree| tree.total_cost);
    (cost + plan.trees().map(|tree| assess(plan, tree).correction).sum::<f64>()).max(cost * 1e-4)
}

#[derive(Clone, Copy)]
struct Assessment {
    /// The correction is added to the node's total cost.
    correction: f64,
    /// Counts the joins in the node and below it.
    joins: usize,

    /// Is true if the node drops rows as they stream through it.
    filters: bool,
}

fn assess(plan: Ptr<PlannedStmt>, node: Ptr<Plan>) -> Assessment {
    let children: Vec<_> = node.children().into_iter().map(|child| (child, assess(plan, child))).collect();
    let is_join = node.cast::<pg_sys::Join>().is_some();
    let mut own_cost = node.total_cost;
    let mut correction = 0.0;
    for (place, &(child, assessed)) in children.iter().enumerate() {
        let is_looped = node.type_ == NodeTag::T_NestLoop && place == 1 && child.type_ != NodeTag::T_Material;
        let (outer, outer_assessed) = children[0];
        // A limit, a cache or an early match runs less of the child, which shows in what the node has left to spend.
        let runs = if is_looped { outer.plan_rows } else { 1.0 }.min(own_cost.max(0.0) / child.total_cost.max(1e-9));
        own_cost -= runs * child.total_cost;
        let adjusted_cost = child.total_cost + assessed.correction;
        let charged = if is_looped {
            let penalty = JOIN_PENALTY.powi(outer_assessed.joins.min(MOST_PENALIZED_JOINS) as i32);
            runs * penalty * adjusted_cost.max(least_cost_in_loop(child))
        } else if node.type_ == NodeTag::T_Limit && assessed.filters {
            (runs * LIMIT_PENALTY).min(1.0) * adjusted_cost
        } else {
            runs * adjusted_cost
        };
        correction += charged - runs * child.total_cost;
    }
    let streams = node.startup_cost < node.total_cost / 2.0;
    Assessment {
        correction: correction + own_cost.max(0.0) * (filter_discount(plan, node) - 1.0),
        joins: usize::from(is_join) + children.iter().map(|child| child.1.joins).sum::<usize>(),

        filters: streams && (is_join || !node.qual.is_null() || children.iter().any(|child| child.1.filters)),
    }
}

fn least_cost_in_loop(scan: Ptr<Plan>) -> f64 {
    match scan.type_ {
        NodeTag::T_IndexScan | NodeTag::T_BitmapHeapScan => LEAST_DESCENT_COST + LEAST_FETCH_COST * scan.plan_rows,
        NodeTag::T_IndexOnlyScan => LEAST_DESCENT_COST,
        _ => 0.0,
    }
}

/// Returns the share of the node's own cost that remains when its filters are charged as they really run.
fn filter_discount(plan: Ptr<PlannedStmt>, node: Ptr<Plan>) -> f64 {
    let join_filters = node.cast::<pg_sys::Join>().map(|join| join.list(|it| it.joinqual));
    let has_subquery = |filter: Node| filter.descendants().iter().any(|it| it.cast::<pg_sys::SubPlan>().is_some());
    let filters = join_filters.into_iter().flatten().chain(node.list(|it| it.qual)).map(|it| (it, it.cost_per_row()));
    let (costly, cheap): (Vec<_>, Vec<_>) =
        filters.partition(|&(filter, cost)| cost > HIGHEST_FILTER_COST && !has_subquery(filter));
    if costly.is_empty() {
        return 1.0;
    }
    let sum = |filters: &[(Node, f64)]| filters.iter().map(|filter| filter.1).sum::<f64>();
    let table = node.cast::<pg_sys::Scan>().and_then(|by_index| plan.entry(by_index.scanrelid));
    // The plan does not say what the rows cost to fetch, but many rows share the table's pages.
    let fetch = table.and_then(|entry| catalog::relation(entry.relid)).map_or(0.0, |row| {
        let rows = node.total_cost / (sum(&costly) + USUAL_FETCH_COST);
        (f64::from(row.relpages.max(1)) / rows).min(USUAL_FETCH_COST)
    });
    let per_row = ROW_COST + fetch;
    let reached = if cheap.is_empty() { 1.0 } else { PASSING_CHEAP_FILTERS };
    (per_row + sum(&cheap) + reached * HIGHEST_FILTER_COST * costly.len() as f64)
        / (per_row + sum(&cheap) + sum(&costly))
}
