//! Reports what the worker is doing in this database.

use std::sync::atomic::Ordering::SeqCst;

use schedule::jobs::JobPriority;
use traffic::Microseconds;

use super::shared::{WorkerSlot, shared};
use super::state;
use super::training_kind::TrainingKind;
use crate::advise::budget;
use crate::pg;
use crate::pg::sandbox::PgResult;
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
    pub fn at(slot: &WorkerSlot) -> Self {
        Self::from_repr(slot.activity.load(SeqCst)).unwrap_or(Self::Observing)
    }

    /// Returns the priority of long work that a more urgent job may cut short. With two slots, a build never has to be
    /// cut short.
    pub fn priority(self) -> Option<JobPriority> {
        match self {
            Self::Reviewing => Some(JobPriority::Tuning),
            Self::Sampling => Some(JobPriority::IndexTraining),
            Self::SamplingTable => Some(JobPriority::OtherTraining),
            Self::Observing | Self::Building | Self::Dropping => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum WorkerPhase {
    NotPreloaded,
    Busy(Activity),
    Standby,
    Off,
    NotRunning,
    Waiting,
    Idle,
}

impl WorkerPhase {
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
    pub phase: WorkerPhase,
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

pub fn read() -> PgResult<Status> {
    let slot = shared().and_then(|shared| shared.slot_in(pg::current_database()));
    let state = state::load();
    let phase = match (shared(), slot) {
        (None, _) => WorkerPhase::NotPreloaded,
        (_, Some(slot)) => WorkerPhase::Busy(Activity::at(slot)),
        _ if pg::is_standby() => WorkerPhase::Standby,
        _ if settings::mode() == Mode::Off => WorkerPhase::Off,
        (Some(shared), _) if shared.launcher.load(SeqCst) == 0 => WorkerPhase::NotRunning,
        _ if state.waiting_for.is_some() => WorkerPhase::Waiting,
        _ => WorkerPhase::Idle,
    };
    let may_be_waiting = matches!(phase, WorkerPhase::Waiting | WorkerPhase::Busy(Activity::Observing));
    Ok(Status {
        phase,
        training: TrainingKind::ALL.into_iter().find_map(TrainingKind::progress),
        tuner: slot.map(|slot| slot.pid.load(SeqCst)),
        drift: state.reviews.ended_at.map(|_| state.tracker.distance()),
        drifts: state.drifts,
        last_look: state.observed_at,
        last_review: state.reviews.ended_at,
        expected_statements: state.tracker.expected().count(),
        skipped_statements: state.reviews.skipped_statements,
        waiting_for: if may_be_waiting { state.waiting_for } else { None },
        budget_bytes: budget::whole()?,
        used_bytes: budget::used()?,
    })
}
