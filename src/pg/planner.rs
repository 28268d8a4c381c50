//! Reads and changes the planner's state, from inside its hooks.

use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, IndexOptInfo, NodeTag, Oid, PlannerInfo, RelOptInfo};

use super::classes::{self, Class};
use super::expr::OperatorCall;
use super::node::{Items, Node, Ptr, allocate_array, make_list};

/// The server's default for BRIN is the only range size that it knows for a hypothetical index.
pub const DEFAULT_RANGE_PAGES: u32 = 128;

#[derive(Clone, Copy)]
pub struct ColumnStatistics {
    /// The number of distinct values is `None` where the planner only guesses.
    pub distinct: Option<f64>,
    pub correlation: f64,
}

/// The planner sees only the first field; the cost estimator below finds the rest behind it.
#[repr(C)]
struct DescribedIndex {
    info: IndexOptInfo,
    range_pages: u32,
    estimate: pg_sys::amcostestimate_function,
}

impl Ptr<PlannerInfo> {
    pub fn entry(self, number: u32) -> Option<Ptr<pg_sys::RangeTblEntry>> {
        self.element(self.simple_rte_array, number)
    }

    pub fn relation(self, number: u32) -> Option<Ptr<RelOptInfo>> {
        self.element(self.simple_rel_array, number)
    }

    /// Returns the number of the range table entry that entry `number` is a partition, a child or a branch of.
    pub fn parent_of(self, number: u32) -> Option<u32> {
        self.element(self.append_rel_array, number).map(|it| it.parent_relid)
    }

    fn element<T>(self, array: *mut *mut T, number: u32) -> Option<Ptr<T>> {
        if array.is_null() || number >= self.simple_rel_array_size as u32 {
            return None;
        }
        // SAFETY: each of the three arrays has `simple_rel_array_size` elements.
        unsafe { Ptr::new(*array.add(number as usize)) }
    }

    /// Returns the share of the table's rows that pass all the clauses.
    pub fn selectivity(self, table: Ptr<RelOptInfo>, clauses: impl IntoIterator<Item = Node>) -> f64 {
        let (clauses, kind) = (make_list(clauses), pg_sys::JoinType::JOIN_INNER);
        // SAFETY: the planner's state outlives the planning.
        unsafe { pg_sys::clauselist_selectivity(self.raw(), clauses, table.relid as _, kind, null_mut()) }
    }

    pub fn statistics(self, table: Ptr<RelOptInfo>, expression: Node) -> ColumnStatistics {
        let mut data = pg_sys::VariableStatData::default();
        let mut slot = pg_sys::AttStatsSlot::default();
        let mut guessed = false;
        // SAFETY: the planner's state outlives the planning. The statistics are read before their release.
        unsafe {
            pg_sys::examine_variable(self.raw(), expression.raw(), table.relid as _, &mut data);
            let distinct = pg_sys::get_variable_numdistinct(&mut data, &mut guessed);
            let (kind, numbers) = (pg_sys::STATISTIC_KIND_CORRELATION as _, pg_sys::ATTSTATSSLOT_NUMBERS as _);
            let analysed = !data.statsTuple.is_null();
            let found = analysed && pg_sys::get_attstatsslot(&mut slot, data.statsTuple, kind, Oid::INVALID, numbers);
            let correlation = if found && slot.nnumbers > 0 { f64::from(*slot.numbers).abs() } else { 0.0 };
            if analysed && let Some(release) = data.freefunc {
                pg_sys::ffi::pg_guard_ffi_boundary(|| release(data.statsTuple));
            }
            ColumnStatistics { distinct: (analysed && !guessed).then_some(distinct), correlation }
        }
    }

    /// Asks a function's planner support which conditions an index of this class could take on its argument at
    /// `position`. The support function may raise for a class that it does not expect.
    pub fn index_conditions(
        self,
        table: Ptr<RelOptInfo>,
        support: Oid,
        call: &OperatorCall,
        position: usize,
        class: &Class,
    ) -> Items {
        let index = Ptr::allocate(IndexOptInfo {
            type_: NodeTag::T_IndexOptInfo,
            rel: table.raw(),
            relam: classes::method_oid(class.method),
            ncolumns: 1,
            nkeycolumns: 1,
            indexkeys: allocate_array([0]),
            indexcollations: allocate_array([call.collation]),
            opfamily: allocate_array([class.family]),
            opcintype: allocate_array([class.input_type]),
            hypothetical: true,
            ..Default::default()
        });
        let request = Ptr::allocate(pg_sys::SupportRequestIndexCondition {
            type_: NodeTag::T_SupportRequestIndexCondition,
            root: self.raw(),
            funcid: call.function,
            node: call.node.raw(),
            indexarg: position as i32,
            index: index.raw(),
            indexcol: 0,
            opfamily: class.family,
            indexcollation: call.collation,
            lossy: true,
        });
        // SAFETY: the planner makes the same request, and the answer is a list of operator clauses.
        unsafe {
            Items::from_raw(pg_sys::OidFunctionCall1Coll(support, Oid::INVALID, request.raw().into()).cast_mut_ptr())
        }
    }
}

impl Ptr<RelOptInfo> {
    /// Returns whether the plan reads the table after all.
    pub fn is_read(self) -> bool {
        // SAFETY: the call only reads the relation.
        !self.pathlist.is_null() && !unsafe { pg_sys::is_dummy_rel(self.raw()) }
    }

    /// Only `get_relation_info_hook` may call this, when the planner opens the table.
    pub fn set_indexes(self, indexes: impl Iterator<Item = Ptr<IndexOptInfo>>) {
        // SAFETY: changing this list is what the hook is for.
        unsafe { (*self.raw()).indexlist = make_list(indexes) };
    }
}

/// Completes a hypothetical index with what its access method can do, and moves it to the planner's memory.
pub fn allocate_index(info: IndexOptInfo, routine: &pg_sys::IndexAmRoutine, range_pages: u32) -> Ptr<IndexOptInfo> {
    let estimate = if info.relam == pg_sys::BRIN_AM_OID { Some(estimate_brin as _) } else { routine.amcostestimate };
    let info = IndexOptInfo {
        type_: NodeTag::T_IndexOptInfo,
        hypothetical: true,
        amcanorderbyop: routine.amcanorderbyop,
        amoptionalkey: routine.amoptionalkey,
        amsearcharray: routine.amsearcharray,
        amsearchnulls: routine.amsearchnulls,
        amhasgettuple: routine.amgettuple.is_some(),
        amhasgetbitmap: routine.amgetbitmap.is_some(),
        amcanparallel: routine.amcanparallel,
        amcanmarkpos: routine.ammarkpos.is_some() && routine.amrestrpos.is_some(),
        // SAFETY: until 16 the field is declared without its arguments, and called with them.
        amcostestimate: unsafe { std::mem::transmute_copy::<pg_sys::amcostestimate_function, _>(&estimate) },
        ..info
    };
    let described = Ptr::allocate(DescribedIndex { info, range_pages, estimate: routine.amcostestimate });
    // SAFETY: the structure starts with the planner's part.
    unsafe { Ptr::new(described.raw().cast()) }.expect("it has just been allocated")
}

/// The server assumes the default range for a hypothetical BRIN index. Shown a table scaled to have as many ranges
/// as the real one would, it arrives at the real selectivity.
#[pg_guard]
#[expect(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn estimate_brin(
    root: *mut pg_sys::PlannerInfo,
    path: *mut pg_sys::IndexPath,
    loops: f64,
    startup: *mut f64,
    total: *mut f64,
    selectivity: *mut f64,
    correlation: *mut f64,
    pages: *mut f64,
) {
    // SAFETY: only `allocate_index` names this function, in a `DescribedIndex`. The table's size is put back at once.
    unsafe {
        let described = &*(*path).indexinfo.cast::<DescribedIndex>();
        let (table, Some(estimate)) = (described.info.rel, described.estimate) else { return };
        let real_pages = (*table).pages;
        let ranges = real_pages.div_ceil(described.range_pages).max(1);
        (*table).pages = ranges.saturating_mul(DEFAULT_RANGE_PAGES);
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            estimate(root, path, loops, startup, total, selectivity, correlation, pages)
        });
        (*table).pages = real_pages;
        // The server also charges a tenth of an operator for each page in a matching range.
        let surplus_pages = f64::from(DEFAULT_RANGE_PAGES) - f64::from(described.range_pages);
        *total -= 0.1 * pg_sys::cpu_operator_cost * *selectivity * f64::from(ranges) * surplus_pages;
    }
}
