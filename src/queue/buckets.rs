//! Presents a channel's table to the dispatcher, for the length of one call.

use std::collections::VecDeque;

use schedule::{Buckets, Item, SizeBucket};
use traffic::Microseconds;

use super::channel::Channel;
use super::row::*;
use crate::pg::table::{HeapRow, OrderedScan, ScanKey};

/// Starting a scan reads a whole page of the index, so the latest scans stay open. Each pins two buffers.
const MOST_CURSORS: usize = 16;

pub struct Reader<'a, F> {
    channel: &'a Channel,
    now: Microseconds,
    /// The cursor that was used last comes first.
    cursors: VecDeque<Cursor<'a>>,
    lease: F,
}

/// A cursor is a scan that stands on a free item.
struct Cursor<'a> {
    scan: OrderedScan<'a>,
    item: Item,
    /// The scan reaches up to this bucket. `None` means that it goes by id.
    last: Option<SizeBucket>,
}

impl<'a, F: FnMut(&HeapRow) -> bool> Reader<'a, F> {
    /// `lease` returns true if it got the row.
    pub fn new(channel: &'a Channel, now: Microseconds, lease: F) -> Self {
        Self { channel, now, cursors: VecDeque::new(), lease }
    }

    /// Advances to the next free item and keeps the scan, unless that item is past the bucket `until`.
    fn go_on(&mut self, mut scan: OrderedScan<'a>, last: Option<SizeBucket>, until: SizeBucket) -> Option<Item> {
        let item = loop {
            let row = scan.advance().filter(|row| row.item().bucket <= until)?;
            if row.is_free(self.now) {
                break row.item();
            }
        };
        self.keep(Cursor { scan, item, last })
    }

    fn keep(&mut self, cursor: Cursor<'a>) -> Option<Item> {
        self.cursors.truncate(MOST_CURSORS - 1);
        self.cursors.push_front(cursor);
        self.cursors.front().map(|it| it.item)
    }

    /// Takes out a cursor that stands on `id`, or just before it.
    fn reuse(&mut self, bucket: Option<SizeBucket>, id: i64) -> Option<Cursor<'a>> {
        let is_there = |it: &Cursor| it.last.map(|_| it.item.bucket) == bucket && (id - 1..=id).contains(&it.item.id);
        self.cursors.remove(self.cursors.iter().position(is_there)?)
    }
}

impl<F: FnMut(&HeapRow) -> bool> Buckets for Reader<'_, F> {
    fn first(&mut self, (bucket, id): (SizeBucket, i64), last: SizeBucket) -> Option<Item> {
        let channel = self.channel;
        let id = id.max(0);
        let (found, searched) = match self.reuse(Some(bucket), id) {
            Some(cursor) if cursor.item.id == id => return self.keep(cursor),
            Some(Cursor { scan, last: reach, .. }) => (self.go_on(scan, reach, last), reach?),
            None if id == 0 => (None, SizeBucket(bucket.0 - 1)),
            None => {
                let scan = channel.scan(BY_BUCKET, [(BUCKET, ScanKey::Is(bucket.0)), (ID, ScanKey::AtLeast(id))]);
                (self.go_on(scan, Some(bucket), last), bucket)
            }
        };
        found.or_else(|| {
            let from = searched.next().filter(|&from| from <= last)?;
            let scan = channel.scan(BY_BUCKET, [(BUCKET, ScanKey::AtLeast(from.0)), (BUCKET, ScanKey::AtMost(last.0))]);
            self.go_on(scan, Some(last), last)
        })
    }

    fn oldest(&mut self, from: i64) -> Option<Item> {
        match self.reuse(None, from) {
            Some(cursor) if cursor.item.id == from => self.keep(cursor),
            Some(cursor) => self.go_on(cursor.scan, None, SizeBucket::LAST),
            None => self.go_on(self.channel.scan(BY_ID, [(ID, ScanKey::AtLeast(from))]), None, SizeBucket::LAST),
        }
    }

    fn take(&mut self, item: Item) -> bool {
        self.cursors.front().filter(|it| it.item == item).and_then(|it| it.scan.row()).is_some_and(&mut self.lease)
    }
}
