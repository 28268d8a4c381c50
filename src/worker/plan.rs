//! Turns the set that a review chose into the builds and drops that are worth doing now.

use std::collections::{BTreeMap, BTreeSet};

use advisor::search::{Choice, WORTH_A_CHANGE};
use advisor::workload::TimeCalibration;
use advisor::{Index, upkeep};
use itertools::Itertools;
use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};
use tuning::drift::Drift;
use tuning::room;
use tuning::trial::{Comparison, Trial, TrialRole};
use tuning::{Cycle, StatementId, TimingStats};

use super::ledger::{Action, Blocklist, Decision, Gain, LedgerRow};
use super::retirement::Retirement;
use super::review::Review;
use crate::advise::rounded;
use crate::pg::{self, catalog};
use crate::whatif::{Hypothetical, Scenario};

const BYSTANDERS: usize = 20;
/// For this many cycles after a statement first ran, no index is given up for it while statements that are not yet
/// expected have more than `UNPROVEN_SHARE` of the time.
const ARRIVAL_CYCLES: Cycle = 25;
const UNPROVEN_SHARE: f64 = 0.2;
/// No call is faster than this, the time to start the executor and descend an index once.
const LEAST_MS: f64 = 0.01;

#[derive(Default)]
pub struct ChangePlan {
    pub builds: Vec<PlannedBuild>,
    /// The indexes are listed in the order in which to give them up.
    pub retirements: Vec<Retirement>,
    /// This much of the budget is free. The figure is negative if the budget is overspent.
    pub free_bytes: i64,
    /// After this many cycles, a build that does not repay itself yet may do so.
    pub review_again_in: Option<Cycle>,
    /// Maps each of the worker's indexes to the statements that have it in their plans.
    pub users: FxHashMap<Oid, BTreeSet<StatementId>>,
    /// Maps each statement to the share of its time under the plan that other indexes would save.
    pub headroom: BTreeMap<StatementId, f64>,
}

pub struct PlannedBuild {
    pub index: Index,
    /// Each table comes with the index's size on it.
    pub tables: Vec<(Oid, u64)>,
    pub decision: Decision,
    pub gain: Option<Gain>,
    /// This is `None` if the index succeeds one with the same leading key, which must not be blocked.
    pub leading_key: Option<String>,
    /// There is no trial for an index that other partitions have already.
    pub trial: Option<Trial>,
    /// These statements use the index's table.
    pub affected: Vec<StatementId>,
    whole_ms: f64,
    /// The first saving is over the workload's calls, and the second over all calls observed so far.
    saves_ms: f64,
    would_have_saved_ms: f64,
}

/// Holds a statement's predicted time per call with the indexes that exist (`now`), and with those chosen (`then`).
#[derive(Clone, Copy)]
struct Times {
    now: f64,
    then: f64,
    cost_now: f64,
}

impl PlannedBuild {
    /// Returns the build time for one of the tables, given the index's size on it.
    pub fn milliseconds(&self, bytes: u64) -> f64 {
        self.whole_ms * bytes as f64 / self.bytes().max(1) as f64
    }

    pub fn disturbs(&self, trial: &Trial) -> bool {
        self.affected.iter().any(|id| trial.comparisons.contains_key(id))
    }

    pub fn bytes(&self) -> u64 {
        self.tables.iter().map(|it| it.1).sum()
    }
}

impl Review<'_> {
    /// The caller must be in the review's transaction.
    pub fn plan(&self, drift: Drift, rows: &[LedgerRow]) -> ChangePlan {
        let mut plan = ChangePlan {
            free_bytes: self.scope.budget_bytes as i64 - self.scope.snapshot.used_bytes as i64,
            ..ChangePlan::default()
        };
        let times = self.times(&mut plan.users);
        let mut seen = FxHashSet::default();
        let mut displaces = self.advice.displaces;
        for (choice, index) in self.advice.choices.iter().zip(&self.chosen) {
            let mut tables = self.scope.missing(index);
            // An index that is backed off keeps its place. Otherwise a lesser index would be built in its stead.
            let is_backed_off = |it: &mut (Oid, u64)| {
                !self.scope.is_requested() && self.scope.blocklist.is_backed_off(it.0, &choice.index)
            };
            displaces &= tables.extract_if(.., is_backed_off).count() == 0;
            // Statements may name a partition as well as its parent.
            tables.retain(|&(table, _)| seen.insert((table, choice.index.definition())));
            if !tables.is_empty() {
                plan.builds.push(self.build(choice, index, tables, &times, drift));
            }
        }
        let total_ms: f64 = self.workload.statements.iter().zip(&times).map(|(it, times)| it.calls * times.now).sum();
        displaces &= self.defer_what_does_not_repay(&mut plan, displaces);
        if !displaces
            && drift.may_be_noise()
            && plan.builds.iter().map(|it| it.saves_ms).sum::<f64>() < WORTH_A_CHANGE * total_ms
        {
            plan.builds.retain(|build| build.trial.is_none());
        }
        if plan.builds.iter().map(PlannedBuild::bytes).sum::<u64>() as i64 > plan.free_bytes
            && self.is_still_arriving(&plan, &times)
        {
            plan.builds = Vec::new();
            plan.review_again_in = Some(ARRIVAL_CYCLES / 5);
            displaces = false;
        }
        for (number, statement) in self.workload.statements.iter().enumerate() {
            let left = self.advice.least_times[number] / self.advice.prices[number].time.max(1e-3);
            *plan.headroom.entry(self.id(number)).or_default() += statement.share * (1.0 - left).max(0.0);
        }
        self.share_out_upkeep(&mut plan.builds);
        self.retire(&mut plan, rows, displaces, drift);
        plan
    }

    fn times(&self, users: &mut FxHashMap<Oid, BTreeSet<StatementId>>) -> Vec<Times> {
        let workload = &self.workload;
        let calibration = TimeCalibration::calibrated_on(workload.statements.iter());
        let times = workload.statements.iter().enumerate().map(|(number, statement)| {
            pg::check_for_interrupts();
            let planned = if workload.hidden.is_empty() {
                None
            } else {
                workload.plan(number, Scenario::default()).map(|it| (it.price, it.indexes)).ok()
            };
            let (price, indexes) = planned.unwrap_or((statement.price, Vec::new()));
            let uses = indexes.iter().filter_map(|index| self.scope.as_named.get(index)).unique();
            let price = workload.corrected(number, uses, price);
            for index in indexes.into_iter().filter(|index| workload.hidden.contains(index)) {
                users.entry(index).or_default().insert(self.id(number));
            }
            let [now, then] =
                [price, self.advice.prices[number]].map(|price| calibration.predict(statement, price).max(LEAST_MS));
            Times { now, then, cost_now: price.cost }
        });
        times.collect()
    }

    fn id(&self, statement: usize) -> StatementId {
        self.ids[self.workload.origins[statement].source]
    }

    fn build(
        &self,
        choice: &Choice,
        index: &Hypothetical,
        tables: Vec<(Oid, u64)>,
        times: &[Times],
        drift: Drift,
    ) -> PlannedBuild {
        let (scope, statements) = (&self.scope, &self.workload.statements);
        let helped = choice.helps.iter().map(|help| help.statement).collect_vec();
        // A statement may have a faster index now, which this one is to replace for its size.
        let faster = helped.iter().copied().filter(|&it| times[it].then < times[it].now).collect_vec();
        let sum = |figure: &dyn Fn(usize) -> f64| faster.iter().map(|&it| figure(it)).sum::<f64>();
        let saving = |it: usize| {
            let helpers =
                self.advice.choices.iter().filter(|other| other.helps.iter().any(|help| help.statement == it));
            (times[it].now - times[it].then) / helpers.count() as f64
        };
        let observed_calls = |it: usize| {
            let (tracker, id) = (&scope.state.tracker, self.id(it));
            if tracker.is_active(id) {
                tracker.stats(id).map_or(0.0, |stats| stats.calls) * statements[it].share
            } else {
                0.0
            }
        };
        let calls = sum(&|it| statements[it].calls).max(1e-9);
        let before = sum(&|it| statements[it].calls * times[it].now) / calls;
        let after = sum(&|it| statements[it].calls * times[it].then) / calls;
        let saves_ms = sum(&|it| statements[it].calls * saving(it));

        let held = index.extents.keys().flat_map(|&table| scope.incumbents_on(table)).map(|it| &it.0).collect_vec();
        let is_extension = held.iter().any(|it| it.same_but_for_table(&choice.index));
        let ids = helped.iter().map(|&it| self.id(it)).unique().collect_vec();
        let comparisons = self.comparisons(choice, &ids, times);
        let finding = match faster.iter().map(|&it| self.id(it)).unique().count() {
            _ if is_extension => "Other partitions have it, and this one needs it too".into(),
            0 => "It lets a larger index go".into(),
            count => format!(
                "It should take {count} statement{} from {} to {} ms a call",
                if count == 1 { "" } else { "s" },
                rounded(before),
                rounded(after)
            ),
        };
        let rows = |table: Oid| catalog::relation(table).map_or(0.0, |row| f64::from(row.reltuples.max(0.0)));
        let build_ms = |&(table, _): &(Oid, u64)| {
            upkeep::build_milliseconds(choice.index.method, index.entries_per_row, rows(table))
        };
        let per_hour = if scope.is_requested() { f64::NAN } else { saves_ms };
        PlannedBuild {
            index: choice.index.clone(),
            decision: Decision {
                statements: ids,
                milliseconds: (!is_extension && !faster.is_empty()).then_some((before, after)),
                ..Decision::new(Action::Start, format!("{finding}. Reviewed because {}.", drift.description()))
            },
            gain: (!is_extension).then_some(Gain(before / after, per_hour)),
            leading_key: Some(Blocklist::leading_key_of(&choice.index))
                .filter(|leading_key| held.iter().all(|it| Blocklist::leading_key_of(it) != *leading_key)),
            affected: comparisons.iter().filter(|(_, it)| it.role != TrialRole::Bystander).map(|(&id, _)| id).collect(),
            trial: (!is_extension).then(|| Trial::new(scope.state.tracker.cycle, comparisons, choice.upkeep)),
            whole_ms: tables.iter().map(build_ms).sum(),
            tables,
            saves_ms,
            would_have_saved_ms: sum(&|it| observed_calls(it) * saving(it)),
        }
    }

    fn comparisons(
        &self,
        choice: &Choice,
        helped: &[StatementId],
        times: &[Times],
    ) -> BTreeMap<StatementId, Comparison> {
        let table = choice.index.table;
        let mut comparisons = BTreeMap::new();
        let mut bystanders = 0;
        for (number, statement) in self.workload.statements.iter().enumerate() {
            let id = self.id(number);
            let role = match () {
                () if helped.contains(&id) => TrialRole::Helped,
                () if statement.writes.iter().any(|write| write.table == table) => TrialRole::Writer,
                () if statement.scans.iter().any(|scan| scan.table == table) => TrialRole::Reader,
                () if bystanders < BYSTANDERS && statement.writes.is_empty() => TrialRole::Bystander,
                () => continue,
            };
            bystanders += usize::from(role == TrialRole::Bystander);
            // Where a statement gives up a faster index on purpose, its old time is no measure.
            let is_sacrificed =
                self.advice.displaces && times[number].then > times[number].now * 0.9 && role != TrialRole::Writer;
            // Nor is a time from a much cheaper plan, as when an index has just gone.
            let is_like_now =
                |it: &TimingStats| it.cost_per_call().is_none_or(|cost| cost * 4.0 >= times[number].cost_now);
            let recent = self.recent_times(id);
            let before = if !is_sacrificed && is_like_now(&recent) { recent } else { TimingStats::default() };
            comparisons.entry(id).or_insert(Comparison::new(role, before));
        }
        comparisons
    }

    fn recent_times(&self, id: StatementId) -> TimingStats {
        let mut timing = self.scope.state.tracker.stats(id).map(|stats| stats.recent).unwrap_or_default();
        if timing.cycles == 0.0
            && let Some(entry) = self.scope.snapshot.entries.get(&id)
        {
            timing.add(entry.recent, 0.0);
        }
        timing
    }

    /// A set that displaces others may repay itself as a whole. Returns whether nothing was deferred.
    fn defer_what_does_not_repay(&self, plan: &mut ChangePlan, displaces: bool) -> bool {
        let total = |figure: fn(&PlannedBuild) -> f64| plan.builds.iter().map(figure).sum::<f64>();
        let is_proven = |build: &PlannedBuild| {
            build.decision.statements.is_empty()
                || build.decision.statements.iter().any(|&id| self.scope.state.tracker.is_active(id))
        };
        let stands_as_one = displaces
            && plan.builds.iter().all(is_proven)
            && room::repayment(total(|it| it.would_have_saved_ms), total(|it| it.whole_ms)) >= 1.0;
        // Over the budget, an index in use is about to go, and its smaller successor is owed whatever it saves.
        let served: FxHashSet<_> =
            if plan.free_bytes < 0 { plan.users.values().flatten().collect() } else { FxHashSet::default() };
        let is_successor =
            |build: &PlannedBuild| !served.is_empty() && build.decision.statements.iter().all(|id| served.contains(id));
        let repayment = |build: &PlannedBuild| match self.scope.is_requested()
            || stands_as_one
            || is_successor(build)
            || build.trial.is_none()
        {
            true => 1.0,
            false => room::repayment(build.would_have_saved_ms, build.whole_ms),
        };
        let deferred = plan.builds.extract_if(.., |build| repayment(build) < 1.0).collect_vec();
        let cycles_to_go = |build: &PlannedBuild| {
            let tenures = build
                .decision
                .statements
                .iter()
                .filter_map(|&id| self.scope.state.tracker.stats(id))
                .map(|it| it.tenure());
            (f64::from(tenures.max().unwrap_or(0).max(1)) * (1.0 / repayment(build).max(0.5) - 1.0) * 1.1).ceil()
                as Cycle
        };
        plan.review_again_in = deferred.iter().map(cycles_to_go).min();
        deferred.is_empty()
    }

    /// Returns whether a new mix has only begun to show, so that what would be given up for it might be wanted back at
    /// once.
    fn is_still_arriving(&self, plan: &ChangePlan, times: &[Times]) -> bool {
        let (tracker, statements) = (&self.scope.state.tracker, &self.workload.statements);
        let time = |wanted: &dyn Fn(StatementId) -> bool| {
            (0..statements.len())
                .filter(|&it| wanted(self.id(it)))
                .map(|it| statements[it].calls * times[it].now)
                .sum::<f64>()
        };
        let is_new = |id: &StatementId| tracker.stats(*id).is_some_and(|stats| stats.tenure() < ARRIVAL_CYCLES);
        !self.scope.is_requested()
            && plan.builds.iter().any(|build| build.decision.statements.iter().all(is_new))
            && time(&|id| !tracker.is_expected(id)) > UNPROVEN_SHARE * time(&|_| true)
    }

    /// Turns each trial's predicted upkeep into its share of all that is added to the table.
    fn share_out_upkeep(&self, builds: &mut [PlannedBuild]) {
        let upkeep = |build: &PlannedBuild| build.trial.as_ref().map_or(0.0, |trial| trial.share_of_upkeep) + 1e-12;
        let totals = builds.iter().map(|build| (build.index.table, upkeep(build))).into_grouping_map().sum();
        for build in builds {
            let share = upkeep(build) / totals[&build.index.table];
            if let Some(trial) = &mut build.trial {
                trial.share_of_upkeep = share;
            }
        }
    }
}
