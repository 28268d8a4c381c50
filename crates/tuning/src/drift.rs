//! Whether the traffic, the data or the schema has moved far enough from the last review to call for another.

use crate::StatementStats;
use crate::tracker::WorkloadTracker;

/// The share of time that has moved between statements.
const MIX: f64 = 0.25;
/// In the share of time that other indexes would save.
const HEADROOM: f64 = 0.1;
/// In the share of time that goes to writes.
const WRITES: f64 = 0.15;
/// A plan's cost has grown so many times, for a statement with at least `TELLING_SHARE` of the time.
const COST: f64 = 2.0;
const TELLING_SHARE: f64 = 0.05;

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
    /// Whether it can be mere noise around a steady state. The review must then find a large gain to act.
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

/// A statement's share of the time at the last review and now. Both are by its present time a call, so that an index
/// which makes it faster is not taken for drift.
struct Shares<'a> {
    stats: &'a StatementStats,
    then: f64,
    now: f64,
}

impl WorkloadTracker {
    /// From 0 to 1: the share of time that has moved between statements since the last review.
    pub fn distance(&self) -> f64 {
        self.shares().iter().map(|it| (it.now - it.then).max(0.0)).sum()
    }

    /// Whether statements that no review has settled have taken `least_ms` between them.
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
            it.now >= TELLING_SHARE && costs.is_some_and(|((_, then), now)| now > then * COST)
        };
        let to_headroom: f64 = shares.iter().map(|it| (it.now - it.then) * it.stats.headroom).sum();
        None.or((to_writes.abs() > WRITES).then_some(Drift::Writes))
            .or((self.distance() > MIX).then_some(Drift::Mix))
            .or((to_headroom > HEADROOM).then_some(Drift::Stale))
            .or(shares.iter().any(is_costlier).then_some(Drift::Costs))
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
