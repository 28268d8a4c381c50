//! Wraps one table in one query level, with the planner's knowledge of it.

use advisor::Operand;
use pgrx::pg_sys::{self, Oid};

use crate::pg::classes::Classes;
use crate::pg::node::{Items, Node, Ptr};
use crate::pg::planner::ColumnStatistics;
use crate::pg::{catalog, version};
use crate::whatif::operand;

pub struct Relation<'a> {
    pub root: Ptr<pg_sys::PlannerInfo>,
    pub info: Ptr<pg_sys::RelOptInfo>,
    pub table: Oid,
    /// The statement named this table: `table` itself, or the parent of which it is a partition or child.
    pub family: Oid,
    pub classes: &'a Classes,
    family_entry: u32,
}

impl<'a> Relation<'a> {
    /// Returns `None` for a table that cannot be indexed, or that the plan does not read after all.
    pub fn new(root: Ptr<pg_sys::PlannerInfo>, info: Ptr<pg_sys::RelOptInfo>, classes: &'a Classes) -> Option<Self> {
        let is_table = |&number: &u32| root.entry(number).is_some_and(|it| it.rtekind == pg_sys::RTEKind::RTE_RELATION);
        let lineage = std::iter::successors(Some(info.relid), |&child| root.parent_of(child).filter(is_table));
        let own = root.entry(info.relid)?;
        let family_entry = lineage.last()?;
        let family = root.entry(family_entry)?.relid;
        (info.is_read() && catalog::is_indexable(own.relid, own.relkind)).then_some(Self {
            root,
            info,
            table: own.relid,
            family,
            classes,
            family_entry,
        })
    }

    /// Returns a key that is the same for all the partitions behind one mention of a table.
    pub fn occurrence(&self) -> (usize, u32) {
        (self.root.raw() as usize, self.family_entry)
    }

    /// Returns this table or its parent, if the column belongs to one of them.
    pub fn table_of(&self, column: Ptr<pg_sys::Var>) -> Option<Oid> {
        let entries = [(self.info.relid, self.table), (self.family_entry, self.family)];
        entries.into_iter().find(|it| (it.0, 0) == (column.varno as u32, column.varlevelsup)).map(|it| it.1)
    }

    pub fn restrictions(&self) -> impl Iterator<Item = Node> {
        clauses(self.info.list(|it| it.baserestrictinfo))
    }

    /// Returns the join clauses that are not plain equalities of an inner join.
    pub fn join_clauses(&self) -> impl Iterator<Item = Node> {
        clauses(self.info.list(|it| it.joininfo))
    }

    /// Returns this table's expression among those known to be equal.
    pub fn member_of(&self, class: Ptr<pg_sys::EquivalenceClass>) -> Option<Node> {
        let own = |member: &Ptr<pg_sys::EquivalenceMember>| {
            member.at(|it| it.em_relids).is_some_and(|tables| tables.members().eq([self.info.relid as i32]))
        };
        Some(version::class_members(class, self.info.relid).find(own)?.at(|it| it.em_expr)?.node().bare())
    }

    /// Counts how many of the expression's columns are this table's, and how many are other tables'.
    pub fn count_columns(&self, expression: Node) -> (usize, usize) {
        let count = |(own, others), it: Ptr<pg_sys::Var>| {
            if it.varno as u32 == self.info.relid { (own + 1, others) } else { (own, others + 1) }
        };
        expression.variables().fold((0, 0), count)
    }

    /// Returns `None` unless the expression is over this table alone and fit to be advised as a key.
    pub fn operand(&self, expression: Node) -> Option<Operand> {
        let fit = matches!(self.count_columns(expression), (1.., 0)) && operand::is_advisable(expression, self.table);
        fit.then(|| operand::describe(expression, self.table))
    }

    /// Returns the selectivity of all the clauses together.
    pub fn selectivity(&self, clauses: impl IntoIterator<Item = Node>) -> f64 {
        self.root.selectivity(self.info, clauses)
    }

    pub fn statistics(&self, expression: Node) -> ColumnStatistics {
        self.root.statistics(self.info, expression)
    }
}

fn clauses(list: Items) -> impl Iterator<Item = Node> {
    let varying = list.of_type::<pg_sys::RestrictInfo>().filter(|it| !it.pseudoconstant);
    varying.filter_map(|it| it.at(|it| it.clause)).map(Ptr::node)
}
