//! Computes statistics for an expression from the sample, with its type's own ANALYZE code. Without them the planner
//! guesses, and an expression index looks far weaker than it is.

use std::ffi::c_int;

use pgrx::IntoDatum;
use pgrx::pg_sys::{self, Datum, Oid, VacAttrStats};

use super::datum::{Layout, make_array};
use super::node::{Memory, Node, Ptr, allocate_array, current_memory};
use super::{catalog, spi, types, version};

/// The row has the form of `pg_statistic`.
pub type StatisticsRow = Ptr<pg_sys::HeapTupleData>;

/// The first column of `sample` has the expression's values. `table_rows` counts the rows that it was drawn from.
pub fn compute(
    sample: &spi::Rows,
    expression: Node,
    collation: Oid,
    table_rows: f64,
    memory: &Memory,
) -> Option<StatisticsRow> {
    let type_oid = expression.bare().type_oid();
    let count = sample.iter().len();
    types::require_among(&[catalog::base_type(type_oid)], catalog::base_type(sample.type_oid(0)));
    if count == 0 {
        return None;
    }
    let type_row = catalog::type_row(type_oid)?;
    let values = || sample.iter().map(|row| row.value(0));
    let mut statistics = VacAttrStats {
        attrtypid: type_row.oid,
        attrtypmod: expression.type_modifier(),
        attrtype: Ptr::allocate(type_row).raw(),
        attrcollid: collation,
        anl_context: current_memory(),
        statypid: [type_row.oid; SLOTS],
        statyplen: [type_row.typlen; SLOTS],
        statypbyval: [type_row.typbyval; SLOTS],
        statypalign: [type_row.typalign; SLOTS],
        exprvals: allocate_array(values().map(|value| value.map_or(Datum::null(), |it| it.datum))),
        exprnulls: allocate_array(values().map(|value| value.is_none())),
        rowstride: 1,
        ..Default::default()
    };
    version::use_default_statistics_target(&mut statistics);
    let total = table_rows.max(count as f64);
    // SAFETY: `statistics` is set up as ANALYZE does for an index expression, with `count` values.
    unsafe {
        let accepted = match type_row.typanalyze {
            Oid::INVALID => pg_sys::std_typanalyze(&mut statistics),
            function => pg_sys::OidFunctionCall1Coll(function, Oid::INVALID, (&raw mut statistics).into()).value() != 0,
        };
        if !accepted {
            return None;
        }
        let compute = statistics.compute_stats?;
        pg_sys::ffi::pg_guard_ffi_boundary(|| compute(&mut statistics, Some(fetch), count as c_int, total));
        if statistics.stats_valid { catalog_row(&statistics, memory) } else { None }
    }
}

const SLOTS: usize = pg_sys::STATISTIC_NUM_SLOTS as usize;

unsafe extern "C-unwind" fn fetch(statistics: *mut VacAttrStats, row: c_int, is_null: *mut bool) -> Datum {
    // SAFETY: the server passes the statistics that `compute` set up, and a row below their count.
    unsafe {
        *is_null = *(*statistics).exprnulls.add(row as usize);
        *(*statistics).exprvals.add(row as usize)
    }
}

/// # Safety
/// `statistics` has been computed.
unsafe fn catalog_row(statistics: &VacAttrStats, memory: &Memory) -> Option<StatisticsRow> {
    // SAFETY: the caller has computed the statistics, so each slot says how many numbers it has.
    let numbers = |slot: usize| unsafe {
        let numbers = (0..statistics.numnumbers[slot] as usize)
            .filter_map(|at| (*statistics.stanumbers[slot].add(at)).into_datum());
        let numbers: Vec<_> = numbers.collect();
        (!numbers.is_empty()).then(|| make_array(&numbers, pg_sys::FLOAT4OID, Layout::of(pg_sys::FLOAT4OID)))
    };
    // SAFETY: each slot also says how many values it has, and gives their type and layout.
    let values = |slot: usize| unsafe {
        let (count, element) = (statistics.numvalues[slot] as usize, statistics.statypid[slot]);
        let layout = Layout {
            length: statistics.statyplen[slot],
            by_value: statistics.statypbyval[slot],
            alignment: statistics.statypalign[slot] as u8,
        };
        (count > 0).then(|| make_array(std::slice::from_raw_parts(statistics.stavalues[slot], count), element, layout))
    };
    // The table, the column and the inheritance flag are not read.
    let mut columns = vec![Some(Datum::null()); 3];
    columns.extend([
        statistics.stanullfrac.into_datum(),
        statistics.stawidth.into_datum(),
        statistics.stadistinct.into_datum(),
    ]);
    columns.extend(statistics.stakind.map(IntoDatum::into_datum));
    columns.extend(statistics.staop.iter().chain(&statistics.stacoll).map(|&oid| Some(Datum::from(oid))));
    columns.extend((0..SLOTS).map(numbers).chain((0..SLOTS).map(values)));
    assert_eq!(columns.len(), pg_sys::Natts_pg_statistic as usize);
    let (mut datums, mut nulls): (Vec<_>, Vec<_>) =
        columns.iter().map(|it| (it.unwrap_or(Datum::null()), it.is_none())).unzip();
    // SAFETY: the columns are those of the catalog, in its order. The sandbox closes it if this raises.
    unsafe {
        let catalog = pg_sys::relation_open(pg_sys::StatisticRelationId, pg_sys::AccessShareLock as _);
        let row = memory.hold(|| pg_sys::heap_form_tuple((*catalog).rd_att, datums.as_mut_ptr(), nulls.as_mut_ptr()));
        pg_sys::relation_close(catalog, pg_sys::NoLock as _);
        Ptr::new(row)
    }
}
