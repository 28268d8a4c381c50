//! Describes what a statement asks of one table, after views, subqueries and row policies have been flattened into it.

use serde::{Deserialize, Serialize};

use crate::index::{Index, Key, Method, Operand, TableId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Test {
    /// The test is `=` or `IS NULL`, so the keys after this one are still in order.
    Equal,
    /// The test is `IN`.
    OneOf,
    /// The test is a bound, or a pattern with a fixed start.
    Range,
    /// No btree serves the test, as with overlap, containment, distance or similarity.
    Search,
    /// The statement orders by a distance.
    Nearest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub operand: Operand,
    pub test: Test,
    /// The other side comes from another table or an outer query.
    pub joins: bool,
    pub selectivity: f64,
    /// These keys serve the condition, according to the catalog's operator classes and support functions.
    pub ways: Vec<(Method, Key)>,
    /// The operand correlates with the physical order of the rows.
    pub follows_storage: bool,
    /// The operand is a date or a time.
    pub is_time: bool,
}

impl Condition {
    pub fn key(&self, method: Method) -> Option<&Key> {
        self.ways.iter().find(|way| way.0 == method).map(|way| &way.1)
    }
}

/// A filter is a condition that may stand in an index's predicate, because it holds no private or transient value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub condition: Operand,
    pub selectivity: f64,
    /// The filter leaves its column one value, so the column is not worth a key.
    pub pins: bool,
    /// The filter holds no constant, or one that the application seems to send every time.
    pub is_fixed: bool,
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
    /// This share of the rows passes the scan's own conditions.
    pub selectivity: f64,
    /// Each quoted column is paired with the clause that mentions it.
    pub mentions: Vec<(Clause, std::sync::Arc<str>)>,
    /// These conditions are joined by AND.
    pub conditions: Vec<Condition>,
    /// Each alternative is one arm of an OR.
    pub alternatives: Vec<Vec<Condition>>,
    pub filters: Vec<Filter>,
    /// The statement would like the rows in this order.
    pub order: Vec<Key>,
    /// The scan reads these columns. `None` means that no index could supply them all.
    pub columns: Option<Vec<Operand>>,
    /// These extensions are not installed, but have an operator class for one of the conditions.
    #[serde(skip)]
    pub wanted_extensions: Vec<&'static str>,
}

impl Scan {
    /// Returns the conditions, including those in the arms of an OR.
    pub fn all_conditions(&self) -> impl Iterator<Item = &Condition> {
        self.conditions.iter().chain(self.alternatives.iter().flatten())
    }

    /// Returns whether the planner could have any use for `index` in this scan.
    pub fn may_use(&self, index: &Index) -> bool {
        let tested = self.all_conditions().map(|it| &it.operand);
        let mut wanted = tested.chain(self.order.first().map(|key| &key.operand));
        index.table == self.table
            && (!index.predicate.is_empty()
                || wanted.any(|operand| index.keys.iter().any(|key| key.operand == *operand))
                || self.columns.as_ref().is_some_and(|columns| columns.iter().all(|column| index.stores(column))))
    }
}
