//! One table in one query level, with the planner's knowledge of it.

use std::ptr::null_mut;

use advisor::Operand;
use pgrx::pg_sys::{self, JoinType::JOIN_INNER, Oid};

use super::operand;
use crate::pg::classes::Classes;
use crate::pg::node::{Items, Node, Ptr, make_list};
use crate::pg::{catalog, version};

pub struct Relation<'a> {
    pub root: Ptr<pg_sys::PlannerInfo>,
    pub info: Ptr<pg_sys::RelOptInfo>,
    pub table: Oid,
    /// The table that the statement named: this one, or the parent of which it is a partition or child.
    pub family: Oid,
    pub classes: &'a Classes,
    family_entry: u32,
}

#[derive(Clone, Copy)]
pub struct Statistics {
    /// `None` where the planner only guesses.
    pub distinct: Option<f64>,
    pub correlation: f64,
}

impl<'a> Relation<'a> {
    /// `None` for a table that cannot be indexed, or that the plan does not read after all.
    pub fn new(root: Ptr<pg_sys::PlannerInfo>, info: Ptr<pg_sys::RelOptInfo>, classes: &'a Classes) -> Option<Self> {
        // SAFETY: the array has a place for every entry.
        let entry = |number: u32| unsafe { Ptr::new(*root.simple_rte_array.add(number as usize)) };
        let parent = |number: u32| {
            let all = root.at(|it| it.append_rel_array)?;
            // SAFETY: so has this one, where it exists.
            unsafe { Ptr::new(*all.raw().add(number as usize)) }
        };
        let is_table = |&number: &u32| entry(number).is_some_and(|it| it.rtekind == pg_sys::RTEKind::RTE_RELATION);
        let lineage =
            std::iter::successors(Some(info.relid), |&child| parent(child).map(|it| it.parent_relid).filter(is_table));
        let (own, family_entry) = (entry(info.relid)?, lineage.last()?);
        // SAFETY: only reads the relation.
        let is_read = !info.pathlist.is_null() && !unsafe { pg_sys::is_dummy_rel(info.raw()) };
        let family = entry(family_entry)?.relid;
        (is_read && catalog::is_indexable(own.relid, own.relkind)).then_some(Self {
            root,
            info,
            table: own.relid,
            family,
            classes,
            family_entry,
        })
    }

    /// The same for all the partitions behind one mention of a table.
    pub fn occurrence(&self) -> (usize, u32) {
        (self.root.raw() as usize, self.family_entry)
    }

    /// This table or its parent, if the column is one of theirs.
    pub fn table_of(&self, column: Ptr<pg_sys::Var>) -> Option<Oid> {
        let entries = [(self.info.relid, self.table), (self.family_entry, self.family)];
        entries.into_iter().find(|it| (it.0, 0) == (column.varno as u32, column.varlevelsup)).map(|it| it.1)
    }

    pub fn restrictions(&self) -> impl Iterator<Item = Node> {
        clauses(self.info.list(|it| it.baserestrictinfo))
    }

    /// Those that are not plain equalities of an inner join.
    pub fn join_clauses(&self) -> impl Iterator<Item = Node> {
        clauses(self.info.list(|it| it.joininfo))
    }

    /// This table's expression among those known to be equal.
    pub fn member_of(&self, class: Ptr<pg_sys::EquivalenceClass>) -> Option<Node> {
        let own = |member: &Ptr<pg_sys::EquivalenceMember>| {
            member.at(|it| it.em_relids).is_some_and(|tables| tables.members().eq([self.info.relid as i32]))
        };
        Some(version::class_members(class, self.info.relid).find(own)?.at(|it| it.em_expr)?.node().bare())
    }

    /// How many of the expression's columns are this table's, and how many are other tables'.
    pub fn count_columns(&self, expression: Node) -> (usize, usize) {
        let count = |(own, others), it: Ptr<pg_sys::Var>| {
            if it.varno as u32 == self.info.relid { (own + 1, others) } else { (own, others + 1) }
        };
        expression.variables().fold((0, 0), count)
    }

    /// `None` unless the expression is over this table alone and fit to be advised as a key.
    pub fn operand(&self, expression: Node) -> Option<Operand> {
        let fit = matches!(self.count_columns(expression), (1.., 0)) && operand::is_advisable(expression, self.table);
        fit.then(|| operand::describe(expression, self.table))
    }

    /// Of all the clauses together.
    pub fn selectivity(&self, clauses: impl IntoIterator<Item = Node>) -> f64 {
        // SAFETY: the planner's state outlives the planning.
        unsafe {
            pg_sys::clauselist_selectivity(
                self.root.raw(),
                make_list(clauses),
                self.info.relid as _,
                JOIN_INNER,
                null_mut(),
            )
        }
    }

    pub fn statistics(&self, expression: Node) -> Statistics {
        let (mut data, mut slot, mut guessed) = (Default::default(), pg_sys::AttStatsSlot::default(), false);
        // SAFETY: as above. The statistics are read before their release.
        unsafe {
            pg_sys::examine_variable(self.root.raw(), expression.raw(), self.info.relid as _, &mut data);
            let distinct = pg_sys::get_variable_numdistinct(&mut data, &mut guessed);
            let (kind, numbers) = (pg_sys::STATISTIC_KIND_CORRELATION as _, pg_sys::ATTSTATSSLOT_NUMBERS as _);
            let analysed = !data.statsTuple.is_null();
            let found = analysed && pg_sys::get_attstatsslot(&mut slot, data.statsTuple, kind, Oid::INVALID, numbers);
            let correlation = if found && slot.nnumbers > 0 { f64::from(*slot.numbers).abs() } else { 0.0 };
            if let Some(release) = data.freefunc.filter(|_| analysed) {
                pg_sys::ffi::pg_guard_ffi_boundary(|| release(data.statsTuple));
            }
            Statistics { distinct: (analysed && !guessed).then_some(distinct), correlation }
        }
    }
}

fn clauses(list: Items) -> impl Iterator<Item = Node> {
    let varying = list.of_type::<pg_sys::RestrictInfo>().filter(|it| !it.pseudoconstant);
    varying.filter_map(|it| it.at(|it| it.clause)).map(Ptr::node)
}
