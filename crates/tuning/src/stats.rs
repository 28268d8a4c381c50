//! How one statement comes and goes.

use serde::{Deserialize, Serialize};
use traffic::Usage;

use crate::{Cycle, TimingStats};

/// A statement counts once it has run in so many cycles.
const EVIDENCE_CYCLES: u32 = 5;

// A silent statement is still expected for the longest of these.
const SHORTEST_EXPIRY: f64 = 10.0;
const USUAL_GAPS: f64 = 4.0;
const SHARE_OF_TENURE: f64 = 0.1;
const COSTLY_ABSENCES: f64 = 2.0;
/// Over a day and a night, the rate of a recurring statement rises and falls by less than this factor.
const SWING: f64 = 2.0;

/// What `recent` keeps at each cycle in which the statement runs.
const KEPT: f64 = 0.85;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatementStats {
    /// The store's counters at the last look.
    pub(crate) counted: Usage,
    first_seen: Cycle,
    pub(crate) last_seen: Cycle,
    busy_cycles: u32,
    /// Since it was first seen.
    pub calls: f64,
    faded_calls: f64,
    faded_seconds: f64,
    pub recent: TimingStats,
    /// Whether `recent` is from before a change of indexes.
    pub(crate) is_outdated: bool,
    /// `recent` as it was under the costliest plan, which shows what it would take without stis's indexes.
    pub unaided: TimingStats,
    /// The longest after which it came back to find that indexes had been dropped.
    pub(crate) costly_absence: Cycle,
    pub(crate) held_until: Cycle,
    /// Whether a review has given it what it could.
    pub(crate) is_settled: bool,
    /// Its rate and plan cost in the last review, if it was in it.
    pub(crate) reviewed: Option<(f64, f64)>,
    /// The share of its time that other indexes were predicted to save, had the review given it all that it could use.
    pub(crate) headroom: f64,
}

impl StatementStats {
    pub(crate) fn record(&mut self, now: Cycle, usage: Usage, seconds: f64, longest_expiry: f64) {
        let kept = 1.0 - 1.0 / self.expiry(longest_expiry);
        if usage.calls > 0.0 {
            if self.busy_cycles == 0 {
                self.first_seen = now;
            }
            self.busy_cycles += 1;
            self.calls += usage.calls;
        }
        if usage.calls + usage.finished > 0.0 {
            self.last_seen = now;
        }
        if self.busy_cycles > 0 {
            self.faded_calls = self.faded_calls * kept + usage.calls;
            self.faded_seconds = self.faded_seconds * kept + seconds;
        }
    }

    pub(crate) fn time(&mut self, usage: Usage) {
        self.recent.add(usage, if std::mem::take(&mut self.is_outdated) { 0.0 } else { KEPT });
        if self.recent.cost_per_call().unwrap_or(0.0) * 2.0 >= self.unaided.cost_per_call().unwrap_or(0.0) {
            self.unaided = self.recent;
        }
    }

    /// So that the silence before a return does not count against its rate.
    pub(crate) fn start_afresh(&mut self) {
        (self.faded_calls, self.faded_seconds) = (0.0, 0.0);
    }

    pub(crate) fn has_repeated(&self) -> bool {
        self.busy_cycles > 1
    }

    pub(crate) fn has_evidence(&self) -> bool {
        self.busy_cycles >= EVIDENCE_CYCLES
    }

    /// The cycles of silence that do not yet mean that it is gone. Its rate is an average over as many.
    pub(crate) fn expiry(&self, longest: f64) -> f64 {
        let tenure = f64::from(self.tenure());
        let usual_gap = tenure / f64::from(self.busy_cycles.max(2) - 1);
        let earned = (tenure * SHARE_OF_TENURE).min(longest);
        SHORTEST_EXPIRY.max(USUAL_GAPS * usual_gap).max(earned).max(COSTLY_ABSENCES * f64::from(self.costly_absence))
    }

    pub fn tenure(&self) -> Cycle {
        self.last_seen.saturating_sub(self.first_seen)
    }

    pub fn calls_per_second(&self) -> f64 {
        self.faded_calls / self.faded_seconds.max(1e-3)
    }

    /// For one that has an index to lose, so that the hour of a review does not decide between day and night.
    pub fn calls_per_second_at_peak(&self) -> f64 {
        self.calls_per_second() * if self.costly_absence > 0 { SWING } else { 1.0 }
    }

    /// One that never finishes is taken to be slow.
    pub(crate) fn ms_per_call(&self) -> f64 {
        self.recent.ms_per_call().unwrap_or(if self.recent.usage.calls > 0.0 { 1000.0 } else { 0.0 })
    }

    pub(crate) fn writes(&self) -> bool {
        self.counted.rows_written > 0.0
    }
}
