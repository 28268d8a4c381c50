//! Looks things up in the catalog. Any look-up may raise, so it belongs inside a sandbox unless the object is known to
//! exist.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::node::Ptr;
use super::report::Message;
use super::sandbox::{self, PgResult};
use super::text::{self, quote_identifier};
pub use super::version::owns;
use super::{ffi, spi};

pub const NUMBERS: [Oid; 6] =
    [pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID, pg_sys::FLOAT4OID, pg_sys::FLOAT8OID, pg_sys::NUMERICOID];

/// Wraps look-ups that take only plain values.
macro_rules! look_ups {
    ($($name:ident = $function:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(pub fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the look-up takes only plain values.
            unsafe { pg_sys::$function($($argument),*) }
        })*
    };
}

look_ups! {
    has_rights_of = has_privs_of_role(member: Oid, role: Oid) -> bool;

    extension_of = getExtensionOfObject(catalog: Oid, object: Oid) -> Oid;
    table_of_index = IndexGetRelation(index: Oid, may_be_missing: bool) -> Oid;
    is_superuser = superuser_arg(role: Oid) -> bool;
    is_deterministic = get_collation_isdeterministic(collation: Oid) -> bool;
    volatility = func_volatile(function: Oid) -> std::ffi::c_char;
    support_function = get_func_support(function: Oid) -> Oid;
    commutator = get_commutator(operator: Oid) -> Oid;
    negator = get_negator(operator: Oid) -> Oid;
    operator_function = get_opcode(operator: Oid) -> Oid;
    restriction_estimator = get_oprrest(operator: Oid) -> Oid;
    type_length = get_typlen(type_oid: Oid) -> i16;
    strategy = get_op_opfamily_strategy(operator: Oid, family: Oid) -> i32;
    ordering_family = get_op_opfamily_sortfamily(operator: Oid, family: Oid) -> Oid;
    family_function = get_opfamily_proc(family: Oid, left: Oid, right: Oid, number: i16) -> Oid;
    default_class = GetDefaultOpClass(type_oid: Oid, method: Oid) -> Oid;
    is_binary_coercible = IsBinaryCoercible(from: Oid, to: Oid) -> bool;
    base_type = getBaseType(type_oid: Oid) -> Oid;
    element_type = get_element_type(type_oid: Oid) -> Oid;
    multirange_range = get_multirange_range(type_oid: Oid) -> Oid;
    range_subtype = get_range_subtype(type_oid: Oid) -> Oid;
    type_collation = get_typcollation(type_oid: Oid) -> Oid;
    declared_size = type_maximum_size(type_oid: Oid, modifier: i32) -> i32;
    usual_size = get_typavgwidth(type_oid: Oid, modifier: i32) -> i32;
    average_width = get_attavgwidth(table: Oid, column: i16) -> i32;
}

pub fn is_built_in(object: Oid) -> bool {
    object.to_u32() < pg_sys::FirstNormalObjectId
}

/// Returns a copy of the fixed part of a cached catalog row.
fn cached_row<T: Copy>(cache: SysCacheIdentifier::Type, key: Oid) -> Option<T> {
    // SAFETY: the callers below pair each cache with its row type, and the row is copied before its release.
    unsafe {
        let tuple = Ptr::new(pg_sys::SearchSysCache1(cache as i32, key.into()))?;
        let row = super::node::fixed_part::<T>(tuple).read();
        pg_sys::ReleaseSysCache(tuple.raw());
        Some(row)
    }
}

pub fn relation(oid: Oid) -> Option<pg_sys::FormData_pg_class> {
    cached_row(SysCacheIdentifier::RELOID, oid)
}

pub fn type_row(oid: Oid) -> Option<pg_sys::FormData_pg_type> {
    cached_row(SysCacheIdentifier::TYPEOID, oid)
}

pub fn function_owner(function: Oid) -> Option<Oid> {
    /// The row's fixed part ends in an array, so only its start is read.
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Start(Oid, pg_sys::NameData, Oid, Oid);
    const { assert!(std::mem::offset_of!(Start, 3) == std::mem::offset_of!(pg_sys::FormData_pg_proc, proowner)) };
    cached_row::<Start>(SysCacheIdentifier::PROCOID, function).map(|row| row.3)
}

pub fn extension(name: &std::ffi::CStr) -> Option<Oid> {
    // SAFETY: the call only reads the string.
    Some(unsafe { pg_sys::get_extension_oid(name.as_ptr(), true) }).filter(|&oid| oid != Oid::INVALID)
}

/// The database's owner can rename schemas, so a name alone does not tell.
pub fn is_own_schema(schema: Oid) -> bool {
    Some(extension_of(pg_sys::NamespaceRelationId, schema)) == extension(c"stis")
}

pub fn function_name(function: Oid) -> String {
    // SAFETY: the call returns null or a new string.
    unsafe { text::read(pg_sys::get_func_name(function)) }.unwrap_or_default()
}

/// Returns the name as a column's declaration has it.
pub fn type_name(type_oid: Oid, modifier: i32) -> String {
    // SAFETY: the call returns a new string.
    unsafe { text::read(pg_sys::format_type_with_typemod(type_oid, modifier)) }.unwrap_or_default()
}

/// The name is not quoted.
pub fn schema_name(schema: Oid) -> String {
    // SAFETY: the call returns null or a new string.
    unsafe { text::read(pg_sys::get_namespace_name(schema)) }.unwrap_or_default()
}

/// The name is quoted.
pub fn role_name(role: Oid) -> String {
    // SAFETY: the call returns null or a new string.
    quote_identifier(&unsafe { text::read(pg_sys::GetUserNameFromId(role, true)) }.unwrap_or_default())
}

/// Takes no lock, and checks no rights on the schema.
pub fn relation_named(schema: &std::ffi::CStr, name: &std::ffi::CStr) -> Option<Oid> {
    // SAFETY: the calls only read the strings.
    let oid = unsafe { pg_sys::get_relname_relid(name.as_ptr(), pg_sys::get_namespace_oid(schema.as_ptr(), true)) };
    (oid != Oid::INVALID).then_some(oid)
}

/// Returns the invalid OID if there is no such relation. The look-up takes no lock, and raises only where the statement
/// with this name would.
pub fn find_relation(name: Ptr<pg_sys::RangeVar>) -> Oid {
    let (lock, flags) = (pg_sys::NoLock as _, pg_sys::RVROption::RVR_MISSING_OK);
    // SAFETY: the look-up only reads the node.
    unsafe { pg_sys::RangeVarGetRelidExtended(name.raw(), lock, flags, None, null_mut()) }
}

/// Finds and locks the relation, or raises.
pub fn lock_named(name: Ptr<pg_sys::RangeVar>) -> Oid {
    // SAFETY: the look-up only reads the node.
    unsafe { pg_sys::RangeVarGetRelidExtended(name.raw(), pg_sys::AccessShareLock as _, 0, None, null_mut()) }
}

pub fn is_name_taken(schema: Oid, name: &str) -> bool {
    // SAFETY: the call only reads the string.
    Oid::INVALID != unsafe { pg_sys::get_relname_relid(text::encode(name).as_ptr(), schema) }
}

/// Reads the newest catalog, whatever the transaction's snapshot.
pub fn comment(relation: Oid) -> Option<String> {
    // SAFETY: the call returns null or a new string.
    unsafe { text::read(pg_sys::GetComment(relation, pg_sys::RelationRelationId, 0)) }
}

pub fn set_comment(relation: Oid, comment: &str) {
    // SAFETY: the server copies the string.
    unsafe { pg_sys::CreateComments(relation, pg_sys::RelationRelationId, 0, text::encode(comment).as_ptr()) }
}

/// Does what NO DEPENDS ON EXTENSION does, for every extension.
pub fn detach_from_extensions(relation: Oid) {
    let (catalog, kind) = (pg_sys::ExtensionRelationId, pg_sys::DependencyType::DEPENDENCY_AUTO_EXTENSION);
    // SAFETY: the call only deletes rows of pg_depend.
    unsafe { pg_sys::deleteDependencyRecordsForClass(pg_sys::RelationRelationId, relation, catalog, kind as _) };
}

/// Hands `read` the operator's name. The look-up is unguarded, for the path of every statement.
pub fn with_operator_name<T>(operator: Oid, read: impl FnOnce(&pg_sys::NameData) -> T) -> Option<T> {
    // SAFETY: the cache holds rows of that type, and this one is read before its release.
    unsafe {
        let tuple =
            Ptr::new(ffi::unguarded::SearchSysCache1(SysCacheIdentifier::OPEROID as i32, operator.to_u32() as usize))?;
        let result = read(&(*super::node::fixed_part::<pg_sys::FormData_pg_operator>(tuple)).oprname);
        ffi::unguarded::ReleaseSysCache(tuple.raw());
        Some(result)
    }
}

/// The table must be locked. The calls are unguarded, and look nothing up in a session without temporary tables.
pub fn is_temporary_in_this_session(table: Oid) -> bool {
    let (mut schema, mut toast_schema) = (Oid::INVALID, Oid::INVALID);
    // SAFETY: the first call reads two variables, and the second is a catalog look-up.
    unsafe {
        ffi::unguarded::GetTempNamespaceState(&mut schema, &mut toast_schema);
        schema != Oid::INVALID && ffi::unguarded::get_rel_persistence(table) as u8 == pg_sys::RELPERSISTENCE_TEMP
    }
}

/// Returns whether the current role has the privilege. No privilege is held on a table that is gone.
pub fn has_privilege(table: Oid, privilege: u32) -> bool {
    // SAFETY: the look-up takes only plain values.
    unsafe {
        pg_sys::pg_class_aclcheck_ext(table, super::current_role(), privilege as _, &mut false)
            == pg_sys::AclResult::ACLCHECK_OK
    }
}

/// Returns the invalid OID for PUBLIC.
pub fn role_of(name: Ptr<pg_sys::RoleSpec>) -> Oid {
    if name.roletype == pg_sys::RoleSpecType::ROLESPEC_PUBLIC {
        return Oid::INVALID;
    }
    // SAFETY: the look-up only reads the node.
    unsafe { pg_sys::get_rolespec_oid(name.raw(), false) }
}

pub fn role_exists(role: Oid) -> bool {
    cached_row::<Oid>(SysCacheIdentifier::AUTHOID, role).is_some()
}

pub fn name_of(name: &pg_sys::NameData) -> String {
    // SAFETY: a name ends in a zero byte.
    unsafe { text::read(name.data.as_ptr()) }.unwrap_or_default()
}

/// Returns the name quoted, with its schema.
pub fn qualified(schema: Oid, name: &str) -> String {
    format!("{}.{}", quote_identifier(&schema_name(schema)), quote_identifier(name))
}

pub fn relation_name(oid: Oid) -> Option<String> {
    relation(oid).map(|row| qualified(row.relnamespace, &name_of(&row.relname)))
}

/// The name is not quoted.
pub fn column_name(table: Oid, column: i16) -> Option<String> {
    // SAFETY: the call returns null or a new string.
    unsafe { text::read(pg_sys::get_attname(table, column, true)) }
}

pub fn column_number(table: Oid, name: &str) -> Option<i16> {
    // SAFETY: the call only reads the string.
    Some(unsafe { pg_sys::get_attnum(table, text::encode(name).as_ptr()) }).filter(|&number| number != 0)
}

/// Leaves out dropped columns.
pub fn column_names(table: Oid) -> Vec<String> {
    let numbers = 1..=relation(table).map_or(0, |row| row.relnatts);
    numbers.filter(|&it| column_type(table, it).is_some()).filter_map(|it| column_name(table, it)).collect()
}

/// Returns the type with its modifier, or `None` if the column has been dropped.
pub fn column_type(table: Oid, column: i16) -> Option<(Oid, i32)> {
    column_row(table, column, |row| (row.atttypid, row.atttypmod))
}

/// Returns whether the column is computed when it is read, as from 18 it can be.
pub fn is_virtual(table: Oid, column: i16) -> bool {
    column_row(table, column, |row| row.attgenerated as u8) == Some(b'v')
}

fn column_row<T>(table: Oid, column: i16, read: fn(&pg_sys::FormData_pg_attribute) -> T) -> Option<T> {
    // SAFETY: the row is copied before its release.
    unsafe {
        let tuple = Ptr::new(pg_sys::SearchSysCacheAttNum(table, column))?;
        let row = super::node::fixed_part::<pg_sys::FormData_pg_attribute>(tuple);
        let found = read(&*row);
        pg_sys::ReleaseSysCache(tuple.raw());
        Some(found)
    }
}

/// Returns the types of the function's arguments, and last that of its result.
pub fn signature(function: Oid) -> Vec<Oid> {
    let (mut arguments, mut count) = (null_mut(), 0);
    // SAFETY: the server fills in an array of `count` types.
    unsafe {
        let result = pg_sys::get_func_signature(function, &mut arguments, &mut count);
        (0..count as usize).map(|at| *arguments.add(at)).chain([result]).collect()
    }
}

pub fn is_volatile(function: Oid) -> bool {
    volatility(function) as u8 == pg_sys::PROVOLATILE_VOLATILE
}

pub fn is_immutable(function: Oid) -> bool {
    volatility(function) as u8 == pg_sys::PROVOLATILE_IMMUTABLE
}

/// The name is quoted, and has its schema unless that is on the search path.
pub fn collation_name(collation: Oid) -> String {
    // SAFETY: the call returns a new string.
    unsafe { text::read(pg_sys::generate_collation_name(collation)) }.unwrap_or_default()
}

pub fn is_partitioned(table: Oid) -> bool {
    relation(table).is_some_and(|row| row.relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE)
}

/// Returns whether the type has no domain and no row type inside, so that no user can change how its values are read.
pub fn is_simple_type(type_oid: Oid) -> bool {
    type_row(type_oid).is_some_and(|row| match row.typtype as u8 {
        _ if row.typelem != Oid::INVALID => is_simple_type(row.typelem),
        pg_sys::TYPTYPE_BASE | pg_sys::TYPTYPE_ENUM => true,
        pg_sys::TYPTYPE_RANGE | pg_sys::TYPTYPE_MULTIRANGE => is_built_in(type_oid),
        _ => false,
    })
}

/// Returns the most bytes that a value can take, by the type or its length limit.
pub fn largest_size(type_oid: Oid, modifier: i32) -> Option<u32> {
    /// A range stores its length, its type, its flags and padding.
    const RANGE_OVERHEAD: u32 = 24;
    /// An address stores its length, its family, its mask and an IPv6 address.
    const ADDRESS: u32 = 22;
    let domain = type_row(type_oid).filter(|row| row.typtype as u8 == pg_sys::TYPTYPE_DOMAIN);
    let (base, modifier) = (base_type(type_oid), domain.map_or(modifier, |row| row.typtypmod));
    match (range_subtype(base), super::datum::Layout::of(base).length) {
        _ if matches!(base, pg_sys::INETOID | pg_sys::CIDROID) => Some(ADDRESS),
        (Oid::INVALID, length) => {
            u32::try_from(if length > 0 { length.into() } else { declared_size(base, modifier) }).ok()
        }
        (bound, _) => Some(RANGE_OVERHEAD + 2 * largest_size(bound, -1)?),
    }
}

pub fn is_date_or_time(type_oid: Oid) -> bool {
    type_row(type_oid).is_some_and(|row| row.typcategory as u8 == pg_sys::TYPCATEGORY_DATETIME)
}

pub fn is_temporary(table: Oid) -> bool {
    relation(table).is_some_and(|row| row.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP)
}

/// Returns whether the relation is a user's table that holds rows, or whose partitions do.
pub fn is_indexable(oid: Oid, kind: std::ffi::c_char) -> bool {
    !is_built_in(oid)
        && matches!(kind as u8, pg_sys::RELKIND_RELATION | pg_sys::RELKIND_MATVIEW | pg_sys::RELKIND_PARTITIONED_TABLE)
}

/// Returns the table and all below it, parents before their children.
pub fn with_descendants(table: Oid) -> Vec<Oid> {
    // SAFETY: the call returns a list of OIDs.
    unsafe { Ptr::new(ffi::find_all_inheritors(table, pg_sys::NoLock as _, null_mut())) }
        .into_iter()
        .flat_map(Ptr::oids)
        .collect()
}

pub fn may_read_every_row(table: Oid, role: Oid) -> bool {
    // SAFETY: the look-up takes only plain values.
    let may_select =
        unsafe { pg_sys::pg_class_aclcheck(table, role, pg_sys::ACL_SELECT as _) } == pg_sys::AclResult::ACLCHECK_OK;
    may_select && !hides_rows(table, role)
}

/// Returns whether the role may read these columns in every row.
pub fn may_read_every_value(table: Oid, columns: &[i16], role: Oid) -> bool {
    // SAFETY: the look-up takes only plain values.
    let may_select = |&it: &i16| unsafe { pg_sys::pg_attribute_aclcheck(table, it, role, pg_sys::ACL_SELECT as _) } == pg_sys::AclResult::ACLCHECK_OK;
    may_read_every_row(table, role) || !hides_rows(table, role) && columns.iter().all(may_select)
}

pub fn hides_rows(table: Oid, role: Oid) -> bool {
    // SAFETY: the look-up takes only plain values.
    unsafe { pg_sys::check_enable_rls(table, role, true) == pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32 }
}

/// Statements are visible to their own role and to `pg_read_all_stats`.
pub fn may_see_statements_of(role: Oid) -> bool {
    super::current_role() == role || may_see_all_statements()
}

pub fn may_see_all_statements() -> bool {
    has_rights_of(super::current_role(), Oid::from(pg_sys::ROLE_PG_READ_ALL_STATS))
}

/// The lock lasts until the sandbox ends.
pub fn lock(table: Oid) {
    // SAFETY: the call takes the lock or raises.
    unsafe { pg_sys::LockRelationOid(table, pg_sys::AccessShareLock as _) };
}

/// The caller must have locked everyone out of the table.
pub fn change_owner(table: Oid, owner: Oid) {
    // SAFETY: ALTER TABLE ... OWNER TO makes the same call.
    unsafe {
        pg_sys::ATExecChangeOwner(table, owner, false, pg_sys::AccessExclusiveLock as _);
        pg_sys::CommandCounterIncrement();
    }
}

pub fn size_pretty(bytes: u64) -> String {
    spi::single("SELECT pg_catalog.pg_size_pretty($1)", &[&(bytes as i64)]).unwrap_or_default()
}

/// Returns the table's length on disk, and locks the table until the sandbox ends.
pub fn pages(table: Oid) -> u32 {
    with_open(table, |relation| {
        // SAFETY: the relation is open.
        unsafe { pg_sys::RelationGetNumberOfBlocksInFork(relation, pg_sys::ForkNumber::MAIN_FORKNUM) }
    })
}

/// Returns `None` if the relation is gone, or finding out would mean waiting. No lock is kept.
pub fn pages_if_free(relation: Oid) -> Option<u32> {
    let lock = pg_sys::AccessShareLock as _;
    // SAFETY: the call takes the lock without waiting.
    if !unsafe { pg_sys::ConditionalLockRelationOid(relation, lock) } {
        return None;
    }
    let pages = sandbox::attempt(|| Ok(pages(relation))).ok();
    // SAFETY: the lock was taken above.
    unsafe { pg_sys::UnlockRelationOid(relation, lock) };
    pages
}

/// Locks the table until the transaction ends.
pub fn indexes(table: Oid) -> Vec<Oid> {
    with_open(table, |it| {
        // SAFETY: the relation is open, and the result is a new list of OIDs.
        unsafe { Ptr::new(pg_sys::RelationGetIndexList(it)) }.into_iter().flat_map(Ptr::oids).collect()
    })
}

/// Returns the planner's estimate, and locks the table until the sandbox ends.
pub fn estimated_rows(table: Oid) -> f64 {
    let (mut pages, mut rows, mut all_visible) = (0, 0.0, 0.0);
    // SAFETY: the relation is open.
    with_open(table, |it| unsafe {
        pg_sys::estimate_rel_size(it, null_mut(), &mut pages, &mut rows, &mut all_visible)
    });
    rows
}

pub fn with_open<T>(table: Oid, read: impl FnOnce(pg_sys::Relation) -> T) -> T {
    // SAFETY: the call raises unless the relation exists. If `read` raises, the sandbox closes the relation.
    let relation = unsafe { pg_sys::relation_open(table, pg_sys::AccessShareLock as _) };
    let result = read(relation);
    // SAFETY: the relation was opened above.
    unsafe { pg_sys::relation_close(relation, pg_sys::NoLock as _) };
    result
}

/// Identifies one of the extension's tables.
#[derive(Clone, Copy)]
pub struct OwnTable {
    pub owner: Oid,
    oid: Oid,
}

/// The settings must be neutral.
pub fn own_table(name: &str) -> Option<OwnTable> {
    let sql = "SELECT t.relowner, t.oid FROM pg_class t
               JOIN pg_depend d ON (d.classid, d.objid, d.deptype) = (t.tableoid, t.oid, 'e')
               JOIN pg_extension e ON e.oid = d.refobjid WHERE e.extname = 'stis' AND t.relname = $1::name";
    spi::map(sql, &[&name], |row| OwnTable { owner: row.get(0), oid: row.get(1) }).pop()
}

/// Runs SQL on one of the extension's tables for a caller who has no rights on it.
pub fn with_own_table<T>(name: &str, work: impl FnOnce() -> T) -> PgResult<T> {
    let table = sandbox::neutral(super::current_role(), || Ok(own_table(name)))?.ok_or_else(dropped)?;
    Ok(sandbox::as_owner(table.owner, || {
        table.hold();
        work()
    }))
}

fn dropped() -> Message {
    Message::new(pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_TABLE, "the extension has been dropped")
}

impl OwnTable {
    /// A superuser must call this before naming the table in SQL: once the extension is dropped, anyone's table could
    /// have that name.
    pub fn hold(self) {
        lock(self.oid);
        if relation(self.oid).is_none() {
            dropped().raise();
        }
    }
}
