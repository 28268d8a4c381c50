//! Reports the backlog, the waits, and the items that were set aside.

use schedule::{DispatchOrder, Level};
use traffic::Microseconds;

use super::channel::{self, Channel, Right};
use super::row::*;
use super::{LeasedItem, consumer, journal, policy};
use crate::pg;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::table::{HeapRow, ScanKey};

/// Sums up one level of a channel.
#[derive(Clone, Copy, Default)]
pub struct LevelStatus {
    pub waiting: i64,
    pub leased: i64,
    pub set_aside: i64,
    /// This field and the next cover the items that are waiting or leased.
    pub bytes_left: i64,
    pub oldest_sent_at: Option<Microseconds>,
    /// This field and those after it cover the deliveries in the journal.
    pub delivered: i64,
    pub seconds_waited: f64,
    pub longest_wait: f64,
}

/// Visits each channel on which the caller holds `right`, with its name.
fn for_each_channel(right: Right, mut visit: impl FnMut(&str, &Channel)) -> PgResult<()> {
    for table in channel::all()?.into_iter().filter(|&table| right.is_held(table)) {
        let name = channel::name_of(table);
        if let Err(fault) = Channel::glance(table, |channel| visit(&name, channel)) {
            Message::plain(format!("skipped channel \"{name}\": {}", fault.text)).notice();
        }
    }
    Ok(())
}

pub fn statuses(mut show: impl FnMut(&str, Level, LevelStatus, &DispatchOrder)) -> PgResult<()> {
    let now = pg::clock();
    let deliveries = journal::by_channel();
    for_each_channel(Right::Use, |name, channel| {
        let levels = consumer::levels(channel, now, |_| ());
        let mut statuses = [LevelStatus::default(); Level::ALL.len()];
        let count = |row: &HeapRow| {
            let item = row.item();
            let (delivered, size) = row.extent();
            if item.bucket == SET_ASIDE {
                return statuses[row.level().place()].set_aside += 1;
            }
            let status = &mut statuses[levels.of(item.bucket.priority_class()).place()];
            *if row.is_leased(now) { &mut status.leased } else { &mut status.waiting } += 1;
            status.bytes_left += i64::from(size - delivered);
            status.oldest_sent_at.get_or_insert(item.sent_at);
        };
        channel.scan(BY_ID, [(ID, ScanKey::AtLeast(1))]).map(count).for_each(drop);
        for delivery in deliveries.get(&channel.oid()).into_iter().flatten() {
            let status = &mut statuses[delivery.level.place()];
            let waited = f64::from(delivery.waited);
            status.delivered += 1;
            status.seconds_waited += waited;
            status.longest_wait = status.longest_wait.max(waited);
        }
        let order = policy::load(channel).map(|model| model.order).unwrap_or_default();
        for (level, status) in Level::ALL.into_iter().zip(statuses) {
            show(name, level, status, &order);
        }
    })
}

/// Shows each item that was set aside, with its channel's name and the time at which it was sent.
pub fn set_aside(mut show: impl FnMut(&str, LeasedItem, Microseconds)) -> PgResult<()> {
    for_each_channel(Right::Read, |name, channel| {
        let show = |row: &HeapRow| {
            let item = row.item();
            let (start, size) = row.extent();
            let level = row.level();
            let tries = row.tries();
            row.payload().with_part(0..size, |payload| {
                let handed =
                    LeasedItem { id: item.id, payload, class: row.get(CLASS), level, range: start..size, size, tries };
                show(name, handed, item.sent_at)
            })
        };
        channel.scan(BY_BUCKET, [(BUCKET, ScanKey::Is(SET_ASIDE.0))]).map(show).for_each(drop);
    })
}
