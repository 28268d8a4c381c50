//! Tracks how often one statement runs, how long it takes, and when it expires.

use serde::{Deserialize, Serialize};
use traffic::Usage;

use crate::{Cycle, TimingStats};

/// A statement counts once it has run in this many cycles.
const EVIDENCE_CYCLES: u32 = 5;

// A silent statement stays expected for the longest of four spans: a fixed number of cycles, a multiple of its usual
// gap, a share of its tenure, and a multiple of its `costly_absence`.
const SHORTEST_EXPIRY: f64 = 10.0;
const USUAL_GAPS: f64 = 4.0;
const SHARE_OF_TENURE: f64 = 0.1;
const COSTLY_ABSENCES: f64 = 2.0;
/// Over a day and a night, the rate of a recurring statement rises and falls by less than this factor.
const SWING: f64 = 2.0;

/// `recent` decays by this factor at each cycle in which the statement runs.
const DECAY: f64 = 0.85;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatementStats {
    /// The store had these counters at the last observation.
    pub(crate) counted: Usage,
    first_seen: Cycle,
    pub(crate) last_seen: Cycle,
    busy_cycles: u32,
    /// Calls are counted from when the statement was first seen.
    pub calls: f64,
    decayed_calls: f64,
    decayed_seconds: f64,
    pub recent: TimingStats,
    /// This is set while `recent` dates from before a change of indexes.
    pub(crate) is_outdated: bool,
    /// This copy of `recent` is from the costliest plan, and shows the statement's time without stis's indexes.
    pub unaided: TimingStats,
    /// This is the longest silence, in cycles, after which the statement came back to find that indexes had been
    /// dropped.
    pub(crate) costly_absence: Cycle,
    pub(crate) held_until: Cycle,
    /// This is set once a review has given the statement what it could.
    pub(crate) is_settled: bool,
    /// The statement had this rate and plan cost in the last review, if that review included it.
    pub(crate) reviewed: Option<(f64, f64)>,
    /// Other indexes were predicted to save this share of the statement's time, had the review given it all that it
    /// could use.
    pub(crate) headroom: f64,
}

impl StatementStats {
    pub(crate) fn record(&mut self, now: Cycle, usage: Usage, seconds: f64, longest_expiry: f64) {
        let decay = 1.0 - 1.0 / self.expiry(longest_expiry);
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
            self.decayed_calls = self.decayed_calls * decay + usage.calls;
            self.decayed_seconds = self.decayed_seconds * decay + seconds;
        }
    }

    pub(crate) fn time(&mut self, usage: Usage) {
        self.recent.add(usage, if std::mem::take(&mut self.is_outdated) { 0.0 } else { DECAY });
        if self.recent.cost_per_call().unwrap_or(0.0) * 2.0 >= self.unaided.cost_per_call().unwrap_or(0.0) {
            self.unaided = self.recent;
        }
    }

    /// Resets the rate, so that the silence before a return does not count against it.
    pub(crate) fn start_afresh(&mut self) {
        (self.decayed_calls, self.decayed_seconds) = (0.0, 0.0);
    }

    pub(crate) fn has_repeated(&self) -> bool {
        self.busy_cycles > 1
    }

    pub(crate) fn has_evidence(&self) -> bool {
        self.busy_cycles >= EVIDENCE_CYCLES
    }

    /// Returns for how many cycles the statement may be silent before it counts as gone. Its rate is an average over
    /// the same span.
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
        self.decayed_calls / self.decayed_seconds.max(1e-3)
    }

    /// Returns the rate to assume for a statement that has an index to lose, so that the hour of a review does not
    /// decide between day and night.
    pub fn calls_per_second_at_peak(&self) -> f64 {
        self.calls_per_second() * if self.costly_absence > 0 { SWING } else { 1.0 }
    }

    /// A statement that never finishes is taken to be slow.
    pub(crate) fn ms_per_call(&self) -> f64 {
        self.recent.ms_per_call().unwrap_or(if self.recent.usage.calls > 0.0 { 1000.0 } else { 0.0 })
    }

    pub(crate) fn writes(&self) -> bool {
        self.counted.rows_written > 0.0
    }
}
