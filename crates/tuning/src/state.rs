//! The worker carries this state from one cycle of a database to the next. Losing it costs only the time to learn it
//! again.
//!
//! These types and those inside them are a stored format: changing one needs a new version.

use std::collections::{BTreeMap, BTreeSet};

use envelope::Format;
use serde::{Deserialize, Serialize};
use traffic::Microseconds;

use crate::drift::Drift;
use crate::standbys::Standbys;
use crate::tables::Tables;
use crate::tracker::WorkloadTracker;
use crate::training::TrainingSchedule;
use crate::trial::Trial;
use crate::{Cycle, StatementId};

pub const FORMAT: Format = Format { mark: b"STISWORK", version: 1 };

/// After a review the worker rests for this many times the review's length. For a drift that is not pressing, the rest
/// doubles with each consecutive review that changed nothing.
const REST: f64 = 5.0;
const LONGEST_REST: f64 = 100.0;
/// New statements are worth a review once they have taken this share of the time that one takes.
const WORTH_A_REVIEW: f64 = 0.1;
/// Estimates err and indexes grow, so only a total this far over the budget is brought back under it.
const TOLERATED_EXCESS: f64 = 1.1;
/// A new index is packed tight, and grows fastest at first. For this many cycles after a change, more is tolerated.
const GRACE: Cycle = 200;
const EXCESS_IN_GRACE: f64 = 1.25;
const LONGEST_RETRY: Cycle = 32;
/// A request that keeps being cut short is given up after this many tries.
const MOST_TRIES: u32 = 7;
/// Statements that could not be planned get another review after this many cycles, doubled each time it is in vain.
const SECOND_CHANCE: Cycle = 8;
const MOST_DRIFTS: usize = 600;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TunerState {
    pub tracker: WorkloadTracker,
    pub tables: Tables,
    pub trials: Vec<Trial>,
    /// The worker's own indexes are keyed by name.
    pub indexes: BTreeMap<String, IndexUse>,
    pub reviews: Reviews,
    /// This schedule is for the index model.
    pub training: TrainingSchedule,
    /// These roles have called `stis_apply()`, and their requests have not been carried out yet.
    pub requests: BTreeSet<u32>,
    /// This many reviews have been started for those requests.
    tries: u32,
    tried_at: Microseconds,
    /// These hashes identify the advice that is in the history already.
    pub advised: BTreeSet<u64>,
    pub observed_at: Option<Microseconds>,
    /// This says why work that is due has not been done.
    pub waiting_for: Option<String>,
    /// An old transaction has held up the work since this time.
    pub blocked_since: Option<Microseconds>,
    /// This schedule is for the models of tables and channels.
    pub other_training: TrainingSchedule,
    pub standbys: Standbys,
    /// The report shows these samples of the drift, the oldest first.
    pub drifts: Vec<(Microseconds, f32)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IndexUse {
    pub scans: u64,
    /// The worker has observed the index for this long since its last scan.
    pub idle_seconds: f64,
    /// These statements have had the index in their plans.
    pub serves: BTreeSet<StatementId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reviews {
    pub ended_at: Option<Microseconds>,
    milliseconds: f64,
    /// This many reviews in a row have changed nothing.
    fruitless: u32,
    /// This hash covers the schema and the settings.
    catalog: u64,
    /// This is set if the budget kept out an index that was worth building.
    was_short_of_space: bool,
    was_over_budget: bool,
    /// The last review that changed anything ran in this cycle, with this budget.
    changed_at: Option<(Cycle, u64)>,
    resume_at: Option<Cycle>,
    /// This many reviews in a row were started and not finished.
    unfinished: u32,
    pub skipped_statements: usize,
}

/// Describes the database in the current cycle, for the decision whether to review it.
#[derive(Clone, Copy)]
pub struct ReviewConditions {
    pub time: Microseconds,
    pub naptime: Microseconds,
    pub catalog: u64,
    pub budget_bytes: u64,
    pub is_over_budget: bool,
}

/// Summarises the outcome of a review.
#[derive(Clone, Copy, Default)]
pub struct Findings {
    pub milliseconds: f64,
    pub has_changes: bool,
    pub is_short_of_space: bool,
    pub skipped_statements: usize,
    /// Statements that the model does not know take this share of the time.
    pub unknown_share: f64,
}

impl TunerState {
    pub fn request(&mut self, role: u32) {
        self.requests.insert(role);
        self.tries = 0;
    }

    /// Adds a sample of the drift. When there are too many samples, the older half is thinned out.
    pub fn record_drift(&mut self, now: Microseconds) {
        if self.drifts.len() >= MOST_DRIFTS {
            let mut places = 0..;
            self.drifts.retain(|_| places.next().is_some_and(|place| place % 2 == 0 || place > MOST_DRIFTS / 2));
        }
        if self.reviews.ended_at.is_some() {
            self.drifts.push((now, self.tracker.distance() as f32));
        }
    }

    pub fn is_over_budget(&self, bytes: u64, budget: u64) -> bool {
        let is_in_grace =
            self.reviews.changed_at.is_some_and(|(cycle, then)| self.tracker.cycle - cycle < GRACE && budget >= then);
        bytes as f64 > budget as f64 * if is_in_grace { EXCESS_IN_GRACE } else { TOLERATED_EXCESS }
    }

    /// Returns whether a new index's trial should not be disturbed.
    pub fn is_judging(&self) -> bool {
        self.trials.iter().any(|trial| trial.needs_quiet(self.tracker.cycle))
    }

    /// Returns the reason for a review, if one is due.
    pub fn drift(&self, conditions: ReviewConditions) -> Option<Drift> {
        let (reviews, tracker) = (&self.reviews, &self.tracker);
        if !self.requests.is_empty() {
            let pause = conditions.naptime * ((1 << self.tries) - 1);
            return (!(self.tried_at..self.tried_at + pause).contains(&conditions.time)).then_some(Drift::Requested);
        }
        let has_rested = |times: f64| {
            let rest = (reviews.milliseconds * times.min(LONGEST_REST) * 1000.0) as Microseconds;
            reviews.ended_at.is_none_or(|ended| !(ended..ended + rest).contains(&conditions.time))
        };
        if reviews.resume_at.is_some_and(|cycle| reviews.unfinished > 0 && tracker.cycle < cycle)
            || !has_rested(REST)
            || self.is_judging()
        {
            return None;
        }
        let pressing = [
            (tracker.has_arrivals(1.0 + reviews.milliseconds * WORTH_A_REVIEW), Drift::Arrivals),
            (reviews.was_short_of_space && tracker.has_departures(), Drift::Departures),
            (reviews.resume_at.is_some_and(|cycle| tracker.cycle >= cycle), Drift::Unfinished),
            (conditions.is_over_budget && !reviews.was_over_budget, Drift::OverBudget),
        ];
        let others = [
            (conditions.catalog != reviews.catalog, Drift::Catalog),
            (self.tables.any_has_grown(), Drift::Growth),
            (self.tables.any_hit_rate_fell(), Drift::HitRate),
        ];
        let first = |signs: &[(bool, Drift)]| signs.iter().find(|sign| sign.0).map(|sign| sign.1);
        let may_look_further = reviews.ended_at.is_some() && has_rested(REST * f64::from(reviews.fruitless).exp2());
        match first(&pressing) {
            None if may_look_further => first(&others).or_else(|| tracker.shift()),
            drift => drift,
        }
    }

    /// Clears `waiting_for` when no review is due, unless unfinished work still waits.
    pub fn clear_waiting(&mut self) {
        if self.reviews.unfinished == 0 && self.requests.is_empty() {
            self.waiting_for = None;
        }
    }

    /// The caller saves the state before the review runs, so that a review which is cut short is tried again later, and
    /// not at once.
    pub fn start_review(&mut self, now: Microseconds) {
        self.tries += u32::from(!self.requests.is_empty());
        self.tried_at = now;
        if self.tries >= MOST_TRIES {
            self.requests.clear();
        }
        self.waiting_for = Some("another try at work that was cut short".into());
        self.reviews.resume_at =
            Some(self.tracker.cycle + 2_u32.saturating_pow(self.reviews.unfinished).min(LONGEST_RETRY));
        self.reviews.unfinished += 1;
    }

    /// `conditions` are those from the start of the review.
    pub fn record_findings(&mut self, conditions: ReviewConditions, findings: Findings) {
        self.tracker.record_review();
        self.tables.record_review();
        self.training.record_review(findings.unknown_share);
        self.reviews = Reviews {
            ended_at: Some(conditions.time + (findings.milliseconds * 1000.0) as Microseconds),
            milliseconds: findings.milliseconds,
            fruitless: if findings.has_changes { 0 } else { self.reviews.fruitless + 1 },
            catalog: conditions.catalog,
            was_short_of_space: findings.is_short_of_space,
            was_over_budget: conditions.is_over_budget,
            changed_at: findings
                .has_changes
                .then_some((self.tracker.cycle, conditions.budget_bytes))
                .or(self.reviews.changed_at),
            skipped_statements: findings.skipped_statements,
            ..self.reviews
        };
    }

    /// Records that everything that could be done was done. `review_again_in` counts cycles from now.
    pub fn finish_review(&mut self, review_again_in: Option<Cycle>) {
        self.reviews.unfinished = 0;
        self.tries = 0;
        self.waiting_for = None;
        self.requests.clear();
        let second_chance = SECOND_CHANCE.saturating_mul(2_u32.saturating_pow(self.reviews.fruitless));
        let review_again_in =
            review_again_in.into_iter().chain((self.reviews.skipped_statements > 0).then_some(second_chance)).min();
        self.reviews.resume_at = review_again_in.map(|cycles| self.tracker.cycle.saturating_add(cycles));
    }
}
