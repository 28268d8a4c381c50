//! Accumulates what standbys report to a primary. Their counters run from their own starts, so only the growth counts.

use std::collections::BTreeMap;

use envelope::Format;
use serde::{Deserialize, Serialize};
use traffic::{Entry, Microseconds, Usage};

use crate::StatementId;

/// A `StandbyReport` is sent in this format.
pub const FORMAT: Format = Format { mark: b"STISNEWS", version: 2 };

/// Maps each relation to its own scans and those of its indexes.
pub type Scans = BTreeMap<u32, [u64; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServerIdentity {
    pub system: u64,
    pub database: u32,
    /// The start time tells the servers of one system apart.
    pub started_at: Microseconds,
    pub is_standby: bool,
}

#[derive(Serialize, Deserialize)]
pub struct StandbyReport {
    pub origin: ServerIdentity,
    /// The standby's own stream from upstream is this old, if it has one.
    pub receiver_age: Option<Microseconds>,
    /// See `Streams::senders`.
    pub sender_ages: Vec<Option<Microseconds>>,
    pub entries: Vec<Entry>,
    pub scans: Scans,
    /// The standby has replayed these valid indexes.
    pub indexes: Vec<u32>,
    /// The drop of these indexes has begun on the standby, and no transaction there holds or expects them.
    pub released: Vec<u32>,
}

/// Records when each end of the streams of WAL started, by the primary's clock. A stream's two ends share no name or
/// address that both can see, but they start together.
#[derive(Default)]
pub struct Streams {
    /// Each sender started at this time at the latest. `None` is a slot that is not in use, and may be a standby's.
    pub senders: Vec<Option<Microseconds>>,
    /// Each receiver on a named standby started at this time at the earliest.
    pub receivers: Vec<Microseconds>,
}

impl Streams {
    /// Returns whether some sender has no named standby at its other end.
    pub fn reach_an_unnamed_standby(mut self) -> bool {
        /// A receiver starts and then connects. Clocks drift a little.
        const DELAY: std::ops::RangeInclusive<Microseconds> = -250_000..=30_000_000;
        self.senders.sort();
        self.receivers.sort();
        let mut receivers = self.receivers.into_iter();
        !self
            .senders
            .into_iter()
            .all(|sender| sender.is_some_and(|start| receivers.any(|it| DELAY.contains(&(start - it)))))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standbys {
    /// These counters are from each standby's last report, keyed by the name of its foreign server.
    counted: BTreeMap<String, (BTreeMap<StatementId, Usage>, Scans)>,
    /// The scans are summed over all standbys, since each first reported.
    scans: Scans,
    /// The newest standby first reported at this time.
    pub joined_at: Option<Microseconds>,
}

impl Standbys {
    pub fn knows(&self, name: &str) -> bool {
        self.counted.contains_key(name)
    }

    /// Returns the statements that have run since the standby's last report, each with only that usage as its total.
    pub fn absorb(&mut self, name: &str, report: StandbyReport) -> Vec<Entry> {
        let totals = report.entries.iter().map(|it| (crate::statement_id(it.identity), it.total)).collect();
        let known = self.counted.insert(name.into(), (totals, report.scans.clone()));
        let is_first = known.is_none();
        let (usage_before, scans_before) = known.unwrap_or_default();
        for (relation, counts) in report.scans {
            let before = scans_before.get(&relation).copied().unwrap_or_default();
            let sums = self.scans.entry(relation).or_default();
            *sums = [0, 1].map(|kind| sums[kind] + counts[kind].checked_sub(before[kind]).unwrap_or(counts[kind]));
        }
        let growth = |entry: Entry| {
            let before = usage_before.get(&crate::statement_id(entry.identity)).copied().unwrap_or_default();
            Entry { total: if is_first { entry.recent } else { entry.total.since(before) }, ..entry }
        };
        report.entries.into_iter().map(growth).filter(|it| it.total.calls + it.total.finished > 0.0).collect()
    }

    /// Forgets the standbys that are no longer listed, and the relations that are gone.
    pub fn keep(&mut self, is_listed: impl Fn(&str) -> bool, exists: impl Fn(u32) -> bool) {
        self.counted.retain(|name, _| is_listed(name));
        self.scans.retain(|&relation, _| exists(relation));
    }

    pub fn scans_of(&self, relation: u32) -> [u64; 2] {
        self.scans.get(&relation).copied().unwrap_or_default()
    }
}
