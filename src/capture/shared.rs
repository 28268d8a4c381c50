//! Puts the store in shared memory, and carries it over a clean restart. After a crash it starts empty.

use std::cell::Cell;
use std::ffi::c_int;
use std::fs;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, ffi::pg_guard_ffi_boundary};
use traffic::Store;

use crate::pg::report::Message;
use crate::settings;

/// In the data directory, which only the server's user can read.
const FILE: &str = "pg_stat/stis.stat";
const UNFINISHED_FILE: &str = "pg_stat/stis.stat.tmp";
const UNREADABLE_FILE: &str = "pg_stat/stis.stat.unreadable";

static PREVIOUS: OnceLock<(pg_sys::shmem_request_hook_type, pg_sys::shmem_startup_hook_type)> = OnceLock::new();

thread_local! {
    /// Set in the postmaster, anew after each crash, and inherited by its children.
    static STORE: Cell<Option<Store<'static>>> = const { Cell::new(None) };
}

pub fn install() {
    // SAFETY: the postmaster is loading libraries, so nothing else uses the hooks.
    PREVIOUS.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::shmem_request_hook).replace(Some(request)),
            (&raw mut pg_sys::shmem_startup_hook).replace(Some(start)),
        )
    });
}

/// `None` without preloading.
pub fn store() -> Option<Store<'static>> {
    STORE.get()
}

fn words() -> usize {
    Store::words_for(settings::max_statements())
}

#[pg_guard]
unsafe extern "C-unwind" fn request() {
    // SAFETY: this is the hook for the request.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.0).inspect(|previous| pg_guard_ffi_boundary(|| previous()));
        pg_sys::RequestAddinShmemSpace(words() * size_of::<AtomicU64>());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn start() {
    let mut found = false;
    // SAFETY: no other process runs yet. The memory is aligned, and stays until this hook runs again.
    let memory = unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.1).inspect(|previous| pg_guard_ffi_boundary(|| previous()));
        let memory = pg_sys::ShmemInitStruct(c"stis traffic".as_ptr(), words() * size_of::<AtomicU64>(), &mut found);
        memory.cast::<AtomicU64>().write_bytes(0, words());
        pg_sys::on_shmem_exit(Some(stop), pg_sys::Datum::null());
        std::slice::from_raw_parts(memory.cast::<AtomicU64>(), words())
    };
    let store = Store::over(memory);
    STORE.set(Some(store));
    if let Err(cause) = load(store) {
        let kept = fs::rename(FILE, UNREADABLE_FILE).map(|()| format!("It is kept as \"{UNREADABLE_FILE}\"."));
        Message::plain(format!("stis starts without the traffic in \"{FILE}\": {cause}"))
            .detail(kept.unwrap_or_default())
            .log();
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn stop(exit_code: c_int, _argument: pg_sys::Datum) {
    // A killed backend may have died holding the lock, and the postmaster exits with 0 after an immediate shutdown.
    if let Some(store) = STORE.take().filter(|store| exit_code == 0 && !store.is_locked())
        && let Err(cause) = save(store)
    {
        Message::plain(format!("stis could not save its traffic to \"{FILE}\": {cause}")).log();
    }
}

fn load(store: Store) -> Result<(), Box<dyn std::error::Error>> {
    match fs::read(FILE) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        bytes => store.restore(traffic::file::decode(&bytes?)?, settings::half_life()),
    }
    // Otherwise a base backup would carry it to another server.
    Ok(fs::remove_file(FILE)?)
}

fn save(store: Store) -> std::io::Result<()> {
    // SAFETY: reads the clock.
    let entries = store.entries(unsafe { pg_sys::GetCurrentTimestamp() }, settings::half_life(), |_| true);
    let mut file = fs::File::create(UNFINISHED_FILE)?;
    file.write_all(&traffic::file::encode(&entries))?;
    file.sync_all()?;
    fs::rename(UNFINISHED_FILE, FILE)
}
