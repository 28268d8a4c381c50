//! Tracks the tables' sizes and how they are being scanned.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A table below this size, one megabyte, is cheap to scan and cheap to index.
pub const SMALL_PAGES: u32 = 128;
/// The recent counts decay by this factor at each cycle.
const DECAY: f64 = 0.9;
/// A table that is scanned sequentially calls for a review once it has grown by this factor, because an index that did
/// not pay at the old size may pay now.
const GROWTH: u32 = 2;
/// A review is due once the share of a table's scans that use an index has fallen by more than this, because its
/// indexes may no longer fit the statements or their plans.
const HIT_RATE_FALL: f64 = 0.25;
/// Fewer recent sequential scans than this are no pattern.
const LEAST_SCANS: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub pages: u32,
    pub sequential_scans: u64,
    pub index_scans: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct TableActivity {
    counted: Counters,
    recent_sequential: f64,
    recent_indexed: f64,
    /// This is `None` until a scan is seen.
    idle_seconds: Option<f64>,
    reviewed_pages: u32,
    reviewed_miss_rate: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables(BTreeMap<u32, TableActivity>);

impl TableActivity {
    fn miss_rate(&self) -> f64 {
        self.recent_sequential / (self.recent_sequential + self.recent_indexed).max(LEAST_SCANS)
    }
}

impl Tables {
    pub fn observe(&mut self, counters: impl IntoIterator<Item = (u32, Counters)>, seconds: f64) {
        let update = |(oid, now): (u32, Counters)| {
            let mut table = self.0.remove(&oid).unwrap_or(TableActivity { counted: now, ..TableActivity::default() });
            let before = std::mem::replace(&mut table.counted, now);
            let sequential = now.sequential_scans.saturating_sub(before.sequential_scans) as f64;
            let indexed = now.index_scans.saturating_sub(before.index_scans) as f64;
            table.recent_sequential = table.recent_sequential * DECAY + sequential;
            table.recent_indexed = table.recent_indexed * DECAY + indexed;
            table.idle_seconds =
                if sequential + indexed > 0.0 { Some(0.0) } else { table.idle_seconds.map(|idle| idle + seconds) };
            (oid, table)
        };
        self.0 = counters.into_iter().map(update).collect();
    }

    pub fn was_scanned_within(&self, table: u32, seconds: f64) -> bool {
        self.0.get(&table).and_then(|it| it.idle_seconds).is_some_and(|idle| idle <= seconds)
    }

    pub(crate) fn any_has_grown(&self) -> bool {
        self.scanned().any(|it| it.counted.pages >= it.reviewed_pages.saturating_mul(GROWTH))
    }

    pub(crate) fn any_hit_rate_fell(&self) -> bool {
        self.scanned().any(|it| it.miss_rate() > it.reviewed_miss_rate + HIT_RATE_FALL)
    }

    pub(crate) fn record_review(&mut self) {
        for table in self.0.values_mut() {
            (table.reviewed_pages, table.reviewed_miss_rate) = (table.counted.pages, table.miss_rate());
        }
    }

    fn scanned(&self) -> impl Iterator<Item = &TableActivity> {
        self.0.values().filter(|it| it.counted.pages >= SMALL_PAGES && it.recent_sequential >= LEAST_SCANS)
    }
}
