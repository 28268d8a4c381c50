//! Estimates what indexes add to writes, for which the planner charges nothing. Costs are counted in btree entries.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::index::{Index, Method, TableId};

const MS_PER_ENTRY: f64 = 0.003;
/// Vacuum's later removal of an entry costs this share of its insertion.
const REMOVAL: f64 = 0.2;
/// An update that is not HOT costs this much more: it writes more WAL, and only vacuum can free the old version.
const LOST_HOT_UPDATE: f64 = 1.0;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Change {
    Insert,
    /// The update sets these columns, whose names are quoted.
    Update(Vec<Arc<str>>),
    Delete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Write {
    pub table: TableId,
    pub change: Change,
    pub rows: f64,
}

/// Returns the cost of indexing one row of the table, which makes `entries` entries on average.
pub fn insertion(method: Method, entries: f64) -> f64 {
    const EVERY_INDEX: f64 = 0.05;
    let per_entry = match method {
        Method::Btree => 1.0,
        Method::Hash => 0.8,
        Method::Gist => 2.5,
        Method::SpGist => 1.5,
        Method::Gin => 0.7,
        Method::Brin => 0.1,
    };
    EVERY_INDEX + per_entry * entries
}

/// Returns a rough time for a concurrent build, which reads the table twice.
pub fn build_milliseconds(method: Method, entries: f64, rows: f64) -> f64 {
    20.0 + rows * (0.0004 + 0.0015 * insertion(method, entries))
}

/// Pairs an index with the cost of entering one row in it.
pub type Kept<'a> = (&'a Index, f64);

/// Returns the milliseconds spent on maintaining `indexes` under `writes`. All of them must belong to one table.
pub fn total<'a>(writes: &[Write], indexes: impl Iterator<Item = Kept<'a>> + Clone) -> f64 {
    let insertion: f64 = indexes.clone().map(|(_, cost)| cost).sum();
    let per_row = |change: &Change| match change {
        Change::Insert => insertion,
        Change::Delete => insertion * REMOVAL,
        // An update of any indexed column enters the row in every index; any other enters it in none.
        Change::Update(columns) if indexes.clone().any(|(index, _)| index.columns().any(|it| columns.contains(it))) => {
            insertion * (1.0 + REMOVAL) + LOST_HOT_UPDATE
        }
        Change::Update(_) => 0.0,
    };
    writes.iter().map(|write| write.rows * per_row(&write.change)).sum::<f64>() * MS_PER_ENTRY
}
