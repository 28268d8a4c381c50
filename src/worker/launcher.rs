//! Starts a tuner where a database needs one, and stops it when it is in anyone's way. The server does that only for
//! autovacuum, and a running build cannot check for itself.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::sys::signal::Signal;
use pgrx::pg_sys::Oid;
use schedule::jobs::{self, JobPriority};

use super::files;
use super::shared::{LauncherRequest, NOT_WANTED, SLOTS, SharedState, Stop, WorkerSlot, shared};
use super::status::Activity;
use super::training_queue::TrainingQueue;
use crate::pg::process::{self, Child};
use crate::pg::report::Message;
use crate::pg::{self, locks, transaction};
use crate::queue::journal;
use crate::{capture, settings};

/// A running tuner is checked on at this interval.
const SUPERVISION_INTERVAL: Duration = Duration::from_millis(40);
/// A tuner that was cut short may have left an invalid index, so the next comes after this long at most.
const RETRY: Duration = Duration::from_secs(5);

struct Schedule {
    /// From this time on, new traffic brings a tuner.
    next_check: Instant,
    /// At this time a tuner comes even without traffic.
    next_visit: Option<Instant>,
    naptime: Option<Duration>,
    /// This is set if the database has the extension, and the mode is not off.
    is_enabled: bool,
    activity: u64,
    requesters: VecDeque<Oid>,
    has_revert: bool,
}

struct Launcher {
    shared: &'static SharedState,
    schedules: BTreeMap<u32, Schedule>,
    next_listing: Instant,
    tuners: [Option<Child>; SLOTS],

    trainings: TrainingQueue,
    is_short_of_workers: bool,
}

pub fn main(_: u64) {
    let shared = shared().expect("workers start only when preloaded");
    process::on_exit(leave);
    process::connect(Oid::INVALID);
    while shared.slots.iter().any(|slot| slot.pid.load(SeqCst) != 0) {
        process::wait(SUPERVISION_INTERVAL);
    }
    shared.launcher.store(process::own_pid(), SeqCst);
    let mut launcher = Launcher {
        shared,
        schedules: BTreeMap::new(),
        next_listing: Instant::now(),
        tuners: Default::default(),
        trainings: TrainingQueue::default(),
        is_short_of_workers: false,
    };
    loop {
        let before = settings::worker_signature();
        if process::reload_settings() && settings::worker_signature() != before {
            shared.post(Oid::INVALID, LauncherRequest::Restart);
        }
        launcher.collect_tuners();
        launcher.read_requests();
        launcher.start_tuners();
        launcher.make_way();
        launcher.trainings.advance();
        launcher.supervise_tuners();
        process::wait(launcher.time_to_sleep());
    }
}

/// Ends the tuners when the launcher exits, since none may run unsupervised.
fn leave() {
    if let Some(shared) = shared() {
        shared.launcher.store(0, SeqCst);
        shared.slots.iter().for_each(|slot| process::signal(slot.pid.load(SeqCst), Signal::SIGTERM));
    }
}

impl Launcher {
    fn busy_slots(&self) -> impl Iterator<Item = (&'static WorkerSlot, u32)> {
        let taken = self.shared.slots.iter().zip(&self.tuners).filter(|(_, tuner)| tuner.is_some());
        taken.map(|(slot, _)| (slot, slot.database.load(SeqCst)))
    }

    fn collect_tuners(&mut self) {
        for (slot, tuner) in self.shared.slots.iter().zip(&mut self.tuners) {
            let stopped = tuner.take_if(|tuner| tuner.has_stopped());
            let database = slot.database.load(SeqCst);
            let Some(schedule) = stopped.and(self.schedules.get_mut(&database)) else { continue };
            self.trainings.look_in(database.into());
            let requester = Oid::from(slot.requester.load(SeqCst));
            if requester != Oid::INVALID {
                schedule.requesters.push_back(requester);
            }
            schedule.naptime = Some(Duration::from_millis(slot.naptime.load(SeqCst))).filter(|it| !it.is_zero());
            let (now, naptime) = (Instant::now(), schedule.naptime());
            let visit = match slot.next_visit.load(SeqCst) {
                NOT_WANTED => None,
                0 => Some(now + naptime.min(RETRY)),
                milliseconds => Some(now + Duration::from_millis(milliseconds)),
            };
            // A request may have come while the tuner ran.
            schedule.next_visit = schedule.next_visit.into_iter().chain(visit).min();
            schedule.is_enabled = visit.is_some();
            schedule.next_check = schedule.next_check.min(now + naptime);
        }
    }

    fn read_requests(&mut self) {
        let requests = self.shared.take_requests();
        let now = Instant::now();
        if !requests.is_empty() || now >= self.next_listing {
            self.list_databases();
        }
        for (target, request) in requests {
            let is_meant = |database: u32| target == Oid::INVALID || target.to_u32() == database;
            for (_, schedule) in self.schedules.iter_mut().filter(|(database, _)| is_meant(**database)) {
                (schedule.next_visit, schedule.next_check) = (Some(now), now);
                schedule.has_revert |= request == LauncherRequest::Revert;
                if let LauncherRequest::Apply(role) = request
                    && !schedule.requesters.contains(&role)
                {
                    schedule.requesters.push_back(role);
                }
            }
            for (slot, _) in self.busy_slots().filter(|&(_, database)| is_meant(database)) {
                match (request, Activity::at(slot)) {
                    (LauncherRequest::Restart, _) => slot.stop(Stop::Settings as _),
                    (LauncherRequest::Revert, _) | (LauncherRequest::Apply(_), Activity::SamplingTable) => {
                        slot.stop(Stop::UrgentWork as _)
                    }
                    _ => {}
                }
            }
        }
    }

    /// Each database gets one visit in any case, since a crash or a copy may have left work in it.
    fn list_databases(&mut self) {
        let databases = transaction::run(process::databases);
        let now = Instant::now();
        let mut known = std::mem::take(&mut self.schedules);
        for database in databases.into_iter().map(Oid::to_u32) {
            let new = Schedule {
                next_check: now,
                next_visit: Some(now),
                is_enabled: true,
                naptime: None,
                activity: 0,
                requesters: VecDeque::new(),
                has_revert: false,
            };
            self.schedules.insert(database, known.remove(&database).unwrap_or(new));
        }
        known.into_keys().for_each(|database| files::remove_all(database.into()));
        self.next_listing = now + settings::naptime();
    }

    /// Returns the databases that are due and have no tuner, the one that has waited longest first.
    fn due(&self, now: Instant) -> Vec<(u32, &Schedule)> {
        let busy = self.busy_slots().map(|(_, database)| database).collect_vec();
        let due = self
            .schedules
            .iter()
            .filter(|(database, it)| !busy.contains(database) && it.due().is_some_and(|due| due <= now));
        due.map(|(&database, it)| (database, it)).sorted_by_key(|(_, it)| it.due()).collect()
    }

    fn start_tuners(&mut self) {
        let now = Instant::now();
        if self.tuners.iter().all(Option::is_some) || self.due(now).is_empty() {
            return;
        }
        let activity = activity_by_database();
        let calls = |database: u32| activity.get(&database).copied().unwrap_or(0);
        for (&database, it) in &mut self.schedules {
            if it.next_check <= now && calls(database) == it.activity {
                it.next_check = now + it.naptime();
            }
        }
        while let Some(place) = self.tuners.iter().position(Option::is_none) {
            let Some(database) = jobs::next(self.due(now).into_iter().map(|(database, it)| (database, it.priority())))
            else {
                return;
            };
            let Some(schedule) = self.schedules.get_mut(&database) else { return };
            let (calls, naptime) = (calls(database), schedule.naptime());
            if schedule.next_check <= now {
                schedule.next_check = now + naptime;
            }
            let slot = &self.shared.slots[place];
            slot.database.store(database, SeqCst);
            slot.requester.store(schedule.requesters.front().map_or(0, |role| role.to_u32()), SeqCst);
            slot.stopped_for.store(0, SeqCst);
            slot.deadline.store(0, SeqCst);
            slot.naptime.store(0, SeqCst);
            slot.next_visit.store(0, SeqCst);
            if !locks::is_database_claimed(database.into()) {
                let argument = (process::own_pid() as u64) << 32 | place as u64;
                self.tuners[place] = Child::start(process::describe("stis tuner", "stis_tuner_main"), argument);
                let was_short = std::mem::replace(&mut self.is_short_of_workers, self.tuners[place].is_none());
                if self.is_short_of_workers && !was_short {
                    let fault = Message::plain("stis cannot start a tuner: no background worker is free");
                    fault.hint("Raise max_worker_processes.").log();
                }
            }
            if self.tuners[place].is_some() {
                schedule.requesters.pop_front();
                (schedule.activity, schedule.has_revert) = (calls, false);
                schedule.next_visit = (!schedule.requesters.is_empty()).then_some(now);
            } else {
                schedule.next_visit = Some(now + naptime.min(RETRY));
            }
        }
    }

    /// Frees a slot for what a user is waiting for. Routine tuning waits its turn, or no long job would ever end.
    fn make_way(&self) {
        if self.tuners.iter().any(Option::is_none) || self.busy_slots().any(|(slot, _)| slot.is_stopped()) {
            return;
        }
        let waiting = self
            .due(Instant::now())
            .into_iter()
            .map(|(_, it)| it.priority())
            .min()
            .filter(|&it| it < JobPriority::Tuning);
        let running = self
            .busy_slots()
            .filter_map(|(slot, _)| Some((Activity::at(slot).priority()?, slot)))
            .max_by_key(|it| it.0);
        if let Some(waiting) = waiting
            && let Some((priority, slot)) = running
            && waiting.displaces(priority)
        {
            slot.stop(Stop::UrgentWork as _);
        }
    }

    fn supervise_tuners(&self) {
        for (slot, database) in self.busy_slots() {
            let (pid, deadline) = (slot.pid.load(SeqCst), slot.deadline.load(SeqCst));
            let waiters = locks::waiters().into_iter().filter(|&waiter| waiter != pid).collect_vec();
            let is_blocked = |waiter: &i32| locks::blocks(pid, *waiter);
            if pid == 0 {
                continue;
            }
            if locks::is_database_claimed(database.into()) {
                slot.stop(Stop::Database as _);
            } else if deadline != 0 && pg::clock() >= deadline {
                slot.deadline.store(0, SeqCst);
                slot.stop(Stop::Window as _);
            } else if !waiters.is_empty()
                && let Some(waiter) = transaction::run(|| waiters.into_iter().find(is_blocked))
            {
                slot.stop(waiter);
            }
        }
    }

    fn time_to_sleep(&self) -> Duration {
        let due = self.schedules.values().filter_map(Schedule::due).fold(self.next_listing, Instant::min);
        if self.busy_slots().next().is_some() {
            SUPERVISION_INTERVAL
        } else {
            due.saturating_duration_since(Instant::now())
        }
    }
}

impl Schedule {
    fn naptime(&self) -> Duration {
        self.naptime.unwrap_or_else(settings::naptime)
    }

    fn priority(&self) -> JobPriority {
        match (self.has_revert, self.requesters.is_empty()) {
            (true, _) => JobPriority::Revert,
            (false, false) => JobPriority::Request,
            (false, true) => JobPriority::Tuning,
        }
    }

    fn due(&self) -> Option<Instant> {
        self.next_visit.into_iter().chain(self.is_enabled.then_some(self.next_check)).min()
    }
}

fn activity_by_database() -> std::collections::HashMap<u32, u64> {
    capture::store().iter().flat_map(|store| store.activity()).chain(journal::activity()).into_grouping_map().sum()
}
