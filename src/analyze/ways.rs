//! Which operator classes serve a clause. The catalog and the functions' own planner support are asked; nothing here
//! knows an operator or a function of PostGIS by name.

use advisor::{Condition, Method, Test};
use itertools::Itertools;
use pgrx::pg_sys::{self, NodeTag, Oid};

use super::relation::Relation;
use crate::pg::classes::Fit;
use crate::pg::node::{Items, Node, Ptr, allocate_array};
use crate::pg::{catalog, sandbox};

/// An operator or a function, applied.
pub struct Call {
    node: Node,
    /// Invalid for a function.
    pub operator: Oid,
    function: Oid,
    pub collation: Oid,
    pub arguments: Vec<Node>,
    /// `= ANY (array)`, which is what IN becomes.
    pub over_array: bool,
}

pub struct Ways {
    pub test: Test,
    pub fits: Vec<Fit>,
}

impl Call {
    pub fn of(node: Node) -> Option<Self> {
        let call = |operator, function, collation, arguments: Items, over_array| {
            Some(Self { node, operator, function, collation, arguments: arguments.collect(), over_array })
        };
        if let Some(it) = node.cast::<pg_sys::OpExpr>() {
            call(it.opno, catalog::operator_function(it.opno), it.inputcollid, it.list(|it| it.args), false)
        } else if let Some(it) = node.cast::<pg_sys::ScalarArrayOpExpr>().filter(|it| it.useOr) {
            call(it.opno, Oid::INVALID, it.inputcollid, it.list(|it| it.args), true)
        } else {
            node.cast::<pg_sys::FuncExpr>()
                .and_then(|it| call(Oid::INVALID, it.funcid, it.inputcollid, it.list(|it| it.args), false))
        }
    }

    pub fn indexable_arguments(&self) -> usize {
        if self.over_array { 1 } else { self.arguments.len() }
    }

    /// The operator, with that argument on its left.
    fn operator_from(&self, position: usize) -> Option<Oid> {
        let is_binary = self.operator != Oid::INVALID && self.arguments.len() == 2;
        is_binary.then(|| if position == 0 { self.operator } else { catalog::commutator(self.operator) })
    }
}

/// The btree strategy of an operator on a type; zero if the type's usual btree does not serve it.
pub fn btree_strategy(relation: &Relation, operator: Oid, type_oid: Oid) -> u32 {
    let fits = relation.classes.fitting(type_oid);
    let usual = fits.iter().find(|fit| fit.is_default && fit.class.method == Method::Btree);
    usual.map_or(0, |fit| catalog::strategy(operator, fit.class.family) as u32)
}

pub fn searching(relation: &Relation, call: &Call, position: usize) -> Option<Ways> {
    let type_oid = call.arguments[position].bare().type_oid();
    let operator = call.operator_from(position);
    // GiST can serve `<>`, but only by reading everything.
    if operator.is_some_and(|it| {
        it != Oid::INVALID && btree_strategy(relation, catalog::negator(it), type_oid) == pg_sys::BTEqualStrategyNumber
    }) {
        return None;
    }
    let (mut fits, mut test) = (Vec::<Fit>::new(), Test::Search);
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

pub fn ordering(relation: &Relation, call: &Call, position: usize) -> Option<Ways> {
    let operator = call.operator_from(position)?;
    let fitting = relation.classes.advisable(call.arguments[position].bare().type_oid());
    let serving = fitting.iter().filter(|fit| catalog::ordering_family(operator, fit.class.family) != Oid::INVALID);
    let fits = serving.unique_by(|fit| fit.class.method).cloned().collect_vec();
    (!fits.is_empty()).then_some(Ways { test: Test::Nearest, fits })
}

/// Asks the function's planner support for an index condition, as `LIKE` and `ST_DWithin` give one. It may raise for
/// a class that it does not expect.
fn supported_strategy(relation: &Relation, call: &Call, position: usize, fit: &Fit) -> Option<i32> {
    let support = Some(call.function).filter(|&it| it != Oid::INVALID).map(catalog::support_function)?;
    if support == Oid::INVALID {
        return None;
    }
    let ask = || {
        let index = Ptr::allocate(pg_sys::IndexOptInfo {
            type_: NodeTag::T_IndexOptInfo,
            rel: relation.info.raw(),
            relam: crate::pg::classes::method_oid(fit.class.method),
            ncolumns: 1,
            nkeycolumns: 1,
            indexkeys: allocate_array([0]),
            indexcollations: allocate_array([call.collation]),
            opfamily: allocate_array([fit.class.family]),
            opcintype: allocate_array([fit.class.input_type]),
            hypothetical: true,
            ..Default::default()
        });
        let request = Ptr::allocate(pg_sys::SupportRequestIndexCondition {
            type_: NodeTag::T_SupportRequestIndexCondition,
            root: relation.root.raw(),
            funcid: call.function,
            node: call.node.raw(),
            indexarg: position as i32,
            index: index.raw(),
            indexcol: 0,
            opfamily: fit.class.family,
            indexcollation: call.collation,
            lossy: true,
        });
        // SAFETY: the planner's own request; the answer is a list of operator clauses.
        let clauses = unsafe {
            Items::from_raw(pg_sys::OidFunctionCall1Coll(support, Oid::INVALID, request.raw().into()).cast_mut_ptr())
        };
        Ok(clauses.of_type::<pg_sys::OpExpr>().map(|it| catalog::strategy(it.opno, fit.class.family)).next())
    };
    sandbox::attempt(ask).ok().flatten().filter(|&strategy| strategy != 0)
}

/// What is missing cannot be looked up in the catalog, so these two are known by name.
pub fn wanted_extensions(relation: &Relation, restrictions: &[Node], conditions: &[Condition]) -> Vec<&'static str> {
    const PATTERN_MATCHES: [u32; 4] =
        [pg_sys::F_TEXTLIKE, pg_sys::F_TEXTICLIKE, pg_sys::F_TEXTREGEXEQ, pg_sys::F_TEXTICREGEXEQ];
    let calls = restrictions.iter().filter_map(|&clause| Call::of(clause));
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
