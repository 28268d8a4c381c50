//! What senders do: add items, and record accesses.

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use schedule::{Interest, Item, LARGEST_ITEM, Lane, Level};

use super::channel::{Channel, Name, Right};
use super::row::*;
use super::{desk, ids, wake};
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::pg::table::{Access, Test};
use crate::pg::types::Blob;
use crate::pg::{self, catalog};

/// `urgent` is the lane of an alarm or a request. Returns the ids.
pub fn send(name: &Name, payloads: &[Blob], class: &str, urgent: Option<Lane>) -> Outcome<Vec<i64>> {
    if let Some(bytes) = payloads.iter().map(|it| it.size()).find(|&bytes| bytes > LARGEST_ITEM) {
        let limit = pg::sandbox::neutral(pg::current_role(), || Ok(catalog::size_pretty(LARGEST_ITEM.into())))?;
        let fault =
            Message::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, format!("it has {bytes} bytes, and the limit is {limit}"));
        return Err(fault.in_argument("payload").hint("Split it over several items."));
    }
    let channel = Channel::find_or_make(name, Right::Send, Access::Write)?;
    let (lane, sent_at) = (urgent.unwrap_or_else(|| Lane::of_class(class)), pg::clock());
    let (level, class) = (lane.fixed_level().map(|it| i32::from(it.number())), Blob::of_text(class));
    let ids: Vec<i64> = ids::reserve(&channel, payloads.len()).collect();
    let prepare = |(payload, &id): (&Blob, &i64)| {
        pg::check_for_interrupts();
        let item = Item { id, shelf: lane.shelf_for(payload.size()), sent_at };
        desk::note(channel.oid(), item);
        // Pieces of a compressed value could only be read from its start.
        payload.with_part(0..payload.size(), |payload| {
            channel.prepare(&[
                (ID, &item.id),
                (SHELF, &item.shelf.0),
                (SENT_AT, &sent_at),
                (LEVEL, &level),
                (CLASS, &class),
                (PAYLOAD, &payload),
            ])
        })
    };
    channel.insert_all(payloads.iter().zip(&ids).map(prepare));
    if let Some(&first) = ids.first() {
        wake::at_commit(channel.oid(), if lane.fixed_level() == Some(Level::ALARM) { wake::ALWAYS } else { first });
    }
    Ok(ids)
}

/// Adds a row, and folds into it those that no one else holds, so that it never waits.
pub fn note_access(name: &Name, class: &str) -> Outcome<()> {
    let channel = Channel::find_or_make(name, Right::Use, Access::WriteLatest)?;
    let shelf = shelf_of_accesses(Lane::of_class(class)).0;
    let earlier =
        channel.scan(BY_SHELF, [(SHELF, Test::Is(shelf))]).map(|row| channel.try_delete(row).then(|| row.interest().1));
    let Interest { accesses, last_at } =
        earlier.flatten().fold(Interest { accesses: 1.0, last_at: pg::clock() }, Interest::merge);
    let id = -ids::reserve(&channel, 1).start;
    channel.insert(&[(ID, &id), (SHELF, &shelf), (SENT_AT, &last_at), (ACCESSES, &accesses), (CLASS, &class)]);
    desk::outdate(channel.oid());
    Ok(())
}
