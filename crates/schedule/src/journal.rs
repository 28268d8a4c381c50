//! Keeps the latest deliveries of all channels, in a ring over atomic words that are all zero at first.
//!
//! There is no lock. A writer clears a record's key, fills the record, and sets the key; a reader checks the key before
//! and after.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};
use traffic::Microseconds;

use crate::Level;

const RECORDS: usize = 1 << 17;
const RECORD_WORDS: usize = 4;
pub const WORDS: usize = 1 + RECORDS * RECORD_WORDS;
const SIZE_BITS: u32 = 30;

/// A channel is known by the OIDs of its database and its table.
pub type ChannelId = (u32, u32);

/// Records an item that has been acknowledged whole.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub sent_at: Microseconds,
    pub level: Level,
    pub bytes: u32,
    /// The consumer took at most this many bytes at a time.
    pub piece_bytes: u32,
    /// The item spent this long on the link.
    pub seconds: f32,
    /// The item spent the rest of its time in the channel waiting, which is also given in seconds.
    pub waited: f32,
}

impl Delivery {
    pub fn ended_at(&self) -> Microseconds {
        self.sent_at.saturating_add((f64::from(self.seconds + self.waited) * 1e6) as Microseconds)
    }
}

#[derive(Clone, Copy)]
pub struct Journal<'a> {
    written: &'a AtomicU64,
    records: &'a [[AtomicU64; RECORD_WORDS]],
}

impl<'a> Journal<'a> {
    /// `words` must have the length `WORDS`.
    pub fn over(words: &'a [AtomicU64]) -> Self {
        Self { written: &words[0], records: words[1..].as_chunks().0 }
    }

    pub fn write(self, (database, table): ChannelId, delivery: Delivery) {
        let [key, sent_at, sizes, times] = &self.records[self.written.fetch_add(1, Relaxed) as usize % RECORDS];
        let size = |bytes: u32| u64::from(bytes.min((1 << SIZE_BITS) - 1));
        let level = u64::from(delivery.level.number());
        key.store(0, Relaxed);
        sent_at.store(delivery.sent_at as u64, Release);
        sizes.store((level << SIZE_BITS | size(delivery.bytes)) << SIZE_BITS | size(delivery.piece_bytes), Release);
        times.store(join(delivery.seconds.to_bits(), delivery.waited.to_bits()), Release);
        key.store(join(database, table), Release);
    }

    /// Returns the deliveries, the newest first.
    pub fn read(self) -> impl Iterator<Item = (ChannelId, Delivery)> {
        let written = self.written.load(Relaxed) as usize;
        (written.saturating_sub(RECORDS)..written).rev().filter_map(move |number| {
            let record = &self.records[number % RECORDS];
            let [key, sent_at, sizes, times] = record.each_ref().map(|word| word.load(Acquire));
            let size = |place: u32| (sizes >> (place * SIZE_BITS)) as u32 & ((1 << SIZE_BITS) - 1);
            let (seconds, waited) = split(times);
            let delivery = Delivery {
                sent_at: sent_at as Microseconds,
                level: Level::from(size(2) as u8),
                bytes: size(1),
                piece_bytes: size(0),
                seconds: f32::from_bits(seconds),
                waited: f32::from_bits(waited),
            };
            (key != 0 && key == record[0].load(Relaxed)).then_some((split(key), delivery))
        })
    }
}

fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn split(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}
