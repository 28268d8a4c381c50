//! Reads a statement's shape from what the planner made of it. By then views, subqueries and row policies have been
//! flattened into each table's own conditions, equalities have been carried across joins, and constants are folded.

mod condition;
mod filter;
mod mentions;
mod relation;
mod ways;

use std::cell::RefCell;

use advisor::upkeep::{Change, Write};
use advisor::workload::Price;
use advisor::{Key, Method, Operand, Scan};
use itertools::Itertools;
use pgrx::pg_sys::{self, CmdType, Oid};

use crate::pg::classes::Classes;
use crate::pg::node::Ptr;
use crate::pg::sandbox::PgResult;
use crate::pg::{catalog, sandbox, text, version};
use crate::whatif::{PlannableStatement, PlannedTable, Pricer, Scenario, operand};
use relation::Relation;

/// Describes a statement under the indexes that exist.
pub struct Shape {
    pub price: Price,
    /// Lists the indexes that the plan uses.
    pub indexes: Vec<Oid>,
    pub tables: Vec<Oid>,
    pub scans: Vec<Scan>,
    /// The row counts are the planner's estimates.
    pub writes: Vec<Write>,
}

pub fn shape(statement: &PlannableStatement, hidden: &[Oid], classes: &Classes, pricer: &Pricer) -> PgResult<Shape> {
    let found = RefCell::new(Vec::new());
    let inspect = |tables: &[PlannedTable]| {
        found.borrow_mut().push(sandbox::neutral(statement.role(), || Ok(scans(tables, classes))));
    };
    pricer.plan(statement, Scenario::new(&[], hidden).inspected(&inspect), |planned, price| {
        planned.refuse_temporary_tables()?;
        Ok(Shape {
            price,
            indexes: planned.indexes(),
            tables: planned.tables(),
            scans: found.take().into_iter().flatten_ok().try_collect()?,
            writes: planned.plans.iter().flat_map(|&plan| writes(plan)).collect(),
        })
    })
}

fn scans(tables: &[PlannedTable], classes: &Classes) -> Vec<Scan> {
    let relations = tables.iter().filter_map(|&(root, info)| Relation::new(root, info, classes));
    // The largest partition that was not pruned speaks for the rest.
    let largest = relations.sorted_by_key(|it| std::cmp::Reverse(it.info.pages)).unique_by(Relation::occurrence);
    largest.map(|relation| scan(&relation)).collect()
}

fn scan(relation: &Relation) -> Scan {
    let restrictions = relation.restrictions().collect_vec();
    let mut conditions = condition::all_of(relation, restrictions.iter().copied().chain(relation.join_clauses()));
    conditions.extend(condition::equi_joins(relation));
    conditions.extend(condition::nearest(relation));
    let arms = restrictions.iter().flat_map(|&clause| condition::arms(clause));
    Scan {
        table: relation.family.to_u32(),
        pages: relation.info.pages.into(),
        rows: relation.info.tuples,
        selectivity: relation.info.rows / relation.info.tuples.max(1.0),
        mentions: mentions::of(relation, &conditions),
        alternatives: arms
            .map(|arm| condition::all_of(relation, arm.into_iter()))
            .filter(|arm| !arm.is_empty())
            .collect(),
        filters: filter::all_of(relation, &restrictions),
        order: order(relation),
        columns: columns(relation),
        wanted_extensions: ways::wanted_extensions(relation, &restrictions, &conditions),
        conditions,
    }
}

/// Returns as much of the wanted order as this table can give. A join gets none unless there is a LIMIT, because it
/// reads all its rows anyway.
fn order(relation: &Relation) -> Vec<Key> {
    let alone = relation.root.at(|it| it.all_baserels).is_some_and(|all| all.members().count() == 1);
    let key = |path_key: Ptr<pg_sys::PathKey>| {
        let class = path_key.at(|it| it.pk_eclass)?;
        let expression = relation.member_of(class)?;
        let fits = relation.classes.fitting(expression.type_oid());
        let fit =
            fits.iter().find(|fit| fit.class.method == Method::Btree && fit.class.family == path_key.pk_opfamily)?;
        let key = operand::key(relation.operand(expression)?, expression, fit, class.ec_collation);
        Some(Key { descending: version::is_descending(path_key), nulls_first: path_key.pk_nulls_first, ..key })
    };
    if alone || relation.root.tuple_fraction > 0.0 {
        relation.root.list(|it| it.query_pathkeys).of_type().map_while(key).collect()
    } else {
        Vec::new()
    }
}

/// Returns the columns that the scan reads, but only if all are of bounded size, so that covering a query can never
/// make a write fail.
fn columns(relation: &Relation) -> Option<Vec<Operand>> {
    let output = relation.info.at(|it| it.reltarget)?.list(|it| it.exprs);
    let variables = output.chain(relation.restrictions()).flat_map(|node| node.variables());
    let own = variables.filter(|variable| variable.varno as u32 == relation.info.relid).unique_by(|it| it.varattno);
    let bounded_operand = |variable: Ptr<pg_sys::Var>| {
        let operand = relation.operand(variable.node())?;
        operand::largest_size(variable.node()).is_some().then_some(operand)
    };
    own.map(bounded_operand).collect()
}

fn writes(plan: Ptr<pg_sys::PlannedStmt>) -> Vec<Write> {
    let mut writes = Vec::new();
    for modify in plan.nodes().into_iter().filter_map(Ptr::cast::<pg_sys::ModifyTable>) {
        let Some(target) = plan.entry(modify.nominalRelation) else { continue };
        let names = version::updated_columns(plan, target)
            .into_iter()
            .flatten()
            .filter_map(|it| catalog::column_name(target.relid, it));
        let updated = names.map(|name| text::quote_identifier(&name).into()).collect_vec();
        let changes = match modify.operation {
            CmdType::CMD_UPDATE => vec![Change::Update(updated)],
            CmdType::CMD_DELETE => vec![Change::Delete],
            _ if updated.is_empty() => vec![Change::Insert],
            // For MERGE or ON CONFLICT, it is not known how the rows split.
            _ => vec![Change::Insert, Change::Update(updated)],
        };
        let rows = modify.at(|it| it.plan.lefttree).map_or(1.0, |input| input.plan_rows) / changes.len() as f64;
        writes.extend(changes.into_iter().map(|change| Write { table: target.relid.to_u32(), change, rows }));
    }
    writes
}
