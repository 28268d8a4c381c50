//! Runs a check on each function that is about to be inlined or called. The hooks for that slow down every call of a
//! function, so they are in place only while they are needed.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use pgrx::pg_sys::{self, Oid};
use pgrx::pgrx_extern_c_guard;

#[derive(Clone, Copy)]
struct FunctionCheck {
    check: fn(Oid),
    previous_on_look_up: pg_sys::needs_fmgr_hook_type,
    previous_on_call: pg_sys::fmgr_hook_type,
    previous_on_access: pg_sys::object_access_hook_type,
}

thread_local! {
    static ACTIVE: Cell<Option<FunctionCheck>> = const { Cell::new(None) };
}

/// `check` stops a function by raising. It is called for a built-in function only where an expression holds that.
/// Inside another such call, the outer check stays in force.
pub fn checking_functions<T>(check: fn(Oid), work: impl FnOnce() -> T) -> T {
    if ACTIVE.get().is_some() {
        return work();
    }
    // SAFETY: only this thread uses the hooks.
    let active = unsafe {
        FunctionCheck {
            check,
            previous_on_look_up: (&raw mut pg_sys::needs_fmgr_hook).replace(Some(on_look_up)),
            previous_on_call: (&raw mut pg_sys::fmgr_hook).replace(Some(on_call)),
            previous_on_access: (&raw mut pg_sys::object_access_hook).replace(Some(on_access)),
        }
    };
    // SAFETY: only this thread uses the hooks.
    let _restore = scopeguard::guard(active, |it| unsafe {
        (pg_sys::needs_fmgr_hook, pg_sys::fmgr_hook) = (it.previous_on_look_up, it.previous_on_call);
        pg_sys::object_access_hook = it.previous_on_access;
    });
    super::with_value(&ACTIVE, Some(active), work)
}

/// The server calls this hook before it inlines or prepares any function that is not built in.
unsafe extern "C-unwind" fn on_look_up(function: Oid) -> bool {
    let Some(active) = ACTIVE.get() else { return false };
    // SAFETY: the previous hook gets the server's argument unchanged.
    unsafe {
        pgrx_extern_c_guard(|| (active.check)(function));
        active.previous_on_look_up.is_some_and(|previous| previous(function))
    }
}

/// For a function with a SET clause, the server skips `on_look_up` and calls this hook.
unsafe extern "C-unwind" fn on_call(
    event: pg_sys::FmgrHookEventType::Type,
    function: *mut pg_sys::FmgrInfo,
    state: *mut pg_sys::Datum,
) {
    let Some(active) = ACTIVE.get() else { return };
    // SAFETY: the server passes valid arguments, which are handed on unchanged.
    unsafe {
        if event == pg_sys::FmgrHookEventType::FHET_START {
            pgrx_extern_c_guard(|| (active.check)((*function).fn_oid));
        }
        if let Some(previous) = active.previous_on_call {
            previous(event, function, state);
        }
    }
}

/// The server calls this hook for each function of an expression that it prepares, and neither of the others for a
/// built-in one.
unsafe extern "C-unwind" fn on_access(
    access: pg_sys::ObjectAccessType::Type,
    catalog: Oid,
    object: Oid,
    part: c_int,
    details: *mut c_void,
) {
    let Some(active) = ACTIVE.get() else { return };
    // SAFETY: the server passes valid arguments, which are handed on unchanged.
    unsafe {
        if access == pg_sys::ObjectAccessType::OAT_FUNCTION_EXECUTE && super::catalog::is_built_in(object) {
            pgrx_extern_c_guard(|| (active.check)(object));
        }
        if let Some(previous) = active.previous_on_access {
            previous(access, catalog, object, part, details);
        }
    }
}
