//! Presents a hypothetical index in the form that the planner wants.

use std::ffi::CString;
use std::ptr::null_mut;

use advisor::Method;
use advisor::size::Size;
use pgrx::pg_sys::{self, Oid};
use rustc_hash::FxHashMap;

use super::Definition;
use super::definition::Column;
use crate::pg::node::{Node, Ptr, allocate_array, make_list};
use crate::pg::planner::{self, DEFAULT_RANGE_PAGES};
use crate::pg::statistics::StatisticsRow;
use crate::pg::{catalog, classes};

pub struct Hypothetical {
    /// No real relation has this OID.
    pub oid: Oid,
    pub name: CString,
    pub definition: Definition,
    /// Holds an extent for each table that would get the index.
    pub extents: FxHashMap<Oid, Extent>,
    pub entries_per_row: f64,
    /// Holds one entry for each key.
    pub(super) statistics: Vec<Option<StatisticsRow>>,
}

#[derive(Clone, Copy)]
pub struct Extent {
    pub size: Size,
    /// The index covers this share of the table's rows.
    pub share: f64,
}

impl Hypothetical {
    pub fn bytes(&self) -> u64 {
        self.extents.values().map(|extent| extent.size.bytes()).sum()
    }

    /// Columns count from one.
    pub(super) fn statistics(&self, column: i16) -> Option<StatisticsRow> {
        *self.statistics.get(column as usize - 1)?
    }

    /// Returns `None` if the index is not on this table.
    pub(super) fn for_planner(
        &self,
        table: Oid,
        relation: Ptr<pg_sys::RelOptInfo>,
    ) -> Option<Ptr<pg_sys::IndexOptInfo>> {
        let extent = self.extents.get(&table)?;
        let definition = &self.definition;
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

        let keys: Vec<(&Column, _)> = definition.keys().collect();
        let families = allocate_array(keys.iter().map(|(_, class)| class.family));
        let is_btree = definition.method == Method::Btree;
        let ordered = |flag: fn(&Column) -> bool| {
            if is_btree { allocate_array(keys.iter().map(|key| flag(key.0))) } else { null_mut() }
        };
        let info = pg_sys::IndexOptInfo {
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
            opclassoptions: allocate_array(definition.columns.iter().map(|column| column.class_options.raw())),
            canreturn: allocate_array(definition.columns.iter().map(|column| column.can_return)),
            relam: classes::method_oid(definition.method),
            indexprs: make_list(expressions.iter().copied().filter(|it| number(it) == 0)),
            indpred: make_list(definition.predicate.iter().copied().map(localize)),
            indextlist: make_list(expressions.iter().zip(1..).map(|(it, place)| it.target_entry(place))),
            unique: definition.unique,
            immediate: true,
            ..Default::default()
        };
        Some(planner::allocate_index(
            info,
            &definition.routine,
            definition.options.range_pages.unwrap_or(DEFAULT_RANGE_PAGES),
        ))
    }
}
