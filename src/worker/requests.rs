//! Handles a user's requests to the worker. Each takes effect when the caller's transaction commits.

use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::Oid;

use super::ledger::{Action, BLOCKING_PENALTY, Decision, IndexState, Ledger};
use super::shared::{LauncherRequest, shared};
use super::{events, owned};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog};
use crate::settings::{self, Mode};

pub fn apply() -> PgResult<()> {
    require_worker("stis_apply()")?;
    if settings::mode() == Mode::Off {
        let fault = Message::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "stis.mode is off, so there is no traffic to act on",
        );
        return Err(fault.hint("Set it to advise or auto."));
    }
    events::post_at_commit(pg::current_database(), LauncherRequest::Apply(pg::current_role()));
    Ok(())
}

pub fn revert(index: Oid) -> PgResult<()> {
    require_worker("stis_revert()")?;
    with_own(index, |ledger, name, caller| {
        if owned::find(index).is_some_and(|it| it.is_relied_on) {
            let fault =
                Message::new(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, format!("something has come to rely on {name}"));
            return Err(fault.hint("The table may be clustered on it, or a parent's index may have adopted it."));
        }
        if ledger.decide(
            name,
            IndexState::Dropping,
            &Decision::new(Action::Revert, format!("{caller} called stis_revert().")),
        ) {
            ledger.penalize(name, BLOCKING_PENALTY);
        }
        events::post_at_commit(pg::current_database(), LauncherRequest::Revert);
        Ok(())
    })
}

pub fn keep(index: Oid) -> PgResult<()> {
    pg::require_writable("stis_keep()")?;
    with_own(index, |ledger, name, caller| {
        if owned::find(index).is_some_and(|it| !it.is_valid) {
            let fault = Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, format!("{name} is not valid"));
            return Err(fault.hint("Its build has not ended, or it is being dropped."));
        }
        owned::release(index);
        ledger.record(name, IndexState::Kept, &Decision::new(Action::Keep, format!("{caller} called stis_keep().")));
        Ok(())
    })
}

/// `change` gets the ledger, the index's name and the caller's.
fn with_own(index: Oid, change: impl FnOnce(&Ledger, &str, &str) -> PgResult<()>) -> PgResult<()> {
    let caller = pg::current_role();
    let missing = || Message::new(ERRCODE_UNDEFINED_OBJECT, "the index does not exist");
    let name = catalog::relation_name(index).ok_or_else(missing)?;
    if !catalog::owns(index, caller) {
        return Err(Message::new(ERRCODE_INSUFFICIENT_PRIVILEGE, format!("must be owner of {name}")));
    }
    if owned::is_own(index) {
        pg::locks::keep_out_changes_to(index);
    }
    if !owned::is_own(index) {
        let fault = Message::new(ERRCODE_WRONG_OBJECT_TYPE, format!("{name} is not an index in the worker's hands"));
        return Err(fault.hint("stis_indexes lists those that are. Use DROP INDEX for any other."));
    }
    let ledger = sandbox::neutral(caller, || Ledger::find().ok_or_else(missing))?;
    sandbox::as_owner(ledger.table.owner, || {
        ledger.sync_with_catalog();
        change(&ledger, &name, &catalog::role_name(caller))
    })
}

fn require_worker(function: &str) -> PgResult<()> {
    let fault =
        Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "stis has no worker, because it was not preloaded");
    shared().ok_or_else(|| fault.hint("Add stis to shared_preload_libraries and restart the server."))?;
    pg::require_writable(function)
}
