//! Backlog and waits, and the items that were set aside.

use schedule::{Level, Order};
use traffic::Microseconds;

use super::channel::{self, Channel, Right};
use super::row::*;
use super::{Handed, desk, journal, policy};
use crate::pg;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::pg::table::{Row, Test};

/// Of one level of a channel.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub waiting: i64,
    pub leased: i64,
    pub set_aside: i64,
    /// Of those that are waiting or leased.
    pub bytes_left: i64,
    pub oldest_sent_at: Option<Microseconds>,
    /// Of those in the journal.
    pub delivered: i64,
    pub seconds_waited: f64,
    pub longest_wait: f64,
}

/// With its name.
fn for_each_channel(right: Right, mut visit: impl FnMut(&str, &Channel)) -> Outcome<()> {
    for table in channel::all()?.into_iter().filter(|&table| right.is_held(table)) {
        let name = channel::name_of(table);
        if let Err(fault) = Channel::glance(table, |channel| visit(&name, channel)) {
            Message::plain(format!("skipped channel \"{name}\": {}", fault.text)).notice();
        }
    }
    Ok(())
}

pub fn tallies(mut show: impl FnMut(&str, Level, Tally, &Order)) -> Outcome<()> {
    let (now, deliveries) = (pg::clock(), journal::by_channel());
    for_each_channel(Right::Use, |name, channel| {
        let (levels, mut tallies) = (desk::levels(channel, now, |_| ()), [Tally::default(); Level::ALL.len()]);
        let count = |row: &Row| {
            let (item, (delivered, size)) = (row.item(), row.extent());
            if item.shelf == SET_ASIDE {
                return tallies[row.level().place()].set_aside += 1;
            }
            let tally = &mut tallies[levels.of(item.shelf.lane()).place()];
            *if row.is_leased(now) { &mut tally.leased } else { &mut tally.waiting } += 1;
            tally.bytes_left += i64::from(size - delivered);
            tally.oldest_sent_at.get_or_insert(item.sent_at);
        };
        channel.scan(BY_ID, [(ID, Test::AtLeast(1))]).map(count).for_each(drop);
        for delivery in deliveries.get(&channel.oid()).into_iter().flatten() {
            let (tally, waited) = (&mut tallies[delivery.level.place()], f64::from(delivery.waited));
            tally.delivered += 1;
            tally.seconds_waited += waited;
            tally.longest_wait = tally.longest_wait.max(waited);
        }
        let order = policy::load(channel).map(|model| model.order).unwrap_or_default();
        Level::ALL.into_iter().zip(tallies).for_each(|(level, tally)| show(name, level, tally, &order));
    })
}

/// Each with its channel, and the time at which it was sent.
pub fn set_aside(mut show: impl FnMut(&str, Handed, Microseconds)) -> Outcome<()> {
    for_each_channel(Right::Read, |name, channel| {
        let show = |row: &Row| {
            let (item, (start, size), level, tries) = (row.item(), row.extent(), row.level(), row.tries());
            row.payload().with_part(0..size, |payload| {
                let handed =
                    Handed { id: item.id, payload, class: row.get(CLASS), level, range: start..size, size, tries };
                show(name, handed, item.sent_at)
            })
        };
        channel.scan(BY_SHELF, [(SHELF, Test::Is(SET_ASIDE.0))]).map(show).for_each(drop);
    })
}
