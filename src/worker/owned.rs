//! The worker knows its own indexes by a name prefix and a comment, which outlive a table rewrite and a dump.

use advisor::NAME_PREFIX;
use pgrx::pg_sys::{self, Oid};

use crate::advise;
use crate::pg::classes::Classes;
use crate::pg::node::Memory;
use crate::pg::types::ToSql;
use crate::pg::{self, catalog, sandbox, spi};
use crate::whatif::{Definition, Hazard};

const OWN: &str = "Built by the stis worker, which may drop it again. stis_keep() takes it out of its hands.";
const KEPT: &str = "Built by the stis worker, and kept: the worker will not drop it.";

#[derive(Clone)]
pub struct Owned {
    pub oid: Oid,
    pub table: Oid,
    /// The name is quoted, and includes the schema.
    pub name: String,
    pub bytes: u64,
    pub is_valid: bool,
    /// An index is live until the second step of its drop.
    pub is_live: bool,
    /// This is set if CLUSTER, a parent's index or anything else has come to rely on the index.
    pub is_relied_on: bool,
    pub is_on_partition: bool,
    pub scans: u64,
}

/// Returns a query for the OID, table, name and validity of each of the worker's indexes.
pub fn source() -> String {
    format!(
        "SELECT x.oid, i.indrelid, x.oid::regclass::text AS index_name, i.indisvalid
         FROM pg_class x JOIN pg_index i ON i.indexrelid = x.oid
         JOIN pg_description d ON (d.objoid, d.classoid, d.objsubid) = (x.oid, x.tableoid, 0)
         WHERE x.relname LIKE '{}%' AND x.relkind = 'i' AND x.relpersistence <> 't' AND d.description = '{OWN}'",
        NAME_PREFIX.replace('_', r"\_"),
    )
}

/// The caller must have neutral settings. An index that someone has locked gets its size from the last vacuum.
pub fn all() -> Vec<Owned> {
    select("true", &[])
}

pub fn find(index: Oid) -> Option<Owned> {
    select("own.oid = $1", &[&index]).pop()
}

/// `condition` is over `own`, as in `source`, and its rows `x` in pg_class and `i` in pg_index.
pub fn select(condition: &str, arguments: &[&dyn ToSql]) -> Vec<Owned> {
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
    spi::map(&sql, arguments, read)
}

/// Returns the valid indexes that could do harm, each with its worst hazard. An index whose table is locked is skipped.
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

/// Reads the newest catalog, whatever the transaction's snapshot.
pub fn is_own(index: Oid) -> bool {
    is_named_as_own(index) && catalog::comment(index).as_deref() == Some(OWN)
}

fn is_named_as_own(index: Oid) -> bool {
    let is_index = |row: &pg_sys::FormData_pg_class| row.relkind as u8 == pg_sys::RELKIND_INDEX;
    catalog::relation(index).filter(is_index).is_some_and(|row| catalog::name_of(&row.relname).starts_with(NAME_PREFIX))
}

/// Marks a relation that is being created, if it is an index with the worker's prefix. Returns whether it is.
pub fn mark_if_named_as_own(relation: Oid) -> bool {
    // The server does the same right after the hook that calls this.
    pg::command_counter_increment();
    let is_meant = is_named_as_own(relation);
    if is_meant {
        catalog::set_comment(relation, OWN);
        fit_dependencies(relation);
    }
    is_meant
}

/// Takes the index out of the worker's hands. The caller has locked it.
pub fn release(index: Oid) {
    catalog::set_comment(index, KEPT);
    // 0.1.0 made its indexes depend on extensions in this way.
    catalog::detach_from_extensions(index);
    fit_dependencies(index);
}

/// Lets an object that one of the worker's indexes needs be dropped all the same, and take the index along. The object
/// may be a function, a collation, an operator class, an attribute of a type, or an extension with any of them. Any
/// other index stands in the way as usual.
pub fn fit_dependencies(index: Oid) {
    pg::command_counter_increment();
    let change = if is_own(index) { TO_AUTOMATIC } else { TO_NORMAL };
    change_dependencies("$1", &[&index], change);
}

/// Makes the dependencies automatic again, since a restore or a change of a column's type makes an index anew with the
/// usual ones.
pub fn loosen_all() {
    change_dependencies(&format!("SELECT oid FROM ({}) own", source()), &[], TO_AUTOMATIC);
}

/// These are values of `pg_depend.deptype`, before and after.
const TO_AUTOMATIC: [char; 2] = ['n', 'a'];
const TO_NORMAL: [char; 2] = ['a', 'n'];

/// Dependencies on the index's own table stay as they are.
fn change_dependencies(indexes: &str, arguments: &[&dyn ToSql], [from, to]: [char; 2]) {
    let sql = format!(
        "UPDATE pg_depend d SET deptype = '{to}' FROM pg_index i
         WHERE i.indexrelid IN ({indexes}) AND (d.classid, d.objid, d.deptype) = ('pg_class'::regclass, i.indexrelid, '{from}')
           AND (d.refclassid, d.refobjid) <> (d.classid, i.indrelid)"
    );
    sandbox::as_owner(pg_sys::BOOTSTRAP_SUPERUSERID.into(), || spi::run(&sql, arguments));
}
