//! What a statement asks of one table, after views, subqueries and row policies have been flattened into it.

use serde::{Deserialize, Serialize};

use crate::index::{Index, Key, Method, Operand, TableId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Test {
    /// `=` or `IS NULL`: the keys after it are still in order.
    Equal,
    /// `IN`.
    OneOf,
    /// A bound, or a pattern with a fixed start.
    Range,
    /// Overlap, containment, distance, similarity: whatever no btree serves.
    Search,
    /// `ORDER BY` a distance.
    Nearest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub operand: Operand,
    pub test: Test,
    /// Whether the other side comes from another table or an outer query.
    pub joins: bool,
    /// The share of rows that pass.
    pub selectivity: f64,
    /// The keys that serve it, by the catalog's operator classes and support functions.
    pub ways: Vec<(Method, Key)>,
    /// Whether the operand rises or falls with the rows' places in the table.
    pub follows_storage: bool,
    /// Whether the operand is a date or a time.
    pub is_time: bool,
}

impl Condition {
    pub fn key(&self, method: Method) -> Option<&Key> {
        self.ways.iter().find(|way| way.0 == method).map(|way| &way.1)
    }
}

/// A condition that may stand in an index's predicate, because it holds no private or passing value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub condition: Operand,
    pub selectivity: f64,
    /// Whether it leaves its column one value, which is then not worth a key.
    pub pins: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Clause {
    Target,
    Where,
    GroupBy,
    Having,
    OrderBy,
    Join,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scan {
    pub table: TableId,
    pub pages: f64,
    pub rows: f64,
    /// The share of rows that pass its own conditions.
    pub selectivity: f64,
    /// Its columns, quoted, by where the statement has them.
    pub mentions: Vec<(Clause, std::sync::Arc<str>)>,
    /// All of these hold.
    pub conditions: Vec<Condition>,
    /// The arms of its ORs.
    pub alternatives: Vec<Vec<Condition>>,
    pub filters: Vec<Filter>,
    /// The order that the statement would like the rows in.
    pub order: Vec<Key>,
    /// The columns that it reads; `None` if no index could supply them all.
    pub columns: Option<Vec<Operand>>,
    /// Extensions, not installed, with an operator class for one of its conditions.
    #[serde(skip)]
    pub wanted_extensions: Vec<&'static str>,
}

impl Scan {
    /// With those in the arms of an OR.
    pub fn all_conditions(&self) -> impl Iterator<Item = &Condition> {
        self.conditions.iter().chain(self.alternatives.iter().flatten())
    }

    /// Whether the planner could have any use for `index` here.
    pub fn may_use(&self, index: &Index) -> bool {
        let tested = self.all_conditions().map(|it| &it.operand);
        let mut wanted = tested.chain(self.order.first().map(|key| &key.operand));
        index.table == self.table
            && (!index.predicate.is_empty()
                || wanted.any(|operand| index.keys.iter().any(|key| key.operand == *operand))
                || self.columns.as_ref().is_some_and(|columns| columns.iter().all(|column| index.stores(column))))
    }
}
