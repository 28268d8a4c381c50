//! The launcher's line of jobs for the one trainer.

use pgrx::pg_sys::Oid;
use schedule::chores;

use super::course::Course;
use super::files::File;
use crate::pg::process::{self, Child};

type Training = (Oid, Course);

#[derive(Default)]
pub struct Trainings {
    running: Option<(Child, Training)>,
    /// The oldest first.
    waiting: Vec<Training>,
}

impl Trainings {
    pub fn look_in(&mut self, database: Oid) {
        let found = Course::ALL.map(|course| (database, course)).into_iter().filter(is_wanted);
        self.waiting.extend(found.filter(|it| !self.waiting.contains(it)).collect::<Vec<_>>());
    }

    /// Where no worker is free, a job comes up again after its database's next tuner.
    pub fn advance(&mut self) {
        self.running.take_if(|(trainer, _)| trainer.has_stopped());
        self.waiting.retain(is_wanted);
        if let Some((trainer, training)) = &self.running
            && self.waiting.iter().any(|(_, course)| course.chore().displaces(training.1.chore()))
        {
            trainer.end();
            self.look_in(training.0);
        }
        while self.running.is_none()
            && let Some(training) = chores::next(self.waiting.iter().map(|&it| (it, it.1.chore())))
        {
            self.waiting.retain(|&other| other != training);
            let argument = (training.1 as u64) << 32 | u64::from(training.0.to_u32());
            self.running =
                Child::start(process::describe("stis trainer", "stis_trainer_main"), argument).zip(Some(training));
        }
    }
}

fn is_wanted(&(database, course): &Training) -> bool {
    File::Job(course).exists(database)
}
