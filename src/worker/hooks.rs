//! Catalog changes that the worker must hear of, in whichever process they happen.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_sys::ObjectAccessType::{self, OAT_DROP, OAT_POST_ALTER, OAT_POST_CREATE};
use pgrx::pg_sys::{self, Oid, XactEvent};

use super::board::{Note, Stop, board};
use super::owned;
use crate::pg::{self, catalog, process};

/// pg_db_role_setting, which pgrx does not bind.
const DATABASE_SETTINGS: Oid = Oid::from_u32(2964);

static PREVIOUS: OnceLock<pg_sys::object_access_hook_type> = OnceLock::new();

thread_local! {
    static AT_COMMIT: RefCell<Vec<(Oid, Note, pg_sys::SubTransactionId)>> = const { RefCell::new(Vec::new()) };
    static IS_BUILDING: Cell<bool> = const { Cell::new(false) };
}

pub fn install() {
    // SAFETY: the postmaster is loading libraries, so nothing else uses the hooks.
    PREVIOUS.get_or_init(|| unsafe {
        pg_sys::RegisterXactCallback(Some(transaction_ends), std::ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(subtransaction_ends), std::ptr::null_mut());
        (&raw mut pg_sys::object_access_hook).replace(Some(object_changes))
    });
}

/// A tuner that came sooner would not see what the transaction did.
pub fn post_at_commit(database: Oid, note: Note) {
    // SAFETY: reads a variable.
    let subtransaction = unsafe { pg_sys::GetCurrentSubTransactionId() };
    AT_COMMIT.with_borrow_mut(|notes| {
        if !notes.iter().any(|it| (it.0, it.1) == (database, note)) {
            notes.push((database, note, subtransaction));
        }
    });
}

/// The next index that this process creates is the worker's from its first commit on, so no crash leaves it unmarked.
pub fn mark_next_index() {
    IS_BUILDING.set(true);
}

unsafe extern "C-unwind" fn transaction_ends(event: XactEvent::Type, _argument: *mut c_void) {
    if let XactEvent::XACT_EVENT_COMMIT | XactEvent::XACT_EVENT_ABORT | XactEvent::XACT_EVENT_PREPARE = event
        && !pg::memory::is_exhausted()
    {
        let notes = AT_COMMIT.take().into_iter().filter(|_| event != XactEvent::XACT_EVENT_ABORT);
        notes.for_each(|(database, note, _)| board().into_iter().for_each(|board| board.post(database, note)));
    }
}

unsafe extern "C-unwind" fn subtransaction_ends(
    event: pg_sys::SubXactEvent::Type,
    own: pg_sys::SubTransactionId,
    _parent: pg_sys::SubTransactionId,
    _argument: *mut c_void,
) {
    if event == pg_sys::SubXactEvent::SUBXACT_EVENT_ABORT_SUB && !pg::memory::is_exhausted() {
        AT_COMMIT.with_borrow_mut(|notes| notes.retain(|it| it.2 < own));
    }
}

unsafe extern "C-unwind" fn object_changes(
    access: ObjectAccessType::Type,
    catalog: Oid,
    object: Oid,
    part: c_int,
    details: *mut c_void,
) {
    // SAFETY: the server's own arguments.
    unsafe {
        PREVIOUS.get().copied().flatten().inspect(|previous| previous(access, catalog, object, part, details));
        // Any role can change its own settings in any database, and they do not reach the tuner.
        let is_for_a_role = || (*details.cast::<pg_sys::ObjectAccessPostAlter>()).auxiliary_id != Oid::INVALID;
        if matches!(access, OAT_POST_CREATE | OAT_DROP)
            || (access, catalog) == (OAT_POST_ALTER, DATABASE_SETTINGS) && !is_for_a_role()
        {
            pgrx::pgrx_extern_c_guard(|| react(access, catalog, object));
        }
    }
}

fn react(access: ObjectAccessType::Type, kind: Oid, object: Oid) {
    match (access, kind) {
        (OAT_POST_CREATE, pg_sys::RelationRelationId) if IS_BUILDING.get() => {
            IS_BUILDING.set(!owned::mark_if_named_as_own(object));
        }
        (OAT_POST_CREATE, pg_sys::ExtensionRelationId) => super::visit_at_commit(),
        (OAT_DROP, pg_sys::ExtensionRelationId) if Some(object) == catalog::extension(c"stis") => {
            post_at_commit(pg::current_database(), Note::Restart);
        }
        (OAT_POST_ALTER, DATABASE_SETTINGS) if object != Oid::INVALID => post_at_commit(object, Note::Restart),
        (OAT_DROP, pg_sys::DatabaseRelationId) => send_tuner_away(object),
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
