//! What the worker is doing in this database.

use std::sync::atomic::Ordering::SeqCst;

use traffic::Microseconds;

use super::board::board;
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
}

pub fn read() -> Outcome<Status> {
    let (seat, memory) = (board().and_then(|board| board.seat_in(pg::current_database())), memory::load());
    let activity = match (board(), seat) {
        (None, _) => "not preloaded",
        (_, Some(seat)) => {
            ["observing", "reviewing", "building", "dropping", "sampling"][seat.activity.load(SeqCst) as usize]
        }
        _ if pg::is_standby() => "standby",
        _ if settings::mode() == Mode::Off => "off",
        (Some(board), _) if board.launcher.load(SeqCst) == 0 => "not running",
        _ if memory.waiting_for.is_some() => "waiting",
        _ => "idle",
    };
    Ok(Status {
        activity,
        training: super::training::progress(),
        tuner: seat.map(|seat| seat.pid.load(SeqCst)),
        drift: memory.reviews.ended_at.map(|_| memory.watch.distance()),
        last_look: memory.looked_at,
        last_review: memory.reviews.ended_at,
        expected_statements: memory.watch.expected().count(),
        skipped_statements: memory.reviews.skipped_statements,
        waiting_for: memory.waiting_for.filter(|_| activity == "waiting" || activity == "observing"),
        budget_bytes: advise::default_budget()?,
        used_bytes: sandbox::neutral(pg::current_role(), || Ok(owned::bytes_with_prefix(&owned::all())))?,
    })
}
