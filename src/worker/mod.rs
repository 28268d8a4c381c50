//! The background worker: a launcher, and the tuners and the trainer that it starts. docs/worker.md says what they do and when.

mod actions;
mod aftermath;
mod board;
mod course;
mod dropping;
pub mod events;
mod files;
mod launcher;
mod ledger;
mod listening;
mod memory;
mod migration;
mod obstacles;
mod other_models;
mod owned;
mod plan;
mod recovery;
pub mod requests;
mod retirement;
mod review;
pub mod status;
mod survey;
mod trainer;
mod training;
mod trainings;
mod tuner;
mod verification;

use std::time::Duration;

pub use aftermath::Aftermath;
pub use migration::make_way_for;

use crate::pg::process::{self, worker_main};

worker_main!(stis_launcher_main, launcher::main);
worker_main!(stis_tuner_main, tuner::main);
worker_main!(stis_trainer_main, trainer::main);

/// Has a tuner look at this database, once it can see what the transaction did.
pub fn visit_at_commit() {
    events::post_at_commit(crate::pg::current_database(), board::Note::Visit);
}

pub fn register() {
    board::reserve_shared_memory();
    if !crate::pg::is_being_upgraded() {
        process::describe("stis launcher", "stis_launcher_main").set_restart_time(Some(Duration::from_secs(1))).load();
    }
}
