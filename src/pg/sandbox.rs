//! Runs work that may fail or call a user's functions, in a subtransaction that is always rolled back. The rollback is
//! what releases its locks and memory and puts back the role and the settings.

use std::ffi::{CStr, CString};
use std::panic::AssertUnwindSafe;
use std::ptr::null;

use pgrx::pg_sys::{self, GucAction, GucContext, GucSource, Oid};
use pgrx::{PgSqlErrorCode, PgTryBuilder};

use super::node::{Ptr, current_memory};
use super::report::{self, Message};
use super::{conflict, placeholder, version};

pub type PgResult<T> = Result<T, Message>;

/// Shorter than the default `deadlock_timeout`, so that in a lock cycle it is stis that gives way.
const LOCK_TIMEOUT: &CStr = c"250ms";

/// Under these settings, names come out in full and constants in a form that any session reads the same way.
pub const NEUTRAL_SETTINGS: [(&CStr, &CStr); 6] = [
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"DateStyle", c"ISO"),
    (c"IntervalStyle", c"postgres"),
    (c"extra_float_digits", c"3"),
    (c"quote_all_identifiers", c"off"),
    (c"standard_conforming_strings", c"on"),
];

/// A plan depends on these settings, besides the planner's own and those that applications define.
const PARSER_SETTINGS: [&CStr; 8] = [
    c"row_security",
    c"TimeZone",
    c"DateStyle",
    c"IntervalStyle",
    c"standard_conforming_strings",
    c"array_nulls",
    c"transform_null_equals",
    c"default_text_search_config",
];

/// Turns an error into a value. A cancel or a statement timeout still ends the caller.
pub fn attempt<T>(work: impl FnOnce() -> PgResult<T>) -> PgResult<T> {
    let memory = current_memory();
    // SAFETY: only this thread writes the variable.
    let owner = unsafe { pg_sys::CurrentResourceOwner };
    let conflict_guard = conflict::ConflictGuard::acquire();
    let lent = placeholder::count_lent();
    // SAFETY: the subtransaction is ended below on every path.
    unsafe { pg_sys::BeginInternalSubTransaction(null()) };
    let boxed = |caught| Err(Box::new(caught));
    let outcome = PgTryBuilder::new(AssertUnwindSafe(|| Ok(work()))).catch_others(boxed).execute();
    // SAFETY: PL/pgSQL takes the same steps after an exception block.
    unsafe {
        pg_sys::MemoryContextSwitchTo(memory);
        pg_sys::RollbackAndReleaseCurrentSubTransaction();
        pg_sys::MemoryContextSwitchTo(memory);
        pg_sys::CurrentResourceOwner = owner;
    }
    placeholder::take_back(lent);
    if let Some(guard) = conflict_guard {
        drop(guard);
        super::check_for_interrupts();
    }
    outcome.unwrap_or_else(|caught| {
        let error = report::contents(&caught);
        // A function can raise any SQLSTATE, so a real interrupt is known by where it came from.
        let code = error.sql_error_code();
        if error.function_name() == Some("ProcessInterrupts") && code != PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE {
            caught.rethrow();
        }
        Err(Message::from(&*caught))
    })
}

/// Runs `work` as `attempt` does, with the rights of `role` alone, read-only and security-restricted.
pub fn as_role<T>(role: Oid, work: impl FnOnce() -> PgResult<T>) -> PgResult<T> {
    attempt(|| {
        add_restrictions(role, pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION);
        // SAFETY: the rollback restores the flag, and a subtransaction cannot turn it off.
        unsafe { pg_sys::XactReadOnly = true };
        set(c"lock_timeout", Some(LOCK_TIMEOUT));
        work()
    })
}

/// Runs `work` as `as_role` does, under the neutral settings that stis's own SQL needs.
pub fn neutral<T>(role: Oid, work: impl FnOnce() -> PgResult<T>) -> PgResult<T> {
    as_role(role, || {
        use_neutral_settings();
        work()
    })
}

/// Writes to stis's own tables for a caller who has no rights on them. Nothing is rolled back.
pub fn as_owner<T>(owner: Oid, work: impl FnOnce() -> T) -> T {
    with_rights_of(owner, || {
        let level = let_triggers_fire();
        for (name, value) in NEUTRAL_SETTINGS {
            change(name, Some(value), GucContext::PGC_USERSET, GucAction::GUC_ACTION_SAVE);
        }
        let result = work();
        level.end();
        result
    })
}

/// Scopes changes of settings, as a function's SET clause does. After an error, the abort ends the scope.
#[must_use]
pub struct NestLevel(i32);

impl NestLevel {
    pub fn end(self) {
        // SAFETY: the level was begun by this transaction.
        unsafe { pg_sys::AtEOXact_GUC(true, self.0) }
    }
}

/// Writes to stis's views go through triggers, which a session in the replica role would skip in silence. The server
/// lets no trigger on a view be enabled always.
pub fn let_triggers_fire() -> NestLevel {
    // SAFETY: the block raises a counter and reads a variable.
    let (level, role) = unsafe { (pg_sys::NewGUCNestLevel(), pg_sys::SessionReplicationRole) };
    if role == pg_sys::SESSION_REPLICATION_ROLE_REPLICA as i32 {
        change(c"session_replication_role", Some(c"origin"), GucContext::PGC_SUSET, GucAction::GUC_ACTION_SAVE);
    }
    NestLevel(level)
}

/// Changes the role as `as_owner` does, but not the settings. `work` must read no name and run no function of a user's.
pub fn with_rights_of<T>(role: Oid, work: impl FnOnce() -> T) -> T {
    let (mut caller, mut restrictions) = (Oid::INVALID, 0);
    // SAFETY: a SECURITY DEFINER function takes the same steps. After an error, the abort undoes them.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut caller, &mut restrictions);
        add_restrictions(role, pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION);
        let result = work();
        pg_sys::SetUserIdAndSecContext(caller, restrictions);
        result
    }
}

pub fn neutral_settings() -> Vec<(CString, CString)> {
    NEUTRAL_SETTINGS.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

/// The settings last for the rest of the sandbox.
pub fn use_neutral_settings() {
    NEUTRAL_SETTINGS.iter().for_each(|(name, value)| set(name, Some(value)));
}

/// Stops counting scans for the rest of the sandbox or the transaction, so that stis's own do not look like traffic.
pub fn leave_no_statistics() {
    change(c"track_counts", Some(c"off"), GucContext::PGC_SUSET, GucAction::GUC_ACTION_LOCAL);
}

/// The new snapshot lasts for the rest of the sandbox.
pub fn see_latest_commits() {
    // SAFETY: the rollback pops the snapshot.
    unsafe { pg_sys::PushActiveSnapshot(pg_sys::GetLatestSnapshot()) }
}

/// Lets a table's owner past its row policies for the rest of the sandbox, as ANALYZE does.
pub fn exempt_owner_from_policies() {
    add_restrictions(super::current_role(), pg_sys::SECURITY_NOFORCE_RLS);
}

/// Returns the search path, and the other settings that a plan can depend on where they are not the server's own.
pub fn session_settings() -> Vec<(CString, CString)> {
    let value = |setting: Ptr<pg_sys::config_generic>| {
        // SAFETY: the setting exists, and the value is copied at once.
        let value = unsafe { pg_sys::GetConfigOption(setting.name, true, false).as_ref().map(|it| CStr::from_ptr(it)) };
        Some((setting.string(|it| it.name)?.into(), value?.into()))
    };
    planning_settings().filter_map(value).collect()
}

/// Puts `settings` in place of what this session has set, for the rest of the sandbox.
pub fn adopt_settings<'a>(settings: impl Iterator<Item = (&'a [u8], &'a [u8])>) {
    let own = planning_settings().filter(|setting| setting.source >= GucSource::PGC_S_INTERACTIVE);
    let own: Vec<CString> = own.filter_map(|setting| setting.string(|it| it.name).map(CString::from)).collect();
    own.iter().for_each(|name| set(name, None));
    for (name, value) in settings {
        let value = if name == b"search_path" { with_temporary_schema_last(value) } else { value.into() };
        if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
            placeholder::lend(name.as_bytes());
            set(&name, Some(&value));
        }
    }
}

/// If `pg_temp` were not last, the caller's temporary tables and types would stand in for the statement's own.
fn with_temporary_schema_last(path: &[u8]) -> Vec<u8> {
    let is_lasting = |schema: &&[u8]| {
        let name = schema.trim_ascii().to_ascii_lowercase();
        !name.is_empty() && !name.strip_prefix(b"\"").unwrap_or(&name).starts_with(b"pg_temp")
    };
    path.split(|&byte| byte == b',').filter(is_lasting).chain([&b"pg_temp"[..]]).collect::<Vec<_>>().join(&b',')
}

fn planning_settings() -> impl Iterator<Item = Ptr<pg_sys::config_generic>> {
    let flags = (pg_sys::GUC_EXPLAIN | pg_sys::GUC_CUSTOM_PLACEHOLDER) as i32;
    version::all_settings().into_iter().filter(move |setting| {
        let is_named = |names: &[&CStr]| setting.string(|it| it.name).is_some_and(|name| names.contains(&name));
        let matters = || setting.flags & flags != 0 || is_named(&PARSER_SETTINGS);
        let is_path = || setting.flags & pg_sys::GUC_LIST_QUOTE as i32 != 0 && is_named(&[c"search_path"]);
        setting.context == GucContext::PGC_USERSET
            && (setting.source >= GucSource::PGC_S_GLOBAL && matters() || is_path())
    })
}

/// `None` resets the setting. A value that the server now refuses is passed over.
pub fn set(name: &CStr, value: Option<&CStr>) {
    change(name, value, GucContext::PGC_USERSET, GucAction::GUC_ACTION_SET);
}

/// Changes a setting as `set` does, but raises if the value is refused.
pub fn require(name: &CStr, value: &CStr) {
    // SAFETY: the server copies both strings.
    unsafe { pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), GucContext::PGC_USERSET, GucSource::PGC_S_SESSION) }
}

pub fn setting(name: &CStr) -> String {
    // SAFETY: the value is copied at once.
    unsafe { super::text::read(pg_sys::GetConfigOption(name.as_ptr(), false, false)) }.unwrap_or_default()
}

fn change(name: &CStr, value: Option<&CStr>, context: GucContext::Type, action: GucAction::Type) {
    let (value, source) = (value.map_or(null(), CStr::as_ptr), GucSource::PGC_S_SESSION);
    // SAFETY: the server copies both strings.
    unsafe {
        pg_sys::set_config_option(name.as_ptr(), value, context, source, action, true, pg_sys::DEBUG1 as _, false)
    };
}

fn add_restrictions(role: Oid, flags: u32) {
    let (mut previous, mut restrictions) = (Oid::INVALID, 0);
    // SAFETY: the rollback restores the role and the restrictions.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut previous, &mut restrictions);
        pg_sys::SetUserIdAndSecContext(role, restrictions | flags as i32);
    }
}
