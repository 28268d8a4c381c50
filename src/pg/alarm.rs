//! Puts a time limit on work inside a statement, beside the statement's own.

use std::cell::OnceCell;
use std::ffi::c_int;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::sys::signal::Signal;
use pgrx::{PgTryBuilder, pg_sys};

use super::report::Message;
use super::{ffi, process, version};

static HAS_FIRED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static TIMER: OnceCell<c_int> = const { OnceCell::new() };
}

/// Returns `None` if `work` was cut short, by a cancel that goes no further. `work` must roll back what an error
/// breaks.
pub fn within<T>(limit: Duration, work: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: the handler does only what a signal handler may.
    let timer = TIMER.with(|it| *it.get_or_init(|| unsafe { ffi::RegisterTimeout(version::USER_TIMEOUT, on_timeout) }));
    HAS_FIRED.store(false, SeqCst);
    // SAFETY: the timer is registered.
    let has_own_limit = unsafe {
        ffi::enable_timeout_after(timer, limit.as_millis().min(i32::MAX as u128) as c_int);
        ffi::get_timeout_active(version::STATEMENT_TIMEOUT)
    };
    let outcome = PgTryBuilder::new(AssertUnwindSafe(|| Ok(work()))).catch_others(|it| Err(Box::new(it))).execute();
    // SAFETY: the timer is registered. A cancel of ours that the work did not take must not stop the caller.
    let is_ours = unsafe {
        ffi::disable_timeout(timer, false);
        let is_ours = HAS_FIRED.load(SeqCst) && has_own_limit == ffi::get_timeout_active(version::STATEMENT_TIMEOUT);
        if is_ours {
            (&raw mut pg_sys::QueryCancelPending).write_volatile(0);
        }
        is_ours
    };
    match outcome {
        Ok(result) => (!is_ours).then_some(result),
        Err(caught) if is_ours && Message::from(&*caught).is_cancel() => None,
        Err(caught) => caught.rethrow(),
    }
}

/// Runs in a signal handler. Only a real signal reaches PostGIS's libraries.
extern "C" fn on_timeout() {
    HAS_FIRED.store(true, SeqCst);
    process::signal(process::own_pid(), Signal::SIGINT);
}
