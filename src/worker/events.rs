//! Tells the worker of the catalog changes that concern it, in whichever process they happen.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_sys::{self, Oid, SubTransactionId};

use super::owned;
use super::shared::{LauncherRequest, Stop, shared};
use crate::pg::hooks::{CatalogChange, TransactionEvent};
use crate::pg::{self, catalog, process};

thread_local! {
    static AT_COMMIT: RefCell<Vec<(Oid, LauncherRequest, SubTransactionId)>> = const { RefCell::new(Vec::new()) };
    static IS_BUILDING: Cell<bool> = const { Cell::new(false) };
}

/// Posts the request at commit, since a tuner that came sooner would not see what the transaction did.
pub(super) fn post_at_commit(database: Oid, request: LauncherRequest) {
    let subtransaction = pg::current_subtransaction();
    AT_COMMIT.with_borrow_mut(|requests| {
        if !requests.iter().any(|it| (it.0, it.1) == (database, request)) {
            requests.push((database, request, subtransaction));
        }
    });
}

/// The next index that this process creates is the worker's from its first commit on, so no crash leaves it unmarked.
pub(super) fn mark_next_index() {
    IS_BUILDING.set(true);
}

pub fn on_transaction(event: TransactionEvent) {
    if event == TransactionEvent::PreCommit {
        return;
    }
    let requests = AT_COMMIT.take();
    if event != TransactionEvent::Abort
        && let Some(shared) = shared()
    {
        requests.into_iter().for_each(|(database, request, _)| shared.post(database, request));
    }
}

pub fn on_subtransaction_abort(id: SubTransactionId) {
    AT_COMMIT.with_borrow_mut(|requests| requests.retain(|it| it.2 < id));
}

pub fn on_catalog_change(change: CatalogChange) {
    match change {
        CatalogChange::Created { catalog: pg_sys::RelationRelationId, object } if IS_BUILDING.get() => {
            IS_BUILDING.set(!owned::mark_if_named_as_own(object));
        }
        CatalogChange::Created { catalog: pg_sys::ExtensionRelationId, .. } => super::visit_at_commit(),
        CatalogChange::Dropped { catalog: pg_sys::ExtensionRelationId, object }
            if Some(object) == catalog::extension(c"stis") =>
        {
            post_at_commit(pg::current_database(), LauncherRequest::Restart);
        }
        CatalogChange::Dropped { catalog: pg_sys::DatabaseRelationId, object } => send_tuner_away(object),
        CatalogChange::DatabaseSetting(database) => post_at_commit(database, LauncherRequest::Restart),
        _ => {}
    }
}

/// DROP DATABASE ... WITH (FORCE) fails at once if it meets a process that its role may not end.
fn send_tuner_away(database: Oid) {
    let Some(slot) = shared().and_then(|shared| shared.slot_in(database)) else { return };
    let pid = slot.pid.load(SeqCst);
    let deadline = Instant::now() + Duration::from_secs(5);
    while (slot.pid.load(SeqCst) == pid || process::is_present(pid)) && pid != 0 && Instant::now() < deadline {
        if slot.pid.load(SeqCst) == pid {
            slot.stop(Stop::Database as _);
        }
        process::wait(Duration::from_millis(10));
    }
}
