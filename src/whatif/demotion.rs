//! Keeps a lesser role's function from running with the rights of the role whose statement is planned again.
//!
//! The statement's text is read against today's catalog. Since a superuser ran it, a table's owner may have put a
//! function of their own into a view, a default or the search path. Planning stops before such a function runs, and
//! starts over as its owner.

use std::cell::Cell;

use pgrx::pg_sys::{self, Oid};

use crate::pg::report::Message;
use crate::pg::{self, catalog, fmgr};

/// These volatile functions change nothing, and read nothing that is private.
const WITHOUT_EFFECTS: [u32; 3] = [pg_sys::F_PG_SLEEP, pg_sys::F_CLOCK_TIMESTAMP, pg_sys::F_GEN_RANDOM_UUID];

thread_local! {
    static LESSER_OWNER: Cell<Option<Oid>> = const { Cell::new(None) };
}

/// Runs `work`, which catches errors. Also returns the owner of the function that stopped it, if one did.
pub fn guarded<T>(work: impl FnOnce() -> T) -> (T, Option<Oid>) {
    LESSER_OWNER.set(None);
    (fmgr::checking_functions(check, work), LESSER_OWNER.take())
}

pub fn is_lesser(role: Oid, than: Oid) -> bool {
    catalog::has_rights_of(than, role) && !catalog::has_rights_of(role, than)
}

fn check(function: Oid) {
    let code = pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
    if catalog::is_built_in(function) {
        // The planner evaluates stable calls, and through a domain's check or a view, anyone can put others behind them.
        let has_effects = catalog::is_volatile(function) && !WITHOUT_EFFECTS.contains(&function.to_u32());
        if has_effects && catalog::is_superuser(pg::current_role()) {
            Message::new(code, "planning it would run a volatile function as a superuser").raise();
        }
    } else if let Some(owner) = catalog::function_owner(function).filter(|&owner| is_lesser(owner, pg::current_role()))
    {
        LESSER_OWNER.set(Some(owner));
        Message::new(code, "planning it would run a function with more rights than the function's owner has").raise();
    }
}
