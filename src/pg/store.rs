//! Keeps rows in materialized views, which are logged and yet never published. The server lets no statement change one,
//! so triggers do it here. sql/stis--0.1.0--0.2.0.sql shows how the parts fit.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::{self, Datum, Oid, TM_Result};

use super::node::{self, Node, Ptr};
use super::report::Message;
use super::sandbox::PgResult;
use super::types::FromSql;
use super::{catalog, table, text, version};

/// In this version, the content of a row of `stis_dump` is the stored row as the server prints it.
const DUMP_VERSION: i32 = 1;

thread_local! {
    static WAITS: Cell<bool> = const { Cell::new(true) };
    static HAS_MISSED: Cell<bool> = const { Cell::new(false) };
    static LAST_LEFT_OUT: RefCell<String> = const { RefCell::new(String::new()) };
}

/// After an error the abort closes the relation.
struct MatViewStore(Ptr<pg_sys::RelationData>);

/// A row that another transaction has changed meanwhile is passed over. So this runs `change` again, on what is there
/// now, until no row was passed over. Running `change` twice must do no harm.
pub fn until_none_is_missed<T>(mut change: impl FnMut() -> T) -> T {
    loop {
        HAS_MISSED.set(false);
        let result = change();
        if !HAS_MISSED.get() {
            return result;
        }
    }
}

/// Makes `change` also pass over the rows that another transaction is changing.
pub fn skipping_locked_rows<T>(change: impl FnOnce() -> T) -> T {
    super::with_value(&WAITS, false, change)
}

/// Runs as the trigger on a view that has its store's columns and then `ctid`. Returns the row, unless it was passed
/// over.
pub fn change_row(trigger: Ptr<pg_sys::TriggerData>) -> PgResult<pg_sys::HeapTuple> {
    let view = trigger.at(|it| it.tg_relation).expect("a trigger has a relation");
    let name = catalog::relation_name(view.rd_id).unwrap_or_default();
    let store = MatViewStore::open(&format!("{name}_rows"), pg_sys::RowExclusiveLock)?;
    let columns = view.at(|it| it.rd_att).expect("a descriptor");
    let wanted = types(store.columns()).chain([pg_sys::TIDOID]);
    let count = store.columns().natts as usize;
    assert!(types(columns).take(count + 1).eq(wanted), "the view does not match its store");

    let (event, row) = (trigger.tg_event & pg_sys::TRIGGER_EVENT_OPMASK, trigger.tg_trigtuple);
    // SAFETY: the trigger's rows are of the view's type, which starts with the store's columns.
    unsafe {
        let stored = |row| {
            let (mut values, mut nulls) = deform(row, columns);
            pg_sys::heap_form_tuple(store.0.rd_att, values.as_mut_ptr(), nulls.as_mut_ptr())
        };
        if event == pg_sys::TRIGGER_EVENT_INSERT {
            store.insert(stored(row));
            return Ok(row);
        }
        let place = deform(row, columns).0[count].cast_mut_ptr::<pg_sys::ItemPointerData>();
        if !store.lock_row(*place)? {
            Ok(null_mut())
        } else if event == pg_sys::TRIGGER_EVENT_DELETE {
            pg_sys::CatalogTupleDelete(store.0.raw(), place);
            Ok(row)
        } else {
            store.require_plain_indexes();
            pg_sys::CatalogTupleUpdate(store.0.raw(), place, stored(trigger.tg_newtuple));
            Ok(trigger.tg_newtuple)
        }
    }
}

/// Runs as the trigger on `stis_dump`, which keeps no row itself.
pub fn restore_row(trigger: Ptr<pg_sys::TriggerData>) -> PgResult<pg_sys::HeapTuple> {
    let columns = trigger.at(|it| it.tg_relation).and_then(|it| it.at(|it| it.rd_att)).expect("a descriptor");
    assert!(types(columns).eq([pg_sys::INT4OID, pg_sys::TEXTOID, pg_sys::TEXTOID]), "stis_dump has been altered");
    // SAFETY: the row has those types.
    let (values, nulls) = unsafe { deform(trigger.tg_trigtuple, columns) };
    if nulls.contains(&true) || values[0].value() as i32 != DUMP_VERSION {
        let error = Message::new(ERRCODE_BAD_COPY_FILE_FORMAT, "this release of stis cannot read the dumped row");
        return Err(error.hint("Install the release that wrote the dump, or a later one."));
    }
    // SAFETY: the column is a text, and has just been found not null.
    let name = unsafe { String::from_sql(values[1]) };
    if catalog::find_relation(parse_name(&name)) == Oid::INVALID {
        if LAST_LEFT_OUT.replace(name.clone()) != name {
            Message::plain(format!("skipping the rows of {name}, which the restore has left out")).notice();
        }
        return Ok(null_mut());
    }
    let store = MatViewStore::open(&name, pg_sys::RowExclusiveLock)?;
    store.require(pg_sys::ACL_INSERT)?;
    // SAFETY: the function returns a row of the store's type, or raises.
    unsafe {
        let (content, row_type) = (pg_sys::text_to_cstring(values[2].cast_mut_ptr()), (*store.0.rd_rel).reltype);
        let t_data = pg_sys::OidInputFunctionCall(pg_sys::F_RECORD_IN.into(), content, row_type, -1)
            .cast_mut_ptr::<pg_sys::HeapTupleHeaderData>();
        store.insert(&mut pg_sys::HeapTupleData {
            t_len: pg_sys::VARSIZE_4B!(t_data.cast::<pg_sys::varlena>()).get(),
            t_data,
            ..Default::default()
        });
    }
    Ok(null_mut())
}

/// Returns a store's rows from a function that may have any columns.
pub fn return_rows(name: &str, result: Ptr<pg_sys::ReturnSetInfo>) -> PgResult<()> {
    let store = MatViewStore::open(name, pg_sys::AccessShareLock)?;
    store.require(pg_sys::ACL_SELECT)?;
    let relation = store.0.raw();
    let memory = result.at(|it| it.econtext).expect("a context").ecxt_per_query_memory;
    // SAFETY: the relation is open, and any function that returns its set at once takes these steps.
    unsafe {
        let (columns, rows) = node::in_context(memory, || {
            (pg_sys::CreateTupleDescCopy(store.0.rd_att), pg_sys::tuplestore_begin_heap(true, false, pg_sys::work_mem))
        });
        // REFRESH takes its snapshot before its lock, and would lose what was committed while it waited.
        let is_refresh = pg_sys::CheckRelationLockedByMe(relation, pg_sys::ExclusiveLock as _, true);
        let snapshot = pg_sys::RegisterSnapshot(if is_refresh {
            pg_sys::GetLatestSnapshot()
        } else {
            pg_sys::GetActiveSnapshot()
        });
        let scan = pg_sys::table_beginscan(relation, snapshot, 0, null_mut());
        while let Some(row) = Ptr::new(pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection)) {
            pg_sys::tuplestore_puttuple(rows, row.raw());
        }
        pg_sys::table_endscan(scan);
        pg_sys::UnregisterSnapshot(snapshot);
        let result = &mut *result.raw();
        (result.returnMode, result.setDesc, result.setResult) =
            (pg_sys::SetFunctionReturnMode::SFRM_Materialize, columns, rows);
    }
    Ok(())
}

/// The table has no columns, and an OID from initdb's range, since the server publishes no table that has one of those.
/// pg_upgrade does not copy its rows either, so it must stay empty.
///
/// The table takes the lowest such OID. Those belong to the first system view's types in every version, so pg_upgrade
/// finds them free too. And HypoPG numbers its indexes from the highest one on.
pub fn make_dump_table() {
    let mut spare = (pg_sys::FirstUnpinnedObjectId..pg_sys::FirstNormalObjectId).map(Oid::from);
    // SAFETY: the call returns a new string.
    let folder = unsafe { text::read(pg_sys::GetDatabasePath(pg_sys::MyDatabaseId, pg_sys::MyDatabaseTableSpace)) };
    // A dropped table's file stays until the next checkpoint.
    let has_file = |oid: Oid| Path::new(folder.as_deref().unwrap_or_default()).join(oid.to_u32().to_string()).exists();
    let oid = spare.find(|&oid| catalog::relation(oid).is_none() && !has_file(oid)).expect("initdb leaves many");
    // SAFETY: CREATE TABLE makes the same call, which also makes the table part of the extension.
    unsafe {
        pg_sys::heap_create_with_catalog(
            c"stis_dump".as_ptr(),
            pg_sys::get_namespace_oid(c"stis_internal".as_ptr(), false),
            Oid::INVALID,
            oid,
            Oid::INVALID,
            Oid::INVALID,
            super::current_role(),
            pg_sys::HEAP_TABLE_AM_OID,
            pg_sys::CreateTemplateTupleDesc(0),
            null_mut(),
            pg_sys::RELKIND_RELATION as _,
            pg_sys::RELPERSISTENCE_PERMANENT as _,
            false,
            false,
            pg_sys::OnCommitAction::ONCOMMIT_NOOP,
            Datum::null(),
            false,
            false,
            false,
            Oid::INVALID,
            null_mut(),
        );
    }
}

/// A restore with `--disable-triggers` leaves its rows in `stis_dump`. The caller must be a superuser, under neutral
/// settings.
pub fn finish_restore() {
    if let Some(table) = catalog::own_table("stis_dump") {
        table.hold();
        let sql = "WITH left_over AS (DELETE FROM stis_internal.stis_dump RETURNING *)
                   INSERT INTO stis_internal.stis_dump TABLE left_over";
        super::spi::run(sql, &[]);
    }
}

/// Returns whether the statement refreshes a store that has its rows. That would change nothing, or with NO DATA lose
/// them all, and a script that refreshes every materialized view must not fail for want of owning these.
pub fn is_needless_refresh(statement: Node) -> bool {
    let target = statement.cast::<pg_sys::RefreshMatViewStmt>().and_then(|it| it.at(|it| it.relation));
    target.and_then(|name| own_relation(name, pg_sys::RELKIND_MATVIEW)).is_some_and(|row| row.relispopulated)
}

/// A dump of 0.1.0 is restored through these views.
pub fn is_view_of_store(name: Ptr<pg_sys::RangeVar>) -> bool {
    own_relation(name, pg_sys::RELKIND_VIEW).is_some()
}

/// A store's definition has its name, by which a restore fills it.
pub fn refuse_new_name(statement: Node) -> PgResult<()> {
    let renamed = statement.cast::<pg_sys::RenameStmt>().and_then(|it| it.at(|it| it.relation));
    let moved = statement.cast::<pg_sys::AlterObjectSchemaStmt>().and_then(|it| it.at(|it| it.relation));
    let Some(row) = renamed.or(moved).and_then(|name| own_relation(name, pg_sys::RELKIND_MATVIEW)) else {
        return Ok(());
    };
    Err(Message::unsupported(format!("cannot rename \"{}\"", catalog::name_of(&row.relname)))
        .detail("stis keeps rows in this materialized view, and a restore finds it by its name.")
        .hint("Send to a channel with the new name, and drop this one once it is empty."))
}

fn own_relation(name: Ptr<pg_sys::RangeVar>, kind: u8) -> Option<pg_sys::FormData_pg_class> {
    let row = catalog::relation(catalog::find_relation(name))?;
    (row.relkind as u8 == kind && catalog::is_own_schema(row.relnamespace)).then_some(row)
}

/// `name` is quoted.
fn parse_name(name: &str) -> Ptr<pg_sys::RangeVar> {
    // SAFETY: the calls return a new node, or raise.
    let parsed = unsafe {
        let parts = pg_sys::textToQualifiedNameList(pg_sys::cstring_to_text(text::encode(name).as_ptr()));
        Ptr::new(pg_sys::makeRangeVarFromNameList(parts))
    };
    parsed.expect("it raises rather than return null")
}

impl MatViewStore {
    /// `name` is quoted, with its schema.
    fn open(name: &str, lock: u32) -> PgResult<Self> {
        // SAFETY: the call finds and opens the relation, or raises. Dropping the store closes the relation.
        let store = unsafe { Ptr::new(pg_sys::relation_openrv(parse_name(name).raw(), lock as _)) };
        let store = Self(store.expect("it raises rather than return null"));
        let row = store.0.at(|it| it.rd_rel).expect("a catalog row");
        let is_store = (row.relkind as u8, row.relam) == (pg_sys::RELKIND_MATVIEW, pg_sys::HEAP_TABLE_AM_OID)
            && catalog::is_own_schema(row.relnamespace);
        if is_store {
            Ok(store)
        } else {
            Err(Message::new(ERRCODE_WRONG_OBJECT_TYPE, format!("{name} is not one of stis's stores")))
        }
    }

    fn columns(&self) -> Ptr<pg_sys::TupleDescData> {
        self.0.at(|it| it.rd_att).expect("a descriptor")
    }

    fn require(&self, privilege: u32) -> PgResult<()> {
        if catalog::has_privilege(self.0.rd_id, privilege) {
            return Ok(());
        }
        let name = catalog::relation_name(self.0.rd_id).unwrap_or_default();
        Err(Message::new(ERRCODE_INSUFFICIENT_PRIVILEGE, format!("permission denied for {name}"))
            .hint("Dump and restore as the database's owner."))
    }

    /// The server's functions for its catalogs maintain no other kind of index.
    fn require_plain_indexes(&self) {
        // SAFETY: the index is open during the call.
        let is_plain = |index| catalog::with_open(index, |it| unsafe { Ptr::new(it) }.is_some_and(table::is_plain));
        assert!(catalog::indexes(self.0.rd_id).into_iter().all(is_plain), "a store may have only plain btrees");
    }

    /// # Safety
    /// `row` is of the store's type.
    unsafe fn insert(&self, row: pg_sys::HeapTuple) {
        self.require_plain_indexes();
        // SAFETY: the caller vouches for the row's type.
        unsafe { pg_sys::CatalogTupleInsert(self.0.raw(), row) }
    }

    /// Returns whether the row is still there as it was.
    fn lock_row(&self, place: pg_sys::ItemPointerData) -> PgResult<bool> {
        match table::lock_row(self.0, place, WAITS.get()) {
            TM_Result::TM_Ok => Ok(true),
            TM_Result::TM_Updated | TM_Result::TM_Deleted if super::has_fixed_snapshot() => Err(Message::new(
                ERRCODE_T_R_SERIALIZATION_FAILURE,
                "could not serialize access due to concurrent update",
            )),
            result => {
                HAS_MISSED.set(HAS_MISSED.get() || result == TM_Result::TM_Updated);
                Ok(false)
            }
        }
    }
}

impl Drop for MatViewStore {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: `open` opened the relation, and it is not used again.
            unsafe { pg_sys::relation_close(self.0.raw(), pg_sys::NoLock as _) };
        }
    }
}

fn types(columns: Ptr<pg_sys::TupleDescData>) -> impl Iterator<Item = Oid> {
    (0..columns.natts as usize).map(move |place| version::attribute(columns, place).atttypid)
}

/// # Safety
/// `row` has these columns.
unsafe fn deform(row: pg_sys::HeapTuple, columns: Ptr<pg_sys::TupleDescData>) -> (Vec<Datum>, Vec<bool>) {
    let (mut values, mut nulls) = (vec![Datum::null(); columns.natts as usize], vec![true; columns.natts as usize]);
    // SAFETY: the caller vouches for the row's columns, and both vectors have room for them.
    unsafe { pg_sys::heap_deform_tuple(row, columns.raw(), values.as_mut_ptr(), nulls.as_mut_ptr()) };
    (values, nulls)
}
