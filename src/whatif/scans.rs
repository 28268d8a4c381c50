//! Describes the paths that read a table, a subquery or a function.

use itertools::Itertools;
use pgrx::pg_sys::{self, IndexClause, IndexPath, NodeTag, Path, RelOptInfo};
use prediction::Uncertain;
use prediction::plan::{IndexKind, IndexSearch, PlanNode, PlanOperator, ScannedTable};

use super::operators::{PathReader, clauses};
use crate::pg::expr::OperatorCall;
use crate::pg::node::{Items, Node, Ptr};
use crate::pg::path::ClauseInfo;
use crate::pg::{catalog, version};

impl PathReader<'_> {
    pub fn scan(self, path: Ptr<Path>) -> PlanNode {
        let relation = path.at(|it| it.parent).expect("a path has a relation");
        let Some(entry) = self.root.entry(relation.relid).filter(|_| relation.relid > 0) else {
            return self.by_cost(path);
        };
        let mut all = clauses(relation.list(|it| it.baserestrictinfo));
        all.extend(path.at(|it| it.param_info).into_iter().flat_map(|it| clauses(it.list(|it| it.ppi_clauses))));
        let bitmap = path.cast::<pg_sys::BitmapHeapPath>().and_then(|it| it.at(|it| it.bitmapqual));
        let indexes = index_paths(bitmap.unwrap_or(path));
        let filter = all.iter().copied().filter(|&it| !indexes.iter().any(|&index| settles(index, it))).collect_vec();
        let heap = ScannedTable {
            id: entry.relid.to_u32(),
            rows: relation.tuples,
            pages: f64::from(relation.pages).max(1.0),
            all_visible: relation.allvisfrac,
            last_columns: [
                last_column(filter.iter().map(|it| it.expression()), relation),
                last_column(path.outputs(), relation),
            ],
            divisor: if path.parallel_aware { path.parallel_divisor() } else { 1.0 },
        };
        let mut children = Vec::new();
        let operator = match (path.pathtype, bitmap) {
            (NodeTag::T_SeqScan, _) => PlanOperator::SeqScan(heap),
            (NodeTag::T_IndexScan, _) => PlanOperator::IndexScan(heap, self.search(indexes[0], relation)),
            (NodeTag::T_IndexOnlyScan, _) => PlanOperator::IndexOnlyScan(heap, self.search(indexes[0], relation)),
            (_, Some(bitmap)) => {
                let mut searches = Vec::new();
                let found = self.bitmap(bitmap, relation, &mut searches);
                PlanOperator::BitmapScan(heap, searches, found)
            }
            (NodeTag::T_SubqueryScan, _) if let Some(root) = relation.at(|it| it.subroot) => {
                children.extend(path.inputs().into_iter().map(|input| self.query(root, input)));
                PlanOperator::Projection
            }
            (NodeTag::T_CteScan, _) => {
                let name = [b"CTE ", entry.string(|it| it.ctename).unwrap_or_default().to_bytes()].concat();
                let known = self.with_queries.borrow().iter().rfind(|it| it.0 == name).map(|it| it.1);
                PlanOperator::StoredScan { rows: known.unwrap_or(Uncertain::exact(relation.tuples)) }
            }
            _ => return self.by_cost(path),
        };
        let selectivity = self.selectivities().of_scan(relation, &all, &[]);
        let mut node = PlanNode { selectivity, ..PlanNode::new(operator, children, path.width()) };
        let conditions = filter.into_iter().map(|it| (it.expression(), self.root.selectivity(relation, [it.node()])));
        self.add_filter(&mut node, conditions, path.rows);
        node
    }

    /// Returns the share of the rows that the bitmap holds, and adds the searches that fill it.
    fn bitmap(self, path: Ptr<Path>, relation: Ptr<RelOptInfo>, searches: &mut Vec<IndexSearch>) -> Uncertain {
        if let Some(index) = path.cast() {
            return searches.push_mut(self.search(index, relation)).found;
        }
        let parts = path.inputs().into_iter().map(|part| self.bitmap(part, relation, searches)).collect_vec();
        match path.type_ {
            NodeTag::T_BitmapAndPath => parts.into_iter().product(),
            _ => Uncertain::from_fn(|end| parts.iter().map(|part| part.at(end)).sum::<f64>().min(1.0)),
        }
    }

    fn search(self, path: Ptr<IndexPath>, relation: Ptr<RelOptInfo>) -> IndexSearch {
        let index = path.at(|it| it.indexinfo).expect("an index path has an index");
        let kind = match index.relam {
            pg_sys::BTREE_AM_OID | pg_sys::HASH_AM_OID => IndexKind::Btree,
            pg_sys::GIN_AM_OID => IndexKind::Gin,
            pg_sys::BRIN_AM_OID => IndexKind::Brin,
            _ if path.indexorderbys.is_null() => IndexKind::Gist,
            _ => IndexKind::NearestFirst,
        };
        let conditions = path.list(|it| it.indexclauses).of_type::<IndexClause>().collect_vec();
        let predicate = index.list(|it| it.indpred).collect_vec();
        let under_keys = |count: i32| {
            let served = conditions.iter().filter(|it| i32::from(it.indexcol) < count).flat_map(|&it| searched(it));
            self.selectivities().of_scan(relation, &served.collect_vec(), &predicate)
        };
        let equal = |key| conditions.iter().any(|&it| i32::from(it.indexcol) == key && is_equality(it));
        let equal_keys = (0..index.nkeycolumns).take_while(|&key| equal(key)).count() as i32;
        let used_keys = conditions.iter().map(|it| i32::from(it.indexcol) + 1).max().unwrap_or(0);
        let listed_values = |first_key: i32| {
            let later = conditions.iter().filter(|it| i32::from(it.indexcol) >= first_key);
            let calls = later.filter_map(|it| OperatorCall::of(it.at(|it| it.rinfo)?.expression()));
            calls.filter(|it| it.over_array).map(|it| version::array_length(it.arguments[1])).product::<f64>()
        };
        let found = match kind {
            // The planner allows for whole ranges of pages, which counting rows would not.
            IndexKind::Brin => Uncertain::estimated((path.indexselectivity * listed_values(0)).min(1.0), 0.0),
            _ => under_keys(used_keys),
        };
        let under = |count: i32| if count >= used_keys { found } else { under_keys(count) };
        // A btree stops narrowing at its first key without an equality. From 18 it can skip ahead, and the planner's
        // cost then bounds the entries.
        let scanned = if kind == IndexKind::Btree { under(equal_keys + 1) } else { found };
        let passes = if kind == IndexKind::Btree && version::RESCANS_FOR_EACH_VALUE {
            listed_values(equal_keys + 1)
        } else {
            1.0
        };
        let affordable = path.indextotalcost / self.settings.index_row_cost / relation.tuples.max(1.0);
        let scanned = Uncertain::from_fn(|end| {
            scanned.at(end).min(affordable * (found.at(end) / path.indexselectivity).max(1.0)).max(found.at(end))
                * passes
        });
        let first_key = index.list(|it| it.indextlist).of_type::<pg_sys::TargetEntry>().next();
        let first_key = first_key.and_then(|it| it.at(|it| it.expr)).map(Ptr::node);
        IndexSearch {
            kind,
            pages: index.pages.into(),
            entries: index.tuples,
            descents: listed_values(0),
            leading: if kind == IndexKind::Btree { under(1) } else { found },
            scanned,
            found,
            scatter: first_key.map_or(1.0, |key| self.scatter(key, relation, found.likely() * relation.tuples)),
            is_in_heap_order: kind == IndexKind::Btree && equal_keys == index.nkeycolumns,
            probe_order: conditions.first().and_then(|&it| self.probe_order(it, relation)).unwrap_or(0.0),
        }
    }

    /// Rows lie together where the key follows the table's order, or where those of one value were written together.
    fn scatter(self, key: Node, relation: Ptr<RelOptInfo>, rows: f64) -> f64 {
        let pages_per_row = f64::from(relation.pages) / relation.tuples.max(1.0);
        let by_order = 1.0 - self.root.statistics(relation, key).correlation.powi(2) + pages_per_row;
        let estimates = self.selectivities();
        let by_value = || {
            let column = key.cast::<pg_sys::Var>().filter(|_| rows > 1.0)?.varattno;
            estimates.counter?.borrow_mut().pages_per_row(estimates.sampled_table(relation)?, column)
        };
        by_order.min(by_value().unwrap_or(1.0)).min(1.0)
    }

    /// Returns how closely the outer table's order follows the value that a loop looks up.
    fn probe_order(self, condition: Ptr<IndexClause>, relation: Ptr<RelOptInfo>) -> Option<f64> {
        let outer =
            condition.at(|it| it.rinfo)?.expression().variables().find(|it| it.varno as u32 != relation.relid)?;
        Some(self.root.statistics(self.root.relation(outer.varno as u32)?, outer.node()).correlation.powi(2))
    }
}

fn index_paths(path: Ptr<Path>) -> Vec<Ptr<IndexPath>> {
    match path.type_ {
        NodeTag::T_BitmapAndPath | NodeTag::T_BitmapOrPath => path.inputs().into_iter().flat_map(index_paths).collect(),
        _ => path.cast().into_iter().collect(),
    }
}

/// Returns the conditions that the index searches by. For a lossy one, such as a distance, they are derived and wider.
fn searched(condition: Ptr<IndexClause>) -> Vec<ClauseInfo> {
    let original = condition.at(|it| it.rinfo);
    let is_join = original.is_some_and(|it| it.at(|it| it.clause_relids).is_some_and(|it| it.members().count() > 1));
    // The planner has no estimate for a box that is derived from another table's row.
    if condition.lossy && !is_join {
        clauses(condition.list(|it| it.indexquals))
    } else {
        original.into_iter().collect()
    }
}

fn is_equality(condition: Ptr<IndexClause>) -> bool {
    let Some(clause) = condition.at(|it| it.rinfo).map(ClauseInfo::expression) else { return false };
    match OperatorCall::of(clause) {
        Some(call) => {
            call.operator != pg_sys::Oid::INVALID
                && catalog::restriction_estimator(call.operator) == pg_sys::F_EQSEL.into()
        }
        None if clause.type_ == NodeTag::T_RowCompareExpr => false,
        None => clause.cast::<pg_sys::NullTest>().is_none_or(|it| it.nulltesttype == pg_sys::NullTestType::IS_NULL),
    }
}

/// Returns whether every row from the index passes the clause, by the search or by the index's predicate.
fn settles(path: Ptr<IndexPath>, clause: ClauseInfo) -> bool {
    let is_same = |other: ClauseInfo| {
        other.raw() == clause.raw() || !clause.parent_ec.is_null() && other.parent_ec == clause.parent_ec
    };
    let holds = |list: Items| list.of_type().any(is_same);
    let is_implied = path.at(|it| it.indexinfo).is_some_and(|index| {
        let own = index.at(|it| it.rel).is_some_and(|it| holds(it.list(|it| it.baserestrictinfo)));
        own && !holds(index.list(|it| it.indrestrictinfo))
    });
    let exact = path.list(|it| it.indexclauses).of_type::<IndexClause>().filter(|it| !it.lossy);
    is_implied || exact.filter_map(|it| it.at(|it| it.rinfo)).any(is_same)
}

fn last_column(expressions: impl Iterator<Item = Node>, relation: Ptr<RelOptInfo>) -> f64 {
    let own = expressions.flat_map(Node::variables).filter(|it| it.varno as u32 == relation.relid);
    own.map(|it| it.varattno).max().unwrap_or(0).max(0).into()
}
