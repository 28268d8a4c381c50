//! Trains the models of `stis_approx()` again when their tables have changed, and those of busy channels.

use neural::job::{Checkpoint, Job, Subject};
use pgrx::pg_sys::Oid;
use schedule::journal::Delivery;

use super::snapshot::DatabaseSnapshot;
use super::state;
use super::status::Activity;
use super::training_kind::TrainingKind;
use super::tuner::Tuner;
use crate::approximate::{self, TableLayout, draw, models};
use crate::pg::sandbox::{self, PgResult};

use crate::pg::{self, process, transaction};
use crate::queue::{self, Channel, journal, policy};
use crate::settings;

/// A channel is trained when it has this many new deliveries, and its model is `NAPTIMES_A_POLICY` naptimes old.
const NEW_DELIVERIES: usize = 1000;
const NAPTIMES_A_POLICY: u32 = 60;

impl Tuner {
    /// Starts at most one training. Channels come first, since their training is short and seldom due.
    pub fn train_other_models(&mut self, snapshot: &DatabaseSnapshot) -> PgResult<()> {
        self.has_table_models = transaction::run(models::are_any)?;
        if TrainingKind::Other.is_under_way() || self.state.other_training.rest(pg::clock()) > 0 {
            return Ok(());
        }
        let channel = transaction::run(channel_job)?;
        let stale = if channel.is_none() && self.has_table_models {
            transaction::run(|| stale_models(snapshot))?
        } else {
            Vec::new()
        };
        if channel.is_none() && stale.is_empty() {
            return Ok(());
        }
        self.state.other_training.start(pg::clock());
        state::save(&self.state)?;
        let job = channel.or_else(|| stale.iter().find_map(|entry| self.table_job(entry)));
        self.state.other_training.end(pg::clock());
        job.map_or(Ok(()), |job| TrainingKind::Other.hand_over(&job))
    }

    fn table_job(&self, entry: &models::StoredModel) -> Option<Job> {
        self.set_activity(Activity::SamplingTable);
        process::show_activity("stis: sampling a table for stis_approx()");
        let draw = || {
            TableLayout::open(entry.spec.table, false)?
                .filter(|it| it.counters_since.is_some())
                .map_or(Ok(None), |it| draw::job(&entry.spec, &it))
        };
        transaction::run(|| sandbox::neutral(pg::current_role(), draw)).ok()?
    }

    pub fn collect_other_model(&mut self) -> PgResult<()> {
        if TrainingKind::Other.is_over() {
            let trained = TrainingKind::Other.result();
            TrainingKind::Other.cancel();
            self.state.other_training.end(pg::clock());
            if let Some(trained) = &trained {
                transaction::run(|| self.store(trained))?;
            }
        }
        Ok(())
    }

    fn store(&self, trained: &Checkpoint) -> PgResult<()> {
        match trained.subject {
            Subject::Channel(table) if queue::is_channel(table.into()) => {
                policy::store(table.into(), trained).map(drop)
            }
            Subject::Table(table, id) => {
                // The model may have been dropped or trained again since the job began.
                let is_waiting = |it: &models::StoredModel| {
                    it.spec.id == id && it.trained_at < Some(self.state.other_training.started_at())
                };
                models::list(Some(table.into()))?
                    .into_iter()
                    .find(is_waiting)
                    .map_or(Ok(()), |it| it.spec.store(trained))
            }
            _ => Ok(()),
        }
    }
}

/// Returns the stale models, the oldest first.
fn stale_models(snapshot: &DatabaseSnapshot) -> PgResult<Vec<models::StoredModel>> {
    models::tidy()?;
    let is_stale = |it: &models::StoredModel| {
        !snapshot.off_limits.contains(&it.spec.table)
            && it.spec.column_numbers().is_some()
            && !approximate::is_fresh(it)
    };
    Ok(models::list(None)?.into_iter().filter(is_stale).collect())
}

/// Returns a job for the channel whose model is oldest among those that are due.
fn channel_job() -> PgResult<Option<Job>> {
    let recently = pg::clock() - (settings::naptime() * NAPTIMES_A_POLICY).as_micros() as i64;
    let if_due = |(table, deliveries): (Oid, Vec<Delivery>)| {
        let enough_since = deliveries.get(NEW_DELIVERIES - 1)?.ended_at();
        let trained_until = Channel::glance(table, policy::load).ok()??.map(|it| it.trained_until);
        (trained_until < Some(enough_since.min(recently))).then_some((trained_until, table, deliveries))
    };
    let due = journal::by_channel().into_iter().filter_map(if_due).min_by_key(|it| it.0);
    due.map(|(_, table, deliveries)| policy::job(table, deliveries)).transpose()
}
