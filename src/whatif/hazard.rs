//! Finds the harm that an index could do. The worker builds only an index that can do none.

use std::fmt;
use std::sync::Arc;

use advisor::Method;
use advisor::vetted::Soundness;
use itertools::Itertools;
use pgrx::pg_sys::Oid;

use super::definition::{Column, Definition};
use super::operand;
use crate::pg::classes::{Class, Classes};
use crate::pg::expr::OperatorCall;
use crate::pg::node::Node;
use crate::pg::{catalog, postgis, version};

/// This role stands for PUBLIC in a privilege check.
const EVERYONE: Oid = Oid::INVALID;

/// The variants are ordered with the gravest first. The first three name an operator class.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hazard {
    LosesRows(Arc<str>),
    ClassRaises(Arc<str>),
    UntestedClass(Arc<str>),
    ExpressionRaises(Arc<str>),
    /// The index calls a function that not every role may execute.
    Forbidden(String),
    Oversize,
    Duplicates,
}

impl Hazard {
    /// An index with such a hazard is never advised.
    pub fn changes_results(&self) -> bool {
        matches!(self, Self::LosesRows(_))
    }
}

impl fmt::Display for Hazard {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::LosesRows(class) => write!(out, "queries can miss rows through the operator class {class}"),
            Self::ClassRaises(class) => {
                write!(out, "a write fails if the operator class {class} raises an error for its value")
            }
            Self::UntestedClass(class) => write!(out, "the operator class {class} has not been tested on this type"),
            Self::ExpressionRaises(sql) => write!(out, "a write fails if {sql} raises an error for its row"),
            Self::Forbidden(function) => write!(out, "a write fails if its role may not execute {function}()"),
            Self::Oversize => write!(out, "a write fails if its key is over 2.7 kB compressed"),
            Self::Duplicates => write!(out, "a write slows down with each row that has the same key"),
        }
    }
}

impl Definition {
    /// Returns the hazards, the gravest first. The settings must be neutral.
    pub(super) fn find_hazards(&self, classes: &Classes) -> Vec<Hazard> {
        let mut found = self.keys().filter_map(|(key, class)| of_key(key, class, classes)).collect_vec();
        let raising = self.columns.iter().filter(|column| column.operand.may_raise).map(|it| it.operand.sql.clone());
        let unsafe_tests = self.predicate.iter().filter(|&&test| !is_safe_test(test, classes));
        let raising = raising.chain(unsafe_tests.map(|&test| operand::describe(test, self.table).sql));
        found.extend(raising.map(Hazard::ExpressionRaises));

        // Each writer's own right is checked, and a dependency on the function does not stand in the way of REVOKE.
        let expressions = self.columns.iter().map(|column| column.expression).chain(self.predicate.iter().copied());
        let forbidden = expressions.flat_map(Node::functions).filter(|&it| !version::may_execute(it, EVERYONE));
        found.extend(forbidden.map(|function| Hazard::Forbidden(catalog::function_name(function))));
        if !self.is_bounded() {
            found.push(Hazard::Oversize);
        }
        if self.method == Method::Hash {
            found.push(Hazard::Duplicates);
        }
        found.into_iter().sorted().dedup().collect()
    }
}

fn of_key(key: &Column, class: &Class, classes: &Classes) -> Option<Hazard> {
    let name = class.name.clone();
    let value = key.expression;
    // Methods other than btree and hash compare bytes, which a nondeterministic collation does not.
    let is_loose = key.collation != Oid::INVALID && !catalog::is_deterministic(key.collation);
    match classes.soundness(class, key.type_oid) {
        _ if is_loose && !matches!(class.method, Method::Btree | Method::Hash) => Some(Hazard::LosesRows(name)),
        Soundness::LosesRows => Some(Hazard::LosesRows(name)),
        Soundness::Raises => Some(Hazard::ClassRaises(name)),
        Soundness::Untested => Some(Hazard::UntestedClass(name)),
        Soundness::Harmless => {
            let may_raise =
                postgis::may_lack_a_box(value.type_oid(), value.type_modifier()) && !postgis::is_total(value);
            may_raise.then_some(Hazard::ClassRaises(name))
        }
    }
}

/// Returns true if a predicate's clause cannot raise an error. The comparisons of a harmless btree class count as safe,
/// because they were tested with the class.
fn is_safe_test(test: Node, classes: &Classes) -> bool {
    let is_vetted_comparison = |node: Node| {
        OperatorCall::of(node).filter(|call| call.operator != Oid::INVALID).is_some_and(|call| {
            let fits = classes.fitting(call.arguments[0].type_oid());
            let mut vetted =
                fits.iter().filter(|it| (it.class.method, it.soundness) == (Method::Btree, Soundness::Harmless));
            let operators = [call.operator, catalog::negator(call.operator)];
            vetted.any(|fit| operators.iter().any(|&it| catalog::strategy(it, fit.class.family) != 0))
        })
    };
    test.descendants().into_iter().all(|node| operand::is_total(node) || is_vetted_comparison(node))
}
