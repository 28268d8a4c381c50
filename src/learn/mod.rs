//! Training a database's index model, and keeping it.

pub mod models;
mod trainer;

use advisor::search::{self, Request};
use learning::job::{Checkpoint, Job};
use learning::{Model, training};
use pgrx::PgSqlErrorCode::*;

use crate::advise::{Order, Study};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, spi};
use crate::settings;
use trainer::Trainer;

/// Times in a row that a trainer may die without getting further.
const MOST_RESTARTS: usize = 3;

/// Draws what-if samples, trains from the last weights, and stores the result. Tells its progress in notices.
pub fn train(order: Order) -> Outcome<Checkpoint> {
    // From the session's generator, so that setseed() makes a run repeatable.
    let seed = sandbox::neutral(pg::current_role(), || Ok(spi::single::<f64>("SELECT random()", &[])))?
        .unwrap_or_default()
        .to_bits();
    let mut study = Study::of(order)?;
    let (budget_bytes, existing) = (study.budget_bytes, study.existing.clone());
    let statements = study.workload.statements.clone();
    let request = Request { statements: &statements, existing: &existing, incumbents: &[], budget_bytes };
    let lessons = search::lessons(request, &mut study.oracle(), seed);
    if lessons.samples.iter().all(|sample| sample.plan.uses.is_empty()) {
        let fault = Message::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "there is nothing to learn: no statement would use a new index",
        );
        return Err(fault.hint("Let the application run for a while, or pass statements in \"queries\"."));
    }
    Message::plain(format!("drew {} what-if samples", lessons.samples.len())).notice();

    let model = models::load()?.unwrap_or_else(|| Model::untrained(seed));
    let start = Checkpoint { model, rounds_done: 0, place: String::new() };
    let trained =
        see_through(Job { statements, existing, budget_bytes, lessons, device: settings::device(), seed, start })?;
    models::store(&trained)?;
    Ok(trained)
}

/// A trainer that dies is started again from its last checkpoint.
fn see_through(mut job: Job) -> Outcome<Checkpoint> {
    let (mut restarts, mut trainer) = (0, Trainer::start(&job)?);
    while job.start.rounds_done < training::ROUNDS {
        if let Some(checkpoint) = trainer.next_checkpoint() {
            let (stage, done) = (training::stage(job.start.rounds_done), checkpoint.rounds_done);
            Message::plain(format!("{stage}: round {done} of {}", training::ROUNDS)).notice();
            (job.start, restarts) = (checkpoint, 0);
        } else if restarts < MOST_RESTARTS {
            Message::plain(format!("the trainer ended early ({}); starting it again", trainer.end())).notice();
            (trainer, restarts) = (Trainer::start(&job)?, restarts + 1);
        } else {
            let fault = Message::new(
                ERRCODE_EXTERNAL_ROUTINE_EXCEPTION,
                format!("the trainer keeps ending early ({})", trainer.end()),
            );
            return Err(fault.hint("The server's log has its output. If the GPU is at fault, set stis.device to cpu."));
        }
    }
    Ok(job.start)
}
