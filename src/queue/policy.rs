//! Loads and stores a channel's model, which is a row of its table, and makes the job that trains it.

use neural::job::{Checkpoint, Job, Subject};
use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys::Oid;
use schedule::journal::Delivery;
use schedule::training::{LEAST_DELIVERIES, MOST_DELIVERIES, Recording};
use schedule::{ChannelModel, DispatchOrder};
use traffic::Microseconds;

use super::channel::Channel;
use super::row::*;
use super::{consumer, ids, journal};
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::table::{Access, HeapRow, OrderedScan, ScanKey};
use crate::pg::types::{Blob, Bytes};
use crate::trainer;
use crate::{pg, settings};

/// Scans the model rows, the newest first.
fn rows(channel: &Channel) -> OrderedScan<'_> {
    channel.scan(BY_BUCKET, [(BUCKET, ScanKey::Is(MODEL.0))])
}

fn read(row: &HeapRow) -> Option<ChannelModel> {
    ChannelModel::from_bytes(&row.get::<Bytes>(PAYLOAD)?.0).ok()
}

/// A model that cannot be read counts as none.
pub fn load(channel: &Channel) -> Option<ChannelModel> {
    rows(channel).advance().and_then(read)
}

/// Reads the model only if its row is not the known one.
pub(super) fn refresh(channel: &Channel, known: &mut Option<i64>, order: &mut DispatchOrder) {
    let mut rows = rows(channel);
    let row = rows.advance();
    if std::mem::replace(known, row.map(|row| row.item().id)) != *known {
        *order = row.and_then(read).map(|model| model.order).unwrap_or_default();
    }
}

/// Trains the channel's model now, and waits for it. Also returns the number of deliveries that were used.
pub fn train(table: Oid) -> PgResult<(ChannelModel, usize)> {
    let deliveries = journal::by_channel().remove(&table).unwrap_or_default();
    let count = deliveries.len().min(MOST_DELIVERIES);
    if count < LEAST_DELIVERIES {
        let fault = format!("the channel has {count} deliveries on record, and training needs {LEAST_DELIVERIES}");
        return Err(Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, fault)
            .hint("They are recorded while stis is preloaded, from the server's start on."));
    }
    Ok((store(table, &trainer::wait_for(job(table, deliveries)?)?)?, count))
}

/// `deliveries` has the newest first.
pub fn job(table: Oid, mut deliveries: Vec<Delivery>) -> PgResult<Job> {
    deliveries.truncate(MOST_DELIVERIES);
    let recording = Recording { deliveries, max_wait: settings::max_wait().as_micros() as Microseconds };
    Ok(Job::new(Subject::Channel(table.to_u32()), &recording, Vec::new(), settings::device(), trainer::seed()?))
}

/// Decodes the trained model, and stores it unless the channel is gone.
pub fn store(table: Oid, trained: &Checkpoint) -> PgResult<ChannelModel> {
    let model = ChannelModel::from_bytes(&trained.state).map_err(trainer::unusable)?;
    if let Some(channel) = Channel::open(table, Access::WriteLatest) {
        rows(&channel).map(|row| channel.try_delete(row)).for_each(drop);
        let id = -ids::reserve(&channel, 1).start;
        let payload = Blob::new(&trained.state);
        channel.insert(&[(ID, &id), (BUCKET, &MODEL.0), (SENT_AT, &pg::clock()), (PAYLOAD, &payload)]);
        consumer::outdate(table);
    }
    Ok(model)
}
