//! Finds the operator classes that serve a clause. It asks the catalog and the functions' own planner support, so
//! nothing here knows an operator or a function of PostGIS by name.

use advisor::{Condition, Method, Test};
use itertools::Itertools;
use pgrx::pg_sys::{self, Oid};

use super::relation::Relation;
use crate::pg::classes::Fit;
use crate::pg::expr::OperatorCall;
use crate::pg::node::Node;
use crate::pg::{catalog, sandbox};

pub struct Ways {
    pub test: Test,
    pub fits: Vec<Fit>,
}

/// Returns the btree strategy of an operator on a type, or zero if the type's default btree class does not serve it.
pub fn btree_strategy(relation: &Relation, operator: Oid, type_oid: Oid) -> u32 {
    let fits = relation.classes.fitting(type_oid);
    let usual = fits.iter().find(|fit| fit.is_default && fit.class.method == Method::Btree);
    usual.map_or(0, |fit| catalog::strategy(operator, fit.class.family) as u32)
}

pub fn searching(relation: &Relation, call: &OperatorCall, position: usize) -> Option<Ways> {
    let type_oid = call.arguments[position].bare().type_oid();
    let operator = call.operator_from(position);
    // GiST can serve `<>`, but only by reading everything.
    if operator.is_some_and(|it| {
        it != Oid::INVALID && btree_strategy(relation, catalog::negator(it), type_oid) == pg_sys::BTEqualStrategyNumber
    }) {
        return None;
    }
    let mut fits = Vec::<Fit>::new();
    let mut test = Test::Search;
    for fit in &relation.classes.advisable(type_oid) {
        let method = fit.class.method;
        // The classes of GIN differ enough in size and speed to price them all.
        if method != Method::Gin && fits.iter().any(|known| known.class.method == method) {
            continue;
        }
        let direct = operator.map(|it| catalog::strategy(it, fit.class.family)).filter(|&strategy| strategy != 0);
        let Some(strategy) = direct.or_else(|| supported_strategy(relation, call, position, fit)) else { continue };
        let equal = if call.over_array { Test::OneOf } else { Test::Equal };
        match method {
            Method::Btree if strategy != pg_sys::BTEqualStrategyNumber as i32 => test = Test::Range,
            Method::Btree | Method::Hash => test = equal,
            _ => {}
        }
        fits.push(fit.clone());
    }
    (!fits.is_empty()).then_some(Ways { test, fits })
}

pub fn ordering(relation: &Relation, call: &OperatorCall, position: usize) -> Option<Ways> {
    let operator = call.operator_from(position)?;
    let fitting = relation.classes.advisable(call.arguments[position].bare().type_oid());
    let serving = fitting.iter().filter(|fit| catalog::ordering_family(operator, fit.class.family) != Oid::INVALID);
    let fits = serving.unique_by(|fit| fit.class.method).cloned().collect_vec();
    (!fits.is_empty()).then_some(Ways { test: Test::Nearest, fits })
}

/// Asks the function's planner support for an index condition, as `LIKE` and `ST_DWithin` give one.
fn supported_strategy(relation: &Relation, call: &OperatorCall, position: usize, fit: &Fit) -> Option<i32> {
    let support = Some(call.function).filter(|&it| it != Oid::INVALID).map(catalog::support_function)?;
    if support == Oid::INVALID {
        return None;
    }
    let ask = || {
        let clauses = relation.root.index_conditions(relation.info, support, call, position, &fit.class);
        Ok(clauses.of_type::<pg_sys::OpExpr>().map(|it| catalog::strategy(it.opno, fit.class.family)).next())
    };
    sandbox::attempt(ask).ok().flatten().filter(|&strategy| strategy != 0)
}

/// An extension that is missing cannot be looked up in the catalog, so pg_trgm and btree_gist are known by name.
pub fn wanted_extensions(relation: &Relation, restrictions: &[Node], conditions: &[Condition]) -> Vec<&'static str> {
    const PATTERN_MATCHES: [u32; 4] =
        [pg_sys::F_TEXTLIKE, pg_sys::F_TEXTICLIKE, pg_sys::F_TEXTREGEXEQ, pg_sys::F_TEXTICREGEXEQ];
    let calls = restrictions.iter().filter_map(|&clause| OperatorCall::of(clause));
    let mut patterns = calls.filter(|call| PATTERN_MATCHES.contains(&call.function.to_u32()));
    let unserved_pattern = patterns
        .any(|call| relation.operand(call.arguments[0].bare()).is_some() && searching(relation, &call, 0).is_none());

    let in_space =
        conditions.iter().any(|it| matches!(it.test, Test::Search | Test::Nearest) && it.key(Method::Gist).is_some());
    let in_time = conditions.iter().any(|it| it.is_time && it.test == Test::Range && it.key(Method::Gist).is_none());
    [("pg_trgm", unserved_pattern), ("btree_gist", in_space && in_time)]
        .into_iter()
        .filter(|it| it.1)
        .map(|it| it.0)
        .collect()
}
