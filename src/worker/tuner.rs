//! A tuner runs one cycle in one database. The process then exits, since a worker cannot disconnect. Any error ends the
//! cycle, and the next one picks up from the ledger.

use std::ffi::CStr;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use itertools::Itertools;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;
use tuning::drift::Drift;
use tuning::state::{Findings, ReviewConditions, TunerState};

use super::ledger::Ledger;
use super::listening::StandbyContact;
use super::plan::ChangePlan;
use super::review::{self, Review};
use super::shared::{NOT_WANTED, SharedState, WorkerSlot, shared};
use super::snapshot::DatabaseSnapshot;
use super::status::Activity;
use super::training_kind::TrainingKind;
use super::verification::STANDBY;
use super::{files, recovery, state};
use crate::capture::Pause;
use crate::fleet::standbys::StandbyPoll;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, guc, process, spi, transaction, version};
use crate::settings::{self, Mode};

/// These settings are pinned because a database's owner can set them for the database, and the tuner is a superuser.
const PINNED: [(&CStr, &CStr); 8] = [
    (c"role", c"none"),
    (c"session_replication_role", c"origin"),
    (c"default_transaction_isolation", c"read committed"),
    (c"synchronous_commit", c"local"),
    (c"max_parallel_maintenance_workers", c"0"),
    (c"exit_on_error", c"off"),
    (c"transform_null_equals", c"off"),
    (c"array_nulls", c"on"),
];

/// A database without traffic still gets a visit this often, to count the time that its indexes lie idle.
const LONGEST_ABSENCE: Duration = Duration::from_secs(3600);
/// A database with models of tables gets a visit after this many naptimes, since the server counts changed rows only
/// some time later.
const NAPTIMES_WITH_MODELS: u32 = 10;
/// A visit sooner than this share of a naptime after the last observation does not count as a cycle.
const SHORTEST_CYCLE: f64 = 0.7;

/// The stored state has one text for what the worker waits for. This ending marks a drop's, which each cycle finds anew.
pub const DROP_WAIT_ENDING: &str = " is dropped";

pub struct Tuner {
    pub shared: &'static SharedState,
    pub slot: &'static WorkerSlot,
    pub ledger: Ledger,
    pub state: TunerState,
    pub analysed: FxHashSet<Oid>,
    /// This is true unless the tuner has checked and found no models.
    pub has_table_models: bool,
    /// Traffic on standbys brings no tuner, so one comes every naptime.
    pub has_standbys: bool,
    /// The drops of this cycle share this poll.
    pub poll: Option<StandbyPoll>,
    pub has_unfinished_drop: bool,
    /// The status shows this if nothing else is waited for.
    pub drop_waits_for: Option<String>,
}

pub fn main(argument: u64) {
    let shared = shared().expect("workers start only when preloaded");
    let slot = &shared.slots[argument as u32 as usize];
    let launcher = (argument >> 32) as i32;
    process::on_exit(leave);
    if shared.launcher.load(SeqCst) != launcher {
        return;
    }
    slot.activity.store(Activity::Observing as u32, SeqCst);
    slot.pid.store(process::own_pid(), SeqCst);
    // A launcher that left just now did not see that pid, and so has not ended this process.
    if shared.launcher.load(SeqCst) != launcher {
        return;
    }
    let _pause = Pause::new();
    process::connect(slot.database.load(SeqCst).into());
    keep_out_of_pg_stat_statements();
    slot.naptime.store(settings::naptime().as_millis() as u64, SeqCst);
    match transaction::catching(|| visit(shared, slot)) {
        Ok(next_visit) => slot.next_visit.store(next_visit, SeqCst),
        Err(fault) if slot.is_stopped() || fault.is_cancel() => {}
        Err(fault) => Message { text: format!("stis: a cycle ended early: {}", fault.text), ..fault }.log(),
    }
}

fn keep_out_of_pg_stat_statements() {
    const TRACK: &CStr = c"pg_stat_statements.track";
    if guc::exists(TRACK) {
        process::pin(TRACK, c"none");
    }
}

pub fn leave() {
    let Some(shared) = shared() else { return };
    for holder in shared.slots.iter().map(|slot| &slot.pid).chain([&shared.builder, &shared.trainer]) {
        let _ = holder.compare_exchange(process::own_pid(), 0, SeqCst, SeqCst);
    }
}

/// Returns `WorkerSlot::next_visit`.
fn visit(shared: &'static SharedState, slot: &'static WorkerSlot) -> PgResult<u64> {
    let (ledger, is_read_only) = transaction::run(|| {
        sandbox::NEUTRAL_SETTINGS.iter().chain(&PINNED).for_each(|(name, value)| process::pin(name, value));
        if let Some(name) = version::TRANSACTION_TIMEOUT {
            process::pin(name, c"0");
        }
        (Ledger::find(), spi::single("SELECT current_setting('transaction_read_only')::bool", &[]).unwrap_or(false))
    });
    if is_read_only {
        slot.requester.store(0, SeqCst);
        return Ok(longest_absence().as_millis() as u64);
    }
    let Some(ledger) = ledger else {
        slot.requester.store(0, SeqCst);
        files::remove_all(pg::current_database());
        return Ok(if recovery::sweep_without_ledger()? { NOT_WANTED } else { 0 });
    };
    let mut tuner = Tuner {
        shared,
        slot,
        ledger,
        state: state::load(),
        analysed: FxHashSet::default(),
        has_table_models: true,
        has_standbys: false,
        poll: None,
        has_unfinished_drop: false,
        drop_waits_for: None,
    };
    if let role @ 1.. = slot.requester.load(SeqCst) {
        tuner.state.request(role);
        state::save(&tuner.state)?;
        slot.requester.store(0, SeqCst);
    }
    process::limit_lock_waits(tuner.old_age());

    let is_done = tuner.recover()?;
    if settings::mode() == Mode::Off {
        TrainingKind::ALL.into_iter().for_each(TrainingKind::cancel);
        tuner.state.requests.clear();
        tuner.state.waiting_for = None;
        state::save(&tuner.state)?;
        return Ok(if is_done && !tuner.has_unfinished_drop { NOT_WANTED } else { 0 });
    }
    let has_acted = tuner.cycle()?;
    let waiting_for = tuner.state.waiting_for.take().filter(|what| !what.ends_with(DROP_WAIT_ENDING));
    tuner.state.waiting_for = waiting_for.or(tuner.drop_waits_for.take());
    state::save(&tuner.state)?;
    let is_unfinished = !is_done || tuner.has_unfinished_drop || has_acted || !tuner.state.requests.is_empty();
    let for_models = tuner.has_table_models.then(|| settings::naptime() * NAPTIMES_WITH_MODELS);
    let absence = tuner
        .time_to_training()
        .into_iter()
        .chain(for_models)
        .chain(tuner.has_standbys.then(settings::naptime))
        .fold(longest_absence(), Duration::min)
        .max(settings::naptime());
    Ok(if is_unfinished { 0 } else { absence.as_millis() as u64 })
}

fn longest_absence() -> Duration {
    settings::half_life().min(LONGEST_ABSENCE).max(settings::naptime())
}

impl Tuner {
    /// Returns whether there is more to do soon.
    fn cycle(&mut self) -> PgResult<bool> {
        let contact = self.listen_to_standbys()?;
        let has_standby = !matches!(contact, StandbyContact::All { is_any_unseen: false });
        let snapshot = transaction::run(|| DatabaseSnapshot::take(&self.state.standbys, has_standby))?;
        self.collect_index_model()?;
        self.collect_other_model()?;
        if self.retire_unsafe(&snapshot)? {
            return Ok(true);
        }
        // Nothing may be dropped, so an index that did harm could not be reverted either.
        if let StandbyContact::WaitingFor(what) = contact {
            self.state.waiting_for = Some(what);
            return self.train_other_models(&snapshot).map(|()| false);
        }
        transaction::run(|| self.observe(&snapshot));
        state::save(&self.state)?;
        if self.verify(&snapshot)? || self.retire_idle(&snapshot)? {
            return Ok(true);
        }
        let is_requested = !self.state.requests.is_empty();
        let blocklist = transaction::run(|| self.ledger.blocklist());
        let conditions = ReviewConditions {
            time: pg::clock(),
            naptime: settings::naptime().as_micros() as i64,
            catalog: rustc_hash::FxBuildHasher.hash_one((snapshot.signature, &blocklist)),
            budget_bytes: snapshot.budget_bytes,
            is_over_budget: self.state.is_over_budget(snapshot.used_bytes, snapshot.budget_bytes),
        };
        let Some(drift) = self.state.drift(conditions) else {
            self.state.clear_waiting();
            self.train_if_due(&snapshot, &blocklist)?;
            return self.train_other_models(&snapshot).map(|()| false);
        };
        let may_act = is_requested || settings::mode() == Mode::Auto;
        self.state.waiting_for = if may_act { transaction::run(|| self.obstacle(is_requested)) } else { None };
        if self.state.waiting_for.is_some() {
            return Ok(false);
        }

        let requesters = self.state.requests.iter().copied().map(Oid::from).collect_vec();
        self.state.start_review(conditions.time);
        state::save(&self.state)?;
        let mut plan = self.review(&snapshot, blocklist, &requesters, drift, conditions)?;
        let review_again_in = plan.review_again_in;
        if snapshot.has_standby {
            // A statement on a standby can only gain from a wider index.
            for retirement in plan.retirements.extract_if(.., |it| it.is_for_room || !it.is_covered).collect_vec() {
                self.advise_drop(&retirement.index, &format!("{} {STANDBY}", retirement.reason));
            }
        }
        let blocker = if may_act {
            self.carry_out(plan, is_requested)?
        } else {
            self.advise_plan(plan);
            None
        };
        match blocker {
            None => self.state.finish_review(review_again_in),
            Some(_) => self.state.waiting_for = blocker,
        }
        self.state.blocked_since = None;
        Ok(false)
    }

    /// The caller must be in a transaction.
    fn observe(&mut self, snapshot: &DatabaseSnapshot) {
        let now = pg::clock();
        let naptime = settings::naptime().as_secs_f64();
        let seconds = self.state.observed_at.map_or(naptime, |then| (now - then).abs() as f64 / 1e6);
        if seconds < naptime * SHORTEST_CYCLE {
            return;
        }
        self.state.observed_at = Some(now);
        let totals = snapshot.entries.iter().map(|(&id, entry)| (id, entry.total)).collect();
        let deltas = self.state.tracker.observe(&totals, seconds, settings::expiry().as_secs_f64() / naptime);
        self.state.trials.iter_mut().for_each(|trial| trial.observe(&deltas, seconds));
        // A longer gap is one in which the server was down, or the worker off.
        let observed_seconds = seconds.min(2.0 * longest_absence().as_secs_f64());
        self.state.tables.observe(snapshot.tables.iter().copied(), observed_seconds);
        self.count_scans(&snapshot.own, observed_seconds);
        self.state.record_drift(now);
    }

    fn review(
        &mut self,
        snapshot: &DatabaseSnapshot,
        blocklist: super::ledger::Blocklist,
        requesters: &[Oid],
        drift: Drift,
        conditions: ReviewConditions,
    ) -> PgResult<ChangePlan> {
        self.set_activity(Activity::Reviewing);
        let start = Instant::now();
        let rows = transaction::run(|| self.ledger.rows());
        process::show_activity(&format!("stis: reviewing the indexes, because {}", drift.description()));
        let (plan, findings) = transaction::run(|| {
            sandbox::leave_no_statistics();
            let under = |budget_bytes| {
                let review =
                    Review::run(review::prepare(snapshot, &self.state, &blocklist, requesters, budget_bytes)?)?;
                PgResult::Ok((review.plan(drift, &rows), review.findings()))
            };
            // A small excess is no reason for a change, but a change that is made anyway ends it.
            let DatabaseSnapshot { used_bytes, budget_bytes, .. } = *snapshot;
            if used_bytes > budget_bytes && !conditions.is_over_budget {
                let lenient = under(used_bytes)?;
                if lenient.0.builds.is_empty() {
                    return Ok(lenient);
                }
            }
            under(budget_bytes)
        })?;
        for index in &snapshot.own {
            let users = plan.users.get(&index.oid).into_iter().flatten();
            self.state.indexes.entry(index.name.clone()).or_default().serves.extend(users);
        }
        let has_changes = !plan.builds.is_empty() || !plan.retirements.is_empty();
        let milliseconds = start.elapsed().as_secs_f64() * 1000.0;
        self.state.record_findings(conditions, Findings { milliseconds, has_changes, ..findings });
        self.state.tracker.record_headroom(&plan.headroom);
        Message::plain(format!("stis: reviewed in {milliseconds:.0} ms, because {}", drift.description())).debug();
        Ok(plan)
    }

    fn advise_plan(&mut self, plan: ChangePlan) {
        for build in plan.builds {
            self.advise(build.index.table.into(), None, &build.index.definition(), build.decision);
        }
        plan.retirements.iter().for_each(|it| self.advise_drop(&it.index, &it.reason));
    }
}
