//! Reserves segments of shared memory, which are all zero when the server starts and again after a crash.

use std::cell::RefCell;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, ffi::pg_guard_ffi_boundary};

pub struct Segment {
    pub name: &'static CStr,
    pub words: usize,
    /// This callback runs in the postmaster, whose children inherit what it sets. The memory stays until it runs again.
    pub on_start: fn(&'static [AtomicU64]),
}

static PREVIOUS: OnceLock<(pg_sys::shmem_request_hook_type, pg_sys::shmem_startup_hook_type)> = OnceLock::new();

thread_local! {
    static SEGMENTS: RefCell<Vec<Segment>> = const { RefCell::new(Vec::new()) };
}

/// May be called only while the library is being preloaded.
pub fn reserve(segment: Segment) {
    SEGMENTS.with_borrow_mut(|segments| segments.push(segment));
    // SAFETY: the postmaster is loading libraries, so nothing else uses the hooks.
    PREVIOUS.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::shmem_request_hook).replace(Some(request)),
            (&raw mut pg_sys::shmem_startup_hook).replace(Some(start)),
        )
    });
}

#[pg_guard]
unsafe extern "C-unwind" fn request() {
    let words: usize = SEGMENTS.with_borrow(|segments| segments.iter().map(|it| it.words).sum());
    // SAFETY: the server calls this as `shmem_request_hook`, the one place where space may be requested.
    unsafe {
        if let Some(previous) = PREVIOUS.get().and_then(|hooks| hooks.0) {
            pg_guard_ffi_boundary(|| previous());
        }
        pg_sys::RequestAddinShmemSpace(words * size_of::<AtomicU64>());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn start() {
    if let Some(previous) = PREVIOUS.get().and_then(|hooks| hooks.1) {
        // SAFETY: the server calls this as `shmem_startup_hook`, which is when the previous hook expects to run.
        unsafe { pg_guard_ffi_boundary(|| previous()) };
    }
    SEGMENTS.with_borrow(|segments| {
        for Segment { name, words, on_start } in segments {
            let mut found = false;
            // SAFETY: no other process runs yet, and the memory is aligned.
            on_start(unsafe {
                let memory = pg_sys::ShmemInitStruct(name.as_ptr(), words * size_of::<AtomicU64>(), &mut found);
                memory.cast::<AtomicU64>().write_bytes(0, *words);
                std::slice::from_raw_parts(memory.cast(), *words)
            });
        }
    });
}

/// Has the postmaster call `callback` when it gives up this shared memory, unless that is after a crash.
pub fn on_clean_stop(callback: fn()) {
    #[pg_guard]
    unsafe extern "C-unwind" fn call(exit_code: std::ffi::c_int, callback: pg_sys::Datum) {
        if exit_code == 0 {
            // SAFETY: the argument is the function that was stored below.
            unsafe { std::mem::transmute::<usize, fn()>(callback.value())() }
        }
    }
    // SAFETY: the call only stores the two functions.
    unsafe { pg_sys::on_shmem_exit(Some(call), (callback as usize).into()) }
}
