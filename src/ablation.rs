//! Adds a setting that leaves out one part of a model, and a function that returns figures of the last search. Only the
//! benchmarks' build has this module.

use std::cell::Cell;

use advisor::search::Advice;
use learning::Ablation;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, PostgresGucEnum};

use crate::pg::function::{self, ResultSet, SqlFunction};
use crate::pg::sandbox::PgResult;

#[derive(Clone, Copy, PartialEq, PostgresGucEnum)]
enum AblatedPart {
    #[name = c"nothing"]
    Nothing,
    #[name = c"network"]
    Network,
    #[name = c"policy"]
    Policy,
    #[name = c"policy_training"]
    PolicyTraining,
    #[name = c"plans"]
    Plans,
    #[name = c"calibration"]
    Calibration,
}

static PART: GucSetting<AblatedPart> = GucSetting::<AblatedPart>::new(AblatedPart::Nothing);

thread_local! {
    static LAST_SEARCH: Cell<(usize, f64)> = const { Cell::new((0, 0.0)) };
}

function::export! {
    stis_last_search => |call| last_search.invoke(call),
}

pub fn define() {
    let description = c"The part of a model that is done without.";
    GucRegistry::define_enum_guc(c"stis.leave_out", description, c"", &PART, GucContext::Suset, GucFlags::default());
}

pub fn left_out() -> Ablation {
    match PART.get() {
        AblatedPart::Nothing | AblatedPart::Calibration => Ablation::Nothing,
        AblatedPart::Network => Ablation::Network,
        AblatedPart::Policy => Ablation::Policy,
        AblatedPart::PolicyTraining => Ablation::PolicyTraining,
        AblatedPart::Plans => Ablation::Plans,
    }
}

pub fn leaves_out_calibration() -> bool {
    PART.get() == AblatedPart::Calibration
}

pub fn record(advice: &Advice) {
    LAST_SEARCH.set((advice.planner_calls, advice.weighted_time_left));
}

/// bench/learning.py declares this function.
fn last_search(rows: ResultSet) -> PgResult<()> {
    let (planner_calls, weighted_time_left) = LAST_SEARCH.get();
    rows.push(&[&(planner_calls as i64), &weighted_time_left]);
    Ok(())
}
