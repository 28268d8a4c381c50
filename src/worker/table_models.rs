//! Trains the models of `stis_approx()` again when their tables have changed.

use neural::job::{Checkpoint, FORMAT};
use pgrx::pg_sys::Oid;
use traffic::Microseconds;

use super::files::File;
use super::status::Activity;
use super::survey::Survey;
use super::tuner::Tuner;
use super::{memory, training};
use crate::approximate::{self, Table, draw, models};
use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, process, transaction};

impl Tuner {
    /// One at a time, the oldest first.
    pub fn refresh_table_models(&mut self, survey: &Survey) -> Outcome<()> {
        let stale = transaction::run(|| {
            if !models::are_any()? {
                self.has_table_models = false;
                return Ok(Vec::new());
            }
            models::tidy()?;
            let mut all = models::list(None)?;

            all.retain(|it| {
                !survey.off_limits.contains(&it.spec.table)
                    && it.spec.column_numbers().is_some()
                    && !approximate::is_fresh(it)
            });
            Outcome::Ok(all)
        })?;
        if stale.is_empty() || training::is_under_way() || self.memory.training.rest(pg::clock()) > 0 {
            return Ok(());
        }
        self.memory.training.start(pg::clock());
        memory::save(&self.memory)?;
        self.set_activity(Activity::Sampling);
        process::show_activity("stis: sampling a table for stis_approx()");
        let job = stale.iter().find_map(|entry| {
            let draw = || {
                Table::open(entry.spec.table, false)?
                    .filter(|it| it.counters_since.is_some())
                    .map_or(Ok(None), |it| draw::job(&entry.spec, &it))
            };
            transaction::run(|| sandbox::neutral(pg::current_role(), draw)).ok()?
        });
        self.memory.training.end(pg::clock());
        job.map_or(Ok(()), |job| File::Job.write(pg::current_database(), &FORMAT.encode(&job)))
    }
}

/// Unless it has been dropped or trained again since the job began. Inside a transaction.
pub fn store(table: Oid, id: i32, trained: &Checkpoint, started_at: Microseconds) -> Outcome<()> {
    let waiting =
        models::list(Some(table))?.into_iter().find(|it| it.spec.id == id && it.trained_at < Some(started_at));
    waiting.map_or(Ok(()), |entry| entry.spec.store(trained))
}
