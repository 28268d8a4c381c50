//! Puts the journal of deliveries in shared memory. Without preloading there is none.

use std::cell::Cell;

use itertools::Itertools;
use pgrx::pg_sys::Oid;
use schedule::journal::{self, Delivery, Journal};
use std::collections::HashMap;

use crate::pg;
use crate::pg::shared::{self, Segment};

thread_local! {
    static JOURNAL: Cell<Option<Journal<'static>>> = const { Cell::new(None) };
}

pub fn reserve_shared_memory() {
    let on_start = |words| JOURNAL.set(Some(Journal::over(words)));
    shared::reserve(Segment { name: c"stis deliveries", words: journal::WORDS, on_start });
}

pub fn write(table: Oid, delivery: Delivery) {
    if let Some(journal) = JOURNAL.get() {
        journal.write((pg::current_database().to_u32(), table.to_u32()), delivery);
    }
}

/// Returns the deliveries of this database's channels, the newest first.
pub fn by_channel() -> HashMap<Oid, Vec<Delivery>> {
    let database = pg::current_database().to_u32();
    let all = JOURNAL.get().into_iter().flat_map(Journal::read);
    all.filter(|(id, _)| id.0 == database).map(|(id, delivery)| (id.1.into(), delivery)).into_group_map()
}

/// Returns pairs of a database and a number. The sum of a database's numbers changes with each delivery.
pub fn activity() -> impl Iterator<Item = (u32, u64)> {
    JOURNAL.get().into_iter().flat_map(Journal::read).map(|(id, delivery)| (id.0, u64::from(delivery.sent_at as u32)))
}
