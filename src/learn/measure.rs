//! Supports training on a staging copy, by really building indexes and timing the reading statements. All of the work
//! is rolled back.

use std::time::{Duration, Instant};

use advisor::search::{CLEAR_SLOWDOWN, CandidateId, TrainingSet};
use itertools::Itertools;
use learning::Model;
use learning::history::{Outline, PlanHistory, Signature, Timing};
use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys::Oid;
use prediction::training::TimedPlan;
use rustc_hash::FxHashSet;

use crate::advise::{AdviceMethod, AdvisorSession, Inventory, WhatIfPlanner, Workload};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, alarm, catalog, spi};

/// A statement that takes longer without new indexes is not timed.
const LONGEST_RUN: Duration = Duration::from_secs(10);
/// With new indexes, a statement is stopped at this many times its time without them.
const WORST_RATIO: f64 = 3.0;
const LEAST_LIMIT: Duration = Duration::from_millis(100);
/// The fastest of several runs counts. Runs are repeated for this long, but at most `MOST_RUNS` times.
const ENOUGH: Duration = Duration::from_millis(200);
const MOST_RUNS: usize = 15;
/// A first run that is shorter may have found the caches cold.
const ENOUGH_FOR_ONE: Duration = Duration::from_millis(500);
/// Random sets are built until the statements have this many timed plans on average, up to `MOST_SETS` sets in all.
const ENOUGH_PLANS: usize = 6;
const MOST_SETS: usize = 32;
/// The advice is built and timed at most this many times.
const MOST_TRIES: usize = 12;

pub struct StatementTimer {
    /// Each statement that can be timed has its number, its signature and its time without new indexes.
    timed: Vec<(usize, Signature, Duration)>,
}

impl StatementTimer {
    pub fn start(workload: &Workload, model: &mut Model) -> PgResult<Self> {
        let may_run = |number: &usize| {
            let statement = &workload.statements[*number];
            statement.writes.is_empty()
                && !statement.scans.is_empty()
                && catalog::has_rights_of(pg::current_role(), workload.plannable(*number).role())
        };
        let readers = (0..workload.statements.len()).filter(may_run).collect_vec();
        let with_time = |&number: &usize| {
            let time = fastest_run(workload, number, &[], LONGEST_RUN).filter(|&time| time < LONGEST_RUN)?;
            let signature = Signature::of(&workload.statements[number]);
            model.history.start_timing(&signature, time.as_secs_f64() * 1000.0);
            if let Some(run) = timed_plan(workload, number, time, false) {
                model.local_times.note(signature.shape, run);
            }
            Some((number, signature, time))
        };
        let timed = readers.iter().filter_map(with_time).collect_vec();
        if timed.is_empty() {
            let hint = format!(
                "It runs only statements that read, call no volatile function, end within {LONGEST_RUN:?}, \
                 and are of a role whose rights you have."
            );
            return Err(Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "no statement can be timed")
                .in_argument("measure")
                .hint(hint));
        }
        Message::plain(format!("timed {} of {} reading statements without new indexes", timed.len(), readers.len()))
            .notice();
        Ok(Self { timed })
    }

    /// Times the index sets that the searches chose, and then random ones.
    pub fn time_sets(
        &self,
        planner: &mut WhatIfPlanner,
        training_set: &TrainingSet,
        budget_bytes: u64,
        seed: u64,
        model: &mut Model,
    ) -> PgResult<()> {
        let (mut random, mut count) = (fastrand::Rng::with_seed(seed), 0);
        let others = std::iter::repeat_with(|| training_set.random_set(budget_bytes, &mut random));
        for (number, set) in (1..=MOST_SETS).zip(training_set.sets.iter().cloned().chain(others)) {
            let timings = self.time_new_plans(planner, &set, &model.history)?;
            Message::plain(format!("timed {} plans under index set {number}", timings.len())).notice();
            count += timings.len();
            note(timings, model);
            if number > training_set.sets.len() && count >= ENOUGH_PLANS * self.timed.len() {
                break;
            }
        }
        Ok(())
    }

    /// Builds and times the model's own advice, and adds the timings to the model, until no plan turns out slower.
    pub fn rule_out_slowdowns(&self, session: &mut AdvisorSession<Inventory>, model: &mut Model) -> PgResult<()> {
        for _ in 0..MOST_TRIES {
            session.workload.consult(model.clone().load());
            let (advice, mut planner) = session.search(AdviceMethod::Auto);
            let set = advice.choices.iter().map(|choice| choice.id).sorted().collect_vec();
            let timings = self.time_new_plans(&mut planner, &set, &model.history)?;
            let slower = timings.iter().filter(|it| f64::from(it.1.latency) > CLEAR_SLOWDOWN).count();
            Message::plain(format!("tried the advice: {slower} of its {} new plans were slower", timings.len()))
                .notice();
            // The timings are discarded, since with them the advice might change to a set that was not tried.
            if slower == 0 {
                break;
            }
            note(timings, model);
            model.tried = Some(advice.recipe);
        }
        Ok(())
    }

    fn time_new_plans(
        &self,
        planner: &mut WhatIfPlanner,
        set: &[CandidateId],
        history: &PlanHistory,
    ) -> PgResult<Vec<Measured<'_>>> {
        let is_new = |signature, plan: &Outline| history.of(signature).is_some_and(|it| !it.has_timed(plan));
        let planned = self.timed.iter().filter_map(|timed @ (number, signature, _)| {
            Some((timed, super::outline(planner, *number, signature, set).filter(|plan| is_new(signature, plan))?))
        });
        let planned = planned.collect_vec();
        let workload = planner.workload;
        let is_needed =
            |index: &&advisor::Index| planned.iter().any(|(timed, _)| workload.statements[timed.0].may_use(index));
        let indexes = set.iter().map(|&id| planner.index(id)).filter(is_needed).collect_vec();
        sandbox::attempt(|| {
            sandbox::leave_no_statistics();
            let built = build(&indexes);
            let in_flux = tables_in_flux();
            let is_still = |&((number, ..), _): &(&(usize, _, _), _)| {
                let mut tables =
                    workload.statements[*number].scans.iter().flat_map(|it| catalog::with_descendants(it.table.into()));
                in_flux.is_empty() || !tables.any(|table| in_flux.contains(&table))
            };
            let timings = planned.into_iter().filter(is_still).filter_map(|((number, signature, unaided), plan)| {
                let latency = latency_ratio(workload, *number, &built, *unaided)?;
                let time = unaided.mul_f32(latency);
                let run = timed_plan(workload, *number, time, time.mul_f64(1.01) >= limit_after(*unaided));
                Some((signature, Timing { plan, latency }, run))
            });
            Ok(timings.collect())
        })
    }
}

type Measured<'a> = (&'a Signature, Timing, Option<TimedPlan>);

fn note(measured: Vec<Measured>, model: &mut Model) {
    for (signature, timing, run) in measured {
        model.history.note_timing(signature, timing);
        run.into_iter().for_each(|run| model.local_times.note(signature.shape, run));
    }
}

fn timed_plan(workload: &Workload, statement: usize, time: Duration, was_stopped: bool) -> Option<TimedPlan> {
    let (tree, _) = workload.operators(statement, &[])?;
    Some(TimedPlan { tree, milliseconds: time.as_secs_f64() * 1000.0, was_stopped })
}

fn limit_after(unaided: Duration) -> Duration {
    unaided.mul_f64(WORST_RATIO).max(LEAST_LIMIT)
}

/// Builds the indexes as the caller, who must own the tables. Returns the new indexes' OIDs.
fn build(indexes: &[&advisor::Index]) -> Vec<Oid> {
    let name = |table: u32| catalog::relation_name(Oid::from(table));
    let creates =
        indexes.iter().filter_map(|it| Some(format!("CREATE INDEX ON {} {}", name(it.table)?, it.definition())));
    let with_expressions = indexes.iter().filter(|it| it.has_expression());
    let analyzes = with_expressions.filter_map(|it| name(it.table)).unique().map(|table| format!("ANALYZE {table}"));
    sandbox::as_owner(pg::current_role(), || {
        let all = || spi::change("SELECT indexrelid FROM pg_index", &[], |row| row.get::<Oid>(0));
        let before = FxHashSet::from_iter(all());
        creates.chain(analyzes).for_each(|sql| spi::run(&sql, &[]));
        all().into_iter().filter(|index| !before.contains(index)).collect()
    })
}

/// Returns the tables whose new indexes cannot be timed. Where rows were updated meanwhile, the planner will not use an
/// index in the transaction that built it.
fn tables_in_flux() -> Vec<Oid> {
    let sql = "SELECT DISTINCT indrelid FROM pg_index WHERE indcheckxmin AND age(xmin) <= 0";
    let tables =
        sandbox::neutral(pg::current_role(), || Ok(spi::change(sql, &[], |row| row.get::<Oid>(0)))).unwrap_or_default();
    for name in tables.iter().filter_map(|&table| catalog::relation_name(table)) {
        Message::plain(format!("cannot time new indexes on {name} while its rows are being updated")).notice();
    }
    tables
}

/// The machine's speed drifts, so a close result is timed again side by side, and a slowdown twice.
fn latency_ratio(workload: &Workload, statement: usize, built: &[Oid], unaided: Duration) -> Option<f32> {
    let run = |hidden| fastest_run(workload, statement, hidden, limit_after(unaided));
    let with = run(&[])?;
    let without = if with > unaided / 2 { run(built)? } else { unaided };
    let is_slower = with.div_duration_f64(without) > CLEAR_SLOWDOWN;
    let (with, without) = if is_slower { (with.min(run(&[])?), without.min(run(built)?)) } else { (with, without) };
    Some(with.div_duration_f32(without))
}

/// Returns the fastest time in the executor. Returns `limit` if the statement takes longer, and `None` if it fails.
fn fastest_run(workload: &Workload, statement: usize, hidden: &[Oid], limit: Duration) -> Option<Duration> {
    let (start, mut fastest) = (Instant::now(), limit);
    for run in 1..=MOST_RUNS {
        let execute = || workload.plannable(statement).execute(hidden, pg::process::elapsed_time);
        let Some(outcome) = alarm::within(limit, execute) else { break };
        fastest = fastest.min(outcome.ok()?);
        if start.elapsed() > if run > 1 { ENOUGH } else { ENOUGH_FOR_ONE } {
            break;
        }
    }
    Some(fastest)
}
