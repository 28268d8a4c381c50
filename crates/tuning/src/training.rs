//! When the worker trains a database's models.

use serde::{Deserialize, Serialize};
use traffic::Microseconds;

/// The share of the time that statements which the model does not know must take to call for training.
const UNKNOWN_SHARE: f64 = 0.1;
/// Training waits for so many naptimes without a review, so that it learns the new traffic and not the change.
const CALM: i64 = 10;
/// And for so many times the length of the last, which holds it to a tenth of one core.
const REST: i64 = 9;
/// That length includes any time for which the server was down.
const LONGEST_REST: Microseconds = 6 * 3600 * 1_000_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainingSchedule {
    is_wanted: bool,
    /// Of the last; they are the same until it has ended.
    started_at: Microseconds,
    ended_at: Microseconds,
    /// Changes whenever the stored model does.
    pub model_stamp: Option<i64>,
}

impl TrainingSchedule {
    /// Of the index model.
    pub fn want(&mut self, is_wanted: bool) {
        self.is_wanted = is_wanted;
    }

    pub fn note_review(&mut self, unknown_share: f64) {
        self.is_wanted |= unknown_share > UNKNOWN_SHARE;
    }

    /// How long from now until it is due, if it is wanted.
    pub fn wait(&self, now: Microseconds, reviewed_at: Microseconds, naptime: Microseconds) -> Option<Microseconds> {
        self.is_wanted.then(|| left(now, reviewed_at, CALM * naptime).max(self.rest(now)))
    }

    /// What is left of it.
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

/// Of a wait. A clock that was set back ends it.
fn left(now: Microseconds, since: Microseconds, length: Microseconds) -> Microseconds {
    if now < since { 0 } else { (since + length - now).max(0) }
}
