//! Catalog changes that the worker must hear of, in whichever process they happen.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_sys::{self, Oid, SubTransactionId};

use super::board::{Note, Stop, board};
use super::owned;
use crate::pg::hooks::{CatalogChange, TransactionEvent};
use crate::pg::{self, catalog, process};

thread_local! {
    static AT_COMMIT: RefCell<Vec<(Oid, Note, SubTransactionId)>> = const { RefCell::new(Vec::new()) };
    static IS_BUILDING: Cell<bool> = const { Cell::new(false) };
}

/// A tuner that came sooner would not see what the transaction did.
pub(super) fn post_at_commit(database: Oid, note: Note) {
    let subtransaction = pg::current_subtransaction();
    AT_COMMIT.with_borrow_mut(|notes| {
        if !notes.iter().any(|it| (it.0, it.1) == (database, note)) {
            notes.push((database, note, subtransaction));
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
    let notes = AT_COMMIT.take();
    if event != TransactionEvent::Abort
        && let Some(board) = board()
    {
        notes.into_iter().for_each(|(database, note, _)| board.post(database, note));
    }
}

pub fn on_subtransaction_abort(id: SubTransactionId) {
    AT_COMMIT.with_borrow_mut(|notes| notes.retain(|it| it.2 < id));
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
            post_at_commit(pg::current_database(), Note::Restart);
        }
        CatalogChange::Dropped { catalog: pg_sys::DatabaseRelationId, object } => send_tuner_away(object),
        CatalogChange::DatabaseSetting(database) => post_at_commit(database, Note::Restart),
        _ => {}
    }
}

/// DROP DATABASE ... WITH (FORCE) fails at once if it meets a process that its role may not end.
fn send_tuner_away(database: Oid) {
    let Some(seat) = board().and_then(|board| board.seat_in(database)) else { return };
    let (pid, deadline) = (seat.pid.load(SeqCst), Instant::now() + Duration::from_secs(5));
    while (seat.pid.load(SeqCst) == pid || process::is_present(pid)) && pid != 0 && Instant::now() < deadline {
        if seat.pid.load(SeqCst) == pid {
            seat.stop(Stop::Database as _);
        }
        process::wait(Duration::from_millis(10));
    }
}
