//! To train the index model, the tuner draws the samples, adds the times that it has observed, and stores the result.

use std::time::Duration;

use advisor::search::{CandidateId, TrainingSet};
use advisor::workload::Observation;
use itertools::Itertools;
use learning::Model;
use learning::history::{Signature, Timing};
use prediction::training::TimedPlan;
use tuning::{StatementId, TimingStats};

use super::ledger::Blocklist;
use super::snapshot::DatabaseSnapshot;
use super::status::Activity;
use super::training_kind::TrainingKind;
use super::tuner::Tuner;
use super::{review, state};
use crate::advise::WhatIfPlanner;
use crate::learn::{self, models};
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, process, transaction};
use crate::settings;

/// A time counts once it covers this many cycles. The count decays, hence the fraction.
const LEAST_CYCLES: f64 = 2.5;

impl Tuner {
    /// Stores what the trainer has finished, and notices a model that was changed or lost.
    pub fn collect_index_model(&mut self) -> PgResult<()> {
        let is_over = TrainingKind::Indexes.is_over();
        let training = &mut self.state.training;
        transaction::run(|| {
            if models::stamp()? != training.model_stamp {
                // A model that someone stored meanwhile is newer than the job's.
                TrainingKind::Indexes.cancel();
                if models::load()?.is_none() {
                    training.want(true);
                }
            } else if is_over && let Some(trained) = TrainingKind::Indexes.result() {
                learn::model_in(&trained).iter().try_for_each(|model| models::store(model, &trained.place))?
            }
            PgResult::Ok(())
        })?;
        if is_over {
            training.end(pg::clock());
            TrainingKind::Indexes.cancel();
        }
        training.model_stamp = transaction::run(models::stamp)?;
        Ok(())
    }

    /// Returns `None` while no training is wanted, or one is under way.
    pub fn time_to_training(&self) -> Option<Duration> {
        let reviewed_at = self.state.reviews.ended_at?;
        let naptime = settings::naptime().as_micros() as i64;
        let wait = self.state.training.wait(pg::clock(), reviewed_at, naptime)?;
        (!TrainingKind::Indexes.is_under_way()).then(|| Duration::from_micros(wait as u64))
    }

    pub fn train_if_due(&mut self, snapshot: &DatabaseSnapshot, blocklist: &Blocklist) -> PgResult<()> {
        if self.time_to_training() != Some(Duration::ZERO) || self.state.is_judging() || !self.state.requests.is_empty()
        {
            return Ok(());
        }
        self.state.training.start(pg::clock());
        self.state.training.want(false);
        state::save(&self.state)?;
        self.set_activity(Activity::Sampling);
        process::show_activity("stis: drawing samples to train on");
        let drawn = transaction::catching(|| {
            Ok(transaction::run(|| {
                sandbox::leave_no_statistics();
                let (mut session, ids, last) =
                    review::prepare(snapshot, &self.state, blocklist, &[], snapshot.budget_bytes)?;
                let (model, seed) = learn::start_on(&session, last)?;
                let incumbents = session.incumbents.clone();
                learn::prepare(&mut session, model, seed, |planner, TrainingSet { candidates, .. }, model| {
                    let built = candidates.iter().positions(|it| incumbents.contains(&it.0)).collect_vec();
                    self.record_observed_times(planner, &built, &ids, model);
                    Ok(())
                })
            }))
        });
        self.state.training.end(pg::clock());
        match drawn {
            Ok(Ok(job)) => TrainingKind::Indexes.hand_over(&job),
            // There is nothing to learn.
            Ok(Err(_)) => Ok(()),
            Err(cut_short) => {
                self.state.training.want(true);
                state::save(&self.state).and(Err(cut_short))
            }
        }
    }

    /// Records each statement's plan and time before the worker's indexes and with them, and the ratio of the times.
    fn record_observed_times(
        &self,
        planner: &mut WhatIfPlanner,
        built: &[CandidateId],
        ids: &[StatementId],
        model: &mut Model,
    ) {
        let workload = planner.workload;
        // A time counts only if the plans that ran cost about what the planner now says.
        let time = |timing: TimingStats, cost: f64| {
            let observed = Observation { milliseconds: timing.ms_per_call()?, cost: timing.cost_per_call()? };
            if timing.cycles < LEAST_CYCLES { None } else { Some(observed.spread_over(&[cost])?[0]) }
        };
        for (number, statement) in workload.statements.iter().enumerate().filter(|it| it.1.writes.is_empty()) {
            let signature = Signature::of(statement);
            let Some(stats) = self.state.tracker.stats(ids[workload.origins[number].source]) else { continue };
            for (observed, hidden) in [(stats.unaided, &workload.hidden[..]), (stats.recent, &[])] {
                if let Some((tree, cost)) = workload.operators(number, hidden)
                    && let Some(milliseconds) = time(observed, cost)
                {
                    model.local_times.note(signature.shape, TimedPlan { tree, milliseconds, was_stopped: false });
                }
            }
            let mut timing = || {
                let before = time(stats.unaided, statement.price.cost)?;
                let plan = learn::outline(planner, number, &signature, built)?;
                let after = time(stats.recent, statement.price.scaled(plan.ratios).cost)?;
                // A slowdown may be the load's doing, and is for the trial to judge.
                Some(Timing { plan, latency: (after / before) as f32 })
                    .filter(|it| it.latency > 0.0 && it.latency <= 1.0)
            };
            if stats.recent != stats.unaided
                && let Some(timing) = timing()
            {
                model.history.note_timing(&signature, timing);
            }
        }
    }
}
