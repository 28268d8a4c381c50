//! Implements `stis_what_if` and `stis_explain`.

use advisor::workload::TimeCalibration;
use itertools::Itertools;
use pgrx::pg_sys::Oid;

use super::arguments;
use crate::advise::Workload;
use crate::learn::models;
use crate::pg::function::ResultSet;
use crate::pg::sandbox::PgResult;
use crate::pg::types::Array;
use crate::pg::{self, catalog, text};
use crate::whatif::{PlannableStatement, Pricer, Scenario, WhatIfContext};

pub fn what_if(
    indexes: Option<Array<String>>,
    queries: Option<Array<String>>,
    hide: Option<Array<Oid>>,
    rows: ResultSet,
) -> PgResult<()> {
    let mut context = WhatIfContext::new()?;
    let indexes = arguments::indexes(indexes, &mut context)?;
    let hidden = arguments::hidden(hide)?;
    let indexes = indexes.iter().collect_vec();
    let scenario = Scenario::new(&indexes, &hidden);
    let model = models::load_timed()?;
    let mut workload =
        Workload::load(arguments::sources(queries, None)?, Vec::new(), &context, Pricer::new(model.as_ref()), None);
    // A model's timings are all of adding indexes to those that exist, so they do not apply when any is hidden.
    workload.consult(if hidden.is_empty() { model } else { None });
    let calibration = TimeCalibration::calibrated_on(workload.statements.iter());
    let changed = scenario.tables();
    let name = |oid| {
        scenario.find(oid).map(|index| text::decode(index.name.as_bytes())).or_else(|| catalog::relation_name(oid))
    };

    let mut by_source = (0..workload.statements.len()).into_group_map_by(|&number| workload.origins[number].source);
    let mut skipped: rustc_hash::FxHashMap<_, _> = workload.skipped.iter().cloned().collect();
    for (place, source) in workload.sources.iter().enumerate() {
        // The sums are the costs and times before and after, averaged over the statement's sets of values.
        let add = |(sums, mut used): ([f64; 4], Vec<String>), number: usize| {
            pg::check_for_interrupts();
            let (statement, origin) = (&workload.statements[number], &workload.origins[number]);
            let (price, oids) = match origin.tables.iter().any(|table| changed.contains(table)) {
                true => workload.plan(number, scenario).map(|it| (it.price, it.indexes))?,
                false => (statement.price, origin.indexes.clone()),
            };
            let uses = oids.iter().filter_map(|&oid| scenario.find(oid)).map(|it| &it.definition.index);
            let price = workload.corrected(number, uses, price);
            let figures = [
                statement.price.cost,
                price.cost,
                calibration.predict(statement, statement.price),
                calibration.predict(statement, price),
            ];
            used.extend(oids.into_iter().filter_map(name));
            Ok((std::array::from_fn(|at| sums[at] + figures[at] * statement.share), used))
        };
        let priced = by_source.remove(&place).into_iter().flatten().try_fold(([0.0; 4], Vec::new()), add);
        let (figures, used, cause) = match skipped.remove(&place).map_or(priced, Err) {
            Ok((figures, used)) => (figures.map(Some), Some(used.into_iter().unique().collect_vec()), None),
            Err(cause) => ([None; 4], None, Some(cause.text)),
        };
        rows.push(&[&source.text, &source.calls, &figures[0], &figures[1], &figures[2], &figures[3], &used, &cause]);
    }
    Ok(())
}

pub fn explain(
    query: Option<String>,
    indexes: Option<Array<String>>,
    hide: Option<Array<Oid>>,
    rows: ResultSet,
) -> PgResult<()> {
    let sql = arguments::one_statement(query)?;
    let mut context = WhatIfContext::new()?;
    let indexes = arguments::indexes(indexes, &mut context)?;
    let hidden = arguments::hidden(hide)?;
    let indexes = indexes.iter().collect_vec();
    let scenario = Scenario::new(&indexes, &hidden);
    let plan = PlannableStatement::given(&sql).plan(scenario, |planned| Ok(planned.explain()));
    for line in plan.map_err(|fault| fault.in_argument("query"))?.lines() {
        rows.push(&[&line]);
    }
    Ok(())
}
