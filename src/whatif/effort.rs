//! A plan's cost, corrected where it is known to mislead about time.

use pgrx::pg_sys::{self, NodeTag, Plan, PlannedStmt};

use crate::pg::node::{Node, Ptr};

/// What the planner charges for a function in a procedural language. PostGIS declares up to a hundred times as much,
/// to be evaluated last, though most of its calls end at a bounding box.
const HIGHEST_FILTER_COST: f64 = 0.25;
/// The planner charges every filter for every row, but a dear one sees only the rows that the cheap ones passed.
const PASSING_CHEAP_FILTERS: f64 = 0.1;

pub fn of(plan: Ptr<PlannedStmt>) -> f64 {
    let cost = plan.at(|it| it.planTree).map_or(0.0, |tree| tree.total_cost);
    (cost + plan.trees().map(correction).sum::<f64>()).max(cost * 1e-4)
}

/// To the node's total cost.
fn correction(node: Ptr<Plan>) -> f64 {
    let children = node.children();
    let mut own_cost = node.total_cost;
    let mut total = 0.0;
    for (place, child) in children.iter().enumerate() {
        let is_looped = node.type_ == NodeTag::T_NestLoop && place == 1 && child.type_ != NodeTag::T_Material;
        let nominal = if is_looped { children[0].plan_rows } else { 1.0 };
        // A limit, a cache or an early match runs less of the child, which shows in what the node has left to spend.
        let runs = nominal.min(own_cost.max(0.0) / child.total_cost.max(1e-9));
        own_cost -= runs * child.total_cost;
        total += runs * correction(*child);
    }
    total + own_cost.max(0.0) * (filter_discount(node) - 1.0)
}

/// The share of the node's own cost that remains when its filters are charged as they really run.
fn filter_discount(node: Ptr<Plan>) -> f64 {
    let join_filters = node.cast::<pg_sys::Join>().map(|join| join.list(|it| it.joinqual));
    let has_subquery = |filter: Node| filter.descendants().iter().any(|it| it.cast::<pg_sys::SubPlan>().is_some());
    let filters = join_filters.into_iter().flatten().chain(node.list(|it| it.qual)).map(|it| (it, it.cost_per_row()));
    let (dear, cheap): (Vec<_>, Vec<_>) =
        filters.partition(|&(filter, cost)| cost > HIGHEST_FILTER_COST && !has_subquery(filter));
    if dear.is_empty() {
        return 1.0;
    }
    let per_row = if node.index().is_some() || node.type_ == NodeTag::T_BitmapHeapScan { 0.5 } else { 0.025 };
    let sum = |filters: &[(Node, f64)]| filters.iter().map(|filter| filter.1).sum::<f64>();
    let reached = if cheap.is_empty() { 1.0 } else { PASSING_CHEAP_FILTERS };
    (per_row + sum(&cheap) + reached * HIGHEST_FILTER_COST * dear.len() as f64) / (per_row + sum(&cheap) + sum(&dear))
}
