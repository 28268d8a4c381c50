//! The worker's own indexes. It knows them by a name prefix and a comment, which outlive a table rewrite and a dump.

use std::ffi::CStr;

use pgrx::pg_sys::{self, DependencyType, Oid};

use crate::advise::{self, NAME_PREFIX};
use crate::pg::{catalog, spi, text};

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

fn select(condition: &str) -> Vec<Owned> {
    let sql = format!(
        "SELECT own.*, x.relpages, {}, pg_stat_get_numscans(x.oid)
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
        bytes: u64::from(catalog::pages_if_free(row.get(0)).unwrap_or(row.get::<i32>(4) as u32))
            * advisor::size::PAGE_BYTES,
        is_relied_on: row.get(5),
        is_on_partition: catalog::relation(row.get(1)).is_some_and(|table| table.relispartition),
        scans: row.get::<i64>(6) as u64,
    };
    spi::map(&sql, &[], read)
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
        yield_to_extensions(relation);
    }
    is_meant
}

/// Takes it out of the worker's hands. The caller has locked it.
pub fn release(index: Oid) {
    comment(index, KEPT);
    let (catalog, kind) = (pg_sys::ExtensionRelationId, DependencyType::DEPENDENCY_AUTO_EXTENSION);
    // SAFETY: as ALTER INDEX ... NO DEPENDS ON EXTENSION does.
    unsafe { pg_sys::deleteDependencyRecordsForClass(pg_sys::RelationRelationId, index, catalog, kind as _) };
}

fn comment(index: Oid, comment: &CStr) {
    // SAFETY: the server copies the string.
    unsafe { pg_sys::CreateComments(index, pg_sys::RelationRelationId, 0, comment.as_ptr()) }
}

/// So that DROP EXTENSION takes the index along, and does not fail because of it.
fn yield_to_extensions(index: Oid) {
    let sql = "SELECT DISTINCT member.refobjid FROM pg_depend need
               JOIN pg_depend member ON (member.classid, member.objid) = (need.refclassid, need.refobjid)
               WHERE need.classid = 'pg_class'::regclass AND need.objid = $1::oid AND member.deptype = 'e'";
    let address = |catalog, object| pg_sys::ObjectAddress { classId: catalog, objectId: object, objectSubId: 0 };
    for extension in spi::change(sql, &[&index.to_u32().to_string()], |row| row.get::<Oid>(0)) {
        let (index, extension) =
            (address(pg_sys::RelationRelationId, index), address(pg_sys::ExtensionRelationId, extension));
        // SAFETY: as ALTER INDEX ... DEPENDS ON EXTENSION does, which would lock out the table's readers.
        unsafe { pg_sys::recordDependencyOn(&index, &extension, DependencyType::DEPENDENCY_AUTO_EXTENSION) };
    }
}
