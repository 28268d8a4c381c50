//! Shows a check each function that is about to be inlined or run. The hooks for that slow down every call of a
//! function, so they are in place only while they are needed.

use std::cell::Cell;

use pgrx::pg_sys::{self, Oid};
use pgrx::pgrx_extern_c_guard;

#[derive(Clone, Copy)]
struct FunctionWatch {
    check: fn(Oid),
    previous_on_look_up: pg_sys::needs_fmgr_hook_type,
    previous_on_call: pg_sys::fmgr_hook_type,
}

thread_local! {
    static WATCH: Cell<Option<FunctionWatch>> = const { Cell::new(None) };
}

/// `check` stops a function by raising. Built-in functions are not shown to it. Inside another such call, the outer
/// check stays in force.
pub fn checking_functions<T>(check: fn(Oid), work: impl FnOnce() -> T) -> T {
    if WATCH.get().is_some() {
        return work();
    }
    // SAFETY: only this thread uses the hooks.
    let watch = unsafe {
        FunctionWatch {
            check,
            previous_on_look_up: (&raw mut pg_sys::needs_fmgr_hook).replace(Some(on_look_up)),
            previous_on_call: (&raw mut pg_sys::fmgr_hook).replace(Some(on_call)),
        }
    };
    // SAFETY: only this thread uses the hooks.
    let _restore = scopeguard::guard(watch, |it| unsafe {
        (pg_sys::needs_fmgr_hook, pg_sys::fmgr_hook) = (it.previous_on_look_up, it.previous_on_call);
    });
    super::with_value(&WATCH, Some(watch), work)
}

/// The server asks this before it inlines or prepares any function that is not built in.
unsafe extern "C-unwind" fn on_look_up(function: Oid) -> bool {
    let Some(watch) = WATCH.get() else { return false };
    // SAFETY: this is the server's own argument.
    unsafe {
        pgrx_extern_c_guard(|| (watch.check)(function));
        watch.previous_on_look_up.is_some_and(|previous| previous(function))
    }
}

/// For a function with a SET clause it does not ask, but calls this.
unsafe extern "C-unwind" fn on_call(
    event: pg_sys::FmgrHookEventType::Type,
    function: *mut pg_sys::FmgrInfo,
    state: *mut pg_sys::Datum,
) {
    let Some(watch) = WATCH.get() else { return };
    // SAFETY: these are the server's own arguments.
    unsafe {
        if event == pg_sys::FmgrHookEventType::FHET_START {
            pgrx_extern_c_guard(|| (watch.check)((*function).fn_oid));
        }
        if let Some(previous) = watch.previous_on_call {
            previous(event, function, state);
        }
    }
}
