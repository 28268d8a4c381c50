//! Detects when the traffic, the data or the schema has moved far enough from the last review to call for another.

use crate::StatementStats;
use crate::tracker::WorkloadTracker;

/// The mix has changed once more than this share of the time has moved between statements.
const MIX: f64 = 0.25;
/// The indexes are stale once the share of time that other indexes would save has risen by more than this.
const HEADROOM: f64 = 0.1;
/// Writes have drifted once their share of the time has changed by more than this.
const WRITES: f64 = 0.15;
/// Costs have drifted once a plan's cost has grown by this factor, for a statement with at least `SIGNIFICANT_SHARE` of
/// the time.
const COST: f64 = 2.0;
const SIGNIFICANT_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drift {
    Requested,
    Arrivals,
    Departures,
    Catalog,
    Growth,
    OverBudget,
    Unfinished,
    Mix,
    Stale,
    Writes,
    Costs,
    HitRate,
}

impl Drift {
    /// Returns whether this drift can be mere noise around a steady state. The review must then find a large gain to
    /// act.
    pub fn may_be_noise(self) -> bool {
        matches!(self, Self::Mix | Self::Stale | Self::Writes | Self::Costs | Self::HitRate)
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Requested => "stis_apply() was called",
            Self::Arrivals => "new statements arrived",
            Self::Departures => "statements left",
            Self::Catalog => "the schema, the indexes or the settings changed",
            Self::Growth => "a table doubled",
            Self::OverBudget => "the indexes outgrew the budget",
            Self::Unfinished => "an earlier review left work to do",
            Self::Mix => "the mix of statements changed",
            Self::Stale => "time moved to statements that other indexes would speed up",
            Self::Writes => "the share of writes changed",
            Self::Costs => "plans became costlier",
            Self::HitRate => "fewer scans use an index",
        }
    }
}

/// Holds a statement's share of the time at the last review and now. Both shares use its present time per call, so that
/// an index which makes it faster is not taken for drift.
struct Shares<'a> {
    stats: &'a StatementStats,
    then: f64,
    now: f64,
}

impl WorkloadTracker {
    /// Returns the share of time, from 0 to 1, that has moved between statements since the last review.
    pub fn distance(&self) -> f64 {
        self.shares().iter().map(|it| (it.now - it.then).max(0.0)).sum()
    }

    /// Returns whether the statements that no review has settled have taken `least_ms` between them.
    pub(crate) fn has_arrivals(&self, least_ms: f64) -> bool {
        let new = self.expected().filter(|(_, stats)| !stats.is_settled);
        new.map(|(_, stats)| stats.calls * stats.ms_per_call()).sum::<f64>() >= least_ms
    }

    pub(crate) fn has_departures(&self) -> bool {
        self.statements.values().any(|stats| stats.reviewed.is_some() && !self.expects(stats))
    }

    pub(crate) fn shift(&self) -> Option<Drift> {
        let shares = self.shares();
        let to_writes: f64 = shares.iter().filter(|it| it.stats.writes()).map(|it| it.now - it.then).sum();
        let is_costlier = |it: &Shares| {
            let costs = it.stats.reviewed.zip(it.stats.recent.cost_per_call());
            it.now >= SIGNIFICANT_SHARE && costs.is_some_and(|((_, then), now)| now > then * COST)
        };
        let to_headroom: f64 = shares.iter().map(|it| (it.now - it.then) * it.stats.headroom).sum();
        if to_writes.abs() > WRITES {
            Some(Drift::Writes)
        } else if self.distance() > MIX {
            Some(Drift::Mix)
        } else if to_headroom > HEADROOM {
            Some(Drift::Stale)
        } else if shares.iter().any(is_costlier) {
            Some(Drift::Costs)
        } else {
            None
        }
    }

    fn shares(&self) -> Vec<Shares<'_>> {
        let times = |stats| {
            let rate = if self.expects(stats) { stats.calls_per_second() } else { 0.0 };
            let reviewed_rate = stats.reviewed.map_or(0.0, |(rate, _)| rate);
            Shares { stats, then: reviewed_rate * stats.ms_per_call(), now: rate * stats.ms_per_call() }
        };
        let all: Vec<_> = self.statements.values().map(times).collect();
        let (then, now) = all.iter().fold((1e-12, 1e-12), |sums, it| (sums.0 + it.then, sums.1 + it.now));
        all.into_iter().map(|it| Shares { then: it.then / then, now: it.now / now, ..it }).collect()
    }
}
