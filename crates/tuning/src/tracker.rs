//! Decides which statements the indexes should be right for now.
//!
//! A statement is *expected* from its fifth cycle until it has been silent for longer than its history explains. One
//! that comes back to find that indexes were dropped is known to recur: from then on it stays expected through such an
//! absence, so a day and night cycle ends in one set of indexes for both.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use traffic::Usage;

use crate::{Cycle, StatementId, StatementStats};

/// A statement that lost its place less than this long ago does not take it back at once.
const RECENT_ABSENCE: Cycle = 1000;
/// Such a statement is held back until most of those that took its place have been silent for this long.
const SHIFT: Cycle = 15;
/// The hold ends after this long in any case, since both sets of statements are then here to stay.
const LONGEST_HOLD: Cycle = 200;
/// A statement that the store no longer has is remembered for this many times its expiry.
const RETENTION: f64 = 100.0;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkloadTracker {
    pub cycle: Cycle,
    pub(crate) statements: BTreeMap<StatementId, StatementStats>,
    /// A long tenure earns an expiry of at most this many cycles.
    longest_expiry: f64,
    has_observed: bool,
    /// This is set if the calls since the last observation overlapped a change of indexes, and so say nothing of before
    /// or after.
    is_disturbed: bool,
    last_drop: Cycle,
    /// Traffic that left up to this cycle has been let back in, and so are its stragglers.
    readmitted_until: Cycle,
    /// Drops made room for these statements.
    rivals: BTreeSet<StatementId>,
}

impl WorkloadTracker {
    /// Takes the store's totals, `seconds` after the last observation. Returns the new usage that is fit for timing.
    pub fn observe(
        &mut self,
        totals: &BTreeMap<StatementId, Usage>,
        seconds: f64,
        longest_expiry: f64,
    ) -> BTreeMap<StatementId, Usage> {
        self.longest_expiry = longest_expiry;
        let mut deltas = self.take_deltas(totals);
        // Traffic from before the first observation has no known rate.
        if !std::mem::replace(&mut self.has_observed, true) || deltas.is_empty() {
            return BTreeMap::new();
        }
        self.cycle += 1;
        let is_any_held = self.statements.values().any(|stats| stats.held_until > self.cycle);
        for &id in deltas.keys() {
            self.handle_return(id, is_any_held);
        }
        for (id, stats) in &mut self.statements {
            stats.record(self.cycle, deltas.get(id).copied().unwrap_or_default(), seconds, longest_expiry);
        }
        if std::mem::take(&mut self.is_disturbed) {
            deltas.clear();
        }
        for (id, &usage) in &deltas {
            self.statements.entry(*id).or_default().time(usage);
        }
        self.release_after_shift();
        deltas
    }

    fn take_deltas(&mut self, totals: &BTreeMap<StatementId, Usage>) -> BTreeMap<StatementId, Usage> {
        self.statements.retain(|id, stats| {
            let is_remembered = f64::from(self.cycle - stats.last_seen) < RETENTION * stats.expiry(0.0);
            if !totals.contains_key(id) {
                stats.counted = Usage::default();
            }
            totals.contains_key(id) || stats.has_evidence() && is_remembered
        });
        let deltas = totals.iter().map(|(&id, &total)| {
            let before = std::mem::replace(&mut self.statements.entry(id).or_default().counted, total);
            (id, total.since(before))
        });
        deltas.filter(|(_, usage)| usage.calls + usage.finished > 0.0).collect()
    }

    fn handle_return(&mut self, id: StatementId, is_any_held: bool) {
        let Some(stats) = self.statements.get_mut(&id) else { return };
        let absence = self.cycle - stats.last_seen;
        let overdue = f64::from(absence) / stats.expiry(self.longest_expiry);
        if !stats.has_evidence() || overdue <= 1.0 {
            return;
        }
        stats.start_afresh();
        // A rare statement is now and then overdue by chance, but hardly by as much again, or just when others return.
        if (overdue > 2.0 || is_any_held) && stats.is_settled && stats.last_seen < self.last_drop {
            (stats.costly_absence, stats.is_settled) = (absence, false);
            if absence < RECENT_ABSENCE && stats.last_seen > self.readmitted_until {
                stats.held_until = self.cycle + LONGEST_HOLD;
            }
        }
    }

    fn release_after_shift(&mut self) {
        let is_there = |id: &&StatementId| self.statements.get(id).is_some_and(|it| self.cycle - it.last_seen < SHIFT);
        if self.rivals.iter().filter(is_there).count() * 2 < self.rivals.len().max(1) {
            self.rivals.clear();
            for stats in self.statements.values_mut().filter(|stats| stats.held_until > self.cycle) {
                let left_at = std::mem::take(&mut stats.held_until) - LONGEST_HOLD - stats.costly_absence;
                self.readmitted_until = self.readmitted_until.max(left_at + 1);
            }
        }
    }

    pub fn stats(&self, id: StatementId) -> Option<&StatementStats> {
        self.statements.get(&id)
    }

    pub fn expected(&self) -> impl Iterator<Item = (StatementId, &StatementStats)> {
        self.statements.iter().filter(|(_, stats)| self.expects(stats)).map(|(&id, stats)| (id, stats))
    }

    pub fn is_expected(&self, id: StatementId) -> bool {
        self.stats(id).is_some_and(|stats| self.expects(stats))
    }

    /// Returns whether the statement is expected, or well on its way. A review keeps room for the latter, and builds
    /// nothing for them yet.
    pub fn is_likely(&self, id: StatementId) -> bool {
        self.stats(id).is_some_and(|stats| stats.has_repeated() && self.is_present(stats))
    }

    /// Returns whether the statement is expected and shows no sign of having left. Only such a statement is worth a
    /// build.
    pub fn is_active(&self, id: StatementId) -> bool {
        let is_recent =
            |it: &StatementStats| 2.0 * f64::from(self.cycle - it.last_seen) <= it.expiry(self.longest_expiry);
        self.stats(id).is_some_and(|stats| self.expects(stats) && is_recent(stats))
    }

    /// Returns whether the statement is silent now, and known to come back.
    pub fn is_awaited(&self, id: StatementId) -> bool {
        self.stats(id).is_some_and(|it| self.expects(it) && it.costly_absence > 0 && it.last_seen < self.cycle)
    }

    pub(crate) fn expects(&self, stats: &StatementStats) -> bool {
        stats.has_evidence() && self.is_present(stats)
    }

    fn is_present(&self, stats: &StatementStats) -> bool {
        stats.held_until <= self.cycle && f64::from(self.cycle - stats.last_seen) <= stats.expiry(self.longest_expiry)
    }

    /// Makes the expected traffic the baseline that drift is measured from.
    pub fn record_review(&mut self) {
        let expected: BTreeSet<_> = self.expected().map(|(id, _)| id).collect();
        for (id, stats) in &mut self.statements {
            let baseline = (stats.calls_per_second(), stats.recent.cost_per_call().unwrap_or(0.0));
            stats.reviewed = expected.contains(id).then_some(baseline);
            stats.is_settled |= expected.contains(id);
        }
    }

    /// Records that the next observation will find traffic whose rate is not known.
    pub fn record_gap(&mut self) {
        self.has_observed = false;
    }

    pub fn record_headroom(&mut self, shares: &BTreeMap<StatementId, f64>) {
        self.statements.iter_mut().for_each(|(id, stats)| stats.headroom = shares.get(id).copied().unwrap_or(0.0));
    }

    /// `affected` are the statements on the table whose indexes changed.
    pub fn record_change(&mut self, affected: impl IntoIterator<Item = StatementId>) {
        self.is_disturbed = true;
        for id in affected {
            self.statements.entry(id).or_default().is_outdated = true;
        }
    }

    /// `rivals` are the statements whose new indexes get the space.
    pub fn record_drop(&mut self, rivals: impl IntoIterator<Item = StatementId>) {
        self.last_drop = self.cycle;
        // A short silence shows that a statement has left only if the statement is frequent.
        let is_frequent =
            |id: &StatementId| self.statements.get(id).is_some_and(|it| self.cycle - it.last_seen < SHIFT / 3);
        let rivals: Vec<_> = rivals.into_iter().filter(is_frequent).collect();
        self.rivals.extend(rivals);
    }
}
