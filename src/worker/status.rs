//! What the worker is doing in this database.

use std::sync::atomic::Ordering::SeqCst;

use schedule::chores::Chore;
use traffic::Microseconds;

use super::board::{Seat, board};
use super::course::Course;
use super::memory;
use crate::advise::budget;
use crate::pg;
use crate::pg::sandbox::Outcome;
use crate::settings::{self, Mode};

#[derive(Clone, Copy, PartialEq, strum::FromRepr, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[repr(u32)]
pub enum Activity {
    Observing,
    Reviewing,
    Building,
    Dropping,
    Sampling,
    #[strum(serialize = "sampling")]
    SamplingTable,
}

impl Activity {
    pub fn at(seat: &Seat) -> Self {
        Self::from_repr(seat.activity.load(SeqCst)).unwrap_or(Self::Observing)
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

#[derive(Clone, Copy, PartialEq)]
pub enum WorkerState {
    NotPreloaded,
    Busy(Activity),
    Standby,
    Off,
    NotRunning,
    Waiting,
    Idle,
}

impl WorkerState {
    pub fn name(self) -> &'static str {
        match self {
            Self::NotPreloaded => "not preloaded",
            Self::Busy(activity) => activity.into(),
            Self::Standby => "standby",
            Self::Off => "off",
            Self::NotRunning => "not running",
            Self::Waiting => "waiting",
            Self::Idle => "idle",
        }
    }
}

pub struct Status {
    pub state: WorkerState,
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
    let state = match (board(), seat) {
        (None, _) => WorkerState::NotPreloaded,
        (_, Some(seat)) => WorkerState::Busy(Activity::at(seat)),
        _ if pg::is_standby() => WorkerState::Standby,
        _ if settings::mode() == Mode::Off => WorkerState::Off,
        (Some(board), _) if board.launcher.load(SeqCst) == 0 => WorkerState::NotRunning,
        _ if memory.waiting_for.is_some() => WorkerState::Waiting,
        _ => WorkerState::Idle,
    };
    let may_be_waiting = matches!(state, WorkerState::Waiting | WorkerState::Busy(Activity::Observing));
    Ok(Status {
        state,
        training: Course::ALL.into_iter().find_map(Course::progress),
        tuner: seat.map(|seat| seat.pid.load(SeqCst)),
        drift: memory.reviews.ended_at.map(|_| memory.watch.distance()),
        drifts: memory.drifts,
        last_look: memory.looked_at,
        last_review: memory.reviews.ended_at,
        expected_statements: memory.watch.expected().count(),
        skipped_statements: memory.reviews.skipped_statements,
        waiting_for: if may_be_waiting { memory.waiting_for } else { None },
        budget_bytes: budget::whole()?,
        used_bytes: budget::used()?,
    })
}
