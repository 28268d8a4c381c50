//! Manages the child process that runs Burn. The child shares no memory with the server, and ends when its pipe closes.

use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};

use neural::device::DevicePreference;
use neural::job::{self, Checkpoint, Job};
use pgrx::PgSqlErrorCode::{ERRCODE_EXTERNAL_ROUTINE_EXCEPTION, ERRCODE_EXTERNAL_ROUTINE_INVOCATION_EXCEPTION};

use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, process, spi};

/// A trainer is restarted at most this many times in a row without finishing a round.
const MOST_RESTARTS: usize = 3;

struct Trainer(Child);

/// Draws a seed from the session's generator, so that setseed() makes a run repeatable.
pub fn seed() -> PgResult<u64> {
    let random = sandbox::neutral(pg::current_role(), || Ok(spi::single::<f64>("SELECT random()", &[])))?;
    Ok(random.unwrap_or_default().to_bits())
}

/// Runs the job to its end, and reports each round in a notice.
pub fn wait_for(job: Job) -> PgResult<Checkpoint> {
    see_through(job, |checkpoint| {
        Message::plain(checkpoint.round.to_string()).notice();
        Ok(())
    })
}

/// Runs the job to its end, restarting a trainer that dies from its last checkpoint, on the CPU. An error from `on_round` ends the
/// training.
pub fn see_through(mut job: Job, mut on_round: impl FnMut(&Checkpoint) -> PgResult<()>) -> PgResult<Checkpoint> {
    let (mut restarts, mut trainer) = (0, Trainer::start(&job)?);
    while !job.start.round.is_last() {
        if let Some(checkpoint) = trainer.next_checkpoint() {
            on_round(&checkpoint)?;
            (job.start, restarts) = (checkpoint, 0);
        } else if restarts < MOST_RESTARTS {
            Message::plain(format!("the trainer ended early ({}); starting it again", trainer.end())).notice();
            drop(trainer);
            if job.device != DevicePreference::Cpu {
                job.device = DevicePreference::AfterFailure;
            }
            (trainer, restarts) = (Trainer::start(&job)?, restarts + 1);
        } else {
            let fault = format!("the trainer keeps ending early ({})", trainer.end());
            return Err(
                Message::new(ERRCODE_EXTERNAL_ROUTINE_EXCEPTION, fault).hint("The server's log has its output.")
            );
        }
    }
    Ok(job.start)
}

impl Trainer {
    fn start(job: &Job) -> PgResult<Self> {
        let program = process::library_folder().join("stis-trainer");
        let child = Command::new(&program).arg("train").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut trainer = child.map(Self).map_err(|cause| {
            let fault = format!("could not start \"{}\": {cause}", program.display());
            Message::new(ERRCODE_EXTERNAL_ROUTINE_INVOCATION_EXCEPTION, fault)
                .hint("make install puts it beside the library.")
        })?;
        process::end_with_this_process(Some(&trainer.0));
        if let Some(pipe) = &mut trainer.0.stdin {
            // If the write fails, the trainer has died, which the next read shows.
            let _ = job::send(pipe, job);
        }
        Ok(trainer)
    }

    /// Returns `None` once the trainer has died. The wait can be cancelled.
    fn next_checkpoint(&mut self) -> Option<Checkpoint> {
        let pipe = self.0.stdout.as_mut()?;
        process::wait_until_readable(pipe.as_raw_fd());
        job::receive(pipe).ok()
    }

    /// Kills the trainer if it is still running, and returns its exit status as text.
    fn end(&mut self) -> String {
        let ending = self.0.kill().and_then(|()| self.0.wait());
        process::end_with_this_process(None);
        ending.map_or_else(|cause| cause.to_string(), |status| status.to_string())
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        self.end();
    }
}

pub fn unusable(cause: envelope::Unreadable) -> Message {
    Message::new(ERRCODE_EXTERNAL_ROUTINE_EXCEPTION, format!("training left no usable model: {cause}"))
}
