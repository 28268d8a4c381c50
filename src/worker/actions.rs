//! Builds and drops indexes. Each action is written down first, and done under a lock that keeps out only other DDL.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::SeqCst;

use itertools::Itertools;
use pgrx::pg_sys::Oid;

use super::dropping::{self, Delay, DropProgress};
use super::ledger::{Action, Decision, IndexState, Intent};
use super::obstacles;
use super::owned::{self, Owned};
use super::plan::{ChangePlan, PlannedBuild};
use super::retirement::Retirement;
use super::status::Activity;
use super::tuner::{DROP_WAIT_ENDING, Tuner};
use super::{events, state};
use crate::advise::index_name;
use crate::pg::classes::Classes;
use crate::pg::locks::SessionLock;
use crate::pg::node::Memory;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{catalog, process, spi, text, transaction};
use crate::whatif::Definition;

/// A build gives up on a transaction that stays open for this many times the age at which it counts as old.
const WAITS_IN_A_BUILD: u32 = 20;

/// Says why a step was not taken, or is `None` if it was.
type Obstacle = Option<String>;

impl Tuner {
    /// Returns why a part of the plan was left undone.
    pub fn carry_out(&mut self, plan: ChangePlan, is_requested: bool) -> PgResult<Obstacle> {
        let (mut superseded, mut idle): (Vec<_>, Vec<_>) =
            plan.retirements.into_iter().partition(|it| it.awaits_successor);
        let mut free = plan.free_bytes;
        let mut blocker = None;
        idle.reverse();
        let rivals = plan.builds.iter().flat_map(|build| build.decision.statements.clone()).collect_vec();
        for build in &plan.builds {
            let mut trial = build.trial.clone();
            for &(table, bytes) in &build.tables {
                if let Some(obstacle) = transaction::run(|| self.obstacle(is_requested)) {
                    return Ok(Some(obstacle));
                }
                let lock =
                    transaction::run(|| obstacles::before_build(table, bytes, build.milliseconds(bytes), is_requested));
                let _lock = match lock {
                    Ok(lock) => lock,
                    Err(obstacle) => {
                        blocker = Some(obstacle);
                        continue;
                    }
                };
                while free < bytes as i64
                    && let Some(victim) = idle.pop()
                {
                    if self.retire(&victim, rivals.clone())? {
                        free += victim.index.bytes as i64;
                    }
                }

                if free + superseded.iter().map(|it| it.index.bytes as i64).sum::<i64>() < bytes as i64 {
                    blocker = Some("room in the budget".into());
                } else if let Some(built) = self.build(build, table, &mut trial)? {
                    free -= built as i64;
                } else {
                    blocker = Some("another try at a build that failed".into());
                }
            }
        }
        if blocker.is_some() {
            superseded.clear();
        }
        for victim in idle.iter().rev().chain(&superseded) {
            let is_due = !victim.is_for_room || free < 0 && blocker.is_none();
            if is_due && self.retire(victim, rivals.clone())? {
                free += victim.index.bytes as i64;
            }
        }
        Ok(blocker)
    }

    /// Returns the index's size, or `None` if it is no longer right to build it. The caller has locked the table.
    fn build(
        &mut self,
        build: &PlannedBuild,
        table: Oid,
        trial: &mut Option<tuning::trial::Trial>,
    ) -> PgResult<Option<u64>> {
        let Some((name, ddl)) = transaction::run(|| self.write_intent(build, table)) else { return Ok(None) };
        self.state.trials.retain(|other| other.saved_ms_per_second.is_none() || !build.disturbs(other));
        if let Some(trial) = trial {
            self.state
                .trials
                .retain(|earlier| trial.indexes.first().is_none_or(|first| !earlier.indexes.contains(first)));
            trial.indexes.push(name.clone());
            self.state.trials.push(trial.clone());
        }
        self.state.tracker.record_change(build.affected.iter().copied());
        self.state.indexes.entry(name.clone()).or_default().serves.extend(&build.decision.statements);
        state::save(&self.state)?;

        self.set_activity(Activity::Building);
        process::limit_lock_waits(self.old_age() * WAITS_IN_A_BUILD);
        events::mark_next_index();
        if let Err(fault) = transaction::run_alone(&ddl) {
            // Anyone can read the history, and a message about data may quote it.
            let cause = if fault.is_about_data() { "see the server's log" } else { &fault.text };
            let stop = self.slot.reason_for_stop();
            let reason = stop.map_or(format!("The build failed: {cause}."), |it| format!("The build stopped: {it}."));
            transaction::run(|| self.abandon(&name, &reason));
            return Err(fault);
        }
        self.finish_build(&name, table, build.index.has_expression())?;
        let size = || spi::single::<i64>("SELECT pg_relation_size(to_regclass($1))", &[&name]);
        Ok(transaction::run(size).map(|bytes| bytes as u64))
    }

    /// Returns the index's full name and its DDL. The table may have changed since the review, so it is checked again.
    fn write_intent(&self, build: &PlannedBuild, table: Oid) -> Option<(String, String)> {
        // An index that someone has just dropped must be on record first, or this could be its replacement.
        if self.ledger.misses_an_index() {
            return None;
        }
        let row = catalog::relation(table)?;
        let resolve = || Ok(Definition::of(&build.index, table, &Classes::load(), &Memory::new())?.hazards.is_empty());
        if !sandbox::neutral(row.relowner, resolve).unwrap_or(false) {
            return None;
        }
        // The random suffix avoids any name that a user or a restore is about to take.
        let name = index_name(&row, &build.index, &format!("{:06x}", fastrand::u32(..1 << 24)))?;
        let full_name = catalog::qualified(row.relnamespace, &name);
        let definition = build.index.definition();
        self.ledger.intend(&Intent {
            name: &full_name,
            table,
            family: build.index.table.into(),
            definition: &definition,
            leading_key: build.leading_key.as_deref(),
            gain: build.gain,
        });
        self.ledger.record(
            &full_name,
            IndexState::Building,
            &Decision { action: Action::Start, ..build.decision.clone() },
        );

        let tablespace = "SELECT spcname::text FROM pg_tablespace WHERE oid = $1";
        let tablespace: Option<String> = spi::single(tablespace, &[&row.reltablespace]);
        process::pin(c"default_tablespace", &text::encode(&tablespace.unwrap_or_default()));
        let (name, table) = (text::quote_identifier(&name), catalog::relation_name(table)?);
        Some((full_name, format!("CREATE INDEX CONCURRENTLY {name} ON {table} {definition}")))
    }

    fn finish_build(&mut self, name: &str, table: Oid, has_expressions: bool) -> PgResult<()> {
        if self.analysed.insert(table) || has_expressions {
            let table = transaction::run(|| catalog::relation_name(table)).unwrap_or_default();
            self.tolerate(transaction::run_alone(&format!("ANALYZE {table}")))?;
        }
        let (state, reason) = match self.state.trials.iter().any(|trial| trial.indexes.iter().any(|it| it == name)) {
            true => (IndexState::Trial, "Built, and now on trial."),
            false => (IndexState::Active, "Built."),
        };
        transaction::run(|| self.ledger.record(name, state, &Decision::new(Action::Create, reason)));
        Ok(())
    }

    /// Returns `false` if the table is locked, or the index is no longer the worker's.
    pub fn finish_interrupted_build(&mut self, index: &Owned) -> PgResult<bool> {
        let Some(_lock) = SessionLock::against_changes(index.table) else { return Ok(false) };
        let is_own = transaction::run(|| owned::is_own(index.oid));
        if is_own {
            self.finish_build(&index.name, index.table, true)?;
        }
        Ok(is_own)
    }

    /// The caller must be in a transaction.
    pub fn abandon(&self, name: &str, reason: &str) {
        if self.ledger.decide(name, IndexState::Dropping, &Decision::new(Action::Abandon, reason)) {
            self.ledger.back_off(name);
        }
    }

    /// Returns whether the index is out of use.
    pub fn retire(&mut self, retirement: &Retirement, rivals: Vec<tuning::StatementId>) -> PgResult<bool> {
        let Retirement { index, reason, .. } = retirement;
        // A drop that had to wait could come long after the traffic that it was decided on.
        let Some(_lock) = SessionLock::against_changes(index.table) else { return Ok(false) };
        let served = self.state.indexes.get(&index.name).map(|it| it.serves.clone()).unwrap_or_default();
        if retirement.is_for_room || !served.iter().all(|&id| self.state.tracker.is_expected(id)) {
            self.state.tracker.record_drop(rivals);
        }
        self.state.tracker.record_change(served);
        state::save(&self.state)?;
        transaction::run(|| {
            self.ledger.decide(&index.name, IndexState::Dropping, &Decision::new(Action::Drop, reason))
        });
        self.finish_drop(index)
    }

    /// Carries out the ledger's decision to drop the index, as far as is possible now. Returns whether the index is out
    /// of use.
    pub fn finish_drop(&mut self, index: &Owned) -> PgResult<bool> {
        self.set_activity(Activity::Dropping);
        if let Some(known) = self.state.indexes.get(&index.name) {
            self.state.trials.iter_mut().for_each(|trial| trial.excuse(&known.serves));
        }
        let old = self.old_age();
        let poll = &mut self.poll;
        let progress = transaction::catching(|| dropping::advance(index, old, poll));
        let progress = self.tolerate(progress)?.unwrap_or(DropProgress::Blocked);
        transaction::run(|| match &progress {
            DropProgress::Gone => {
                self.ledger.publish_once(&index.name);
                self.ledger.close(&index.name);
            }
            DropProgress::OutOfUse(_) => self.ledger.publish_once(&index.name),
            DropProgress::Spared if owned::is_own(index.oid) => {
                owned::release(index.oid);
                self.ledger.record(
                    &index.name,
                    IndexState::Kept,
                    &Decision::new(Action::Keep, "Something has come to rely on it."),
                );
            }
            DropProgress::Spared | DropProgress::Blocked => {}
        });
        match progress {
            DropProgress::Blocked => {
                self.has_unfinished_drop = true;
                return Ok(false);
            }
            DropProgress::OutOfUse(Delay { what, is_open_ended }) => {
                self.has_unfinished_drop |= !is_open_ended;
                self.drop_waits_for = Some(format!("{what}, before {}{DROP_WAIT_ENDING}", index.name));
            }
            DropProgress::Spared => return Ok(false),
            DropProgress::Gone => {}
        }
        Ok(true)
    }

    /// Puts in the history what the worker would do, once.
    pub fn advise(&mut self, table: Oid, index: Option<&str>, definition: &str, decision: Decision) {
        const MOST_REMEMBERED: usize = 10_000;
        if self.state.advised.len() >= MOST_REMEMBERED {
            self.state.advised.clear();
        }
        if self.state.advised.insert(rustc_hash::FxBuildHasher.hash_one((table.to_u32(), index, definition))) {
            transaction::run(|| {
                self.ledger.advise(table, index, definition, &Decision { action: Action::Advise, ..decision })
            });
        }
    }

    pub fn advise_drop(&mut self, index: &Owned, reason: &str) {
        self.advise(
            index.table,
            Some(&index.name),
            "",
            Decision::new(Action::Advise, format!("It could be dropped. {reason}")),
        );
    }

    /// Logs a failure that need not end the cycle. A cancel still does.
    fn tolerate<T>(&self, outcome: PgResult<T>) -> PgResult<Option<T>> {
        match outcome {
            Err(fault) if !fault.is_cancel() => {
                Message { text: format!("stis goes on after an error: {}", fault.text), ..fault }.log();
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub fn set_activity(&self, activity: Activity) {
        self.slot.activity.store(activity as u32, SeqCst);
    }
}
