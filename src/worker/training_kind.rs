//! A database can have two kinds of training under way. Each has its own files, so neither waits for the other.

use neural::job::{Checkpoint, FORMAT, Job};
use pgrx::pg_sys::Oid;
use schedule::jobs::JobPriority;

use super::files::File;
use crate::pg::{self, sandbox::PgResult};

#[derive(Clone, Copy, PartialEq)]
pub enum TrainingKind {
    Indexes,
    /// This kind trains a table's model or a channel's.
    Other,
}

impl TrainingKind {
    pub const ALL: [Self; 2] = [Self::Indexes, Self::Other];

    pub fn priority(self) -> JobPriority {
        [JobPriority::IndexTraining, JobPriority::OtherTraining][self as usize]
    }

    pub fn checkpoint(self, database: Oid) -> Option<Checkpoint> {
        File::Checkpoint(self).read(database).and_then(|bytes| FORMAT.decode(&bytes).ok())
    }

    /// Writes the job's file, which the launcher finds when this tuner has exited.
    pub fn hand_over(self, job: &Job) -> PgResult<()> {
        File::Job(self).write(pg::current_database(), &FORMAT.encode(job))
    }

    pub fn is_under_way(self) -> bool {
        self.files().iter().any(|file| file.exists(pg::current_database()))
    }

    /// Returns whether the trainer is done with the job, and the result has not been collected.
    pub fn is_over(self) -> bool {
        !File::Job(self).exists(pg::current_database()) && self.is_under_way()
    }

    pub fn result(self) -> Option<Checkpoint> {
        self.checkpoint(pg::current_database()).filter(|it| it.round.is_last())
    }

    /// Removes the job's files. The trainer notices at the end of its round.
    pub fn cancel(self) {
        self.files().into_iter().for_each(|file| file.remove(pg::current_database()));
    }

    pub fn progress(self) -> Option<String> {
        let database = pg::current_database();
        if !File::Job(self).exists(database) {
            return None;
        }
        let checkpoint = self.checkpoint(database);
        Some(checkpoint.map_or("waiting for the trainer".into(), |it| it.round.to_string()))
    }

    pub fn files(self) -> [File; 2] {
        [File::Job(self), File::Checkpoint(self)]
    }
}
