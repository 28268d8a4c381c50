//! The trainer is a background worker that runs one database's job. It connects to no database, so it is in no one's
//! way.

use std::sync::atomic::Ordering::SeqCst;

use neural::job::{Checkpoint, FORMAT, Job};
use pgrx::pg_sys::Oid;

use super::files::File;
use super::shared::{LauncherRequest, shared};
use super::training_kind::TrainingKind;
use super::tuner;
use crate::pg::process;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::trainer;

pub fn main(argument: u64) {
    let shared = shared().expect("workers start only when preloaded");
    let database = Oid::from(argument as u32);
    let kind = TrainingKind::ALL[(argument >> 32) as usize];
    process::on_exit(tuner::leave);
    process::connect(Oid::INVALID);
    if shared.trainer.compare_exchange(0, process::own_pid(), SeqCst, SeqCst).is_err() {
        return;
    }
    let written_at = File::Job(kind).written_at(database);
    let is_wanted = || written_at.is_some() && File::Job(kind).written_at(database) == written_at;
    let outcome = train(database, kind, &is_wanted);
    if !is_wanted() {
        return;
    }
    if let Err(fault) = outcome {
        Message { text: format!("stis: training failed: {}", fault.text), ..fault }.log();
    }
    File::Job(kind).remove(database);
    shared.post(database, LauncherRequest::Visit);
}

/// Resumes from an earlier trainer's checkpoint, and stops when the job is withdrawn.
fn train(database: Oid, kind: TrainingKind, is_wanted: &dyn Fn() -> bool) -> PgResult<()> {
    let job = File::Job(kind).read(database).and_then(|bytes| FORMAT.decode::<Job>(&bytes).ok());
    let mut job = job.ok_or_else(|| Message::plain("its job cannot be read"))?;
    job.start = kind.checkpoint(database).unwrap_or(job.start);
    let save = |checkpoint: &Checkpoint| {
        process::show_activity(&format!("stis: {}", checkpoint.round));
        if !is_wanted() {
            return Err(Message::plain("its job was withdrawn"));
        }
        File::Checkpoint(kind).write(database, &FORMAT.encode(checkpoint))
    };
    // The start is saved so that a training which fails at once also leaves a sign of when it ended.
    save(&job.start)?;
    trainer::see_through(job, save).map(drop)
}
