//! Decides when the worker trains a database's models.

use serde::{Deserialize, Serialize};
use traffic::Microseconds;

/// Training is wanted once statements that the model does not know take more than this share of the time.
const UNKNOWN_SHARE: f64 = 0.1;
/// Training waits for this many naptimes without a review, so that it learns the new traffic and not the change.
const CALM: i64 = 10;
/// Training also waits for this many times the length of the last one, which holds it to a tenth of one core.
const REST: i64 = 9;
/// The rest is capped, because a training's length includes any time for which the server was down.
const LONGEST_REST: Microseconds = 6 * 3600 * 1_000_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainingSchedule {
    is_wanted: bool,
    /// These times are those of the last training. They are equal until it has ended.
    started_at: Microseconds,
    ended_at: Microseconds,
    /// The stamp changes whenever the stored model does.
    pub model_stamp: Option<i64>,
}

impl TrainingSchedule {
    /// Sets whether training is wanted. Only the index model's schedule uses this.
    pub fn want(&mut self, is_wanted: bool) {
        self.is_wanted = is_wanted;
    }

    pub fn record_review(&mut self, unknown_share: f64) {
        self.is_wanted |= unknown_share > UNKNOWN_SHARE;
    }

    /// Returns how long it is until training is due, or `None` if none is wanted.
    pub fn wait(&self, now: Microseconds, reviewed_at: Microseconds, naptime: Microseconds) -> Option<Microseconds> {
        self.is_wanted.then(|| left(now, reviewed_at, CALM * naptime).max(self.rest(now)))
    }

    /// Returns what is left of the rest after the last training.
    pub fn rest(&self, now: Microseconds) -> Microseconds {
        left(now, self.ended_at, (REST * (self.ended_at - self.started_at)).min(LONGEST_REST))
    }

    pub fn start(&mut self, now: Microseconds) {
        (self.started_at, self.ended_at) = (now, now);
    }

    pub fn started_at(&self) -> Microseconds {
        self.started_at
    }

    pub fn end(&mut self, now: Microseconds) {
        self.ended_at = now;
    }
}

/// Returns what is left of a wait. A clock that was set back ends the wait.
fn left(now: Microseconds, since: Microseconds, length: Microseconds) -> Microseconds {
    if now < since { 0 } else { (since + length - now).max(0) }
}
