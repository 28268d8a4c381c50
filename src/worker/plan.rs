//! From the set that a review chose to the builds and drops that are worth doing now.

use std::collections::{BTreeMap, BTreeSet};

use advisor::search::{Choice, WORTH_A_CHANGE};
use advisor::workload::Clock;
use advisor::{Index, upkeep};
use itertools::Itertools;
use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};
use tuning::drift::Drift;
use tuning::room::{self, Spare};
use tuning::trial::{Comparison, Part, Trial};
use tuning::{Cycle, StatementId, Tally};

use super::ledger::{Bars, Decision, Gain, Row};
use super::owned::Owned;
use super::review::Review;
use crate::advise::rounded;
use crate::pg::{self, catalog};
use crate::whatif::{Hypothetical, Scenario};

const BYSTANDERS: usize = 20;
/// Starting the executor and one descent.
const LEAST_MS: f64 = 0.01;

#[derive(Default)]
pub struct Plan {
    pub builds: Vec<Build>,
    /// In the order in which to give them up.
    pub retirements: Vec<Retirement>,
    /// Of the budget; negative if it is overspent.
    pub free_bytes: i64,
    /// When a build that does not repay itself yet may do so.
    pub look_again: Option<Cycle>,
    /// For each of the worker's indexes, the statements that have it in their plans.
    pub users: FxHashMap<Oid, BTreeSet<StatementId>>,
}

pub struct Build {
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

pub struct Retirement {
    pub index: Owned,
    pub reason: String,
    pub is_for_room: bool,
    /// Whether its statements need it until a build of this plan has taken over.
    pub awaits_successor: bool,
    /// Whether another index can do all that it does.
    pub is_covered: bool,
}

/// A statement's predicted time a call with the indexes that exist, and with those chosen.
#[derive(Clone, Copy)]
struct Times {
    now: f64,
    then: f64,
    cost_now: f64,
}

impl Retirement {
    pub fn new(index: &Owned, reason: String) -> Self {
        Self { index: index.clone(), reason, is_for_room: false, awaits_successor: false, is_covered: false }
    }
}

impl Build {
    /// For one of its tables.
    pub fn milliseconds(&self, bytes: u64) -> f64 {
        self.whole_ms * bytes as f64 / self.bytes().max(1) as f64
    }

    pub fn disturbs(&self, trial: &Trial) -> bool {
        self.affected.iter().any(|id| trial.comparisons.contains_key(id))
    }

    fn bytes(&self) -> u64 {
        self.tables.iter().map(|it| it.1).sum()
    }
}

impl Review<'_> {
    /// Inside the review's transaction.
    pub fn plan(&self, drift: Drift, rows: &[Row]) -> Plan {
        let mut plan = Plan {
            free_bytes: self.scope.budget_bytes() as i64 - self.scope.survey.used_bytes as i64,
            ..Plan::default()
        };
        let times = self.times(&mut plan.users);
        let (mut seen, mut displaces) = (FxHashSet::default(), self.advice.displaces);
        for (choice, index) in self.advice.choices.iter().zip(&self.chosen) {
            let mut tables = self.scope.missing(index);
            // Its place is kept. Otherwise a lesser index would be built in its stead.
            let is_put_off =
                |it: &mut (Oid, u64)| !self.scope.is_requested() && self.scope.bars.put_off(it.0, &choice.index);
            displaces &= tables.extract_if(.., is_put_off).count() == 0;
            // Statements may name a partition as well as its parent.
            tables.retain(|&(table, _)| seen.insert((table, choice.index.definition())));
            plan.builds.extend((!tables.is_empty()).then(|| self.build(choice, index, tables, &times, drift)));
        }
        let total_ms: f64 = self.workload.statements.iter().zip(&times).map(|(it, times)| it.calls * times.now).sum();
        displaces &= self.defer_what_does_not_repay(&mut plan, displaces);
        if !displaces
            && drift.may_be_noise()
            && plan.builds.iter().map(|it| it.saves_ms).sum::<f64>() < WORTH_A_CHANGE * total_ms
        {
            plan.builds.retain(|build| build.trial.is_none());
        }
        self.share_out_upkeep(&mut plan.builds);
        self.retire(&mut plan, rows, displaces, drift);
        plan
    }

    fn times(&self, users: &mut FxHashMap<Oid, BTreeSet<StatementId>>) -> Vec<Times> {
        let (workload, clock) = (&self.workload, Clock::calibrated_on(self.workload.statements.iter()));
        let times = workload.statements.iter().enumerate().map(|(number, statement)| {
            pg::check_for_interrupts();
            let plan =
                || workload.plannable(number).plan(Scenario::default(), |it| Ok((it.price(), it.indexes()))).ok();
            let (price, indexes) =
                (!workload.hidden.is_empty()).then(plan).flatten().unwrap_or((statement.price, Vec::new()));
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
    ) -> Build {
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
            scope
                .memory
                .watch
                .habit(self.id(it))
                .filter(|_| scope.memory.watch.is_lively(self.id(it)))
                .map_or(0.0, |habit| habit.calls)
                * statements[it].share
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
        Build {
            index: choice.index.clone(),
            decision: Decision {
                statements: ids,
                milliseconds: (!is_extension && !faster.is_empty()).then_some((before, after)),
                ..Decision::new("start", format!("{finding}. Reviewed because {}.", drift.description()))
            },
            gain: (!is_extension).then_some(Gain(before / after, per_hour)),
            lead: Some(Bars::lead_of(&choice.index)).filter(|lead| held.iter().all(|it| Bars::lead_of(it) != *lead)),
            affected: comparisons.iter().filter(|(_, it)| it.part != Part::Bystander).map(|(&id, _)| id).collect(),
            trial: (!is_extension).then(|| Trial::new(scope.memory.watch.cycle, comparisons, choice.upkeep)),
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
                () if helped.contains(&id) => Part::Helped,
                () if statement.writes.iter().any(|write| write.table == table) => Part::Writer,
                () if statement.scans.iter().any(|scan| scan.table == table) => Part::Reader,
                () if bystanders < BYSTANDERS && statement.writes.is_empty() => Part::Bystander,
                () => continue,
            };
            bystanders += usize::from(part == Part::Bystander);
            // Where it gives up a faster index on purpose, its old time is no measure.
            let is_sacrificed =
                self.advice.displaces && times[number].then > times[number].now * 0.9 && part != Part::Writer;
            // Nor is a time from a much cheaper plan, as when an index has just gone.
            let is_like_now = |it: &Tally| it.cost_per_call().is_none_or(|cost| cost * 4.0 >= times[number].cost_now);
            let before = Some(self.recent_times(id)).filter(|it| !is_sacrificed && is_like_now(it)).unwrap_or_default();
            comparisons.entry(id).or_insert(Comparison::new(part, before));
        }
        comparisons
    }

    fn recent_times(&self, id: StatementId) -> Tally {
        let mut tally = self.scope.memory.watch.habit(id).map(|habit| habit.recent).unwrap_or_default();
        if let Some(entry) = self.scope.survey.entries.get(&id).filter(|_| tally.cycles == 0.0) {
            tally.add(entry.recent, 0.0);
        }
        tally
    }

    /// A set that displaces others may repay itself as a whole. Returns whether nothing was deferred.
    fn defer_what_does_not_repay(&self, plan: &mut Plan, displaces: bool) -> bool {
        let total = |figure: fn(&Build) -> f64| plan.builds.iter().map(figure).sum::<f64>();
        let is_proven = |build: &Build| {
            build.decision.statements.is_empty()
                || build.decision.statements.iter().any(|&id| self.scope.memory.watch.is_lively(id))
        };
        let stands_as_one = displaces
            && plan.builds.iter().all(is_proven)
            && room::repayment(total(|it| it.would_have_saved_ms), total(|it| it.whole_ms)) >= 1.0;
        let repayment = |build: &Build| match self.scope.is_requested() || stands_as_one || build.trial.is_none() {
            true => 1.0,
            false => room::repayment(build.would_have_saved_ms, build.whole_ms),
        };
        let deferred = plan.builds.extract_if(.., |build| repayment(build) < 1.0).collect_vec();
        let cycles_to_go = |build: &Build| {
            let tenures = build
                .decision
                .statements
                .iter()
                .filter_map(|&id| self.scope.memory.watch.habit(id))
                .map(|it| it.tenure());
            (f64::from(tenures.max().unwrap_or(0).max(1)) * (1.0 / repayment(build).max(0.5) - 1.0) * 1.1).ceil()
                as Cycle
        };
        plan.look_again = deferred.iter().map(cycles_to_go).min();
        deferred.is_empty()
    }

    /// Turns each trial's predicted upkeep into its part of all that is added to the table.
    fn share_out_upkeep(&self, builds: &mut [Build]) {
        let upkeep = |build: &Build| build.trial.as_ref().map_or(0.0, |trial| trial.share_of_upkeep) + 1e-12;
        let totals = builds.iter().map(|build| (build.index.table, upkeep(build))).into_grouping_map().sum();
        for build in builds {
            let share = upkeep(build) / totals[&build.index.table];
            build.trial.iter_mut().for_each(|trial| trial.share_of_upkeep = share);
        }
    }

    fn retire(&self, plan: &mut Plan, rows: &[Row], displaces: bool, drift: Drift) {
        let scope = &self.scope;
        let chosen = self.chosen.iter().flat_map(|index| {
            index
                .extents
                .keys()
                .filter_map(|&table| Some((scope.incumbent(table, &index.definition.index)?, &index.definition.index)))
        });
        let chosen = chosen.collect_vec();
        let is_spare = |it: &&Owned| {
            self.workload.hidden.contains(&it.oid)
                && !scope.protected.contains(&it.oid)
                && chosen.iter().all(|(kept, _)| kept.oid != it.oid)
        };
        let row = |index: &Owned| rows.iter().find(|row| row.name == index.name);
        let is_in_use = |index: &Owned| plan.users.contains_key(&index.oid);
        let needless = |index: &Owned| {
            let served = &scope.memory.indexes.get(&index.name)?.serves;
            let definition = &scope.incumbents_on(index.table).find(|it| it.1.oid == index.oid)?.0;
            let is_heard = !served.is_empty() && served.iter().all(|id| self.ids.contains(id));
            let successors = chosen
                .iter()
                .filter(|(it, _)| it.table == index.table && row(it).is_some_and(|row| row.state == "active"));
            let covering = successors
                .clone()
                .find(|(_, wider)| Index { table: definition.table, ..(*wider).clone() }.covers(definition));
            let has_its_statements = |(other, _): &&(&Owned, _)| {
                other.oid.to_u32() > index.oid.to_u32()
                    && plan.users.get(&other.oid).is_some_and(|users| served.is_subset(users))
            };
            let reason = match covering
                .or_else(|| successors.clone().find(has_its_statements).filter(|_| is_heard && !is_in_use(index)))
            {
                Some((other, _)) => format!("{} has taken over its statements.", other.name),
                None => (displaces && is_heard && is_in_use(index)).then(|| "It costs more than it saves.".into())?,
            };
            Some(Retirement { is_covered: covering.is_some(), ..Retirement::new(index, reason) })
        };
        // A predecessor waits for the review after its successor's trial.
        let is_quiet = plan.builds.is_empty() && (displaces || !drift.may_be_noise());
        let (mut retirements, mut spares) = (Vec::new(), Vec::new());
        for index in scope.survey.own.iter().filter(is_spare) {
            match needless(index).filter(|_| is_quiet) {
                Some(retirement) => retirements.push(retirement),
                None => spares.push(index),
            }
        }

        let freed: u64 = retirements.iter().map(|it| it.index.bytes).sum();
        let needed = plan.builds.iter().map(Build::bytes).sum::<u64>() as i64 - plan.free_bytes - freed as i64;
        let describe = |index: &&Owned| {
            let worth = row(index).map_or(0.0, |row| row.predicted_ms_per_hour);
            Spare { bytes: index.bytes, is_in_use: is_in_use(index), worth }
        };
        let reason =
            if plan.builds.is_empty() { "The indexes are over the budget." } else { "The budget has a better use." };
        let helped: FxHashSet<_> = plan.builds.iter().flat_map(|build| &build.decision.statements).collect();
        let awaits_successor =
            |it: &Owned| plan.users.get(&it.oid).is_some_and(|users| users.iter().any(|id| helped.contains(id)));
        let victims = room::victims(&spares.iter().map(describe).collect_vec(), needed.max(0) as u64)
            .into_iter()
            .map(|it| spares[it]);
        retirements.extend(victims.map(|it| Retirement {
            is_for_room: true,
            awaits_successor: awaits_successor(it),
            ..Retirement::new(it, reason.into())
        }));
        plan.retirements = retirements;
    }
}
