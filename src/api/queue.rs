//! Implements `stis_send`, `stis_next`, `stis_ack`, and the transfer queue's other functions.

use std::time::Duration;

use itertools::Itertools;
use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::Interval;
use schedule::PriorityClass;

use super::arguments;
use crate::pg::function::ResultSet;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::types::Array;
use crate::pg::types::{Blob, Timestamp};
use crate::pg::{self, text};
use crate::queue::{self, Channel, DequeueOptions, LeasedItem, Name, Right, policy, receipts, sending, status};

const LONGEST_CLASS: usize = 255;
const MOST_IN_A_BATCH: usize = 1_000_000;
const DEFAULT_LEASE: Duration = Duration::from_secs(60);
const LONGEST_LEASE: Duration = Duration::from_secs(30 * 86_400);

pub fn send(
    channel: Option<String>,
    payload: Option<Blob>,
    class: Option<String>,
    urgency: Option<String>,
) -> PgResult<Option<i64>> {
    Ok(send_all(channel, vec![payload], class, urgency)?.pop())
}

pub fn send_batch(
    channel: Option<String>,
    payloads: Option<Array<Blob>>,
    class: Option<String>,
    urgency: Option<String>,
) -> PgResult<Vec<i64>> {
    let payloads: Array<Blob> = payloads.unwrap_or_default();
    arguments::require_at_most("payloads", payloads.len(), MOST_IN_A_BATCH)?;
    send_all(channel, payloads, class, urgency)
}

fn send_all(
    channel: Option<String>,
    payloads: Array<Blob>,
    class: Option<String>,
    urgency: Option<String>,
) -> PgResult<Vec<i64>> {
    pg::require_writable("stis_send()")?;
    let missing = || {
        Message::new(ERRCODE_NULL_VALUE_NOT_ALLOWED, "it is NULL").in_argument("payload").hint("An empty one is ''.")
    };
    let payloads: Vec<Blob> = payloads.into_iter().collect::<Option<_>>().ok_or_else(missing)?;
    sending::send(&Name::new(channel)?, &payloads, &class_name(class)?, urgent_priority_class(urgency)?)
}

pub fn access(channel: Option<String>, class: Option<String>) -> PgResult<()> {
    pg::require_writable("stis_access()")?;
    sending::record_access(&Name::new(channel)?, &class_name(class)?)
}

pub fn next(
    channel: Option<String>,
    batch: Option<i32>,
    lease: Option<Interval>,
    piece_bytes: Option<i32>,
    rows: ResultSet,
) -> PgResult<()> {
    pg::require_writable("stis_next()")?;
    let items = positive("batch", batch)?.unwrap_or(1) as usize;
    arguments::require_at_most("batch", items, MOST_IN_A_BATCH)?;
    let lease = lease.map_or(Ok(DEFAULT_LEASE), |it| arguments::duration("lease", it))?;
    if lease > LONGEST_LEASE {
        return Err(Message::bad_argument("lease", "it is over 30 days").hint("Take a large item in pieces."));
    }
    let options = DequeueOptions { items, lease, piece_bytes: positive("piece_bytes", piece_bytes)? };
    queue::take(&Name::new(channel)?, options, |LeasedItem { id, payload, class, level, range, size, tries }| {
        let [level, start, upto, size, tries] =
            [level.number().into(), range.start, range.end, size, tries].map(|it| it as i32);
        rows.push(&[&id, &payload, &class, &level, &start, &upto, &size, &tries]);
    })
}

pub fn ack(id: Option<i64>, upto: Option<i32>, channel: Option<String>) -> PgResult<bool> {
    pg::require_writable("stis_ack()")?;
    let upto = upto.map(|upto| upto as u32);
    Ok(receipts::acknowledge(id.as_slice(), upto, hinted_channel(channel)?.as_ref())? > 0)
}

pub fn ack_batch(ids: Option<Array<i64>>, channel: Option<String>) -> PgResult<i32> {
    pg::require_writable("stis_ack_batch()")?;
    let ids = ids.into_iter().flatten().flatten().collect_vec();
    arguments::require_at_most("ids", ids.len(), MOST_IN_A_BATCH)?;
    Ok(receipts::acknowledge(&ids, None, hinted_channel(channel)?.as_ref())? as i32)
}

pub fn retry(id: Option<i64>, channel: Option<String>) -> PgResult<bool> {
    pg::require_writable("stis_retry()")?;
    receipts::retry(id.unwrap_or(0), hinted_channel(channel)?.as_ref())
}

pub fn drop_channel(channel: Option<String>) -> PgResult<()> {
    pg::require_writable("stis_drop_channel()")?;
    Channel::drop_named(&Name::new(channel)?)
}

pub fn train(channel: Option<String>, rows: ResultSet) -> PgResult<()> {
    pg::require_writable("stis_train_channel()")?;
    let table = Name::new(channel)?.require()?;
    Right::Manage.require(table)?;
    let (model, deliveries) = policy::train(table)?;
    let rule_wait = Duration::from_secs_f64(model.rule_wait);
    let policy_wait = Duration::from_secs_f64(model.policy_wait);
    rows.push(&[&model.order.name(), &(deliveries as i32), &model.best_rule.name(), &rule_wait, &policy_wait]);
    Ok(())
}

pub fn backlog(rows: ResultSet) -> PgResult<()> {
    let now = pg::clock();
    let time = |seconds: f64| Duration::try_from_secs_f64(seconds).ok();
    status::statuses(|channel, level, it, order| {
        let age = it.oldest_sent_at.and_then(|then| time(now.saturating_sub(then).max(0) as f64 / 1e6));
        let [mean, longest] = [it.seconds_waited / it.delivered as f64, it.longest_wait]
            .map(|seconds| if it.delivered > 0 { time(seconds) } else { None });
        rows.push(&[
            &channel,
            &i32::from(level.number()),
            &it.waiting,
            &it.leased,
            &it.set_aside,
            &it.bytes_left,
            &age,
            &it.delivered,
            &mean,
            &longest,
            &order.name(),
        ]);
    })
}

pub fn set_aside(rows: ResultSet) -> PgResult<()> {
    status::set_aside(|channel, it, sent_at| {
        let [level, delivered, tries] = [it.level.number().into(), it.range.start, it.tries].map(|it| it as i32);
        rows.push(&[&channel, &it.id, &it.payload, &it.class, &level, &Timestamp(sent_at), &delivered, &tries]);
    })
}

fn hinted_channel(name: Option<String>) -> PgResult<Option<Name>> {
    name.map(|name| Name::new(Some(name))).transpose()
}

fn positive(name: &str, number: Option<i32>) -> PgResult<Option<u32>> {
    let fault = || Message::bad_argument(name, "it is not positive").hint("Give 1 or more, or leave it out.");
    number.map(|number| if number > 0 { Ok(number as u32) } else { Err(fault()) }).transpose()
}

fn class_name(name: Option<String>) -> PgResult<String> {
    let name = name.as_deref().map(str::trim_ascii).filter(|name| !name.is_empty()).unwrap_or("default");
    match text::encode(name).count_bytes() {
        ..=LONGEST_CLASS => Ok(name.into()),
        bytes => {
            Err(Message::new(ERRCODE_NAME_TOO_LONG, format!("it has {bytes} bytes, and the limit is {LONGEST_CLASS}"))
                .in_argument("class")
                .hint("Give a short name, such as 'tracks'."))
        }
    }
}

/// Returns the priority class that an urgency selects, or `None` for a normal item, whose `class` selects it.
fn urgent_priority_class(name: Option<String>) -> PgResult<Option<PriorityClass>> {
    let name = name.unwrap_or_default();
    match name.trim_ascii().to_ascii_lowercase().as_str() {
        "alarm" => Ok(Some(PriorityClass::ALARMS)),
        "requested" => Ok(Some(PriorityClass::REQUESTED)),
        "normal" | "" => Ok(None),
        _ => Err(Message::bad_argument("urgency", format!("\"{}\" is not an urgency", text::excerpt(&name)))
            .hint("Use 'alarm', 'requested' or 'normal'.")),
    }
}
