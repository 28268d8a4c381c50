//! The worker's own indexes. It knows them by a name prefix and a comment, which outlive a table rewrite and a dump.

use std::ffi::CStr;

use advisor::NAME_PREFIX;
use pgrx::pg_sys::{self, DependencyType, Oid};

use crate::advise;
use crate::pg::classes::Classes;
use crate::pg::node::Memory;
use crate::pg::{catalog, sandbox, spi, text};
use crate::whatif::{Definition, Hazard};

const OWN: &CStr = c"Built by the stis worker, which may drop it again. stis_keep() takes it out of its hands.";
const KEPT: &CStr = c"Built by the stis worker, and kept: the worker will not drop it.";

#[derive(Clone)]
pub struct Owned {
    pub oid: Oid,
    pub table: Oid,
    /// Quoted, with its schema.
    pub name: String,
    pub bytes: u64,
    pub is_valid: bool,
    /// Until the second step of its drop.
    pub is_live: bool,
    /// Whether CLUSTER, a parent's index or anything else has come to rely on it.
    pub is_relied_on: bool,
    pub is_on_partition: bool,
    pub scans: u64,
}

/// A query for the worker's indexes: each one's OID, table, name and validity.
pub fn source() -> String {
    format!(
        "SELECT x.oid, i.indrelid, x.oid::regclass::text AS index_name, i.indisvalid
         FROM pg_class x JOIN pg_index i ON i.indexrelid = x.oid
         JOIN pg_description d ON (d.objoid, d.classoid, d.objsubid) = (x.oid, x.tableoid, 0)
         WHERE x.relname LIKE '{}%' AND x.relkind = 'i' AND x.relpersistence <> 't' AND d.description = '{}'",
        NAME_PREFIX.replace('_', r"\_"),
        OWN.to_string_lossy()
    )
}

/// Needs neutral settings. An index that someone has locked gets its size from the last vacuum.
pub fn all() -> Vec<Owned> {
    select("true")
}

pub fn find(index: Oid) -> Option<Owned> {
    select(&format!("own.oid = {}", index.to_u32())).pop()
}

/// `condition` is over `own`, as in `source`, and its rows `x` in pg_class and `i` in pg_index.
pub fn select(condition: &str) -> Vec<Owned> {
    let sql = format!(
        "SELECT own.*, x.relpages, {}, pg_stat_get_numscans(x.oid), i.indislive
         FROM ({}) own JOIN pg_class x ON x.oid = own.oid JOIN pg_index i ON i.indexrelid = x.oid
         WHERE {condition} ORDER BY x.oid",
        advise::IS_RELIED_ON,
        source()
    );
    let read = |row: spi::Row| Owned {
        oid: row.get(0),
        table: row.get(1),
        name: row.get(2),
        is_valid: row.get(3),
        is_live: row.get(7),
        bytes: u64::from(catalog::pages_if_free(row.get(0)).unwrap_or(row.get::<i32>(4) as u32))
            * advisor::size::PAGE_BYTES,
        is_relied_on: row.get(5),
        is_on_partition: catalog::relation(row.get(1)).is_some_and(|table| table.relispartition),
        scans: row.get::<i64>(6) as u64,
    };
    spi::map(&sql, &[], read)
}

/// The valid ones that could do harm, each with the worst. One whose table is locked is passed over.
pub fn with_hazards(mut indexes: Vec<Owned>) -> Vec<(Owned, Hazard)> {
    indexes.retain(|index| index.is_valid);
    if indexes.is_empty() {
        return Vec::new();
    }
    let (classes, memory) = (Classes::load(), Memory::new());
    let worst = |index: Owned| {
        let resolve = || Definition::of_index(index.oid, index.table, &classes, &memory);
        let hazard =
            sandbox::neutral(catalog::relation(index.table)?.relowner, resolve).ok()?.hazards.into_iter().next()?;
        Some((index, hazard))
    };
    indexes.into_iter().filter_map(worst).collect()
}

/// What counts against the budget: the worker's indexes, those that were kept, and those of manual advice.
pub fn bytes_with_prefix(own: &[Owned]) -> u64 {
    let sql = "SELECT sum(x.relpages) FROM pg_class x JOIN pg_index i ON i.indexrelid = x.oid
               WHERE starts_with(x.relname, $1) AND x.relkind = 'i' AND i.indisvalid AND x.oid <> ALL ($2::oid[])
                 AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (x.tableoid, i.indrelid, 'e'))";
    let oids = format!("{{{}}}", itertools::join(own.iter().map(|it| it.oid.to_u32()), ","));
    let others = spi::single::<i64>(sql, &[NAME_PREFIX, &oids]).unwrap_or(0) as u64 * advisor::size::PAGE_BYTES;
    others + own.iter().filter(|it| it.is_valid).map(|it| it.bytes).sum::<u64>()
}

/// By the newest catalog, whatever the transaction's snapshot.
pub fn is_own(index: Oid) -> bool {
    // SAFETY: returns null or a new string.
    let comment = || unsafe { text::read(pg_sys::GetComment(index, pg_sys::RelationRelationId, 0)) };
    is_named_as_own(index) && comment().as_deref() == OWN.to_str().ok()
}

fn is_named_as_own(index: Oid) -> bool {
    let is_index = |row: &pg_sys::FormData_pg_class| row.relkind as u8 == pg_sys::RELKIND_INDEX;
    catalog::relation(index).filter(is_index).is_some_and(|row| catalog::name_of(&row.relname).starts_with(NAME_PREFIX))
}

/// For a relation that is being created.
pub fn mark_if_named_as_own(relation: Oid) -> bool {
    // SAFETY: the server does the same right after the hook that calls this.
    unsafe { pg_sys::CommandCounterIncrement() };
    let is_meant = is_named_as_own(relation);
    if is_meant {
        comment(relation, OWN);
        fit_dependencies(relation);
    }
    is_meant
}

/// Takes it out of the worker's hands. The caller has locked it.
pub fn release(index: Oid) {
    comment(index, KEPT);
    // 0.1.0 made its indexes depend on extensions in this way.
    let (catalog, kind) = (pg_sys::ExtensionRelationId, DependencyType::DEPENDENCY_AUTO_EXTENSION);
    // SAFETY: as ALTER INDEX ... NO DEPENDS ON EXTENSION does.
    unsafe { pg_sys::deleteDependencyRecordsForClass(pg_sys::RelationRelationId, index, catalog, kind as _) };
    fit_dependencies(index);
}

fn comment(index: Oid, comment: &CStr) {
    // SAFETY: the server copies the string.
    unsafe { pg_sys::CreateComments(index, pg_sys::RelationRelationId, 0, comment.as_ptr()) }
}

/// What an index of the worker's needs can be dropped all the same, and takes the index along: a function, a collation, an
/// operator class, an attribute of a type, or an extension with any of them. Any other index stands in the way as usual.
pub fn fit_dependencies(index: Oid) {
    // SAFETY: makes the transaction's own changes visible.
    unsafe { pg_sys::CommandCounterIncrement() };
    if is_own(index) {
        change_dependencies(&index.to_u32().to_string(), ['n', 'a']);
    } else {
        change_dependencies(&index.to_u32().to_string(), ['a', 'n']);
    }
}

/// A restore, and a change of a column's type, make an index anew with the usual dependencies.
pub fn loosen_all() {
    change_dependencies(&format!("SELECT oid FROM ({}) own", source()), ['n', 'a']);
}

/// From one kind to another, except on the index's own table.
fn change_dependencies(indexes: &str, [from, to]: [char; 2]) {
    let sql = format!(
        "UPDATE pg_depend d SET deptype = '{to}' FROM pg_index i
         WHERE i.indexrelid IN ({indexes}) AND (d.classid, d.objid, d.deptype) = ('pg_class'::regclass, i.indexrelid, '{from}')
           AND (d.refclassid, d.refobjid) <> (d.classid, i.indrelid)"
    );
    sandbox::as_owner(pg_sys::BOOTSTRAP_SUPERUSERID.into(), || spi::change(&sql, &[], |_| ()));
}
