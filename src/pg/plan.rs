//! Walks finished plans.

use pgrx::pg_sys::{self, Oid, Plan, PlanInvalItem, PlannedStmt};

use super::ffi::unguarded;
use super::node::Ptr;

impl Ptr<PlannedStmt> {
    /// Returns the main tree, then those of subqueries and CTEs.
    pub fn trees(self) -> impl Iterator<Item = Ptr<Plan>> {
        self.at(|it| it.planTree).into_iter().chain(self.list(|it| it.subplans).of_type())
    }

    pub fn nodes(self) -> Vec<Ptr<Plan>> {
        let mut nodes: Vec<_> = self.trees().collect();
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            nodes.extend(node.children());
            next += 1;
        }
        nodes
    }

    pub fn entry(self, number: u32) -> Option<Ptr<pg_sys::RangeTblEntry>> {
        self.at(|it| it.rtable)?.numbered(number as usize)?.cast()
    }
}

impl Ptr<Plan> {
    /// A join's outer side comes before its inner side.
    pub fn children(self) -> Vec<Ptr<Plan>> {
        let list = None
            .or_else(|| Some(self.cast::<pg_sys::Append>()?.list(|it| it.appendplans)))
            .or_else(|| Some(self.cast::<pg_sys::MergeAppend>()?.list(|it| it.mergeplans)))
            .or_else(|| Some(self.cast::<pg_sys::BitmapAnd>()?.list(|it| it.bitmapplans)))
            .or_else(|| Some(self.cast::<pg_sys::BitmapOr>()?.list(|it| it.bitmapplans)))
            .or_else(|| Some(self.cast::<pg_sys::CustomScan>()?.list(|it| it.custom_plans)));
        let subquery = self.cast::<pg_sys::SubqueryScan>().and_then(|it| it.at(|it| it.subplan));
        let direct = [self.at(|it| it.lefttree), self.at(|it| it.righttree), subquery];
        direct.into_iter().flatten().chain(list.into_iter().flat_map(|list| list.of_type())).collect()
    }

    pub fn index(self) -> Option<Oid> {
        None.or_else(|| Some(self.cast::<pg_sys::IndexScan>()?.indexid))
            .or_else(|| Some(self.cast::<pg_sys::IndexOnlyScan>()?.indexid))
            .or_else(|| Some(self.cast::<pg_sys::BitmapIndexScan>()?.indexid))
    }
}

/// Collects items for a plan's `invalItems`. They are made unguarded, for the path of every statement.
#[derive(Clone, Copy, Default)]
pub struct InvalItems(*mut pg_sys::List);

impl InvalItems {
    pub fn push(&mut self, cache: i32, value: u32) {
        // SAFETY: the item is filled before the list gets it.
        unsafe {
            let item = unguarded::palloc(size_of::<PlanInvalItem>()).cast::<PlanInvalItem>();
            item.write(PlanInvalItem { type_: pg_sys::NodeTag::T_PlanInvalItem, cacheId: cache, hashValue: value });
            self.0 = unguarded::lappend(self.0, item.cast());
        }
    }

    /// The plan must be fresh from the planner.
    pub fn append_to(self, plan: Ptr<PlannedStmt>) {
        // SAFETY: both are lists of such items, and no one else has the plan yet.
        unsafe { (*plan.raw()).invalItems = unguarded::list_concat(plan.invalItems, self.0) }
    }
}
