//! Times a statement's plans for the time model's training. Only the benchmarks' build has this module.

use std::time::Duration;

use itertools::Itertools;
use nix::time::ClockId;
use pgrx::pg_sys::Oid;
use prediction::training::{StudiedPlan, TimedPlan};

use crate::pg::alarm;
use crate::pg::function::ResultSet;
use crate::pg::sandbox::PgResult;
use crate::pg::types::Array;
use crate::whatif::{PlannableStatement, Pricer, Scenario, adjusted_cost};

const DRAWS: usize = 40;
/// A plan that is faster than this is run again, and its fastest run counts.
const ENOUGH: Duration = Duration::from_millis(60);
const MOST_RUNS: usize = 6;

/// Other programs' load does not show in processor time, and the data is in memory.
fn processor_time() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// Hides random parts of `indexes`, and returns up to `count` unlike plans with their times, as one message for the
/// trainer. The first plan has none of the indexes. bench/timings.py declares this function.
pub fn time_plans(
    query: Option<String>,
    indexes: Option<Array<Oid>>,
    count: Option<i32>,
    limit_ms: Option<i32>,
    rows: ResultSet,
) -> PgResult<()> {
    let (query, indexes) = (query.unwrap_or_default(), indexes.into_iter().flatten().flatten().collect_vec());
    let (statement, pricer) = (PlannableStatement::given(&query), Pricer::new(None));
    let limit = Duration::from_millis(limit_ms.unwrap_or(0).unsigned_abs().into());
    let mut random = fastrand::Rng::with_seed(query.len() as u64);
    let mut plans: Vec<StudiedPlan> = Vec::new();
    for draw in 0..DRAWS {
        let kept = [0.0, 1.0].get(draw).copied().unwrap_or_else(|| random.f64());
        let hidden = indexes.iter().copied().filter(|_| random.f64() >= kept).collect_vec();
        let scenario = Scenario::new(&[], &hidden);
        let (cost, adjusted_cost, uncounted) = statement.plan(scenario.described(None), |planned| {
            Ok((planned.cost(), adjusted_cost::of(planned.plans[0]), planned.trees[0].clone()))
        })?;
        if plans.iter().any(|known| (known.cost / cost - 1.0).abs() < 0.01) {
            continue;
        }
        let tree = pricer.plan(&statement, scenario, |planned, _| Ok(planned.trees[0].clone()))?;
        let (time, was_stopped) = fastest_run(&statement, &hidden, limit)?;
        let timed = TimedPlan { tree, milliseconds: time.as_secs_f64() * 1000.0, was_stopped };
        plans.push(StudiedPlan { timed, uncounted, cost, adjusted_cost });
        if plans.len() >= count.unwrap_or(0) as usize {
            break;
        }
    }
    let mut message = Vec::new();
    neural::job::send(&mut message, &(query, plans)).expect("a vector takes any bytes");
    rows.push(&[&&message[..]]);
    Ok(())
}

/// Also returns whether the run was stopped at the limit.
fn fastest_run(statement: &PlannableStatement, hidden: &[Oid], limit: Duration) -> PgResult<(Duration, bool)> {
    let (start, mut fastest) = (processor_time(), Duration::MAX);
    for _ in 0..MOST_RUNS {
        let Some(time) = alarm::within(limit, || statement.execute(hidden, processor_time)) else {
            return Ok((processor_time() - start, true));
        };
        fastest = fastest.min(time?);
        if processor_time() - start > ENOUGH {
            break;
        }
    }
    Ok((fastest, false))
}
