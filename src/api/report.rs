//! Implements `stis_report`, which gathers what the caller could read through the other functions and views.

use std::time::{Duration, Instant};

use itertools::Itertools;
use pgrx::pg_sys::Interval;
use report::{HistoryRow, Plans, Report, StatementRow, StepRow, TrialRow};

use super::arguments;
use crate::advise::{self, AdviceReport, AdviceRequest, Source};
use crate::learn::models;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, spi, text};
use crate::settings;
use crate::whatif::Scenario;
use crate::worker::status;

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);
const MOST_PLANS: usize = 5;
const MOST_PLAN_LINES: usize = 40;
const LONGEST_LINE: usize = 300;
const MEGABYTE: f64 = (1 << 20) as f64;

const ACTIONS: &str = "
    SELECT extract(epoch FROM clock_timestamp() - at)::float8, to_char(at, 'YYYY-MM-DD HH24:MI'), action,
           concat_ws(' ', table_name, coalesce(definition, index_name)), reason
    FROM stis_internal.stis_log WHERE action <> 'start' ORDER BY at DESC";
const TRIALS: &str = "
    SELECT concat_ws(' ', table_name, definition), predicted_speedup, measured_speedup FROM stis_internal.stis_ledger
    WHERE predicted_speedup > 0 AND measured_speedup > 0 ORDER BY started_at DESC";

pub fn report(budget: Option<String>, time_limit: Option<Interval>) -> PgResult<String> {
    let start = Instant::now();
    let budget_bytes = budget.as_deref().map(arguments::budget).transpose()?;
    let limit = time_limit.map_or(Ok(DEFAULT_TIME_LIMIT), |it| arguments::duration("time_limit", it))?;
    let sources = advise::observed_sources()?;
    let model = models::load()?;
    let worker = status::read()?;
    let curves = model.as_ref().map(|it| it.model.curves.clone()).unwrap_or_default();
    let statements = statements(&sources);
    let request = AdviceRequest { sources, is_own_traffic: true, budget_bytes, deadline: start.checked_add(limit) };
    let advised = advise::advice_report(request, model)?;
    let plans = plans(&advised);
    let now = pg::clock();
    let page = sandbox::neutral(pg::current_role(), || {
        let single = |sql: &str| spi::single::<String>(sql, &[]).unwrap_or_default();
        let [used, budget] = [worker.used_bytes, budget_bytes.unwrap_or(worker.budget_bytes)].map(catalog::size_pretty);
        let saved: f64 = advised.advice.choices.iter().map(|it| it.time_saved).sum();
        let doing =
            worker.waiting_for.as_ref().map_or(worker.phase.name().into(), |what| format!("waiting for {what}"));
        let cut_short = if advised.advice.timed_out { ", found before time_limit" } else { "" };
        let step = |it: &advise::Step| StepRow {
            ddl: it.ddl.clone(),
            size: it.size_bytes.map(|bytes| catalog::size_pretty(bytes as u64)),
            time_saved: it.time_saved,
            reason: it.reason.clone(),
        };
        Ok(report::render(&Report {
            database: single("SELECT current_database()::text"),
            byline: single(
                "SELECT format('Made by stis at %s, from what %I may see.', date_trunc('second', now()), current_user)",
            ),
            facts: vec![
                ("Mode", <&str>::from(settings::mode()).into()),
                ("Worker", doing),
                ("Statements", statements.len().to_string()),
                ("Budget in use", format!("{used} of {budget}")),
                ("The advice saves", format!("{:.0}% of the time{cut_short}", 100.0 * saved + 0.0)),
            ],
            statements,
            steps: advised.steps.iter().map(step).collect(),
            plans,
            gains: advised.gains.iter().map(|&(bytes, share)| (bytes as f64 / MEGABYTE, share)).collect(),
            budget_megabytes: advised.free_bytes as f64 / MEGABYTE,
            drifts: worker.drifts.iter().map(|&(time, drift)| ((now - time) as f64 / 1e6, drift.into())).collect(),
            actions: spi::map(ACTIONS, &[], |row| HistoryRow {
                seconds_ago: row.get(0),
                time: row.get(1),
                action: row.get(2),
                subject: row.get(3),
                reason: row.get(4),
            }),
            trials: spi::map(TRIALS, &[], |row| TrialRow {
                subject: row.get(0),
                predicted: row.get(1),
                measured: row.get(2),
            }),
            losses: curves.losses,
            rewards: curves.rewards,
        }))
    })?;
    Ok(report::in_ascii(&text::to_unicode(&page)))
}

fn statements(sources: &[Source]) -> Vec<StatementRow> {
    let mean = |source: &Source| source.observed.map_or(0.0, |it| it.milliseconds);
    let total = sources.iter().map(|it| it.calls * mean(it)).sum::<f64>().max(1e-9);
    let describe = |it: &Source| StatementRow {
        text: text::excerpt_within(&it.text, LONGEST_LINE),
        share: it.calls * mean(it) / total,
        calls: it.calls,
        milliseconds: mean(it),
    };
    sources.iter().map(describe).collect()
}

/// A plan can hold what a function returned to the statement's role, so the caller needs that role's rights.
fn plans(AdviceReport { workload, advice, built, .. }: &AdviceReport) -> Vec<Plans> {
    let built = built.iter().collect_vec();
    let helped = advice.choices.iter().filter_map(|choice| choice.helps.first()).map(|help| help.statement);
    let visible = helped.filter(|&it| catalog::has_rights_of(pg::current_role(), workload.plannable(it).role()));
    let compare = |number: usize| {
        let explain =
            |scenario| workload.plannable(number).plan(scenario, |planned| Ok(abridged(&planned.explain()))).ok();
        Some(Plans {
            statement: text::excerpt_within(&workload.source_of(number).text, LONGEST_LINE),
            before: explain(Scenario::default())?,
            after: explain(Scenario::new(&built, &[]))?,
        })
    };
    visible.unique_by(|&it| workload.origins[it].source).filter_map(compare).take(MOST_PLANS).collect()
}

fn abridged(plan: &str) -> String {
    let more = (plan.lines().count() > MOST_PLAN_LINES).then(|| "...".into());
    plan.lines().take(MOST_PLAN_LINES).map(|line| text::shortened(line, LONGEST_LINE)).chain(more).join("\n")
}
