//! Takes the server's own first steps with CREATE INDEX and ALTER TABLE, on statements that are fresh from the parser.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use advisor::Method;
use pgrx::pg_sys::{self, AlterTableCmd, AlterTableStmt, AlterTableType, IndexAmRoutine, IndexElem, IndexStmt, Oid};

use super::node::{Node, Ptr};
use super::support::ClassOptions;
use super::{catalog, classes, ffi, text};

impl Ptr<IndexStmt> {
    /// Returns the statement with its expressions analysed.
    pub fn transformed(self, table: Oid, text: &CStr) -> Self {
        catalog::lock(table);
        // SAFETY: the table is locked, as `transformIndexStmt` expects.
        unsafe { Ptr::new(ffi::transformIndexStmt(table, self.raw(), text.as_ptr())) }.unwrap_or(self)
    }

    /// Raises for an unknown access method.
    pub fn access_method(self) -> (Oid, IndexAmRoutine) {
        // SAFETY: both calls are catalog look-ups, and the second returns a new structure.
        unsafe {
            let oid = pg_sys::get_index_am_oid(self.accessMethod, false);
            (oid, *pg_sys::GetIndexAmRoutineByAmId(oid, false))
        }
    }

    /// Raises for an unknown option or a bad value.
    pub fn validate_options(self, routine: &IndexAmRoutine) {
        // SAFETY: the function is the access method's own.
        unsafe { pg_sys::index_reloptions(routine.amoptions, option_array(self.options), true) };
    }

    pub fn option(self, name: &CStr) -> Option<Ptr<pg_sys::DefElem>> {
        self.list(|it| it.options).of_type::<pg_sys::DefElem>().find(|it| it.string(|it| it.defname) == Some(name))
    }

    /// Checks the caller's rights and takes the statement's lock. Returns the table.
    pub fn lock_table(self) -> Oid {
        unsafe extern "C-unwind" {
            fn RangeVarCallbackOwnsRelation(
                name: *const pg_sys::RangeVar,
                table: Oid,
                earlier: Oid,
                argument: *mut std::ffi::c_void,
            );
        }
        let (lock, check) = (pg_sys::ShareLock as _, RangeVarCallbackOwnsRelation);
        // SAFETY: the statement itself starts with this call.
        unsafe { pg_sys::RangeVarGetRelidExtended(self.relation, lock, 0, Some(check), null_mut()) }
    }
}

impl Ptr<IndexElem> {
    /// Returns the collation that the key names, and raises for an unknown one.
    pub fn collation(self) -> Option<Oid> {
        // SAFETY: the look-up only reads the parser's list of names.
        self.at(|it| it.collation).map(|name| unsafe { pg_sys::get_collation_oid(name.raw(), false) })
    }

    /// Raises if no operator class fits.
    pub fn operator_class(self, type_oid: Oid, method: Method) -> Oid {
        let name = text::encode(method.name());
        // SAFETY: the look-up only reads the parser's list of names and the method's name.
        unsafe { pg_sys::ResolveOpClass(self.opclass, type_oid, name.as_ptr(), classes::method_oid(method)) }
    }

    /// `declare` is the class's support function for its options.
    pub fn class_options(self, declare: Oid) -> ClassOptions {
        let mut declared = pg_sys::local_relopts::default();
        // SAFETY: the server takes the same steps when it opens an index.
        ClassOptions(unsafe {
            pg_sys::init_local_reloptions(&mut declared, 0);
            pg_sys::OidFunctionCall1Coll(declare, Oid::INVALID, (&raw mut declared).into());
            pg_sys::build_local_reloptions(&mut declared, option_array(self.opclassopts), true).cast()
        })
    }
}

impl Ptr<pg_sys::DefElem> {
    pub fn text(self) -> String {
        // SAFETY: the call returns a string, or raises.
        unsafe { text::read(pg_sys::defGetString(self.raw())) }.unwrap_or_default()
    }

    pub fn is_on(self) -> bool {
        // SAFETY: the call only reads the node, or raises.
        unsafe { pg_sys::defGetBoolean(self.raw()) }
    }
}

impl Ptr<AlterTableStmt> {
    pub fn commands(self, kind: AlterTableType::Type) -> impl Iterator<Item = Ptr<AlterTableCmd>> {
        self.list(|it| it.cmds).of_type::<AlterTableCmd>().filter(move |command| command.subtype == kind)
    }

    /// Checks the caller's rights and takes the statement's lock. Returns the table, unless IF EXISTS finds none.
    pub fn lock_table(self) -> Option<Oid> {
        // SAFETY: the statement itself starts with these calls.
        let table = unsafe { pg_sys::AlterTableLookupRelation(self.raw(), pg_sys::AlterTableGetLockLevel(self.cmds)) };
        (table != Oid::INVALID).then_some(table)
    }
}

impl Ptr<pg_sys::ColumnDef> {
    /// Returns the column's type, type modifier and collation, or raises.
    pub fn resolve(self) -> (Oid, i32, Oid) {
        let (mut type_oid, mut modifier) = (Oid::INVALID, -1);
        // SAFETY: both calls only read the definition.
        unsafe {
            pg_sys::typenameTypeIdAndMod(null_mut(), self.typeName, &mut type_oid, &mut modifier);
            (type_oid, modifier, pg_sys::GetColumnDefCollation(null_mut(), self.raw(), type_oid))
        }
    }
}

impl Ptr<pg_sys::CommentStmt> {
    pub fn commented_index(self) -> Option<Ptr<pg_sys::RangeVar>> {
        if self.objtype != pg_sys::ObjectType::OBJECT_INDEX {
            return None;
        }
        let name = self.at(|it| it.object).and_then(Node::cast::<pg_sys::List>)?;
        // SAFETY: the name of an index is a list of strings. The call raises where the statement would.
        unsafe { Ptr::new(pg_sys::makeRangeVarFromNameList(name.raw())) }
    }
}

/// Locks the table's partitions and children, in the order in which the server does.
pub fn lock_descendants(table: Oid, mode: u32) {
    // SAFETY: the call takes the locks or raises.
    unsafe { ffi::find_all_inheritors(table, mode as _, null_mut()) };
}

fn option_array(options: *mut pg_sys::List) -> pg_sys::Datum {
    // SAFETY: the callers pass a list of options from the parser.
    unsafe { pg_sys::transformRelOptions(pg_sys::Datum::null(), options, null(), null_mut(), false, false) }
}
