//! Keeps what this transaction has done to each channel, until it ends and others must hear of it.

use std::cell::RefCell;

use pgrx::pg_sys::Oid;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::counts::Count;
use super::wake;
use crate::pg::hooks::TransactionEvent;

#[derive(Clone, Copy, Default)]
pub(super) struct Pending {
    /// Consumers are woken unless an item before this id is waiting.
    pub wake_from: Option<i64>,
    pub has_new_alarm: bool,
}

thread_local! {
    static CHANNELS: RefCell<FxHashMap<Oid, Pending>> = const { RefCell::new(FxHashMap::with_hasher(FxBuildHasher)) };
}

pub(super) fn update(table: Oid, change: impl FnOnce(&mut Pending)) {
    CHANNELS.with_borrow_mut(|channels| change(channels.entry(table).or_default()));
}

/// A prepared transaction cannot notify.
pub fn on_transaction(event: TransactionEvent) {
    if CHANNELS.with_borrow(FxHashMap::is_empty) {
        return;
    }
    if event == TransactionEvent::PreCommit {
        for (table, pending) in CHANNELS.with_borrow(Clone::clone) {
            if let Some(first_id) = pending.wake_from {
                wake::notify(table, first_id);
            }
        }
        return;
    }
    // The count rises once the outcome is visible, and before the client hears of it. A rollback brings back what was
    // taken.
    for (table, pending) in CHANNELS.take() {
        if pending.has_new_alarm || event == TransactionEvent::Abort {
            Count::Alarms.raise(table);
        }
    }
}

pub fn on_subtransaction_abort() {
    CHANNELS.with_borrow(|channels| {
        for &table in channels.keys() {
            Count::Alarms.raise(table);
        }
    });
}
