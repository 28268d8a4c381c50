//! Reads the planner's paths. Unlike the finished plan, they still know each condition's selectivity and each index's
//! size. They can be read only before the planner renumbers its tables.

use std::ffi::CStr;
use std::hash::BuildHasher;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid, Path, PlannerInfo, RestrictInfo, UpperRelationKind};

use super::node::{Items, Node, Ptr, make_list};
use super::version;

pub type ClauseInfo = Ptr<RestrictInfo>;

/// Holds the settings that decide how a plan runs.
pub struct ExecutorSettings {
    pub work_mem_bytes: f64,
    pub hash_mem_bytes: f64,
    pub buffers: f64,
    /// A plan that costs more than the first is compiled, and more than the second, optimised too.
    pub jit_costs: [f64; 2],
    pub row_cost: f64,
    pub index_row_cost: f64,
}

impl ExecutorSettings {
    pub fn read() -> Self {
        // SAFETY: only this thread writes the settings.
        unsafe {
            let threshold = |cost: f64| if pg_sys::jit_enabled && cost >= 0.0 { cost } else { f64::INFINITY };
            Self {
                work_mem_bytes: f64::from(pg_sys::work_mem) * 1024.0,
                hash_mem_bytes: pg_sys::get_hash_memory_limit() as f64,
                buffers: f64::from(pg_sys::NBuffers),
                jit_costs: [pg_sys::jit_above_cost, pg_sys::jit_optimize_above_cost].map(threshold),
                row_cost: f64::max(pg_sys::cpu_tuple_cost, 1e-6),
                index_row_cost: f64::max(pg_sys::cpu_index_tuple_cost, 1e-9),
            }
        }
    }
}

impl Ptr<PlannerInfo> {
    fn final_paths(self) -> impl Iterator<Item = Ptr<Path>> {
        let relations = self.list(|it| it.upper_rels[UpperRelationKind::UPPERREL_FINAL as usize]);
        relations.of_type::<pg_sys::RelOptInfo>().flat_map(|it| it.list(|it| it.pathlist).of_type())
    }

    /// Returns the path that the outermost query's plan is about to be made of.
    pub fn best_path(self, is_cursor: bool) -> Option<Ptr<Path>> {
        // SAFETY: only this thread writes the setting.
        let share = if is_cursor { unsafe { pg_sys::cursor_tuple_fraction } } else { 1.0 };
        let cost = |path: &Ptr<Path>| path.startup_cost + share * (path.total_cost - path.startup_cost);
        self.final_paths().min_by(|a, b| cost(a).total_cmp(&cost(b)))
    }

    /// Returns the state and the path that a subquery's plan was made of.
    pub fn subquery(self, subplan: Ptr<pg_sys::SubPlan>) -> Option<(Self, Ptr<Path>)> {
        let (glob, number) = (self.at(|it| it.glob)?, subplan.plan_id as usize);
        let plan = glob.at(|it| it.subplans)?.numbered(number)?.cast::<pg_sys::Plan>()?;
        let root = glob.at(|it| it.subroots)?.numbered(number)?.cast::<PlannerInfo>()?;
        let distance = |path: &Ptr<Path>| (path.total_cost - plan.total_cost).abs();
        Some((root, root.final_paths().min_by(|a, b| distance(a).total_cmp(&distance(b)))?))
    }

    /// Returns the share of all pairs of rows that pass a join clause, whatever the kind of join.
    pub fn pair_selectivity(self, clause: ClauseInfo) -> f64 {
        let kind = pg_sys::JoinType::JOIN_INNER;
        let mut join = pg_sys::SpecialJoinInfo {
            type_: pg_sys::NodeTag::T_SpecialJoinInfo,
            min_lefthand: clause.left_relids,
            min_righthand: clause.right_relids,
            syn_lefthand: clause.left_relids,
            syn_righthand: clause.right_relids,
            jointype: kind,
            ..Default::default()
        };
        // SAFETY: the planner describes an inner join in the same way when it prices a hash join.
        unsafe { pg_sys::clause_selectivity(self.raw(), clause.raw().cast(), 0, kind, &mut join) }
    }

    /// Returns how many distinct values the expressions take in so many rows.
    pub fn distinct_values(self, expressions: Items, rows: f64) -> f64 {
        // SAFETY: the planner's state outlives the planning, and the last two arguments are optional.
        unsafe { pg_sys::estimate_num_groups(self.raw(), make_list(expressions), rows, null_mut(), null_mut()) }
    }
}

impl Ptr<Path> {
    /// A join's outer side comes first.
    pub fn inputs(self) -> Vec<Self> {
        let list = None
            .or_else(|| Some(self.cast::<pg_sys::AppendPath>()?.list(|it| it.subpaths)))
            .or_else(|| Some(self.cast::<pg_sys::MergeAppendPath>()?.list(|it| it.subpaths)))
            .or_else(|| Some(self.cast::<pg_sys::BitmapAndPath>()?.list(|it| it.bitmapquals)))
            .or_else(|| Some(self.cast::<pg_sys::BitmapOrPath>()?.list(|it| it.bitmapquals)));
        let direct = None
            .or_else(|| Some([self.cast::<pg_sys::MaterialPath>()?.at(|it| it.subpath), None]))
            .or_else(|| {
                self.cast::<pg_sys::JoinPath>().map(|it| [it.at(|it| it.outerjoinpath), it.at(|it| it.innerjoinpath)])
            })
            .or_else(|| {
                self.cast::<pg_sys::RecursiveUnionPath>().map(|it| [it.at(|it| it.leftpath), it.at(|it| it.rightpath)])
            })
            .or_else(|| self.cast().map(version::set_operation_inputs));
        direct.into_iter().flatten().flatten().chain(list.into_iter().flat_map(Items::of_type)).collect()
    }

    pub fn outputs(self) -> Items {
        self.at(|it| it.pathtarget).map_or(Items::of(None), |target| target.list(|it| it.exprs))
    }

    pub fn width(self) -> f64 {
        self.at(|it| it.pathtarget).map_or(0.0, |target| target.width.into())
    }

    /// Returns the planner's number of processes that share this path's rows, with the leader as part of one.
    pub fn parallel_divisor(self) -> f64 {
        let workers = f64::from(self.parallel_workers);
        // SAFETY: only this thread writes the setting.
        let leader = if unsafe { pg_sys::parallel_leader_participation } { 1.0 - 0.3 * workers } else { 0.0 };
        (workers + leader.max(0.0)).max(1.0)
    }
}

impl ClauseInfo {
    pub fn expression(self) -> Node {
        self.at(|it| it.clause).expect("a clause has an expression").node()
    }
}

impl Node {
    /// Hashes the whole tree, its constants included.
    pub fn digest(self) -> u64 {
        // SAFETY: the call only reads the node, and returns a new string.
        let text = unsafe { CStr::from_ptr(pg_sys::nodeToString(self.raw().cast())) };
        rustc_hash::FxBuildHasher.hash_one(text.to_bytes())
    }
}

/// Returns how many simple operators one call of the function is declared to be worth.
pub fn declared_cost(function: Oid) -> f64 {
    let mut cost = pg_sys::QualCost::default();
    // SAFETY: the planner's state and the call's node are optional.
    unsafe {
        pg_sys::add_function_cost(null_mut(), function, null_mut(), &mut cost);
        cost.per_tuple / f64::max(pg_sys::cpu_operator_cost, 1e-9)
    }
}

/// Raises an error where a recursion has come near the end of the stack.
pub fn check_stack_depth() {
    // SAFETY: the call has no precondition.
    unsafe { pg_sys::check_stack_depth() }
}
