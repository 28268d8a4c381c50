//! Backends, the launcher and the tuners communicate through this shared memory. Each field has its own writer, or is
//! claimed by compare-and-swap; there is no lock.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use nix::sys::signal::Signal;
use pgrx::pg_sys::Oid;

use crate::pg::process;
use crate::pg::shared::{self, Segment};

/// There are two slots, so that a long build in one database does not keep the others from being tuned.
pub const SLOTS: usize = 2;

#[repr(C)]
pub struct SharedState {
    /// Holds the launcher's pid, or zero while there is none.
    pub launcher: AtomicI32,
    /// Holds the pid of the one tuner that may build.
    pub builder: AtomicI32,
    /// Holds the pid of the one trainer.
    pub trainer: AtomicI32,
    pub slots: [WorkerSlot; SLOTS],
    /// Each word holds a database and a `LauncherRequest`. A word of zero is free.
    requests: [AtomicU64; 256],
    has_lost_requests: AtomicBool,
}

#[repr(C)]
pub struct WorkerSlot {
    // The launcher writes these.
    pub database: AtomicU32,
    /// Holds the role that called `stis_apply()`, or zero. The tuner clears the field once it has saved the request.
    pub requester: AtomicU32,
    /// Holds a `Stop`, or the pid of the process that the tuner was in the way of.
    pub stopped_for: AtomicI32,

    // The tuner writes these.
    pub pid: AtomicI32,
    pub activity: AtomicU32,
    /// The window closes on a build at this time. Zero means that there is no deadline.
    pub deadline: AtomicI64,
    /// Holds the database's own `stis.naptime`, in milliseconds.
    pub naptime: AtomicU64,
    /// A tuner is to come back after this many milliseconds, even without traffic. Zero means soon, and `NOT_WANTED`
    /// never.
    pub next_visit: AtomicU64,
}

pub const NOT_WANTED: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub enum Stop {
    Window = -1,
    Settings = -2,
    Database = -3,
    UrgentWork = -4,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LauncherRequest {
    /// Something in the database needs a tuner's attention.
    Visit,
    /// What a running tuner is doing may no longer be wanted.
    Restart,
    /// Someone has asked for an index to be dropped.
    Revert,
    Apply(Oid),
}

thread_local! {
    static SHARED: Cell<Option<&'static SharedState>> = const { Cell::new(None) };
}

pub fn reserve_shared_memory() {
    // SAFETY: the segment is large enough and aligned, and all zeros are a valid `SharedState`.
    let on_start = |words: &'static [AtomicU64]| SHARED.set(unsafe { words.as_ptr().cast::<SharedState>().as_ref() });
    shared::reserve(Segment { name: c"stis worker", words: size_of::<SharedState>().div_ceil(8), on_start });
}

/// Returns `None` if the library was not preloaded.
pub fn shared() -> Option<&'static SharedState> {
    SHARED.get()
}

impl SharedState {
    pub fn post(&self, database: Oid, request: LauncherRequest) {
        // No role has any of these OIDs.
        let code = match request {
            LauncherRequest::Visit => 1,
            LauncherRequest::Restart => 2,
            LauncherRequest::Revert => 3,
            LauncherRequest::Apply(role) => role.to_u32(),
        };
        let word = u64::from(database.to_u32()) << 32 | u64::from(code);
        if !self.requests.iter().any(|slot| slot.compare_exchange(0, word, SeqCst, SeqCst).is_ok()) {
            self.has_lost_requests.store(true, SeqCst);
        }
        process::signal(self.launcher.load(SeqCst), Signal::SIGUSR1);
    }

    /// The invalid OID stands for every database.
    pub fn take_requests(&self) -> Vec<(Oid, LauncherRequest)> {
        let read = |word: u64| {
            let request = match word as u32 {
                1 => LauncherRequest::Visit,
                2 => LauncherRequest::Restart,
                3 => LauncherRequest::Revert,
                role => LauncherRequest::Apply(role.into()),
            };
            (Oid::from((word >> 32) as u32), request)
        };
        let lost = self.has_lost_requests.swap(false, SeqCst).then_some((Oid::INVALID, LauncherRequest::Visit));
        self.requests.iter().map(|slot| slot.swap(0, SeqCst)).filter(|&word| word != 0).map(read).chain(lost).collect()
    }

    /// Returns the slot of the tuner that is in this database now.
    pub fn slot_in(&self, database: Oid) -> Option<&WorkerSlot> {
        self.slots.iter().find(|slot| slot.pid.load(SeqCst) != 0 && slot.database.load(SeqCst) == database.to_u32())
    }
}

impl WorkerSlot {
    /// Makes the tuner drop what it is doing, write that down, and leave.
    pub fn stop(&self, cause: i32) {
        self.stopped_for.store(cause, SeqCst);
        process::signal(self.pid.load(SeqCst), Signal::SIGINT);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped_for.load(SeqCst) != 0
    }

    pub fn reason_for_stop(&self) -> Option<String> {
        Some(match self.stopped_for.load(SeqCst) {
            0 => return None,
            cause if cause == Stop::Window as i32 => "stis.window closed".into(),
            cause if cause == Stop::Settings as i32 => "the settings or the extension changed".into(),
            cause if cause == Stop::Database as i32 => "someone needed the database without connections".into(),
            cause if cause == Stop::UrgentWork as i32 => "more urgent work came up".into(),
            pid => format!("it gave way to process {pid}"),
        })
    }
}
