//! Adds items and records accesses for senders.

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use schedule::{Interest, Item, LARGEST_ITEM, Level, PriorityClass};

use super::channel::{Channel, Name, Right};
use super::row::*;
use super::{consumer, ids, wake};
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::table::{Access, ScanKey};
use crate::pg::types::Blob;
use crate::pg::{self, catalog};

/// Returns the new items' ids. `urgent` is the priority class of an alarm or a request. Without it, the items go in the
/// priority class of the user's `class`.
pub fn send(name: &Name, payloads: &[Blob], class: &str, urgent: Option<PriorityClass>) -> PgResult<Vec<i64>> {
    if let Some(bytes) = payloads.iter().map(|it| it.size()).find(|&bytes| bytes > LARGEST_ITEM) {
        let limit = pg::sandbox::neutral(pg::current_role(), || Ok(catalog::size_pretty(LARGEST_ITEM.into())))?;
        let fault =
            Message::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, format!("it has {bytes} bytes, and the limit is {limit}"));
        return Err(fault.in_argument("payload").hint("Split it over several items."));
    }
    let channel = Channel::find_or_make(name, Right::Send, Access::Write)?;
    let priority_class = urgent.unwrap_or_else(|| PriorityClass::of_class(class));
    let sent_at = pg::clock();
    let level = priority_class.fixed_level().map(|it| i32::from(it.number()));
    let class = Blob::of_text(class);
    let ids: Vec<i64> = ids::reserve(&channel, payloads.len()).collect();
    let prepare = |(payload, &id): (&Blob, &i64)| {
        pg::check_for_interrupts();
        let item = Item { id, bucket: priority_class.bucket_for(payload.size()), sent_at };
        consumer::on_enqueued(channel.oid(), item);
        // The payload is stored uncompressed, because pieces of a compressed value could only be read from its start.
        payload.with_part(0..payload.size(), |payload| {
            channel.prepare(&[
                (ID, &item.id),
                (BUCKET, &item.bucket.0),
                (SENT_AT, &sent_at),
                (LEVEL, &level),
                (CLASS, &class),
                (PAYLOAD, &payload),
            ])
        })
    };
    channel.insert_all(payloads.iter().zip(&ids).map(prepare));
    if let Some(&first) = ids.first() {
        wake::at_commit(
            channel.oid(),
            if priority_class.fixed_level() == Some(Level::ALARM) { wake::ALWAYS } else { first },
        );
    }
    Ok(ids)
}

/// Adds a row for an access to the user's `class`, and folds into it the earlier rows that no one else holds, so that
/// the call never waits.
pub fn record_access(name: &Name, class: &str) -> PgResult<()> {
    let channel = Channel::find_or_make(name, Right::Use, Access::WriteLatest)?;
    let bucket = bucket_of_accesses(PriorityClass::of_class(class)).0;
    let earlier = channel
        .scan(BY_BUCKET, [(BUCKET, ScanKey::Is(bucket))])
        .map(|row| if channel.try_delete(row) { Some(row.interest().1) } else { None });
    let Interest { accesses, last_at } =
        earlier.flatten().fold(Interest { accesses: 1.0, last_at: pg::clock() }, Interest::merge);
    let id = -ids::reserve(&channel, 1).start;
    channel.insert(&[(ID, &id), (BUCKET, &bucket), (SENT_AT, &last_at), (ACCESSES, &accesses), (CLASS, &class)]);
    consumer::outdate(channel.oid());
    Ok(())
}
