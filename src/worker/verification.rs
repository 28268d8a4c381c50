//! Keeps what helped, reverts what hurt or went unused, and retires what is unsafe or has long had no use.

use std::collections::BTreeMap;

use itertools::Itertools;
use pgrx::pg_sys::Oid;
use tuning::StatementId;
use tuning::trial::{Figures, Verdict};

use super::ledger::{Action, BLOCKING_PENALTY, Decision, Gain, IndexState};
use super::owned::{self, Owned};
use super::retirement::Retirement;
use super::snapshot::DatabaseSnapshot;
use super::tuner::Tuner;
use super::{obstacles, state};
use crate::advise::rounded;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{spi, transaction};
use crate::settings::{self, Mode};

const EMPTY_INDEX_BYTES: u64 = 80 << 10;
pub const STANDBY: &str = "A standby may be using it.";

impl Tuner {
    /// The caller must be in a transaction.
    pub fn count_scans(&mut self, own: &[Owned], seconds: f64) {
        self.state.indexes.retain(|name, _| own.iter().any(|index| index.name == *name));
        let mut new_scans = Vec::new();
        for index in own {
            let known = self.state.indexes.entry(index.name.clone()).or_default();
            let before = std::mem::replace(&mut known.scans, index.scans);
            // A count that fell was reset.
            let scans = index.scans.checked_sub(before).unwrap_or(index.scans);
            known.idle_seconds = if scans > 0 { 0.0 } else { known.idle_seconds + seconds };
            if scans > 0 {
                new_scans.push((index.name.clone(), scans as i64));
            }
        }
        if !new_scans.is_empty() {
            self.ledger.record_scans(new_scans);
        }
    }

    /// Judges the running trials. Returns whether an index was dropped.
    pub fn verify(&mut self, snapshot: &DatabaseSnapshot) -> PgResult<bool> {
        let members =
            |names: &[String]| snapshot.own.iter().filter(|it| it.is_valid && names.contains(&it.name)).collect_vec();
        let now = self.state.tracker.cycle;
        let longest = settings::expiry().div_duration_f64(settings::naptime());
        self.state.trials.retain(|trial| {
            let is_over = trial.comparisons.is_empty() || f64::from(now - trial.started) > longest;
            !(members(&trial.indexes).is_empty() || trial.saved_ms_per_second.is_some() && is_over)
        });
        if self.state.trials.is_empty() {
            return Ok(false);
        }
        let timed = self.state.trials.iter().flat_map(|trial| trial.timed()).unique().collect_vec();
        let (plans, counts_scans): (BTreeMap<StatementId, Vec<Oid>>, _) = transaction::run(|| {
            let counts_scans = spi::single("SELECT current_setting('track_counts')::bool", &[]).unwrap_or(false);
            sandbox::leave_no_statistics();
            (timed.into_iter().map(|id| (id, snapshot.indexes_in_plans(id))).collect(), counts_scans)
        });
        let groups = self.state.trials.iter().map(|trial| members(&trial.indexes)).collect_vec();
        let has = |plan: &[Oid], group: &[&Owned]| group.iter().any(|index| plan.contains(&index.oid));
        let mut verdicts = Vec::new();
        for (trial, group) in self.state.trials.iter_mut().zip(&groups) {
            let share = |plan: &[Oid]| 1.0 / groups.iter().filter(|other| has(plan, other)).count() as f64;
            let users: BTreeMap<_, _> =
                plans.iter().filter(|it| has(it.1, group)).map(|(&id, plan)| (id, share(plan))).collect();
            let is_scanned = group.iter().any(|index| index.scans > 0) || !counts_scans && !users.is_empty();
            if let Some(verdict) = trial.judge(now, &users, is_scanned) {
                let affected = trial.comparisons.keys().copied().collect_vec();
                verdicts.push((group, verdict, trial.saved_ms_per_second, affected));
            }
        }

        let mut has_dropped = false;
        for (group, verdict, saved, affected) in verdicts {
            if matches!(verdict, Verdict::Helped(Some(_))) {
                self.state.training.want(true);
            }
            if verdict == Verdict::Unused && snapshot.has_standby {
                group
                    .iter()
                    .for_each(|index| self.advise_drop(index, &format!("No statement here uses it. {STANDBY}")));
                self.state.trials.retain(|trial| !trial.indexes.contains(&group[0].name));
            } else if self.record_verdict(group, verdict, saved) {
                self.state.tracker.record_change(affected);
                state::save(&self.state)?;
                for index in group {
                    has_dropped |= self.finish_drop(index)?;
                }
            }
        }
        Ok(has_dropped)
    }

    /// Returns whether the index is to go.
    fn record_verdict(&self, group: &[&Owned], verdict: Verdict, saved_ms_per_second: Option<f64>) -> bool {
        let (figures, reason, penalty) = explain(verdict);
        let decision = Decision {
            statements: figures.as_ref().map(|it| it.statements.clone()).unwrap_or_default(),
            milliseconds: figures.as_ref().map(|it| (it.ms_before, it.ms_after)),
            ..Decision::new(if penalty == 0 { Action::Verify } else { Action::Revert }, reason)
        };
        let saved = if penalty == 0 { saved_ms_per_second.map_or(f64::NAN, |saved| saved * 3600.0) } else { f64::NAN };
        transaction::run(|| {
            for Owned { name, .. } in group {
                if let Some(figures) = &figures {
                    self.ledger.record_gain(name, Gain(figures.ms_before / figures.ms_after, saved));
                }
                if penalty == 0 {
                    self.ledger.record(name, IndexState::Active, &decision);
                } else if self.ledger.decide(name, IndexState::Dropping, &decision) {
                    self.ledger.penalize(name, penalty);
                }
            }
        });
        penalty > 0
    }

    /// Drops the indexes that the worker would not build today: an earlier release's, and those whose table or
    /// functions have changed. Returns whether an index was dropped.
    pub fn retire_unsafe(&mut self, snapshot: &DatabaseSnapshot) -> PgResult<bool> {
        let mut has_dropped = false;
        for (index, hazard) in transaction::run(|| owned::with_hazards(snapshot.own.clone())) {
            let reason = format!("It is not safe: {hazard}.");
            if index.is_relied_on || settings::mode() == Mode::Advise || snapshot.off_limits.contains(&index.table) {
                self.advise_drop(&index, &reason);
            } else {
                has_dropped |= self.retire(&Retirement::new(&index, reason), Vec::new())?;
            }
        }
        Ok(has_dropped)
    }

    /// Drops the indexes that have had no scan for `settings::expiry`. Returns whether an index was dropped.
    pub fn retire_idle(&mut self, snapshot: &DatabaseSnapshot) -> PgResult<bool> {
        let horizon = settings::expiry().as_secs_f64();
        let is_idle = |index: &&Owned| {
            let Some(known) = self.state.indexes.get(&index.name) else { return false };
            // A partition that was made ahead of time has had no chance yet.
            (index.bytes > EMPTY_INDEX_BYTES || !index.is_on_partition)
                && known.idle_seconds > horizon
                && known.scans == index.scans
                && !known.serves.iter().any(|&id| self.state.tracker.is_awaited(id))
        };
        let free = snapshot
            .own
            .iter()
            .filter(|it| it.is_valid && !it.is_relied_on && !snapshot.off_limits.contains(&it.table));
        let mut has_dropped = false;
        for index in free.filter(is_idle).collect_vec() {
            let (span, is_open) = transaction::run(|| {
                let sql = "SELECT justify_hours($1)::text WHERE current_setting('track_counts')::bool";
                (
                    spi::single::<String>(sql, &[&settings::expiry()]),
                    obstacles::time_in_window().is_none_or(|it| !it.is_zero()),
                )
            });
            let Some(reason) = span.map(|span| format!("No statement has used it in {span}.")) else { break };
            if snapshot.has_standby {
                self.advise_drop(index, &format!("{reason} {STANDBY}"));
            } else if settings::mode() == Mode::Advise {
                self.advise_drop(index, &reason);
            } else if is_open {
                has_dropped |= self.retire(&Retirement::new(index, reason), Vec::new())?;
            }
        }
        Ok(has_dropped)
    }
}

/// Returns the verdict's figures, its reason and its penalty. The penalty is zero if the index stays.
fn explain(verdict: Verdict) -> (Option<Figures>, String, i32) {
    let timed = |figures: Figures, finding: &str, penalty| {
        let [before, after] = [figures.ms_before, figures.ms_after].map(rounded);
        let reason = format!("{finding}: from {before} to {after} ms a call, over {} calls.", figures.calls);
        (Some(figures), reason, penalty)
    };
    match verdict {
        Verdict::Helped(Some(figures)) => timed(figures, "It helps", 0),
        Verdict::Helped(None) => (None, "It is in use. There is no earlier time to compare with.".into(), 0),
        Verdict::Slower(figures) => timed(figures, "It made statements slower", BLOCKING_PENALTY),
        Verdict::SlowedOthers(figures) => timed(figures, "It helped some statements, and made others slower", 1),
        Verdict::SlowedWrites(figures) => timed(figures, "It cost the table's writes more than it saved", 1),
        Verdict::NoGain(figures) => timed(figures, "It did not help", 1),
        Verdict::Unused => (None, "The statements that it was built for do not use it.".into(), 1),
        Verdict::Unfinished(figures) => {
            let (calls, before) = (figures.calls, rounded(figures.ms_before));
            let reason = format!("It made statements slower: {calls} calls that took {before} ms each did not finish.");
            (Some(Figures { ms_after: f64::NAN, ..figures }), reason, BLOCKING_PENALTY)
        }
    }
}
