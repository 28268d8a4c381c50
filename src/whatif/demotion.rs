//! Keeps a lesser role's function from running with the rights of the role whose statement is planned again.
//!
//! The statement's text is read against today's catalog. Since a superuser ran it, a table's owner may have put a
//! function of their own into a view, a default or the search path. Planning stops before such a function runs, and
//! starts over as its owner.

use std::cell::Cell;

use pgrx::pg_sys::{self, Oid};
use pgrx::pgrx_extern_c_guard;

use crate::pg::report::Message;
use crate::pg::{self, catalog};

type Hooks = (pg_sys::needs_fmgr_hook_type, pg_sys::fmgr_hook_type);

thread_local! {
    static PREVIOUS: Cell<Option<Hooks>> = const { Cell::new(None) };
    static LESSER_OWNER: Cell<Option<Oid>> = const { Cell::new(None) };
}

/// Runs `work`, which catches errors. Also returns the owner of the function that stopped it, if one did.
pub fn watching<T>(work: impl FnOnce() -> T) -> (T, Option<Oid>) {
    struct Installed;
    impl Drop for Installed {
        fn drop(&mut self) {
            if let Some(hooks) = PREVIOUS.take() {
                // SAFETY: only this thread uses the hooks.
                unsafe { (pg_sys::needs_fmgr_hook, pg_sys::fmgr_hook) = hooks };
            }
        }
    }
    let _outermost = PREVIOUS.get().is_none().then(|| {
        // SAFETY: as above.
        PREVIOUS.set(Some(unsafe {
            (
                (&raw mut pg_sys::needs_fmgr_hook).replace(Some(on_look_up)),
                (&raw mut pg_sys::fmgr_hook).replace(Some(on_call)),
            )
        }));
        Installed
    });
    LESSER_OWNER.set(None);
    (work(), LESSER_OWNER.take())
}

pub fn is_lesser(role: Oid, than: Oid) -> bool {
    catalog::has_rights_of(than, role) && !catalog::has_rights_of(role, than)
}

fn check(function: Oid) {
    if let Some(owner) = catalog::function_owner(function).filter(|&owner| is_lesser(owner, pg::current_role())) {
        LESSER_OWNER.set(Some(owner));
        let code = pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
        Message::new(code, "planning it would run a function with more rights than the function's owner has").raise();
    }
}

/// The server asks this before it inlines or prepares any function that is not built in.
unsafe extern "C-unwind" fn on_look_up(function: Oid) -> bool {
    // SAFETY: the server's own argument.
    unsafe {
        pgrx_extern_c_guard(|| check(function));
        PREVIOUS.get().and_then(|hooks| hooks.0).is_some_and(|previous| previous(function))
    }
}

/// For a function with a SET clause it does not ask, but calls this.
unsafe extern "C-unwind" fn on_call(
    event: pg_sys::FmgrHookEventType::Type,
    function: *mut pg_sys::FmgrInfo,
    state: *mut pg_sys::Datum,
) {
    // SAFETY: the server's own arguments.
    unsafe {
        if event == pg_sys::FmgrHookEventType::FHET_START {
            pgrx_extern_c_guard(|| check((*function).fn_oid));
        }
        if let Some(previous) = PREVIOUS.get().and_then(|hooks| hooks.1) {
            previous(event, function, state);
        }
    }
}
