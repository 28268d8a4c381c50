//! Puts the store in shared memory, and carries it over a clean restart. After a crash it starts empty.

use std::cell::Cell;
use std::fs;
use std::io::{ErrorKind, Write};
use std::sync::atomic::AtomicU64;

use traffic::Store;

use crate::pg::report::Message;
use crate::pg::shared::{self, Segment};
use crate::{pg, settings};

/// The path is relative to the data directory, which only the server's user can read.
const FILE: &str = "pg_stat/stis.stat";
const UNFINISHED_FILE: &str = "pg_stat/stis.stat.tmp";
const UNREADABLE_FILE: &str = "pg_stat/stis.stat.unreadable";

thread_local! {
    /// The postmaster sets the store, anew after each crash, and its children inherit it.
    static STORE: Cell<Option<Store<'static>>> = const { Cell::new(None) };
}

pub fn reserve_shared_memory() {
    shared::reserve(Segment { name: c"stis traffic", words: Store::words_for(settings::max_statements()), on_start });
}

/// Returns `None` if stis was not preloaded.
pub fn store() -> Option<Store<'static>> {
    STORE.get()
}

fn on_start(memory: &'static [AtomicU64]) {
    shared::on_clean_stop(stop);
    let store = Store::over(memory);
    STORE.set(Some(store));
    if let Err(cause) = load(store) {
        let kept = fs::rename(FILE, UNREADABLE_FILE).map(|()| format!("It is kept as \"{UNREADABLE_FILE}\"."));
        Message::plain(format!("stis starts without the traffic in \"{FILE}\": {cause}"))
            .detail(kept.unwrap_or_default())
            .log();
    }
}

fn stop() {
    // A killed backend may have died holding the lock, and the postmaster exits with 0 after an immediate shutdown.
    if let Some(store) = STORE.take().filter(|store| !store.is_locked())
        && let Err(cause) = save(store)
    {
        Message::plain(format!("stis could not save its traffic to \"{FILE}\": {cause}")).log();
    }
}

fn load(store: Store) -> Result<(), Box<dyn std::error::Error>> {
    match fs::read(FILE) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        bytes => store.restore(traffic::FORMAT.decode(&bytes?)?, settings::half_life()),
    }
    // The file is removed, or a base backup would carry it to another server.
    Ok(fs::remove_file(FILE)?)
}

fn save(store: Store) -> std::io::Result<()> {
    let entries = store.entries(pg::clock(), settings::half_life(), |_| true);
    let mut file = fs::File::create(UNFINISHED_FILE)?;
    file.write_all(&traffic::FORMAT.encode(&entries))?;
    file.sync_all()?;
    fs::rename(UNFINISHED_FILE, FILE)
}
