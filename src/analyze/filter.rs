//! Finds the conditions that may stand in an index's predicate. They are only NULL tests, booleans, the constants of
//! low-cardinality columns and fixed thresholds, so that no private value ends up in the catalog.

use advisor::Filter;
use itertools::Itertools;
use pgrx::pg_sys::{self, BTEqualStrategyNumber, BoolExprType, NullTestType};

use super::relation::Relation;
use super::ways::btree_strategy;
use crate::pg::catalog;
use crate::pg::expr::OperatorCall;
use crate::pg::node::{Node, Ptr};
use crate::whatif::operand::{self, is_round_number};

const MOST_CATEGORIES: f64 = 20.0;
/// In a small table every column has few values.
const LEAST_ROWS_PER_CATEGORY: f64 = 50.0;
/// A bound on a column that grows with the table is a position, which moves.
const GROWING_CORRELATION: f64 = 0.9;

pub fn all_of(relation: &Relation, restrictions: &[Node]) -> Vec<Filter> {
    let filter = |&clause: &Node| {
        let (column, pins) = classify(relation, clause, restrictions)?;
        let trusted = clause.functions().all(|it| catalog::function_owner(it).is_some_and(catalog::is_superuser));
        let constants = clause.descendants().into_iter().filter_map(Node::cast::<pg_sys::Const>).collect_vec();
        // Reading a constant runs the checks of any domain inside its type, as whoever runs CREATE INDEX.
        let trusted = trusted && constants.iter().all(|it| catalog::is_simple_type(it.consttype));
        let fit = column.cast::<pg_sys::Var>()?.varattno > 0 && trusted && clause.is_immutable();
        fit.then(|| Filter {
            condition: operand::describe(clause, relation.table),
            selectivity: relation.selectivity([clause]),
            pins,
            is_fixed: constants.is_empty(),
        })
    };
    restrictions.iter().filter_map(filter).collect()
}

/// Returns the column of `flag`, `NOT flag` or `flag IS ...`.
pub fn tested_boolean(clause: Node) -> Option<Node> {
    let negated = clause.cast::<pg_sys::BoolExpr>().filter(|it| it.boolop == BoolExprType::NOT_EXPR);
    let inner = negated.and_then(|it| it.list(|it| it.args).next());
    let inner = inner.or_else(|| Some(clause.cast::<pg_sys::BooleanTest>()?.at(|it| it.arg)?.node()));
    inner.unwrap_or(clause).cast::<pg_sys::Var>().map(Ptr::node)
}

/// Returns the tested expression, and whether the clause pins it to one value.
fn classify(relation: &Relation, clause: Node, restrictions: &[Node]) -> Option<(Node, bool)> {
    if let Some(test) = clause.cast::<pg_sys::NullTest>() {
        return Some((test.at(|it| it.arg)?.node().bare(), test.nulltesttype == NullTestType::IS_NULL));
    }
    if let Some(column) = tested_boolean(clause) {
        return Some((column, clause.cast::<pg_sys::BooleanTest>().is_none()));
    }
    let (call, column, constant) = comparison(clause)?;
    let strategy = btree_strategy(relation, call.operator, column.type_oid());
    let unequal = btree_strategy(relation, catalog::negator(call.operator), column.type_oid()) == BTEqualStrategyNumber;
    let statistics = relation.statistics(column);

    let is_time = catalog::is_date_or_time(column.type_oid());
    let few = |distinct| distinct <= MOST_CATEGORIES && distinct * LEAST_ROWS_PER_CATEGORY <= relation.info.tuples;
    if (strategy == BTEqualStrategyNumber || unequal) && !is_time && statistics.distinct.is_some_and(few) {
        return Some((column, !unequal && !call.over_array));
    }
    let same_column = |other: Node| {
        other.cast::<pg_sys::Var>().zip(column.cast::<pg_sys::Var>()).is_some_and(|(a, b)| a.varattno == b.varattno)
    };
    // With a second bound, the comparison is part of a window and not a threshold.
    let alone =
        restrictions.iter().filter_map(|&it| comparison(it)).filter(|it| same_column(it.1)).exactly_one().is_ok();
    let bounds = unequal || ![0, BTEqualStrategyNumber].contains(&strategy);
    (bounds && alone && is_round_number(constant) && statistics.correlation < GROWING_CORRELATION)
        .then_some((column, false))
}

/// Takes apart a comparison of a column with a constant, into the call, the column and the constant.
fn comparison(clause: Node) -> Option<(OperatorCall, Node, Node)> {
    let call = OperatorCall::of(clause).filter(|call| call.operator != pg_sys::Oid::INVALID)?;
    let [left, right] = call.arguments[..] else { return None };
    let pair = |column: Node, constant: Node| {
        Some((column.bare().cast::<pg_sys::Var>()?.node(), constant.bare().cast::<pg_sys::Const>()?.node()))
    };
    let (column, constant) = pair(left, right).or_else(|| if call.over_array { None } else { pair(right, left) })?;
    Some((call, column, constant))
}
