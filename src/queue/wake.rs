//! Wakes consumers with NOTIFY, unless the channel has a backlog that they will come back for anyway. Transactions that
//! notify commit one at a time, so a busy channel must not.
//!
//! A sender that stays quiet holds a lock from its look at the backlog until it has committed. A consumer that finds
//! too little waits for that lock and looks again, so no item slips in between. It also counts that in shared memory, and
//! while the count stands a sender need not look again.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::time::{Duration, Instant};

use pgrx::pg_sys::{self, Oid, XactEvent};

use super::channel::{self, Channel};
use super::counts::Count;
use super::row::*;
use crate::pg::table::{Access, Test};
use crate::pg::{self, ffi, locks, text};

/// No item comes before this id.
pub const ALWAYS: i64 = 0;
/// How far back a sender looks for an item that is waiting.
const LOOK_BACK: usize = 32;
/// For the sake of a listener that takes nothing itself.
const LONGEST_MEMORY: Duration = Duration::from_millis(20);

thread_local! {
    /// Each channel that this transaction has added to, with its first id there.
    static AT_COMMIT: RefCell<Vec<(Oid, i64)>> = const { RefCell::new(Vec::new()) };
    /// The last backlog seen: its channel, the count of sleeps before the look, and the time.
    static BACKLOG: Cell<Option<(Oid, u64, Instant)>> = const { Cell::new(None) };
}

pub fn install() {
    // SAFETY: only stores the function.
    unsafe { pg_sys::RegisterXactCallback(Some(transaction_ends), std::ptr::null_mut()) };
}

pub fn at_commit(table: Oid, id: i64) {
    AT_COMMIT.with_borrow_mut(|channels| match channels.iter_mut().rfind(|it| it.0 == table) {
        Some((_, first)) => *first = id.min(*first),
        None => channels.push((table, id)),
    });
}

/// The caller must look once more.
pub fn before_sleep(table: Oid) {
    Count::Sleeps.raise(table);
    locks::await_holders(table);
    if pg::has_fixed_snapshot() && finds_backlog(table, i64::MAX) {
        at_commit(table, ALWAYS);
    }
}

/// A prepared transaction cannot notify.
unsafe extern "C-unwind" fn transaction_ends(event: XactEvent::Type, _argument: *mut c_void) {
    if pg::memory::is_exhausted() {
        return;
    }
    let channels = AT_COMMIT.take();
    if event == XactEvent::XACT_EVENT_PRE_COMMIT && !channels.is_empty() {
        // SAFETY: an error here aborts the transaction, as one in a deferred trigger does.
        unsafe { pgrx::pgrx_extern_c_guard(|| notify(channels)) };
    }
}

fn notify(channels: Vec<(Oid, i64)>) {
    for (table, first_id) in channels {
        let is_quiet = first_id != ALWAYS && locks::try_hold(table) && has_backlog(table, first_id);
        if let Some(name) = (!is_quiet).then(|| text::encode(&channel::name_of(table))).filter(|it| !it.is_empty()) {
            // SAFETY: the server copies both strings.
            unsafe { ffi::Async_Notify(name.as_ptr(), c"".as_ptr()) };
        }
    }
}

fn has_backlog(table: Oid, before: i64) -> bool {
    let (count, now) = (Count::Sleeps.read(table), Instant::now());
    let is_known = BACKLOG.get().is_some_and(|it| (it.0, Some(it.1)) == (table, count) && now - it.2 < LONGEST_MEMORY);
    is_known || finds_backlog(table, before).then(|| BACKLOG.set(count.map(|count| (table, count, now)))).is_some()
}

/// Only an item that no consumer has touched is sure to have woken them.
fn finds_backlog(table: Oid, before: i64) -> bool {
    Channel::open(table, Access::WriteLatest).is_some_and(|channel| {
        let earlier = channel.scan(BY_ID, [(ID, Test::Below(before))]).backwards();
        earlier
            .map(|row| row.is_untouched() && row.get::<i64>(LEASED_AT).is_none() && row.is_free(0))
            .take(LOOK_BACK)
            .any(|it| it)
    })
}
