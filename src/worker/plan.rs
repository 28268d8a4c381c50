//! From the set that a review chose to the builds and drops that are worth doing now.

use std::collections::{BTreeMap, BTreeSet};

use advisor::search::{Choice, WORTH_A_CHANGE};
use advisor::workload::CostCalibration;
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
/// For so long after a statement first ran, no index is given up for it while others without evidence yet have this
/// share of the time.
const ARRIVAL_CYCLES: Cycle = 25;
const UNPROVEN_SHARE: f64 = 0.2;
/// Starting the executor and one descent.
const LEAST_MS: f64 = 0.01;

#[derive(Default)]
pub struct ChangePlan {
    pub builds: Vec<PlannedBuild>,
    /// In the order in which to give them up.
    pub retirements: Vec<Retirement>,
    /// Of the budget; negative if it is overspent.
    pub free_bytes: i64,
    /// When a build that does not repay itself yet may do so.
    pub look_again: Option<Cycle>,
    /// For each of the worker's indexes, the statements that have it in their plans.
    pub users: FxHashMap<Oid, BTreeSet<StatementId>>,
    /// For each statement, the share of its time under the plan that other indexes would save.
    pub headroom: BTreeMap<StatementId, f64>,
}

pub struct PlannedBuild {
    pub index: Index,
    /// With its size on each.
    pub tables: Vec<(Oid, u64)>,
    pub decision: Decision,
    pub gain: Option<Gain>,
    /// `None` if it succeeds an index with the same lead, which must stay possible.
    pub lead: Option<String>,
    /// `None` for one that other partitions have already.
    pub trial: Option<Trial>,
    /// The statements on its table.
    pub affected: Vec<StatementId>,
    whole_ms: f64,
    /// By the workload's calls, and by all calls watched so far.
    saves_ms: f64,
    would_have_saved_ms: f64,
}

/// A statement's predicted time a call with the indexes that exist, and with those chosen.
#[derive(Clone, Copy)]
struct Times {
    now: f64,
    then: f64,
    cost_now: f64,
}

impl PlannedBuild {
    /// For one of its tables.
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
    /// Inside the review's transaction.
    pub fn plan(&self, drift: Drift, rows: &[LedgerRow]) -> ChangePlan {
        let mut plan = ChangePlan {
            free_bytes: self.scope.budget_bytes as i64 - self.scope.snapshot.used_bytes as i64,
            ..ChangePlan::default()
        };
        let times = self.times(&mut plan.users);
        let (mut seen, mut displaces) = (FxHashSet::default(), self.advice.displaces);
        for (choice, index) in self.advice.choices.iter().zip(&self.chosen) {
            let mut tables = self.scope.missing(index);
            // Its place is kept. Otherwise a lesser index would be built in its stead.
            let is_put_off =
                |it: &mut (Oid, u64)| !self.scope.is_requested() && self.scope.blocklist.put_off(it.0, &choice.index);
            displaces &= tables.extract_if(.., is_put_off).count() == 0;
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
            (plan.builds, plan.look_again, displaces) = (Vec::new(), Some(ARRIVAL_CYCLES / 5), false);
        }
        for (number, statement) in self.workload.statements.iter().enumerate() {
            let left = self.advice.least_adjusted_costs[number] / self.advice.prices[number].adjusted_cost.max(1e-3);
            *plan.headroom.entry(self.id(number)).or_default() += statement.share * (1.0 - left).max(0.0);
        }
        self.share_out_upkeep(&mut plan.builds);
        self.retire(&mut plan, rows, displaces, drift);
        plan
    }

    fn times(&self, users: &mut FxHashMap<Oid, BTreeSet<StatementId>>) -> Vec<Times> {
        let (workload, clock) = (&self.workload, CostCalibration::calibrated_on(self.workload.statements.iter()));
        let times = workload.statements.iter().enumerate().map(|(number, statement)| {
            pg::check_for_interrupts();
            let plan =
                || workload.plannable(number).plan(Scenario::default(), |it| Ok((it.price(), it.indexes()))).ok();
            let (price, indexes) =
                (!workload.hidden.is_empty()).then(plan).flatten().unwrap_or((statement.price, Vec::new()));
            let uses = indexes.iter().filter_map(|index| self.scope.as_named.get(index)).unique();
            let price = workload.corrected(number, uses, price);
            for index in indexes.into_iter().filter(|index| workload.hidden.contains(index)) {
                users.entry(index).or_default().insert(self.id(number));
            }
            let [now, then] =
                [price, self.advice.prices[number]].map(|price| clock.predict(statement, price).max(LEAST_MS));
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
        let watched = |it: usize| {
            let (tracker, id) = (&scope.state.tracker, self.id(it));
            if tracker.is_lively(id) {
                tracker.stats(id).map_or(0.0, |stats| stats.calls) * statements[it].share
            } else {
                0.0
            }
        };
        let calls = sum(&|it| statements[it].calls).max(1e-9);
        let (before, after) =
            (sum(&|it| statements[it].calls * times[it].now), sum(&|it| statements[it].calls * times[it].then));
        let (before, after, saves_ms) = (before / calls, after / calls, sum(&|it| statements[it].calls * saving(it)));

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
            lead: Some(Blocklist::lead_of(&choice.index))
                .filter(|lead| held.iter().all(|it| Blocklist::lead_of(it) != *lead)),
            affected: comparisons.iter().filter(|(_, it)| it.part != TrialRole::Bystander).map(|(&id, _)| id).collect(),
            trial: (!is_extension).then(|| Trial::new(scope.state.tracker.cycle, comparisons, choice.upkeep)),
            whole_ms: tables.iter().map(build_ms).sum(),
            tables,
            saves_ms,
            would_have_saved_ms: sum(&|it| watched(it) * saving(it)),
        }
    }

    fn comparisons(
        &self,
        choice: &Choice,
        helped: &[StatementId],
        times: &[Times],
    ) -> BTreeMap<StatementId, Comparison> {
        let (mut comparisons, mut bystanders, table) = (BTreeMap::new(), 0, choice.index.table);
        for (number, statement) in self.workload.statements.iter().enumerate() {
            let id = self.id(number);
            let part = match () {
                () if helped.contains(&id) => TrialRole::Helped,
                () if statement.writes.iter().any(|write| write.table == table) => TrialRole::Writer,
                () if statement.scans.iter().any(|scan| scan.table == table) => TrialRole::Reader,
                () if bystanders < BYSTANDERS && statement.writes.is_empty() => TrialRole::Bystander,
                () => continue,
            };
            bystanders += usize::from(part == TrialRole::Bystander);
            // Where it gives up a faster index on purpose, its old time is no measure.
            let is_sacrificed =
                self.advice.displaces && times[number].then > times[number].now * 0.9 && part != TrialRole::Writer;
            // Nor is a time from a much cheaper plan, as when an index has just gone.
            let is_like_now =
                |it: &TimingStats| it.cost_per_call().is_none_or(|cost| cost * 4.0 >= times[number].cost_now);
            let before = Some(self.recent_times(id)).filter(|it| !is_sacrificed && is_like_now(it)).unwrap_or_default();
            comparisons.entry(id).or_insert(Comparison::new(part, before));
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
                || build.decision.statements.iter().any(|&id| self.scope.state.tracker.is_lively(id))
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
        plan.look_again = deferred.iter().map(cycles_to_go).min();
        deferred.is_empty()
    }

    /// Whether a new mix has only begun to show, so that what would be given up for it might be wanted back at once.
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

    /// Turns each trial's predicted upkeep into its part of all that is added to the table.
    fn share_out_upkeep(&self, builds: &mut [PlannedBuild]) {
        let upkeep = |build: &PlannedBuild| build.trial.as_ref().map_or(0.0, |trial| trial.share_of_upkeep) + 1e-12;
        let totals = builds.iter().map(|build| (build.index.table, upkeep(build))).into_grouping_map().sum();
        for build in builds {
            let share = upkeep(build) / totals[&build.index.table];
            build.trial.iter_mut().for_each(|trial| trial.share_of_upkeep = share);
        }
    }
}
