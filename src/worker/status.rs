//! What the worker is doing in this database.

use std::sync::atomic::Ordering::SeqCst;

use schedule::chores::Chore;
use traffic::Microseconds;

use super::board::{Seat, board};
use super::course::Course;
use super::{memory, owned};
use crate::pg::sandbox::{self, Outcome};
use crate::settings::{self, Mode};
use crate::{advise, pg};

#[derive(Clone, Copy)]
pub enum Activity {
    Observing,
    Reviewing,
    Building,
    Dropping,
    Sampling,
    SamplingTable,
}

impl Activity {
    const ALL: [Self; 6] =
        [Self::Observing, Self::Reviewing, Self::Building, Self::Dropping, Self::Sampling, Self::SamplingTable];

    pub fn at(seat: &Seat) -> Self {
        Self::ALL[seat.activity.load(SeqCst) as usize]
    }

    /// Of long work that a more urgent job may cut short. With two seats, a build never has to be.
    pub fn chore(self) -> Option<Chore> {
        match self {
            Self::Reviewing => Some(Chore::Tuning),
            Self::Sampling => Some(Chore::IndexTraining),
            Self::SamplingTable => Some(Chore::OtherTraining),
            Self::Observing | Self::Building | Self::Dropping => None,
        }
    }
}

pub struct Status {
    pub activity: &'static str,
    pub tuner: Option<i32>,
    pub waiting_for: Option<String>,
    pub drift: Option<f64>,
    pub last_look: Option<Microseconds>,
    pub last_review: Option<Microseconds>,
    pub expected_statements: usize,
    pub skipped_statements: usize,
    pub budget_bytes: u64,
    pub used_bytes: u64,
    pub training: Option<String>,
    pub drifts: Vec<(Microseconds, f32)>,
}

pub fn read() -> Outcome<Status> {
    let (seat, memory) = (board().and_then(|board| board.seat_in(pg::current_database())), memory::load());
    let activity = match (board(), seat) {
        (None, _) => "not preloaded",
        (_, Some(seat)) => {
            ["observing", "reviewing", "building", "dropping", "sampling", "sampling"][Activity::at(seat) as usize]
        }
        _ if pg::is_standby() => "standby",
        _ if settings::mode() == Mode::Off => "off",
        (Some(board), _) if board.launcher.load(SeqCst) == 0 => "not running",
        _ if memory.waiting_for.is_some() => "waiting",
        _ => "idle",
    };
    Ok(Status {
        activity,
        training: Course::ALL.into_iter().find_map(Course::progress),
        tuner: seat.map(|seat| seat.pid.load(SeqCst)),
        drift: memory.reviews.ended_at.map(|_| memory.watch.distance()),
        drifts: memory.drifts,
        last_look: memory.looked_at,
        last_review: memory.reviews.ended_at,
        expected_statements: memory.watch.expected().count(),
        skipped_statements: memory.reviews.skipped_statements,
        waiting_for: memory.waiting_for.filter(|_| activity == "waiting" || activity == "observing"),
        budget_bytes: advise::default_budget()?,
        used_bytes: sandbox::neutral(pg::current_role(), || Ok(owned::bytes_with_prefix(&owned::all())))?,
    })
}
