//! Keeps a conflict with recovery from ending the connection because of stis's own subtransactions.
//!
//! A standby cancels the statement that is in its way, but ends a connection that is inside a subtransaction. So the
//! signal is held back and the sandbox cancelled. The server gets the signal once the last sandbox has been left.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use pgrx::pg_sys;

use super::{process, version};

static SANDBOXES: AtomicU32 = AtomicU32::new(0);
static IS_HELD_BACK: AtomicBool = AtomicBool::new(false);

// These functions run in a signal handler, and so must not be wrapped in a guard.
unsafe extern "C-unwind" {
    fn procsignal_sigusr1_handler(signal: c_int);
    fn SetLatch(latch: *mut pg_sys::Latch);
}

/// The signal is held back while this guard lives.
pub struct ConflictGuard(());

impl ConflictGuard {
    /// Returns `None` on a primary.
    pub fn acquire() -> Option<Self> {
        static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
        if !super::is_standby() {
            return None;
        }
        if !IS_INSTALLED.swap(true, SeqCst) {
            // SAFETY: the handler does only what a signal handler may.
            unsafe { version::handle_signal(Signal::SIGUSR1 as _, on_signal) };
        }
        SANDBOXES.fetch_add(1, SeqCst);
        let guard = Self(());
        // A conflict that came just before would be acted on inside.
        super::check_for_interrupts();
        Some(guard)
    }
}

impl Drop for ConflictGuard {
    fn drop(&mut self) {
        if SANDBOXES.fetch_sub(1, SeqCst) == 1 && IS_HELD_BACK.swap(false, SeqCst) {
            // SAFETY: the write only withdraws the cancel of `on_signal`, if the sandbox has not taken it.
            unsafe { (&raw mut pg_sys::QueryCancelPending).write_volatile(0) };
            process::signal(process::own_pid(), Signal::SIGUSR1);
        }
    }
}

unsafe extern "C-unwind" fn on_signal(signal: c_int) {
    // SAFETY: only flags are read and set. The startup process marks its victim before it sends the signal, and the
    // signal's reasons stay in shared memory until the server's own handler reads them.
    unsafe {
        let is_conflict =
            pg_sys::MyProc.as_ref().is_some_and(|it| (&raw const it.recoveryConflictPending).read_volatile());
        if SANDBOXES.load(SeqCst) == 0 || !is_conflict {
            return procsignal_sigusr1_handler(signal);
        }
        let errno = Errno::last_raw();
        IS_HELD_BACK.store(true, SeqCst);
        (&raw mut pg_sys::QueryCancelPending).write_volatile(1);
        (&raw mut pg_sys::InterruptPending).write_volatile(1);
        SetLatch(pg_sys::MyLatch);
        Errno::set_raw(errno);
    }
}
