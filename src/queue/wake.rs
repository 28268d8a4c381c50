//! Wakes consumers with NOTIFY, unless the channel has a backlog that they will come back for anyway. Transactions that
//! notify commit one at a time, so a busy channel must not.
//!
//! A sender that stays quiet holds a lock from its look at the backlog until it has committed. A consumer that finds
//! too little waits for that lock and looks again, so no item slips in between. The consumer also counts that wait in
//! shared memory, and while the count is unchanged a sender need not look again.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;

use super::channel::{self, Channel};
use super::counts::Count;
use super::pending;
use super::row::*;
use crate::pg::table::{Access, ScanKey};
use crate::pg::{self, locks};

/// No item comes before this id, so consumers are always woken.
pub const ALWAYS: i64 = 0;
/// A sender looks back over this many rows for an item that is waiting.
const LOOK_BACK: usize = 32;
/// A backlog that was seen expires after this time, for the sake of a listener that takes nothing itself.
const BACKLOG_EXPIRY: Duration = Duration::from_millis(20);

thread_local! {
    /// Describes the last backlog seen: its channel, the count of sleeps before the look, and the time.
    static BACKLOG: Cell<Option<(Oid, u64, Instant)>> = const { Cell::new(None) };
}

pub fn at_commit(table: Oid, id: i64) {
    pending::update(table, |it| it.wake_from = Some(it.wake_from.map_or(id, |first| first.min(id))));
}

/// Waits for the senders that stayed quiet. The caller must then look once more.
pub fn before_sleep(table: Oid) {
    Count::Sleeps.raise(table);
    locks::await_holders(table);
    if pg::has_fixed_snapshot() && finds_backlog(table, i64::MAX) {
        at_commit(table, ALWAYS);
    }
}

/// Runs just before the commit.
pub(super) fn notify(table: Oid, first_id: i64) {
    if first_id != ALWAYS && locks::try_hold(table) && has_backlog(table, first_id) {
        return;
    }
    // The channel may have been dropped since.
    let name = channel::name_of(table);
    if !name.is_empty() {
        pg::notify(&name);
    }
}

fn has_backlog(table: Oid, before: i64) -> bool {
    let count = Count::Sleeps.read(table);
    let now = Instant::now();
    let is_known = BACKLOG.get().is_some_and(|it| (it.0, Some(it.1)) == (table, count) && now - it.2 < BACKLOG_EXPIRY);
    if is_known {
        return true;
    }
    let is_found = finds_backlog(table, before);
    if is_found {
        BACKLOG.set(count.map(|count| (table, count, now)));
    }
    is_found
}

/// Only an item that no consumer has touched is sure to have woken the consumers.
fn finds_backlog(table: Oid, before: i64) -> bool {
    Channel::open(table, Access::WriteLatest).is_some_and(|channel| {
        let earlier = channel.scan(BY_ID, [(ID, ScanKey::Below(before))]).backwards();
        earlier
            .map(|row| row.is_untouched() && row.get::<i64>(LEASED_AT).is_none() && row.is_free(0))
            .take(LOOK_BACK)
            .any(|it| it)
    })
}
