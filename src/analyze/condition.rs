//! Turns the planner's clauses into conditions that an index could serve.

use advisor::{Condition, Method, Test};
use itertools::Itertools;
use pgrx::pg_sys::{self, BoolExprType, NullTestType, Oid};

use super::relation::Relation;
use super::ways::{self, Ways};
use crate::pg::expr::OperatorCall;
use crate::pg::node::{Node, Ptr};
use crate::pg::{catalog, version};
use crate::whatif::operand;

/// From this correlation up, it is worth checking whether rows that are near in value are near on disk.
const STORAGE_CORRELATION: f64 = 0.9;

/// Returns the conditions among clauses that all hold. Two bounds on one operand are one condition.
pub fn all_of(relation: &Relation, clauses: impl Iterator<Item = Node>) -> Vec<Condition> {
    let mut found: Vec<(Condition, Vec<Node>)> = Vec::new();
    for (clause, condition) in clauses.flat_map(|clause| of(relation, clause).into_iter().map(move |it| (clause, it))) {
        let same = |it: &Condition| {
            (&it.operand, it.test, it.joins, &it.ways)
                == (&condition.operand, condition.test, condition.joins, &condition.ways)
        };
        match found.iter_mut().find(|(known, _)| same(known)) {
            Some((_, clauses)) => clauses.push(clause),
            None => found.push((condition, vec![clause])),
        }
    }
    found
        .into_iter()
        .map(|(condition, clauses)| Condition { selectivity: relation.selectivity(clauses), ..condition })
        .collect()
}

/// Returns the arms of an OR, each as the clauses that hold in it.
pub fn arms(clause: Node) -> Vec<Vec<Node>> {
    const MOST_ARMS: usize = 32;
    let parts = |node: Node, kind| {
        node.cast::<pg_sys::BoolExpr>().filter(|it| it.boolop == kind).map(|it| it.list(|it| it.args))
    };
    let conjuncts = |arm| parts(arm, BoolExprType::AND_EXPR).map_or(vec![arm], Iterator::collect);
    parts(clause, BoolExprType::OR_EXPR).into_iter().flatten().take(MOST_ARMS).map(conjuncts).collect()
}

pub fn equi_joins(relation: &Relation) -> Vec<Condition> {
    let join = |class: Ptr<pg_sys::EquivalenceClass>| {
        let expression = relation.member_of(class)?;
        let families = class.at(|it| it.ec_opfamilies)?;
        let serves = |family| families.oids().contains(&family);
        let condition = by_btree(relation, expression, Test::Equal, class.ec_collation, serves)?;
        let distinct = relation.statistics(expression).distinct;
        Some(Condition {
            joins: true,
            selectivity: 1.0 / distinct.unwrap_or(pg_sys::DEFAULT_NUM_DISTINCT.into()),
            ..condition
        })
    };
    let classes = relation.root.list(|it| it.eq_classes).of_type::<pg_sys::EquivalenceClass>();
    let joining = |class: &Ptr<_>| {
        version::class_members(*class, relation.info.relid).filter(|member| !member.em_is_child).count() > 1
    };
    classes.filter(|class| !class.ec_has_const && !class.ec_has_volatile).filter(joining).filter_map(join).collect()
}

/// Returns the conditions for an ORDER BY on a distance.
pub fn nearest(relation: &Relation) -> Vec<Condition> {
    let first = relation.root.list(|it| it.query_pathkeys).of_type::<pg_sys::PathKey>().next();
    let class = first.filter(|&key| !version::is_descending(key)).and_then(|key| key.at(|it| it.pk_eclass));
    let distances = class
        .into_iter()
        .flat_map(|class| version::class_members(class, relation.info.relid))
        .filter_map(|member| member.at(|it| it.em_expr));
    distances
        .filter_map(|it| OperatorCall::of(it.node()))
        .flat_map(|call| by_call(relation, &call, ways::ordering))
        .collect()
}

fn of(relation: &Relation, clause: Node) -> Vec<Condition> {
    if let Some(call) = OperatorCall::of(clause) {
        return by_call(relation, &call, ways::searching);
    }
    let tested = if let Some(test) = clause.cast::<pg_sys::NullTest>() {
        let kind = if test.nulltesttype == NullTestType::IS_NULL { Test::Equal } else { Test::Range };
        if test.argisrow { None } else { test.at(|it| it.arg).map(|argument| (argument.node(), kind)) }
    } else if let Some(rows) = clause.cast::<pg_sys::RowCompareExpr>() {
        rows.list(|it| it.largs).next().map(|first| (first, Test::Range))
    } else {
        super::filter::tested_boolean(clause).map(|column| (column, Test::Equal))
    };
    tested
        .and_then(|(expression, test)| by_btree(relation, expression.bare(), test, Oid::INVALID, |_| true))
        .into_iter()
        .collect()
}

fn by_btree(
    relation: &Relation,
    expression: Node,
    test: Test,
    collation: Oid,
    serves: impl Fn(Oid) -> bool,
) -> Option<Condition> {
    let fits = relation.classes.advisable(expression.type_oid());
    let fit = fits.iter().find(|fit| fit.class.method == Method::Btree && serves(fit.class.family))?;
    let substitutes = fits.iter().filter(|it| {
        test == Test::Equal
            && fit.is_default
            && it.is_default
            && matches!(it.class.method, Method::Hash | Method::SpGist)
    });
    let fits = [fit].into_iter().chain(substitutes).cloned().collect();
    build(relation, expression, Ways { test, fits }, collation, false)
}

/// Returns one condition for each argument that uses this table's columns while the other arguments do not.
fn by_call(
    relation: &Relation,
    call: &OperatorCall,
    find: fn(&Relation, &OperatorCall, usize) -> Option<Ways>,
) -> Vec<Condition> {
    let counts = call.arguments.iter().map(|&argument| relation.count_columns(argument)).collect_vec();
    let condition = |position: usize| {
        let others = || (0..counts.len()).filter(|&other| other != position);
        if counts[position].0 == 0 || others().any(|other| counts[other].0 > 0 || call.arguments[other].is_volatile()) {
            return None;
        }
        let joins = others().any(|other| counts[other].1 > 0);
        build(relation, call.arguments[position].bare(), find(relation, call, position)?, call.collation, joins)
    };
    (0..call.indexable_arguments()).filter_map(condition).collect()
}

fn build(relation: &Relation, expression: Node, ways: Ways, collation: Oid, joins: bool) -> Option<Condition> {
    let operand = relation.operand(expression)?;
    let is_time = catalog::is_date_or_time(expression.type_oid());
    let ordered = ways.test == Test::Range && relation.statistics(expression).correlation >= STORAGE_CORRELATION;
    Some(Condition {
        ways: ways
            .fits
            .iter()
            .map(|fit| (fit.class.method, operand::key(operand.clone(), expression, fit, collation)))
            .collect(),
        operand,
        test: ways.test,
        joins,
        selectivity: 1.0,
        follows_storage: ordered,
        is_time,
    })
}
