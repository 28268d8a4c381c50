//! Reads a row of a channel's table. A row is an item or, with a negative id, the accesses to one of the user's classes
//! or the channel's model.
//!
//! This is a stored format: a change needs a step in the extension's upgrade script.

use pgrx::pg_sys::{BYTEAOID, FLOAT8OID, INT4OID, INT8OID, TEXTOID, TIMESTAMPTZOID};
use schedule::{Interest, Item, Level, PriorityClass, SizeBucket};
use traffic::Microseconds;

use crate::pg::table::{HeapRow, Schema};
use crate::pg::types::Blob;

pub const ID: usize = 0;
pub const BUCKET: usize = 1;
pub const SENT_AT: usize = 2;
pub const LEASED_AT: usize = 3;
pub const LEASED_UNTIL: usize = 4;
pub const SECONDS: usize = 5;
pub const ACCESSES: usize = 6;
pub const DELIVERED: usize = 7;
pub const PIECE_BYTES: usize = 8;
pub const TRIES: usize = 9;
pub const LEVEL: usize = 10;
pub const CLASS: usize = 11;
pub const PAYLOAD: usize = 12;

pub const BY_ID: usize = 0;
pub const BY_BUCKET: usize = 1;

/// The schema must match what `stis_internal.stis_channel_template` declares. `BUCKET` is the column `shelf` there.
pub static SCHEMA: Schema = Schema {
    types: &[
        INT8OID,
        INT8OID,
        TIMESTAMPTZOID,
        TIMESTAMPTZOID,
        TIMESTAMPTZOID,
        FLOAT8OID,
        FLOAT8OID,
        INT4OID,
        INT4OID,
        INT4OID,
        INT4OID,
        TEXTOID,
        BYTEAOID,
    ],
    indexes: &[&[ID], &[BUCKET, ID]],
    altered: super::channel::altered,
};

/// `SET_ASIDE` and `MODEL` lie before the buckets of every priority class.
pub const SET_ASIDE: SizeBucket = SizeBucket(0);
pub const MODEL: SizeBucket = SizeBucket(1);

pub fn bucket_of_accesses(priority_class: PriorityClass) -> SizeBucket {
    SizeBucket(-priority_class.first_bucket().0)
}

/// Whoever may send can also insert any values by hand, so no value is trusted.
pub trait Stored {
    fn row(&self) -> &HeapRow;

    fn item(&self) -> Item {
        let [id, bucket, sent_at] = [ID, BUCKET, SENT_AT].map(|column| self.row().get(column).unwrap_or(0));
        Item { id, bucket: SizeBucket(bucket), sent_at }
    }

    fn payload(&self) -> Blob {
        self.row().get(PAYLOAD).unwrap_or_else(|| Blob::new(&[]))
    }

    /// Returns the bytes that have been acknowledged, and the payload's whole size.
    fn extent(&self) -> (u32, u32) {
        let size = self.payload().size();
        (self.count(DELIVERED).min(size), size)
    }

    /// Returns `None` unless the item has been taken in pieces.
    fn piece_bytes(&self) -> Option<u32> {
        Some(self.count(PIECE_BYTES)).filter(|&bytes| bytes > 0)
    }

    /// Counts the tries since the last acknowledged piece.
    fn tries(&self) -> u32 {
        self.count(TRIES)
    }

    /// Returns the level that the item had when it was last taken. Before that, only levels 1 and 2 are known.
    fn level(&self) -> Level {
        self.row().get::<i32>(LEVEL).map_or(Level::LOWEST, |number| Level::from(number as u8))
    }

    /// Returns the priority class in which the item waits when it is not leased. At levels 3 to 5, the user's class
    /// decides.
    fn priority_class(&self) -> PriorityClass {
        match self.level() {
            Level::ALARM => PriorityClass::ALARMS,
            Level::REQUESTED => PriorityClass::REQUESTED,
            _ => PriorityClass::of_class(&self.row().get::<String>(CLASS).unwrap_or_default()),
        }
    }

    fn is_leased(&self, now: Microseconds) -> bool {
        self.row().get::<i64>(LEASED_UNTIL).is_some_and(|until| until > now)
    }

    fn is_free(&self, now: Microseconds) -> bool {
        self.item().id > 0 && self.item().bucket >= PriorityClass::ALARMS.first_bucket() && !self.is_leased(now)
    }

    fn interest(&self) -> (PriorityClass, Interest) {
        let accesses = self.row().get::<f64>(ACCESSES).filter(|it| it.is_finite()).unwrap_or(0.0);
        (
            SizeBucket(self.item().bucket.0.saturating_neg()).priority_class(),
            Interest { accesses, last_at: self.item().sent_at },
        )
    }

    fn count(&self, column: usize) -> u32 {
        self.row().get::<i32>(column).map_or(0, |number| number.max(0) as u32)
    }
}

impl Stored for HeapRow {
    fn row(&self) -> &HeapRow {
        self
    }
}
