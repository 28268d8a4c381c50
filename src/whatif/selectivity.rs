//! Gives each set of conditions a selectivity with a range: the planner's, corrected where a sample knows better.

use std::cell::RefCell;

use itertools::Itertools;
use pgrx::pg_sys::{self, NodeTag, Oid, PlannerInfo, RelOptInfo, RelOptKind};
use prediction::Uncertain;

use super::counting::{FilteredTable, RowCounter, is_countable};
use super::sample;
use crate::pg::catalog;
use crate::pg::expr::OperatorCall;
use crate::pg::node::{Node, Ptr};
use crate::pg::path::ClauseInfo;

/// These estimators read a column's histogram and its most common values.
const FROM_STATISTICS: [u32; 6] = [
    pg_sys::F_EQSEL,
    pg_sys::F_NEQSEL,
    pg_sys::F_SCALARLTSEL,
    pg_sys::F_SCALARLESEL,
    pg_sys::F_SCALARGTSEL,
    pg_sys::F_SCALARGESEL,
];

/// Estimates within one query level.
#[derive(Clone, Copy)]
pub struct Selectivities<'a> {
    pub root: Ptr<PlannerInfo>,
    /// Without a counter, the planner's estimates stand.
    pub counter: Option<&'a RefCell<RowCounter>>,
}

impl Selectivities<'_> {
    /// Returns the share of a relation's rows that pass its own conditions and, for one outer row, those of a join.
    pub fn of_scan(self, relation: Ptr<RelOptInfo>, clauses: &[ClauseInfo], predicate: &[Node]) -> Uncertain {
        let (joins, own): (Vec<ClauseInfo>, Vec<ClauseInfo>) =
            clauses.iter().partition(|&&it| self.relations_of(it).len() > 1);
        let own = own.iter().map(|it| it.node()).chain(predicate.iter().copied()).collect_vec();
        self.of_filter(relation, &own) * self.of_joins(&joins, Some((relation.relid, &own)))
    }

    /// Returns the share of all pairs that pass the clauses. `scanned` names a relation of which only these conditions
    /// have been applied so far.
    pub fn of_joins(self, clauses: &[ClauseInfo], scanned: Option<(u32, &[Node])>) -> Uncertain {
        let by_relations = clauses.iter().map(|&it| (self.relations_of(it), it)).sorted_by(|a, b| a.0.cmp(&b.0));
        let of_group = |(numbers, group): (Vec<u32>, _)| {
            let group = Iterator::map(group, |(_, clause): (_, ClauseInfo)| clause);
            let (keys, others): (Vec<_>, Vec<_>) = group.partition(|it| it.can_join && !it.mergeopfamilies.is_null());
            let guess = |clause| Uncertain::estimated(self.root.pair_selectivity(clause), 1.0);
            self.of_keys(&numbers, &keys, scanned) * others.into_iter().map(guess).product()
        };
        by_relations.chunk_by(|it| it.0.clone()).into_iter().map(of_group).product()
    }

    /// Returns the table behind a relation, if it is worth a sample. A partition is not, since there may be thousands.
    pub fn sampled_table(self, relation: Ptr<RelOptInfo>) -> Option<Oid> {
        let is_table = |number| self.root.entry(number).filter(|it| it.rtekind == pg_sys::RTEKind::RTE_RELATION);
        let is_partition = relation.reloptkind == RelOptKind::RELOPT_OTHER_MEMBER_REL
            && self.root.parent_of(relation.relid).and_then(is_table).is_some();
        let entry = is_table(relation.relid).filter(|it| !it.inh && it.tablesample.is_null() && !is_partition)?;
        catalog::is_indexable(entry.relid, entry.relkind).then_some(entry.relid)
    }

    /// From PostgreSQL 16 a clause's relations include outer joins, which are left out here.
    fn relations_of(self, clause: ClauseInfo) -> Vec<u32> {
        let all = clause.at(|it| it.clause_relids).into_iter().flat_map(Ptr::members);
        all.map(|it| it as u32).filter(|&it| self.root.relation(it).is_some()).collect()
    }

    /// Each of `conditions` is a clause with the planner's notes on it, or a bare expression.
    fn of_filter(self, relation: Ptr<RelOptInfo>, conditions: &[Node]) -> Uncertain {
        let (countable, others): (Vec<_>, Vec<_>) = conditions.iter().partition(|&&it| is_countable(expression(it)));
        let planned = self.planned(relation, &countable);
        // Statistics come from a sample too, so another adds nothing where they describe the conditions.
        let evidence = match self.counter {
            Some(counter) if !self.are_described(relation, &countable) => {
                self.filtered(relation, &countable).and_then(|rows| counter.borrow_mut().filter(&rows))
            }
            _ => None,
        };
        evidence.map_or(planned, |it| it.correct(planned)) * self.planned(relation, &others)
    }

    fn planned(self, relation: Ptr<RelOptInfo>, conditions: &[Node]) -> Uncertain {
        if conditions.is_empty() {
            return Uncertain::ONE;
        }
        let likely = self.root.selectivity(relation, conditions.iter().copied());
        // Columns may be so alike that the narrowest of them decides alone.
        let by_column =
            conditions.iter().filter_map(|&it| Some((self.described_column(relation, it)?, it))).into_group_map();
        let bounds = by_column.into_values().map(|alike| self.root.selectivity(relation, alike));
        Uncertain::estimated(likely, bounds.fold(1.0, f64::min))
    }

    /// Returns whether one column's statistics give the selectivity of all the conditions.
    fn are_described(self, relation: Ptr<RelOptInfo>, conditions: &[Node]) -> bool {
        let mut columns = conditions.iter().map(|&it| self.described_column(relation, it));
        conditions.is_empty() || columns.all_equal_value().is_ok_and(|column| column.is_some())
    }

    fn described_column(self, relation: Ptr<RelOptInfo>, condition: Node) -> Option<i16> {
        let column = tested_column(condition)?;
        self.root.statistics(relation, column.node()).distinct.map(|_| column.varattno)
    }

    fn filtered(self, relation: Ptr<RelOptInfo>, countable: &[Node]) -> Option<FilteredTable> {
        let by_cost = countable.iter().map(|&it| (it.cost_per_row(), it)).sorted_by(|a, b| a.0.total_cmp(&b.0));
        FilteredTable::new(self.sampled_table(relation)?, by_cost.map(|it| expression(it.1)).collect())
    }

    /// `keys` are equalities between the relations with these numbers.
    fn of_keys(self, numbers: &[u32], keys: &[ClauseInfo], scanned: Option<(u32, &[Node])>) -> Uncertain {
        if keys.is_empty() {
            return Uncertain::ONE;
        }
        let rows = numbers.iter().filter_map(|&it| self.root.relation(it)).map(|it| it.tuples).fold(1.0, f64::max);
        // Without statistics the planner takes a key to have 200 values, but most joins are by a key that is unique.
        let of_key = |&key: &ClauseInfo| {
            let planned = self.root.pair_selectivity(key);
            if self.has_statistics(key) { planned } else { planned.min(1.0 / rows) }
        };
        let each = keys.iter().map(of_key).collect_vec();
        let narrowest = each.iter().copied().fold(1.0, f64::min);
        // Several keys together have no more values than the larger side has rows.
        let planned = Uncertain::estimated(each.iter().product::<f64>().max(narrowest.min(1.0 / rows)), narrowest);
        self.count_pairs(numbers, keys, scanned).map_or(planned, |evidence| evidence.correct(planned))
    }

    fn has_statistics(self, key: ClauseInfo) -> bool {
        let is_known = |column: Ptr<pg_sys::Var>| {
            let relation = self.root.relation(column.varno as u32);
            relation.is_some_and(|it| self.root.statistics(it, column.node()).distinct.is_some())
        };
        key.expression().variables().any(is_known)
    }

    fn count_pairs(
        self,
        numbers: &[u32],
        keys: &[ClauseInfo],
        scanned: Option<(u32, &[Node])>,
    ) -> Option<prediction::counts::Evidence> {
        let (counter, &[first, second]) = (self.counter?, numbers) else { return None };
        let pairs: Vec<_> = keys.iter().map(|key| equal_columns(key.expression(), first)).collect::<Option<_>>()?;
        let columns: (Vec<_>, Vec<_>) = pairs.into_iter().sorted().unzip();
        let side = |number: u32| {
            let relation = self.root.relation(number)?;
            let conditions = match scanned {
                Some((scanned, conditions)) if scanned == number => conditions.to_vec(),
                _ => relation.list(|it| it.baserestrictinfo).collect(),
            };
            let countable = conditions.into_iter().filter(|&it| is_countable(expression(it))).collect_vec();
            // A look-up of one row among millions finds nothing in the sample.
            let is_too_narrow = || {
                relation.tuples > sample::ROWS
                    && self.root.selectivity(relation, countable.iter().copied()) * sample::ROWS < 1.0
            };
            if self.are_described(relation, &countable) && is_too_narrow() {
                None
            } else {
                self.filtered(relation, &countable)
            }
        };
        counter.borrow_mut().join([(&side(first)?, &columns.0), (&side(second)?, &columns.1)])
    }
}

fn expression(condition: Node) -> Node {
    condition.cast().map_or(condition, ClauseInfo::expression)
}

/// Returns the column of a condition that the planner estimates from that column's statistics alone.
fn tested_column(condition: Node) -> Option<Ptr<pg_sys::Var>> {
    let condition = expression(condition);
    let tested = match OperatorCall::of(condition) {
        Some(call) => {
            let estimator = (call.operator != Oid::INVALID).then(|| catalog::restriction_estimator(call.operator))?;
            let with_columns = call.arguments.into_iter().filter(|it| it.variables().next().is_some());
            with_columns.exactly_one().ok().filter(|_| FROM_STATISTICS.contains(&estimator.to_u32()))?
        }
        None if condition.type_ == NodeTag::T_NullTest => condition.cast::<pg_sys::NullTest>()?.at(|it| it.arg)?.node(),
        None => condition,
    };
    tested.bare().cast()
}

/// Returns the columns of an equality, that of relation `first` first, if equal values have equal bytes.
fn equal_columns(equality: Node, first: u32) -> Option<(i16, i16)> {
    let [left, right] = OperatorCall::of(equality)?.arguments[..] else { return None };
    let [left, right] = [left.bare().cast::<pg_sys::Var>()?, right.bare().cast::<pg_sys::Var>()?];
    let are_both = |types: &[Oid]| types.contains(&left.vartype) && types.contains(&right.vartype);
    let are_alike = are_both(&[pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID])
        || are_both(&[pg_sys::TEXTOID, pg_sys::VARCHAROID])
        || (left.vartype, left.vartypmod) == (right.vartype, right.vartypmod) && catalog::is_built_in(left.vartype);
    let [ours, theirs] = if left.varno as u32 == first { [left, right] } else { [right, left] };
    (are_alike && ours.varattno > 0 && theirs.varattno > 0).then_some((ours.varattno, theirs.varattno))
}
