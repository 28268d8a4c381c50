//! A time limit on work inside a statement, beside the statement's own.

use std::cell::OnceCell;
use std::ffi::c_int;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::{PgTryBuilder, pg_sys};

use super::report::Message;
use super::{ffi, version};

static HAS_RUNG: AtomicBool = AtomicBool::new(false);

thread_local! {
    static TIMER: OnceCell<c_int> = const { OnceCell::new() };
}

/// `None` if it was cut short, by a cancel that goes no further. `work` must roll back what an error breaks.
pub fn within<T>(limit: Duration, work: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: the handler only sets flags.
    let timer = TIMER.with(|it| *it.get_or_init(|| unsafe { ffi::RegisterTimeout(version::USER_TIMEOUT, ring) }));
    HAS_RUNG.store(false, SeqCst);
    // SAFETY: the timer is registered.
    unsafe { ffi::enable_timeout_after(timer, limit.as_millis().min(i32::MAX as u128) as c_int) };
    let outcome = PgTryBuilder::new(AssertUnwindSafe(|| Ok(work()))).catch_others(|it| Err(Box::new(it))).execute();
    // SAFETY: as above. A cancel of ours that came too late to stop the work must not stop the caller.
    unsafe {
        ffi::disable_timeout(timer, false);
        if HAS_RUNG.load(SeqCst) && outcome.is_ok() {
            (&raw mut pg_sys::QueryCancelPending).write_volatile(0);
        }
    }
    match outcome {
        Ok(result) => Some(result),
        Err(caught) if HAS_RUNG.load(SeqCst) && Message::from(&*caught).is_cancel() => None,
        Err(caught) => caught.rethrow(),
    }
}

/// Runs in a signal handler, which also sets the latch.
extern "C" fn ring() {
    HAS_RUNG.store(true, SeqCst);
    // SAFETY: the flags that the server's own handler for a cancel sets.
    unsafe {
        (&raw mut pg_sys::QueryCancelPending).write_volatile(1);
        (&raw mut pg_sys::InterruptPending).write_volatile(1);
    }
}
