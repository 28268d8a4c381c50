//! Plans statements as things stand, and describes them for the advisor.

use std::time::Instant;

use advisor::Index;
use advisor::upkeep::Write;
use advisor::workload::{self, Observation, Price};
use itertools::Itertools;
use learning::{BoundModel, Loaded};
use pgrx::pg_sys::Oid;
use prediction::plan::PlanTree;
use rustc_hash::{FxHashMap, FxHashSet};

use super::sources::Source;
use crate::analyze;
use crate::pg::report::Message;
use crate::pg::{self, sandbox::PgResult};
use crate::whatif::{PlannableStatement, Pricer, Scenario, WhatIfContext};

pub struct Workload {
    pub sources: Vec<Source>,
    /// A source has one statement for each set of values that is unlike its others.
    pub statements: Vec<workload::Statement>,
    /// Holds the origin of each of `statements`.
    pub origins: Vec<Origin>,
    /// Each entry is a position in `sources`, with the reason why it was skipped.
    pub skipped: Vec<(usize, Message)>,
    /// The workload is planned without these existing indexes.
    pub hidden: Vec<Oid>,
    /// Holds what the database's model says of the statements.
    pub bound_model: Option<BoundModel>,
    pricer: Pricer,
}

pub struct PricedPlan {
    pub price: Price,
    /// Lists the indexes in the plan, both real and hypothetical.
    pub indexes: Vec<Oid>,
    /// See `advisor::search::Answer`.
    pub work: u64,
}

pub struct Origin {
    pub source: usize,
    variant: usize,
    /// Lists the real indexes in the statement's plan.
    pub indexes: Vec<Oid>,
    /// Only these tables' indexes can change the statement's plan, which spares `stis_what_if()` a planner call.
    pub tables: Vec<Oid>,
}

impl Workload {
    pub fn load(
        sources: Vec<Source>,
        hidden: Vec<Oid>,
        context: &WhatIfContext,
        pricer: Pricer,
        deadline: Option<Instant>,
    ) -> Self {
        let (mut all, mut skipped) = (Vec::new(), Vec::new());
        for (number, source) in sources.iter().enumerate() {
            if is_past(deadline) {
                break;
            }
            match describe(number, source, &hidden, context, &pricer) {
                Ok(described) => all.extend(described),
                Err(cause) => skipped.push((number, cause)),
            }
        }
        let (statements, origins) = all.into_iter().unzip();
        Self { sources, statements, origins, skipped, hidden, bound_model: None, pricer }
    }

    pub fn consult(&mut self, model: Option<Loaded>) {
        let left_out = cfg_select! {
            feature = "ablation" => crate::ablation::left_out(),
            _ => learning::Ablation::Nothing,
        };
        self.bound_model = model.map(|model| BoundModel::new(model, &mut self.statements, left_out));
    }

    /// Returns the price of a plan that uses these new indexes, corrected where the model knows better than the
    /// planner.
    pub fn corrected<'a>(&self, statement: usize, uses: impl Iterator<Item = &'a Index>, price: Price) -> Price {
        self.bound_model.as_ref().map_or(price, |bound_model| bound_model.corrected(statement, uses, price))
    }

    pub fn plan(&self, statement: usize, scenario: Scenario) -> PgResult<PricedPlan> {
        self.pricer.plan(self.plannable(statement), scenario, |planned, price| {
            Ok(PricedPlan { price, indexes: planned.indexes(), work: planned.work })
        })
    }

    /// Returns the operators and the cost of the plan without these real indexes, unless rules make several of it.
    pub fn operators(&self, statement: usize, hidden: &[Oid]) -> Option<(PlanTree, f64)> {
        let (trees, cost) = self
            .pricer
            .plan(self.plannable(statement), Scenario::new(&[], hidden), |planned, price| {
                Ok((planned.trees.clone(), price.cost))
            })
            .ok()?;
        Some((trees.into_iter().exactly_one().ok()?, cost))
    }

    pub fn source_of(&self, statement: usize) -> &Source {
        &self.sources[self.origins[statement].source]
    }

    pub fn plannable(&self, statement: usize) -> &PlannableStatement {
        &self.source_of(statement).variants[self.origins[statement].variant].0
    }

    /// Returns the tables that are read, as the statements name them.
    pub fn tables(&self) -> Vec<Oid> {
        self.statements.iter().flat_map(|it| &it.scans).map(|scan| scan.table).sorted().dedup().map(Oid::from).collect()
    }

    /// A write through a parent lands in its partitions, and one to a partition in an index advised on the parent.
    pub fn charge_writes_to_relatives(&mut self, context: &mut WhatIfContext) {
        let mut members = |table: Oid| {
            context.family(table).map_or(Vec::new(), |it| it.members.iter().map(|member| member.oid).collect())
        };
        let readers = self
            .tables()
            .into_iter()
            .flat_map(|table| members(table).into_iter().map(move |it| (it, table)))
            .into_group_map();
        let mut relatives = FxHashMap::default();
        for statement in &mut self.statements {
            let spread = |write: &Write| {
                let find = || {
                    members(write.table.into())
                        .iter()
                        .filter_map(|it| readers.get(it))
                        .flatten()
                        .copied()
                        .collect::<FxHashSet<_>>()
                };
                let tables = relatives.entry(write.table).or_insert_with(find).iter().map(|table| table.to_u32());
                tables.chain([write.table]).sorted().dedup().map(|table| Write { table, ..write.clone() }).collect_vec()
            };
            statement.writes = statement.writes.iter().flat_map(spread).collect();
        }
    }
}

/// Returns true once the deadline has passed, and also acts on a pending cancel.
pub fn is_past(deadline: Option<Instant>) -> bool {
    pg::check_for_interrupts();
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

fn describe(
    number: usize,
    source: &Source,
    hidden: &[Oid],
    context: &WhatIfContext,
    pricer: &Pricer,
) -> PgResult<Vec<(workload::Statement, Origin)>> {
    let one = |(variant, (statement, samples)): (usize, &(PlannableStatement, usize))| {
        let analyze::Shape { price, indexes, tables, scans, writes } =
            analyze::shape(statement, hidden, &context.classes, pricer)?;
        let statement =
            workload::Statement { calls: 0.0, share: *samples as f64, price, milliseconds: None, scans, writes };
        Ok((statement, Origin { source: number, variant, indexes, tables }))
    };
    let (mut variants, faults): (Vec<_>, Vec<_>) = source.variants.iter().enumerate().map(one).partition_result();
    if variants.is_empty() {
        return faults.into_iter().next().map_or(Ok(Vec::new()), Err);
    }
    let samples = source.variants.iter().map(|(_, samples)| samples).sum();
    let has_parameters = source.variants.iter().all(|it| it.0.leaves_values_open());
    let mut scans = variants.iter_mut().map(|(statement, _)| &mut statement.scans).collect_vec();
    workload::keep_what_recurs(&mut scans, samples, has_parameters);

    let mut distinct: Vec<(workload::Statement, Origin)> = Vec::new();
    for (statement, origin) in variants {
        match distinct.iter_mut().find(|(known, _)| workload::alike(known, &statement)) {
            Some((known, _)) => known.share += statement.share,
            None => distinct.push((statement, origin)),
        }
    }
    let samples: f64 = distinct.iter().map(|(statement, _)| statement.share).sum();
    let costs = distinct.iter().map(|(statement, _)| statement.price.cost).collect_vec();
    let times = [source.observed, source.unaided].into_iter().flatten().find_map(|observed| {
        Observation { milliseconds: observed.milliseconds, cost: observed.cost.unwrap_or(costs[0]) }.spread_over(&costs)
    });
    for (place, (statement, _)) in distinct.iter_mut().enumerate() {
        statement.share /= samples;
        statement.calls = source.calls * statement.share;
        statement.milliseconds = times.as_ref().map(|times| times[place]);
        // The rows of a write inside WITH are not counted, so there the estimate stays.
        let estimated: f64 = statement.writes.iter().map(|write| write.rows).sum();
        if let Some(observed) = source.observed.filter(|it| it.rows_written > 0.0 && estimated > 0.0) {
            for write in &mut statement.writes {
                write.rows *= observed.rows_written / estimated;
            }
        }
    }
    Ok(distinct)
}
