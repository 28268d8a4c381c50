//! Answers aggregate queries approximately. docs/approximate.md says when each source is used.

pub mod draw;
mod local;
mod matcher;
pub mod models;
mod query;
mod shards;
mod table;

use std::time::Instant;

use approx::{Estimate, TableModel};
use itertools::Itertools;
use pgrx::PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE;
use pgrx::pg_sys::Oid;

use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, spi};
use crate::trainer;
use models::{Spec, StoredModel};
pub use query::AggregateQuery;
pub use table::TableLayout;

/// An answer in several parts reports the last of these sources that any part has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum EstimateSource {
    Exact,
    Model,
    Sample,
}

pub struct GroupedEstimates {
    pub source: EstimateSource,
    /// Each group has its key as JSON, and an estimate for each aggregate.
    pub groups: Vec<(String, Vec<Estimate>)>,
    /// These estimates apply to every other group, which may have rows although none was seen.
    pub unseen: Vec<Estimate>,
}

/// Each group has its key as JSON, and an interval for each aggregate.
#[cfg(feature = "ablation")]
type Intervals = Vec<(String, Vec<Option<approx::Interval>>)>;

pub struct Trained {
    pub table: Oid,
    pub id: i32,
    pub device: String,
    pub seconds: f64,
    pub table_rows: i64,
    pub bytes: i64,
    pub coverage: Option<f64>,
}

/// The groups are in the order of their JSON.
pub fn answer(query: &AggregateQuery) -> PgResult<GroupedEstimates> {
    let parts = open(query)?.and_then(|table| estimate(query, &table));
    let parts = parts.map_or_else(|| local::exact(query).map(|it| vec![it]), Ok)?;
    let groups =
        parts.iter().enumerate().flat_map(|(part, it)| it.groups.iter().map(move |group| (part, group))).collect_vec();
    let ranks = ranks(groups.iter().map(|it| it.1.0.clone()).collect())?;
    let may_merge = query.has_plain_groups();
    let ranked = ranks.into_iter().zip(groups).sorted_by_key(|it| it.0).collect_vec();
    let merged = ranked.chunk_by(|a, b| may_merge && a.0 == b.0).map(|equals| {
        let lacking = parts.iter().enumerate().filter(|(part, _)| equals.iter().all(|(_, it)| it.0 != *part));
        let estimates = equals.iter().map(|(_, (_, group))| &group.1).chain(lacking.map(|(_, part)| &part.unseen));
        (equals[0].1.1.0.clone(), sum(estimates))
    });
    let source = parts.iter().map(|part| part.source).max().unwrap_or(EstimateSource::Exact);
    Ok(GroupedEstimates { source, groups: merged.collect(), unseen: sum(parts.iter().map(|part| &part.unseen)) })
}

/// Adds up the parts' estimates, aggregate by aggregate.
fn sum<'a>(parts: impl Iterator<Item = &'a Vec<Estimate>>) -> Vec<Estimate> {
    parts.cloned().reduce(|sums, part| sums.into_iter().zip(part).map(|(a, b)| a.plus(b)).collect()).unwrap_or_default()
}

/// Returns each key's rank in the order of jsonb. Equal keys have the same rank.
fn ranks(keys: Vec<String>) -> PgResult<Vec<i64>> {
    if keys.iter().all_equal() {
        return Ok(vec![0; keys.len()]);
    }
    let sql =
        "SELECT dense_rank() OVER (ORDER BY key) FROM unnest($1::jsonb[]) WITH ORDINALITY k(key, place) ORDER BY place";
    sandbox::neutral(pg::current_role(), || Ok(spi::map(sql, &[&keys], |row| row.get(0))))
}

/// Returns the paper's intervals, for the benchmarks.
#[cfg(feature = "ablation")]
pub fn uncalibrated(query: &AggregateQuery, confidence: f64) -> PgResult<Intervals> {
    open(query)?.map_or(Ok(Vec::new()), |table| local::uncalibrated(query, &table, confidence))
}

/// Returns `None` if only the server's own plan can give the query its meaning, or hide what the caller may not see.
fn open(query: &AggregateQuery) -> PgResult<Option<TableLayout>> {
    let columns = query.columns();
    let is_plain = query.has_plain_groups()
        && !query.expressions().any(|it| it.is_volatile())
        && columns.iter().all(|&column| column > 0 && !catalog::is_virtual(query.table, column))
        && catalog::may_read_every_value(query.table, &columns, pg::current_role());
    if is_plain { TableLayout::open(query.table, query.is_only) } else { Ok(None) }
}

/// If a shard fails, the exact query is left to answer, or to fail for the same cause.
fn estimate(query: &AggregateQuery, table: &TableLayout) -> Option<Vec<GroupedEstimates>> {
    if table.shards.is_empty() {
        return local::estimate(query, table);
    }
    let query = &shards::shippable(query)?;
    let local = local::estimate(query, table)?.into_iter().map(Some);
    local
        .chain(table.shards.iter().map(|&shard| shards::ask(shard, query).map_err(|cause| cause.debug()).ok()))
        .collect()
}

/// Trains a model for the part on this server, and one on each shard. A part with too few rows needs none.
pub fn train(spec: &Spec) -> PgResult<Vec<Trained>> {
    let start = Instant::now();
    let name = catalog::relation_name(spec.table).unwrap_or_default();
    // The locks are released with the sandbox, so that the table is free while the trainer works.
    let (job, shards) = sandbox::attempt(|| {
        let table = TableLayout::open(spec.table, false)?.ok_or_else(|| {
            Message::new(ERRCODE_WRONG_OBJECT_TYPE, format!("cannot train on {name}")).in_argument("rel").hint(
                "Use a table or a materialized view that is not temporary. Its partitions may be of postgres_fdw.",
            )
        })?;
        Ok((draw::job(spec, &table)?, table.shards.iter().map(|it| it.table()).collect_vec()))
    })?;
    let mut all = Vec::new();
    if let Some(job) = job {
        let trained = trainer::wait_for(job)?;
        let model = TableModel::from_bytes(&trained.state).map_err(trainer::unusable)?;
        spec.store(&trained)?;
        all.push(Trained {
            table: spec.table,
            id: spec.id,
            device: trained.place,
            seconds: start.elapsed().as_secs_f64(),
            table_rows: model.table_rows as i64,
            bytes: trained.state.len() as i64,
            coverage: model.coverage.is_finite().then_some(model.coverage),
        });
    } else if shards.is_empty() {
        Message::plain(format!("{name} needs no model: with under {} rows, it is answered exactly", draw::LEAST_ROWS))
            .notice();
    }
    for shard in shards.into_iter().filter_map(pg::foreign::Remote::of) {
        Message::plain(format!(
            "training on the server of {}",
            catalog::relation_name(shard.table()).unwrap_or_default()
        ))
        .notice();
        all.extend(shards::train(shard, spec));
    }
    Ok(all)
}

/// Returns true if the model needs no training.
pub fn is_fresh(entry: &StoredModel) -> bool {
    let check = || {
        let (ready, table) = (entry.load()?, TableLayout::open(entry.spec.table, false)?);
        let change = ready.zip(table).and_then(|(ready, table)| Some((table.change_since(&ready.model)?, ready)));
        Ok(change.is_some_and(|(change, ready)| {
            !change.calls_for_training(&ready.model, pg::clock() - entry.trained_at.unwrap_or(0))
        }))
    };
    sandbox::neutral(pg::current_role(), check).unwrap_or(false)
}
