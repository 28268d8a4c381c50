//! Asks the server behind a postgres_fdw partition to train on its part of a table, and to answer for that part.

use approx::Estimate;
use pgrx::pg_sys::{self, Oid};

use super::models::Spec;
use super::{AggregateQuery, EstimateSource, GroupedEstimates, Trained};
use crate::pg::foreign::{Remote, RemoteRow};
use crate::pg::node::Node;
use crate::pg::postgis;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{catalog, text};

/// Returns the query with `now()` and the like evaluated here. Returns `None` if the query calls a function that might
/// mean something else on a shard, or do there what the caller may not do here, since the user mapping can have more
/// rights.
pub fn shippable(query: &AggregateQuery) -> Option<AggregateQuery> {
    let all =
        |query: &AggregateQuery, test: &dyn Fn(Node) -> bool| query.expressions().flat_map(Node::descendants).all(test);
    let is_known =
        |function: Oid| catalog::is_built_in(function) || postgis::is_member(pg_sys::ProcedureRelationId, function);
    // Folding the constants would lose both of these nodes.
    let is_lost = |node: Node| matches!(node.type_, pg_sys::NodeTag::T_CollateExpr | pg_sys::NodeTag::T_CoerceToDomain);
    if !all(query, &|node| !is_lost(node) && node.own_functions().into_iter().all(is_known)) {
        return None;
    }
    let query = query.with_each(Node::as_of_now);
    // These functions depend on TimeZone and DateStyle, which are sent along.
    let is_about_time = |function: Oid| {
        catalog::is_built_in(function)
            && catalog::signature(function).contains(&pg_sys::TIMESTAMPTZOID)
            && !catalog::function_name(function).starts_with("pg_")
    };
    all(&query, &|node| node.own_functions().into_iter().all(|it| catalog::is_immutable(it) || is_about_time(it)))
        .then_some(query)
}

pub fn ask(shard: Remote, query: &AggregateQuery) -> PgResult<GroupedEstimates> {
    let arguments = [query.sql(&shard.name(), false)?, sandbox::setting(c"TimeZone"), sandbox::setting(c"DateStyle")];
    let sql = format!(
        "SELECT * FROM stis_internal.stis_approx_part({})",
        arguments.map(|it| text::quote_literal(&it)).join(", ")
    );
    let mut source = EstimateSource::Exact;
    let read = |row: RemoteRow| {
        source = source.max(row.get::<String>(1).and_then(|name| name.parse().ok()).unwrap_or(EstimateSource::Sample));
        let numbers: Vec<f64> = row.get::<Vec<Option<f64>>>(2).into_iter().flatten().flatten().collect();
        assert_eq!(numbers.len(), Estimate::NUMBERS * query.wanted.len(), "the shard has another release of stis");
        (row.get(0).unwrap_or_default(), numbers.as_chunks().0.iter().copied().map(Estimate::from_numbers).collect())
    };
    let mut groups: Vec<(String, Vec<_>)> =
        sandbox::attempt(|| Ok(shard.query(&sql, &[pg_sys::TEXTOID, pg_sys::TEXTOID, pg_sys::FLOAT8ARRAYOID], read)))?;
    Ok(GroupedEstimates { source, unseen: groups.pop().map(|last| last.1).unwrap_or_default(), groups })
}

/// Trains a model on the shard, where it is committed with the caller's transaction.
pub fn train(shard: Remote, spec: &Spec) -> Vec<Trained> {
    let quoted =
        |names: &[String]| text::array(&names.iter().map(|name| text::quote_identifier(name)).collect::<Vec<_>>());
    let arguments = [shard.name(), quoted(&spec.columns), quoted(&spec.group_by)].map(|it| text::quote_literal(&it));
    let sql = format!("SELECT * FROM stis_internal.stis_approx_train_part({})", arguments.join(", "));
    let types = [
        pg_sys::TEXTOID,
        pg_sys::INT4OID,
        pg_sys::TEXTOID,
        pg_sys::FLOAT8OID,
        pg_sys::INT8OID,
        pg_sys::INT8OID,
        pg_sys::FLOAT8OID,
    ];
    shard.query(&sql, &types, |row| Trained {
        table: shard.table(),
        id: row.get(1).unwrap_or_default(),
        device: row.get(2).unwrap_or_default(),
        seconds: row.get(3).unwrap_or_default(),
        table_rows: row.get(4).unwrap_or_default(),
        bytes: row.get(5).unwrap_or_default(),
        coverage: row.get(6),
    })
}
