//! Counts the calls that an expression makes, by their kind.

use pgrx::pg_sys::{self, Oid};
use prediction::plan::{CallKind, Calls};

use crate::pg::expr::OperatorCall;
use crate::pg::node::{Node, Ptr};
use crate::pg::{catalog, path, postgis, version};

/// PostGIS declares a higher cost than this for the functions that read every vertex.
const MOST_BOX_COST: f64 = 100.0;
/// The server looks a value up by its hash in a list longer than this.
const LONGEST_SEARCHED_LIST: f64 = 8.0;
const PATTERN_ESTIMATORS: [u32; 8] = [
    pg_sys::F_LIKESEL,
    pg_sys::F_NLIKESEL,
    pg_sys::F_ICLIKESEL,
    pg_sys::F_ICNLIKESEL,
    pg_sys::F_REGEXEQSEL,
    pg_sys::F_REGEXNESEL,
    pg_sys::F_ICREGEXEQSEL,
    pg_sys::F_ICREGEXNESEL,
];

/// Adds the calls of an expression that runs `times` for each row. Returns its subqueries, as the executor would
/// choose them for so many `rows`.
pub fn count(expression: Node, times: f64, rows: f64, calls: &mut Calls) -> Vec<Ptr<pg_sys::SubPlan>> {
    let (mut subqueries, mut passed_over) = (Vec::new(), Vec::new());
    for node in expression.descendants() {
        if let Some((kind, count)) = classify(node) {
            calls[kind as usize] += times * count;
        } else if let Some(alternatives) = node.cast::<pg_sys::AlternativeSubPlan>() {
            let cost = |it: &Ptr<pg_sys::SubPlan>| it.startup_cost + rows * it.per_call_cost;
            let all = alternatives.list(|it| it.subplans).of_type();
            passed_over.extend(all.max_by(|a, b| cost(a).total_cmp(&cost(b))).map(|it| it.plan_id));
        } else if let Some(subquery) = node.cast::<pg_sys::SubPlan>().filter(|it| !passed_over.contains(&it.plan_id)) {
            subqueries.push(subquery);
        }
    }
    subqueries
}

fn classify(node: Node) -> Option<(CallKind, f64)> {
    if let Some(aggregate) = node.cast::<pg_sys::Aggref>() {
        let sorts = !aggregate.aggdistinct.is_null() || !aggregate.aggorder.is_null();
        let is_numeric = aggregate.aggtranstype == pg_sys::INTERNALOID;
        return Some(if sorts {
            (CallKind::SortingAggregate, 1.0)
        } else {
            (CallKind::Aggregate, 1.0 + f64::from(is_numeric))
        });
    }
    if node.cast::<pg_sys::CoerceViaIO>().is_some() {
        return Some((CallKind::Document, 1.0));
    }
    let call = OperatorCall::of(node)?;
    let function = if call.over_array { catalog::operator_function(call.operator) } else { call.function };
    let count = match call.arguments.get(1) {
        Some(&list) if call.over_array => (version::array_length(list).min(LONGEST_SEARCHED_LIST) / 2.0).max(1.0),
        _ => 1.0,
    };
    let (declared, subject) = (path::declared_cost(function), call.arguments.first()?.type_oid());
    let is_pattern = call.operator != Oid::INVALID
        && PATTERN_ESTIMATORS.contains(&catalog::restriction_estimator(call.operator).to_u32());
    let kind = match subject {
        _ if is_pattern => CallKind::Pattern,
        _ if let Some(is_geography) = postgis::spatial_type(subject) => match declared > MOST_BOX_COST {
            true if is_geography => CallKind::Geography,
            true => CallKind::Geometry,
            false => CallKind::BoundingBox,
        },
        _ if postgis::spatial_type(node.type_oid()).is_some() => CallKind::BoundingBox,
        _ if declared > 1.0 => return Some((CallKind::Declared, count * declared)),
        _ if subject == pg_sys::NUMERICOID || node.type_oid() == pg_sys::NUMERICOID => {
            // Arithmetic builds a new number, where a comparison only reads two.
            return Some((CallKind::Numeric, if node.type_oid() == pg_sys::NUMERICOID { 3.0 * count } else { count }));
        }
        pg_sys::TEXTOID | pg_sys::VARCHAROID | pg_sys::BPCHAROID | pg_sys::NAMEOID => CallKind::Text,
        _ if catalog::type_length(subject) < 0 => CallKind::Document,
        _ => CallKind::Simple,
    };
    Some((kind, count))
}
