//! The background worker consists of a launcher, and the tuners and the trainer that it starts. docs/worker.md says
//! what they do and when.

mod actions;
mod dropping;
pub mod events;
mod files;
mod follow_up;
mod launcher;
mod ledger;
mod listening;
mod migration;
mod obstacles;
mod other_models;
mod owned;
mod plan;
mod recovery;
pub mod requests;
mod retirement;
mod review;
mod shared;
mod snapshot;
mod state;
pub mod status;
mod trainer;
mod training;
mod training_kind;
mod training_queue;
mod tuner;
mod verification;

use std::time::Duration;

pub use follow_up::DdlFollowUp;
pub use migration::make_way_for;

use crate::pg::process::{self, worker_main};

worker_main!(stis_launcher_main, launcher::main);
worker_main!(stis_tuner_main, tuner::main);
worker_main!(stis_trainer_main, trainer::main);

/// Has a tuner visit this database, once it can see what the transaction did.
pub fn visit_at_commit() {
    events::post_at_commit(crate::pg::current_database(), shared::LauncherRequest::Visit);
}

pub fn register() {
    shared::reserve_shared_memory();
    if !crate::pg::is_being_upgraded() {
        process::describe("stis launcher", "stis_launcher_main").set_restart_time(Some(Duration::from_secs(1))).load();
    }
}
