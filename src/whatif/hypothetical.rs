//! A hypothetical index in the form that the planner wants.

use std::ffi::CString;
use std::ptr::null_mut;

use advisor::Method;
use advisor::size::Size;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, NodeTag, Oid};
use rustc_hash::FxHashMap;

use super::Definition;
use super::definition::Column;
use super::statistics::Statistics;
use crate::pg::node::{Node, Ptr, allocate_array, make_list};
use crate::pg::{catalog, classes};

/// The server's default, and all that it knows for a hypothetical index.
pub const DEFAULT_RANGE_PAGES: u32 = 128;

pub struct Hypothetical {
    /// That of no real relation.
    pub oid: Oid,
    pub name: CString,
    pub definition: Definition,
    /// For each table that would get it.
    pub extents: FxHashMap<Oid, Extent>,
    pub entries_per_row: f64,
    /// For each key.
    pub(super) statistics: Vec<Option<Statistics>>,
}

#[derive(Clone, Copy)]
pub struct Extent {
    pub size: Size,
    /// Of the table's rows.
    pub share: f64,
}

/// The planner sees only the first field; the cost estimator below finds the rest behind it.
#[repr(C)]
struct Described {
    info: pg_sys::IndexOptInfo,
    range_pages: u32,
    estimate: pg_sys::amcostestimate_function,
}

impl Hypothetical {
    pub fn bytes(&self) -> u64 {
        self.extents.values().map(|extent| extent.size.bytes()).sum()
    }

    /// Columns count from one.
    pub(super) fn statistics(&self, column: i16) -> Option<Statistics> {
        *self.statistics.get(column as usize - 1)?
    }

    /// `None` if it is not on this table.
    pub(super) fn for_planner(
        &self,
        table: Oid,
        relation: Ptr<pg_sys::RelOptInfo>,
    ) -> Option<Ptr<pg_sys::IndexOptInfo>> {
        let (extent, definition) = (self.extents.get(&table)?, &self.definition);
        // A partition's columns can stand in another order than its parent's.
        let renumber = |column| match table == definition.table {
            true => column,
            false => catalog::column_name(definition.table, column)
                .and_then(|name| catalog::column_number(table, &name))
                .expect("a child has its parent's columns"),
        };
        let localize = |node: Node| node.moved_to(relation.relid, renumber);
        let expressions: Vec<_> = definition.columns.iter().map(|column| localize(column.expression)).collect();
        let number = |expression: &Node| expression.cast::<pg_sys::Var>().map_or(0, |it| i32::from(it.varattno));
        // SAFETY: returns a new node.
        let target = |(place, it): (i16, &Node)| unsafe {
            Ptr::new(pg_sys::makeTargetEntry(it.raw().cast(), place, null_mut(), false))
        };

        let keys: Vec<(&Column, _)> = definition.keys().collect();
        let families = allocate_array(keys.iter().map(|(_, class)| class.family));
        let (routine, is_btree) = (definition.routine, definition.method == Method::Btree);
        let ordered = |flag: fn(&Column) -> bool| {
            if is_btree { allocate_array(keys.iter().map(|key| flag(key.0))) } else { null_mut() }
        };
        let estimate =
            if definition.method == Method::Brin { Some(estimate_brin as _) } else { routine.amcostestimate };
        let info = pg_sys::IndexOptInfo {
            type_: NodeTag::T_IndexOptInfo,
            indexoid: self.oid,
            rel: relation.raw(),
            pages: extent.size.pages,
            tuples: (relation.tuples * extent.share).round(),
            tree_height: if is_btree { extent.size.height as i32 } else { -1 },
            ncolumns: expressions.len() as i32,
            nkeycolumns: keys.len() as i32,
            indexkeys: allocate_array(expressions.iter().map(number)),
            indexcollations: allocate_array(keys.iter().map(|(column, _)| column.collation)),
            opfamily: families,
            opcintype: allocate_array(keys.iter().map(|(_, class)| class.input_type)),
            sortopfamily: if is_btree { families } else { null_mut() },
            reverse_sort: ordered(|column| column.descending),
            nulls_first: ordered(|column| column.nulls_first),
            opclassoptions: allocate_array(definition.columns.iter().map(|column| column.class_options)),
            canreturn: allocate_array(definition.columns.iter().map(|column| column.can_return)),
            relam: classes::method_oid(definition.method),
            indexprs: make_list(expressions.iter().copied().filter(|it| number(it) == 0)),
            indpred: make_list(definition.predicate.iter().copied().map(localize)),
            indextlist: make_list((1..).zip(&expressions).filter_map(target)),
            unique: definition.unique,
            immediate: true,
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
            ..Default::default()
        };
        let range_pages = definition.options.range_pages.unwrap_or(DEFAULT_RANGE_PAGES);
        // SAFETY: the structure starts with the planner's part.
        unsafe {
            Ptr::new(Ptr::allocate(Described { info, range_pages, estimate: routine.amcostestimate }).raw().cast())
        }
    }
}

/// The server assumes the default range for a hypothetical BRIN index. Shown a table scaled to have as many ranges
/// as the real one would, it arrives at the real selectivity.
#[pg_guard]
#[allow(clippy::too_many_arguments)]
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
    // SAFETY: only `for_planner` names this function, in a `Described`. The table's size is put back at once.
    unsafe {
        let described = &*(*path).indexinfo.cast::<Described>();
        let (table, Some(estimate)) = (described.info.rel, described.estimate) else { return };
        let real_pages = (*table).pages;
        let ranges = real_pages.div_ceil(described.range_pages).max(1);
        (*table).pages = ranges.saturating_mul(DEFAULT_RANGE_PAGES);
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            estimate(root, path, loops, startup, total, selectivity, correlation, pages)
        });
        (*table).pages = real_pages;
        // It also charges a tenth of an operator for each page in a matching range.
        let surplus_pages = f64::from(DEFAULT_RANGE_PAGES) - f64::from(described.range_pages);
        *total -= 0.1 * pg_sys::cpu_operator_cost * *selectivity * f64::from(ranges) * surplus_pages;
    }
}
