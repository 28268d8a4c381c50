//! Advises dropping indexes that are invalid, unsound, covered by another, or long unused.

use std::time::Duration;

use advisor::Index;
use advisor::workload::Price;
use itertools::Itertools;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::existing::{Inventory, RealIndex};
use super::workload::Workload;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, spi};
use crate::settings;
use crate::whatif::{Hypothetical, Scenario};

/// A covered index stays if some statement would cost this much more on the wider one.
const TOLERATED_SLOWDOWN: f64 = 1.25;
/// An index is long unused after as many half-lives as it takes capture to forget a statement.
const UNUSED_HALF_LIVES: u32 = 10;

pub struct Drop<'a> {
    pub index: &'a RealIndex,
    pub reason: String,
}

/// `prices` holds each statement's price with `built` in place.
pub fn advise<'a>(
    inventory: &'a Inventory,
    workload: &Workload,
    built: &[Hypothetical],
    prices: &[Price],
) -> PgResult<Vec<Drop<'a>>> {
    let users = workload
        .origins
        .iter()
        .enumerate()
        .flat_map(|(number, it)| it.indexes.iter().map(move |&oid| (oid, number)))
        .into_group_map();
    let unused = long_unused()?;
    let built = built.iter().collect_vec();
    let mut drops: Vec<Drop> = Vec::new();
    for (&table, indexes) in inventory.by_table.iter().sorted_by_key(|(table, _)| table.to_u32()) {
        let mut gone: Vec<Oid> = Vec::new();
        let is_adopted = |real: &RealIndex| {
            let is_same = |new: &&Hypothetical| {
                real.index.as_ref().is_some_and(|it| it.same_but_for_table(&new.definition.index))
            };
            real.valid
                && built
                    .iter()
                    .any(|new| is_same(new) && catalog::with_descendants(new.definition.table).contains(&table))
        };
        // Of two alike indexes, the older stays.
        for real in indexes.iter().rev().filter(|real| real.droppable && !is_adopted(real)) {
            let hidden = [&gone[..], &[real.oid]].concat();
            let others =
                indexes.iter().filter(|other| other.valid && other.fault().is_none() && !hidden.contains(&other.oid));
            let is_missed = |&number: &usize| {
                let without = workload.plan(number, Scenario::new(&built, &hidden));
                without.map_or(true, |plan| plan.price.time > prices[number].time * TOLERATED_SLOWDOWN)
            };
            let reason = if !real.valid {
                Some("It is invalid, as a failed build or an unfinished drop leaves it: no query can use it.".into())
            } else if let Some(hazard) = real.fault() {
                Some(format!("It is not safe: {hazard}. Ask again once it is gone."))
            } else if let Some(reason) = real.index.as_ref().and_then(|index| covered(index, others)) {
                if users.get(&real.oid).into_iter().flatten().any(is_missed) { None } else { Some(reason) }
            } else {
                // An index that an earlier drop relies on is about to be used.
                let is_relied_on = |index: &Index| {
                    drops.iter().any(|drop| drop.index.index.as_ref().is_some_and(|it| index.covers(it)))
                };
                let is_needed = users.contains_key(&real.oid) || real.index.as_ref().is_some_and(is_relied_on);
                if is_needed { None } else { unused.get(&real.oid).cloned() }
            };
            if let Some(reason) = reason {
                gone.push(real.oid);
                drops.push(Drop { index: real, reason });
            }
        }
    }
    Ok(drops)
}

/// Returns the reason to drop `index` if another covers it. Only an existing index counts: a script may go on after a
/// failed build, and must not then drop the old index.
fn covered<'a>(index: &Index, mut others: impl Iterator<Item = &'a RealIndex>) -> Option<String> {
    others.find_map(|other| match other.index.as_ref().filter(|wider| wider.covers(index))? {
        same if same == index => Some(format!("It duplicates {}.", other.name)),
        _ => Some(format!("{} starts with the same columns and serves its queries.", other.name)),
    })
}

/// Finds the indexes that were never scanned, where both the counters and the index are old enough to tell. An index
/// that leads with a foreign key stays: it is needed on the day that a referenced row is deleted.
fn long_unused() -> PgResult<FxHashMap<Oid, String>> {
    let sql = "
        SELECT s.indexrelid, pg_relation_filepath(s.indexrelid), justify_hours($1)::text,
               EXISTS (SELECT FROM pg_replication_slots) OR EXISTS (SELECT FROM pg_stat_replication)
        FROM pg_stat_user_indexes s JOIN pg_index i USING (indexrelid)
        WHERE s.idx_scan = 0 AND NOT pg_is_in_recovery() AND current_setting('track_counts')::bool
          AND now() - $1 >= greatest(
              (SELECT stats_reset FROM pg_stat_database WHERE datname = current_database()),
              (SELECT stats_reset FROM pg_stat_archiver))
          AND NOT EXISTS (SELECT FROM pg_constraint k WHERE k.contype = 'f' AND k.conrelid = i.indrelid AND i.indkey[0] = ANY (k.conkey))";
    let horizon: Duration = settings::half_life() * UNUSED_HALF_LIVES;
    let unused = |row: spi::Row| {
        // The catalog does not say when an index was made; its file does.
        let age = std::fs::metadata(row.get::<String>(1)).and_then(|file| file.created()).ok()?.elapsed().ok()?;
        let caveat = if row.get(3) { " Check the standbys first: their use of it is not seen here." } else { "" };
        (age >= horizon)
            .then(|| (row.get(0), format!("No query has used it in at least {}.{caveat}", row.get::<String>(2))))
    };
    sandbox::neutral(pg::current_role(), || Ok(spi::map(sql, &[&horizon], unused).into_iter().flatten().collect()))
}
