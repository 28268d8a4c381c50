//! The tuner's part in training the index model: it draws the samples, adds the times that it has watched, and stores the result.

use std::time::Duration;

use advisor::search::{CandidateId, Lessons};
use advisor::workload::Observation;
use itertools::Itertools;
use learning::experience::{Experience, Signature, Timing};

use tuning::{StatementId, Tally};

use super::course::Course;
use super::ledger::Bars;
use super::status::Activity;
use super::survey::Survey;
use super::tuner::Tuner;
use super::{memory, review};
use crate::advise::Oracle;
use crate::learn::{self, models};
use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, process, transaction};
use crate::settings;

/// A time counts once it is from so many cycles, which have faded somewhat.
const LEAST_CYCLES: f64 = 2.5;

impl Tuner {
    /// Stores what the trainer has finished, and notices a model that was changed or lost.
    pub fn collect_index_model(&mut self) -> Outcome<()> {
        let (is_over, training) = (Course::Indexes.is_over(), &mut self.memory.training);
        transaction::run(|| {
            if models::stamp()? != training.model_stamp {
                // A model that someone stored meanwhile is newer than the job's.
                Course::Indexes.call_off();
                if models::load()?.is_none() {
                    training.want(true);
                }
            } else if is_over && let Some(trained) = Course::Indexes.result() {
                learn::model_in(&trained).iter().try_for_each(|model| models::store(model, &trained.place))?
            }
            Outcome::Ok(())
        })?;
        if is_over {
            training.end(pg::clock());
            Course::Indexes.call_off();
        }
        training.model_stamp = transaction::run(models::stamp)?;
        Ok(())
    }

    /// `None` while none is wanted, or one is under way.
    pub fn time_to_training(&self) -> Option<Duration> {
        let (reviewed_at, naptime) = (self.memory.reviews.ended_at?, settings::naptime().as_micros() as i64);
        let wait = self.memory.training.wait(pg::clock(), reviewed_at, naptime)?;
        (!Course::Indexes.is_under_way()).then(|| Duration::from_micros(wait as u64))
    }

    pub fn train_if_due(&mut self, survey: &Survey, bars: &Bars) -> Outcome<()> {
        if self.time_to_training() != Some(Duration::ZERO)
            || self.memory.is_judging()
            || !self.memory.requests.is_empty()
        {
            return Ok(());
        }
        self.memory.training.start(pg::clock());
        self.memory.training.want(false);
        memory::save(&self.memory)?;
        self.set_activity(Activity::Sampling);
        process::show_activity("stis: drawing samples to train on");
        let drawn = transaction::catching(|| {
            Ok(transaction::run(|| {
                sandbox::leave_no_statistics();
                let (mut study, ids) = review::brief(survey, &self.memory, bars, &[], survey.budget_bytes)?;
                let ((model, seed), incumbents) = (learn::start_on(&study)?, study.incumbents.clone());
                learn::prepare(&mut study, model, seed, |oracle, Lessons { candidates, .. }, experience| {
                    let built = candidates.iter().positions(|it| incumbents.contains(&it.0)).collect_vec();
                    self.note_watched_times(oracle, &built, &ids, experience);
                    Ok(())
                })
            }))
        });
        self.memory.training.end(pg::clock());
        match drawn {
            Ok(Ok(job)) => Course::Indexes.hand_over(&job),
            // There is nothing to learn.
            Ok(Err(_)) => Ok(()),
            Err(cut_short) => {
                self.memory.training.want(true);
                memory::save(&self.memory).and(Err(cut_short))
            }
        }
    }

    /// Each statement's time with the worker's indexes, against its time before them.
    fn note_watched_times(
        &self,
        oracle: &mut Oracle,
        built: &[CandidateId],
        ids: &[StatementId],
        experience: &mut Experience,
    ) {
        let workload = oracle.workload;
        // Only if the plans that ran cost about what the planner now says.
        let time = |tally: Tally, cost: f64| {
            let observed = Observation { milliseconds: tally.ms_per_call()?, cost: tally.cost_per_call()? };
            if tally.cycles < LEAST_CYCLES { None } else { Some(observed.spread_over(&[cost])?[0]) }
        };
        for (number, statement) in workload.statements.iter().enumerate().filter(|it| it.1.writes.is_empty()) {
            let signature = Signature::of(statement);
            let mut timing = || {
                let habit = self
                    .memory
                    .watch
                    .habit(ids[workload.origins[number].source])
                    .filter(|it| it.recent != it.unaided)?;
                let (before, plan) =
                    (time(habit.unaided, statement.price.cost)?, learn::outline(oracle, number, &signature, built)?);
                let after = time(habit.recent, statement.price.scaled(plan.ratios).cost)?;
                // A slowdown may be the load's doing, and is for the trial to judge.
                Some(Timing { plan, latency: (after / before) as f32 })
                    .filter(|it| it.latency > 0.0 && it.latency <= 1.0)
            };
            timing().into_iter().for_each(|timing| experience.note_timing(&signature, timing));
        }
    }
}
