//! The child process that runs Burn. It shares no memory with the server, and ends when its pipe closes.

use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};

use learning::job::{self, Checkpoint, Job};
use pgrx::PgSqlErrorCode::ERRCODE_EXTERNAL_ROUTINE_INVOCATION_EXCEPTION;

use crate::pg::process;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;

pub struct Trainer(Child);

impl Trainer {
    pub fn start(job: &Job) -> Outcome<Self> {
        let program = process::library_folder().join("stis-trainer");
        let child = Command::new(&program).arg("train").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut trainer = child.map(Self).map_err(|cause| {
            let fault = format!("could not start \"{}\": {cause}", program.display());
            Message::new(ERRCODE_EXTERNAL_ROUTINE_INVOCATION_EXCEPTION, fault)
                .hint("make install puts it beside the library.")
        })?;
        // If this fails it has died, which the next read shows.
        let _ = trainer.0.stdin.as_mut().map(|pipe| job::send(pipe, job));
        Ok(trainer)
    }

    /// `None` once it has died. The wait can be cancelled.
    pub fn next_checkpoint(&mut self) -> Option<Checkpoint> {
        let pipe = self.0.stdout.as_mut()?;
        process::wait_until_readable(pipe.as_raw_fd());
        job::receive(pipe).ok()
    }

    /// Says how it ended.
    pub fn end(&mut self) -> String {
        self.0.kill().and_then(|()| self.0.wait()).map_or_else(|cause| cause.to_string(), |status| status.to_string())
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        self.end();
    }
}
