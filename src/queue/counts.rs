//! Counts events on channels in shared memory. While a count is unchanged, a session can rely on what it saw before.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use pgrx::pg_sys::Oid;

use crate::pg::shared::{self, Segment};

/// Channels share this many counters of each kind, by their OIDs.
const OF_EACH_KIND: usize = 512;

thread_local! {
    static COUNTS: Cell<&'static [AtomicU64]> = const { Cell::new(&[]) };
}

#[derive(Clone, Copy)]
pub enum Count {
    Sleeps,
    Alarms,
}

pub fn reserve_shared_memory() {
    shared::reserve(Segment { name: c"stis counts", words: 2 * OF_EACH_KIND, on_start: |words| COUNTS.set(words) });
}

impl Count {
    /// Returns `None` if stis was not preloaded.
    pub fn read(self, table: Oid) -> Option<u64> {
        self.of(table).map(|count| count.load(SeqCst))
    }

    pub fn raise(self, table: Oid) {
        if let Some(count) = self.of(table) {
            count.fetch_add(1, SeqCst);
        }
    }

    fn of(self, table: Oid) -> Option<&'static AtomicU64> {
        COUNTS.get().get(self as usize * OF_EACH_KIND + table.to_u32() as usize % OF_EACH_KIND)
    }
}
