//! The launcher queues jobs here for the one trainer.

use pgrx::pg_sys::Oid;
use schedule::jobs;

use super::files::File;
use super::training_kind::TrainingKind;
use crate::pg::process::{self, Child};

type TrainingJob = (Oid, TrainingKind);

#[derive(Default)]
pub struct TrainingQueue {
    running: Option<(Child, TrainingJob)>,
    /// The oldest job comes first.
    waiting: Vec<TrainingJob>,
}

impl TrainingQueue {
    pub fn look_in(&mut self, database: Oid) {
        let found = TrainingKind::ALL.map(|kind| (database, kind)).into_iter().filter(is_wanted);
        self.waiting.extend(found.filter(|it| !self.waiting.contains(it)).collect::<Vec<_>>());
    }

    /// Where no worker is free, a job comes up again after its database's next tuner.
    pub fn advance(&mut self) {
        self.running.take_if(|(trainer, _)| trainer.has_stopped());
        self.waiting.retain(is_wanted);
        if let Some((trainer, training)) = &self.running
            && self.waiting.iter().any(|(_, kind)| kind.priority().displaces(training.1.priority()))
        {
            trainer.end();
            self.look_in(training.0);
        }
        while self.running.is_none()
            && let Some(training) = jobs::next(self.waiting.iter().map(|&it| (it, it.1.priority())))
        {
            self.waiting.retain(|&other| other != training);
            let argument = (training.1 as u64) << 32 | u64::from(training.0.to_u32());
            self.running =
                Child::start(process::describe("stis trainer", "stis_trainer_main"), argument).zip(Some(training));
        }
    }
}

fn is_wanted(&(database, kind): &TrainingJob) -> bool {
    File::Job(kind).exists(database)
}
