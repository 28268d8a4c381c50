//! Finds which of a table's columns stand in which clause of the statement.

use std::sync::Arc;

use advisor::{Clause, Condition};
use itertools::Itertools;
use pgrx::pg_sys;

use super::relation::Relation;
use crate::pg::node::{Items, Node};
use crate::pg::{catalog, text};

pub fn of(relation: &Relation, conditions: &[Condition]) -> Vec<(Clause, Arc<str>)> {
    let Some(query) = relation.root.at(|it| it.parse) else { return Vec::new() };
    let targets = || query.list(|it| it.targetList).of_type::<pg_sys::TargetEntry>();
    let listed = |list: Items| {
        let numbers = list.of_type::<pg_sys::SortGroupClause>().map(|it| it.tleSortGroupRef).collect_vec();
        targets().filter(|it| numbers.contains(&it.ressortgroupref)).map(|it| it.node()).collect_vec()
    };
    let clauses: [(Clause, Vec<Node>); 5] = [
        (Clause::Target, targets().filter(|it| !it.resjunk).map(|it| it.node()).collect()),
        (Clause::Where, relation.restrictions().collect()),
        (Clause::GroupBy, listed(query.list(|it| it.groupClause))),
        (Clause::Having, query.at(|it| it.havingQual).into_iter().collect()),
        (Clause::OrderBy, listed(query.list(|it| it.sortClause))),
    ];
    let named = clauses.into_iter().flat_map(|(clause, nodes)| {
        let names = nodes
            .into_iter()
            .flat_map(Node::variables)
            .filter_map(|it| catalog::column_name(relation.table_of(it)?, it.varattno));
        names.map(move |name| (clause, text::quote_identifier(&name).into()))
    });
    let joined = conditions.iter().filter(|it| it.joins).flat_map(|it| it.operand.columns.iter().cloned());
    named.chain(joined.map(|column| (Clause::Join, column))).unique().collect()
}
