//! The worker keeps these files for a database. They are not synced: a torn one fails its checksum, and counts as
//! missing.

use std::fs;
use std::time::SystemTime;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::Oid;

use super::training_kind::TrainingKind;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;

#[derive(Clone, Copy)]
pub enum File {
    State,
    /// A tuner has handed this job to the trainer.
    Job(TrainingKind),
    /// The trainer records here how far it has got with the job.
    Checkpoint(TrainingKind),
}

impl File {
    fn path(self, database: Oid) -> String {
        let ending = match self {
            Self::State => "worker".into(),
            Self::Job(kind) => format!("{}.job", kind as u8),
            Self::Checkpoint(kind) => format!("{}.checkpoint", kind as u8),
        };
        format!("pg_stat/stis.{}.{ending}", database.to_u32())
    }

    pub fn exists(self, database: Oid) -> bool {
        self.written_at(database).is_some()
    }

    pub fn written_at(self, database: Oid) -> Option<SystemTime> {
        fs::metadata(self.path(database)).and_then(|file| file.modified()).ok()
    }

    pub fn read(self, database: Oid) -> Option<Vec<u8>> {
        fs::read(self.path(database)).ok()
    }

    pub fn write(self, database: Oid, bytes: &[u8]) -> PgResult<()> {
        let path = self.path(database);
        let unfinished = format!("{path}.tmp");
        let written = fs::write(&unfinished, bytes).and_then(|()| fs::rename(unfinished, &path));
        written.map_err(|cause| {
            Message::new(PgSqlErrorCode::ERRCODE_IO_ERROR, format!("could not write \"{path}\": {cause}"))
        })
    }

    pub fn remove(self, database: Oid) {
        // Most databases have no such file.
        let _ = fs::remove_file(self.path(database));
    }
}

pub fn remove_all(database: Oid) {
    TrainingKind::ALL
        .into_iter()
        .flat_map(TrainingKind::files)
        .chain([File::State])
        .for_each(|file| file.remove(database));
}
